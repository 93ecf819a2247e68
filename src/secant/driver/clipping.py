"""Detects a closure that clips its gradient by norm, which would corrupt the curvature pairs."""

import math

from secant.evaluation.evaluator import Evaluator, Point
from secant.linalg.reducer import divide_by_norm

CLIPPING_REMEDY = "Remove the clipping: Secant limits its steps by itself."
CHECK_EVALUATIONS = 3
_NORM_TOLERANCE = 1e-5  # relative; about 100 float32 rounding units
_SLOPE_TOLERANCE = 0.05  # relative; one-sided differences that disagree by more show a kink or a jump
_MIN_SLOPE_RATIO = 1.3  # of the loss's slope to the gradient's norm; well above 1 + _SLOPE_TOLERANCE
_MIN_SIGNAL_TO_NOISE = 100  # limits the error of a slope from rounding to 1%


def exceeds_prediction(decrease: float, predicted_decrease: float, noise: float) -> bool:
    return decrease > _MIN_SLOPE_RATIO * predicted_decrease + _MIN_SIGNAL_TO_NOISE * noise


def have_equal_norms(first: Point, second: Point) -> bool:
    return math.isclose(first.norm, second.norm, rel_tol=_NORM_TOLERANCE)


def check_gradient_clipping(evaluator: Evaluator) -> None:
    """Raise if the gradient's norm is locally constant, and both one-sided differences agree on a steeper slope."""
    point = evaluator.require_gradient()
    length = evaluator.epsilon ** (1 / 3) * (point.position_norm or 1.0)
    move = divide_by_norm(point.gradient, point.norm).mul_(length)
    uphill, downhill = evaluator.compute_gradient(move)[0], evaluator.compute_gradient(-move)[0]
    increase, decrease = uphill.loss - point.loss, point.loss - downhill.loss
    is_linear, noise = abs(increase - decrease) < _SLOPE_TOLERANCE * decrease, evaluator.get_loss_noise(point.loss)
    has_constant_norm = have_equal_norms(point, uphill) and have_equal_norms(point, downhill)
    if is_linear and has_constant_norm and exceeds_prediction(decrease, point.norm * length, noise):
        raise ValueError(f"The closure clips the gradient to a norm of {point.norm:.3g}. {CLIPPING_REMEDY}")
