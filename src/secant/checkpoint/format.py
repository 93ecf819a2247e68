"""The layout of an optimizer's checkpoint.

`torch.distributed.checkpoint` loads into the `state_dict` of a new optimizer and reshards its tensors, so keys and
shapes must not depend on the run. Vectors of the model's size are therefore stored in two stacks of fixed height, split
by parameter. All other state is serialized into one opaque value, the header, which refers to rows of the stacks.
"""

import codecs
import io
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.serialization import load, save

from secant.checkpoint import migration
from secant.linalg.parameters import FlatParameters, concatenate_flat
from secant.linalg.process_groups import gather_tensor

FORMAT_VERSION = 6
_VECTOR_STACK_HEIGHT = 8  # fixed by released checkpoints; further vectors are stored unsharded in the header


class _OpaqueBytes(int):
    """Pickles as `content`. It subclasses int because torch flattens no other state that is not a tensor."""

    content: bytes

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return codecs.encode, (self.content.decode("latin1"), "latin1")


def _replace_nodes(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Copy nested dicts and lists, substituting `replace(node)` for each node where that is not None.

    A recursive closure would form a reference cycle, and retain the stacks until the next garbage collection.
    """
    if (replacement := replace(value)) is not None:
        return replacement
    if isinstance(value, dict):
        return {name: _replace_nodes(item, replace) for name, item in value.items()}
    return [_replace_nodes(item, replace) for item in value] if isinstance(value, list) else value


def pack_run(run: dict[str, Any], parameters: FlatParameters) -> list[dict[str, Any]]:
    """Return the checkpoint's state for each trainable parameter. The first has the header."""
    position, has_memory = parameters.accepted, False
    memory_rows, memory_capacity = position[None][:0], 1
    vector_indices: dict[Tensor, int] = {}

    def gather_rows(rows: Tensor) -> list[Tensor]:
        return [gather_tensor(part).cpu() for part in parameters.split_by_parameter(rows, len(rows))]

    def encode_node(node: Any) -> Any:
        nonlocal has_memory, memory_rows, memory_capacity
        match node:
            case {"host": _}:
                return node
            case {"rows": Tensor() as rows, "count": count} if not has_memory:
                has_memory, memory_rows, memory_capacity = True, rows[:count], len(rows)
                return {"long_rows": True, "count": count}
            case {"rows": Tensor() as rows, "count": count}:
                return {"whole_rows": gather_rows(rows[:count]), "count": count}
            case Tensor() if (node.shape, node.dtype) != (position.shape, position.dtype):
                return {"tensor": node.cpu()}
            case Tensor() if node in vector_indices or len(vector_indices) < _VECTOR_STACK_HEIGHT:
                return {"long_vector": vector_indices.setdefault(node, len(vector_indices))}
            case Tensor():
                return {"whole_vector": gather_rows(node[None])}
        return None

    save(_replace_nodes(run, encode_node) | {"version": FORMAT_VERSION}, file := io.BytesIO())
    header = _OpaqueBytes()
    header.content = file.getvalue()
    vectors = parameters.split_by_parameter(torch.stack([*vector_indices] or [position]), _VECTOR_STACK_HEIGHT)
    stacks = zip(vectors, parameters.split_by_parameter(memory_rows, memory_capacity), strict=True)
    states: list[dict[str, Any]] = [{"vectors": part, "memory": rows} for part, rows in stacks]
    states[0] |= {"format_version": FORMAT_VERSION, "run": header}
    return states


def create_placeholders(parameters: FlatParameters) -> dict[Tensor, dict[str, Any]]:
    """Return `optimizer.state`: only the keys, by which torch finds the entries of a flattened checkpoint."""
    states: dict[Tensor, dict[str, Any]] = {tensor: {"vectors": None, "memory": None} for tensor in parameters.tensors}
    states[parameters.tensors[0]] |= {"format_version": FORMAT_VERSION, "run": None}
    return states


def read_header(states: Mapping[Any, Any]) -> Mapping[str, Any]:
    """Return the run with its method, options and shapes, from the "state" of a checkpoint in any released format."""
    for state in states.values():
        if (version := state.get("format_version", 0)) > FORMAT_VERSION:
            raise ValueError(f"The checkpoint has format {version}, newer than {FORMAT_VERSION}. Upgrade Secant.")
        if version:
            return migration.migrate_header(state, _load_header)
    raise ValueError("The checkpoint is not from a Secant optimizer. Create a new optimizer from the weights.")


def _load_header(header: Any) -> Any:
    return load(io.BytesIO(getattr(header, "content", header)), "cpu", weights_only=True)


def unpack_run(header: Mapping[str, Any], states: Sequence[Mapping[str, Any]], parameters: FlatParameters) -> Any:
    """Invert `pack_run`: return the run in the current format, with this rank's part of each vector."""
    position, get_shard = parameters.accepted, parameters.get_local_shard

    @cache  # fields that shared a tensor share one again
    def read_vector(index: int) -> Tensor:
        return concatenate_flat(get_shard(state["vectors"])[index] for state in states).to(position)

    def decode_node(node: Any) -> Any:
        match node:
            case {"host": _}:
                return node
            case {"tensor": tensor}:
                return tensor.to(position.device)
            case {"whole_vector": parts}:
                return concatenate_flat(get_shard(part)[0] for part in parts).to(position)
            case {"whole_rows": parts, "count": count}:
                return {"rows": list(map(get_shard, parts)), "count": count}
            case {"long_vector": index}:
                return read_vector(index)
            case {"long_rows": _, "count": count}:
                return {"rows": [get_shard(state["memory"]) for state in states], "count": count}
        return None

    return migration.migrate_run(_replace_nodes(header, decode_node), parameters)
