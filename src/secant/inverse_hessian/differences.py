"""Hessian-vector products by finite differences of the gradient, with a step search and an error estimate."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from secant.inverse_hessian.linalg import MAX_DIRECT_SIZE, MAX_RELATIVE_ERROR, Hessian, Indices, equilibrate
from secant.linalg.host import Array

FIRST_STEP_EXPONENT = 0.75  # of epsilon: the first step is just above rounding error, as a magnitude may be an offset
_RATIO_EXPONENT = -1 / 12  # of epsilon: successive steps differ by a factor of 20 in float64, and of 4 in float32
# Steps are first_step × ratio^power. These powers span 30 orders of magnitude in float64, in each direction.
_POWERS = range(-24, 25)
# With known scales, steps end at epsilon^(1/6) of the extent, as longer ones average over kinks and flat regions.
_LOCAL_POWERS = range(_POWERS.start, 8)


@dataclass
class FiniteDifferences:
    """Differentiates a gradient in the entries of `position` at `indices`.

    `compute_gradient(position, steps)` is NaN where undefined. If it takes differences itself, it must use `steps`,
    so that the error estimate covers them.
    """

    compute_gradient: Callable[[Array, Array], Array]
    position: Array
    loss: float
    low: Array
    high: Array
    epsilons: Array  # of each entry's dtype
    indices: Indices

    def __post_init__(self) -> None:
        position, self._epsilon = self.position[self.indices], float(self.epsilons.max())
        self._low, self._high = self.low[self.indices], self.high[self.indices]
        self._lower_distance, self._upper_distance = position - self._low, self._high - position
        self._spacing = np.spacing(np.abs(position)) * (self.epsilons[self.indices] / np.finfo(float).eps)
        # The first step is relative to these. Near a zero loss, a small entry may be a rounded zero.
        self.magnitudes = np.where(position, np.abs(position), 1).clip(abs(self.loss) < math.sqrt(self._epsilon))

    def build_hessian(self) -> Hessian:
        """Estimate each parameter's scale with coarse products."""
        if len(self.indices) > MAX_DIRECT_SIZE:
            scale = equilibrate(partial(self.multiply, tolerance=MAX_RELATIVE_ERROR), self.magnitudes)
        else:
            scale = np.array([replace(self, indices=index)._estimate_scale() for index in self.indices[:, None]])
        self.magnitudes = np.maximum(self.magnitudes, math.sqrt(abs(self.loss)) * scale)
        return Hessian(self.multiply, scale, self.indices, len(self.position))

    def _estimate_scale(self) -> float:
        """Return 1 / sqrt(curvature) of the only parameter, or its magnitude if it has no measurable curvature."""
        (product,), (error,) = self.search_step(self.magnitudes, self.magnitudes, MAX_RELATIVE_ERROR, _POWERS)
        return float(np.sqrt(self.magnitudes[0] / abs(product)) if error < abs(product) else self.magnitudes[0])

    def multiply(self, directions: Array, scale: Array, tolerance: float = 0.0) -> tuple[Array, Array]:
        tolerance = tolerance or self._epsilon ** (2 / 3)  # the optimum of this stencil
        # Rounding in the parameter with the largest effect on the loss perturbs every entry of the gradient.
        extents = scale * (self.magnitudes / scale).max()
        results = np.array([self.search_step(row, extents, tolerance) for row in directions])
        return results[:, 0], results[:, 1]

    def multiply_with_step(self, direction: Array, extents: Array, step: float) -> Array:
        """Return a product without a step search or an error estimate. `step` is relative to `extents`."""
        return self._differentiate(direction, step / np.abs(direction / extents).max(), extents)[0]

    def multiply_with_shortest_step(self, direction: Array, scale: Array) -> Array:
        """Return a noisy product whose step cannot have crossed a narrow feature of the loss."""
        return self.multiply_with_step(direction, scale * (self.magnitudes / scale).max(), 4 * self._epsilon)

    def search_step(
        self, direction: Array, extents: Array, tolerance: float, allowed_powers: range = _LOCAL_POWERS
    ) -> tuple[Array, Array]:
        """Expand a geometric sequence of steps around the first step, until it brackets the smallest error."""
        first_step = self._epsilon**FIRST_STEP_EXPONENT / np.abs(direction / extents).max()
        ratio = self._epsilon**_RATIO_EXPONENT
        differentiate = cache(lambda power: self._differentiate(direction, first_step * ratio**power, extents))

        def estimate_error(power: int) -> Array:
            """Rounding error is proportional to 1 / step, and truncation error to step²."""
            (shorter, _), (product, rounding), (longer, _) = (differentiate(power + offset) for offset in (-1, 0, 1))
            error: Array = 2 * (np.abs(shorter - product) / ratio + np.abs(longer - product) / ratio**2)
            return error + self._epsilon * np.abs(product) + rounding * np.abs(extents * product).max() / extents

        errors: dict[int, float] = {}
        powers = [0]
        while powers:
            for power in powers:
                norm = np.abs(extents * differentiate(power)[0]).max()
                errors[power] = np.nan_to_num((extents * estimate_error(power)).max() / norm, nan=math.inf)
            best = min(errors, key=errors.__getitem__)
            is_unresolved = errors[best] > 4 / ratio**2  # twice the error of an exact product next to a saturated one
            powers = [
                power
                for power in (min(errors) - 1, max(errors) + 1)
                if errors[best] > tolerance
                and (is_unresolved or best - 1 <= power <= best + 2)  # noise is not monotonic
                if power in allowed_powers
            ]
        return differentiate(best)[0], estimate_error(best)

    def _differentiate(self, direction: Array, step: float, extents: Array) -> tuple[Array, float]:
        """Return a second-order difference, NaN if `step` does not fit, and the relative rounding of `direction`."""
        displacement = step * direction
        displacement = displacement - np.fmod(displacement, self._spacing)  # so that position ± displacement is exact
        index = np.abs(direction / extents).argmax()
        step, steps = displacement[index] / direction[index], np.zeros(len(self.position))
        steps[self.indices] = extents * abs(displacement[index] / extents[index])

        def evaluate(displacement: Array) -> Array:
            position = self.position.copy()
            position[self.indices] = (position[self.indices] + displacement).clip(self._low, self._high)
            return self.compute_gradient(position, steps)[self.indices]

        if not step or (2 * np.abs(displacement) > np.maximum(self._lower_distance, self._upper_distance)).any():
            return displacement * math.nan, math.nan
        if (np.abs(displacement) <= np.minimum(self._lower_distance, self._upper_distance)).all():
            change = evaluate(displacement) - evaluate(-displacement)
        else:  # One-sided differences, along parts of `displacement` that point away from the nearer bound.
            is_inward = (displacement > 0) == (self._upper_distance > self._lower_distance)
            change = np.zeros(len(displacement))
            for sign, part in ((1, displacement * is_inward), (-1, -displacement * ~is_inward)):
                if part.any():
                    change += sign * (4 * evaluate(part) - evaluate(2 * part) - 3 * evaluate(0 * part))
        rounding = np.abs((displacement / step - direction) / extents).max() / abs(direction[index] / extents[index])
        return change / (2 * step), rounding
