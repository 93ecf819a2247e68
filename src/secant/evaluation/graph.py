"""The residuals of a closure's loss and their Jacobian, with every decision shared by all ranks."""

import math
from collections.abc import Callable
from dataclasses import astuple, replace
from typing import Any

import torch
from torch import Tensor

from secant.evaluation.closure import ClosureEvaluator, Evaluation
from secant.evaluation.errors import StepSkipped, is_numerical_error
from secant.evaluation.evaluator import Point
from secant.jacobian.builder import JacobianBuilder
from secant.jacobian.cost_model import GraphCostEstimator, GraphSummary
from secant.jacobian.intercept import InterceptBackward
from secant.jacobian.linearization import Linearization
from secant.jacobian.solver_selection import JacobianShape
from secant.jacobian.terms import LossDecomposition, UnsupportedLossError
from secant.torch_internals import bypass_compiled_code

_JACOBIAN_OVERHEAD = 1.4  # memory per byte of the factors: the metric copies one layer at a time


class GraphEvaluator(ClosureEvaluator):
    """Adds the methods of `Evaluator` that read the closure's autograd graph. Each calls the closure once."""

    def estimate_costs(self) -> tuple[Point, GraphSummary, JacobianShape]:
        estimator = GraphCostEstimator(self.parameters.tensors)
        point, intercept = self._evaluate_graph(estimator.add_loss)
        summary, shape, _ = self._average_over_ranks(intercept, estimator.summary)
        return point, summary, shape

    def linearize(
        self, generator: torch.Generator, memory_budget: float, max_passes: float
    ) -> tuple[Point, GraphSummary, Linearization]:
        builder = JacobianBuilder(self.parameters.tensors, generator, memory_budget / 2, max_passes)
        point, intercept = self._evaluate_graph(builder.add_loss)
        summary, shape, (byte_count, epsilon) = self._average_over_ranks(
            intercept, builder.estimator.summary, builder.byte_count, builder.epsilon
        )
        jacobian, sqrt_weights = builder.get_jacobian(), torch.cat(builder.sqrt_weights)
        residuals, all_reduce = torch.cat(builder.values) * sqrt_weights, self.reducer.all_reduce
        slope, curvature, vjp = all_reduce(
            torch.stack([builder.slope, builder.curvature, jacobian.compute_vjp(residuals)])
        )
        linearization = Linearization(
            loss=point.loss,
            sum_of_squares=summary.sum_of_squares,
            residuals=residuals,
            sqrt_weights=sqrt_weights,
            jacobian=jacobian,
            slope=slope,
            curvature=curvature,
            gradient=2 * (vjp + slope),
            columns=builder.columns,
            shape=shape,
            entry_count=summary.entry_count,
            memory_budget=memory_budget - _JACOBIAN_OVERHEAD * byte_count,
            all_reduce=all_reduce,
            is_exact=not summary.is_inexact,
            is_backward_observed=bool(summary.is_backward_observed),
        )
        if (gradient := point.unprojected_gradient) is not None and not _matches_gradient(
            linearization, gradient, epsilon
        ):
            raise UnsupportedLossError("the closure's gradient is not that of its loss, as when it edits the gradient")
        return point, summary, linearization

    def compute_loss(self, move: Tensor, linearization: Linearization) -> tuple[float, Tensor | None]:
        reducer, sqrt_weights = self.reducer, linearization.sqrt_weights
        values = [sqrt_weights[:0]]

        def collect_residuals(loss: LossDecomposition) -> None:
            values.extend(term.values.flatten() for term in loss.terms if term.parameter is None)

        try:
            returned, intercept = self._call_intercepted(
                move, collect_residuals, defer=not linearization.is_backward_observed
            )
        except Exception as error:
            if reducer.rank_count > 1 or not is_numerical_error(error):
                raise
            return math.inf, None
        loss, residuals = returned.loss if isinstance(returned, Evaluation) else returned, torch.cat(values)
        if loss is None and reducer.rank_count == 1:
            raise StepSkipped
        is_changed = torch.tensor(bool(intercept.refusal) or residuals.shape != sqrt_weights.shape, device="cpu")
        total, changed_count, *others = reducer.reduce_sums(
            (), [self.convert_loss(loss), is_changed, *self.caller.get_local_sums()]
        )
        self.caller.receive_totals(others)
        if not math.isfinite(total):
            return math.inf, None
        return total / reducer.rank_count, None if changed_count else residuals * sqrt_weights

    def _evaluate_graph(self, add_loss: Callable[[LossDecomposition], None]) -> tuple[Point, InterceptBackward]:
        if self.parameters.is_sharded:
            raise UnsupportedLossError("the parameters or the memory are sharded between ranks")
        if self.parameters.device.type == "mps":
            raise UnsupportedLossError("this device has no float64")
        returned, intercept = self._call_intercepted(None, add_loss, defer=False)
        return self.read_point(returned)[0], intercept

    def _call_intercepted(
        self, move: Tensor | None, add_loss: Callable[[LossDecomposition], None], defer: bool
    ) -> tuple[Any, InterceptBackward]:
        intercept = InterceptBackward(self.parameters.tensors, add_loss, 1 / self.reducer.rank_count, defer)
        with bypass_compiled_code():  # a compiled model is one node, which hides its layers
            return self.call_closure(move, intercept), intercept

    def _average_over_ranks(
        self, intercept: InterceptBackward, summary: GraphSummary, *numbers: float
    ) -> tuple[GraphSummary, JacobianShape, list[float]]:
        """Return the means of `summary` and `numbers`, but the total sum of squares. If any rank refuses, all raise."""
        rank_count = self.reducer.rank_count
        # Under DDP a backward pass is a collective, which one rank alone could not run late.
        summary = replace(summary, is_backward_observed=intercept.is_backward_observed or rank_count > 1)
        local = torch.tensor([bool(intercept.refusal), *numbers, *astuple(summary)], dtype=torch.float64, device="cpu")
        is_refused, *means = (self.reducer.reduce_sums((), [local])[0] / rank_count).tolist()
        if is_refused:
            raise UnsupportedLossError(intercept.refusal or "another rank cannot read its loss")
        summary = GraphSummary(*means[len(numbers) :])
        summary.sum_of_squares *= rank_count
        row_count = math.ceil(summary.residual_count)
        kernel_width = None if summary.lacks_kernel_form or not row_count else int(summary.entry_count / row_count)
        shape = JacobianShape(
            row_count, self.size, kernel_width, rank_count > 1, summary.operator_row_count, summary.product_cost
        )
        return summary, shape, means[: len(numbers)]


def _matches_gradient(linearization: Linearization, gradient: Tensor, epsilon: float) -> bool:
    """Compare with the closure's `gradient`, except at its zeros, which may be masked and which the solver holds."""
    error, tolerance = float(((linearization.gradient - gradient) * (gradient != 0)).norm()), math.sqrt(epsilon)
    if error <= tolerance * float(linearization.gradient.norm()):
        return True
    # Near a minimum the terms of a gradient cancel, so its rounding error follows a sum with random signs.
    residuals = linearization.residuals
    signs = torch.randint(2, residuals.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    uncancelled = linearization.all_reduce(
        linearization.jacobian.compute_vjp(residuals * (2 * signs.to(residuals) - 1))
    )
    return error <= 10 * tolerance * float(uncancelled.norm() + linearization.slope.norm())
