"""Evaluates a closure: counts its calls, validates its result, and reduces it over the ranks."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from secant.evaluation.errors import NonFiniteStartError, StepSkipped, is_numerical_error
from secant.evaluation.evaluator import Point, Sums
from secant.linalg.bounds import Box
from secant.linalg.parameters import FlatParameters
from secant.state import Stateful, declare_fields

_MAX_RELATIVE_NOISE = 0.05  # a larger discrepancy in the loss is attributed to non-convexity, not to rounding
_LOSS_ROUNDING_UNITS = 4  # the typical error of a pairwise sum whose order varies
_MAX_ROUNDED_STEP_UNITS = 10  # rounding the parameters changes a longer step by under 5%
_FLOAT32_EPSILON = torch.finfo(torch.float32).eps


class Evaluation(NamedTuple):
    """A closure may return this in place of the loss. The point keeps the other fields."""

    loss: Tensor
    extras: Any = None
    overlap_change: Tensor | None = None


class ClosureCaller(Protocol):
    """Runs the closure for a driver, and adds terms of its own to the reduction of each loss."""

    needs_repeat: bool  # whether the last call moved the parameters, or bypassed compiled code

    def call_closure(self, context: AbstractContextManager[object]) -> Any: ...
    def get_local_sums(self) -> Sequence[Tensor]: ...
    def receive_totals(self, totals: Sequence[Any]) -> None: ...


class ClosureEvaluator(Stateful):
    checkpoint_fields = declare_fields("point", "evaluations", "loss_is_double", seen_noise="observed_noise")

    def __init__(self, parameters: FlatParameters, caller: ClosureCaller) -> None:
        self.parameters, self.caller = parameters, caller
        self.reducer, self.size, self.epsilon = parameters.reducer, parameters.size, parameters.epsilon
        self.point: Point | None = None
        self.evaluations, self.remaining_evaluations = 0, math.inf
        self.loss_is_double = parameters.dtype == torch.float64  # on all ranks, in the last evaluation
        self.observed_noise = 0.0  # in the loss, beyond its resolution: from cancellation in sums and residuals
        self._averages_gradients = False  # True once the ranks' gradients have differed

    @property
    def position(self) -> Tensor:
        return self.parameters.accepted

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return self.parameters.shapes

    @property
    def box(self) -> Box | None:
        return self.parameters.box

    def get_loss_resolution(self, loss: float) -> float:
        return _LOSS_ROUNDING_UNITS * (self.epsilon if self.loss_is_double else _FLOAT32_EPSILON) * abs(loss)

    def get_loss_noise(self, loss: float) -> float:
        return self.get_loss_resolution(loss) + min(self.observed_noise, _MAX_RELATIVE_NOISE * abs(loss))

    def observe_noise(self, noise: float, loss: float) -> None:
        if noise < _MAX_RELATIVE_NOISE * abs(loss):
            self.observed_noise = max(self.observed_noise, noise)

    def compute_rounding_loss(self, point: Point, move: Tensor, length: float) -> float:
        if length > _MAX_ROUNDED_STEP_UNITS * self.epsilon * point.position_norm:
            return 0.0
        error, reducer = self.parameters.current - self.position - move, self.reducer
        error_square, move_square = reducer.compute_dots((error, error), (move, move))
        move_norm = reducer.compute_norm(move, move_square)
        return reducer.compute_norm(error, error_square) / move_norm if move_norm else 1.0

    def create_undefined_point(self, raised: bool = False) -> Point:
        return Point(math.inf, self.position[:0], evaluation=self.evaluations, raised=raised)

    def require_gradient(self, move: Tensor | None = None) -> Point:
        point = self.read_point(self._call_with_repeat(move))[0]
        if point.loss < math.inf:
            return point
        if not math.isfinite(self.reducer.compute_max_norm(self.position)):
            raise ValueError("A parameter is not finite (NaN or inf) at the starting point. Keep masks in buffers.")
        raise NonFiniteStartError

    def compute_gradient(self, move: Tensor | None, sums: Sums | None = None) -> tuple[Point, list[Any]]:
        try:
            returned = self._call_with_repeat(move)
        except Exception as error:
            if self.reducer.rank_count > 1 or not is_numerical_error(error):
                raise  # on several ranks, the others are blocked in the all-reduce of backward
            return self.create_undefined_point(raised=True), []
        return self.read_point(returned, sums)

    def _call_with_repeat(self, move: Tensor | None) -> Any:
        """A closure may project the parameters after computing its loss. A second call gives the projected loss."""
        returned = self.call_closure(move)
        return self.call_closure(move) if self.caller.needs_repeat and self.remaining_evaluations else returned

    def call_closure(self, move: Tensor | None, context: AbstractContextManager[object] | None = None) -> Any:
        """Run the closure at the accepted point plus `move`, and return what it returns."""
        self.remaining_evaluations -= 1
        self.evaluations += 1
        self.parameters.write_trial_parameters(move)
        self.parameters.clear_gradients()
        try:
            return self.caller.call_closure(context or nullcontext())
        except RuntimeError as error:
            if "through the graph a second time" in str(error) or "modified by an inplace operation" in str(error):
                error.add_note("Each trial needs a new graph. Move the whole forward pass inside the closure.")
            raise

    def read_point(self, returned: Any, sums: Sums | None = None) -> tuple[Point, list[Any]]:
        """Return the point of the last call and the totals of `sums`, with a single reduction."""
        parameters, reducer = self.parameters, self.reducer
        loss, extras, overlap_change = returned if isinstance(returned, Evaluation) else (returned, None, None)
        unprojected = parameters.compute_mean_gradient() if self._averages_gradients else parameters.flatten_gradients()
        if unprojected is None:
            return self._handle_missing_gradient(loss), []
        checksums = [] if self._averages_gradients else parameters.compute_gradient_checksums(unprojected)
        position, gradient, requested = parameters.current, unprojected, sums(unprojected) if sums else ()
        if parameters.box:
            gradient = unprojected.masked_fill(parameters.box.get_active_mask(position, unprojected), 0)
        entry_sums = [gradient.dot(gradient), position.dot(position), unprojected.count_nonzero(), *requested]
        value, (square, position_square, nonzero_count, *totals) = self._reduce_loss(loss, entry_sums, checksums)
        if checksums and len(set(totals.pop())) > 1:
            self._averages_gradients = True
            return self.read_point(returned, sums)
        norm = reducer.compute_norm(gradient, square) if math.isfinite(value) else math.nan
        position_norm = reducer.compute_norm(position, position_square) if position_square else 0.0
        if not (math.isfinite(norm) and math.isfinite(position_norm)):
            return self.create_undefined_point(), []
        point = Point(value, gradient, norm, self.evaluations, position_norm=position_norm, extras=extras)
        point.overlap_change, point.unprojected_gradient = overlap_change, unprojected
        point.zero_count = self.size - int(nonzero_count)
        return point, totals

    def _reduce_loss(self, loss: Any, entry_sums: list[Tensor], checksums: list[Tensor]) -> tuple[float, list[Any]]:
        """Return the mean loss, and the totals of `entry_sums` and then of `checksums`."""
        terms, rank_count = [self.convert_loss(loss)], self.reducer.rank_count
        is_double = (loss.dtype if isinstance(loss, Tensor) else self.parameters.dtype) == torch.float64
        if rank_count > 1:  # the loss's resolution decides branches, so all ranks use the coarsest dtype
            terms.append(torch.tensor(is_double, device="cpu"))
        totals = self.reducer.reduce_sums(entry_sums, [*checksums, *terms, *self.caller.get_local_sums()])
        loss_index = len(entry_sums) + len(checksums)
        self.loss_is_double = totals[loss_index + 1] == rank_count if rank_count > 1 else is_double
        self.caller.receive_totals(totals[loss_index + len(terms) :])
        return totals[loss_index] / rank_count, totals[:loss_index]

    def _handle_missing_gradient(self, returned: Any) -> Point:
        if self.reducer.rank_count == 1 and returned is None:
            raise StepSkipped
        if self.reducer.rank_count == 1 and not self.convert_loss(returned).isfinite():
            return self.create_undefined_point()
        raise RuntimeError(
            "The closure left no gradient on any of the optimizer's parameters. Call loss.backward() in it, "
            "after zero_grad() and on every rank, and check that the optimizer was given this model's parameters."
        )

    def convert_loss(self, returned: Any) -> Tensor:
        if isinstance(returned, Tensor):
            if returned.numel() == 1 and not returned.is_complex():
                loss: Tensor = returned.full_tensor() if hasattr(returned, "full_tensor") else returned
                return loss.reshape(()) if loss.ndim else loss
            found = f"a {returned.dtype} tensor of shape {tuple(returned.shape)}"
        elif isinstance(returned, Real):
            return torch.scalar_tensor(float(returned), dtype=torch.float64, device="cpu")
        else:
            found = "None" if returned is None else f"a {type(returned).__name__}"
        raise ValueError(f"The closure must return the loss as one real scalar, but it returned {found}.")
