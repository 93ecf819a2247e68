"""Benchmarks of the full-batch optimizers."""
