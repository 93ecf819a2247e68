"""Detection of the training framework that calls `step`, and checks of its settings."""
