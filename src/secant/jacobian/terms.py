"""Decomposition of a loss into weighted sums of squares and a remainder."""

import heapq
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from secant.jacobian import losses, nodes
from secant.jacobian.nodes import Edge, Node, get_operation

MAX_CURVE_FIT_SIZE = 50  # parameters; up to here, dense linear algebra costs less than an evaluation
_MAX_SEPARATE_TERMS = 8  # each term takes its own backward passes


class UnsupportedLossError(ValueError):
    """Gauss-Newton steps cannot be taken on this loss. The message says why."""


@dataclass(frozen=True)
class Term:
    """Σ weights · values², where `values` differs from the outputs at `edges` by a constant.

    Complex residuals have a last axis for their real and imaginary parts.
    """

    edges: tuple[Edge, ...]
    values: Tensor
    weights: Tensor

    @property
    def parameter(self) -> Tensor | None:
        """The parameter that is squared directly, as in weight decay."""
        return nodes.get_leaf(self.edges[0][0])

    def compute_sum(self) -> float:
        return float((self.weights * self.values.double().square()).sum())


class LossDecomposition:
    """A weighted sum of squares with the gradient of `loss`, up to the `remainder`, which has no curvature model.

    With at most `MAX_CURVE_FIT_SIZE` parameters, `loss` must be a sum of squares: there, a dense quasi-Newton matrix
    learns the curvature that this model would miss.
    """

    def __init__(self, loss: Tensor, cotangent: Tensor, trained: Mapping[Tensor, int], parameter_count: int) -> None:
        self.terms: list[Term] = []
        self.remainder: list[tuple[Edge, Tensor]] = []  # outputs, with their cotangents
        self.is_exact = True  # False if the squares' curvature cannot show that the loss is at a minimum
        self._negligible_term = torch.finfo(loss.dtype).eps ** 0.5 * (loss * cotangent).abs().sum()
        self._trained, self._requires_exact = trained, parameter_count <= MAX_CURVE_FIT_SIZE
        self._is_variable: dict[Node, bool] = {None: False}
        self._cotangents: dict[Node, dict[int, Tensor]] = {}
        self._queue: list[tuple[int, int, Node]] = []
        self._counter = itertools.count()
        self._arguments: dict[Edge, Tensor] = {}  # values of the outputs that may be residuals of a robust loss
        self._squares: dict[Edge, tuple[Tensor, Tensor]] = {}
        self._accumulate(nodes.get_edge(loss), cotangent)
        while self._queue:
            node = heapq.heappop(self._queue)[2]
            self._visit(node, self._cotangents.pop(node))
        terms = (term for edge, square in self._squares.items() for term in _unwrap(edge, *square))
        self.terms = [term for term in terms if term.parameter is None or term.parameter in trained]
        if self._requires_exact:
            self._join_terms()

    def require_residuals(self) -> None:
        """Refuse a remainder without residuals, whose curvature Gauss-Newton would not model at all."""
        if self.remainder and not self.has_residuals:
            raise self._create_error(self.remainder[0][0][0])

    @property
    def has_residuals(self) -> bool:
        return any(term.parameter is None for term in self.terms)

    def _accumulate(self, edge: Edge, cotangent: Tensor) -> None:
        """Later nodes are visited first, so a node's cotangents are complete at its visit."""
        node, index = edge
        if node not in self._cotangents:
            priority = 0 if nodes.get_leaf(node) is not None else -1 - nodes.get_sequence_number(node)
            heapq.heappush(self._queue, (priority, next(self._counter), node))
        cotangents = self._cotangents.setdefault(node, {})
        cotangents[index] = cotangents[index] + cotangent if index in cotangents else cotangent

    def _visit(self, node: Node, cotangents: dict[int, Tensor]) -> None:
        for index in [index for index in cotangents if (node, index) in self._arguments]:
            values = self._arguments.pop((node, index))
            if (weights := _compute_robust_weights(values, cotangents[index])) is not None:
                self._add_square((node, index), values, weights)
                del cotangents[index]
            elif (scale := losses.get_constant_scale(node)) is not None:
                self._mark_argument(node, values / scale)
        if not cotangents:
            return
        operation = get_operation(node)
        if (roots := losses.get_root_values(node)) is not None and self._depends_on_parameters(node):
            self.is_exact &= not ((roots * cotangents[0]).abs() < self._negligible_term)[cotangents[0] != 0].any()
        if (rule := losses.RESIDUAL_RULES.get(operation)) and (match := rule(node, cotangents[0])):
            if operation in losses.ROBUST_LOSSES and self._depends_on_parameters(node):
                self._mark_inexact(node)
            self._add_square(nodes.get_edge(match[0]), match[0].detach(), match[1].real)
            return
        if not losses.preserves_squares(node, self._depends_on_parameters):
            if not self._depends_on_parameters(node):
                return
            self._mark_inexact(node)
            if operation not in losses.ELEMENTWISE:
                self.remainder += [((node, index), cotangent) for index, cotangent in cotangents.items()]
                return
            if (argument := losses.get_residual_argument(node)) is not None:
                self._mark_argument(node, argument.detach())
        for edge, cotangent in nodes.backpropagate(node, cotangents):
            self._accumulate(edge, cotangent)

    def _mark_inexact(self, node: Node) -> None:
        if self._requires_exact:
            raise self._create_error(node)
        self.is_exact = False

    def _create_error(self, node: Node) -> UnsupportedLossError:
        summand = describe_parameter(node, self._trained)
        if nodes.get_leaf(node) is None:
            summand = f"the result of {node.name()}, which depends on {summand}"
        return UnsupportedLossError(f"the loss is not a sum of squares: it adds up {summand}")

    def _mark_argument(self, node: Node, values: Tensor) -> None:
        """A penalty on parameters, such as L1, stays in the remainder: its weights would be unbounded at zero."""
        if not _is_parameter_view((edge := node.next_functions[0])[0]):
            self._arguments[edge] = values

    def _add_square(self, edge: Edge, values: Tensor, weights: Tensor) -> None:
        weights = weights.expand(values.shape).to(values.dtype)
        self._squares[edge] = values, self._squares[edge][1] + weights if edge in self._squares else weights

    def _depends_on_parameters(self, root: Node) -> bool:
        known = self._is_variable
        for node, inputs in nodes.traverse_postorder([root], known):
            leaf = None if inputs else nodes.get_leaf(node)
            known[node] = any(known[child] for child, _ in inputs) if leaf is None else leaf in self._trained
        return known[root]

    def _join_terms(self) -> None:
        """Join many terms into one, as a loop over time steps produces them."""
        residual_terms = [term for term in self.terms if term.parameter is None]
        if len(residual_terms) > _MAX_SEPARATE_TERMS:
            joined = Term(
                tuple(edge for term in residual_terms for edge in term.edges),
                torch.cat([term.values.flatten() for term in residual_terms]),
                torch.cat([term.weights.flatten() for term in residual_terms]),
            )
            self.terms = [joined, *(term for term in self.terms if term.parameter is not None)]


