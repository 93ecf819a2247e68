"""The tensors of a batch, and its number of samples."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from numbers import Number
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from secant.options import is_count, require
from secant.torch_internals import tree_map
from secant.training.signals import protect_workers, start_workers

Shapes = list[tuple[int, ...] | None]  # of the leaves of a batch; None for a leaf without `shape`
CountSamples = Callable[..., int] | None


def map_leaves(function: Callable[[Any], Any], batch: Any, leaf_type: type = object) -> Any:
    """Like `tree_map_only`, but also traverse mappings that pytree does not know, such as a tokenizer's output."""

    def visit(leaf: Any) -> Any:
        if not isinstance(leaf, Mapping):
            return function(leaf) if isinstance(leaf, leaf_type) else leaf
        mapped: Any = copy.copy(leaf) if hasattr(leaf, "update") else {}
        mapped.update(tree_map(visit, dict(leaf)))
        return mapped

    return tree_map(visit, batch)


def list_leaves(batch: Any, leaf_type: type = object) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, batch, leaf_type)
    return leaves


def list_shapes(batch: Any) -> Shapes:
    arrays = (leaf for leaf in list_leaves(batch) if not isinstance(leaf, Number | str | None))
    return [tuple(leaf.shape) if hasattr(leaf, "shape") else None for leaf in arrays]


def find_sample_leaf(batches: Sequence[Shapes]) -> int | None:
    """Return the index of the leaf that has one row per sample, or None if all `batches` have the same shapes."""
    first = batches[0]
    if len(batches) == 1 or (any(first) and None not in first and all(batch == first for batch in batches)):
        return None
    # A tensor that all samples share has a constant length, and padding also changes other dimensions.
    index_by_lengths = {
        tuple(shape[0] for shape in shapes): index
        for index, shapes in enumerate(zip(*batches, strict=False))
        if all(shapes) and len(set(shapes)) > 1 and len({shape[1:] for shape in shapes}) == 1
    }
    if len(index_by_lengths) != 1 or any(len(batch) != len(first) for batch in batches):
        raise ValueError(
            "Batches are weighted by their number of samples, which cannot be inferred from their shapes. "
            "Pass count_samples, a function from a batch to its number of samples."
        )
    return next(iter(index_by_lengths.values()))


def count_rows(shapes: Shapes, leaf_index: int | None) -> int:
    return 1 if leaf_index is None else (shapes[leaf_index] or (1,))[0]


class CountingLoader:
    """Yields each batch with its number of samples, or with None if that has to be inferred from the shapes."""

    def __init__(self, loader: Any, count_samples: CountSamples) -> None:
        self._loader, self._count_samples = loader, count_samples
        self._is_data_loader = getattr(type(loader), "__iter__", None) is DataLoader.__iter__
        if self._is_data_loader:  # modify a copy, which has its own workers
            self._loader = copy.copy(loader)
            self._loader.collate_fn = partial(_collate_and_count, loader.collate_fn, loader.batch_sampler is not None)
            self._loader._iterator = None
            protect_workers(self._loader)

    def __iter__(self) -> Iterator[tuple[Any, int | None]]:
        items = start_workers(self._loader) if self._is_data_loader else zip(self._loader, repeat(None))
        count_samples = self._count_samples
        return ((batch, validate_count(count_samples(batch)) if count_samples else count) for batch, count in items)


def validate_count(count: Any) -> int:
    count = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
    require(is_count(count, 0), "The result of count_samples", count, "an integer ≥ 0")
    return int(count)


def _collate_and_count(collate_fn: Callable[[Any], Any], is_batched: bool, samples: Any) -> tuple[Any, int | None]:
    sample_count = len(samples) if is_batched and isinstance(samples, list) else None
    return collate_fn(samples), sample_count
