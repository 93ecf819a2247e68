"""The `Evaluator` protocol, and its implementation on a closure."""
