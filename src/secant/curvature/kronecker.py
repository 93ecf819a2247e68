"""A Kronecker-factored preconditioner with momentum, estimated from recent mini-batch gradients.

Each factor is estimated from gradients that the other has whitened, as in KL-Shampoo (Lin et al., 2025).
"""

import math
from typing import Any

import torch
from torch import Tensor

from secant.curvature.factors import WhiteningOptions
from secant.curvature.input_scales import InputScales
from secant.curvature.layers import Layers
from secant.curvature.stacks import Whitening
from secant.evaluation.evaluator import Point
from secant.linalg.parameters import FlatParameters
from secant.linalg.rows import Rows
from secant.state import Stateful, declare_fields
from secant.torch_internals import foreach

NESTEROV_WEIGHT = 0.1  # a step is along 0.9 · momentum + 0.1 · gradient, as in Nesterov's method with μ = 0.9
# Steps between factor updates. The period grows to the first value quickly, and to the second in a long run.
_BASE_PERIOD, _MAX_PERIOD = 64, 128
_UPDATE_WEIGHT = 0.5  # of new samples in the factors: high, as updates are many steps apart
_RMS_WINDOW_DIVISOR = 20  # `step_rms` spans the last 1/20 of the run; a short window would cancel rare, large gradients
_MAX_RELATIVE_NORM = 3.0  # clips a step at this multiple of `step_rms`
_MAX_RMS_RATIO = 1e4  # `step_rms` decays quickly above this multiple of the current norm: the loss was rescaled
_MIN_NORM, _MIN_RELATIVE_RMS, _MAX_FACTOR = 1e-35, 1e-30, 1e38  # keep all divisions finite in float32


class KroneckerMemory(Stateful):
    checkpoint_fields = declare_fields(
        "momentum",
        "period",
        recent="recent_gradients",
        unit="gradient_scale",
        usual="step_rms",
        steps="step_count",
        due="next_update_step",
        refreshes="update_count",
        scales="input_scales",
    )

    def __init__(self, parameters: FlatParameters, history_size: int) -> None:
        like, self._reducer, self._sharded = parameters.accepted, parameters.reducer, parameters.is_sharded
        self.layers = Layers(parameters.shapes, parameters.local_shapes)
        self.recent_gradients = Rows(min(2 * history_size, _MAX_PERIOD), like, self._reducer)  # normalised
        self.momentum, self._step, self._scratch = (torch.zeros_like(like) for _ in range(3))
        self._step_layers = self.layers.split(self._step)
        self.clear()

    def clear(self) -> None:
        self.momentum.zero_()
        self.input_scales = InputScales(self.layers.shapes[0], self._step)
        self.whitening = Whitening(self.layers, self._step, self._scratch, self._sharded, WhiteningOptions())
        self.gradient_scale = 0.0  # the moving average of ‖g‖. `momentum` is divided by it, so no square overflows
        self.step_rms = [0.0] * len(self._step_layers)  # the root mean square of each layer's whitened step norms
        self.relative_norms: list[float] = []  # of the last step, over `step_rms`
        self.step_count = self.update_count = self.recent_gradients.count = 0
        self.next_update_step = self.period = 1

    def update(self, point: Point, decay: float) -> None:
        """Add `point.gradient` to the momentum, and update the factors once per `period`."""
        self.step_count += 1
        weight, recent = max(1 - decay, 1 / self.step_count), self.recent_gradients
        decayed_scale = (1 - weight) * self.gradient_scale
        self.gradient_scale = scale = decayed_scale + weight * point.norm
        if scale > _MIN_NORM:
            self.momentum.mul_(decayed_scale / scale).add_(point.gradient, alpha=weight / scale)
        else:
            self.momentum.zero_()
        if self.next_update_step - self.step_count < len(recent.data) and point.norm > _MIN_NORM:
            recent.store_normalized(recent.count, point.gradient, point.norm)
            recent.count += 1
        if self.step_count >= self.next_update_step:
            if recent.count:
                self._update_factors(recent.data[: recent.count])
            self.next_update_step, recent.count = self.step_count + self.period, 0
            self.period = min(math.ceil(1.5 * self.period), _BASE_PERIOD + self.step_count // 32, _MAX_PERIOD)

    def _update_factors(self, gradients: Tensor) -> None:
        if len(gradients) == len(self.recent_gradients.data):  # stop the entries whose recent gradients are all zero
            self.momentum.mul_(gradients.any(0))
        layers = self.layers.split(gradients)
        self.input_scales.apply(layers[0])
        self.update_count += 1
        self.whitening.update_factors(layers, max(_UPDATE_WEIGHT, 1 / self.update_count), self._reducer)

    def compute_step(self, point: Point, lengths: list[float]) -> Tensor:
        """Return a step whose layers have the root-mean-square norms `lengths`. The next call overwrites it."""
        step, layers, scale = self._step, self._step_layers, self.gradient_scale
        gradient_weight = NESTEROV_WEIGHT / (1 - NESTEROV_WEIGHT) / scale if scale > _MIN_NORM else 0.0
        torch.add(self.momentum, point.gradient, alpha=gradient_weight, out=step)
        self.input_scales.apply(layers[0])
        self.whitening.apply()
        step.mul_(torch.ne(self.momentum, 0, out=self._scratch))  # whitening mixes entries; masked ones must not move
        squares = self._reducer.reduce_sums([torch.stack(foreach.norm(layers)).square_()])[0].tolist()
        if not math.isfinite(sum(squares)):
            raise FloatingPointError(f"The whitened step has overflowed: its layers' squared norms are {squares}.")
        weight, factors, self.relative_norms = 1 / (1 + (self.step_count - 1) / _RMS_WINDOW_DIVISOR), [], []
        for index, (square, length) in enumerate(zip(squares, lengths, strict=True)):  # faster than NumPy at this size
            norm = math.sqrt(square) * scale
            rms = math.hypot(math.sqrt(1 - weight) * self.step_rms[index], math.sqrt(weight) * norm)
            self.step_rms[index] = rms = min(rms, _MAX_RMS_RATIO * norm + rms / 2)
            divisor = max(rms, norm / _MAX_RELATIVE_NORM, _MIN_RELATIVE_RMS * scale) or 1.0
            factors.append(-min(length * (scale / divisor), _MAX_FACTOR))
            self.relative_norms.append(norm / divisor)
        foreach.mul_(layers, factors)
        self.input_scales.apply(layers[0])
        return step

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | self.whitening.get_state(self._step)

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if "stacks" in state:
            self.whitening.set_state(state)
