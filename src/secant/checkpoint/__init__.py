"""The checkpoint format and all migrations."""
