"""Each layer's step length: a decaying fraction of the layer's norm, times a multiplier that adapts to the run."""

import math
from collections.abc import Sequence

import numpy as np

from secant.curvature.kronecker import NESTEROV_WEIGHT
from secant.curvature.layers import Layers
from secant.linalg.host import Array
from secant.solvers.base import StepOptions
from secant.state import Stateful, declare_fields

# Tuned on benchmarks/minibatch: step k moves a matrix by 0.4 · radius/√(k + 5) of its norm, and a 1-D layer by less.
_RELATIVE_STEP, _ITERATION_OFFSET, _VECTOR_RATE = 0.4, 5, 0.12
_INITIAL_MULTIPLIER = 0.03  # small enough to preserve a pretrained model
_MIN_MULTIPLIER = 1e-15  # a multiplier of 0 could never recover
# Bounds on measured over assumed curvature. Noisy runs train best between them; oscillating steps give about 6.
_LOW_CURVATURE, _HIGH_CURVATURE = 0.4, 4.0
_MIN_SLOPE_RATIO = 0.2  # the next batch's slope over the assumed one; it averages 0 at the best step length
_MAX_INCREASE, _MAX_DECREASE, _DECAY = 4.0, 0.1, 0.7  # factors per adaptation, bounded because one batch is noisy
_LARGE_LOG_CHANGE = 0.35  # a multiplier that changes by more than about √2 has not settled


def _compute_ratios(numerators: Array, denominators: Array) -> Array:
    """Return the mean of each layer's ratio and the whole model's, which reduces the sampling noise."""
    total = numerators.sum() / denominators.sum() if denominators.sum() > 0 else 0.0
    ratios: Array = (np.where(denominators > 0, numerators / denominators, total) + total) / 2
    return ratios


