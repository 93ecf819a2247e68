"""The Python values that a function can reach. A recording of that function stores them as constants."""

import builtins
import contextlib
import inspect
import itertools
import operator
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from secant.torch_internals import MODULE_HOOK_ATTRIBUTES

_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# These limits keep `list_replaced_values` cheap enough to call before each evaluation.
_MAX_OBJECTS, _MAX_ITEMS = 2000, 100
_MAX_ITEMS_EXHAUSTIVE = 100_000  # a longer container is a data set, which is too expensive to copy
# Other mappings may load their values on access. `frozendict` is new in Python 3.15.
_CONTAINERS = list, tuple, deque, set, frozenset, dict, MappingProxyType, getattr(builtins, "frozendict", dict)


class PythonState:
    """Follows the names in the user's own code, through closures, globals, attributes and containers.

    With `exhaustive`, it visits any number of objects, and more items of each.
    """

    def __init__(self, function: Callable[..., Any], exhaustive: bool = False) -> None:
        self._max_items = _MAX_ITEMS_EXHAUSTIVE if exhaustive else _MAX_ITEMS
        self._package = _get_package(function.func if isinstance(function, partial) else function)
        self._names = {"__call__", "__getitem__", "data", "forward", "training", *MODULE_HOOK_ATTRIBUTES}
        self._readers: list[Callable[[], Iterable[Any]]] = []
        name_count = 0
        while name_count < (name_count := len(self._names)):  # new names may lead further from visited objects
            visited: dict[int, object] = {}
            self._readers, queue = [], deque([function])
            while queue and (exhaustive or len(visited) < _MAX_OBJECTS):
                if id(value := queue.popleft()) not in visited:
                    visited[id(value)] = value
                    queue += self._visit_value(value)
        # The position of an iterator cannot be read in general.
        self.has_iterator = any(isinstance(value, Iterator) for value in visited.values())
        self._values = self._read_values()

    def _visit_value(self, value: Any) -> Iterable[Any]:
        match value:
            case torch.Tensor() | int() | float() | str() | None:
                return []
            case FunctionType() if self._is_user_code(value.__code__.co_filename, _get_package(value)):
                self._names.update(names := set(_iterate_names(value.__code__)))
                captured = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
                return [*captured, *self._watch_names(value.__globals__, names), *self._visit_attributes(value)]
            case FunctionType():  # a library's decorator, such as torch.enable_grad, may wrap user code
                return [getattr(value, "__wrapped__", None)]
            case MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget, value.fset]
            case partial():
                return [value.func, value.args, value.keywords]
            case CellType() if value != CellType():
                return self._watch_values(lambda: [value.cell_contents])
            case _ if isinstance(value, _CONTAINERS):
                items = value.values() if isinstance(value, Mapping) else value
                contents = self._watch_values(lambda: [len(value), *itertools.islice(items, self._max_items)])
                return [*contents, *self._visit_attributes(value)]
            case np.ndarray():
                return self._watch_values(lambda: [hash(value.flat[: self._max_items].tobytes())])
            case ModuleType() | type():
                module = inspect.getmodule(value)
                filename = getattr(module, "__file__", None)  # a notebook's __main__ has none, like a built-in module
                package = getattr(module, "__name__", "__main__").partition(".")[0]
                if package != "__main__" and not self._is_user_code(filename or _LIBRARY_PATHS[0], package):
                    return []
        return self._visit_attributes(value)

    def _is_user_code(self, filename: str, package: str) -> bool:
        """The package that defines the function counts as user code even if it is installed."""
        return not filename.startswith(_LIBRARY_PATHS) or package == self._package != "torch"

    def _visit_attributes(self, value: Any) -> Iterator[Any]:
        if isinstance(value, type):
            yield from value.__bases__
        else:
            yield type(value)
            members = (vars(base).get(name) for base in type(value).__mro__ for name in self._names)
            if slots := [member for member in members if isinstance(member, MemberDescriptorType)]:
                yield from self._watch_values(lambda: [_read_slot(slot, value) for slot in slots])
        if isinstance(attributes := getattr(value, "__dict__", None), Mapping):
            yield from self._watch_names(attributes, self._names)
        if isinstance(value, torch.nn.Module):
            yield from value.children()
        yield getattr(value, "__self__", None) if inspect.isbuiltin(value) else None  # as in append = log.append

    def _watch_names(self, values: Mapping[str, Any], names: Iterable[str]) -> Iterable[Any]:
        present = [name for name in names if name in values]
        return self._watch_values(partial(map, values.get, present)) if present else ()

    def _watch_values(self, read: Callable[[], Iterable[Any]]) -> Iterable[Any]:
        self._readers.append(read)
        return read()

    def _read_values(self) -> list[Any]:
        return [value for read in self._readers for value in read()]

    def list_replaced_values(self) -> list[Any]:
        """Return the old values that have been replaced since this object was created."""
        current = self._read_values()
        is_replaced = map(operator.is_not, self._values, current)
        replaced = itertools.compress(zip(self._values, current, strict=False), is_replaced)
        return [old for old, new in replaced if not (isinstance(old, int | float | str) and repr(old) == repr(new))]


def _get_package(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Include nested code objects, such as generator expressions, and strings that `getattr` may receive."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)
        elif isinstance(constant, str):
            yield constant


def _read_slot(slot: MemberDescriptorType, owner: object) -> object:
    with contextlib.suppress(AttributeError):  # the slot is empty
        return slot.__get__(owner)
    return None
