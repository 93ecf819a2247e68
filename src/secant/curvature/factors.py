"""Kronecker factors: each estimates the covariance C of one side of a batch of matrices, and applies C^(−power).

Samples have the shape (matrices, samples, size). Each covariance is normalised to a mean eigenvalue of 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from secant.linalg import host
from secant.linalg.host import Array
from secant.state import Stateful, declare_fields

# A few batches estimate the rare rows of an embedding poorly, so a diagonal factor whitens less than a dense one.
DIAGONAL_POWER_FRACTION, DIAGONAL_FLOOR = 0.8, 0.03
MAX_RANK = 8  # of a low-rank factor, whose cost per step is proportional to its rank
_MIN_EIGENVALUE = 1e-6  # retains the previous eigenvectors if the samples have a lower rank
_MAX_SCALE = 1e30  # finite in float32


class WhiteningOptions(NamedTuple):
    power: float = 0.5
    floor: float = 5e-4  # added to the eigenvalues; far above float32's rounding error


def _divide_by_means(array: Array, means: Array) -> Array:
    return array / np.where(means > 0, means, 1).reshape(-1, *(1,) * (array.ndim - 1))


def _normalize_trace(matrices: Array) -> Array:
    return _divide_by_means(matrices, matrices.diagonal(axis1=1, axis2=2).mean(1))


class Factor(Stateful, ABC):
    def __init__(self, like: Tensor, options: WhiteningOptions) -> None:
        self._like, self._options = like.new_empty(0), options
        self._compute_inverse_root()

    @abstractmethod
    def apply(self, matrices: Tensor, out: Tensor | None = None) -> Tensor:
        """Whiten each matrix of the batch on this factor's side."""

    @abstractmethod
    def compute_sums(self, samples: Tensor) -> list[Tensor]:
        """Return this rank's part of the `totals` that `update` takes."""

    @abstractmethod
    def update(self, totals: Sequence[Array], weight: float) -> None:
        """Update the moving average of the covariance, in which the new samples have `weight`."""

    @abstractmethod
    def _compute_inverse_root(self) -> None:
        """Compute the device tensors that `apply` uses."""

    def _copy_to_device(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._like).contiguous()

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._compute_inverse_root()


class DenseFactor(Factor):
    """A full covariance, applied from the right or, with `left`, from the left."""

    checkpoint_fields = declare_fields("covariance")

    def __init__(self, count: int, size: int, like: Tensor, options: WhiteningOptions, left: bool = False) -> None:
        self.covariance, self._left = np.zeros((count, size, size)), left
        super().__init__(like, options)

    def apply(self, matrices: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.bmm(self._root, matrices, out=out) if self._left else torch.bmm(matrices, self._root, out=out)

    def compute_sums(self, samples: Tensor) -> list[Tensor]:
        return [torch.bmm(samples.mT, samples)]

    def update(self, totals: Sequence[Array], weight: float) -> None:
        self.covariance += weight * (_normalize_trace(totals[0]) - self.covariance)
        self._compute_inverse_root()

    def _compute_inverse_root(self) -> None:
        if not self.covariance.any():
            self._root = self._copy_to_device(self.covariance + np.eye(self.covariance.shape[1]))
            return
        # The decomposition dominates the cost of an update, so it runs in the parameters' precision.
        covariance = torch.from_numpy(_normalize_trace(self.covariance)).to(self._like.dtype)
        eigenvalues, eigenvectors = map(torch.from_numpy, host.eigh(covariance.numpy()))
        gains = eigenvalues.clamp_(0).add_(self._options.floor).pow_(-self._options.power)
        self._root = torch.bmm(eigenvectors * gains[:, None], eigenvectors.mT).to(self._like)


class LowRankFactor(Factor):
    """A low-rank matrix plus a multiple of I, applied from the right. An update is one step of subspace iteration."""

    checkpoint_fields = declare_fields(axes="eigenvectors", values="eigenvalues")

    def __init__(self, count: int, size: int, rank: int, like: Tensor, options: WhiteningOptions) -> None:
        initial_basis = host.orthonormalize_columns(np.random.default_rng(0).normal(size=(size, rank)))
        self.eigenvectors, self.eigenvalues = np.tile(initial_basis, (count, 1, 1)), np.zeros((count, rank))
        super().__init__(like, options)

    def apply(self, matrices: Tensor, out: Tensor | None = None) -> Tensor:
        coordinates = torch.bmm(matrices, self._basis.mT).mul_(self._gains)
        return torch.baddbmm(matrices, coordinates, self._basis, out=out)

    def compute_sums(self, samples: Tensor) -> list[Tensor]:
        products = torch.bmm(samples.mT, torch.bmm(samples, self._basis.mT))
        return [products, torch.linalg.vector_norm(samples, dim=(1, 2)).square()]

    def update(self, totals: Sequence[Array], weight: float) -> None:
        products, traces = totals
        previous = self.eigenvectors * ((1 - weight) * self.eigenvalues + _MIN_EIGENVALUE)[:, None]
        average = previous + weight * _divide_by_means(products, traces / self.eigenvectors.shape[1])
        self.eigenvectors, self.eigenvalues = host.compute_left_singular_vectors(average)
        self._compute_inverse_root()

    def _compute_inverse_root(self) -> None:
        (_, size, rank), (power, floor) = self.eigenvectors.shape, self._options
        tail_mean = np.maximum(size - self.eigenvalues.sum(1, keepdims=True), 0) / (size - rank)
        gains = ((np.maximum(self.eigenvalues, tail_mean) + floor) / (tail_mean + floor)) ** -power - 1
        self._basis, self._gains = self._copy_to_device(self.eigenvectors.mT), self._copy_to_device(gains[:, None])


class DiagonalFactor(Factor):
    """One variance per row, applied from the left. Rows may be sharded, so `Whitening` serialises `variances`."""

    def __init__(self, count: int, size: int, local_size: int, like: Tensor, options: WhiteningOptions) -> None:
        self.variances, self._size = like.new_ones(count, local_size), size
        super().__init__(like, options)

    def apply(self, matrices: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.mul(matrices, self._gains, out=out)

    def compute_sums(self, samples: Tensor) -> list[Tensor]:
        self._local_squares = samples.square().sum(1)  # only their total is reduced across ranks
        return [self._local_squares.sum(1)]

    def update(self, totals: Sequence[Array], weight: float) -> None:
        scales = _divide_by_means(np.ones((len(self.variances), 1)), totals[0] / self._size).clip(0, _MAX_SCALE)
        self.variances.lerp_(self._local_squares.mul_(self._copy_to_device(scales)), weight)
        del self._local_squares
        self._compute_inverse_root()

    def _compute_inverse_root(self) -> None:
        self._gains = (self.variances[..., None] + DIAGONAL_FLOOR).pow_(-DIAGONAL_POWER_FRACTION * self._options.power)
