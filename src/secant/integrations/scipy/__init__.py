"""Secant's full-batch methods as custom methods of `scipy.optimize.minimize`."""
