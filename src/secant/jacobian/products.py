"""Products with the derivative of graph outputs with respect to other edges, both as flat real vectors."""

import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, saved_tensors_hooks

from secant.jacobian import nodes
from secant.jacobian.nodes import Edge
from secant.linalg.parameters import concatenate_flat

_MIN_BATCH_SIZE = 4  # fewer vectors do not repay the overhead of `vmap`
_BATCH_ENTRIES = 2**19  # a batch of the largest intermediate tensor should stay in the cache


def compute_gradients(
    outputs: Sequence[Edge], inputs: Sequence[Edge], cotangent: Tensor, create_graph: bool = False
) -> Sequence[Tensor | None]:
    """Return the gradient of cotangent · outputs at each of `inputs`, and keep the graph."""
    parts = []
    for part, edge in zip(cotangent.flatten().split([*map(nodes.count_real_entries, outputs)]), outputs, strict=True):
        shape, dtype = nodes.get_shape(edge), nodes.get_dtype(edge)
        parts.append(torch.complex(*part.reshape(*shape, 2).unbind(-1)) if dtype.is_complex else part.reshape(shape))
    top, bottom = ([GradientEdge(*edge) for edge in edges] for edges in (outputs, inputs))
    return torch.autograd.grad(top, bottom, parts, retain_graph=True, create_graph=create_graph, allow_unused=True)


def compute_vjp(
    outputs: Sequence[Edge], inputs: Sequence[Edge], cotangent: Tensor, create_graph: bool = False
) -> Tensor:
    """Return `compute_gradients` as one vector."""
    gradients = zip(compute_gradients(outputs, inputs, cotangent, create_graph), inputs, strict=True)
    return concatenate_flat(
        cotangent.new_zeros(nodes.count_real_entries(edge))
        if gradient is None
        else gradient.to_dense()
        if gradient.is_sparse
        else gradient
        for gradient, edge in gradients
    ).to(cotangent.dtype)


def map_rows(function: Callable[[Tensor], Tensor], vectors: Tensor, intermediate_entries: int) -> Tensor:
    """Apply `function` to each row. `intermediate_entries` is the size of the largest tensor that it computes."""
    batch_size = _BATCH_ENTRIES // max(1, intermediate_entries)
    if min(len(vectors), batch_size) >= _MIN_BATCH_SIZE:
        try:
            with warnings.catch_warnings(action="ignore"):  # vmap warns where it loops over an operation
                result: Tensor = torch.vmap(function, chunk_size=batch_size)(vectors)
            return result
        except RuntimeError:  # a backward function without a batching rule
            pass
    return torch.stack([function(vector) for vector in vectors])


def _compute_linear_gradient(output: Tensor, source: Tensor, cotangent: Tensor, create_graph: bool = False) -> Tensor:
    return torch.autograd.grad(output, source, cotangent.to(output.dtype), True, create_graph)[0]


def compute_jvps(
    vjp: Callable[[Tensor], Tensor], like: Tensor, tangents: Tensor, intermediate_entries: int
) -> Tensor | None:
    """Return J·t for each row t of `tangents`, given the differentiable `vjp` on cotangents shaped `like`.

    Jᵀu is linear in u, so the gradient of t·Jᵀu in u is J·t. Return None if second derivatives are missing.
    """
    try:
        with torch.enable_grad():
            image = vjp(cotangent := torch.zeros_like(like, requires_grad=True))
        return map_rows(lambda row: _compute_linear_gradient(image, cotangent, row), tangents, intermediate_entries)
    except RuntimeError:
        return None


class LinearMap:
    """The derivative of `outputs` with respect to `inputs`, as an operator that outlives their graph.

    It records both products on copies of the saved tensors, because trials overwrite the parameters.
    The constructor raises `RuntimeError` if second derivatives are missing.
    """

    def __init__(
        self, outputs: Sequence[Edge], inputs: Sequence[Edge], like: Tensor, intermediate_entries: int
    ) -> None:
        self.output_size, self._intermediate_entries = sum(map(nodes.count_real_entries, outputs)), intermediate_entries
        self.entry_count = 0  # of the copies
        copies: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}

        def copy_saved(tensor: Tensor) -> Tensor:
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
            if key not in copies:
                copies[key] = tensor, tensor.detach().clone()  # the original keeps its address from being reused
                self.entry_count += math.prod(tensor.shape)
            return copies[key][1]

        with torch.enable_grad(), saved_tensors_hooks(copy_saved, lambda tensor: tensor):
            self._cotangent = like.new_zeros(self.output_size).requires_grad_()
            self._vjp = compute_vjp(outputs, inputs, self._cotangent, create_graph=True)
            self._tangent = torch.zeros_like(self._vjp, requires_grad=True)
            self._jvp = _compute_linear_gradient(self._vjp, self._cotangent, self._tangent, create_graph=True)
        copies.clear()

    def compute_jvps(self, tangents: Tensor) -> Tensor:
        return self._differentiate(self._vjp, self._cotangent, tangents)

    def compute_vjps(self, cotangents: Tensor) -> Tensor:
        return self._differentiate(self._jvp, self._tangent, cotangents)

    def _differentiate(self, output: Tensor, source: Tensor, vectors: Tensor) -> Tensor:
        products = map_rows(
            lambda row: _compute_linear_gradient(output, source, row), vectors, self._intermediate_entries
        )
        return products.to(vectors.dtype)
