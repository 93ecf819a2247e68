"""Kronecker whitening of a model. Layers of equal shape are stacked, so that each operation is one batched call."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from secant.curvature.factors import MAX_RANK, DenseFactor, DiagonalFactor, Factor, LowRankFactor, WhiteningOptions
from secant.curvature.layers import Layers, LayerShape
from secant.linalg.reducer import Reducer
from secant.state import Stateful, declare_fields
from secant.torch_internals import foreach

_MAX_DENSE_COLUMNS, _MAX_DENSE_ROWS = 160, 64  # larger dense factors cost more and did not generalise better
_MAX_DENSE_WIDENING_ROWS = 256  # a hidden layer with more outputs than inputs has strongly correlated outputs
_MAX_SAMPLED_ENTRIES = 80_000  # per layer and update: bounds the cost, as a large layer uses fewer gradients
_MIN_DENSE_BUDGET = 2**18  # entries (1 MiB in float32) that dense factors may use, however small the model is


class Stack(Stateful):
    """Layers of one shape, with a factor for their inputs and one for their outputs."""

    checkpoint_fields = declare_fields(inputs="input_factor", outputs="output_factor")

    def __init__(
        self, shape: LayerShape, layer_indices: list[int], input_factor: Factor | None, output_factor: Factor
    ) -> None:
        self.shape, self.layer_indices = shape, layer_indices
        self.input_factor, self.output_factor = input_factor, output_factor
        self.batch_shape = len(layer_indices), shape.local_rows, shape.columns

    def bind_buffers(self, layers: Sequence[Tensor], buffer: Tensor, workspace: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Set the memory of `whiten`, and return the (view of `layers`, view of `buffer`) pairs to copy around it."""
        self._workspace = workspace[: len(buffer)].view(self.batch_shape)
        is_contiguous = len(self.layer_indices) == 1 and not self.shape.bias
        self._matrices = (layers[self.layer_indices[0]] if is_contiguous else buffer).view(self.batch_shape)
        return [] if is_contiguous else self._pair_views(layers, self._matrices)

    def _pair_views(self, layers: Sequence[Tensor], matrices: Tensor) -> list[tuple[Tensor, Tensor]]:
        shape = self.shape
        return [
            pair
            for index, matrix in zip(self.layer_indices, matrices, strict=True)
            for pair in zip(shape.split_weight_and_bias(layers[index]), matrix.split(shape.inputs, -1), strict=True)
        ]

    def whiten(self) -> None:
        matrices = self.input_factor.apply(self._matrices, self._workspace) if self.input_factor else self._matrices
        self.output_factor.apply(matrices, self._matrices)

    def compute_sums(self, layers: Sequence[Tensor]) -> list[tuple[Factor, list[Tensor]]]:
        """Return each factor with its sums over the latest gradients, whitened by the other factor."""
        (count, rows, columns), inputs, outputs = self.batch_shape, self.input_factor, self.output_factor
        sample_count = min(len(layers[0]), max(1, _MAX_SAMPLED_ENTRIES // self.shape.entries))
        gradients = layers[0].new_empty(count, rows, sample_count, columns)
        for source, target in self._pair_views([layer[-sample_count:] for layer in layers], gradients.transpose(1, 2)):
            target.copy_(source)
        by_column, by_row = (count, rows * sample_count, columns), (count, rows, sample_count * columns)
        if not inputs:
            return [(outputs, outputs.compute_sums(gradients.view(by_row).mT))]
        return [
            (inputs, inputs.compute_sums(outputs.apply(gradients.view(by_row)).view(by_column))),
            (outputs, outputs.compute_sums(inputs.apply(gradients.view(by_column)).view(by_row).mT)),
        ]


def _build_stacks(layers: Layers, like: Tensor, sharded: bool, options: WhiteningOptions) -> list[Stack]:
    """Choose the factors. No dense one is much larger than its layer, or than the model's average layer."""
    shapes, stacks = layers.shapes, []
    extra_budget = max(_MIN_DENSE_BUDGET, sum(shape.entries for shape in shapes) // 2) / len(shapes)
    groups: dict[tuple[LayerShape, bool, bool], list[int]] = defaultdict(list)  # layer 0 has its own, for InputScales
    for index, shape in enumerate(shapes):
        rows, columns = shape.rows, shape.columns
        is_widening = columns <= rows <= min(4 * columns, _MAX_DENSE_WIDENING_ROWS) and index < len(shapes) - 1
        dense_outputs = columns > 1 and not shape.is_vector and rows > 1 and (is_widening or rows <= _MAX_DENSE_ROWS)
        groups[shape, dense_outputs and rows**2 <= 2 * (shape.entries + extra_budget), index == 0].append(index)
    for (shape, dense_outputs, _), indices in groups.items():
        count, rows, columns = len(indices), shape.rows, shape.columns
        inputs: Factor | None = None
        if 1 < columns <= _MAX_DENSE_COLUMNS and columns**2 <= shape.entries + extra_budget:
            inputs = DenseFactor(count, columns, like, options)
        elif columns > 1:
            inputs = LowRankFactor(count, columns, min(MAX_RANK, rows, columns // 2), like, options)
        outputs: Factor = DiagonalFactor(count, rows, shape.local_rows, like, options)
        if dense_outputs and not sharded:  # a dense output factor needs all rows on one rank
            outputs = DenseFactor(count, rows, like, options, left=True)
        stacks.append(Stack(shape, indices, inputs, outputs))
    return stacks


class Whitening:
    """All stacks of a model. `apply` whitens `vector` in place, and overwrites `scratch`."""

    def __init__(
        self, layers: Layers, vector: Tensor, scratch: Tensor, sharded: bool, options: WhiteningOptions
    ) -> None:
        self._layers, self.stacks = layers, _build_stacks(layers, vector, sharded, options)
        sizes, views = [math.prod(stack.batch_shape) for stack in self.stacks], layers.split(vector)
        workspace = vector.new_empty(max(sizes))
        pairs = [
            pair
            for stack, buffer in zip(self.stacks, scratch.split(sizes), strict=True)
            for pair in stack.bind_buffers(views, buffer, workspace)
        ]
        self._vector_views, self._stack_views = [view for view, _ in pairs], [view for _, view in pairs]

    def apply(self) -> None:
        if self._vector_views:
            foreach.copy_(self._stack_views, self._vector_views)
        for stack in self.stacks:
            stack.whiten()
        if self._vector_views:
            foreach.copy_(self._vector_views, self._stack_views)

    def update_factors(self, layers: Sequence[Tensor], weight: float, reducer: Reducer) -> None:
        """Update all factors, with one reduction. `layers` is a matrix of gradients, one per row, split by layer."""
        factor_sums = [item for stack in self.stacks for item in stack.compute_sums(layers)]
        totals = iter(reducer.reduce_sums([part for _, parts in factor_sums for part in parts]))
        for factor, parts in factor_sums:
            factor.update([next(totals) for _ in parts], weight)

    def _pair_variances(self, vector: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pair each diagonal factor with its layer's first column in `vector`, which a checkpoint can reshard."""
        layers = self._layers.split(vector)
        return [
            (variances, stack.shape.split_weight_and_bias(layers[index])[0][:, 0])
            for stack in self.stacks
            if isinstance(stack.output_factor, DiagonalFactor)
            for variances, index in zip(stack.output_factor.variances, stack.layer_indices, strict=True)
        ]

    def get_state(self, like: Tensor) -> dict[str, Any]:
        vector = torch.ones_like(like)
        for variances, column in self._pair_variances(vector):
            column.copy_(variances)
        return {"variances": vector, "stacks": [stack.get_state() for stack in self.stacks]}

    def set_state(self, state: dict[str, Any]) -> None:
        """Load `state`. An output factor that was saved with other sharding has other fields, and is not loaded."""
        for variances, column in self._pair_variances(state["variances"]):
            variances.copy_(column)
        for stack, stack_state in zip(self.stacks, state["stacks"], strict=True):
            stack.set_state(stack_state)
