"""Levenberg-Marquardt iterations."""
