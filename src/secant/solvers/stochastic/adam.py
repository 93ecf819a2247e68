"""Adam on the flat parameters, so that a warm-up has the same rollback, bounds and checkpoints as other solvers."""

import math

from torch import Tensor

from secant.evaluation.evaluator import Evaluator, Point
from secant.linalg.rows import Rows
from secant.solvers.base import StepOptions, StochasticSolver
from secant.state import declare_fields

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8  # the defaults of torch.optim.Adam


class Adam(StochasticSolver):
    """A step to a non-finite loss is rejected, and sets `failed`."""

    checkpoint_fields = declare_fields("moments", "failed", steps="step_count")

    def __init__(self, evaluator: Evaluator) -> None:
        self.moments = Rows(2, evaluator.position, evaluator.reducer)
        self.moments.data.zero_()
        self.moments.count, self.step_count, self.failed = 2, 0, False

    def iterate(self, evaluator: Evaluator, options: StepOptions, iteration: int) -> tuple[Point | None, Tensor | None]:
        current = evaluator.point or evaluator.require_gradient()
        if not evaluator.remaining_evaluations:
            return current, None
        self.step_count += 1
        mean = self.moments.data[0].lerp_(current.gradient, 1 - _BETA1) / (1 - _BETA1**self.step_count)
        square = self.moments.data[1].lerp_(current.gradient**2, 1 - _BETA2) / (1 - _BETA2**self.step_count)
        move = mean.div_(square.sqrt_().add_(_EPSILON)).mul_(-options.lr)
        point = evaluator.compute_gradient(move)[0]
        self.failed = point.loss == math.inf
        return (current, None) if self.failed else (point, move)

    def handle_edit(self, evaluator: Evaluator, edit_norm: float) -> None:
        evaluator.point = None
