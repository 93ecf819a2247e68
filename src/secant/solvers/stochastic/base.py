"""The base of the mini-batch solvers. Each iteration has a new batch, and losses of two batches are never compared."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from secant.evaluation.evaluator import Evaluator, Point, Sums
from secant.solvers.base import StochasticSolver
from secant.state import declare_fields

IterationResult = tuple[Point | None, Tensor | None]  # the point to report, and the move to accept

_RELOAD_THRESHOLD = 0.3  # of ‖w‖: more than a clamp or weight decay changes, so other weights have been loaded


class MiniBatchSolver(StochasticSolver):
    checkpoint_fields = declare_fields("velocity", lead="iterate_offset")
    velocity: Tensor | None = None  # the last step
    iterate_offset: Tensor | None = None  # the iterate minus the model's parameters, if those are an average

    @abstractmethod
    def halve_step_size(self) -> None: ...

    @abstractmethod
    def reset_adaptation(self) -> None:
        """Restart the search for the step size."""

    def reset_momentum(self) -> None:
        self.velocity = self.iterate_offset = None

    def handle_edit(self, evaluator: Evaluator, edit_norm: float) -> None:
        """Keep the momentum after an edit that is shorter than the last step, such as a clamp or weight decay."""
        reference = self.velocity if self.iterate_offset is None else self.iterate_offset
        if reference is None or not edit_norm <= evaluator.reducer.compute_norm(reference):
            self.reset_momentum()
            if edit_norm > _RELOAD_THRESHOLD * evaluator.reducer.compute_norm(evaluator.position):
                self.reset_adaptation()

    def evaluate_iterate(self, evaluator: Evaluator, sums: Sums | None) -> tuple[Point, list[Any]]:
        """Evaluate the iterate on the new batch. A non-finite loss raises unless there is a step to roll back."""
        if self.velocity is not None:
            return evaluator.compute_gradient(self.iterate_offset, sums)
        point = evaluator.require_gradient(self.iterate_offset)
        return point, evaluator.reducer.reduce_sums(sums(point.gradient)) if sums else []

    def roll_back(self, evaluator: Evaluator) -> IterationResult:
        """Return to the previous iterate. Raise if its loss is not finite either, since the batch is then invalid."""
        assert self.velocity is not None
        move = -self.velocity if self.iterate_offset is None else self.iterate_offset - self.velocity
        point = evaluator.require_gradient(move) if evaluator.remaining_evaluations else None
        self.reset_momentum()
        self.halve_step_size()
        return point, move
