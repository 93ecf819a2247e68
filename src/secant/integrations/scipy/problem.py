"""The user's NumPy function, with evaluation counts, bounds and finite-difference gradients."""

import math
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from secant.evaluation.errors import is_numerical_error
from secant.inverse_hessian.differences import FiniteDifferences
from secant.linalg.host import Array

EPSILON = float(np.finfo(float).eps)
RELATIVE_STEP = EPSILON ** (1 / 3)  # balances the truncation and rounding errors of a central difference
_MIN_SIZE = 1e-2  # of a variable's unit, so that the difference step stays finite where the variable crosses zero
_MAX_STEP_TRIALS, _STEP_GROWTH = 6, 30  # the longest step exceeds the first by 2e7, half of the digits of float64
_MIN_CHANGE_ULPS = 1000  # a difference of values has three correct digits from here on
_MIN_STEP_ULPS = 1e4  # of a variable that is mostly an offset, such as a timestamp; it leaves four digits


class MaxEvaluationsExceeded(Exception):
    pass


class Point(NamedTuple):
    x: Array
    value: float
    gradient: Array

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value) and bool(np.isfinite(self.gradient).all())


class Objective:
    """Calls `fun` and `jac`, only within [`low`, `high`]."""

    def __init__(
        self, fun: Callable[..., Any], jac: Any, args: tuple[Any, ...], x0: Array, low: Array, high: Array
    ) -> None:
        self._fun, self._jac, self._args, self.low, self.high = fun, jac, args, low, high
        self.max_nfev, self.nfev, self.njev = math.inf, 0, 0
        self.units = np.ones_like(x0)  # each variable's order of magnitude
        self._x0 = x0.clip(low, high)
        self.start = self.evaluate(self._x0)

    def evaluate(self, x: Array, steps: Array | None = None) -> Point:
        """Evaluate the projection of `x` onto the bounds. Without `jac`, `steps` fixes the difference steps."""
        x = x.clip(self.low, self.high)
        if not math.isfinite(value := self.compute_value(x)):
            return Point(x, value, np.full_like(x, math.nan))
        self.njev += 1
        gradient = np.asarray(self._call(self._jac, x) if self._jac else self._estimate_gradient(x, value, steps))
        if gradient.size != x.size:
            raise ValueError(f"jac must return {x.size} numbers, like x0, but returned shape {gradient.shape}.")
        return Point(x, value, gradient.astype(np.float64).reshape(-1))  # a copy, as `jac` may reuse its array

    def compute_value(self, x: Array) -> float:
        if not np.isfinite(x).all():
            return math.inf
        if self.nfev >= self.max_nfev:
            raise MaxEvaluationsExceeded
        self.nfev += 1
        returned = self._call(self._fun, x)
        if isinstance(returned, float):
            return float(returned)
        try:
            return float(np.asarray(returned).item())
        except (TypeError, ValueError):
            remedy = " Pass jac=True if that is the value and the gradient." if isinstance(returned, tuple) else ""
            raise ValueError(
                f"The objective function must return a real scalar, but returned {reprlib.repr(returned)}.{remedy}"
            ) from None

    def _call(self, function: Callable[..., Any], x: Array) -> Any:
        """Return NaN after a numerical error, unless `fun` now raises at `x0` too."""
        try:
            return function(x.copy(), *self._args)
        except Exception as error:
            if not is_numerical_error(error) or np.array_equal(x, self._x0):
                raise
        self.compute_value(self._x0)
        return math.nan if function is self._fun else np.full_like(x, math.nan)

    def project_gradient(self, point: Point) -> Array:
        """Return x − clip(x − gradient), without the cancellation."""
        return point.gradient.clip(point.x - self.high, point.x - self.low)

    def build_differences(self, point: Point) -> FiniteDifferences:
        """Differentiate the gradient in the variables that are not at an active bound, to within rounding."""
        x, value, gradient = point
        projected = self.project_gradient(point)
        is_active = (projected != gradient) & (np.abs(projected * gradient) <= _MIN_CHANGE_ULPS * math.ulp(value))
        indices = np.flatnonzero(~is_active & (self.low < self.high))
        epsilons = np.full(len(x), EPSILON)
        return FiniteDifferences(self._compute_gradient, x, value, self.low, self.high, epsilons, indices)

    def _compute_gradient(self, x: Array, steps: Array) -> Array:
        return self.evaluate(x, steps).gradient

    def _estimate_gradient(self, x: Array, value: float, steps: Array | None) -> list[float]:
        if steps is None:
            return [self._search_derivative(x, value, index) for index in range(len(x))]
        return [step and self._fit_parabola(x, value, index, step)[0] for index, step in enumerate(steps)]

    def _search_derivative(self, x: Array, value: float, index: int) -> float:
        """Lengthen a step whose effect on `value` is rounding error, and shorten one that spans much curvature."""
        size = abs(x[index])
        step = RELATIVE_STEP * max(size, _MIN_SIZE * min(self.units[index], 1))
        min_step = max(_MIN_STEP_ULPS * math.ulp(size), RELATIVE_STEP * _MIN_SIZE * min(size, 1), step * EPSILON)
        for _ in range(_MAX_STEP_TRIALS):
            slope, curvature = self._fit_parabola(x, value, index, step)
            quadratic_change = abs(curvature) * step**2
            is_resolved = not abs(slope) * step + quadratic_change / 2 <= _MIN_CHANGE_ULPS * math.ulp(value)
            if value and not is_resolved and step < self.high[index] - self.low[index]:
                step = min_step = max(_STEP_GROWTH * step, RELATIVE_STEP)
            elif quadratic_change > RELATIVE_STEP * abs(value) and step > _STEP_GROWTH**2 * min_step:
                step = max(min_step, RELATIVE_STEP * math.sqrt(abs(value / curvature)))
            else:
                break
        return slope

    def _fit_parabola(self, x: Array, value: float, index: int, step: float) -> tuple[float, float]:
        """Return the first and second derivative from three points. A forward difference has half of the digits."""
        center, low, high = x[index], self.low[index], self.high[index]
        offsets = -step, step
        if not low <= center - step < center + step <= high:  # both on the side of the farther bound
            offset = min(2 * step, high - center) if high - center > center - low else -min(2 * step, center - low)
            offsets = offset / 2, offset
        slopes = {}  # by offset
        for offset in offsets:
            shifted = x.copy()
            shifted[index] = min(max(center + offset, low), high)
            if (rounded := shifted[index] - center) and math.isfinite(shifted_value := self.compute_value(shifted)):
                slopes[rounded] = (shifted_value - value) / rounded
        if len(slopes) < 2:  # at the edge of the domain
            return next(iter(slopes.values()), 0.0 if low == high else math.nan), math.nan
        if not all(slopes.values()):  # x is in a flat region, or the step is too short
            return 0.0, 0.0
        (a, slope_a), (b, slope_b) = slopes.items()
        return (b * slope_a - a * slope_b) / (b - a), 2 * (slope_b - slope_a) / (b - a)
