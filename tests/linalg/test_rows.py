import numpy as np
import pytest
import torch

from secant.linalg.basis import Basis
from secant.linalg.reducer import Reducer
from secant.linalg.rows import Rows, compute_inner_products

REDUCER = Reducer(torch.device("cpu"))


@pytest.fixture(params=[1, 3])
def set_thread_count(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


@pytest.mark.usefixtures("set_thread_count")
@pytest.mark.parametrize("width", [50, 30_001, 330_000, 330_001])
@pytest.mark.parametrize("count", [1, 2])
def test_row_operations_match_matrix_products(width, count):
    rows = Rows(8, torch.zeros(width, dtype=torch.float64), REDUCER)
    rows.count = 7
    matrix = rows.data.normal_()[:7].numpy().copy()
    vectors, weights = torch.randn(count, width, dtype=torch.float64), torch.randn(count, 7).double().numpy()
    np.testing.assert_allclose(compute_inner_products(vectors, rows.data[:7]), vectors.numpy() @ matrix.T, atol=1e-8)
    np.testing.assert_allclose(rows.compute_gram_rows(7 - count, 7), matrix[-count:] @ matrix.T, atol=1e-7)
    np.testing.assert_allclose(rows.combine_rows(weights), weights @ matrix, atol=1e-12)
    rows.transform(weights)
    np.testing.assert_allclose(rows.data[: rows.count], weights @ matrix, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("batch_size", "noise_norm"), [(1, 1.0), (1, 0.03), (1, 1e-4), (1, 0.0), (2, 1.0), (2, 0.03), (2, 0.0)]
)
def test_basis_is_orthonormal_and_reproduces_added_vectors(dtype, noise_norm, batch_size):
    """Each vector is a unit combination of the earlier ones, plus noise of about `noise_norm`."""
    basis, vectors = Basis(40, 60, torch.zeros(60, dtype=dtype), REDUCER, dtype), [torch.randn(60, dtype=dtype)]
    for _ in range(15):
        for _ in range(batch_size):
            # Parallel vectors must not cancel, which would leave only their rounding errors.
            combination = (torch.randn if noise_norm else torch.rand)(len(vectors), dtype=dtype) @ torch.stack(vectors)
            vectors.append(combination / combination.norm() + noise_norm * torch.randn(60, dtype=dtype) / 8)
        all_coordinates = basis.add_vectors(
            vectors[-batch_size:], [REDUCER.compute_norm(vector) for vector in vectors[-batch_size:]]
        )
        for vector, coordinates in zip(vectors[-batch_size:], all_coordinates, strict=True):
            torch.testing.assert_close(basis.expand_coordinates(coordinates), vector, atol=3e-5, rtol=0)
    basis.add_vectors([], [])
    assert basis.size == (15 * batch_size if noise_norm else 1)
    axes = torch.stack([basis.expand_coordinates(row) for row in np.eye(basis.size)])
    torch.testing.assert_close(axes @ axes.T, torch.eye(basis.size, dtype=dtype), atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [0.0, 1e-35, 1e-20, 1.0, 1e30])
def test_norms_neither_overflow_nor_underflow(size):
    assert REDUCER.compute_norm(torch.tensor([3 * size, 4 * size])) == pytest.approx(5 * size, rel=1e-6, abs=0)


def test_float32_products_of_millions_of_terms_keep_six_digits():
    rows = Rows(2, torch.zeros(4_000_000), REDUCER)
    exact = rows.data.uniform_().double() @ rows.data.double().T
    np.testing.assert_allclose(rows.compute_gram_rows(0, 2), exact, rtol=1e-6)
