"""The Gauss-Newton model of a loss at one point."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from secant.jacobian.linear_solvers import AllReduce
from secant.jacobian.matrix import Jacobian
from secant.jacobian.solver_selection import JacobianShape


@dataclass(frozen=True)
class Linearization:
    """loss(w + s) ≈ loss + ‖residuals + jacobian · s‖² − ‖residuals‖² + 2 slope · s + curvature · s².

    Each rank holds its own rows of `residuals` and `jacobian`. All other fields are equal on all ranks.
    """

    loss: float
    sum_of_squares: float  # `loss` without its constant and its other terms
    residuals: Tensor
    sqrt_weights: Tensor  # included in `residuals` and `jacobian`
    jacobian: Jacobian
    slope: Tensor
    curvature: Tensor
    gradient: Tensor
    columns: Mapping[Tensor, slice]  # of each parameter
    shape: JacobianShape  # with the mean `residual_count` over the ranks
    entry_count: float  # of `jacobian`, as a mean over the ranks
    memory_budget: float  # bytes that remain for the linear solver
    all_reduce: AllReduce
    is_exact: bool = True  # False if the model lacks or exceeds the loss's curvature
    is_backward_observed: bool = True  # False if an evaluation of the residuals may skip the closure's backward pass
