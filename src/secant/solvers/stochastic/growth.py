"""Upscaling of a network whose initial weights are all far too small.

Its gradients have a rank of about 1. Steps along them would dominate the random initialisation, make the units of a
layer identical, and end at a saddle point. So the first steps also scale the weights up, while the loss barely changes.
"""

import numpy as np
import torch
from torch import Tensor

from secant.curvature.layers import Layers
from secant.curvature.memory import Step
from secant.evaluation.evaluator import Evaluator
from secant.state import Stateful, declare_fields
from secant.torch_internals import foreach

_MAX_INITIAL_FRACTION = 0.25  # of the norm under torch's default initialisation; larger weights need no upscaling
_GROWTH_RATIO = 3.0  # the upscaling must exceed the step, or the step would dominate the weights
_MIN_RELATIVE_GROWTH = 0.15  # of a layer's norm; shorter steps preserve the weights, which may be at a minimum
_MIN_GAIN_COSINE = 0.9  # with the all-ones vector: this identifies the gain of a normalisation layer
_MAX_STEPS = 200  # if the loss has prevented the upscaling for this long, small weights are optimal


class WeightGrowth(Stateful):
    checkpoint_fields = declare_fields(goals="target_norms", steps="step_count")

    def __init__(self, layers: Layers) -> None:
        self._layers, self._is_matrix = layers, np.array([not shape.is_vector for shape in layers.shapes])
        self.restart()

    def restart(self) -> None:
        gain_norms = np.sqrt([shape.rows for shape in self._layers.shapes])
        default_norms = np.where(self._is_matrix, 2 * self._layers.compute_reference_norms()[1], gain_norms)
        self.target_norms = default_norms * (self._is_matrix.sum() > 1)  # 0 for a layer that is not to grow
        self.step_count = 0

    def add_to_step(self, evaluator: Evaluator, step: Step, gradient: Tensor, relative_step: float) -> None:
        """Add the upscaling to `step.vector`, unless that would cancel more than half of `step.slope`."""
        if self.step_count >= _MAX_STEPS or not self.target_norms.any():
            return
        layers, weights, targets = self._layers, evaluator.position, self.target_norms
        dots = [layers.compute_dots(weights, vector) for vector in (weights, gradient, torch.ones_like(weights))]
        squares, slopes, sums = evaluator.reducer.reduce_sums(dots)
        norms = np.sqrt(squares)
        if not self.step_count:  # small layers next to one of normal size are intentional, as in a SIREN
            are_all_small = (norms <= _MAX_INITIAL_FRACTION * targets)[self._is_matrix].all()
            targets = targets * are_all_small * (self._is_matrix | (sums > _MIN_GAIN_COSINE * targets * norms))
        self.target_norms = targets = targets * (norms > 0) * (norms < targets)
        self.step_count += 1
        increments = _GROWTH_RATIO * relative_step * targets
        increments = np.minimum(targets - norms, increments) * (increments > _MIN_RELATIVE_GROWTH * norms)
        factors = increments / np.where(norms > 0, norms, 1)
        if factors.any() and factors @ slopes < -step.slope / 2:
            foreach.add_(layers.split(step.vector), foreach.mul(layers.split(weights), factors.tolist()))
