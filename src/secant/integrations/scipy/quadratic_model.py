"""Confirms a minimum with a finite-difference Hessian.

A small gradient means nothing without a scale, and both x and the value may be mostly an offset. The decrease that a
Newton step predicts, gᵀH⁻¹g / 2, is the same in all coordinates.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from secant.integrations.scipy.problem import EPSILON, RELATIVE_STEP, Objective, Point
from secant.inverse_hessian.linalg import MAX_RELATIVE_ERROR, draw_probes, invert_matrix
from secant.linalg.host import Array

MAX_DENSE_SIZE = 50  # with more variables, the Hessian is measured on a Krylov subspace
_KRYLOV_SIZE = 10  # so that the check costs about as many gradients as a short run
_HESSIAN_STEP = EPSILON**0.25  # optimal for second differences of the value, and accurate to 1e-8 with `jac`
_MIN_EIGENVALUE = 1e-9  # at a unit diagonal, finite differences resolve no smaller one
_ROUNDING_ULPS = 1000  # the rounding error that a sum of many terms accumulates, in x and in the value
_MAX_NOISE = 1e-6  # relative error of a value that is computed in float32, or by an ill-conditioned solve
_BACKTRACKING = 0.1 ** np.arange(8)  # step lengths, down to the square root of EPSILON


class QuadraticModel:
    """The second-order Taylor model at `point`, in the variables that are not at an active bound."""

    def __init__(self, objective: Objective, point: Point) -> None:
        self._objective, self.point = objective, point
        initial_njev, self._differences = objective.njev, objective.build_differences(point)
        self._indices = self._differences.indices
        self._sizes = np.maximum(np.abs(point.x), objective.units)[self._indices]
        self._measure(partial(self._differences.multiply_with_step, extents=self._sizes, step=_HESSIAN_STEP))
        self._relative_error = self._estimate_error() if len(self._indices) else 0.0
        if not self._relative_error <= MAX_RELATIVE_ERROR:  # search for each step, at several times the cost
            self._measure(self._search_product)
        self.gradient_count = objective.njev - initial_njev
        self.step, self.predicted_decrease = self._solve_newton(point.gradient)
        # Near a value of zero, the rounding of x dominates that of the value. A size above 1 may be an offset.
        rounding = _ROUNDING_ULPS * np.spacing(np.abs(point.x[self._indices])) + EPSILON * np.minimum(self._sizes, 1)
        # The length of that error along each direction, whose curvature is 1 or 0.
        scaled = self._directions / self._sizes
        lengths = np.abs(scaled) @ (rounding / self._sizes) / np.square(scaled).sum(1)
        self.resolution = _ROUNDING_ULPS * math.ulp(point.value) + float(np.abs(self._matrix.diagonal()) @ lengths**2)

    def _measure(self, multiply: Callable[[Array], Array]) -> None:
        """Measure the Hessian along each variable, or along Lanczos vectors, and scale it to a unit diagonal."""
        size, sizes = len(self._indices), self._sizes
        basis, products = np.empty((0, size)), np.empty((0, size))
        vector = sizes * self.point.gradient[self._indices]
        for index in range(size if size <= MAX_DENSE_SIZE else _KRYLOV_SIZE):
            if size <= MAX_DENSE_SIZE:
                vector = np.eye(size)[index]
            else:  # QR orthogonalizes to full precision, and continues past an invariant subspace
                vector = np.linalg.qr(np.vstack([basis, vector]).T)[0][:, -1]
            product = np.nan_to_num(multiply(sizes * vector), posinf=0, neginf=0)
            basis, products, vector = np.vstack([basis, vector]), np.vstack([products, product]), sizes * product
        directions = basis * sizes
        curvatures, slopes = np.abs((directions * products).sum(1)), directions @ self.point.gradient[self._indices]
        # Scale the directions without curvature so that the Newton step along them predicts a decrease of |value| / 2.
        flat_norm = math.hypot(*slopes[curvatures == 0]) / math.sqrt(_MIN_EIGENVALUE * abs(self.point.value or 1))
        norms = np.where(curvatures > 0, np.sqrt(curvatures), flat_norm or 1)[:, None]
        self._directions, self._products = directions / norms, products / norms
        self._matrix = self._directions @ self._products.T
        self._eigenvalues, eigenvectors = np.linalg.eigh((self._matrix + self._matrix.T) / 2)
        self._axes = np.zeros((len(basis), len(self.point.x)))  # the eigenvectors, as steps in x
        self._axes[:, self._indices] = eigenvectors.T @ self._directions

    def _search_product(self, direction: Array) -> Array:
        """Return zeros if no step resolves the curvature, as at a kink, where it grows as 1 / step."""
        product, error = self._differences.search_step(direction, self._sizes, RELATIVE_STEP)
        return product if np.abs(direction) @ error < abs(direction @ product) else np.zeros_like(product)

    def _estimate_error(self) -> float:
        """Compare the matrix with one product whose step is searched."""
        if not self._matrix.diagonal().all():  # the step may have crossed a narrow peak
            return math.inf
        (weights,) = draw_probes(np.ones(len(self._matrix)), 1)
        product, error = self._differences.search_step(weights @ self._directions, self._sizes, MAX_RELATIVE_ERROR)
        mismatch = self._directions @ (product - weights @ self._products)
        return float((np.abs(mismatch) + np.abs(self._directions) @ error).max())

    def _solve_newton(self, gradient: Array) -> tuple[Array, float]:
        """Return the Newton step with the absolute eigenvalues, and the decrease that it predicts."""
        slopes = self._axes @ gradient
        lengths = slopes / np.maximum(np.abs(self._eigenvalues), _MIN_EIGENVALUE)
        return -lengths @ self._axes, float(slopes @ lengths) / 2

    @property
    def min_eigenvalue(self) -> float:
        return float(self._eigenvalues.min(initial=1))

    @property
    def is_convex(self) -> bool:
        return self.min_eigenvalue > -MAX_RELATIVE_ERROR

    @property
    def is_plateau(self) -> bool:
        """A value that has fallen to exactly zero is at its lower bound instead, as in a hinge loss."""
        is_flat = len(self._indices) == len(self.point.x) and not (self._matrix.any() or self.predicted_decrease)
        return is_flat and bool(self.point.value or not self._objective.start.value)

    def is_minimum(self, tolerance: float = 0.0) -> bool:
        """Return whether the predicted decrease is within `tolerance` and rounding error."""
        return self.is_convex and self.predicted_decrease <= tolerance + self.resolution

    def is_minimum_within_noise(self) -> bool:
        """For a value that is too noisy to fall: a short Newton step must halve the gradient, in the norm of H⁻¹."""
        x, value, gradient = self.point
        is_short = (np.abs(self.step[self._indices]) <= _MAX_NOISE * np.minimum(self._sizes, 1)).all()
        if max(abs(value), np.square(self._axes @ gradient).sum()) <= self.resolution:
            return True  # at a singular Hessian, the Newton step only amplifies the rounding error of the gradient
        if not (is_short or self.predicted_decrease <= _MAX_NOISE * abs(value)):
            return False
        return self._solve_newton(self._objective.evaluate(x + self.step).gradient)[1] <= self.predicted_decrease / 4

    def search_lower_point(self) -> Point | None:
        """Backtrack along the Newton step, and then along both signs of a direction of negative curvature."""
        objective, (x, value, _) = self._objective, self.point
        steps = [self.step]
        if not self.is_convex:
            steps += [sign * math.sqrt(abs(value) or EPSILON) * self._axes[0] for sign in (1, -1)]
        for trial in (
            (x + length * step).clip(objective.low, objective.high) for step in steps for length in _BACKTRACKING
        ):
            is_lower = (trial != x).any() and objective.compute_value(trial) < value
            if is_lower and (point := objective.evaluate(trial)).is_finite:
                return point
        return None

    def invert_hessian(self) -> Array | None:
        """Return the inverse Hessian if all of it was measured. Raise `HessianError` if it is inaccurate."""
        if len(self._indices) > MAX_DENSE_SIZE:
            return None
        inverse = np.zeros((len(self.point.x),) * 2)
        scaled = invert_matrix(self._matrix, self._relative_error * np.abs(self._matrix), self._indices)
        inverse[np.ix_(self._indices, self._indices)] = self._directions.T @ scaled @ self._directions
        return inverse
