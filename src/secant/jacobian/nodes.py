"""Access to autograd nodes: their operation, output metadata and backward function.

Node names and `_saved_*` attributes are private to torch. A node that is unknown or misread costs time only: the
loss is refused, or the Jacobian fails its check against autograd.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

type Node = Any  # each node type has its own attributes
type Edge = tuple[Node, int]  # a node and the index of one of its outputs

CUSTOM_FUNCTION = "autograd.Function"


def parse_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These keep the row-major order of the entries.
RESHAPES = parse_names("View UnsafeView ReshapeAlias Squeeze Unsqueeze Clone Alias")
TRANSPOSES = parse_names("T Transpose Permute")
# The backward function of these operations is their inverse.
PERMUTATIONS = RESHAPES | TRANSPOSES | {"Cat", "Stack"}
NONSMOOTH = parse_names(
    "Relu LeakyRelu PreluKernel RreluWithNoise Threshold Hardtanh Hardswish Hardsigmoid Hardshrink Softshrink Abs "
    "Clamp ClampMin ClampMax Maximum Minimum Fmax Fmin Max Min Amax Amin Aminmax Sort Topk Kthvalue Median Cummax "
    "Cummin MaxPool2D MaxPool2DWithIndices MaxPool3DWithIndices AdaptiveMaxPool2D AdaptiveMaxPool3D "
    "FractionalMaxPool2D FractionalMaxPool3D"
)


@lru_cache(maxsize=1024)
def _parse_operation(node_type: type) -> str:
    if issubclass(node_type, BackwardCFunction):
        return CUSTOM_FUNCTION
    return re.sub(r"Backward\d+$", "", node_type.__name__)


def get_operation(node: Node) -> str:
    """Return the forward operation: "Mul" for MulBackward0, and "TanhBackward" for TanhBackwardBackward0."""
    return _parse_operation(node.__class__)


def get_edge(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def get_shape(edge: Edge) -> tuple[int, ...]:
    return tuple(edge[0]._input_metadata[edge[1]].shape)


def get_dtype(edge: Edge) -> torch.dtype:
    dtype: torch.dtype = edge[0]._input_metadata[edge[1]].dtype
    return dtype


def count_real_entries(edge: Edge) -> int:
    return math.prod(get_shape(edge)) * (1 + get_dtype(edge).is_complex)


def get_leaf(node: Node) -> Tensor | None:
    return node.variable if get_operation(node) == "AccumulateGrad" else None


def get_sequence_number(node: Node) -> int:
    """Return the node's index in the order in which its thread created nodes."""
    return int(node._sequence_nr())


def call_backward(node: Node, cotangents: Mapping[int, Tensor]) -> tuple[Tensor | None, ...]:
    """Apply the backward function to `cotangents`, keyed by output. Broadcast inputs get unreduced gradients."""
    is_custom = get_operation(node) == CUSTOM_FUNCTION
    gradients = (node.apply if is_custom else node)(*map(cotangents.get, range(len(node._input_metadata))))
    gradients = gradients if isinstance(gradients, tuple) else (gradients,)
    if is_custom:  # it returns a value for each argument, tensor or not
        required = itertools.compress(gradients, node.needs_input_grad)
        return tuple(None if child is None else next(required) for child, _ in node.next_functions)
    return gradients


def backpropagate(node: Node, cotangents: Mapping[int, Tensor]) -> list[tuple[Edge, Tensor]]:
    """Return each input edge of `node` with its gradient."""
    results = []
    for edge, gradient in zip(node.next_functions, call_backward(node, cotangents), strict=True):
        if edge[0] is not None and gradient is not None:
            metadata = edge[0]._input_metadata[edge[1]]
            gradient = gradient if metadata.dtype.is_complex else gradient.real
            results.append((edge, gradient.sum_to_size(metadata.shape).to(metadata.dtype)))
    return results


def traverse_postorder(roots: Iterable[Node], excluded: Container[Node] = ()) -> Iterator[tuple[Node, list[Edge]]]:
    """Yield each node below `roots` once, with its input edges, after all its inputs. `excluded` ends the search."""
    inputs: dict[Node, list[Edge] | None] = {None: None}
    stack = list(roots)
    while stack:
        if (node := stack[-1]) not in inputs and node not in excluded:
            inputs[node] = pending = list(node.next_functions)
            stack += [child for child, _ in pending if child not in inputs]
        elif (edges := inputs.get(stack.pop())) is not None:
            inputs[node] = None
            yield node, edges


def release_saved_tensors(node: Node) -> None:
    """Drop the tensors that `node` has saved, as a backward pass without `retain_graph` does."""
    for name in _list_saved_attributes(node.__class__):
        with contextlib.suppress(RuntimeError):  # released already, undefined, or packed by the user's hooks
            saved = getattr(node, name)
            for tensor in saved if isinstance(saved, tuple) else (saved,):
                tensor.register_hooks(lambda _: None, lambda _: None)


@lru_cache(maxsize=1024)
def _list_saved_attributes(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]
