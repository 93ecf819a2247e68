"""The registry of operations between a loss and its residuals.

A rule in `RESIDUAL_RULES` takes a node and the cotangent of its output. It returns the residual r, with its graph,
and weights w such that Σ w·r² has the same gradient; or None if the node does not match. For a robust loss ρ that is
the weight of iteratively reweighted least squares, w = ρ′(r)/2r.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from secant.jacobian import nodes
from secant.jacobian.nodes import Edge, Node, get_operation, parse_names

type WeightedResidual = tuple[Tensor, Tensor]
type ResidualRule = Callable[[Node, Tensor], WeightedResidual | None]

LINEAR = nodes.PERMUTATIONS | parse_names(
    "Add Sub Rsub Neg Sum Mean Nansum Cumsum Trace Diagonal DiagEmbed Tril Triu Expand Repeat Select Slice Index "
    "IndexSelect IndexAdd IndexCopy IndexFill IndexPut Take Put Gather Scatter ScatterAdd Flip Roll Unfold AsStrided "
    "ConstantPadNd Split SplitWithSizes Unbind MaskedSelect MaskedFill MaskedScatter Where NanToNum ToCopy "
    "CopyBackwards CopySlices ViewAsReal SelectBackward SliceBackward AvgPool2D AvgPool3D AdaptiveAvgPool2D"
)
BILINEAR = parse_names("Mul Dot Vdot Mv Mm Bmm")
# The tangent of a concave function of squares is an upper bound, so Gauss-Newton steps on it are safe.
CONCAVE = parse_names("Sqrt Log Log2 Log10 Log1P")
# Robust losses written by hand apply one of these to their residual, and combine the results with `ELEMENTWISE`.
RESIDUAL_FUNCTIONS = parse_names("Abs Cosh Softplus Logaddexp Hypot Pow")
ELEMENTWISE = RESIDUAL_FUNCTIONS | parse_names(
    "Mul Div Reciprocal Rsqrt Exp Expm1 Tanh Atan Asinh Relu Clamp ClampMin ClampMax Minimum Maximum"
)
_MEAN_REDUCTION = 1  # at::Reduction::Mean


def preserves_squares(node: Node, is_variable: Callable[[Node], bool]) -> bool:
    """Return whether `node` is linear or concave in the inputs for which `is_variable` holds."""
    operation, inputs = get_operation(node), [child for child, _ in node.next_functions]
    if operation in BILINEAR:
        return len(inputs) == 1 or None in inputs or not all(map(is_variable, inputs))
    if operation == "Div":
        return len(inputs) == 1 or not is_variable(inputs[1])
    if operation == "Lerp":
        return len(inputs) == 2 or not is_variable(inputs[2])
    if (exponent := _get_exponent(node)) is not None:
        return 0 < exponent <= 1 or (exponent == 2 and get_operation(inputs[0]) == "Sqrt")
    return operation in LINEAR or operation in CONCAVE


def get_root_values(node: Node) -> Tensor | None:
    """Return the output of a norm or a root. Near its kink at zero, the weights of its squares are unbounded."""
    if 0 < (exponent := _get_exponent(node) or 0) < 1:
        return torch.pow(node._saved_self, exponent)
    return node._saved_result if get_operation(node) == "Sqrt" or _is_euclidean_norm(node) else None


def get_residual_argument(node: Node) -> Tensor | None:
    """Return the input of a node of `RESIDUAL_FUNCTIONS`, which may be the residual of a robust loss."""
    operation = get_operation(node)
    if operation not in RESIDUAL_FUNCTIONS or (operation == "Pow" and not (_get_exponent(node) or 0) > 1):
        return None
    argument: Tensor = node._saved_self
    return None if argument.is_complex() or not argument.requires_grad else argument


def get_constant_scale(node: Node) -> Tensor | float | None:
    """Return c if `node` computes c times its only differentiable input, with a scalar c."""
    operation, inputs = get_operation(node), node.next_functions
    if operation == "Neg":
        return -1.0
    if operation != "Mul" or (len(inputs) > 1 and inputs[1][0] is not None):
        return None
    scale: Tensor | float = node._saved_other
    return None if isinstance(scale, Tensor) and scale.dim() else scale


def get_shifted_input(node: Node) -> tuple[Edge, int] | None:
    """Return the input and its sign, if `node` computes a constant ± its input."""
    operation = get_operation(node)
    if operation not in ("Add", "Sub", "Rsub") or node._saved_alpha != 1:
        return None
    inputs = [(edge, index) for index, edge in enumerate(node.next_functions) if edge[0] is not None]
    (edge, index), output = inputs[0], (node, 0)
    if len(inputs) != 1 or any(get(edge) != get(output) for get in (nodes.get_shape, nodes.get_dtype)):
        return None
    return edge, -1 if (operation, index) in (("Sub", 1), ("Rsub", 0)) else 1


def _get_exponent(node: Node) -> float | None:
    """Return the exponent of a power, if it is one constant."""
    if get_operation(node) != "Pow":
        return None
    exponent = node._saved_exponent
    if not isinstance(exponent, Tensor):
        return float(exponent)
    return None if exponent.requires_grad or exponent.numel() != 1 else float(exponent)


def _subtract(left: Tensor, right: Tensor) -> Tensor:
    with torch.enable_grad():
        return left - right


def _match_mse(node: Node, cotangent: Tensor) -> WeightedResidual:
    residual = _subtract(node._saved_self, node._saved_target)
    return residual, cotangent / max(1, residual.numel()) if node._saved_reduction == _MEAN_REDUCTION else cotangent


def _match_huber(node: Node, cotangent: Tensor) -> WeightedResidual:
    residual, weights = _match_mse(node, cotangent)
    is_huber = get_operation(node) == "HuberLoss"
    threshold = node._saved_delta if is_huber else node._saved_beta
    return residual, weights * (threshold if is_huber else 1) / (2 * residual.detach().abs().clamp(min=threshold))


def _is_euclidean_norm(node: Node) -> bool:
    operation = get_operation(node)
    return (operation == "LinalgVectorNorm" and node._saved_ord == 2) or (operation == "Dist" and node._saved_p == 2)


def _match_squared_norm(node: Node, weights: Tensor) -> WeightedResidual:
    residual = node._saved_self
    if get_operation(node) == "Dist":
        return _subtract(residual, node._saved_other), weights
    if node._saved_dim is None or not residual.dim():
        return residual, weights
    reduced = {(axis - 2**64 if axis >= 2**63 else axis) % residual.dim() for axis in node._saved_dim}  # saved unsigned
    return residual, weights.reshape([1 if axis in reduced else size for axis, size in enumerate(residual.shape)])


def _match_norm(node: Node, cotangent: Tensor) -> WeightedResidual | None:
    if not _is_euclidean_norm(node):
        return None
    norm = node._saved_result
    return _match_squared_norm(node, torch.where(norm > 0, cotangent / (2 * norm), 0))


def _match_power(node: Node, cotangent: Tensor) -> WeightedResidual | None:
    if _get_exponent(node) != 2:
        return None
    base = node.next_functions[0][0]
    if _is_euclidean_norm(base):
        return _match_squared_norm(base, cotangent)
    if get_operation(base) == "Abs":
        return base._saved_self, cotangent
    return None if get_operation(base) == "Sqrt" or node._saved_self.is_complex() else (node._saved_self, cotangent)


def _has_two_variables(node: Node) -> bool:
    return sum(child is not None for child, _ in node.next_functions) == 2


def _match_product(node: Node, cotangent: Tensor) -> WeightedResidual | None:
    if not _has_two_variables(node):
        return None
    left, right = node._saved_self, node._saved_tensor if get_operation(node) == "Dot" else node._saved_other
    if get_operation(node) == "Vdot":
        return (left, cotangent) if torch.equal(left, right) else None
    return _match_weighted_square(left, right, cotangent) or _match_weighted_square(right, left, cotangent)


def _match_weighted_square(residual: Tensor, other: Tensor, cotangent: Tensor) -> WeightedResidual | None:
    """Match r * r, r * r.conj() and (w * r) * r."""
    if residual.shape != other.shape:
        return None
    edge, node = nodes.get_edge(residual), nodes.get_edge(other)[0]
    operation, inputs = get_operation(node), node.next_functions
    is_scaled = operation in ("Mul", "Div") and inputs in ((edge,), (edge, (None, 0)))
    if is_scaled or (operation == "Mul" and inputs == ((None, 0), edge)):
        return residual, nodes.backpropagate(node, {0: cotangent.expand_as(other)})[0][1]
    may_be_equal = operation in (get_operation(edge[0]), "Conj")
    return (residual, cotangent) if may_be_equal and torch.equal(residual, other.conj()) else None


def _match_inner_product(node: Node, cotangent: Tensor) -> WeightedResidual | None:
    """Match r.T @ r, as `einsum` and `vecdot` also compute it."""
    is_inner = _has_two_variables(node) and cotangent.shape[-2:] == (1, 1)
    return (node._saved_mat2, cotangent) if is_inner and torch.equal(node._saved_self.mH, node._saved_mat2) else None


ROBUST_LOSSES = parse_names("HuberLoss SmoothL1Loss")
RESIDUAL_RULES: dict[str, ResidualRule] = {
    "MseLoss": _match_mse,
    "Pow": _match_power,
    **dict.fromkeys(ROBUST_LOSSES, _match_huber),
    **dict.fromkeys(("LinalgVectorNorm", "Dist"), _match_norm),
    **dict.fromkeys(("Mul", "Dot", "Vdot"), _match_product),
    **dict.fromkeys(("Mm", "Bmm"), _match_inner_product),
}
