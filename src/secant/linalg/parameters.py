"""A model's trainable tensors, as one flat real vector."""

import contextlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from secant.linalg.bounds import BoundTensors, Box
from secant.linalg.reducer import Reducer
from secant.torch_internals import foreach


class Position(NamedTuple):
    flat: Tensor
    views: list[Tensor]  # of `flat`, shaped like the parameters


def get_layout(tensors: Iterable[Tensor]) -> list[object]:
    """Return the properties of `tensors` that must not change while a `FlatParameters` refers to them."""
    return [(id(t), t.requires_grad, t.dtype, t.device, t.shape) for t in tensors]


def get_real_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape with at least one dimension, and a trailing 2 if `tensor` is complex."""
    return (*(tensor.shape or (1,)), *(2,) * tensor.is_complex())


def get_dense_gradient(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense()


def concatenate_flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([(torch.view_as_real(t.resolve_conj()) if t.is_complex() else t).flatten() for t in tensors])


def allocate_position(tensors: Sequence[Tensor], dtype: torch.dtype) -> Position:
    sizes = [math.prod(get_real_shape(tensor)) for tensor in tensors]
    flat = torch.empty(sum(sizes), dtype=dtype, device=tensors[0].device)
    views = [
        (torch.view_as_complex(part.view(-1, 2)) if tensor.is_complex() else part).view(tensor.shape)
        for tensor, part in zip(tensors, flat.split(sizes), strict=True)
    ]
    return Position(flat, views)


def require_disjoint_memory(tensors: Sequence[Tensor]) -> None:
    """Overlapping tensors get separate gradients, and writing one would overwrite the step of the other."""
    storages: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            storages.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    for views in storages.values():
        if len(views) > 1:  # disjoint views of one buffer are allowed
            is_used = torch.zeros(views[0].untyped_storage().nbytes(), dtype=torch.bool, device="cpu")
            for view in views:
                strides = [view.itemsize * stride for stride in view.stride()]
                entries = is_used.as_strided(view.shape, strides, view.itemsize * view.storage_offset())
                if entries.any():
                    raise ValueError(
                        "Two parameters share their memory. To tie weights, use one Parameter in both modules, "
                        "or compute one from the other in forward."
                    )
                entries.fill_(True)


def copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


class FlatParameters:
    """Stores the accepted point, and writes either that or a trial point into the model.

    Values are copied, not aliased, so that users can rebind, move and save their parameters.
    Use it under `torch.no_grad()`.
    """

    is_sharded = False

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        # Complex tensors come first, because their views need an even offset.
        self.tensors = sorted((t for t in tensors if t.requires_grad), key=lambda t: not t.is_complex())
        self._validate_tensors()
        dtypes = {t.dtype.to_real() for t in self.tensors}
        self.dtype, self.device = reduce(torch.promote_types, dtypes), self.tensors[0].device
        self.epsilon = max(torch.finfo(dtype).eps for dtype in dtypes)
        self._has_mixed_precision = len(dtypes) > 1
        # Some CUDA versions of the fused copy assume that all destinations have the dtype of the first.
        self._copy = foreach.copy_ if len({t.dtype for t in self.tensors}) == 1 else copy_tensors
        self.shapes = [get_real_shape(tensor) for tensor in self.tensors]
        self.size = sum(map(math.prod, self.shapes))  # on all ranks together
        local_tensors = self._get_local_tensors()
        require_disjoint_memory(local_tensors)
        self.local_shapes = [get_real_shape(part) for part in local_tensors]
        self.local_sizes = list(map(math.prod, self.local_shapes))
        self._accepted = allocate_position(local_tensors, self.dtype)
        self._trial = allocate_position(local_tensors, self.dtype)
        self.reducer = Reducer(self.device)
        self._written_move: Tensor | None = None  # from the accepted point to the one in the model
        self.declared_box: Box | None = None
        self.box: Box | None = None  # `declared_box` and the inferred bounds
        self._bounds: dict[Tensor, BoundTensors] = {}
        self._frozen_mask: Tensor | None = None
        self.read_from_model(self._accepted)

    def _validate_tensors(self) -> None:
        if not any(t.numel() for t in self.tensors):
            raise ValueError("Nothing to train: no parameter has requires_grad=True and at least one element.")
        if len(devices := {t.device for t in self.tensors}) > 1:
            raise ValueError(f"Parameters are on {sorted(map(str, devices))}. Move the model to one device.")
        for tensor in self.tensors:
            if tensor.layout != torch.strided:
                raise ValueError("A parameter is sparse. Train its values as a dense tensor, and build it from them.")
            if tensor.dtype.to_real() not in (torch.float32, torch.float64):
                raise ValueError(
                    f"A parameter is {tensor.dtype}, whose precision is too low to estimate curvature. "
                    "Keep parameters in float32 or float64, and use torch.autocast for speed."
                )

    def set_bounds(self, bounds: Mapping[Tensor, BoundTensors], frozen: Collection[Tensor] = ()) -> None:
        """Both bounds of the `frozen` tensors follow their current values."""
        self._bounds = {t: bounds[t] for t in self.tensors if t in bounds}
        self.box, self.declared_box, self._frozen_mask = None, None, None
        if self._bounds or frozen:
            low, high = (
                self.expand_to_entries({t: bounds[t][side] if t in bounds else infinity for t in self.tensors})
                for side, infinity in enumerate((-math.inf, math.inf))
            )
            self.box = self.declared_box = Box(low, high)
        if frozen:
            self._frozen_mask = self.expand_to_entries({t: float(t in frozen) for t in self.tensors}).bool()

    def expand_to_entries(self, values: Mapping[Tensor, Tensor | float]) -> Tensor:
        """Broadcast each value to the shape of its tensor, and return this rank's entries as a flat vector."""
        parts = [torch.as_tensor(values[t], dtype=self.dtype, device=self.device) for t in self.tensors]
        return concatenate_flat(map(self._get_local_rows, map(Tensor.expand, parts, self.shapes)))

    def _get_local_rows(self, tensor: Tensor) -> Tensor:
        """Return the rows of `tensor` that this rank's flat vectors contain."""
        return tensor

    def _get_local_tensors(self) -> list[Tensor]:
        return self.tensors

    def _clamp_tensor(self, tensor: Tensor, low: Tensor, high: Tensor) -> None:
        tensor.clamp_(low, high)

    def read_from_model(self, position: Position) -> None:
        self._copy(position.views, self._get_local_tensors())

    def write_to_model(self, position: Position) -> None:
        self._copy(self._get_local_tensors(), position.views)

    @property
    def accepted(self) -> Tensor:
        return self._accepted.flat

    @property
    def current(self) -> Tensor:
        """The point that was last written into the model."""
        return (self._accepted if self._written_move is None else self._trial).flat

    def adopt_model_parameters(self) -> Tensor:
        """Make the model's values the accepted point. Return old − new, in a buffer that a trial reuses."""
        for tensor, bounds in self._bounds.items():
            self._clamp_tensor(tensor, *bounds)
        self.read_from_model(self._trial)
        self._swap_buffers()
        if self._frozen_mask is not None and self.box and self.declared_box:
            for bound in (self.box.low, self.box.high, self.declared_box.low, self.declared_box.high):
                torch.where(self._frozen_mask, self.accepted, bound, out=bound)
        return self._trial.flat.sub_(self._accepted.flat)

    def write_trial_parameters(self, move: Tensor | None) -> None:
        """Write the accepted point, plus `move` unless that is None, into the model."""
        if move is self._written_move:
            return
        self.invalidate_written()  # in case the copy is interrupted
        if move is None:
            self.write_to_model(self._accepted)
        else:
            torch.add(self.accepted, move, out=self._trial.flat)
            if self.box:
                self._trial.flat.clamp_(self.box.low, self.box.high)
            self.write_to_model(self._trial)
            if self._has_mixed_precision:  # the float32 tensors have rounded the point
                self.read_from_model(self._trial)
        self._written_move = move

    def invalidate_written(self) -> None:
        """Make the next `write_trial_parameters` copy, whatever its `move`."""
        self._written_move = self._trial.flat  # identical to no caller's move

    def compute_external_edit(self) -> Tensor:
        """Return `current` minus the model's values."""
        return self.current - concatenate_flat(self._get_local_tensors())

    def adopt_external_edit(self, difference: Tensor) -> None:
        """Set `current` to the model's values. `difference` is the result of `compute_external_edit`."""
        self.read_from_model(self._accepted if self._written_move is None else self._trial)
        if self._written_move is not None:
            self._written_move.sub_(difference)

    def accept(self, move: Tensor) -> None:
        self.write_trial_parameters(move)
        self._swap_buffers()

    def _swap_buffers(self) -> None:
        self._accepted, self._trial, self._written_move = self._trial, self._accepted, None

    def create_evaluation_context(self) -> contextlib.AbstractContextManager[object]:
        """Return the context manager to enter for each call of the closure."""
        return contextlib.nullcontext()

    def clear_gradients(self) -> None:
        for tensor in self.tensors:
            tensor.grad = None

    def flatten_gradients(self) -> Tensor | None:
        """Return the gradients as one new vector, or None if `backward` has reached no parameter."""
        if all(tensor.grad is None for tensor in self.tensors):
            return None
        return concatenate_flat(map(get_dense_gradient, self.tensors)).to(self.dtype)  # `grad_dtype` may differ

    def compute_mean_gradient(self) -> Tensor | None:
        """Average the flat gradient over the ranks. DDP does not average tensors outside its module."""
        return self.flatten_gradients()

    def compute_weight_checksums(self) -> list[Tensor]:
        """Return vectors whose sums over the ranks list each rank's checksum of the replicated weights."""
        return []

    def compute_gradient_checksums(self, gradient: Tensor) -> list[Tensor]:
        return []

    def set_gradient(self, gradient: Tensor) -> None:
        """Overwrite the existing dense `.grad` tensors. The model must hold the accepted point."""
        self._trial.flat.copy_(gradient)
        overwrite_gradients(self.tensors, self._trial.views)

    def split_by_parameter(self, rows: Tensor, row_count: int) -> list[Tensor]:
        """Copy `rows` into one stack per parameter, padded with zeros to `row_count` rows.

        The stacks share one storage, which `torch.save` writes as one record.
        """
        sizes = self.local_sizes
        blocks = rows.new_zeros(row_count * sum(sizes)).split([row_count * size for size in sizes])
        targets = [block.as_strided((len(rows), size), (size, 1)) for block, size in zip(blocks, sizes, strict=True)]
        torch.split_with_sizes_copy(rows, sizes, dim=1, out=targets)
        return [block.view(row_count, *shape) for block, shape in zip(blocks, self.local_shapes, strict=True)]

    def get_local_shard(self, stack: Tensor) -> Tensor:
        """Return this rank's shard of one parameter's stack."""
        return stack


def overwrite_gradients(tensors: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        if tensor.grad is not None and not tensor.grad.is_sparse:
            tensor.grad.copy_(value)
