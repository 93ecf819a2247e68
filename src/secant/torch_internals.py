"""The parts of torch that have no public API. They may change in any release, so no other module names them.

`jacobian/nodes.py` is the exception: it holds the private attributes of autograd nodes.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as suspend_function_transforms
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_map, tree_map_only

if TYPE_CHECKING or hasattr(torch, "foreach"):
    from torch import foreach
else:  # torch 2.11, on which the GPU tests run
    foreach = SimpleNamespace(
        **{name: getattr(torch, f"_foreach_{name}") for name in ("add_", "copy_", "lerp_", "mul", "mul_", "norm")}
    )

__all__ = ["BatchNorm", "foreach", "suspend_function_transforms", "tree_map", "tree_map_only"]


def has_step_observers(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether a step hook is registered, on `optimizer` or globally, or the profiler is enabled."""
    instance_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(instance_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or _profiler_enabled())


# The attributes of `torch.nn.Module` that hold the hooks of its forward pass.
MODULE_HOOK_ATTRIBUTES = "_forward_pre_hooks", "_forward_hooks"


def get_version(tensor: Tensor) -> int:
    """Return the number of in-place operations on `tensor`."""
    return tensor._version


_bypass_lock, _bypass_state = threading.Lock(), contextlib.ExitStack()
_compiled_calls: dict[int, list[object]] = {}  # one list for each active `bypass_compiled_code`


@contextlib.contextmanager
def bypass_compiled_code() -> Iterator[list[object]]:
    """Run compiled functions and modules eagerly. The list that is yielded gets an item for each call of one.

    The compiler's stance is global, so only the last of several threads restores it.
    """
    calls: list[object] = []
    with _bypass_lock:
        if not _compiled_calls and "torch._dynamo.eval_frame" in sys.modules:  # otherwise nothing is compiled
            _bypass_state.enter_context(_force_eager(sys.modules["torch._dynamo.eval_frame"]))
        _compiled_calls[id(calls)] = calls
    try:
        yield calls
    finally:
        with _bypass_lock:
            del _compiled_calls[id(calls)]
            if not _compiled_calls:
                _bypass_state.close()


@contextlib.contextmanager
def _force_eager(eval_frame: Any) -> Iterator[None]:
    modules = torch.nn.modules.module
    select_callback, has_global_hook = eval_frame._callback_from_stance, modules._has_any_global_hook

    def record_call(callback: object) -> object:
        for calls in list(_compiled_calls.values()) if callback else ():  # None comes from `torch.compiler.disable`
            calls.append(callback)
        return select_callback(callback)

    with torch.compiler.set_stance("force_eager"):
        try:
            # The second only triggers a warning. `warnings.catch_warnings` would make the user's warnings repeat.
            eval_frame._callback_from_stance, modules._has_any_global_hook = record_call, lambda: False
            yield
        finally:
            eval_frame._callback_from_stance, modules._has_any_global_hook = select_callback, has_global_hook


def is_custom_node(node: torch.autograd.graph.Node) -> bool:
    """Return whether `node` runs a user-defined `backward`. DDP and module hooks insert identity functions."""
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()
    return is_custom and node.name() not in ("_DDPSinkBackward", "BackwardHookFunctionBackward")


def get_hook_tables(tensor: Tensor) -> list[dict[int, Any]]:
    """Return the dicts that hold the gradient hooks of `tensor`."""
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [table for table in tables if table]


def disable_tensor_subclasses() -> contextlib.AbstractContextManager[object]:
    """Within this context, operations on tensor subclasses skip `__torch_function__` and return plain tensors."""
    context: contextlib.AbstractContextManager[object] = torch._C.DisableTorchFunctionSubclass()
    return context