def describe_parameter(root: Node, trained: Mapping[Tensor, int]) -> str:
    """Name the last parameter on which `root` depends. `trained` has the index of each among the trained ones."""
    leaves = (nodes.get_leaf(node) for node, _ in nodes.traverse_postorder([root]))
    param = max((leaf for leaf in leaves if leaf is not None and leaf in trained), key=trained.__getitem__)
    return f"parameter {trained[param]} of shape {tuple(param.shape)}"


def _compute_robust_weights(values: Tensor, cotangent: Tensor) -> Tensor | None:
    """Return w ≥ 0 with 2·w·values = cotangent, or None if the loss does not rise with |values|."""
    weights = cotangent / (2 * values)
    is_defined = weights.isfinite()
    mismatch = torch.where(is_defined & (weights >= 0), 0, cotangent)
    if not mismatch.norm() <= torch.finfo(values.dtype).eps ** 0.5 * cotangent.norm():
        return None
    weights = torch.where(is_defined, weights, 0).clamp_(min=0)
    return torch.where(values == 0, weights.mean(), weights)


def _is_parameter_view(node: Node) -> bool:
    while get_operation(node) in nodes.PERMUTATIONS and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return nodes.get_leaf(node) is not None


def _unwrap(edge: Edge, values: Tensor, weights: Tensor, max_terms: int = _MAX_SEPARATE_TERMS) -> Iterator[Term]:
    """Skip reshapes, concatenations and constant shifts, which would hide the residuals' sample axis."""
    node = edge[0]
    inputs = [child for child, _ in node.next_functions]
    if get_operation(node) in nodes.PERMUTATIONS and (
        len(inputs) <= max(1, max_terms) or all(map(_is_parameter_view, inputs))
    ):
        parts = zip(nodes.backpropagate(node, {0: values}), nodes.backpropagate(node, {0: weights}), strict=True)
        for (child, child_values), (_, child_weights) in parts:
            yield from _unwrap(child, child_values, child_weights, max_terms // len(inputs))
    elif shifted := losses.get_shifted_input(node):
        yield from _unwrap(shifted[0], values if shifted[1] > 0 else -values, weights, max_terms)
    elif values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
        yield Term((edge,), values, weights.real[..., None].expand_as(values))
    elif values.numel():
        yield Term((edge,), values, weights)
