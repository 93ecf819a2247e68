"""Curvature models: update rules, and the memories that they act on."""
