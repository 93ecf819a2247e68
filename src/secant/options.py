"""Validation of the options that users pass."""

import math
from numbers import Integral, Real


def require(is_valid: bool, name: str, value: object, expected: str) -> None:
    if not is_valid:
        raise ValueError(f"{name} must be {expected}, but is {value!r}.")


def is_number(value: object, lowest: float = 0, below: float = math.inf) -> bool:
    """Return whether `value` is a real number, other than a bool, in [lowest, below)."""
    return isinstance(value, Real) and not isinstance(value, bool) and lowest <= float(value) < below


def is_count(value: object, lowest: int = 1) -> bool:
    return isinstance(value, Integral) and is_number(value, lowest)


def require_optional_counts(**options: object) -> None:
    for name, value in options.items():
        require(value is None or is_count(value), name, value, "a positive integer or None")
