"""Assigns the rows of a layer to samples. Residuals may be slices of a batch, or differences of its rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from secant.jacobian.layers import Factors

type Passes = Sequence[Sequence[Factors | None]]  # for each backward pass, the factors of each layer

_MAX_PADDING = 8  # the factor by which a layer's rows may grow when all samples are padded to equally many
_DIGIT_EXPONENT = 0.45  # a ratio of gradients resolves integers up to nearly 1/√ε


def group_ordered_rows(passes: Passes, sample_count: int) -> Passes | None:
    """Assume that the rows with a gradient are contiguous, equally many per sample. Return None if they cannot be."""
    grouped: list[list[Factors | None]] = [[] for _ in passes]
    for results, layers in zip(grouped, passes, strict=True):
        for factors in layers:
            if factors is not None and len(factors[0]) != sample_count:
                left, right = factors
                is_nonzero = left.flatten(1).any(1) & (right is None or right.flatten(1).any(1))
                rows = is_nonzero.nonzero()
                start, stop = (int(rows[0]), int(rows[-1]) + 1) if len(rows) else (0, 0)
                if (stop - start) % sample_count:
                    start, stop = 0, len(left)
                if (stop - start) % sample_count:
                    return None
                factors = _select_rows(factors, slice(start, stop), sample_count) if stop else None
            results.append(factors)
    return grouped


def trace_sample_indices(
    passes: Passes,
    sqrt_weights: Tensor,
    compute_factors: Callable[[Tensor], list[Factors | None]],
    epsilon: float,
    generator: torch.Generator,
) -> list[Tensor | None]:
    """Return, for each layer, the sample of each row, or -1 for a row without a gradient.

    A pass that multiplies each sample's cotangent by a number scales each row's gradient by its sample's number.
    Rounding limits those numbers, so each pass encodes one digit of the sample's index.
    """
    sample_count, output_count = sqrt_weights.shape
    mixture = (1 + torch.rand(output_count, generator=generator, device="cpu")).to(sqrt_weights)
    cotangent = sqrt_weights if output_count == 1 else sqrt_weights * mixture
    unscaled = passes[0] if output_count == 1 else compute_factors(cotangent)
    base, digit_value = max(2, int(epsilon**-_DIGIT_EXPONENT)), 1
    sample_indices: list[Tensor | None] = [None] * len(unscaled)
    while digit_value == 1 or digit_value < sample_count:
        digits = 1 + torch.arange(sample_count, device=cotangent.device) // digit_value % base
        scaled = compute_factors(cotangent * digits[:, None])
        for layer, (before, after, indices) in enumerate(zip(unscaled, scaled, sample_indices, strict=True)):
            if before is not None and after is not None:
                digit = _compute_row_ratios(after, before).nan_to_num(0, 0, 0).round().long() - 1
                sample_indices[layer] = (
                    digit if indices is None else torch.where(indices < 0, -1, indices + digit_value * digit)
                )
        digit_value *= base
    return sample_indices


def _compute_row_ratios(scaled: Factors, unscaled: Factors) -> Tensor:
    """Either factor may hold the gradient. The other is equal in both passes."""
    ratios = torch.ones((), dtype=torch.float64)
    for after, before in zip(scaled, unscaled, strict=True):
        if after is not None and before is not None:
            after, before = after.flatten(1).double(), before.flatten(1).double()
            ratios = ratios * (after * before).sum(1) / before.square().sum(1)
    return ratios


def group_rows_by_sample(passes: Passes, sample_indices: Sequence[Tensor | None], sample_count: int) -> Passes | None:
    """Give each sample its rows, padded with zeros. Return None if the padding would exceed `_MAX_PADDING`."""
    grouped: list[list[Factors | None]] = [[None] * len(sample_indices) for _ in passes]
    for layer, indices in enumerate(sample_indices):
        if indices is None or not len(rows := ((indices >= 0) & (indices < sample_count)).nonzero()[:, 0]):
            continue
        samples, order = indices[rows].sort(stable=True)
        positions = torch.arange(len(rows), device=rows.device) - torch.searchsorted(samples, samples)
        rows_per_sample = int(positions.max()) + 1
        if sample_count * rows_per_sample > _MAX_PADDING * max(sample_count, len(indices)):
            return None
        table = rows.new_full((sample_count, rows_per_sample), -1).index_put_((samples, positions), rows[order])
        for results, layers in zip(grouped, passes, strict=True):
            if (factors := layers[layer]) is not None:
                left, right = _select_rows(factors, table, sample_count)
                is_row = (table >= 0).repeat_interleave(factors[0].shape[1], 1)
                results[layer] = torch.where(is_row[..., None], left, 0), right
    return grouped


def _select_rows(factors: Factors, rows: slice | Tensor, sample_count: int) -> Factors:
    """Return the selected rows, as `sample_count` rows with more summands."""
    left, right = factors
    selected = left[rows].reshape(sample_count, -1, left.shape[2])
    return selected, None if right is None else right[rows].reshape(sample_count, -1, right.shape[2])
