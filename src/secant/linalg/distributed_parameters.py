"""Flat parameters that several ranks train together, replicated or sharded."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.nn.modules.module import register_module_forward_pre_hook

from secant.linalg.parameters import (
    FlatParameters,
    Position,
    allocate_position,
    concatenate_flat,
    get_dense_gradient,
    overwrite_gradients,
)
from secant.linalg.process_groups import reshard
from secant.linalg.reducer import Reducer

CHECKSUM_MODULUS = 2**40  # exact in the float64 of a reduction


class ReplicatedParameters(FlatParameters):
    """Each rank holds the full vectors. Checksums, reduced with the loss, detect replicas that differ."""

    def __init__(self, tensors: Sequence[Tensor], group: dist.ProcessGroup) -> None:
        super().__init__(tensors)
        self.reducer = Reducer(self.device, group, contributes_entries=group.rank() == 0)
        self._replicas = [tensor for tensor in self.tensors if not isinstance(tensor, DTensor)]

    def _compute_checksums(self, vector: Tensor) -> list[Tensor]:
        return [self.reducer.create_rank_vector(vector.view(torch.int32).sum() % CHECKSUM_MODULUS)]

    def compute_weight_checksums(self) -> list[Tensor]:
        return self._compute_checksums(self.accepted)

    def compute_gradient_checksums(self, gradient: Tensor) -> list[Tensor]:
        return self._compute_checksums(gradient)

    def _average_over_ranks(self, vector: Tensor) -> Tensor:
        return self.reducer.all_reduce(vector).div_(self.reducer.rank_count)

    def compute_mean_gradient(self) -> Tensor | None:
        return None if (gradient := self.flatten_gradients()) is None else self._average_over_ranks(gradient)


class ShardedParameters(ReplicatedParameters):
    """Each rank holds some rows of each tensor, split as FSDP splits them.

    A DTensor needs only its local rows. The other, replicated tensors are gathered for each evaluation.
    """

    is_sharded = True

    def __init__(self, tensors: Sequence[Tensor], group: dist.ProcessGroup) -> None:
        distributed = [t for t in tensors if isinstance(t, DTensor) and t.requires_grad]
        self._placements: Sequence[Placement] = distributed[0].placements if distributed else (Shard(0),)
        self._mesh = distributed[0].device_mesh if distributed else DeviceMesh.from_group(group, tensors[0].device.type)
        if tuple(self._placements) not in ((Shard(0),), (Replicate(), Shard(0))) or any(
            (t.device_mesh, t.placements) != (self._mesh, self._placements) for t in distributed
        ):
            raise ValueError("DTensor parameters must share one mesh and be sharded on dim 0, as by fully_shard.")
        *replica, self._shard_index = self._mesh.get_coordinate() or ()
        super().__init__(tensors, group)
        self.reducer = Reducer(torch.device(self._mesh.device_type), group, contributes_entries=not any(replica))
        self._needs_reshard = False
        if self._replicas:
            # Restoring the accepted point must need no collective, as a rank may have failed.
            self._accepted_replicas, self._gathered = (allocate_position(self._replicas, self.dtype) for _ in range(2))

    def _get_local_rows(self, tensor: Tensor, dim: int = 0) -> Tensor:
        if isinstance(tensor, DTensor):
            return tensor.to_local()
        tensor = torch.atleast_1d(tensor)
        shard_size = -(-tensor.shape[dim] // self._mesh.size(-1))
        start = min(self._shard_index * shard_size, tensor.shape[dim])
        return tensor.narrow(dim, start, min(shard_size, tensor.shape[dim] - start))

    def _get_local_tensors(self) -> list[Tensor]:
        return [self._get_local_rows(tensor) for tensor in self.tensors]

    def _clamp_tensor(self, tensor: Tensor, low: Tensor, high: Tensor) -> None:
        if isinstance(tensor, DTensor):
            low, high = (self._get_local_rows(bound.expand(tensor.shape)) for bound in (low, high))
            tensor = tensor.to_local()
        tensor.clamp_(low, high)

    def _gather_replicas(self, position: Position) -> list[Tensor]:
        """Gather the replicated tensors from the shards in `position`."""
        shards = [view for view, t in zip(position.views, self.tensors, strict=True) if not isinstance(t, DTensor)]
        self._gathered.flat.zero_()
        self._copy([self._get_local_rows(view) for view in self._gathered.views], shards)
        Reducer(self.reducer.device, self._mesh.get_group(self._mesh.ndim - 1)).all_reduce(self._gathered.flat)
        return self._gathered.views

    def write_to_model(self, position: Position) -> None:
        super().write_to_model(position)
        if self._replicas:
            full = self._accepted_replicas.views if position is self._accepted else self._gather_replicas(position)
            self._copy(self._replicas, full)

    def _swap_buffers(self) -> None:
        super()._swap_buffers()
        if self._replicas:
            self._copy(self._accepted_replicas.views, self._replicas)

    def compute_weight_checksums(self) -> list[Tensor]:
        return self._compute_checksums(self._accepted_replicas.flat) if self._replicas else []

    def compute_gradient_checksums(self, gradient: Tensor) -> list[Tensor]:
        return self._compute_checksums(self._flatten_replicated_gradients()) if self._replicas else []

    def _flatten_replicated_gradients(self) -> Tensor:
        return concatenate_flat(map(get_dense_gradient, self._replicas)).to(self.dtype)

    def adopt_model_parameters(self) -> Tensor:
        self._needs_reshard = len(self._replicas) < len(self.tensors)
        return super().adopt_model_parameters()

    @contextlib.contextmanager
    def create_evaluation_context(self) -> Iterator[None]:
        """Reshard at a step's first evaluation, as validation leaves FSDP modules gathered. A hook finds them."""
        is_first, self._needs_reshard = self._needs_reshard, False
        visited: set[torch.nn.Module] = set()

        def reshard_once(module: torch.nn.Module, inputs: object) -> None:
            if module not in visited:
                visited.update(module.modules())
                reshard(module)

        with register_module_forward_pre_hook(reshard_once) if is_first else contextlib.nullcontext():
            yield

    def compute_mean_gradient(self) -> Tensor | None:
        return self.flatten_gradients(averaged=True)

    def flatten_gradients(self, averaged: bool = False) -> Tensor | None:
        if all(tensor.grad is None for tensor in self.tensors):
            return None
        full = {}
        if self._replicas:
            gradient = self._flatten_replicated_gradients()
            self._gathered.flat.copy_(self._average_over_ranks(gradient) if averaged else gradient)
            full = dict(zip(self._replicas, self._gathered.views, strict=True))
        parts = (full[t] if t in full else torch.zeros_like(t) if t.grad is None else t.grad for t in self.tensors)
        return concatenate_flat(map(self._get_local_rows, parts)).to(self.dtype)

    def set_gradient(self, gradient: Tensor) -> None:
        self._trial.flat.copy_(gradient)
        for tensor, view in zip(self.tensors, self._trial.views, strict=True):
            if isinstance(tensor.grad, DTensor):
                tensor.grad.to_local().copy_(view)
        if self._replicas:
            overwrite_gradients(self._replicas, self._gather_replicas(self._trial))

    def split_by_parameter(self, rows: Tensor, row_count: int) -> list[Tensor]:
        placements = [*self._placements[:-1], Shard(1)]
        templates = (torch.empty(row_count, *shape, device="meta") for shape in self.shapes)
        return [
            DTensor.from_local(part, self._mesh, placements, shape=template.shape, stride=template.stride())
            for part, template in zip(super().split_by_parameter(rows, row_count), templates, strict=True)
        ]

    def get_local_shard(self, stack: Tensor) -> Tensor:
        return self._get_local_rows(stack, dim=1)
