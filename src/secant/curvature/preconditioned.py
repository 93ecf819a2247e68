"""Subspace memory in preconditioned variables, so that the initial matrix is P² and not the identity."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secant.curvature.factors import WhiteningOptions
from secant.curvature.layers import Layers
from secant.curvature.memory import INITIAL_STEP_LENGTH, Anchor, Damping, Pair, Step, compute_clamp_factor
from secant.curvature.models import InverseHessianModel
from secant.curvature.stacks import Whitening
from secant.curvature.subspace import InverseSubspaceMemory
from secant.evaluation.evaluator import Point
from secant.linalg.basis import Basis
from secant.linalg.host import Array
from secant.linalg.parameters import FlatParameters
from secant.linalg.reducer import divide_by_norm
from secant.state import Stateful, declare_fields
from secant.torch_internals import foreach

# Refreshes are scheduled at geometrically growing pair counts, so that their share of the time falls.
MIN_REFRESH_INTERVAL, REFRESH_GROWTH = 8, 1.3
# Skip a refresh if the gradient norm has fallen by this factor since the last scheduled one. It would slow
# a converging run, and on separable data lead to larger weights, which generalise worse.
FAST_DECREASE_FACTOR = 4.0
# A refresh reads 2 to 16 gradient differences. The limit on the buffer's entries, 16 MiB of float32, decides.
MIN_GRADIENT_COUNT, MAX_GRADIENT_COUNT, MAX_BUFFER_ENTRIES = 3, 17, 2**22
WHITENING_OPTIONS = WhiteningOptions(power=0.33, floor=0.01)  # a step is multiplied by the factors twice
MIN_UPDATE_WEIGHT = 0.4  # of a refresh in the factors' moving average; 1 fits correlated inputs more slowly
# A layer's scale is its relative mean square to the power −LAYER_POWER, as for the factors. The limit
# keeps a layer whose gradient almost vanishes from dominating the step.
LAYER_POWER, MAX_LAYER_SCALE = 0.33, 30.0


class Preconditioner(Stateful):
    """A symmetric, positive definite P, with two Kronecker factors and a scale for each layer.

    P is the identity on entries whose gradient is constant, so that masked parameters do not move.
    """

    checkpoint_fields = declare_fields("scales", refreshes="refresh_count", left_out="_is_constant")

    def __init__(self, parameters: FlatParameters) -> None:
        self._layers, self._reducer = Layers(parameters.shapes, parameters.local_shapes), parameters.reducer
        self._vector, scratch = (torch.zeros_like(parameters.accepted) for _ in range(2))
        self._views = self._layers.split(self._vector)
        self._whitening = Whitening(self._layers, self._vector, scratch, sharded=False, options=WHITENING_OPTIONS)
        self.scales, self.refresh_count = [1.0] * len(self._views), 0
        self._is_constant: Tensor | None = None

    def multiply_vector(self, vector: Tensor) -> Tensor:
        product = self._vector.copy_(vector)
        if self._is_constant is not None:
            product.masked_fill_(self._is_constant, 0)
        self._whitening.apply()
        foreach.mul_(self._views, self.scales)
        return product.clone() if self._is_constant is None else torch.where(self._is_constant, vector, product)

    def update_factors(self, gradients: Sequence[Tensor]) -> None:
        """Update P from the differences of successive `gradients`, normalised so that their squares stay in range."""
        differences = torch.stack(list(gradients)).diff(dim=0)
        for difference in differences:
            divide_by_norm(difference, self._reducer.compute_norm(difference), out=difference)
        is_constant, layers = ~differences.any(0), self._layers.split(differences)
        local_sums = [*(layer.square().mean() for layer in layers), is_constant.sum()]
        *mean_squares, constant_count = self._reducer.reduce_sums(local_sums)
        if not (is_active := np.array(mean_squares) > 0).any():
            return
        self.refresh_count += 1
        self._is_constant = is_constant if constant_count else None
        weight = max(MIN_UPDATE_WEIGHT, 1 / self.refresh_count)
        self._whitening.update_factors(layers, weight, self._reducer)
        log_squares = np.log(np.where(is_active, mean_squares, 1))
        scales = np.exp(LAYER_POWER * is_active * (log_squares[is_active].mean() - log_squares))
        self.scales = scales.clip(1 / MAX_LAYER_SCALE, MAX_LAYER_SCALE).tolist()

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | self._whitening.get_state(self._vector)

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._whitening.set_state(state)


class PreconditionedMemory(InverseSubspaceMemory):
    """A refresh changes P and leaves the basis and the model unchanged. Transforming them exactly gains nothing.

    With bounds or sharded parameters P is the identity: bounds apply to the original variables,
    and dense factors need whole layers.
    """

    checkpoint_fields = InverseSubspaceMemory.checkpoint_fields | declare_fields(
        pairs="pair_count",
        due="next_refresh",
        lowest="min_gradient_norm",
        last_lowest="previous_min_gradient_norm",
        gathered="gradient_buffer",
    )

    def __init__(self, basis: Basis, model: InverseHessianModel, damping: Damping, parameters: FlatParameters) -> None:
        super().__init__(basis, model, damping, parameters.dtype)
        self._parameters = parameters
        self._buffer_size = max(MIN_GRADIENT_COUNT, min(MAX_GRADIENT_COUNT, MAX_BUFFER_ENTRIES // parameters.size))
        self._reset_preconditioner()

    def _reset_preconditioner(self) -> None:
        self.preconditioner: Preconditioner | None = None
        self.gradient_buffer: list[Tensor] = []
        self.pair_count, self.next_refresh = 0, MIN_REFRESH_INTERVAL
        self.min_gradient_norm = self.previous_min_gradient_norm = math.inf

    def clear(self, initial_step_length: float = INITIAL_STEP_LENGTH) -> None:
        super().clear(initial_step_length)
        self._reset_preconditioner()

    def postpone_preconditioner(self, pair_count: int) -> None:
        self.next_refresh = max(self.next_refresh, self.pair_count + pair_count)

    def compute_local_projection(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        return [] if self.preconditioner else super().compute_local_projection(gradients)

    def update(self, pair: Pair | None, anchor: Anchor, retained: Sequence[Point | None]) -> None:
        is_enabled = not (self._parameters.box or self._parameters.is_sharded)
        if self.preconditioner and not is_enabled:
            self._reset_preconditioner()
            self.gradients = {}
        # A step that this memory has not computed has no coordinates in the preconditioned variables.
        if pair and (pair.start.evaluation not in self.gradients or (self.preconditioner and not pair.step.share)):
            pair = None
        super().update(pair, anchor, retained)
        if not (pair and is_enabled):
            return
        self.pair_count, self.min_gradient_norm = self.pair_count + 1, min(self.min_gradient_norm, pair.end.norm)
        if self.next_refresh - self.pair_count < self._buffer_size:
            self.gradient_buffer = [*self.gradient_buffer[1 - self._buffer_size :], pair.end.gradient]
        if self.pair_count < self.next_refresh:
            return
        if self.previous_min_gradient_norm < FAST_DECREASE_FACTOR * self.min_gradient_norm:
            self.preconditioner, self.gradients = self.preconditioner or Preconditioner(self._parameters), {}
            self.preconditioner.update_factors(self.gradient_buffer)
            super().update(None, Anchor(anchor.point), ())
        self.previous_min_gradient_norm, self.gradient_buffer = self.min_gradient_norm, []
        self.next_refresh = max(self.next_refresh + MIN_REFRESH_INTERVAL, round(REFRESH_GROWTH * self.next_refresh))

    def _add_gradients(self, *points: Point) -> list[Array]:
        if not self.preconditioner:
            return super()._add_gradients(*points)
        vectors = [self.preconditioner.multiply_vector(point.gradient) for point in points]
        return self.basis.add_vectors(vectors, [self.basis.rows.reducer.compute_norm(vector) for vector in vectors])

    def compute_newton_step(self, anchor: Point, min_length: float = 0.0, max_length: float = math.inf) -> Step:
        if not self.preconditioner:
            return super().compute_newton_step(anchor, min_length, max_length)
        step = super().compute_newton_step(anchor)
        step.vector = self.preconditioner.multiply_vector(step.vector)
        step.length = self.basis.rows.reducer.compute_norm(step.vector)
        return step.scale_by(compute_clamp_factor(step.length, min_length, max_length))

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"preconditioner": self.preconditioner and self.preconditioner.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        """`state` may be that of an `InverseSubspaceMemory`, or of a run that was not sharded."""
        self._reset_preconditioner()
        super().set_state(state)
        if self._parameters.is_sharded:
            self.gradients = {} if state.get("preconditioner") else self.gradients
            self._reset_preconditioner()
        elif state.get("preconditioner"):
            self.preconditioner = Preconditioner(self._parameters)
            self.preconditioner.set_state(state["preconditioner"])
