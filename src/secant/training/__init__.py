"""`fit`: the training loop, with its data sources, validation, resampling and checkpoints."""
