"""A Jacobian in factored form. For a layer's weight, each row is a short sum of outer products."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from secant.jacobian.products import LinearMap

CHUNK_ENTRIES = 2**20  # dense entries that are formed at once, so that they stay in the cache
_MIN_CHUNK_ROWS = 256  # a matrix product with fewer rows is bound by memory


class OuterProducts(NamedTuple):
    """Columns whose row n is Σᵤ left[n, u] ⊗ right[n, u]."""

    columns: slice
    left: Tensor
    right: Tensor


def sum_outer_products(left: Tensor, right: Tensor) -> Tensor:
    return (left.mT * right if left.shape[1] == 1 else torch.bmm(left.mT, right)).flatten(1)


@dataclass(frozen=True)
class Block:
    """Some rows of the Jacobian. `dense` holds the entries in `column_indices`, and `outers` all others."""

    rows: slice
    column_indices: Tensor
    offsets: dict[int, int]  # from a parameter's first column to its position in `column_indices`
    dense: Tensor
    outers: list[OuterProducts]

    def count_entries(self) -> int:
        return self.dense.numel() + sum(left.numel() + right.numel() for _, left, right in self.outers)

    def map_factors(self, function: Callable[[Tensor], Tensor]) -> Self:
        outers = [OuterProducts(columns, function(left), function(right)) for columns, left, right in self.outers]
        return replace(self, dense=function(self.dense), outers=outers)

    def compute_jvps(self, vectors: Tensor) -> Tensor:
        products = self.dense.to(vectors.dtype) @ vectors[:, self.column_indices].T
        for columns, left, right in self.outers:
            if len(vectors) == 1:
                weight = vectors[0, columns].view(left.shape[2], -1)
                products[:, 0] += (left @ weight).mul_(right).flatten(1).sum(1)
                continue
            row_count = max(_MIN_CHUNK_ROWS, CHUNK_ENTRIES // (columns.stop - columns.start))
            for result, *factors in zip(*(each.split(row_count) for each in (products, left, right)), strict=True):
                result.addmm_(sum_outer_products(*(each.to(vectors.dtype) for each in factors)), vectors[:, columns].T)
        return products

    def add_vjp(self, result: Tensor, vector: Tensor) -> None:
        result.index_add_(0, self.column_indices, vector @ self.dense)
        for columns, left, right in self.outers:
            scaled = (left * vector[:, None, None]).flatten(0, 1)
            result[columns].view(scaled.shape[1], -1).addmm_(scaled.T, right.flatten(0, 1))

    def add_sketch(self, sketch: Tensor, generator: torch.Generator) -> None:
        row_count, bucket_count = len(self.dense), min(len(self.dense), len(sketch))
        order = torch.randperm(row_count, generator=generator, device="cpu")
        slots = torch.arange(-(-row_count // bucket_count) * bucket_count, device="cpu").view(-1, bucket_count).T
        signs = (2 * torch.randint(2, slots.shape, generator=generator, device="cpu") - 1) * (slots < row_count)
        rows, signs = order[slots % row_count].flatten().to(sketch.device), signs.to(sketch).reshape(-1, 1)
        buckets = torch.randperm(len(sketch), generator=generator, device="cpu")[:bucket_count].to(sketch.device)
        sums = self.dense.index_select(0, rows).mul_(signs).view(*slots.shape, len(self.column_indices)).sum(1)
        sketch[buckets[:, None], self.column_indices] += sums
        for columns, left, right in self.outers:
            left = left.index_select(0, rows).mul_(signs[:, None]).view(bucket_count, -1, left.shape[2])
            right = right.index_select(0, rows).view(bucket_count, -1, right.shape[2])
            sketch[:, columns].index_add_(0, buckets, sum_outer_products(left, right))

    def iterate_chunks(self, row_count: int, column_count: int) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(self.dense), row_count):
            rows = slice(start, start + row_count)
            chunk = self.dense.new_zeros(len(self.dense[rows]), column_count)
            chunk[:, self.column_indices] = self.dense[rows]
            for columns, left, right in self.outers:
                chunk[:, columns] = sum_outer_products(left[rows], right[rows])
            yield rows, chunk


@dataclass
class OperatorBlock:
    """Rows that are known through products only: `factors` · [I; `linear_map`].

    `factors` has the parameters' columns, followed by one for each output of `linear_map`, which are the computed
    weights. Without `factors`, the outputs are the residuals, and `row_scale` multiplies them.
    """

    rows: slice
    parameter_count: int
    column_indices: Tensor  # of the inputs of `linear_map`
    linear_map: LinearMap
    row_scale: Tensor
    factors: "Jacobian | None"
    # A change of variables and its transpose, on stacks of vectors.
    compute_step: Callable[[Tensor], Tensor] = torch.as_tensor
    transform_gradient: Callable[[Tensor], Tensor] = torch.as_tensor

    def count_entries(self) -> int:
        return self.linear_map.entry_count + (self.factors.count_entries() if self.factors else 0)

    def compute_jvps(self, vectors: Tensor) -> Tensor:
        steps = self.compute_step(vectors)
        outputs = self.linear_map.compute_jvps(steps[:, self.column_indices])
        if self.factors is None:
            return outputs.mul_(self.row_scale).T
        return self.factors.compute_jvps(torch.cat([steps, outputs], 1))

    def add_vjp(self, result: Tensor, vector: Tensor) -> None:
        result += self._pull_back((self.factors.compute_vjp(vector) if self.factors else vector)[None])[0]

    def add_sketch(self, sketch: Tensor, generator: torch.Generator) -> None:
        row_count, bucket_count = len(self.row_scale), len(sketch)
        inner = sketch.new_zeros(bucket_count, self.factors.parameter_count if self.factors else row_count)
        if self.factors:
            self.factors.add_sketch(inner, generator)
        else:
            slots = torch.randperm(bucket_count * -(-row_count // bucket_count), generator=generator, device="cpu")
            signs = 2 * torch.randint(2, (1, row_count), generator=generator, device="cpu") - 1
            inner.scatter_(0, slots[None, :row_count].to(inner.device) % bucket_count, signs.to(inner))
        sketch += self._pull_back(inner)

    def iterate_chunks(self, row_count: int, column_count: int) -> Iterator[tuple[slice, Tensor]]:
        if self.factors:
            yield from ((rows, self._pull_back(chunk)) for rows, chunk in self.factors.iterate_chunks())
            return
        indices = torch.arange(len(self.row_scale), device=self.row_scale.device)
        for start in range(0, len(indices), row_count):
            rows = slice(start, start + row_count)
            yield rows, self._pull_back((indices[rows, None] == indices).to(self.row_scale))

    def _pull_back(self, gradients: Tensor) -> Tensor:
        """Map gradients with respect to the columns of `factors`, or to the residuals, to the variables."""
        if self.factors:
            direct, outputs = gradients.tensor_split([self.parameter_count], 1)
        else:
            direct = gradients.new_zeros(len(gradients), self.parameter_count)
            outputs = gradients * self.row_scale.to(gradients)
        return self.transform_gradient(direct.index_add(1, self.column_indices, self.linear_map.compute_vjps(outputs)))


@dataclass(frozen=True)
class Jacobian:
    """Each row lies in one of `blocks` or `operators`. Products have the dtype of their argument."""

    blocks: list[Block]
    residual_count: int
    parameter_count: int
    dtype: torch.dtype
    operators: list[OperatorBlock] = field(default_factory=list)

    def _list_blocks(self) -> list[Block | OperatorBlock]:
        return [*self.blocks, *self.operators]

    def to(self, dtype: torch.dtype) -> Self:
        blocks = [block.map_factors(lambda factor: factor.to(dtype)) for block in self.blocks]
        operators = [replace(block, factors=block.factors and block.factors.to(dtype)) for block in self.operators]
        return replace(self, blocks=blocks, dtype=dtype, operators=operators)

    def count_entries(self) -> int:
        return sum(block.count_entries() for block in self._list_blocks())

    def compute_jvp(self, vector: Tensor) -> Tensor:
        return self.compute_jvps(vector[None])[:, 0]

    def compute_jvps(self, vectors: Tensor) -> Tensor:
        """Return a column for each row of `vectors`. Several vectors are multiplied in their own dtype."""
        products = vectors.new_empty(self.residual_count, len(vectors))
        for block in self._list_blocks():
            products[block.rows] = block.compute_jvps(vectors.to(self.dtype) if len(vectors) == 1 else vectors)
        return products

    def compute_vjp(self, vector: Tensor) -> Tensor:
        product = vector.new_zeros(self.parameter_count, dtype=self.dtype)
        for block in self._list_blocks():
            block.add_vjp(product, vector[block.rows].to(self.dtype))
        return product.to(vector.dtype)

    def add_sketch(self, sketch: Tensor, generator: torch.Generator) -> None:
        """Add each row, with a random sign, to a random row of `sketch`: a CountSketch (Clarkson and Woodruff)."""
        for block in self._list_blocks():
            block.add_sketch(sketch, generator)

    def iterate_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield dense rows with their indices."""
        row_count = max(_MIN_CHUNK_ROWS, CHUNK_ENTRIES // self.parameter_count)
        for block in self._list_blocks():
            for own_rows, chunk in block.iterate_chunks(row_count, self.parameter_count):
                rows = range(self.residual_count)[block.rows][own_rows]
                yield slice(rows.start, rows.stop, rows.step), chunk.to(self.dtype)

    def to_dense(self, like: Tensor) -> Tensor:
        matrix = like.new_empty(self.residual_count, self.parameter_count)
        for rows, chunk in self.iterate_chunks():
            matrix[rows] = chunk
        return matrix

    def sketch_operators(self, row_count: int, first_columns: Iterable[int]) -> Self:
        """Return a Jacobian with about the same JᵀJ, in which `row_count` dense rows replace `operators`."""
        if not self.operators:
            return self
        indices = torch.arange(self.parameter_count, device=self.operators[0].row_scale.device)
        sketch = indices.new_zeros(row_count, self.parameter_count, dtype=self.dtype)
        replace(self, blocks=[]).add_sketch(sketch, torch.Generator().manual_seed(0))
        block = Block(slice(0, row_count), indices, {column: column for column in first_columns}, sketch, [])
        return replace(self, blocks=[*self.blocks, block], operators=[])
