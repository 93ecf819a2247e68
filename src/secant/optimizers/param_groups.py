"""The options of parameter groups."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from secant.linalg.bounds import BoundTensors, validate_bounds
from secant.options import is_count, is_number, require, require_optional_counts
from secant.torch_internals import get_version

SHARED_OPTIONS = ("max_iter", "max_eval", "tolerance_grad", "tolerance_change", "history_size")
_ADAM_OPTIONS = "amsgrad", "betas", "capturable", "differentiable", "eps", "momentum_decay"
_OTHER_TORCH_OPTIONS = "alpha", "centered", "dampening", "etas", "lambd", "lr_decay", "nesterov", "rho", "step_sizes"


def validate_options(group: Mapping[str, Any]) -> None:
    lr, line_search = group["lr"], group["line_search_fn"]
    require(is_number(lr.item() if isinstance(lr, Tensor) and lr.numel() == 1 else lr), "lr", lr, "a number ≥ 0")
    require(is_count(group["max_iter"]), "max_iter", group["max_iter"], "a positive integer")
    require_optional_counts(max_eval=group["max_eval"], history_size=group["history_size"])
    for name in ("tolerance_grad", "tolerance_change"):  # a negative value disables the test, as in torch
        require(is_number(group[name], -math.inf), name, group[name], "a number")
    require(line_search in (None, "strong_wolfe"), "line_search_fn", line_search, "None or 'strong_wolfe'")


def reject_unused_options(method: str, unused: Mapping[str, Any], constructor_options: Collection[str]) -> None:
    """Raise for a known option in `unused`. Unknown keys pass, because schedulers and frameworks add their own."""
    for name, value in unused.items():
        if name in constructor_options:
            raise ValueError(f"{name} applies to the whole optimizer, not to a group. Pass it to the constructor.")
        if name in ("weight_decay", *_ADAM_OPTIONS, *_OTHER_TORCH_OPTIONS) and value:
            remedy = "Add the penalty to the loss." if name == "weight_decay" else "Remove it from the group."
            raise ValueError(f"{method} has no {name}. {remedy}")


def is_maximizing(param_groups: Sequence[Mapping[str, Any]]) -> bool:
    values = {bool(group.get("maximize")) for group in param_groups}
    if len(values) > 1:
        raise ValueError("All parameter groups take one step together, so maximize must be the same in each.")
    return values.pop()


def negate_loss(loss: Any, tensors: Sequence[Tensor]) -> Any:
    """Negate the gradients of `tensors`, and return `-loss`. The evaluator reports a `loss` that is not a number."""
    for tensor in tensors:
        tensor.grad = None if tensor.grad is None else -tensor.grad.detach()
    return -loss if isinstance(loss, Tensor | Real) else loss


def validate_group_bounds(param_groups: Sequence[Mapping[str, Any]]) -> dict[Tensor, BoundTensors]:
    bounded = (group for group in param_groups if group.get("bounds") is not None)
    return {tensor: validate_bounds(group["bounds"], tensor) for group in bounded for tensor in group["params"]}


def get_bounds_fingerprint(param_groups: Sequence[Mapping[str, Any]]) -> list[object]:
    """Return a value that changes when a bound is replaced, or a tensor bound is modified in place."""
    bounds = (bound for group in param_groups for bound in group.get("bounds") or (None, None))
    return [(id(b), isinstance(b, Tensor) and get_version(b)) if hasattr(b, "shape") else b for b in bounds]


def convert_bounds(bounds: Any) -> Any:
    """Return `bounds` in types that a checkpoint can store. Invalid values pass, for `validate_bounds` to report."""
    if not isinstance(bounds, tuple | list):
        return bounds
    return tuple(
        float(bound) if isinstance(bound, Real) else torch.as_tensor(bound) if hasattr(bound, "__array__") else bound
        for bound in bounds
    )