class StepSizes(Stateful):
    """A layer's step length is lr · multiplier · nominal step · scale, where scale is the largest norm it has had."""

    checkpoint_fields = declare_fields("scales", shares="multipliers", wait="countdown", gap="interval")

    def __init__(self, layers: Layers, radius: float, max_radius: float) -> None:
        self._radius, self._max_step = radius * _RELATIVE_STEP, max_radius * _RELATIVE_STEP
        self._rates: Array = np.array([_VECTOR_RATE if shape.is_vector else 1.0 for shape in layers.shapes])
        self._min_scales, self._reference_scales = layers.compute_reference_norms()
        self._first_tensor_indices = layers.first_tensor_indices
        self.restart()

    def restart(self) -> None:
        self.multipliers: Array = np.full(len(self._rates), _INITIAL_MULTIPLIER)
        self.scales: Array = np.zeros(len(self._rates))
        self.countdown = self.interval = 0  # steps until the next adaptation, and between the last two

    @property
    def is_adaptation_due(self) -> bool:
        return self.countdown <= 1 or not self.scales[0]

    def _compute_nominal_step(self, iteration: int) -> float:
        return min(self._max_step, self._radius / math.sqrt(iteration + 1 + _ITERATION_OFFSET))

    def compute_next_lengths(self, iteration: int, lr: float) -> list[float]:
        """Return the layers' step lengths, and count the step."""
        self.countdown -= 1
        lengths = self.multipliers * self.scales * self._rates * (lr * self._compute_nominal_step(iteration))
        return list(lengths.tolist())

    def compute_decay_rates(self, iteration: int, lr: float) -> list[float]:
        """Return the relative step lengths, which multiply `weight_decay`."""
        return list(np.minimum(self.multipliers * (lr * self._compute_nominal_step(iteration)), self._max_step))

    def _compute_max_multiplier(self, iteration: int, peak_lr: float) -> float:
        """Return the multiplier at which a step reaches `max_radius`, at an `lr` of 1 or above."""
        return self._max_step / (self._compute_nominal_step(iteration) * max(peak_lr, 1))

    def update_scales(self, norms: Array, iteration: int, peak_lr: float) -> None:
        """Update `scales`. A step that exceeds `max_radius` keeps its length when its layer grows."""
        scales = np.maximum(self.scales, np.maximum(norms, self._min_scales))
        scales = np.where(scales > 0, scales, self._reference_scales)
        bounded = np.minimum(self.multipliers, self._compute_max_multiplier(iteration, peak_lr) / self._rates)
        self.multipliers, self.scales = np.maximum(bounded, self.multipliers * self.scales / scales), scales

    def adapt(
        self, curvatures: Sequence[Array], slopes: Sequence[Array], options: StepOptions, iteration: int, period: int
    ) -> Array:
        """Update the multipliers, schedule the next adaptation within `period` steps, and return new over old.

        `curvatures` is the layers' (sᵀy, sᵀBs), and `slopes` their (assumed, next batch's) slope along the last step.
        Either is empty if it was not measured.
        """
        slope_ratios = np.nan_to_num(_compute_ratios(-slopes[1], -slopes[0])) if slopes else np.zeros_like(self.scales)
        if curvatures:
            ratios, weights = _compute_ratios(*curvatures), np.maximum(curvatures[1], 0)
        elif slopes:  # the first estimate holds without noise, the second at a stationary loss
            ratios, weights = np.maximum(1 - slope_ratios, -2 * slope_ratios), np.maximum(-slopes[0], 0)
        else:
            ratios, weights = np.full_like(self.scales, _LOW_CURVATURE / 4), np.ones_like(self.scales)
        weights = weights / weights.sum() if 0 < weights.sum() < math.inf else np.zeros_like(weights)
        ratios = ratios / max(options.lr / options.peak_lr, _INITIAL_MULTIPLIER)  # do not counteract a scheduler
        mean_ratio, old = float(ratios @ weights), self.multipliers
        limit = self._compute_max_multiplier(iteration, options.peak_lr)
        if not math.isfinite(mean_ratio):
            new = old * _MAX_DECREASE
        elif not weights.any():
            new = old
        elif not self.interval:  # the first step is at most the batch's Newton step
            new = np.minimum(old / max(mean_ratio, 1 / _MAX_INCREASE), limit)
        else:
            new = self._compute_multipliers(ratios, slope_ratios, options, limit)
        self.multipliers = np.maximum(new, _MIN_MULTIPLIER)
        is_unsettled = abs(np.log(self.multipliers / old) @ weights) > _LARGE_LOG_CHANGE
        self.countdown = self.interval = max(1, self.interval // 4 if is_unsettled else min(2 * self.interval, period))
        return self.multipliers / old

    def _compute_multipliers(self, ratios: Array, slope_ratios: Array, options: StepOptions, limit: float) -> Array:
        old, ratios, nominal, momentum = self.multipliers, np.maximum(ratios, 1e-9), min(1, limit), options.momentum
        # Steps oscillate at ratios above 2 / filter_gain, the gain of the momentum filter for alternating gradients.
        filter_gain = NESTEROV_WEIGHT + (1 - NESTEROV_WEIGHT) * (1 - momentum) / (1 + momentum)
        high = min(max(0.7 / filter_gain, 1.4), _HIGH_CURVATURE)
        decreased = old * np.maximum(np.sqrt(high / ratios), _MAX_DECREASE)
        # Any step can overfit its own batch, so low curvature raises a step only to that of a default-sized layer.
        cap = nominal * np.maximum(1, self._reference_scales / self.scales)
        by_curvature = np.minimum(old * np.minimum(np.sqrt(_LOW_CURVATURE / ratios), _MAX_INCREASE), cap)
        # A longer step requires a negative slope on the next batch, and otherwise decays to the nominal one.
        lrs = np.take(options.groups.relative_lrs, self._first_tensor_indices) if options.groups else 1.0
        by_slope = np.minimum(old * (1 + slope_ratios.clip(0, 1)), np.maximum(nominal, limit * lrs / self._rates))
        by_slope *= (slope_ratios > _MIN_SLOPE_RATIO) & (ratios < 1)
        decayed = np.minimum(old, np.maximum(_DECAY * old, nominal))
        return np.where(ratios > high, decreased, np.maximum.reduce([by_curvature, by_slope, decayed]))

    def halve(self) -> None:
        self.multipliers = np.maximum(self.multipliers / 2, _MIN_MULTIPLIER)
