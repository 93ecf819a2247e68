"""The result of `optimizer.inverse_hessian`."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secant.inverse_hessian.closure import ClosureHessian, to_array
from secant.inverse_hessian.linalg import Hessian
from secant.linalg.parameters import FlatParameters

MAX_DENSE_SIZE = 2000  # the eigendecomposition takes seconds at this size


class InverseHessian:
    """The inverse of the Hessian of `sign` × the loss, on the trained `tensors` as one real vector, in that order.

    `inverse @ vector` applies it, and `inverse.to_dense()` gives the matrix. It is measured on first use, at the
    weights that the model then holds. Entries at an active bound or with a masked gradient have zero rows and columns.
    """

    def __init__(
        self, parameters: FlatParameters, tensors: Sequence[Tensor], closure: Callable[[], Any], sign: float
    ) -> None:
        if parameters.is_sharded:
            raise ValueError("The inverse Hessian needs whole parameters and memory on each rank.")
        self._parameters, self._closure, self._sign, self._size = parameters, closure, sign, parameters.size
        sizes = [math.prod(shape) for shape in parameters.shapes]
        ranges = dict(zip(parameters.tensors, np.split(np.arange(self._size), np.cumsum(sizes[:-1])), strict=True))
        self._order = np.concatenate([ranges[tensor] for tensor in tensors if tensor in ranges])

    @cached_property
    def _hessian(self) -> Hessian:
        hessian = ClosureHessian(self._parameters, self._closure, self._sign).build_hessian()
        hessian.indices = self._order.argsort()[hessian.indices]  # FlatParameters puts complex tensors first
        return hessian

    def to_dense(self) -> Tensor:
        """Return the matrix, in float64, for up to 2,000 parameters."""
        if self._size > MAX_DENSE_SIZE:
            raise ValueError(f"{self._size:,} parameters are more than {MAX_DENSE_SIZE:,}. Apply it to vectors with @.")
        with np.errstate(all="ignore"):
            return torch.tensor(self._hessian.inverse, device=self._parameters.device)

    def __matmul__(self, vector: Tensor) -> Tensor:
        if vector.shape[:1] != (self._size,) or vector.ndim > 2 or vector.is_complex():
            raise ValueError(f"@ needs a real tensor of {self._size} rows; got {vector.dtype}, {tuple(vector.shape)}.")
        with np.errstate(all="ignore"):
            solution = self._hessian.solve_system(to_array(vector.reshape(self._size, -1)), MAX_DENSE_SIZE)
        dtype = vector.dtype if vector.is_floating_point() else self._parameters.dtype
        return torch.from_numpy(solution).to(vector.device, dtype).reshape(vector.shape)
