"""A diagonal change of variables w = Du, under which one trust radius suits all layers.

Curvature pairs and steps are computed in u. A gradient step in u moves every layer by the same fraction of its norm,
whatever the size of its gradient, and moves the entries of a layer about equally.
"""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from secant.curvature.input_scales import InputScales
from secant.curvature.layers import Layers
from secant.curvature.memory import Pair
from secant.evaluation.evaluator import Point
from secant.linalg.host import Array
from secant.linalg.parameters import FlatParameters
from secant.linalg.reducer import divide_by_norm
from secant.state import Stateful, declare_fields, deserialize, serialize
from secant.torch_internals import foreach

_AVERAGING_WEIGHT = 0.05  # `squares` spans about 20 gradients
_RMS_FLOOR = 0.03  # times the layer's mean, added to each entry's RMS gradient, which may be pure rounding error
_MIN_SQUARE = 1e-30  # keeps `squares` above the subnormal numbers, which are slow
_SCALE_DECAY = 0.8  # of `gradient_scale` per step, so that large initial gradients soon lose their weight in `squares`
_MAX_LAYER_STEP_RATIO = 4.0  # clips the step of a layer with a small part of the slope, which the radius barely limits
_WARMUP_STEPS, _INPUT_PERIOD = 64, 16  # input scales are updated in every step at first, then rarely, to save time


class Scaling(Stateful):
    """D is computed on the device, so it adds no synchronisation to a step."""

    checkpoint_fields = declare_fields("squares", unit="gradient_scale", count="step_count", inputs="input_scales")

    def __init__(self, parameters: FlatParameters, damping: float | Literal["relative"]) -> None:
        self._parameters, self._damping, like = parameters, damping, parameters.accepted
        self.layers = Layers(parameters.shapes, parameters.local_shapes)
        self._entry_counts = like.new_tensor([shape.entries for shape in self.layers.shapes])
        min_norms, reference_norms = self.layers.compute_reference_norms()
        self._min_scales = like.new_tensor(np.maximum(min_norms, reference_norms / 2))
        self.squares, self._diagonal = torch.zeros_like(like), torch.empty_like(like)
        self._diagonal_layers = self.layers.split(self._diagonal)
        self.restart()

    def restart(self) -> None:
        self._layer_scales = self._min_scales.clone()  # the running maximum of each layer's norm
        self.input_scales = InputScales(self.layers.shapes[0], self.squares)
        self.squares.zero_()  # the moving average of (g / gradient_scale)²
        self.gradient_scale, self.step_count = 0.0, 0

    def _reduce_shards(self, sums: Tensor) -> Tensor:
        reducer = self._parameters.reducer
        return reducer.all_reduce(sums * reducer.contributes_entries) if self._parameters.is_sharded else sums

    def update(self, point: Point, relative_step: float) -> None:
        """Compute D such that a gradient step of length 1 in u moves each layer by `relative_step` times its scale."""
        self.step_count += 1
        self.gradient_scale = max(point.norm, _SCALE_DECAY * self.gradient_scale)
        diagonal, layers = self._diagonal, self._diagonal_layers
        squares = divide_by_norm(point.gradient, self.gradient_scale, out=diagonal).square_().add_(_MIN_SQUARE)
        torch.sqrt(self.squares.lerp_(squares, max(_AVERAGING_WEIGHT, 1 / self.step_count)), out=diagonal)
        self.input_scales.apply(layers[0])
        weight_squares = self.input_scales.compute_layer_squares(self.layers.split(self._parameters.accepted))
        rms_sums = torch.stack([layer.sum() for layer in layers])
        rms_sums, weight_squares = self._reduce_shards(torch.cat([rms_sums, weight_squares])).chunk(2)
        self._layer_scales = torch.maximum(self._layer_scales, weight_squares.sqrt())
        entry_scales = self._layer_scales * self._entry_counts.rsqrt()
        foreach.add_(layers, (rms_sums / self._entry_counts).unbind(), alpha=_RMS_FLOOR)
        diagonal.rsqrt_()
        foreach.mul_(layers, entry_scales.sqrt().mul_(entry_scales.dot(rms_sums).sqrt_().mul_(relative_step)).unbind())
        self.input_scales.apply(layers[0])

    def compute_input_sums(self, start: Point, end_gradient: Tensor) -> list[Tensor]:
        """Return this rank's part of the arguments of `update_inputs`, or [] if no update is due."""
        if self.step_count > _WARMUP_STEPS and self.step_count % _INPUT_PERIOD:
            return []
        return self.input_scales.compute_sums(start, end_gradient)

    def update_inputs(self, totals: list[Array]) -> None:
        if totals and self.input_scales.update(*totals):
            self._layer_scales[0] = self._min_scales[0]  # its maximum was measured in other units

    def scale_point(self, point: Point) -> Point:
        """Transform `point` to u. Its `norm` is only an estimate, which the memory recomputes."""
        return Point(point.loss, point.gradient * self._diagonal, point.norm)

    def scale_pair(self, pair: Pair, length: float) -> Pair:
        """Transform `pair` to u, where ‖s‖ ≈ `length`, and replace y by y + ζs. Relative damping is ζ = ‖g‖/‖s‖."""
        s, end = pair.step.vector / self._diagonal, self.scale_point(pair.end)
        if self._damping == "relative":
            gradient = divide_by_norm(end.gradient, end.norm)
            gradient_norm, step_norm = self._reduce_shards(torch.stack([gradient.dot(gradient), s.dot(s)])).sqrt_()
            end.gradient.add_((s / step_norm).mul_(gradient_norm).nan_to_num_(0.0).mul_(end.norm or 1.0))
        else:
            end.gradient.add_(s, alpha=self._damping)
        return Pair(self.scale_point(pair.start), end, replace(pair.step, vector=s, length=length), pair.end_slope)

    def unscale_step(self, step: Tensor, relative_step: float) -> None:
        """Transform `step` to w, in place. It should move each layer by about `relative_step` times its scale."""
        layers = self.layers.split(step.mul_(self._diagonal))
        factors = self._reduce_shards(self.input_scales.compute_layer_squares(layers)).rsqrt_()
        factors.mul_(self._layer_scales).mul_(_MAX_LAYER_STEP_RATIO * relative_step)
        foreach.mul_(layers, factors.nan_to_num_(1.0).clamp_(max=1).unbind())
        step.nan_to_num_(0.0)  # entries that have overflowed

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"scales": serialize(self._layer_scales.cpu().numpy().astype(np.float64))}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if "scales" in state:
            self._layer_scales = self._min_scales.new_tensor(deserialize(state["scales"]))
