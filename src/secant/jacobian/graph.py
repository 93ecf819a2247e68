"""The graph between a term's residuals and the parameters, split into weights, layers and per-sample operations."""

import math
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from secant.jacobian import nodes
from secant.jacobian.layers import LAYER_RULES, Layer, match_layer
from secant.jacobian.nodes import Edge, Node, get_operation
from secant.jacobian.terms import Term


def count_real_entries(param: Tensor) -> int:
    return param.numel() * (1 + param.is_complex())


class Work(NamedTuple):
    """The arithmetic of one node's forward operation."""

    entry_count: int  # of the output, or 0 for a view
    multiplication_count: int  # of a matrix product or a convolution
    dtype: torch.dtype


class _Dependence(Enum):
    CONSTANT = auto()  # independent of the parameters
    WEIGHT = auto()  # depends on the parameters, and not on the samples
    ACTIVATION = auto()  # depends on both


def _measure_work(node: Node, operation: str, inputs: list[Edge]) -> Work:
    output, depth = node._input_metadata[0], 0
    if operation in ("Mm", "Addmm", "Bmm", "Baddbmm"):
        left, right = inputs[-2:]
        depth = nodes.get_shape(right)[-2] if right[0] else nodes.get_shape(left)[-1] if left[0] else 0
    elif operation in ("Convolution", "ConvolutionBackward"):
        depth = node._saved_weight[0].numel()
    entry_count = 0 if operation in nodes.PERMUTATIONS else math.prod(output.shape)
    return Work(entry_count, entry_count * depth, output.dtype)


class TermGraph:
    """Classifies each node below `term` in one traversal.

    A node applies a weight to the samples if another input is an activation, or if it combines weights with constants
    into at least one row per sample. A wrong classification fails the reader's check, and costs time only.
    """

    def __init__(self, term: Term, trained: Mapping[Tensor, int]) -> None:
        self.trained = trained
        self.work: dict[Node, Work] = {}  # of the nodes that depend on the parameters
        self.params: dict[Tensor, Edge] = {}
        self.layers: list[Layer] = []
        self.unsupported: tuple[Node, Edge] | None = None  # a node that no layer describes, and its weight
        self.is_nonsmooth = self.has_custom_function = False
        self._shape = tuple(term.values.shape)
        dependences: dict[Node, _Dependence] = {None: _Dependence.CONSTANT}
        applications: list[tuple[Node, int]] = []
        outputs: dict[Node, set[int]] = {}
        for node, index in term.edges:
            outputs.setdefault(node, set()).add(index)
        for node, inputs in nodes.traverse_postorder(node for node, _ in term.edges):
            operation, kinds = get_operation(node), [dependences[child] for child, _ in inputs]
            if not inputs and (leaf := nodes.get_leaf(node)) is not None and leaf in trained:
                self.params[leaf], dependences[node] = (node, 0), _Dependence.WEIGHT
                continue
            slots = [slot for slot, kind in enumerate(kinds) if kind is _Dependence.WEIGHT]
            if _Dependence.ACTIVATION in kinds or (slots and self._creates_samples(node, operation, inputs, slots)):
                dependences[node] = _Dependence.ACTIVATION
                applications += [(node, slot) for slot in slots]
            else:
                dependences[node] = _Dependence.WEIGHT if slots else _Dependence.CONSTANT
            if dependences[node] is not _Dependence.CONSTANT:
                self.work[node] = _measure_work(node, operation, inputs)
                self.is_nonsmooth |= operation in nodes.NONSMOOTH
                self.has_custom_function |= operation == nodes.CUSTOM_FUNCTION
                for child, index in inputs:
                    outputs.setdefault(child, set()).add(index)
        for node, slot in applications:
            for index in sorted(outputs[node]):
                self._add_layer((node, index), slot)
        if any(dependences[node] is _Dependence.WEIGHT for node, _ in term.edges):
            self.layers = []
        dtypes = {work.dtype for work in self.work.values()}
        floating = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
        self.epsilon = max((torch.finfo(dtype).eps for dtype in floating), default=0.0)
        self.parameter_count = sum(map(count_real_entries, self.params))
        self.largest_tensor = max((work.entry_count for work in self.work.values()), default=0)

    def _creates_samples(self, node: Node, operation: str, inputs: list[Edge], slots: list[int]) -> bool:
        if len(slots) == len(inputs) > 1 or operation in nodes.PERMUTATIONS:
            return False
        size = math.prod(nodes.get_shape((node, 0)))
        for slot in slots:
            weight_size = math.prod(nodes.get_shape(inputs[slot]))
            if size and weight_size and (operation in LAYER_RULES or size > weight_size):
                layer = match_layer((node, 0), slot)
                if layer and layer.row_count >= math.prod(self._shape[:1]):
                    return True
        return False

    def _add_layer(self, output: Edge, slot: int) -> None:
        weight = output[0].next_functions[slot]
        if not (math.prod(nodes.get_shape(weight)) and math.prod(nodes.get_shape(output))):
            return
        is_complex = nodes.get_dtype(weight).is_complex or nodes.get_dtype(output).is_complex
        if not is_complex and (layer := match_layer(output, slot)):
            self.layers.append(layer)
        else:
            self.unsupported = output[0], weight

    def get_computed_weights(self) -> list[Edge]:
        """Return the weights that are no parameters themselves."""
        weights = dict.fromkeys(layer.weight for layer in self.layers)
        return [weight for weight in weights if nodes.get_leaf(weight[0]) is None]

    def count_row_entries(self) -> int:
        """Estimate the numbers per row of the Jacobian in factored form."""
        entries: dict[Edge, int] = {}
        for layer in self.layers:
            entries[layer.weight] = entries.get(layer.weight, 0) + layer.row_entries
        return sum(min(count, math.prod(nodes.get_shape(weight))) for weight, count in entries.items())

    def guess_sample_counts(self) -> list[int]:
        """Return the possible numbers of samples, the most likely first. Each sample has a row of the residuals."""
        if self.unsupported or not self.layers:
            return []
        row_counts = {layer.row_count for layer in self.layers}
        counts = {math.prod(self._shape[:axes]) for axes in range(1, len(self._shape) + 1)} or {1}
        possible = [count for count in counts if count <= max(row_counts)]
        return sorted(possible, key=lambda count: (count > min(row_counts), count not in row_counts, -count))

    def has_kernel_form(self) -> bool:
        """Return whether each weight is a parameter that one layer applies, so that JJᵀ has a factored form."""
        return len(self.layers) == len(self.params) and not self.get_computed_weights()

    def find_params(self, roots: Iterable[Node]) -> dict[Tensor, Edge]:
        """Return the parameters on which `roots` depend."""
        below = {node for node, _ in nodes.traverse_postorder(roots)}
        return {param: edge for param, edge in self.params.items() if edge[0] in below}
