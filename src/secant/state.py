"""Serialisation of an object's state as plain values and tensors. Tensors are not copied."""

from typing import Any, ClassVar

import numpy as np
import torch


class Stateful:
    """`checkpoint_fields` maps each field of the checkpoint format to the attribute that holds it."""

    __slots__ = ()
    checkpoint_fields: ClassVar[dict[str, str]] = {}

    def get_state(self) -> dict[str, Any]:
        return {field: serialize(getattr(self, name)) for field, name in self.checkpoint_fields.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Load `state`. A field that an earlier format lacks keeps its initial value."""
        for field, name in self.checkpoint_fields.items():
            if field not in state:
                continue
            attribute = getattr(self, name)
            if isinstance(attribute, Stateful) and not isinstance(attribute, Record):
                attribute.set_state(state[field])
            else:
                setattr(self, name, deserialize(state[field]))


def declare_fields(*names: str, **renamed: str) -> dict[str, str]:
    """Map checkpoint fields to attributes. A field's name is part of the format: rename only as `field="attribute"`."""
    return {name: name for name in names} | renamed


class Record(Stateful):
    """A value that `deserialize` constructs, and does not load in place. `kind` is its type tag in checkpoints."""

    __slots__ = ()
    kind: ClassVar[str]
    types_by_kind: ClassVar[dict[str, type["Record"]]] = {}

    def __init_subclass__(cls) -> None:
        Record.types_by_kind[cls.kind] = cls


def serialize(value: Any) -> Any:
    match value:
        case Record():
            return value.get_state() | {"record": value.kind}
        case Stateful():
            return value.get_state()
        case np.ndarray():
            return {"host": torch.from_numpy(value.copy())}
        case np.generic():
            return value.item()
        case list() | tuple():
            return type(value)(map(serialize, value))
        case dict():
            return {key: serialize(item) for key, item in value.items()}
    return value


def deserialize(value: Any) -> Any:
    match value:
        case {"record": kind}:
            cls = Record.types_by_kind[kind]
            return cls(**{name: deserialize(value[field]) for field, name in cls.checkpoint_fields.items()})
        case {"host": array}:
            return array.cpu().numpy().astype(np.float64)
        case list() | tuple():
            return type(value)(map(deserialize, value))
        case dict():
            return {key: deserialize(item) for key, item in value.items()}
    return value
