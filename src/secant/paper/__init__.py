"""The paper's experiments and the `secant` command."""
