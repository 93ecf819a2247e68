"""Adapters for SciPy and DeepXDE."""
