"""Gauss-Newton's optimality gap: the decrease that the undamped step predicts, once that step is negligible."""

import math

import torch
from torch import Tensor

from secant.jacobian import linear_solvers
from secant.jacobian.linearization import Linearization

_MAX_PARAMETER_COUNT = 500  # the SVD takes cubic time
_BYTES_PER_ENTRY = 24  # the factor and its two matrices of singular vectors, in float64
_MARGIN = 4  # the multiple of its rounding error by which a step may miss zero


def compute_optimality_gap(
    linearization: Linearization, position: Tensor, free: Tensor, epsilon: float, scales: list[float]
) -> float:
    """Return the predicted decrease if the step changes each `free` entry by at most about √ε of it, or else inf.

    A decrease below the rounding error of the residuals is returned as 0. `scales` is empty except for a curve fit.
    """
    shape, squares = linearization.shape, linearization.sum_of_squares
    if shape.parameter_count > min(_MAX_PARAMETER_COUNT, math.sqrt(linearization.memory_budget / _BYTES_PER_ENTRY)):
        return math.inf
    gram_root = linear_solvers.compute_gram_root(linearization.jacobian, linearization.all_reduce, position.device)
    root = torch.cat([gram_root, linearization.curvature.sqrt().diag()])[:, free]
    column_norms = root.norm(dim=0)
    root = root / column_norms
    if not (len(column_norms) and root.isfinite().all()):
        return math.inf
    _, singular_values, vectors = torch.linalg.svd(root, full_matrices=False)
    # Offsets make a curve fit ill-conditioned. In a network, such a condition number indicates redundant units.
    if not singular_values[-1] ** 2 > (epsilon**1.5 if scales else 1e3 * epsilon**2 + 10 * linear_solvers.EPS):
        return math.inf
    inverse_root = vectors.T / singular_values
    projection = linearization.gradient[free] / (2 * column_norms) @ inverse_root
    gap, step = float(projection.square().sum()), (inverse_root @ projection).abs()
    magnitudes = position[free].abs() * column_norms  # like `step`, in units of the residuals
    floor = epsilon * position.new_tensor(scales or 0.0).expand_as(free)[free]  # for a minimum at zero
    tolerance = _MARGIN * math.sqrt(epsilon) * magnitudes + floor * column_norms
    # The errors of the residuals are independent, so their products with the residuals add up as a random walk.
    residual_error = epsilon * float(magnitudes.norm()) if scales else 0.0
    loss_error = residual_error * (residual_error + math.sqrt(squares / (shape.residual_count or 1)))
    if gap <= loss_error and (step <= tolerance).all():
        return 0.0
    # The loss cannot distinguish two points that are closer than this term.
    tolerance += _MARGIN * math.sqrt(epsilon * squares + loss_error) * inverse_root.norm(dim=1)
    return gap if (step <= tolerance).all() else math.inf
