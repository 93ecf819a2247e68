"""Flat parameter vectors, reductions across ranks, orthonormal bases and bounds."""
