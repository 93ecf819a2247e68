"""The errors of an evaluation, and their classification as numerical or not."""

import re

import numpy as np
import torch

_NUMERICAL_TYPES = ArithmeticError, RuntimeWarning, np.linalg.LinAlgError, torch.linalg.LinAlgError  # type: ignore[attr-defined]
# Torch and other libraries raise these for invalid values, bugs and failed allocations alike, so the message decides.
_AMBIGUOUS_TYPES = RuntimeError, AssertionError, Warning
_NUMERICAL_WORDS = re.compile(
    r"(?<![a-z])(nans?|infs?|psd|singular)(?![a-z])|finite|infinit|cholesky|ill.conditioned|overflow|underflow"
    r"|diverg|(not|n't|failed to|no) converg|invalid value"
    r"|(be|not|non|expects?|expected)[ -](strictly |a )?positive|divide by zero|between 0 and 1"
    r"|[<>]=? ?0|max_num_steps|step size|negative"
)
_EXCLUDED_WORDS = re.compile(
    r"out of memory|allocate|cuda error|size of tensor|mismatch|out of (range|bounds) for|broadcast together"
    r"|(?<![a-z])(stop|stopping|abort|aborting|cancel|cancelled)(?![a-z])"
)


class StepSkipped(Exception):
    """The closure returned None and left no gradients."""


class NonFiniteStartError(ValueError):
    def __str__(self) -> str:
        return (
            "The loss or its gradient is not finite (NaN or inf) at the starting point of this step. "
            "The parameters are unchanged; check them, the data and the loss."
        )


def is_numerical_error(error: Exception) -> bool:
    """Return whether parameter values may have caused `error`. The caller raises it if the accepted point fails too."""
    if isinstance(error, _NUMERICAL_TYPES):
        return True
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=Error)", " ", type(error).__name__)  # NotPSDError has the word "psd"
    text = f"{name} {error}".lower()
    if _EXCLUDED_WORDS.search(text):
        return False
    return isinstance(error, ValueError) or bool(isinstance(error, _AMBIGUOUS_TYPES) and _NUMERICAL_WORDS.search(text))
