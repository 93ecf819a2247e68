"""A growing orthonormal basis. Adding vectors takes one pass over its rows, and forming a step takes another."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from secant.linalg import host
from secant.linalg.host import Array
from secant.linalg.reducer import Reducer
from secant.linalg.rows import Rows, compute_inner_products
from secant.state import Stateful, declare_fields

STAGING_ROW_COUNT = 2  # an iteration adds at most two gradients, or a gradient and a step
RESIDUAL_ROUNDING_ERROR = 30  # in machine epsilons; a smaller relative residual counts as zero
# Limits on the squared norm of a row of T, as powers of the machine epsilon. In float32 they are 24 and 32,000,
# which leaves errors in QQᵀ of 3e-6 and, until the row is replaced, 0.4%.
REPLACEMENT_EXPONENT, MAX_GROWTH_EXPONENT = -0.2, -0.65
MAX_REORTHOGONALIZATIONS = 2  # each resolves a residual that is smaller by another factor of √max_growth
MIN_REPLACED_RESIDUAL = 0.01  # the squared residual of a replaced row is 1 in exact arithmetic
MAX_UNSCALED_NORM = 1e12  # and its reciprocal; beyond, products of unnormalised vectors may leave float32's range


class Basis(Stateful):
    """The basis is Q = T·V, where a small lower triangular T orthonormalises the stored rows V.

    A new vector is only normalised, so Gram-Schmidt changes only T. But rounding errors in QQᵀ grow with the
    square of T's entries. If those are large, the pass that forms the next step also replaces the row by its
    orthonormal form, and the next projection recomputes its row of T: Gram-Schmidt twice, with no extra pass.
    Only a vector that lies almost inside the span needs extra passes.

    Coordinates are arrays of length `capacity`, padded with zeros.
    """

    checkpoint_fields = declare_fields("rows", "triangle", oblique="pending_count", rewritten="replaced_count")

    def __init__(self, capacity: int, dimension: int, like: Tensor, reducer: Reducer, dtype: torch.dtype) -> None:
        self.capacity, self.dimension = capacity, dimension
        # A complete basis is never compressed, so it needs extra rows to stage new vectors.
        self.rows = Rows(capacity + STAGING_ROW_COUNT * (capacity == dimension), like, reducer, dtype)
        self.triangle = np.zeros((capacity, capacity))
        self.pending_count = 0  # trailing rows to replace by their orthonormal forms
        self.replaced_count = 0  # trailing rows whose rows of T must be recomputed
        self._epsilon = torch.finfo(dtype).eps

    @property
    def size(self) -> int:
        return self.rows.count

    def compute_local_projection(self, vectors: Sequence[Tensor]) -> Tensor:
        """Return this rank's part of the inner products for `add_vectors`, before the vectors' norms are known."""
        for index, vector in enumerate(vectors, self.size):
            self.rows.data[index] = vector
        end = self.size + len(vectors)
        return compute_inner_products(self.rows.data[self.size - self.replaced_count : end], self.rows.data[:end])

    def add_vectors(
        self,
        vectors: Sequence[Tensor],
        norms: Sequence[float],
        projection: Array | None = None,
        reorthogonalize: bool = True,
    ) -> list[Array]:
        """Extend the span by `vectors`, and return their coordinates. `projection` sums `compute_local_projection`.

        Only the first vector is reorthogonalised. A later one that is almost inside the span, as a look-ahead
        gradient tends to be, counts as inside.
        """
        size, first, end = self.size, self.size - self.replaced_count, self.size + len(vectors)
        for index, norm in enumerate(norms):
            self.rows.store_normalized(size + index, vectors[index], norm)
        is_in_range = all(1 / MAX_UNSCALED_NORM < norm < MAX_UNSCALED_NORM for norm in norms)
        if projection is not None and projection.shape[1] == end and is_in_range:
            scales = np.concatenate([np.ones(size), norms])
            gram_rows = projection / scales / scales[first:, None]
        else:
            gram_rows = self.rows.compute_gram_rows(first, end)
        for index in range(first, size):
            _, weights, squared_residual = self._project_row(gram_rows[index - first], index)
            if not squared_residual > MIN_REPLACED_RESIDUAL:
                raise FloatingPointError(f"Row {index} of the basis is linearly dependent on the earlier rows.")
            self._set_triangle_row(index, weights, squared_residual)
        self.replaced_count, all_coordinates, gram_rows = 0, [], gram_rows[size - first :]
        for index, norm in enumerate(norms):
            coordinates, gram_rows = self._append_row(gram_rows, reorthogonalize and index == 0)
            all_coordinates.append(coordinates * norm)
        return all_coordinates

    def _append_row(self, gram_rows: Array, reorthogonalize: bool) -> tuple[Array, Array]:
        """Add the first staged row unless it is in the span. Return its coordinates, and the remaining `gram_rows`."""
        size, coordinates, products = self.size, np.zeros(self.capacity), gram_rows[0]
        min_squared_norm = products[size] * (RESIDUAL_ROUNDING_ERROR * self._epsilon) ** 2
        for attempt in range(MAX_REORTHOGONALIZATIONS + 1):
            projection, weights, squared_residual = self._project_row(products, size)
            coordinates[:size] += projection
            if size == self.dimension or not products[size] > min_squared_norm:
                break
            growth = products[size] + weights.dot(weights)  # divided by `squared_residual`, about ‖T[size]‖²
            if growth < self._epsilon**MAX_GROWTH_EXPONENT * squared_residual:
                coordinates[size] = self._set_triangle_row(size, weights, squared_residual)
                self.rows.count += 1
                if self.pending_count or growth > self._epsilon**REPLACEMENT_EXPONENT * squared_residual:
                    self.pending_count += 1
                elif attempt:  # normalise the residual, as `growth` assumes rows of unit norm
                    self.rows.data[size].div_(coordinates[size])
                    self.triangle[size, size] = 1
                    gram_rows[:, size] /= coordinates[size]
                return coordinates, gram_rows[1:]
            if not reorthogonalize or attempt == MAX_REORTHOGONALIZATIONS:
                break
            self.rows.data[size].sub_(self.rows.combine_rows(weights))
            products = (gram_rows := self.rows.compute_gram_rows(size, size + len(gram_rows)))[0]
        for index in range(size + 1, size + len(gram_rows)):
            self.rows.data[index - 1] = self.rows.data[index]
        return coordinates, np.delete(gram_rows[1:], size, axis=1)

    def _project_row(self, products: Array, index: int) -> tuple[Array, Array, float]:
        """Return the projection of row `index` on the earlier rows, in Q and in V, and its squared residual."""
        triangle = self.triangle[:index, :index]
        projection = host.multiply_vector(triangle, products[:index])
        return projection, host.multiply_vector(triangle.T, projection), products[index] - projection.dot(projection)

    def _set_triangle_row(self, index: int, weights: Array, squared_residual: float) -> float:
        residual_norm = math.sqrt(squared_residual)
        np.divide(weights, -residual_norm, out=self.triangle[index, :index])
        self.triangle[index, index] = 1 / residual_norm
        return residual_norm

    def expand_coordinates(self, coordinates: Array) -> Tensor:
        """Return Qᵀ · coordinates, and replace the pending rows in the same pass."""
        size, first = self.size, self.size - self.pending_count
        weights = host.multiply_vector(self.triangle[:size, :size].T, coordinates[:size])
        if not self.pending_count:
            return self.rows.combine_rows(weights)
        combined = self.rows.combine_rows(np.concatenate([self.triangle[first:size, :size], weights[None]]))
        self.rows.data[first:size] = combined[:-1]
        for index in range(first, size):
            self.triangle[index, :index], self.triangle[index, index] = 0, 1
        self.replaced_count, self.pending_count = self.pending_count, 0
        return combined[-1].clone()  # a view would keep the other rows allocated

    def restrict_span(self, axes: Array) -> None:
        """Replace Q by axesᵀ · Q. The columns of `axes` are orthonormal."""
        self.rows.transform(host.multiply_matrices(axes.T, self.triangle[: self.size, : self.size]))
        self.triangle[: self.size, : self.size], self.pending_count = np.eye(self.size), 0

    def clear(self) -> None:
        self.rows.count = self.pending_count = self.replaced_count = 0
