"""Benchmarks of the mini-batch optimizers."""
