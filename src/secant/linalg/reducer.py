"""Reductions over vectors and ranks. Each call is one transfer from a GPU, or one collective between ranks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

# Margins within the range of float32, whose normal numbers lie between 1.2e-38 and 3.4e38.
MIN_ACCURATE_SQUARE = 1e-25  # the terms of a smaller sum of squares may have underflowed
MIN_DIVISOR, MAX_FLOAT32_FACTOR = 1e-30, 1e38


class Reducer:
    """Gives every rank the same totals, so that all take the same branches.

    Of the ranks that hold copies of the same entries, only one has `contributes_entries` set.
    """

    def __init__(
        self, device: torch.device, group: "dist.ProcessGroup | None" = None, contributes_entries: bool = True
    ) -> None:
        self.device, self.group, self.contributes_entries = device, group, contributes_entries
        self.rank, self.rank_count = (group.rank(), group.size()) if group else (0, 1)
        self.is_local = device.type == "cpu" and group is None  # reductions need no transfer or collective
        self._dtype = torch.float32 if device.type == "mps" else torch.float64

    def reduce_sums(self, over_entries: Sequence[Tensor], over_ranks: Sequence[Tensor] = ()) -> list[Any]:
        """Sum over the ranks, as floats or arrays. `over_entries` counts once per shard, `over_ranks` once per rank."""
        if self.is_local:
            return [part.double().numpy() if part.ndim else part.item() for part in (*over_entries, *over_ranks)]
        parts = [*(over_entries if self.contributes_entries else map(torch.zeros_like, over_entries)), *over_ranks]
        message = self.all_reduce(torch.cat([part.to(self.device, self._dtype).flatten() for part in parts]))
        totals = np.split(message.cpu().double().numpy(), np.cumsum([part.numel() for part in parts]))
        return [t.reshape(part.shape) if part.ndim else float(t[0]) for part, t in zip(parts, totals, strict=False)]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum in place. The group's device may differ from the tensor's, as under FSDP's CPU offloading."""
        if self.group:
            dist.all_reduce(buffer := tensor.to(self.device), group=self.group)
            tensor.copy_(buffer)
        return tensor

    def reduce_mean(self, *values: float) -> Sequence[float]:
        if self.rank_count == 1:
            return values
        (totals,) = self.reduce_sums((), [torch.tensor(values, dtype=torch.float64)])
        return [float(total) / self.rank_count for total in totals]

    def reduce_any(self, *flags: bool) -> list[bool]:
        return [fraction > 0 for fraction in self.reduce_mean(*flags)]

    def gather(self, value: Any) -> list[Any]:
        """Return the `value` of each rank. It is pickled, so this is slower than a reduction."""
        values = [value] * self.rank_count
        if self.rank_count > 1:
            with torch.accelerator.device_index(self.device.index):  # NCCL sends from the current device
                dist.all_gather_object(values, value, self.group)
        return values

    def require_same(self, **settings: object) -> None:
        if any(other != settings for other in self.gather(settings)):
            raise ValueError(f"These settings must be the same on all ranks, or the run would deadlock: {settings}.")

    def create_rank_vector(self, number: Tensor) -> Tensor:
        """Return a one-hot vector, whose sum over the ranks lists each rank's `number`."""
        vector = number.new_zeros(self.rank_count)
        vector[self.rank] = number
        return vector

    def compute_dots(self, *pairs: tuple[Tensor, Tensor]) -> list[float]:
        return self.reduce_sums([left.dot(right) for left, right in pairs])

    def compute_norm(self, vector: Tensor, square: float | None = None) -> float:
        """Return the Euclidean norm, from `square` if given. Rescale if the square overflows or underflows."""
        square = self.compute_dots((vector, vector))[0] if square is None else square
        if MIN_ACCURATE_SQUARE < square < math.inf:
            return math.sqrt(square)
        max_norm = self.compute_max_norm(vector)
        if not 0 < max_norm < math.inf:
            return max_norm
        scaled = divide_by_norm(vector, max_norm)
        return max_norm * math.sqrt(self.compute_dots((scaled, scaled))[0])

    def compute_max_norm(self, vector: Tensor) -> float:
        max_norm = vector.abs().max() if len(vector) else vector.sum()  # a rank's shard may be empty
        return float(self.reduce_sums((), [self.create_rank_vector(max_norm)])[0].max())


def divide_by_norm(vector: Tensor, norm: float, out: Tensor | None = None) -> Tensor:
    """CUDA multiplies by the reciprocal, which overflows for a tiny `norm`, so divide twice by its square root."""
    if 0 < norm < MIN_DIVISOR:
        return torch.div(vector, math.sqrt(norm), out=out).div_(math.sqrt(norm))
    return torch.div(vector, norm or 1.0, out=out)


def add_scaled(vector: Tensor, other: Tensor, factor: float, out: Tensor | None = None) -> Tensor:
    """Return vector + factor · other. `factor` is clamped, as torch raises if it is outside the dtype's range."""
    limit = MAX_FLOAT32_FACTOR if vector.dtype == torch.float32 else math.inf
    return torch.add(vector, other, alpha=max(-limit, min(factor, limit)), out=out)
