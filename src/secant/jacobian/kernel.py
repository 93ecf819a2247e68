"""JJᵀ without J, for weights that one layer applies: Σ (δδᵀ) ⊙ (aaᵀ) costs the sum of a layer's widths."""

import torch
from torch import Tensor

from secant.jacobian.matrix import Block, Jacobian, OuterProducts


def get_kernel_width(jacobian: Jacobian, scale: Tensor) -> int | None:
    """Return the multiplications per entry of J · diag(scale)² · Jᵀ, or None if it has no factored form."""
    if jacobian.operators or not jacobian.blocks:
        return None
    first = jacobian.blocks[0]
    factored = [outer.columns for outer in first.outers]
    for block in jacobian.blocks:
        if [outer.columns for outer in block.outers] != factored or any(o.left.shape[1] != 1 for o in block.outers):
            return None
        if not torch.equal(block.column_indices, first.column_indices):
            return None
    is_uniform = all((scale[columns] == scale[columns.start]).all() for columns in factored)
    return first.count_entries() // len(first.dense) if is_uniform else None


def merge_blocks(jacobian: Jacobian, scale: Tensor) -> Block:
    """Return J · diag(scale) as one block, in the dtype of `scale`. `get_kernel_width` must not be None."""

    def merge_rows(parts: list[Tensor]) -> Tensor:
        merged = scale.new_empty(jacobian.residual_count, *parts[0].shape[1:])
        for block, part in zip(jacobian.blocks, parts, strict=True):
            merged[block.rows] = part
        return merged

    indices, outers = jacobian.blocks[0].column_indices, []
    for parts in zip(*(block.outers for block in jacobian.blocks), strict=True):
        left, right = merge_rows([part.left for part in parts]), merge_rows([part.right for part in parts])
        outers.append(OuterProducts(parts[0].columns, left.mul_(scale[parts[0].columns.start]), right))
    dense = merge_rows([block.dense for block in jacobian.blocks]).mul_(scale[indices])
    return Block(slice(None), indices, {}, dense, outers)


def compute_kernel_diagonal(block: Block) -> Tensor:
    layers = (left.square().sum((1, 2)) * right.square().sum((1, 2)) for _, left, right in block.outers)
    return sum(layers, block.dense.square().sum(1))


def compute_kernel_entries(block: Block, rows: Tensor | slice, columns: slice) -> Tensor:
    entries = block.dense[rows] @ block.dense[columns].T
    for _, left, right in block.outers:
        entries.addcmul_(left[rows, 0] @ left[columns, 0].T, right[rows, 0] @ right[columns, 0].T)
    return entries
