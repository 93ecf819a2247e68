"""Peer solvers, timing and tables."""
