"""The problems that benchmarks share."""
