"""A preallocated matrix whose rows have the length of the parameter vector, and the passes over it."""

import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn import functional

from secant.linalg.host import Array
from secant.linalg.reducer import Reducer, divide_by_norm
from secant.state import Stateful

# Columns per block. On the CPU, BLAS adds term by term, so a float32 sum of four million terms is off by 4e-4.
# A GPU needs wider blocks to be fully occupied.
CPU_BLOCK_WIDTH, DEVICE_BLOCK_WIDTH = 2**15, 2**18
MIN_PARALLEL_ENTRIES = 2**21  # BLAS keeps thin products on one thread; split in two, a larger one takes half the time
MAX_NUMPY_ENTRIES = 2**17  # NumPy's lower call overhead saves 5% to 10% of a step, and it stays on one thread
MAX_UNCHECKED_BYTES = 2**26  # smaller allocations are not worth reading the memory limits
CGROUP_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: cgroups v2 and v1


def get_available_memory(cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """In bytes. psutil reports the machine's, and this process's cgroup or any ancestor may have a lower limit."""
    entries = [line.split(":", 2) for line in membership.read_text().splitlines()] if membership.exists() else []
    paths = {name: path for _, controllers, path in entries for name in controllers.split(",")}
    limits = []
    for controller, filename in CGROUP_LIMIT_FILES.items():
        path = Path(paths.get(controller, "").lstrip("/"))
        for directory in (path, *path.parents):
            with contextlib.suppress(OSError):  # a container mounts only its own subtree
                limits.append((cgroup / controller / directory / filename).read_text().strip())
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(int(limit) - used for limit in limits if limit.isdigit())])


def require_memory(host_bytes: int, purpose: str, remedy: str) -> None:
    """Raise before allocating: the system maps pages lazily, and would kill the process when it first writes them."""
    if host_bytes > MAX_UNCHECKED_BYTES and host_bytes > (available := get_available_memory()):
        raise MemoryError(
            f"{purpose} needs {host_bytes / 2**30:,.1f} GiB, but {available / 2**30:,.1f} GiB are free. {remedy}"
        )


def _split_columns(matrix: Tensor, block_count: int) -> tuple[Tensor, Tensor]:
    """Return views of `matrix`: a batch of equal column blocks, and the remaining columns."""
    (row_count, column_count), (stride, _) = matrix.shape, matrix.stride()
    width = column_count // block_count
    return matrix.as_strided((block_count, row_count, width), (width, stride, 1)), matrix[:, block_count * width :]


def _get_thread_count(rows: Tensor) -> int:
    return torch.get_num_threads() if rows.numel() >= MIN_PARALLEL_ENTRIES and rows.is_cpu else 1


def compute_inner_products(vectors: Tensor, rows: Tensor) -> Tensor:
    """Return this rank's part of `vectors @ rows.T`, in one pass."""
    thread_count, column_count = _get_thread_count(rows), rows.shape[1]
    if thread_count == 1 and (column_count <= 2 * CPU_BLOCK_WIDTH or not rows.is_cpu):
        return functional.linear(vectors, rows)
    block_count = thread_count * math.ceil(column_count / (thread_count * CPU_BLOCK_WIDTH))
    row_blocks, row_tail = _split_columns(rows, block_count)
    vector_blocks, vector_tail = _split_columns(vectors, block_count)
    return torch.bmm(vector_blocks, row_blocks.mT).sum(0, dtype=torch.float64) + vector_tail @ row_tail.T


class Rows(Stateful):
    """Up to `capacity` vectors with the length and the device of `like`. The first `count` are in use."""

    def __init__(self, capacity: int, like: Tensor, reducer: Reducer, dtype: torch.dtype | None = None) -> None:
        self.reducer, dtype = reducer, dtype or like.dtype
        if like.is_cpu:
            purpose = f"A memory of {capacity:,} vectors of {len(like):,} numbers"
            require_memory(capacity * len(like) * dtype.itemsize, purpose, "Lower history_size.")
        self.data = like.new_empty((capacity, len(like)), dtype=dtype)
        self._array = self.data.numpy() if like.is_cpu and self.data.numel() <= MAX_NUMPY_ENTRIES else None
        self.count = 0

    def store_normalized(self, index: int, vector: Tensor, norm: float) -> None:
        if self._array is None:
            divide_by_norm(vector, norm, out=self.data[index])
        else:
            np.divide(vector.numpy(), norm or 1.0, out=self._array[index])

    def compute_gram_rows(self, first: int, end: int) -> Array:
        """Return `data[first:end] @ data[:end].T`, summed over the ranks, in one pass."""
        if self._array is not None and self.reducer.is_local:
            return np.asarray(self._array[first:end].dot(self._array[:end].T), np.float64)
        return np.asarray(self.reducer.reduce_sums([compute_inner_products(self.data[first:end], self.data[:end])])[0])

    def combine_rows(self, weights: Array) -> Tensor:
        """Return `weights @ data` for a vector or a matrix of weights, in one pass."""
        if self._array is not None:
            return torch.from_numpy(weights.astype(self._array.dtype).dot(self._array[: weights.shape[-1]]))
        if weights.ndim == 1:
            return self.combine_rows(weights[None])[0]
        rows = self.data[: weights.shape[1]]
        matrix = torch.from_numpy(weights).to(rows.device, rows.dtype)
        if (thread_count := _get_thread_count(rows)) > 1:
            blocks, tail = _split_columns(rows, thread_count)
            parts = torch.bmm(matrix.expand(thread_count, -1, -1), blocks)
            return torch.cat([*parts, matrix @ tail], dim=1) if tail.numel() or len(matrix) > 1 else parts.view(1, -1)
        return torch.mm(matrix, rows)

    def transform(self, weights: Array) -> None:
        """Replace the rows by `weights @ data`, in place."""
        matrix = torch.from_numpy(weights).to(self.data)
        for block in self.data[: self.count].split(CPU_BLOCK_WIDTH if self.data.is_cpu else DEVICE_BLOCK_WIDTH, dim=1):
            block[: len(matrix)].copy_(matrix.mm(block))
        self.count = len(matrix)

    def get_state(self) -> dict[str, Any]:
        return {"rows": self.data, "count": self.count}

    def set_state(self, state: dict[str, Any]) -> None:
        """`state["rows"]` has one block of columns for each parameter."""
        self.count = state["count"]
        sources = [block[: self.count].flatten(1) for block in state["rows"]]
        targets = self.data[: self.count].split([source.shape[1] for source in sources], dim=1)
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
