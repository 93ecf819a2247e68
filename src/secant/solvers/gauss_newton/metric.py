"""The norm in which a step is damped: Marquardt's scaling, in Kronecker form for each weight matrix.

A layer's inputs are strongly correlated, and so are its gradients. A change of its weights along the directions of
low variance changes the activations little, so the linear model holds for longer steps there. The factors are the two
partial traces of JᵀJ, as in Shampoo (Gupta, Koren and Singer, 2018).
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from secant.jacobian.linear_solvers import TINY, AllReduce
from secant.jacobian.matrix import Block, Jacobian, OuterProducts

# Added to the eigenvalues of each factor, whose mean is 1. Tuned: output gradients vary more from step to step.
_INPUT_FLOOR, _OUTPUT_FLOOR = 0.01, 0.3
_CURVATURE_EXPONENT = 0.3  # of a tensor's mean curvature, in its damping; between Levenberg's 0 and Marquardt's 1
_MIN_RELATIVE_CURVATURE = 1e-4  # keeps the steps of a tensor without curvature bounded
_SAMPLED_ROWS, _MIN_ROWS_PER_BLOCK = 256, 32  # suffice for factors that have a floor
_SKETCH_ROWS = 48  # fewer suffice for sums of rows, each of which has full rank as a matrix
_MAX_FACTOR_SIZE = 512  # a larger factor would cost more than the linear solve

type Sides = tuple[Tensor | None, Tensor | None]  # None is the identity


class _KroneckerFactors(NamedTuple):
    """The damping of a change S of this weight is ‖roots[0].T @ S @ roots[1]‖²."""

    columns: slice
    shape: tuple[int, int]
    roots: Sides
    inverses: Sides  # of the transposed roots


class Metric:
    """A change of variables, step = `compute_step(u)`, after which the damping is Σ `weights` · u²."""

    def __init__(
        self, jacobian: Jacobian, columns: Mapping[Tensor, slice], is_diagonal: Tensor, all_reduce: AllReduce
    ) -> None:
        """A parameter with an entry in the mask `is_diagonal` keeps its coordinates."""
        jacobian = jacobian.sketch_operators(_SKETCH_ROWS, [own.start for own in columns.values()])
        matrices = [
            (own, (len(param), param[0].numel()))
            for param, own in columns.items()
            if param.dim() > 1 and param.numel() and not param.is_complex() and not is_diagonal[own].any()
        ]
        zero = is_diagonal.new_zeros((), dtype=torch.float64)
        traces = [trace.flatten() for matrix in matrices for trace in _compute_partial_traces(jacobian, *matrix, zero)]
        parts = [_compute_column_squares(jacobian, zero), *traces]
        self.column_squares, *traces = all_reduce(torch.cat(parts)).split([len(part) for part in parts])
        self._factors = []
        for matrix, left, right in zip(matrices, traces[::2], traces[1::2], strict=True):
            sides = _factorize_trace(left, _OUTPUT_FLOOR), _factorize_trace(right, _INPUT_FLOOR)
            self._factors.append(_KroneckerFactors(*matrix, *zip(*sides, strict=True)))
        sizes = [own.stop - own.start for own in columns.values() if own.stop > own.start]
        means = torch.stack([part.mean() for part in self.column_squares.split(sizes)])
        geometric_mean = means[means > 0].log().mean().exp().nan_to_num(1.0) + TINY
        weights = (means / geometric_mean).clamp(min=_MIN_RELATIVE_CURVATURE).pow(_CURVATURE_EXPONENT)
        self.weights = weights.repeat_interleave(torch.tensor(sizes, device=weights.device))

    def compute_step(self, variables: Tensor) -> Tensor:
        return self._apply_factors(variables, lambda factors: [None if s is None else s.T for s in factors.inverses])

    def compute_variables(self, step: Tensor) -> Tensor:
        return self._apply_factors(step, lambda factors: list(factors.roots))

    def transform_gradient(self, gradient: Tensor) -> Tensor:
        return self._apply_factors(gradient, lambda factors: list(factors.inverses))

    def _apply_factors(self, vectors: Tensor, get_sides: Callable[[_KroneckerFactors], list[Tensor | None]]) -> Tensor:
        result = vectors.clone()
        for factors in self._factors:
            matrices = vectors[..., factors.columns].unflatten(-1, factors.shape)
            result[..., factors.columns] = _multiply_sides(matrices, *get_sides(factors)).flatten(-2)
        return result

    def transform_jacobian(self, jacobian: Jacobian) -> None:
        """Change the variables in place, because `jacobian` may take half of the memory budget."""
        for operator in jacobian.operators:
            operator.compute_step, operator.transform_gradient = self.compute_step, self.transform_gradient
        for factors in self._factors:
            for block in jacobian.blocks:
                if outer := _get_outer_part(block, factors.columns):
                    for side, inverse in zip((outer.left, outer.right), factors.inverses, strict=True):
                        side.copy_(_multiply_sides(side, None, inverse))
                elif (part := _get_dense_part(block, factors.columns)) is not None:
                    part.copy_(_multiply_sides(part.reshape(-1, *factors.shape), *factors.inverses).flatten(1))


def _multiply_sides(matrices: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    """Return leftᵀ · matrices · right."""
    matrices = matrices if right is None else matrices @ right.to(matrices.dtype)
    return matrices if left is None else (matrices.mT @ left.to(matrices.dtype)).mT


def _get_outer_part(block: Block, columns: slice) -> OuterProducts | None:
    return next((outer for outer in block.outers if outer.columns == columns), None)


def _get_dense_part(block: Block, columns: slice) -> Tensor | None:
    offset = block.offsets.get(columns.start)
    return None if offset is None else block.dense[:, offset : offset + columns.stop - columns.start]


def _compute_partial_traces(jacobian: Jacobian, columns: slice, shape: tuple[int, int], like: Tensor) -> list[Tensor]:
    """Return Σ GGᵀ and Σ GᵀG over a sample of the rows G, each seen as a matrix. A side without a factor is empty."""
    traces = [like.new_zeros((size * (1 < size <= _MAX_FACTOR_SIZE),) * 2) for size in shape]
    max_stride = jacobian.residual_count // max(_SAMPLED_ROWS, 2 * max(shape))
    for block in jacobian.blocks:
        stride = max(1, min(max_stride, len(block.dense) // _MIN_ROWS_PER_BLOCK))
        if outer := _get_outer_part(block, columns):
            sides = outer.left[::stride].double(), outer.right[::stride].double()
            for trace, side, other in zip(traces, sides, sides[::-1], strict=True):
                if len(trace):
                    trace.addmm_(side.flatten(0, 1).T, (other @ other.mT @ side).flatten(0, 1), alpha=stride)
        elif (part := _get_dense_part(block, columns)) is not None:
            rows = part[::stride].double().reshape(-1, *shape)
            for trace, side in zip(traces, (rows.mT, rows), strict=True):
                if len(trace):
                    trace.addmm_(side.flatten(0, 1).T, side.flatten(0, 1), alpha=stride)
    return traces


def _factorize_trace(flat_trace: Tensor, floor: float) -> Sides:
    """Return the Cholesky factor of the normalized trace plus `floor`, and the inverse of its transpose."""
    if not (size := math.isqrt(len(flat_trace))):
        return None, None
    trace, identity = flat_trace.view(size, size), torch.eye(size, dtype=flat_trace.dtype, device=flat_trace.device)
    mean = trace.trace() / size
    root = torch.linalg.cholesky_ex(torch.where(mean > 0, (trace / mean + floor * identity) / (1 + floor), identity)).L
    return root, torch.linalg.solve_triangular(root, identity, upper=False).T


def _compute_column_squares(jacobian: Jacobian, like: Tensor) -> Tensor:
    """Return the diagonal of JᵀJ. For the columns of a weight in factored form, it is their mean."""
    squares = like.new_zeros(jacobian.parameter_count)
    for block in jacobian.blocks:
        squares.index_add_(0, block.column_indices, block.dense.double().square().sum(0))
        stride = max(1, len(block.dense) // _SAMPLED_ROWS)
        for columns, left, right in block.outers:
            left, right = left[::stride].double(), right[::stride].double()
            squares[columns] += ((left @ left.mT) * (right @ right.mT)).sum() * stride / (columns.stop - columns.start)
    return squares
