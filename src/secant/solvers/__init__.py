"""The iterations, one file each, and their parts."""
