"""Small float64 matrices on the host.

Operations that can use several threads run in torch: NumPy has a thread pool of its own, whose idle threads
spin on the cores that the closure needs next.
"""

import numpy as np
import torch
from numpy.typing import NDArray

MAX_SERIAL_ENTRIES = 400_000  # OpenBLAS runs a matrix-vector product on one thread up to 460,800 entries
MAX_CONDITION_NUMBER = 1e13  # an inverse in float64 then has three correct digits

Array = NDArray[np.float64]

# A model overflows on a loss that is unbounded below. The solver rejects its steps, so NumPy need not warn.
ignore_float_errors = np.errstate(over="ignore", invalid="ignore", divide="ignore")


def multiply_vector(matrix: Array, vector: Array) -> Array:
    return matrix @ vector if matrix.size < MAX_SERIAL_ENTRIES else multiply_matrices(matrix, vector)


def multiply_matrices(left: Array, right: Array) -> Array:
    return torch.matmul(torch.from_numpy(left), torch.from_numpy(right)).numpy()


def add_outer_products(matrix: Array, scale: float, left: Array, right: Array) -> None:
    """matrix ← scale · matrix + leftᵀ right."""
    torch.from_numpy(matrix).addmm_(torch.from_numpy(left.T), torch.from_numpy(right), beta=scale)


def solve_upper(triangle: Array, vector: Array, transposed: bool = False) -> Array:
    from scipy.linalg import blas  # deferred: it would be most of the time that `import secant` takes

    solution: Array = blas.dtrsv(triangle, vector, trans=transposed)
    return solution


def eigh(matrix: Array) -> tuple[Array, Array]:
    if not np.isfinite(matrix).all():
        raise FloatingPointError(f"A curvature matrix of shape {matrix.shape} contains inf or NaN.")
    values, vectors = torch.linalg.eigh(torch.from_numpy(matrix))
    return values.numpy(), vectors.numpy()


def orthonormalize_columns(matrix: Array) -> Array:
    columns: Array = torch.linalg.qr(torch.from_numpy(matrix)).Q.numpy()
    return columns


def compute_left_singular_vectors(matrix: Array) -> tuple[Array, Array]:
    """Return the left singular vectors and the singular values."""
    vectors, values, _ = torch.linalg.svd(torch.from_numpy(matrix), full_matrices=False)
    return vectors.numpy(), values.numpy()


def invert_if_nonsingular(matrix: Array) -> Array | None:
    """Return the inverse, or None if `matrix` is singular to working precision."""
    inverse, error_code = (tensor.numpy() for tensor in torch.linalg.inv_ex(torch.from_numpy(matrix)))
    condition_number = np.abs(matrix).sum(0).max() * np.abs(inverse).sum(0).max()
    return inverse if not error_code and condition_number < MAX_CONDITION_NUMBER else None
