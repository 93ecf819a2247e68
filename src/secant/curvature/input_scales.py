"""The scales of a model's inputs, estimated from the gradient of its first layer.

Whitening removes only the square root of the conditioning: a feature that is 1,000 times too small needs steps that are
1,000 times larger. So the first layer is rescaled such that its inputs and the bias's constant 1 have similar sizes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secant.curvature.layers import LayerShape
from secant.evaluation.evaluator import Point
from secant.linalg.host import Array, ignore_float_errors
from secant.linalg.reducer import divide_by_norm
from secant.state import Stateful, declare_fields
from secant.torch_internals import foreach

_TOLERATED_RATIO = 4.0  # an input within this factor of the reference is not rescaled, so standardised data never is
_MAX_SEPARATE_INPUTS = 160  # more inputs, such as pixels, share one scale
_MAX_RATIO = 1e6  # bounds the scale of an input that is always zero
# A step changes a gradient of pure rounding error completely. A column counts as reliable once its squared relative
# change is below the first bound, and below the second times that of the whole layer.
_MAX_RELIABLE_CHANGE, _MAX_CHANGE_RATIO = 1 / 16, 100


class InputScales(Stateful):
    checkpoint_fields = declare_fields("squares", smooth="is_reliable")

    def __init__(self, shape: LayerShape, like: Tensor) -> None:
        self._shape, self._like = shape, like.new_empty(0)
        self._is_pooled = shape.inputs > _MAX_SEPARATE_INPUTS or shape.is_vector
        column_count = (1 if self._is_pooled else shape.inputs) + shape.bias
        self.squares = np.zeros(column_count)  # each column's fraction of ‖g‖², summed over the updates
        self.is_reliable = np.zeros(column_count)  # 0 or 1; it stays 0 for a bias that precedes BatchNorm
        self._scales: list[Tensor] = []  # for the weight and the bias; empty if all are 1

    def apply(self, layer: Tensor) -> None:
        """Multiply the first layer's entries by their scales, in place."""
        if self._scales:
            for part, scales in zip(self._shape.split_weight_and_bias(layer), self._scales, strict=True):
                part.mul_(scales)

    def compute_layer_squares(self, layers: Sequence[Tensor]) -> Tensor:
        """Return this rank's part of each layer's squared norm, with the first layer divided by its scales."""
        first, *others = layers
        if self._scales:
            parts = zip(self._shape.split_weight_and_bias(first), self._scales, strict=True)
            first = torch.cat([(part / scales).flatten() for part, scales in parts])
        return torch.stack(foreach.norm([first, *others])).square_()

    def compute_sums(self, start: Point, end_gradient: Tensor) -> list[Tensor]:
        """Return this rank's part of the arguments of `update`, from the gradients at both ends of a step."""
        size = self._shape.local_rows * self._shape.columns
        gradient, change = start.gradient[:size], end_gradient[:size] - start.gradient[:size]
        return [self._compute_column_squares(layer, start.norm) for layer in (gradient, change)]

    def _compute_column_squares(self, layer: Tensor, norm: float) -> Tensor:
        parts = self._shape.split_weight_and_bias(layer)
        squares = [divide_by_norm(torch.linalg.vector_norm(part, dim=0), norm).square_() for part in parts]
        return torch.cat([part.mean(0, keepdim=True) for part in squares] if self._is_pooled else squares)

    @ignore_float_errors
    def update(self, gradient: Array, change: Array) -> bool:
        """Take the squared column norms of a gradient and of its change. Return whether a scale halved or doubled."""
        if self._shape.is_vector or not (0 < gradient.sum() < np.inf and np.isfinite(change).all()):
            return False
        previous = self._compute_scales()
        self.squares += gradient / gradient.sum()
        threshold = min(_MAX_RELIABLE_CHANGE, _MAX_CHANGE_RATIO * change.sum() / gradient.sum())
        self.is_reliable[change < threshold * gradient] = 1
        self._store_scales(scales := self._compute_scales())
        return bool(np.abs(np.log2(scales / previous)).max() > 1)

    def _compute_scales(self) -> Array:
        sizes, reliable = np.sqrt(self.squares), self.is_reliable > 0
        if not reliable.any():
            return np.ones_like(sizes)
        reference = sizes[-1] if self._shape.bias and reliable[-1] else np.median(sizes[reliable])
        ratios = (sizes / reference).clip(1 / _MAX_RATIO, _MAX_RATIO)
        scales = ratios.clip(1 / _TOLERATED_RATIO, _TOLERATED_RATIO) / ratios
        return np.where(reliable, scales, np.minimum(scales, np.median(scales[reliable])))

    def _store_scales(self, scales: Array) -> None:
        self._scales = []
        if (scales != 1).any():
            self._scales = list(torch.from_numpy(scales).to(self._like).split(len(scales) - self._shape.bias))

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._store_scales(self._compute_scales())
