"""Assembles the Jacobian of a loss from those of its terms, each checked against autograd."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from secant.jacobian import nodes
from secant.jacobian.cost_model import GraphCostEstimator, PassCost, Strategy
from secant.jacobian.graph import count_real_entries
from secant.jacobian.matrix import Jacobian
from secant.jacobian.products import compute_vjp
from secant.jacobian.strategies import TermDifferentiator, assign_columns
from secant.jacobian.terms import LossDecomposition, Term, UnsupportedLossError


class JacobianBuilder:
    """Collects the terms of all `backward` calls of one evaluation.

    The loss near the parameters is then ‖residuals + jacobian · s‖² + 2 slope · s + curvature · s², up to a constant.
    `curvature` stands for parameters that are squared directly, and `slope` for those and the loss's remainder.
    `max_passes` limits the cost of each term, in backward passes.
    """

    def __init__(
        self, params: Sequence[Tensor], generator: torch.Generator, memory_budget: float, max_passes: float
    ) -> None:
        self._generator, self._memory_budget, self._max_passes = generator, memory_budget, max_passes
        self.columns = assign_columns({param: count_real_entries(param) for param in params})
        self.slope = params[0].new_zeros(sum(map(count_real_entries, params)), dtype=torch.float64)
        self.curvature = torch.zeros_like(self.slope)
        self.values, self.sqrt_weights = [self.slope[:0]], [self.slope[:0]]  # of each term's residuals
        self.estimator, self.byte_count = GraphCostEstimator(params), 0
        self.epsilon = max(torch.finfo(dtype or p.dtype).eps for p in params for dtype in (p.dtype, p.grad_dtype))
        self._jacobian = Jacobian([], 0, len(self.slope), torch.float32)

    def get_jacobian(self) -> Jacobian:
        return self._jacobian.to(self._jacobian.dtype)

    def add_loss(self, loss: LossDecomposition) -> None:
        self.estimator.summary.is_inexact += not loss.is_exact
        for term in loss.terms:
            if not term.weights.min() >= 0:
                raise UnsupportedLossError(
                    "the loss is not a sum of squares: a square has a negative or undefined weight"
                )
            self.estimator.summary.sum_of_squares += term.compute_sum()
            if (param := term.parameter) is None:
                self._add_rows(term)
            else:
                self.curvature[self.columns[param]] += term.weights.flatten()
                self.slope[self.columns[param]] += (term.weights * term.values).flatten()
        if loss.remainder:
            edges, cotangents = zip(*loss.remainder, strict=True)
            cotangent = torch.cat([part.flatten() for part in cotangents])
            self.slope += compute_vjp(edges, [*map(nodes.get_edge, self.columns)], cotangent) / 2
        self.estimator.release_graph()

    def _add_rows(self, term: Term) -> None:
        dtype, whole = torch.promote_types(term.values.dtype, torch.float32), self._jacobian
        sqrt_weights, (graph, cost) = term.weights.flatten().to(dtype).sqrt(), self.estimator.analyze_term(term)
        self.epsilon = max(self.epsilon, graph.epsilon)
        part = self._compute_jacobian(
            TermDifferentiator(term, graph, sqrt_weights, self.columns, self._generator), cost
        )
        start, stop = whole.residual_count, whole.residual_count + len(sqrt_weights)
        whole.blocks.extend(
            replace(each, rows=slice(start + each.rows.start, stop, each.rows.step)) for each in part.blocks
        )
        whole.operators.extend(replace(each, rows=slice(start, stop)) for each in part.operators)
        self._jacobian = replace(whole, residual_count=stop, dtype=torch.promote_types(whole.dtype, dtype))
        self.values.append(term.values.flatten())
        self.sqrt_weights.append(sqrt_weights)
        self.byte_count += dtype.itemsize * part.count_entries()

    def _compute_jacobian(self, term: TermDifferentiator, cost: PassCost) -> Jacobian:
        """Try the strategies that fit the limits, until a result agrees with autograd."""
        graph, like, summary = term.graph, term.sqrt_weights, self.estimator.summary
        if not graph.parameter_count:
            return term.create_dense(like.new_zeros(len(like), 0))
        probe = torch.randn(len(like), generator=self._generator, dtype=like.dtype, device="cpu").to(like)
        expected = torch.zeros_like(self.slope)
        expected[term.get_column_indices(graph.params.values())] = term.compute_vjp(probe).double()
        if not (tolerance := self.epsilon**0.5 * float(expected.norm())) < torch.inf:
            raise UnsupportedLossError("the Jacobian of the residuals is not finite")
        if graph.has_custom_function and not term.is_additive(probe, self.epsilon**0.5):
            raise UnsupportedLossError("the backward pass of a custom autograd.Function is not linear in its gradient")
        mixing = obstacle = ""
        for strategy in self.estimator.list_strategies(graph, cost, len(like)):
            if limit := self._find_exceeded_limit(strategy, cost, like.itemsize):
                obstacle = obstacle or limit
                continue
            for jacobian in term.generate_jacobians(strategy):
                summary.jacobian_cost += strategy.jacobian_cost
                if (jacobian.compute_vjp(probe) - expected).norm() <= tolerance:
                    self.estimator.record_strategy(strategy, graph, cost, len(like))
                    return jacobian
            if strategy.name == "layers":
                mixing = ", mixes its samples as BatchNorm or a stencil does"
        raise UnsupportedLossError(
            f"the loss {term.describe_bottleneck()}{mixing}, and {obstacle or 'its graph has no second derivative'}"
        )

    def _find_exceeded_limit(self, strategy: Strategy, cost: PassCost, itemsize: int) -> str:
        if (byte_count := self.byte_count + itemsize * strategy.entry_count) > self._memory_budget:
            return f"its Jacobian needs {byte_count / 2**20:,.1f} MiB, more than half of memory_budget"
        pass_count = (strategy.jacobian_cost + strategy.solver_cost * (strategy.name == "operator")) / cost.total
        return f"its Jacobian would cost {pass_count:,.0f} backward passes" if pass_count > self._max_passes else ""
