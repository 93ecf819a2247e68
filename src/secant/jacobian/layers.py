"""The registry of layers: operations that apply a weight to each sample.

A weight is any tensor that depends on the parameters and not on the samples. A rule in `LAYER_RULES` describes how a
node's gradient for one weight splits into per-row terms. Operations without a rule get `_match_any`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from secant.jacobian import nodes
from secant.jacobian.matrix import CHUNK_ENTRIES, sum_outer_products
from secant.jacobian.nodes import Edge, get_operation
from secant.jacobian.products import compute_jvps

# A left factor (rows, summands, a) and a right one (rows, summands, b). The sum of a row's outer products is its
# term of the weight's gradient. Without a right factor, the left one holds those terms itself.
type Factors = tuple[Tensor, Tensor | None]

_BROADCASTING = nodes.parse_names(
    "Add Sub Rsub Mul Div Pow Where Lerp Addcmul Addcdiv PreluKernel Maximum Minimum Clamp Atan2 Hypot Logaddexp "
    "TanhBackward SigmoidBackward"
)


class UnsupportedLayer(Exception):
    """The node has no rule and no second derivative."""


@dataclass(frozen=True)
class Layer:
    """One application of `weight`. `compute_factors` takes the gradient at `output`."""

    output: Edge
    weight: Edge
    row_count: int
    row_entries: int  # of the factors
    compute_factors: Callable[[Tensor], Factors]
    jvp_count: int = 0  # passes through the node that the factors need


type LayerRule = Callable[[Edge, int], Layer | None]


def match_layer(output: Edge, slot: int) -> Layer | None:
    """Describe input `slot` of the node as a weight. Return None if the node cannot apply it to samples."""
    return LAYER_RULES.get(get_operation(output[0]), _match_any)(output, slot)


def _resolve_weight(edge: Edge, matrix_shape: tuple[int, int] | None = None) -> tuple[Edge, bool]:
    """Skip the views and casts above a weight. Return its edge, and whether they transpose `matrix_shape`."""
    operand, is_transposed = edge, False
    while True:
        node, operation = edge[0], get_operation(edge[0])
        if operation in nodes.TRANSPOSES:
            sizes = tuple(size for size in nodes.get_shape(edge) if size != 1)
            if len(sizes) > 1 and (operation == "T" or _permutes_entries(edge)):
                if matrix_shape != (sizes[::-1] if is_transposed else sizes):
                    break
                is_transposed = not is_transposed
        elif operation not in nodes.RESHAPES and not (
            operation in ("ToCopy", "Expand")
            and nodes.count_real_entries(edge) == nodes.count_real_entries(node.next_functions[0])
        ):
            break
        edge = node.next_functions[0]
    # The damping metric factors a parameter between its first axis and the others.
    leaf = nodes.get_leaf(edge[0])
    if leaf is not None and matrix_shape and min(matrix_shape) > 1 and len(leaf) != matrix_shape[is_transposed]:
        return operand, False
    return edge, is_transposed


def _permutes_entries(edge: Edge) -> bool:
    gradient = nodes.call_backward(edge[0], {0: torch.empty(nodes.get_shape(edge), device="meta")})[0]
    return gradient is not None and not gradient.is_contiguous()


def _create_dense_layer(
    output: Edge, slot: int, row_count: int, compute_terms: Callable[[Tensor], Tensor], jvp_count: int = 0
) -> Layer:
    """`compute_terms` returns each row's term of the weight's gradient."""
    weight = _resolve_weight(output[0].next_functions[slot])[0]
    size = math.prod(nodes.get_shape(weight))
    return Layer(output, weight, row_count, size, lambda g: (compute_terms(g).reshape(-1, 1, size), None), jvp_count)


def _match_broadcast(
    output: Edge,
    slot: int,
    compute_unreduced: Callable[[Tensor], Tensor] = lambda gradient: gradient,
    weight_shape: tuple[int, ...] | None = None,
) -> Layer:
    """Each index of the axes along which the weight is broadcast is one row."""
    shape = nodes.get_shape(output)
    weight_shape = weight_shape or nodes.get_shape(output[0].next_functions[slot])
    weight_shape = (1,) * (len(shape) - len(weight_shape)) + weight_shape
    order = sorted(range(len(shape)), key=lambda axis: weight_shape[axis] != 1)
    row_count = math.prod(shape) // math.prod(weight_shape)
    return _create_dense_layer(output, slot, row_count, lambda g: compute_unreduced(g).expand(shape).permute(order))


def _match_elementwise(output: Edge, slot: int) -> Layer:
    def compute_unreduced(gradient: Tensor) -> Tensor:
        unreduced = nodes.call_backward(output[0], {0: gradient})[slot]
        assert unreduced is not None
        return unreduced

    return _match_broadcast(output, slot, compute_unreduced)


def _match_any(output: Edge, slot: int) -> Layer:
    """Differentiate the node along each entry of the weight. The rows are the output's leading axes."""
    (node, index), shape = output, nodes.get_shape(output)
    weight_shape = nodes.get_shape(node.next_functions[slot])
    size, is_trailing = math.prod(weight_shape), shape[len(shape) - len(weight_shape) :] == weight_shape
    row_count = math.prod(shape) // size if is_trailing else math.prod(shape[:1])

    def compute_vjp(cotangent: Tensor) -> Tensor:
        gradient = nodes.call_backward(node, {index: cotangent})[slot]
        return (0 * cotangent.sum()).expand(size) if gradient is None else gradient.sum_to_size(weight_shape).flatten()

    def compute_terms(gradient: Tensor) -> Tensor:
        """Process a few entries at a time, because each has a tangent as large as the output."""
        terms, entries = gradient.new_empty(size, row_count), torch.arange(size, device=gradient.device)
        for chunk in entries.split(max(1, CHUNK_ENTRIES // max(size, gradient.numel()))):
            directions = (chunk[:, None] == entries).to(gradient.dtype)
            if (jvps := compute_jvps(compute_vjp, gradient, directions, gradient.numel())) is None:
                raise UnsupportedLayer
            terms[chunk] = (jvps.reshape(len(chunk), row_count, -1) * gradient.reshape(row_count, -1)).sum(2)
        return terms.T

    return _create_dense_layer(output, slot, row_count, compute_terms, jvp_count=size)


def _match_product(operand_names: tuple[str, str], output: Edge, slot: int) -> Layer | None:
    """A matrix product, which may be batched and may have a bias as its first input."""
    node, shape = output[0], nodes.get_shape(output)
    side = slot + 2 - len(node.next_functions)
    if side < 0:
        return _match_broadcast(output, slot)
    operand = node.next_functions[slot]
    if len(shape) == 1 and side == 0:  # a weight times one vector
        return None
    is_vector = len(shape) == 1
    batch_size, row_count, column_count = (1, *shape, 1) if is_vector else (1, *shape)[-3:]
    weight_shape = (*nodes.get_shape(operand), 1) if is_vector else nodes.get_shape(operand)
    matrix_shape, row_count = (weight_shape[-2], weight_shape[-1]), row_count if side else column_count

    def compute_factors(gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factors with the shape (rows, batch_size, entries)."""
        other = getattr(node, operand_names[1 - side])
        gradient = gradient[:, None] if is_vector else gradient
        left, right = (other, gradient) if side else (gradient.mT, other.mT)
        return (left[:, None], right[:, None]) if left.dim() == 2 else (left.transpose(0, 1), right.transpose(0, 1))

    if batch_size > 1:
        return _create_dense_layer(
            output, slot, row_count, lambda g: torch.einsum("rba,rbc->rbac", *compute_factors(g))
        )
    weight, is_transposed = _resolve_weight(operand, matrix_shape)

    def compute_ordered_factors(gradient: Tensor) -> Factors:
        left, right = compute_factors(gradient)
        return (right, left) if is_transposed else (left, right)

    return Layer(output, weight, row_count, sum(matrix_shape), compute_ordered_factors)


def _match_lookup(output: Edge, slot: int) -> Layer:
    """Rows of a table, selected by one tensor of indices."""
    node, operation = output[0], get_operation(output[0])
    if operation == "IndexSelect":
        indices = [node._saved_index] if node._saved_dim == 0 else []
    else:
        indices = [node._saved_indices] if operation == "Embedding" else node._saved_indices
    if len(indices) != 1 or indices[0].dtype == torch.bool:
        return _match_any(output, slot)
    table_shape = nodes.get_shape(node.next_functions[slot])
    matrix_shape = table_shape[0], math.prod(table_shape[1:])
    weight, is_transposed = _resolve_weight(node.next_functions[slot], matrix_shape)

    def compute_factors(gradient: Tensor) -> Factors:
        selected = indices[0].reshape(-1, 1, 1).to(gradient.device) % table_shape[0]
        one_hot = selected == torch.arange(table_shape[0], device=gradient.device)
        if operation == "Embedding" and node._saved_padding_idx < table_shape[0]:  # -1 is saved unsigned
            one_hot &= selected != node._saved_padding_idx
        left, right = one_hot.to(gradient.dtype), gradient.reshape(len(selected), 1, -1)
        return (right, left) if is_transposed else (left, right)

    return Layer(output, weight, indices[0].numel(), sum(matrix_shape), compute_factors)


def _match_layer_norm(output: Edge, slot: int) -> Layer | None:
    node = output[0]
    if slot == 1:
        return _match_broadcast(
            output, slot, lambda g: g * (node._saved_input - node._saved_result1) * node._saved_result2
        )
    return _match_broadcast(output, slot) if slot else None


def _match_group_norm(output: Edge, slot: int) -> Layer | None:
    node, shape = output[0], nodes.get_shape(output)

    def compute_terms(gradient: Tensor) -> Tensor:
        if slot == 1:
            groups = node._saved_input.reshape(shape[0], node._saved_group, -1)
            normalized = (groups - node._saved_result1[..., None]) * node._saved_result2[..., None]
            gradient = gradient * normalized.view(shape)
        return gradient.reshape(*shape[:2], -1).sum(2)

    if output[1]:  # the mean and the deviation, which derivatives use
        return _match_any(output, slot)
    return _create_dense_layer(output, slot, shape[0], compute_terms) if slot else None


def _match_layer_norm_gradient(output: Edge, slot: int) -> Layer | None:
    """The input gradient is P(weight · grad_out), where the normalization's derivative P is symmetric."""
    node = output[0]

    def compute_unreduced(gradient: Tensor) -> Tensor:
        saved = node._saved_input, node._saved_normalized_shape, node._saved_mean, node._saved_rstd
        projected: Tensor = torch.ops.aten.native_layer_norm_backward(
            gradient, *saved, None, None, [True, False, False]
        )[0]
        return projected.mul_(node._saved_grad_out)

    return (
        _match_broadcast(output, slot, compute_unreduced) if slot == 2 and not output[1] else _match_any(output, slot)
    )


def _match_convolution(output: Edge, slot: int) -> Layer | None:
    """A convolution, or the input gradient of one, which is the transposed convolution."""
    node, shape = output[0], nodes.get_shape(output)
    is_input_gradient = get_operation(node) == "ConvolutionBackward"
    if slot == 2 and not is_input_gradient:
        return _create_dense_layer(output, slot, shape[0], lambda gradient: gradient.flatten(2).sum(2))
    if slot != 1 + is_input_gradient or output[1]:
        return None
    weight_shape, group_count = nodes.get_shape(node.next_functions[slot]), node._saved_groups
    matrix_shape, size = (weight_shape[0], math.prod(weight_shape[1:])), math.prod(weight_shape)
    inputs = node._saved_grad_output if is_input_gradient else node._saved_input
    is_transposed = node._saved_transposed != is_input_gradient
    entries = math.prod((inputs.shape if is_transposed else shape)[2:]) * (
        matrix_shape[0] + group_count * matrix_shape[1]
    )

    def compute_factors(gradient: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factors with one row per sample and group."""
        strided, images = (inputs, gradient) if is_transposed else (gradient, inputs)
        patches = functional.pad(images, [width for width in node._saved_padding[::-1] for _ in range(2)])
        windows = zip(weight_shape[2:], node._saved_stride, node._saved_dilation, strict=True)
        for axis, (width, stride, dilation) in enumerate(windows, 2):
            patches = patches.unfold(axis, dilation * (width - 1) + 1, stride)[..., ::dilation]
            patches = patches.narrow(axis, 0, strided.shape[axis])
        row_count = len(strided) * group_count
        patches = patches.reshape(row_count, -1, *patches.shape[2:]).movedim(1, strided.dim() - 1)
        left = strided.reshape(row_count, matrix_shape[0] // group_count, -1).mT
        return left, patches.reshape(row_count, -1, matrix_shape[1])

    def compute_terms(gradient: Tensor) -> Tensor:
        """Process a few samples at a time, because their patches take many times their memory."""
        chunks = map(
            compute_factors, *(tensor.split(max(1, CHUNK_ENTRIES // entries)) for tensor in (gradient, inputs))
        )
        return torch.cat([sum_outer_products(*factors) for factors in chunks])

    if entries >= size or group_count > 1:
        return _create_dense_layer(output, slot, shape[0], compute_terms)
    weight = _resolve_weight(node.next_functions[slot])[0]
    return Layer(output, weight, shape[0], entries, lambda gradient: compute_factors(gradient, inputs))


LAYER_RULES: dict[str, LayerRule] = {
    "Mm": partial(_match_product, ("_saved_self", "_saved_mat2")),
    "Addmm": partial(_match_product, ("_saved_mat1", "_saved_mat2")),
    "Bmm": partial(_match_product, ("_saved_self", "_saved_mat2")),
    "Baddbmm": partial(_match_product, ("_saved_batch1", "_saved_batch2")),
    "Mv": partial(_match_product, ("_saved_self", "_saved_vec")),
    "Addmv": partial(_match_product, ("_saved_mat", "_saved_vec")),
    "Expand": _match_broadcast,
    "NativeGroupNorm": _match_group_norm,
    "NativeLayerNorm": _match_layer_norm,
    "NativeLayerNormBackward": _match_layer_norm_gradient,
    **dict.fromkeys(_BROADCASTING, _match_elementwise),
    **dict.fromkeys(("Embedding", "Index", "IndexSelect"), _match_lookup),
    **dict.fromkeys(("Convolution", "ConvolutionBackward"), _match_convolution),
}
