"""The strategies for the Jacobian of one term.

One backward pass from many residuals gives the gradient at every row of every layer. If each such row feeds only one
of those residuals, its gradient and its input form that residual's row of the Jacobian. Any other term takes one
product per row or column, or stays matrix-free.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from secant.jacobian import nodes
from secant.jacobian.cost_model import Strategy
from secant.jacobian.graph import TermGraph, count_real_entries
from secant.jacobian.layers import Factors, UnsupportedLayer
from secant.jacobian.matrix import Block, Jacobian, OperatorBlock, OuterProducts, sum_outer_products
from secant.jacobian.nodes import Edge
from secant.jacobian.products import LinearMap, compute_gradients, compute_jvps, compute_vjp, map_rows
from secant.jacobian.sample_index import group_ordered_rows, group_rows_by_sample, trace_sample_indices
from secant.jacobian.terms import Term, describe_parameter

_MAX_DENSE_MAP = 256  # up to this many entries, computed weights are mapped to their parameters by a matrix


def assign_columns[Key](sizes: Mapping[Key, int], start: int = 0) -> dict[Key, slice]:
    ends = list(accumulate(sizes.values(), initial=start))
    return dict(zip(sizes, map(slice, ends, ends[1:]), strict=False))


class TermDifferentiator:
    """Computes candidates for the Jacobian of `term`, with each row multiplied by its entry of `sqrt_weights`."""

    def __init__(
        self,
        term: Term,
        graph: TermGraph,
        sqrt_weights: Tensor,
        columns: Mapping[Tensor, slice],
        generator: torch.Generator,
    ) -> None:
        self.term, self.graph, self.sqrt_weights, self._generator = term, graph, sqrt_weights, generator
        self._parameter_count = max(columns_of_param.stop for columns_of_param in columns.values())
        self._computed = {weight: nodes.count_real_entries(weight) for weight in graph.get_computed_weights()}
        self._columns = {edge: columns[param] for param, edge in graph.params.items()}
        self._columns |= assign_columns(self._computed, self._parameter_count)
        self._positions = torch.arange(self._parameter_count + sum(self._computed.values()), device=sqrt_weights.device)

    def get_column_indices(self, weights: Iterable[Edge]) -> Tensor:
        return torch.cat([self._positions[:0], *(self._positions[self._columns[weight]] for weight in weights)])

    def compute_vjp(self, cotangent: Tensor, create_graph: bool = False) -> Tensor:
        return compute_vjp(
            self.term.edges, list(self.graph.params.values()), cotangent * self.sqrt_weights, create_graph
        )

    def is_additive(self, probe: Tensor, tolerance: float) -> bool:
        """Test the backward pass for linearity, before a strategy spends many passes on it."""
        whole, first, second = map(self.compute_vjp, (probe, probe.cos(), probe - probe.cos()))
        return bool((first + second - whole).norm() <= tolerance * whole.norm())

    def describe_bottleneck(self) -> str:
        """Name the operation that makes this term expensive, and the parameter on which it acts."""
        graph = self.graph
        slowest = max(graph.layers, key=lambda layer: layer.jvp_count, default=None)
        if graph.unsupported or (slowest and slowest.jvp_count):
            node, weight = graph.unsupported or (slowest.output[0], slowest.weight)  # type: ignore[union-attr]
            return f"applies {describe_parameter(weight[0], graph.trained)} through {node.name()}"
        node, shape = self.term.edges[0][0], tuple(self.term.values.shape)
        return f"computes residuals of shape {shape} by {node.name()} from {describe_parameter(node, graph.trained)}"

    def generate_jacobians(self, strategy: Strategy) -> Iterator[Jacobian]:
        """Yield the candidates of `strategy`, which are unchecked."""
        graph, sqrt_weights = self.graph, self.sqrt_weights
        if strategy.name == "rows":
            identity = torch.eye(len(sqrt_weights), dtype=sqrt_weights.dtype, device=sqrt_weights.device)
            yield self.create_dense(map_rows(self.compute_vjp, identity, graph.largest_tensor))
        elif strategy.name == "columns":
            identity = torch.eye(graph.parameter_count, dtype=sqrt_weights.dtype, device=sqrt_weights.device)
            vjp = partial(self.compute_vjp, create_graph=True)
            if (columns := compute_jvps(vjp, sqrt_weights, identity, graph.largest_tensor)) is not None:
                yield self.create_dense(columns.T.contiguous())
        else:
            try:
                if strategy.name == "operator":
                    yield self._create_operator(self.term.edges, graph.params, None)
                else:
                    yield from self._generate_factored(sqrt_weights.view(strategy.sample_count, -1))
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, UnsupportedLayer):  # a second derivative is missing
                return

    def create_dense(self, matrix: Tensor) -> Jacobian:
        block = self._create_block(slice(0, len(matrix)), list(self.graph.params.values()), matrix, [])
        return Jacobian([block], len(matrix), self._parameter_count, matrix.dtype)

    def _create_block(self, rows: slice, weights: list[Edge], dense: Tensor, outers: list[OuterProducts]) -> Block:
        sizes = [self._columns[weight].stop - self._columns[weight].start for weight in weights]
        starts = zip(weights, sizes, accumulate(sizes, initial=0), strict=False)
        offsets = {self._columns[weight].start: offset for weight, size, offset in starts if size}
        return Block(rows, self.get_column_indices(weights), offsets, dense, outers)

    def _create_operator(
        self, outputs: Sequence[Edge], params: dict[Tensor, Edge], factors: Jacobian | None
    ) -> Jacobian:
        largest_tensor = max(self._computed.values()) if factors else self.graph.largest_tensor
        linear_map, row_count = (
            LinearMap(outputs, list(params.values()), self.sqrt_weights, largest_tensor),
            len(self.sqrt_weights),
        )
        block = OperatorBlock(
            slice(0, row_count),
            self._parameter_count,
            self.get_column_indices(params.values()),
            linear_map,
            self.sqrt_weights,
            factors,
        )
        return Jacobian([], row_count, self._parameter_count, self.sqrt_weights.dtype, [block])

    def _generate_factored(self, sqrt_weights: Tensor) -> Iterator[Jacobian]:
        """One pass for each column of the residuals. First assume that a layer's rows are the samples in order."""
        (sample_count, output_count), layers = sqrt_weights.shape, self.graph.layers

        def compute_factors(cotangent: Tensor) -> list[Factors | None]:
            gradients = compute_gradients(self.term.edges, [layer.output for layer in layers], cotangent)
            return [None if g is None else layer.compute_factors(g) for layer, g in zip(layers, gradients, strict=True)]

        outputs = torch.arange(output_count, device=sqrt_weights.device)
        passes = [compute_factors(sqrt_weights * (outputs == output)) for output in range(output_count)]
        if ordered := group_ordered_rows(passes, sample_count):
            yield self._assemble(ordered)
        sample_indices = trace_sample_indices(
            passes, sqrt_weights, compute_factors, self.graph.epsilon, self._generator
        )
        if regrouped := group_rows_by_sample(passes, sample_indices, sample_count):
            yield self._assemble(regrouped)

    def _assemble(self, passes: Sequence[Sequence[Factors | None]]) -> Jacobian:
        computed, row_count = list(self._computed), len(self.sqrt_weights)
        sources = self.graph.find_params([node for node, _ in computed])
        source_size, matrix = sum(map(count_real_entries, sources)), None
        if computed and max(source_size, sum(self._computed.values())) <= _MAX_DENSE_MAP:
            vjp = partial(compute_vjp, computed, list(sources.values()), create_graph=True)
            identity = torch.eye(source_size, dtype=self.sqrt_weights.dtype, device=self.sqrt_weights.device)
            if (
                matrix := compute_jvps(vjp, self.sqrt_weights.new_empty(sum(self._computed.values())), identity, 0)
            ) is None:
                raise UnsupportedLayer
        blocks = []
        for output, factors in enumerate(passes):
            by_weight: dict[Edge, list[Factors]] = {}
            for layer, pair in zip(self.graph.layers, factors, strict=True):
                if pair is not None:
                    by_weight.setdefault(layer.weight, []).append(pair)
            if matrix is not None:
                self._map_to_sources(by_weight, matrix, list(sources.values()), row_count // len(passes))
            blocks.append(self._join_factors(slice(output, row_count, len(passes)), by_weight))
        if computed and matrix is None:
            extended = Jacobian(blocks, row_count, len(self._positions), self.sqrt_weights.dtype)
            return self._create_operator(computed, sources, extended)
        return Jacobian(blocks, row_count, self._parameter_count, self.sqrt_weights.dtype)

    def _map_to_sources(
        self, by_weight: dict[Edge, list[Factors]], matrix: Tensor, sources: list[Edge], row_count: int
    ) -> None:
        """Replace the computed weights' factors by those of `sources`. `matrix` is the transposed derivative."""
        mapped = matrix.new_zeros(row_count, len(matrix))
        for weight, columns in zip(self._computed, matrix.split(list(self._computed.values()), 1), strict=True):
            if weight in by_weight:
                mapped.addmm_(_sum_factors(by_weight.pop(weight)).to(mapped), columns.T)
        for source, part in zip(sources, mapped.split([*map(nodes.count_real_entries, sources)], 1), strict=True):
            by_weight.setdefault(source, []).append((part[:, None], None))

    def _join_factors(self, rows: slice, by_weight: dict[Edge, list[Factors]]) -> Block:
        """Join the layers of each weight, and multiply their factors out where that takes less memory."""
        dense, dense_weights, outers = [self.sqrt_weights[rows, None][:, :0]], [], []
        for weight, pairs in by_weight.items():
            rights = [right for _, right in pairs if right is not None]
            if len(rights) == len(pairs) and len({right.shape[2] for right in rights}) == 1:
                left = torch.cat([left for left, _ in pairs], 1).to(self.sqrt_weights)
                right = torch.cat(rights, 1).to(self.sqrt_weights)
                if left.shape[1] * (left.shape[2] + right.shape[2]) < left.shape[2] * right.shape[2]:
                    outers.append(OuterProducts(self._columns[weight], left, right))
                    continue
                pairs = [(left, right)]
            dense.append(_sum_factors(pairs).to(self.sqrt_weights))
            dense_weights.append(weight)
        return self._create_block(rows, dense_weights, torch.cat(dense, 1), outers)


def _sum_factors(pairs: Sequence[Factors]) -> Tensor:
    parts = [left.sum(1) if right is None else sum_outer_products(left, right) for left, right in pairs]
    return sum(parts[1:], parts[0])
