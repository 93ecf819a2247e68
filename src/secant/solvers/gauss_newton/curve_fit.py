"""Curve fits: few parameters, each with its own unit. Their steps are measured relative to the parameters.

That is as independent of the units as Moré's scaling by the Jacobian's column norms. Unlike it, it does not let a
parameter with a small column diverge to a plateau where the curve no longer depends on it.
"""

import math
from collections.abc import Collection
from itertools import permutations

import torch
from torch import Tensor

from secant.jacobian.terms import MAX_CURVE_FIT_SIZE
from secant.state import Stateful, declare_fields

MIN_RADIUS = 0.5  # a first step can then reach neither zero nor a pole just beyond it
MAX_RATIO_ERROR = 0.03  # |gain ratio − 1| of a step beyond the minimum radii, above which it is rejected
TARGET_RATIO_ERROR = MAX_RATIO_ERROR / 3  # what such a step aims at, so that few are rejected
NEGLIGIBLE_EFFECT = 0.1  # of the largest effect of an entry on the residuals: the others would compensate for it
MAX_EXTRAPOLATION = 1e4  # from one step's length to the next, where the gain ratio is 1 to rounding error


def is_curve_fit(shapes: Collection[tuple[int, ...]]) -> bool:
    """Return whether there are at most `MAX_CURVE_FIT_SIZE` real entries, and no hidden layer."""
    matrices = [shape for shape in shapes if len(shape) > 1]
    has_hidden_layer = any(first[0] == second[1] > 1 for first, second in permutations(matrices, 2))
    return sum(map(math.prod, shapes)) <= MAX_CURVE_FIT_SIZE and not has_hidden_layer


class RelativeTrustRegion(Stateful):
    """A radius for each entry of a step: `MIN_RADIUS` times its scale, or more where the curve has proved linear."""

    checkpoint_fields = declare_fields("scales", "linear_ranges", "rejection_count")

    def __init__(self) -> None:
        self.scales: list[float] = []  # the largest magnitude that each entry has had
        self.linear_ranges: list[float] = []  # extrapolated from the last step
        self.rejection_count = 0  # iterations that accepted no step

    def update_radii(self, position: Tensor, sensitivities: Tensor, is_retry: bool) -> Tensor:
        """Return the radii. `sensitivities` are the Jacobian's column norms, divided by the norm of the residuals.

        They give a scale to an entry that is zero, a larger radius to one whose effect on the residuals is
        negligible, and a larger radius to all entries in the retry after a failed iteration.
        """
        scales = position.abs().maximum(position.new_tensor(self.scales or 0.0))
        fallback = sensitivities.reciprocal().nan_to_num(0.0, 0.0)
        effects = scales * sensitivities
        reference = float(effects.max().clamp(max=1)) or 1.0
        scales = torch.where(scales > 0, scales, MIN_RADIUS * NEGLIGIBLE_EFFECT * reference * fallback)
        ranges = fallback if is_retry else position.new_tensor(self.linear_ranges or 0.0)
        if self.scales and not self.linear_ranges:
            self.rejection_count += 1
        else:
            is_extended = (effects < NEGLIGIBLE_EFFECT * reference) & (fallback > 0)
            if self.rejection_count:  # one entry at a time, so that a nonlinear one does not block the others
                is_extended &= is_extended.cumsum(0) - 1 == self.rejection_count % max(1, int(is_extended.sum()))
            ranges = torch.where(is_extended, MIN_RADIUS * reference * fallback, ranges)
        self._sensitivities = sensitivities
        radii = (MIN_RADIUS * scales).maximum(ranges)
        self.scales, self.linear_ranges = scales.tolist(), []
        return torch.where(radii > 0, radii, 1.0).clamp(1e-100, 1e100)  # the squares must stay finite

    def is_extrapolated(self, step: Tensor) -> bool:
        """Return whether `step` exceeds the minimum radii. It must then meet `MAX_RATIO_ERROR`."""
        return bool((step.abs() > MIN_RADIUS * step.new_tensor(self.scales)).any())

    def extrapolate_step(self, step: Tensor, gain_ratio: float) -> None:
        """Set `linear_ranges`, supposing that the error of `gain_ratio` is proportional to the step.

        The ratio reveals the nonlinearity of an entry only in proportion to its effect on the residuals.
        """
        factor = TARGET_RATIO_ERROR / max(abs(gain_ratio - 1), TARGET_RATIO_ERROR / MAX_EXTRAPOLATION)
        effects = step.abs() * self._sensitivities
        self.linear_ranges = (factor * step.abs() * effects / effects.max()).nan_to_num(0.0).tolist()
