"""Hessian approximations in basis coordinates: a dense matrix, and a multiple of the identity on the complement."""

import math
from abc import ABC, abstractmethod

import numpy as np

from secant.curvature.updates import InverseRule, is_sr1_update_safe
from secant.linalg import host
from secant.linalg.host import Array
from secant.state import Stateful, declare_fields

# Each update moves log(complement_scale) by COMPLEMENT_RATE toward log(COMPLEMENT_TARGET · sᵀs/sᵀy).
# Without this, the extended Rosenbrock function takes up to 85% more evaluations.
COMPLEMENT_TARGET, COMPLEMENT_RATE = 0.4, 0.05
SYMMETRIZE_INTERVAL = 64  # updates; the division by τ amplifies the asymmetry that rounding leaves
MIN_RELATIVE_EIGENVALUE = 1e-15  # float64 does not resolve smaller ones
MAX_CURVATURE_RATIO = 1e100  # for b, h and their reciprocals, so that b·h stays within the range of float64


class HessianModel(Stateful, ABC):
    checkpoint_fields = declare_fields(matrix="storage", size="size", rest="complement_scale")

    def __init__(self, capacity: int, initial_curvature: float | None) -> None:
        self.storage = np.zeros((capacity, capacity))
        self.size = 0
        self.complement_scale = 1.0
        self.initial_curvature = initial_curvature

    @property
    def matrix(self) -> Array:
        return self.storage[: self.size, : self.size]

    def reset(self, default_curvature: float) -> None:
        """Set B to the identity times `initial_curvature`, or times `default_curvature` if that is None."""
        curvature = default_curvature if self.initial_curvature is None else self.initial_curvature
        self.size, self.complement_scale = 0, self._convert_curvature(curvature)

    def extend_matrix(self, size: int) -> None:
        for index in range(self.size, size):
            self.storage[index, :index] = self.storage[:index, index] = 0
            self.storage[index, index] = self.complement_scale
        self.size = size

    def scale_hessian(self, factor: float) -> None:
        factor = self._convert_curvature(factor)
        self.matrix[:] *= factor
        self.complement_scale *= factor

    def set_matrix(self, matrix: Array) -> None:
        """Store the symmetric part of `matrix`."""
        self.size = len(matrix)
        self.matrix[:] = (matrix + matrix.T) / 2

    def compute_eigenpairs(self) -> tuple[Array, Array]:
        return host.eigh(self.matrix)

    @abstractmethod
    def _convert_curvature(self, curvature: float) -> float:
        """Return the eigenvalue of `matrix` that corresponds to this eigenvalue of B."""

    @abstractmethod
    def add_pair(self, s: Array, y: Array, predicted_curvature: float) -> None:
        """Apply the update rule. `predicted_curvature` is sᵀBs."""

    @abstractmethod
    def compute_hessian(self) -> Array: ...

    @abstractmethod
    def compute_truncation_errors(self, eigenvalues: Array) -> Array:
        """Return the error of replacing each eigenvalue by `complement_scale`."""


class SR1HessianModel(HessianModel):
    """The Hessian B under the SR1 update (eq. 30). It may be indefinite or singular."""

    def _convert_curvature(self, curvature: float) -> float:
        return curvature

    def add_pair(self, s: Array, y: Array, predicted_curvature: float) -> None:
        residual = y - host.multiply_vector(self.matrix, s)
        denominator = float(residual @ s)
        if is_sr1_update_safe(denominator, math.sqrt(s @ s), math.sqrt(residual @ residual)):
            host.add_outer_products(self.matrix, 1.0, residual[None], residual[None] / denominator)

    def compute_hessian(self) -> Array:
        return self.matrix

    def compute_truncation_errors(self, eigenvalues: Array) -> Array:
        return np.abs(eigenvalues - self.complement_scale)


class InverseHessianModel(HessianModel):
    """The positive definite H = B⁻¹, under a rule from `updates.py`, which defines b, h, τ and φ."""

    checkpoint_fields = HessianModel.checkpoint_fields | declare_fields(updates="update_count")

    def __init__(self, capacity: int, initial_curvature: float | None, rule: InverseRule, dimension: int) -> None:
        super().__init__(capacity, initial_curvature)
        self.rule, self.dimension = rule, dimension
        self.update_count = 0

    def _convert_curvature(self, curvature: float) -> float:
        return 1 / curvature

    def compute_eigenpairs(self) -> tuple[Array, Array]:
        """Eigenvalues that rounding has made zero or negative are returned as positive."""
        values, vectors = super().compute_eigenpairs()
        return np.maximum(np.abs(values), MIN_RELATIVE_EIGENVALUE * np.abs(values).max()), vectors

    def multiply_vector(self, vector: Array) -> Array:
        """Return H · vector, after making H positive definite again if the product shows that it is not."""
        product = host.multiply_vector(self.matrix, vector)
        if vector.dot(product) <= 0 and vector.any():
            values, vectors = self.compute_eigenpairs()
            self.set_matrix(host.multiply_matrices(vectors * values, vectors.T))
            product = host.multiply_vector(self.matrix, vector)
        return product

    def add_pair(self, s: Array, y: Array, predicted_curvature: float) -> None:
        curvature = float(s.dot(y))
        if not (
            curvature > 0 and 1 / MAX_CURVATURE_RATIO < (b := predicted_curvature / curvature) < MAX_CURVATURE_RATIO
        ):
            return
        y = y / math.sqrt(curvature)
        factors = np.array([s / math.sqrt(curvature), self.multiply_vector(y)])
        h = float(y.dot(factors[1]))
        if not 1 / MAX_CURVATURE_RATIO < h < MAX_CURVATURE_RATIO:
            return
        tau, phi = self.rule(b, h, self.dimension)
        coefficients = np.array([[1 + phi * h / tau, -phi / tau], [-phi / tau, (phi - 1) / h / tau]])
        host.add_outer_products(self.matrix, 1 / tau, factors, coefficients.dot(factors))
        self.complement_scale /= tau
        if self.initial_curvature is None:
            # L-BFGS's sᵀy/yᵀy is too small here: the high curvatures that determine it are in `matrix` already.
            target = COMPLEMENT_TARGET * float(s.dot(s)) / curvature
            self.complement_scale *= (target / self.complement_scale) ** COMPLEMENT_RATE
        self.update_count += 1
        if self.update_count % SYMMETRIZE_INTERVAL == 0:
            self.set_matrix(self.matrix)

    def compute_hessian(self) -> Array:
        values, vectors = self.compute_eigenpairs()
        return host.multiply_matrices(vectors / values, vectors.T)

    def compute_truncation_errors(self, eigenvalues: Array) -> Array:
        return np.abs(np.log(eigenvalues / self.complement_scale))
