"""Selection of the cheapest linear solver that fits in memory. Costs are in the units of `cost_model`."""

from dataclasses import dataclass
from typing import Literal

from secant.jacobian.cost_model import ENTRY_COST, MULTIPLICATION_COST, OPERATION_COST, PROJECTION_COST
from secant.jacobian.linear_solvers import MIN_RANK
from secant.jacobian.terms import UnsupportedLossError

_RANK_GROWTH, _RANK_INCREMENT = 1.35, 16  # a subspace needs a higher rank as the damping falls
_MIN_USEFUL_RANK = 8  # with less memory than this rank takes, the loss is refused
_GRAM_COST = 0.6 * MULTIPLICATION_COST  # per product: `add_gram` computes the lower triangle and its diagonal panels
_SUBSPACE_OVERHEAD = 150 * OPERATION_COST  # the operations of either subspace solver
_GRAM_BYTES = 3 * 8  # per entry: the Gram matrix, a shifted copy and the Cholesky factor, in float64


@dataclass(frozen=True)
class JacobianShape:
    residual_count: int
    parameter_count: int
    kernel_width: int | None  # multiplications per entry of JJᵀ, or None if JJᵀ has no factored form
    is_distributed: bool  # whether several ranks each hold `residual_count` rows
    operator_row_count: float = 0.0  # rows without factors, which are known through products only
    product_cost: float = 0.0  # of one product with those rows


@dataclass(frozen=True)
class SolverChoice:
    name: Literal["columns", "rows", "kernel", "pivots", "sketch"]
    size: int  # of the Gram matrix, at most
    cost: float  # of building it


def estimate_cholesky_cost(size: int) -> float:
    return MULTIPLICATION_COST * size**3 / 4 + 3 * ENTRY_COST * size**2


def _estimate_dense_cost(shape: JacobianShape, gram_size: int) -> float:
    """Return the cost of forming the Jacobian and a Gram matrix of `gram_size` from it."""
    entry_count = shape.residual_count * shape.parameter_count
    return (_GRAM_COST * gram_size + 3 * ENTRY_COST) * entry_count + shape.operator_row_count * shape.product_cost


def estimate_pivoted_cost(shape: JacobianShape, rank: int) -> float:
    per_entry = MULTIPLICATION_COST * ((shape.kernel_width or 0) + 1.5 * rank) + 10 * ENTRY_COST
    return shape.residual_count * rank * per_entry + _SUBSPACE_OVERHEAD


def _estimate_sketch_cost(shape: JacobianShape, rank: int) -> float:
    """Return the cost of the projection, two Gram matrices, a triangular solve, and the sketch itself."""
    n, d = shape.residual_count, shape.parameter_count
    factored_entries = max(0.0, n - shape.operator_row_count) * d
    per_direction = PROJECTION_COST * factored_entries + _GRAM_COST * rank * (2 * d + n) + 2 * shape.product_cost
    return rank * per_direction + ENTRY_COST * (factored_entries + 8 * rank * d) + _SUBSPACE_OVERHEAD


def select_column_solver(shape: JacobianShape) -> SolverChoice:
    return SolverChoice("columns", shape.parameter_count, _estimate_dense_cost(shape, shape.parameter_count))


def select_solver(shape: JacobianShape, previous_rank: float, memory_budget: float) -> SolverChoice:
    """`previous_rank` is what the last subspace needed."""
    n, d, kernel_width = shape.residual_count, shape.parameter_count, shape.kernel_width
    target_rank = int(_RANK_GROWTH * previous_rank) + _RANK_INCREMENT
    choices = []
    if _GRAM_BYTES * d * d <= memory_budget:
        choices.append(select_column_solver(shape))
    if not shape.is_distributed and _GRAM_BYTES * n * (n + d / 2) <= memory_budget:
        choices.append(SolverChoice("rows", n, _estimate_dense_cost(shape, n)))
    if not shape.is_distributed and kernel_width:
        if _GRAM_BYTES * n * n <= memory_budget:
            choices.append(SolverChoice("kernel", n, (_GRAM_COST * kernel_width + 3 * ENTRY_COST) * n * n))
        # The pivoted solver stops by itself, so it gets room for twice the target. It holds five rank × n matrices.
        max_rank = min(n, 2 * target_rank + MIN_RANK, int(memory_budget / (5 * 8 * n)))
        if max_rank >= _MIN_USEFUL_RANK:
            choices.append(SolverChoice("pivots", max_rank, estimate_pivoted_cost(shape, min(max_rank, target_rank))))
    # Per direction, the sketch holds two vectors of each length, and rows of four small matrices.
    max_rank = min(target_rank, d, int(memory_budget / (8 * (2 * d + 2 * n + 4 * min(n, d, target_rank)))))
    if max_rank >= _MIN_USEFUL_RANK:
        choices.append(SolverChoice("sketch", max_rank, _estimate_sketch_cost(shape, max_rank)))
    if not choices:
        raise UnsupportedLossError(f"a Jacobian of {n:,} residuals by {d:,} parameters needs a larger memory_budget")

    def get_priority(choice: SolverChoice) -> tuple[int, float]:
        """A subspace that `memory_budget` truncates comes last, whatever its cost."""
        is_subspace = choice.name in ("pivots", "sketch")
        missing_rank = max(0, min(target_rank, n, d) - choice.size) if is_subspace else 0
        gram_size = min(choice.size, target_rank) if is_subspace else choice.size
        return missing_rank, choice.cost + 1.5 * estimate_cholesky_cost(gram_size)  # every other step is refactorized

    return min(choices, key=get_priority)
