"""Time and memory outside the closure."""
