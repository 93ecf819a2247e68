"""Inversion of a Hessian that is known by its products, with an error estimate."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from secant.linalg.host import Array

MAX_RELATIVE_ERROR = 0.01  # of a variance, which leaves two correct digits in a standard error
MAX_DIRECT_SIZE = 500  # above it, conjugate gradients usually need fewer products than the dense matrix
SAFETY_FACTOR = 10  # an observed error may exceed its estimate by this factor by chance
_EQUILIBRATION_STEPS, _PROBE_COUNT = 8, 4  # each step halves the logarithm of the error in `scale`
_RESIDUAL_TOLERANCE = 1e-12  # conjugate gradients reach it in float64, and resolve condition numbers up to 1e10

Indices = NDArray[np.intp]
# Maps (directions, scale) to (products, absolute errors), one per row. Errors are compared in units of 1 / scale.
Multiply = Callable[[Array, Array], tuple[Array, Array]]


class HessianError(ValueError):
    """The Hessian has no positive definite inverse that is accurate to `MAX_RELATIVE_ERROR`."""


def draw_probes(scale: Array, count: int, seed: int = 0) -> Array:
    """Return random directions, equal on all ranks, whose entries have the order of magnitude of `scale`."""
    generator, shape = np.random.default_rng(seed), (count, len(scale))
    return scale * generator.uniform(0.5, 1.5, shape) * generator.choice([-1.0, 1.0], shape)


def equilibrate(multiply: Multiply, scale: Array) -> Array:
    """Refine `scale` until each row of diag(scale) H diag(scale) has about unit norm (Ruiz's iteration)."""
    for seed in range(_EQUILIBRATION_STEPS):
        norms = np.abs(scale * multiply(draw_probes(scale, _PROBE_COUNT, seed + 1), scale)[0]).mean(0)
        scale = scale / np.sqrt(np.where(norms > 0, norms, 1))
    return scale


def invert_matrix(matrix: Array, error: Array, indices: Indices) -> Array:
    """Invert `matrix`, whose entries have the absolute `error`. Messages name row i as parameter `indices[i]`."""
    if not (finite := np.isfinite(matrix + error).all(1)).all():
        raise HessianError(f"The gradient has no finite derivative in parameter indices {indices[~finite][:8]}.")
    scale = 1 / np.sqrt(np.where(matrix.diagonal(), np.abs(matrix.diagonal()), 1))
    matrix, error = (scale * array * scale[:, None] for array in (matrix, error))
    error = np.maximum(error + error.T, np.abs(matrix - matrix.T)) / 2
    eigenvalues, eigenvectors = np.linalg.eigh((matrix + matrix.T) / 2)
    # To first order, independent errors of the entries change eigenvalue k by this standard deviation.
    weights = eigenvectors**2
    deviations = np.sqrt(2 * (weights * (error**2 @ weights)).sum(0))
    deviations += np.finfo(float).eps * np.abs(eigenvalues).max(initial=0)
    if (unresolved := deviations >= MAX_RELATIVE_ERROR * eigenvalues).any():
        index = unresolved.argmax()
        if eigenvalues[index] < -SAFETY_FACTOR * deviations[index]:
            cause = "is not positive definite: this is no minimum, or parameters are redundant"
        elif deviations[index] >= MAX_RELATIVE_ERROR:
            cause = "is noise: parameters have no effect, or the gradient is noisy, discontinuous or not that of a loss"
        else:
            cause = "is singular to working precision: parameters are redundant, or need a more precise gradient"
        raise HessianError(
            f"The Hessian {cause}. Scaled to a unit diagonal, it has the eigenvalue {eigenvalues[index]:.2g} ± "
            f"{deviations[index]:.1g} along parameter indices "
            f"{indices[weights[:, index] >= weights[:, index].max() / SAFETY_FACTOR][:8]}."
        )
    factor = scale[:, None] * eigenvectors / np.sqrt(eigenvalues)
    return np.asarray(factor @ factor.T)


@dataclass
class Hessian:
    """The Hessian in the parameters at `indices`. Its inverse is zero in the others, of `size` in total."""

    multiply: Multiply
    scale: Array  # about 1 / sqrt(diagonal)
    indices: Indices
    size: int

    def compute_matrix(self) -> tuple[Array, Array]:
        """Return the dense matrix and the absolute error of each entry."""
        matrix, error = (rows / self.scale[:, None] for rows in self.multiply(np.diag(self.scale), self.scale))
        # A product that contradicts the matrix reveals errors that neither asymmetry nor `error` shows.
        probe = draw_probes(self.scale, 1)
        product, product_error = self.multiply(probe, self.scale)
        excess = np.abs(probe @ matrix - product) - SAFETY_FACTOR * (np.abs(probe) @ error + product_error)
        return matrix, error + np.diag(np.fmax(excess[0], 0) / self.scale)

    @cached_property
    def inverse(self) -> Array:
        inverse = np.zeros((self.size, self.size))
        if len(self.indices):
            inverse[np.ix_(self.indices, self.indices)] = invert_matrix(*self.compute_matrix(), self.indices)
        return inverse

    def solve_system(self, columns: Array, max_dense_size: float) -> Array:
        """Return `inverse @ columns`. Form `inverse` only if it is small, or if conjugate gradients fail."""
        if len(self.indices) > MAX_DIRECT_SIZE and "inverse" not in vars(self):
            try:
                solutions = np.zeros(columns.shape)
                for solution, column in zip(solutions.T, columns[self.indices].T, strict=True):
                    solution[self.indices] = self._solve_and_verify(column)
                return solutions
            except HessianError:
                if self.size > max_dense_size:
                    raise
        return np.asarray(self.inverse @ columns)

    def _solve_and_verify(self, vector: Array) -> Array:
        """One step of iterative refinement, with the product's error added to the residual, estimates the error."""
        if not vector.any():
            return vector
        solution = self._run_conjugate_gradients(vector)
        (product,), (error,) = self.multiply(solution[None], self.scale)
        correction = self._run_conjugate_gradients(vector - product + draw_probes(error, 1)[0])
        relative_error = np.linalg.norm(correction / self.scale) / np.linalg.norm(solution / self.scale)
        if not relative_error <= MAX_RELATIVE_ERROR:
            raise HessianError(f"The Hessian is singular to working precision: relative error {relative_error:.1g}.")
        return solution

    def _run_conjugate_gradients(self, vector: Array) -> Array:
        """SciPy's `cg` neither reports negative curvature nor measures the residual in a scale-invariant norm."""
        solution, residual = np.zeros(len(vector)), self.scale * vector
        direction, squared_norm = residual, residual @ residual
        tolerance = _RESIDUAL_TOLERANCE**2 * squared_norm
        for _ in range(10 * len(vector)):  # the default limit of SciPy's `cg`
            if squared_norm <= tolerance:
                return self.scale * solution
            product = self.scale * self.multiply(self.scale * direction[None], self.scale)[0][0]
            if not (curvature := direction @ product) > _RESIDUAL_TOLERANCE * (direction @ direction):
                raise HessianError("The Hessian is not positive definite: no minimum, or parameters are redundant.")
            step = squared_norm / curvature
            solution, residual = solution + step * direction, residual - step * product
            squared_norm, previous_squared_norm = residual @ residual, squared_norm
            direction = residual + squared_norm / previous_squared_norm * direction
        raise HessianError("The Hessian is singular or ill-conditioned: conjugate gradients did not converge.")
