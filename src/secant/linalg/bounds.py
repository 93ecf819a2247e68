"""Bounds on the entries of the parameters."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

CLIP_OVERSHOOT = 4  # in machine epsilons: more than the rounding error of position + (bound − position)

Bound = float | Tensor | None
Bounds = tuple[Bound, Bound]
BoundTensors = tuple[Tensor, Tensor]  # as `validate_bounds` returns them


@dataclass(eq=False)
class Box:
    """Flat vectors of lower and upper bounds, with ±inf where there is no bound."""

    low: Tensor
    high: Tensor

    def get_active_mask(self, position: Tensor, gradient: Tensor) -> Tensor:
        """Return the entries that are on a bound, and whose descent direction does not point into the box."""
        return ((position <= self.low) & (gradient >= 0)) | ((position >= self.high) & (gradient <= 0))

    def clip_step(self, position: Tensor, move: Tensor) -> Tensor:
        """Clip `move` to the box, with a slight overshoot, so that clamping the new point gives the bound exactly."""
        factor = 1 + CLIP_OVERSHOOT * torch.finfo(move.dtype).eps
        return move.clamp((self.low - position).mul_(factor), (self.high - position).mul_(factor))


def validate_bounds(bounds: Any, tensor: Tensor) -> BoundTensors:
    """Return (low, high) in the dtype and on the device of `tensor`, rounded toward the interior."""
    if not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise ValueError(
            f"bounds must be a pair (low, high) of numbers, tensors or None, but is {bounds!r}. "
            "To bound each entry, pass tensors as low and high."
        )
    if tensor.is_complex():
        raise ValueError("bounds cannot apply to a complex parameter. Put it in a group with bounds=None.")
    low, high = _convert_bound(bounds[0], -math.inf, tensor), _convert_bound(bounds[1], math.inf, tensor)
    low_entries, high_entries = (bound.flatten() for bound in torch.broadcast_tensors(low, high))
    is_invalid = ~(low_entries <= high_entries) | (low_entries == math.inf) | (high_entries == -math.inf)
    if is_invalid.any():
        index = int(is_invalid.nonzero()[0])
        raise ValueError(
            f"bounds require low <= high, low < inf and high > -inf, and no NaN; got low={low_entries[index].item()}, "
            f"high={high_entries[index].item()} at index {index}. Use None for no bound."
        )
    cast_low, cast_high = low.to(tensor.dtype), high.to(tensor.dtype)
    inner_low = torch.where(cast_low < low, cast_low.nextafter(cast_low.new_tensor(math.inf)), cast_low)
    inner_high = torch.where(cast_high > high, cast_high.nextafter(cast_high.new_tensor(-math.inf)), cast_high)
    is_valid = inner_low <= inner_high  # false if the dtype has no number in [low, high]
    return inner_low.where(is_valid, cast_low).to(tensor.device), inner_high.where(is_valid, cast_low).to(tensor.device)


def _convert_bound(bound: Any, default: float, tensor: Tensor) -> Tensor:
    try:
        converted = torch.as_tensor(default if bound is None else bound, dtype=torch.float64, device="cpu").detach()
        converted.expand(tensor.shape)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"Each of bounds must be a number, None, or a tensor that broadcasts to each parameter, but {error}. "
            f"The parameter's shape is {tuple(tensor.shape)}. Put it in a separate group with its own bounds."
        ) from None
    return converted
