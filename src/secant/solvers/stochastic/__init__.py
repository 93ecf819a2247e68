"""The mini-batch solvers."""
