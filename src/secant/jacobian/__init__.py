"""Residuals and Jacobians from an autograd graph, damped linear solvers, and their cost model."""
