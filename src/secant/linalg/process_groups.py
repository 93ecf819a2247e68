"""Process groups, DTensors and FSDP modules. The last two are imported only if the program uses them."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from secant.linalg.parameters import FlatParameters
from secant.options import require


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # importing it would take most of a second
    return module is not None and isinstance(value, module.DTensor)


def gather_tensor(tensor: Any) -> torch.Tensor:
    """Return all shards of a DTensor as one CPU tensor, and any other tensor as it is."""
    full_tensor: torch.Tensor = tensor.full_tensor().cpu() if is_dtensor(tensor) else tensor
    return full_tensor


def distribute_like(like: Any, full_tensor: Any) -> Any:
    """Shard `full_tensor` with the mesh and placements of `like`, if that is a DTensor."""
    if not is_dtensor(like):
        return full_tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full_tensor, like.device_mesh, like.placements, src_data_rank=None)


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass without backward, FSDP keeps the gathered weights, and would ignore updated shards."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def create_flat_parameters(tensors: Sequence[Tensor], group: Any, shard_memory: bool) -> FlatParameters:
    """`group` is a process group, False for an independent run, or None if unspecified."""
    meshes = [tensor.device_mesh for tensor in tensors if is_dtensor(tensor) and tensor.requires_grad]  # type: ignore[attr-defined]
    if meshes and not group:
        if meshes[0].ndim > 1 and meshes[0].size() != get_world_size():
            raise ValueError(f"The parameters' mesh has {meshes[0].size()} of the ranks. Pass them as process_group.")
        group = meshes[0].get_group() if meshes[0].ndim == 1 else dist.group.WORLD
    if group is None and get_world_size() > 1:
        raise ValueError(
            f"{get_world_size()} ranks are running. If they train one model, as under DDP, pass "
            "process_group=torch.distributed.group.WORLD. If each trains its own, pass process_group=False."
        )
    if group is None or group is False:
        return FlatParameters(tensors)
    require(isinstance(group, dist.ProcessGroup), "process_group", group, "a group that contains this rank, or False")
    from secant.linalg.distributed_parameters import ReplicatedParameters, ShardedParameters

    return (ShardedParameters if meshes or shard_memory else ReplicatedParameters)(tensors, group)
