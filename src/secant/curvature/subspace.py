"""Subspace memory: a small dense model on the span of the gradients so far.

Started from a multiple of the identity, every step of a Broyden-family method lies in that span (the reduced-Hessian
methods of Gill and Leonard). If the basis has capacity for all dimensions, this is the dense method.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from secant.curvature.memory import (
    INITIAL_STEP_LENGTH,
    UNDAMPED,
    Anchor,
    Damping,
    DefiniteMemory,
    Pair,
    QuadraticMemory,
    Step,
    SubproblemSolver,
    compute_clamp_factor,
)
from secant.curvature.models import HessianModel, InverseHessianModel
from secant.evaluation.evaluator import Point
from secant.linalg import host
from secant.linalg.basis import STAGING_ROW_COUNT, Basis
from secant.linalg.host import Array
from secant.state import declare_fields

COMPRESSION_RATIO = 0.5  # of the rank; 0.8 saves 3% of the evaluations, and compression then costs four times as much
RETAINED_STEP_COUNT = 3  # in a compression; retaining none takes 13% more evaluations at history_size=20


class SubspaceMemory(QuadraticMemory):
    checkpoint_fields = declare_fields(
        "basis", "model", "gradients", "last_step", "recent_steps", first_step="initial_step_length"
    )

    def __init__(self, basis: Basis, model: HessianModel, damping: Damping, dtype: torch.dtype) -> None:
        self.basis, self.model, self.damping, self.dtype = basis, model, damping, dtype
        self.initial_step_length = INITIAL_STEP_LENGTH
        # Coordinates in `basis`. A gradient's key is `Point.evaluation`, which is 0 for an estimate.
        self.gradients: dict[int, Array] = {}
        self.last_step = np.zeros(basis.capacity)
        self.recent_steps: list[Array] = []

    def scale_hessian(self, factor: float) -> None:
        self.model.scale_hessian(factor)

    def clear(self, initial_step_length: float = INITIAL_STEP_LENGTH) -> None:
        self.basis.clear()
        self.gradients, self.recent_steps, self.initial_step_length = {}, [], initial_step_length

    def compute_local_projection(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        # If reductions need no communication, the pass is deferred to `update`, which may not need it.
        return [] if self.basis.rows.reducer.is_local else [self.basis.compute_local_projection(gradients)]

    @host.ignore_float_errors
    def update(self, pair: Pair | None, anchor: Anchor, retained: Sequence[Point | None]) -> None:
        basis, gradients = self.basis, self.gradients
        if not basis.size:
            self.model.reset((anchor.point.norm or 1.0) / self.initial_step_length)
        required = [pair and pair.end, *(anchor.interpolation[:2] if anchor.interpolation else [anchor.point])]
        if missing := {point.evaluation: point for point in required if point and point.evaluation not in gradients}:
            for point, coordinates in zip(missing.values(), self._add_gradients(*missing.values()), strict=True):
                gradients[point.evaluation], point.projection = coordinates, None
            self.model.extend_matrix(basis.size)
        if pair:
            self._add_pair(pair)
        if anchor.interpolation:
            start, end, weight = anchor.interpolation
            gradients[0] = (1 - weight) * gradients[start.evaluation] + weight * gradients[end.evaluation]
        retained_keys = [point.evaluation for point in (anchor.point, *retained) if point]
        self.gradients = {key: gradients[key] for key in retained_keys if key in gradients}
        if basis.capacity - STAGING_ROW_COUNT < basis.size and basis.capacity < basis.dimension:
            self._compress_basis()

    def _add_gradients(self, *points: Point) -> list[Array]:
        return self.basis.add_vectors([p.gradient for p in points], [p.norm for p in points], points[-1].projection)

    def _add_pair(self, pair: Pair) -> None:
        step = pair.step
        s = step.share * self.last_step
        if not step.share:
            if self.basis.size == len(self.basis.rows.data):  # two new gradients have taken the last rows
                return
            s = self.basis.add_vectors([step.vector], [step.length], reorthogonalize=False)[0]
            self.model.extend_matrix(self.basis.size)
        end, start = self.gradients[pair.end.evaluation], self.gradients[pair.start.evaluation]
        weights = pair.compute_damping_weights(self.damping, self.basis.rows.reducer)
        y = end - start if weights == UNDAMPED else np.dot(weights, (end, start, s))
        self.model.add_pair(s[: self.basis.size], y[: self.basis.size], step.curvature)
        self.recent_steps = [s, *self.recent_steps[: RETAINED_STEP_COUNT - 1]]

    def _compress_basis(self) -> None:
        """Retain `gradients`, `recent_steps`, and the eigenvectors with the largest truncation errors."""
        size = self.basis.size
        rank = min(size - 1, self.basis.capacity - STAGING_ROW_COUNT, max(2, round(COMPRESSION_RATIO * size)))
        gradients = list(self.gradients.values())[-2:]  # a third is an estimate in the span of these two
        required = gradients + self.recent_steps[: (rank - len(gradients)) // 2]
        values, vectors = self.model.compute_eigenpairs()
        order = np.argsort(-self.model.compute_truncation_errors(values), kind="stable")
        kept, dropped = order[: rank - len(required)], order[rank - len(required) :]
        # The kept eigenvectors are orthonormal and uncoupled already; only the remainder needs a QR factorisation.
        remainder = host.multiply_matrices(vectors[:, dropped].T, np.array(required).T[:size])
        remainder = host.orthonormalize_columns(remainder)
        axes = np.concatenate([vectors[:, kept], host.multiply_matrices(vectors[:, dropped], remainder)], axis=1)
        matrix = np.diag(values[order[:rank]])
        matrix[len(kept) :, len(kept) :] = remainder.T * values[dropped] @ remainder
        self.basis.restrict_span(axes)
        self.model.set_matrix(matrix)
        for coordinates in (*self.gradients.values(), *self.recent_steps):
            coordinates[:] = self._pad_coordinates(host.multiply_vector(axes.T, coordinates[:size]))

    def _pad_coordinates(self, coordinates: Array) -> Array:
        return np.concatenate([coordinates, np.zeros(self.basis.capacity - len(coordinates))])

    @host.ignore_float_errors
    def solve_subproblem(self, anchor: Point, solver: SubproblemSolver) -> Step:
        gradient, hessian = self.gradients[anchor.evaluation][: self.basis.size], self.model.compute_hessian()
        s = solver(gradient, hessian)
        return self._create_step(s, math.sqrt(s @ s), float(gradient @ s), float(s @ host.multiply_vector(hessian, s)))

    def _create_step(self, s: Array, length: float, slope: float, curvature: float) -> Step:
        self.last_step = self._pad_coordinates(s)
        return Step(self.basis.expand_coordinates(s).to(self.dtype), length, slope, curvature)


class InverseSubspaceMemory(SubspaceMemory, DefiniteMemory):
    model: InverseHessianModel

    @host.ignore_float_errors
    def compute_newton_step(self, anchor: Point, min_length: float = 0.0, max_length: float = math.inf) -> Step:
        gradient = self.gradients[anchor.evaluation][: self.basis.size]
        s = -self.model.multiply_vector(gradient)
        slope, length = float(gradient.dot(s)), math.sqrt(s.dot(s))
        factor = compute_clamp_factor(length, min_length, max_length)
        return self._create_step(factor * s, factor * length, factor * slope, -factor * factor * slope)
