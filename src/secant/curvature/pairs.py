"""L-BFGS and L-SR1. The last m pairs are normalised rows of a ring buffer, so no product leaves float32's range."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from secant.curvature.memory import (
    INITIAL_STEP_LENGTH,
    Anchor,
    Damping,
    DefiniteMemory,
    Memory,
    Pair,
    QuadraticMemory,
    Step,
    SubproblemSolver,
    compute_clamp_factor,
)
from secant.curvature.updates import is_sr1_update_safe
from secant.evaluation.evaluator import Point
from secant.linalg import host
from secant.linalg.host import Array
from secant.linalg.reducer import add_scaled, divide_by_norm
from secant.linalg.rows import Rows, compute_inner_products
from secant.state import declare_fields

GRAM_ROUNDING_ERROR = 10  # of an inner product of unit vectors, as a multiple of the machine epsilon
_G, _S, _Y = -3, -2, -1  # the indices in `gram` of the anchor's gradient and of the new pair


class PairMemory(Memory):
    """Maintains the Gram matrix of the rows and the anchor's gradient, which determines the coefficients of a step."""

    checkpoint_fields = declare_fields("rows", order="slots", gram="gram")

    def __init__(self, rows: Rows, damping: Damping, shift: float = 0.0) -> None:
        self.rows, self.damping, self.shift = rows, damping, shift  # a row holds y − shift · s
        self.slots: list[int] = []  # of the pairs in the ring buffer, oldest first
        self.gram = np.zeros((len(rows.data) + 3,) * 2)
        self._gradient_norm, self._epsilon = 0.0, torch.finfo(rows.data.dtype).eps

    @host.ignore_float_errors
    def update(self, pair: Pair | None, anchor: Anchor, retained: Sequence[Point | None]) -> None:
        rows, vectors, norm_bounds = self.rows, [anchor.point.gradient], [anchor.point.norm]
        if pair:
            end_weight, start_weight, zeta = pair.compute_damping_weights(self.damping, rows.reducer)
            step, zeta = pair.step, zeta - self.shift
            y = pair.end.gradient if end_weight == 1 else pair.end.gradient * end_weight
            y = add_scaled(y, pair.start.gradient, start_weight)
            y = add_scaled(y, step.vector, zeta, out=y) if zeta else y
            y_bound = abs(end_weight) * pair.end.norm + abs(start_weight) * pair.start.norm + abs(zeta) * step.length
            vectors += [step.vector, y]
            norm_bounds += [step.length, y_bound]
        scaled = rows.data.new_empty(len(vectors), rows.data.shape[1])
        for vector, norm_bound, row in zip(vectors, norm_bounds, scaled.unbind(), strict=True):
            divide_by_norm(vector, norm_bound, out=row)
        local_sums = [compute_inner_products(scaled, rows.data[: rows.count]), compute_inner_products(scaled, scaled)]
        row_products, new_gram = rows.reducer.reduce_sums(local_sums)
        if not math.isfinite(new_gram.sum() + anchor.point.norm):
            raise FloatingPointError("The norm of the gradient, of s or of y is not finite.")
        scaled_norms = np.sqrt(new_gram.diagonal())
        new, divisors = slice(_G, None if pair else _S), np.where(scaled_norms > 0, scaled_norms, 1)[:, None]
        self.gram[new, : rows.count], self.gram[new, new] = row_products / divisors, new_gram / divisors / divisors.T
        self.gram[:, new] = self.gram[new].T
        self._gradient_norm, *pair_norms = (scaled_norms * norm_bounds).tolist()
        if pair and pair_norms[1]:
            self._add_pair(pair.step.vector, y, *pair_norms)

    @abstractmethod
    def _add_pair(self, s: Tensor, y: Tensor, s_norm: float, y_norm: float) -> None: ...

    def _allocate_slot(self, capacity: int) -> int:
        self.slots.append(self.slots.pop(0) if len(self.slots) == capacity else len(self.slots))
        return self.slots[-1]

    def _store_row(self, row_index: int, gram_index: int, vector: Tensor, norm: float) -> None:
        self.rows.store_normalized(row_index, vector, norm)
        self.rows.count = max(self.rows.count, row_index + 1)
        self.gram[row_index] = self.gram[gram_index]
        self.gram[:, row_index] = self.gram[:, gram_index]

    def _combine_vectors(self, weights: Array, anchor: Point) -> Tensor:
        """Return the linear combination of the rows and, with the last weight, the normalised gradient."""
        vector = self.rows.combine_rows(weights[:-1])
        return add_scaled(vector, anchor.gradient, weights[-1] / (self._gradient_norm or 1.0), out=vector)


