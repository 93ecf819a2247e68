"""What a loss's graph costs to evaluate and to differentiate, and the cheapest way to compute each term's Jacobian.

Costs are nanoseconds on a reference CPU core, from counts of operations. They never come from a clock, so that runs
are reproducible. The constants were fitted to timings on that core.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from secant.jacobian import nodes
from secant.jacobian.graph import TermGraph, Work
from secant.jacobian.nodes import Node
from secant.jacobian.terms import LossDecomposition, Term, UnsupportedLossError

MULTIPLICATION_COST = 0.036  # one multiply-add in a large float64 matrix product
PROJECTION_COST = 0.45 * MULTIPLICATION_COST  # the same in float32, in which a subspace's basis is applied
ENTRY_COST = 0.8  # one float64 entry of an elementwise operation
TRANSFORM_COST = 20 * ENTRY_COST  # one entry that takes part in about 20 elementwise operations and copies
OPERATION_COST = 4000.0  # the overhead of one torch operation
GPU_SPEEDUP = 30  # of the arithmetic on an accelerator; an estimate
TYPICAL_RANK = 150  # of the subspace in which a network's step is solved
# Overheads, in operations: of a backward pass, `torch.vmap` and a `LinearMap`; then of the solvers' own code, in a
# quasi-Newton iteration, a geodesic correction and a Gauss-Newton iteration.
_ENGINE_COST, _VMAP_COST, _LINEAR_MAP_COST = 10 * OPERATION_COST, 50 * OPERATION_COST, 100 * OPERATION_COST
_QUASI_NEWTON_COST, _CORRECTION_COST, _GAUSS_NEWTON_COST = (
    60 * OPERATION_COST,
    80 * OPERATION_COST,
    400 * OPERATION_COST,
)
_BATCHED_OVERHEAD = 3  # a backward pass under `vmap` has the overhead of this many plain ones
_MAX_VISITS_PER_NODE, _FREE_VISITS = 10, 10_000  # over all terms, which keeps the traversals linear in the graph


@dataclass
class GraphSummary:
    """Totals over the terms of one evaluation. All are floats, so that they can be averaged over the ranks."""

    evaluation_cost: float = 0  # of the forward and the backward pass
    jacobian_cost: float = 0
    product_cost: float = 0  # of one product with all matrix-free rows
    sum_of_squares: float = 0
    residual_count: float = 0
    operator_row_count: float = 0  # matrix-free rows
    entry_count: float = 0  # of the Jacobian's factors
    # Each is positive if it holds for any term.
    is_nonsmooth: float = 0
    is_inexact: float = 0
    lacks_kernel_form: float = 0
    is_backward_observed: float = 0  # the closure's backward pass cannot be skipped


def estimate_relative_cost(
    summary: GraphSummary, solver_cost: float, evaluation_count: int, position: Tensor, history_size: int
) -> float:
    """Return the cost of a Gauss-Newton iteration in quasi-Newton iterations. `solver_cost` is its linear algebra."""
    size, speedup = len(position), 1 if position.is_cpu else GPU_SPEEDUP
    memory_cost = 0.4 * ENTRY_COST * size * min(size, 2 * history_size) / speedup
    loss_cost = summary.evaluation_cost * (1.1 if summary.is_backward_observed else 0.55)
    corrections_cost = evaluation_count * (loss_cost + _CORRECTION_COST + TRANSFORM_COST * size / speedup)
    jacobian_cost = 1.5 * summary.jacobian_cost + summary.evaluation_cost
    total_cost = jacobian_cost + corrections_cost + solver_cost / speedup + _GAUSS_NEWTON_COST
    return total_cost / (summary.evaluation_cost + _QUASI_NEWTON_COST + memory_cost)


class Strategy(NamedTuple):
    """A way to compute the Jacobian of one term."""

    name: Literal["layers", "columns", "rows", "operator"]
    jacobian_cost: float
    solver_cost: float  # of the products with the result, in one iteration
    entry_count: int  # of the result
    sample_count: int = 0  # for "layers"


class PassCost(NamedTuple):
    """The cost of one backward pass."""

    overhead: float
    arithmetic: float

    @property
    def total(self) -> float:
        return self.overhead + self.arithmetic


class GraphCostEstimator:
    """Accumulates a `GraphSummary`."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.summary = GraphSummary()
        self._trained = {param: index for index, param in enumerate(params)}
        self._speedup = 1 if params[0].is_cpu else GPU_SPEEDUP
        self.release_graph()

    def release_graph(self) -> None:
        """Drop the references to the graph. Each call of `backward` has its own."""
        self._visited: set[Node] = set()
        self._visit_count = 0

    def analyze_term(self, term: Term) -> tuple[TermGraph, PassCost]:
        """Traverse the graph of `term`. A backward pass takes about a third of an evaluation's cost."""
        graph, summary, arithmetic = TermGraph(term, self._trained), self.summary, 0.0
        for node, work in graph.work.items():
            arithmetic += (cost := self._estimate_arithmetic(work))
            if node not in self._visited:
                summary.evaluation_cost += 2 * OPERATION_COST + cost
        self._visited.update(graph.work)
        self._visit_count += len(graph.work)
        if self._visit_count > _MAX_VISITS_PER_NODE * len(self._visited) + _FREE_VISITS:
            raise UnsupportedLossError("the loss has many terms on one long graph, and each needs its own passes")
        overhead = 2 * OPERATION_COST * len(graph.work)
        pass_cost = PassCost(_ENGINE_COST + overhead / 3, arithmetic / 3)
        summary.jacobian_cost += overhead + 2 * pass_cost.total  # the traversal, and the check against autograd
        summary.is_nonsmooth += graph.is_nonsmooth
        summary.residual_count += term.values.numel()
        return graph, pass_cost

    def _estimate_arithmetic(self, work: Work) -> float:
        """Return the cost of one node's forward and backward operations."""
        arithmetic = 3 * ENTRY_COST * work.entry_count + 4 * MULTIPLICATION_COST * work.multiplication_count
        return arithmetic * work.dtype.itemsize / 8 / self._speedup

    def list_strategies(self, graph: TermGraph, cost: PassCost, row_count: int) -> list[Strategy]:
        """Return the strategies for a term with `row_count` residuals, the cheapest first."""
        column_count, row_entries, strategies = graph.parameter_count, graph.count_row_entries(), []
        rank = min(TYPICAL_RANK, row_count, column_count)
        dense_cost = PROJECTION_COST * rank * row_count * column_count / self._speedup
        kernel_cost = MULTIPLICATION_COST * rank * row_count * row_entries / self._speedup
        jvp_entries = sum(layer.jvp_count * math.prod(nodes.get_shape(layer.output)) for layer in graph.layers)
        setup_cost = TRANSFORM_COST * jvp_entries / self._speedup + _LINEAR_MAP_COST * bool(
            graph.get_computed_weights()
        )
        solver_cost = min(dense_cost, kernel_cost) if graph.has_kernel_form() else dense_cost
        for count in graph.guess_sample_counts():
            jacobian_cost = row_count // count * (cost.total + 4 * OPERATION_COST * len(graph.layers)) + setup_cost
            strategies.append(Strategy("layers", jacobian_cost, solver_cost, row_count * row_entries, count))

        def estimate_batch_cost(vector_count: int) -> float:
            return (
                _VMAP_COST + min(vector_count, _BATCHED_OVERHEAD) * cost.overhead + 2 * vector_count * cost.arithmetic
            )

        if min(row_count, column_count) <= 3 * TYPICAL_RANK:  # beyond that, an operator takes fewer products
            entry_count = 2 * row_count * column_count
            strategies.append(
                Strategy("columns", 2 * cost.total + estimate_batch_cost(column_count), dense_cost, entry_count)
            )
            # A backward function may not run under vmap, so rows are the fallback wherever they are more.
            is_batched = row_count <= column_count and not graph.has_custom_function
            rows_cost = estimate_batch_cost(row_count) if is_batched else 2 * row_count * cost.total
            strategies.append(Strategy("rows", rows_cost, dense_cost, entry_count))
        if min(row_count, column_count) > TYPICAL_RANK:
            entry_count = 4 * sum(work.entry_count for work in graph.work.values())
            jacobian_cost = 4 * cost.total + _LINEAR_MAP_COST
            strategies.append(Strategy("operator", jacobian_cost, 2 * estimate_batch_cost(rank), entry_count))
        return sorted(strategies, key=lambda strategy: strategy.jacobian_cost + strategy.solver_cost)

    def record_strategy(self, strategy: Strategy, graph: TermGraph, cost: PassCost, row_count: int) -> None:
        self.summary.entry_count += strategy.entry_count
        self.summary.lacks_kernel_form += strategy.name != "layers" or not graph.has_kernel_form()
        if strategy.name == "operator":
            self.summary.product_cost += 2 * cost.arithmetic
            self.summary.operator_row_count += row_count

    def add_loss(self, loss: LossDecomposition) -> None:
        """Estimate what a `JacobianBuilder` would spend on `loss`, without a backward pass."""
        for term in loss.terms:
            self.summary.sum_of_squares += term.compute_sum()
            if term.parameter is None:
                graph, cost = self.analyze_term(term)
                strategies = self.list_strategies(graph, cost, term.values.numel())
                # A custom function may lack the second derivative that the other strategies need.
                reliable = [each for each in strategies if each.name in ("layers", "rows")]
                strategy = (reliable if graph.has_custom_function and reliable else strategies)[0]
                self.summary.jacobian_cost += strategy.jacobian_cost
                self.record_strategy(strategy, graph, cost, term.values.numel())
        self.release_graph()
