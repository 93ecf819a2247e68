"""Linear systems that minimize ‖b + Ax‖² + ridge · ‖x‖², where A = J · diag(scale).

The normal equations of the columns and those of the rows are exact. The pivoted and the sketched system are exact
within a subspace of the rows of A. That loses little: the ridge exceeds all but a few hundred of the squared singular
values of a network.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from secant.jacobian.kernel import compute_kernel_diagonal, compute_kernel_entries, merge_blocks
from secant.jacobian.matrix import Jacobian

type AllReduce = Callable[[Tensor], Tensor]  # the sum over the ranks, each of which has some of the rows

MIN_RANK = 48  # of a subspace and of a block of pivots; smaller products are bound by their overhead
_PANEL_ROWS = 128  # of a symmetric product, which then skips most of the upper triangle at full BLAS speed
_MAX_TAIL_ENERGY = 3.0  # the squared singular values outside a subspace, in total: a few times the ridge of 1
_MAX_FLOAT32_BASIS_NORM = 1e13  # ‖A‖² up to which the error ε‖A‖ of an orthonormal basis stays below the ridge
_MAX_FLOAT32_GRAM_TRACE = 5e7  # the same for a Gram matrix, whose error is ε‖A‖²
EPS, TINY = torch.finfo(torch.float64).eps, torch.finfo(torch.float64).tiny


@dataclass(frozen=True)
class System:
    """x = expand(z), where (gram + ridge · I) z = −reduce(b). Only the lower triangle of `gram` is set."""

    gram: Tensor
    reduce: Callable[[Tensor], Tensor]
    expand: Callable[[Tensor], Tensor]
    target_rank: int = 0  # for the next subspace
    is_dual: bool = False  # whether z has an entry for each row
    root: Tensor | None = None  # rootᵀ · root = gram, where `gram` is too ill-conditioned to factorize

    def factorize(self, ridge: float) -> tuple[Tensor, float]:
        """Return the Cholesky factor of gram + ridge · I, and that ridge."""
        if self.root is None:
            return _factorize_shifted(self.gram, ridge)
        penalty = self.root.new_full([self.root.shape[1]], ridge**0.5).diag()
        return torch.linalg.qr(torch.cat([self.root, penalty]), mode="r").R.T, ridge


def _factorize_shifted(gram: Tensor, ridge: float) -> tuple[Tensor, float]:
    """Return the Cholesky factor of gram + ridge · I, and that ridge, which is raised until it exceeds the rounding."""
    while True:
        shifted = gram.clone()
        shifted.diagonal().add_(ridge)
        factor, failed = torch.linalg.cholesky_ex(shifted.T, upper=True)  # column-major, so that LAPACK needs no copy
        if not failed or not 0 < ridge < torch.inf:
            return factor.T, ridge
        ridge *= 4


def solve_cholesky(factor: Tensor, vector: Tensor) -> Tensor:
    """Two triangular solves take a fraction of the time of `torch.cholesky_solve`."""
    norm = vector.abs().sum() + TINY  # `vector` may lie outside the range of float32
    half = torch.linalg.solve_triangular(factor, (vector / norm).to(factor.dtype)[:, None], upper=False)
    return _solve_upper(factor, half[:, 0]).double() * norm


def _solve_upper(factor: Tensor, vector: Tensor) -> Tensor:
    solution: Tensor = torch.linalg.solve_triangular(factor.T, vector[:, None], upper=True)
    return solution[:, 0]


def add_gram(gram: Tensor, rows: Tensor) -> Tensor:
    """Add the lower triangle of rows · rowsᵀ, by panels, because torch has no symmetric product."""
    for start in range(0, len(rows), _PANEL_ROWS):
        end = start + _PANEL_ROWS
        gram[start:end, :end].addmm_(rows[start:end], rows[:end].T)
    return gram


def build_column_system(jacobian: Jacobian, scale: Tensor, all_reduce: AllReduce) -> System:
    jacobian, gram = jacobian.to(torch.float64), scale.new_zeros(jacobian.parameter_count, jacobian.parameter_count)
    for _, chunk in jacobian.iterate_chunks():
        add_gram(gram, chunk.T)
    gram = all_reduce(gram).mul_(scale).mul_(scale[:, None])
    return System(gram, lambda b: scale * all_reduce(jacobian.compute_vjp(b)), lambda z: z)


def compute_gram_root(jacobian: Jacobian, all_reduce: AllReduce, device: torch.device) -> Tensor:
    """Return a square R with RᵀR = JᵀJ, as accurate as that of a QR decomposition, from sums over the ranks alone.

    The second pass, in the eigenvectors of the first, recovers the singular values that JᵀJ loses to rounding.
    """
    identity = torch.eye(jacobian.parameter_count, dtype=torch.float64, device=device)
    basis, root, column_norms = identity, identity, []
    for _ in range(2):
        gram = torch.zeros_like(identity)
        for _, chunk in jacobian.iterate_chunks():
            image = chunk.double() @ basis
            gram.addmm_(image.T, image)
        gram = all_reduce(gram).nan_to_num(0.0, 0.0, 0.0)
        norms = gram.diagonal().sqrt()
        divisors = torch.where(norms > 0, norms, 1.0)
        column_norms.append(norms)
        values, vectors = torch.linalg.eigh(gram / divisors / divisors[:, None])
        basis, root = basis / divisors @ vectors, vectors.T * divisors @ root
    root = torch.sqrt(values.clamp(min=0))[:, None] * root
    return torch.where(column_norms[0] > 0, root, 0.0)  # zero columns stay exactly zero


def build_qr_system(jacobian: Jacobian, scale: Tensor, all_reduce: AllReduce) -> System:
    jacobian = jacobian.to(torch.float64)
    root = compute_gram_root(jacobian, all_reduce, scale.device) * scale
    return System(root.T @ root, lambda b: scale * all_reduce(jacobian.compute_vjp(b)), lambda z: z, root=root)


def _select_gram_dtype(trace: Tensor) -> torch.dtype:
    """The corrections refine an inexact factor, so float32 suffices while its rounding error is below the ridge."""
    return torch.float32 if trace < _MAX_FLOAT32_GRAM_TRACE else torch.float64


def build_row_system(jacobian: Jacobian, scale: Tensor) -> System:
    matrix = jacobian.to_dense(scale).mul_(scale)
    rows = matrix.to(_select_gram_dtype(matrix.norm() ** 2))
    return System(add_gram(rows.new_zeros(len(rows), len(rows)), rows), lambda b: b, lambda z: z @ matrix, is_dual=True)


def build_kernel_system(jacobian: Jacobian, scale: Tensor) -> System:
    exact = merge_blocks(jacobian, scale)
    dtype = _select_gram_dtype(compute_kernel_diagonal(exact).sum())
    rounded = exact.map_factors(lambda factor: factor.to(dtype))
    gram = rounded.dense.new_zeros(jacobian.residual_count, jacobian.residual_count)
    for start in range(0, len(gram), _PANEL_ROWS):
        rows, columns = slice(start, start + _PANEL_ROWS), slice(start + _PANEL_ROWS)
        gram[rows, columns] = compute_kernel_entries(rounded, rows, columns)
    return System(gram, lambda b: b, Jacobian([exact], len(gram), len(scale), scale.dtype).compute_vjp, is_dual=True)


def build_pivoted_system(jacobian: Jacobian, scale: Tensor, max_rank: int, generator: torch.Generator) -> System:
    """Solve in the span of some rows, by randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber), in blocks."""
    block = merge_blocks(jacobian, scale)
    schur_diagonal = compute_kernel_diagonal(block)
    rounding = 8 * EPS * schur_diagonal + EPS
    image, factor = scale.new_empty(max_rank, jacobian.residual_count), scale.new_zeros(max_rank, max_rank)
    pivots, rank = [], 0
    # The largest ratios to exponential variates are a sample in proportion to `schur_diagonal`.
    variates = torch.rand(jacobian.residual_count, generator=generator, device="cpu").to(scale).log_().neg_()
    while rank < max_rank and (not rank or (schur_diagonal - rounding).clamp_(min=0).sum() > _MAX_TAIL_ENERGY):
        end = min(max_rank, rank + max(MIN_RANK, rank // 4))
        pivots.append(rows := (schur_diagonal / variates.roll(rank)).topk(end - rank).indices)
        coupling = image[:rank, rows].T
        schur_rows = compute_kernel_entries(block, rows, slice(None)).addmm_(coupling, image[:rank], alpha=-1)
        corner = _factorize_shifted(schur_rows[:, rows], float(rounding[rows].max()))[0]
        image[rank:end] = torch.linalg.solve_triangular(corner, schur_rows, upper=False)
        factor[rank:end, :rank], factor[rank:end, rank:end] = coupling, corner
        schur_diagonal -= image[rank:end].square().sum(0)
        schur_diagonal[rows], rank = -torch.inf, end
    image, factor, rows = image[:rank], factor[:rank, :rank].contiguous(), torch.cat(pivots)
    pivot_rows = Jacobian([block.map_factors(lambda part: part[rows])], rank, len(scale), scale.dtype)
    gram = add_gram(scale.new_zeros(rank, rank), image)
    return System(gram, lambda b: image @ b, lambda z: pivot_rows.compute_vjp(_solve_upper(factor, z)), rank)


def build_sketched_system(
    jacobian: Jacobian, scale: Tensor, rank: int, gradient: Tensor, generator: torch.Generator, all_reduce: AllReduce
) -> System:
    """Solve in the span of `gradient` and of a CountSketch of the rows."""
    sketch = scale.new_zeros(rank, jacobian.parameter_count, dtype=jacobian.dtype)
    jacobian.add_sketch(sketch[1:], generator)
    sketch = all_reduce(sketch.double()).mul_(scale)  # `jacobian.dtype` may differ between the ranks
    squared_norm = float(sketch.norm()) ** 2
    sketch[0] = torch.nn.functional.normalize(scale * gradient, dim=0, eps=TINY) * (1 + squared_norm / rank) ** 0.5
    factor, shift = _factorize_shifted(add_gram(scale.new_zeros(rank, rank), sketch), EPS * (1 + squared_norm / rank))
    # Each row holds 1/rank of the energy outside the span of the rows before it.
    target_rank = 1 + int(((factor.diagonal()[1:].square() - shift) * rank > _MAX_TAIL_ENERGY).sum())
    kept_rank = min(rank, max(MIN_RANK, target_rank))
    sketch = sketch[:kept_rank]
    torch.linalg.solve_triangular(factor[:kept_rank, :kept_rank].T, sketch.T, upper=True, left=False, out=sketch.T)
    max_scale = float(scale.max()) or 1.0  # the scale may lie outside the range of float32
    basis = sketch.mul_(scale / max_scale).to(
        torch.float32 if squared_norm < _MAX_FLOAT32_BASIS_NORM else torch.float64
    )
    del sketch
    image = jacobian.compute_jvps(basis).double().mul_(max_scale)
    gram, inverse_scale = (
        all_reduce(add_gram(scale.new_zeros(kept_rank, kept_rank), image.T)),
        torch.where(scale > 0, 1 / scale, 0),
    )
    return System(
        gram,
        lambda b: all_reduce(b @ image),
        lambda z: _combine_rows(z, basis) * max_scale * inverse_scale,
        target_rank,
    )


def _combine_rows(weights: Tensor, rows: Tensor) -> Tensor:
    squared_norm = weights.abs().sum() + TINY
    return ((weights / squared_norm).to(rows.dtype) @ rows).double() * squared_norm