class LBFGSMemory(PairMemory, DefiniteMemory):
    """L-BFGS in the compact form of Byrd, Nocedal and Schnabel (Math. Program. 63, 1994).

    H₀ is the identity times 1/`initial_curvature`, or times sᵀy/yᵀy of the newest pair (None) or its "mean".
    Slot i has s in row 2i, and y in row 2i + 1.
    """

    checkpoint_fields = PairMemory.checkpoint_fields | {"stiffness": "norm_ratios", "first_step": "initial_step_length"}

    def __init__(self, rows: Rows, damping: Damping, initial_curvature: float | Literal["mean"] | None) -> None:
        super().__init__(rows, damping)
        self.initial_curvature, self.initial_step_length = initial_curvature, INITIAL_STEP_LENGTH
        self.norm_ratios = np.zeros(len(rows.data) // 2)  # ‖y‖/‖s‖, by slot

    def scale_hessian(self, factor: float) -> None:
        self.norm_ratios *= factor

    def clear(self, initial_step_length: float = INITIAL_STEP_LENGTH) -> None:
        self.slots, self.rows.count, self.initial_step_length = [], 0, initial_step_length

    def _add_pair(self, s: Tensor, y: Tensor, s_norm: float, y_norm: float) -> None:
        if self.gram[_S, _Y] > GRAM_ROUNDING_ERROR * self._epsilon:
            slot = self._allocate_slot(len(self.norm_ratios))
            self.norm_ratios[slot] = y_norm / s_norm
            self._store_row(2 * slot, _S, s, s_norm)
            self._store_row(2 * slot + 1, _Y, y, y_norm)

    def _compute_initial_scale(self, pair_scales: Array) -> float:
        match self.initial_curvature:
            case None if not self.slots:
                return self.initial_step_length / (self._gradient_norm or 1.0)
            case None:
                return float(pair_scales[-1])
            case "mean":
                return float(pair_scales.mean()) if self.slots else 1.0
            case curvature:
                return 1 / curvature

    @host.ignore_float_errors
    def compute_newton_step(self, anchor: Point, min_length: float = 0.0, max_length: float = math.inf) -> Step:
        slots, gram, gradient_norm = np.array(self.slots, int), self.gram, self._gradient_norm
        s_rows, y_rows = 2 * slots, 2 * slots + 1
        triangle = gram[s_rows][:, y_rows]  # R of the compact form is its upper triangle
        pair_scales = triangle.diagonal() / self.norm_ratios[slots]  # sᵀy/yᵀy
        scale, weights = self._compute_initial_scale(pair_scales), np.zeros(len(gram))
        weights[_G] = -scale
        if self.slots:
            alphas = host.solve_upper(triangle, gram[_G, s_rows])
            weights[y_rows] = scale * alphas
            right_side = pair_scales * alphas + host.multiply_vector(gram, weights)[y_rows]
            weights[s_rows] = -host.solve_upper(triangle, right_side, transposed=True)
        max_weight = float(np.abs(weights).max()) or 1.0
        products = host.multiply_vector(gram, weights / max_weight)
        relative_square = float(products @ weights) / max_weight
        weights = np.append(weights[: self.rows.count], weights[_G]) * gradient_norm
        if not relative_square > GRAM_ROUNDING_ERROR * self._epsilon:  # cancellation: measure the step's length
            step = Step.from_vector(self._combine_vectors(weights, anchor), anchor, self.rows.reducer)
            return step.scale_by(compute_clamp_factor(step.length, min_length, max_length))
        length = math.sqrt(relative_square) * max_weight * gradient_norm
        slope = float(products[_G]) * max_weight * gradient_norm * gradient_norm
        factor = compute_clamp_factor(length, min_length, max_length)
        vector = self._combine_vectors(factor * weights, anchor)
        return Step(vector, factor * length, factor * slope, -factor * factor * slope)


class LSR1Memory(PairMemory, QuadraticMemory):
    """L-SR1 (eq. 36): B = γI + ΨM⁻¹Ψᵀ, where Ψ = Y − γS, M = L + D + Lᵀ − γSᵀS, and γ is `shift`.

    For a constant γ, M is the lower triangle of SᵀΨ mirrored, so only Ψ is stored. Dropping an old pair can
    make M singular; the model then omits its oldest pairs until M is nonsingular.
    """

    checkpoint_fields = PairMemory.checkpoint_fields | declare_fields(middle="middle_matrix", gamma="shift")

    def __init__(self, rows: Rows, damping: Damping, gamma: float) -> None:
        super().__init__(rows, damping, gamma)
        self.middle_matrix = np.zeros((len(rows.data),) * 2)
        self._middle_inverse: Array | None = None

    def scale_hessian(self, factor: float) -> None:
        self.middle_matrix /= factor
        self.shift, self._middle_inverse = self.shift * factor, None

    def clear(self, initial_step_length: float = INITIAL_STEP_LENGTH) -> None:
        self.slots, self.rows.count, self._middle_inverse = [], 0, None

    def _add_pair(self, s: Tensor, y: Tensor, s_norm: float, y_norm: float) -> None:
        # Here y is ψ. It is normalised, and s scaled to match: the update depends only on their ratio.
        count, gram, s_length = self.rows.count, self.gram, s_norm / y_norm
        row_products, curvature = s_length * gram[_S, :count], s_length * gram[_S, _Y]
        weights = host.multiply_vector(self._invert_middle_matrix(), row_products)  # Bs = γs + Ψ·weights
        squared_residual = 1 - 2 * weights @ gram[_Y, :count] + weights @ gram[:count, :count] @ weights
        if squared_residual < GRAM_ROUNDING_ERROR * self._epsilon:  # Bs = y holds already
            return
        if is_sr1_update_safe(curvature - float(weights @ row_products), s_length, math.sqrt(squared_residual)):
            slot, self._middle_inverse = self._allocate_slot(len(self.middle_matrix)), None
            self.middle_matrix[slot, :count] = self.middle_matrix[:count, slot] = row_products
            self.middle_matrix[slot, slot] = curvature
            self._store_row(slot, _Y, y, y_norm)

    def _invert_middle_matrix(self) -> Array:
        """Return M⁻¹ on the newest pairs for which M is nonsingular, and zero on the others."""
        if self._middle_inverse is None:
            self._middle_inverse = np.zeros((len(self.slots), len(self.slots)))
            for oldest in range(len(self.slots)):
                block = np.ix_(self.slots[oldest:], self.slots[oldest:])
                if (inverse := host.invert_if_nonsingular(self.middle_matrix[block])) is not None:
                    self._middle_inverse[block] = inverse
                    break
        return self._middle_inverse

    @host.ignore_float_errors
    def solve_subproblem(self, anchor: Point, solver: SubproblemSolver) -> Step:
        """Solve on the span of Ψ and g, which contains the solution, in an orthonormal basis from their Gram matrix."""
        indices = np.append(np.arange(self.rows.count), _G)
        values, vectors = host.eigh(self.gram[indices][:, indices])
        is_resolved = values > self._epsilon * values[-1]
        singular_values, vectors = np.sqrt(values[is_resolved]), vectors[:, is_resolved]
        coordinates = vectors * singular_values  # one row for each ψ, and the last for g
        psi, gradient = coordinates[:-1], self._gradient_norm * coordinates[-1]
        hessian = host.multiply_matrices(psi.T, host.multiply_matrices(self._invert_middle_matrix(), psi))
        hessian += self.shift * np.eye(len(gradient))
        s = solver(gradient, hessian)
        vector = self._combine_vectors(vectors @ (s / singular_values), anchor)
        return Step(vector, math.sqrt(s @ s), float(gradient @ s), float(s @ hessian @ s))
