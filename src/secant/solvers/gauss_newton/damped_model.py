"""The damped linear model of a sum of squares, and the steps that minimize it."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from secant.jacobian import linear_solvers, solver_selection
from secant.jacobian.cost_model import MULTIPLICATION_COST, TRANSFORM_COST
from secant.jacobian.kernel import get_kernel_width
from secant.jacobian.linearization import Linearization
from secant.solvers.gauss_newton.metric import Metric

_MAX_CORRECTION = 2.0  # relative to the uncorrected step; beyond it the fixed-point iteration diverges
_ANDERSON_RIDGE = 1e-10  # on the normalized Gram matrix of corrections, which become nearly collinear


class DampedModel:
    """Adds the penalty Σ ridge · `damping` · u² on the step's distance from a center, in the variables of `metric`.

    It changes the Jacobian of `linearization` to those variables in place. With `uses_qr` it solves by a QR
    decomposition, which keeps the small singular values that the parameters of a curve fit depend on.
    """

    def __init__(
        self,
        linearization: Linearization,
        metric: Metric,
        damping: Tensor,
        previous_rank: float,
        generator: torch.Generator,
        uses_qr: bool = False,
    ) -> None:
        self.linearization, self._metric, self._generator = linearization, metric, generator
        self._previous_rank, self._uses_qr = previous_rank, uses_qr
        self._unmasked_scale = (linearization.curvature + damping).rsqrt()
        self._free: Tensor | None = None
        metric.transform_jacobian(linearization.jacobian)
        self.cost = TRANSFORM_COST * linearization.entry_count  # equal on all ranks, because it decides branches

    def factorize(self, ridge: float, free: Tensor) -> float:
        """Let the `free` entries move. Return `ridge`, which is raised if the factorization fails."""
        if self._free is None or not torch.equal(free, self._free):
            self._free, self._scale = free, self._unmasked_scale * free
            self.system = self._build_system()
        self._factor, self._ridge = self.system.factorize(ridge)
        self.cost += solver_selection.estimate_cholesky_cost(len(self._factor))
        return self._ridge

    def _build_system(self) -> linear_solvers.System:
        linearization, scale, generator = self.linearization, self._scale, self._generator
        jacobian, shape, all_reduce = linearization.jacobian, linearization.shape, linearization.all_reduce
        shape = replace(shape, kernel_width=None if shape.is_distributed else get_kernel_width(jacobian, scale))
        if self._uses_qr:
            choice = solver_selection.select_column_solver(shape)
        else:
            choice = solver_selection.select_solver(shape, self._previous_rank, linearization.memory_budget)
        match choice.name:
            case "columns" if self._uses_qr:
                system = linear_solvers.build_qr_system(jacobian, scale, all_reduce)
            case "columns":
                system = linear_solvers.build_column_system(jacobian, scale, all_reduce)
            case "rows":
                system = linear_solvers.build_row_system(jacobian, scale)
            case "kernel":
                system = linear_solvers.build_kernel_system(jacobian, scale)
            case "pivots":
                system = linear_solvers.build_pivoted_system(jacobian, scale, choice.size, generator)
                choice = replace(choice, cost=solver_selection.estimate_pivoted_cost(shape, len(system.gram)))
            case "sketch":
                gradient = self._metric.transform_gradient(linearization.gradient)
                system = linear_solvers.build_sketched_system(
                    jacobian, scale, choice.size, gradient, generator, all_reduce
                )
        self.cost += choice.cost
        row_count = shape.residual_count if choice.name == "columns" else len(system.gram)
        self._correction_cost = 2 * MULTIPLICATION_COST * shape.parameter_count * row_count
        return system

    def predict_decrease(self, step: Tensor) -> float:
        linearization = self.linearization
        change = linearization.jacobian.compute_jvp(self._metric.compute_variables(step))
        increase = linearization.all_reduce(change.dot(2 * linearization.residuals + change))
        return -float(increase + step.dot(2 * linearization.slope + linearization.curvature * step))

    def generate_steps(self, center: Tensor, fixed: Tensor) -> Generator[Tensor, Tensor, None]:
        """Yield the model's minimizer. Then, sent the true residuals at the last step, yield a corrected step.

        The corrected step solves Jᵀ r(w + s) + penalty · (s − center) = 0. Each correction reuses the factorization,
        and Anderson mixing combines them. The first is the geodesic acceleration of Transtrum and Sethna (2012).
        The entries that are not free move as in `fixed`.
        """
        linearization, system, ridge, scale = self.linearization, self.system, self._ridge, self._scale
        center = torch.where(scale > 0, center, fixed)
        center -= (linearization.curvature * center + linearization.slope) * scale.square() / ridge
        shift = self._metric.compute_variables(center)
        residuals = linearization.residuals + linearization.jacobian.compute_jvp(shift)
        solution = -linear_solvers.solve_cholesky(self._factor, system.reduce(residuals))
        uncorrected = step = system.expand(solution)
        max_distance = _MAX_CORRECTION * float((step + torch.where(scale > 0, shift / scale, 0)).norm())
        iterates: list[Tensor] = []
        errors, duals = [], []
        while not iterates or float((step - uncorrected).norm()) <= max_distance:
            self.cost += self._correction_cost
            residuals = yield center + self._metric.compute_step(scale * step)
            errors.append(error := system.reduce(residuals) + ridge * solution)
            correction = -linear_solvers.solve_cholesky(self._factor, error)
            iterates.append(solution + correction)
            # The products of `duals` and `errors` measure each correction in the norm of the damped model.
            duals.append(error + ridge * correction if system.is_dual else -correction)
            if (
                weights := _compute_anderson_weights((torch.stack(duals) @ torch.stack(errors).T).cpu().numpy())
            ) is None:
                return
            solution = torch.from_numpy(weights).to(solution) @ torch.stack(iterates)
            step = system.expand(solution)


def _compute_anderson_weights(gram: np.ndarray) -> np.ndarray | None:
    """Return the weights with sum 1 that give the shortest combination of vectors with this Gram matrix."""
    if not (np.isfinite(gram).all() and (gram.diagonal() > linear_solvers.TINY).all()):
        return None
    scale = gram.diagonal() ** -0.5
    normalized = (gram + gram.T) / 2 * scale * scale[:, None] + _ANDERSON_RIDGE * np.eye(len(scale))
    weights = scale / scale.max() * np.linalg.lstsq(normalized, scale / scale.max())[0]
    return weights / weights.sum() if weights.sum() > 0 else None
