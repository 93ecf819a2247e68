"""Builds the optimizer from the arguments of `fit`."""

from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from secant.linalg.bounds import Bounds
from secant.linalg.process_groups import reshard
from secant.optimizers.base import SecantOptimizer
from secant.optimizers.least_squares import LEAST_SQUARES_BY_NAME
from secant.optimizers.quasi_newton import FULL_BATCH_BY_NAME
from secant.optimizers.stochastic import ONLINE_BY_NAME, OnlineOptimizer
from secant.options import require

_OPTIMIZERS_BY_NAME = FULL_BATCH_BY_NAME | LEAST_SQUARES_BY_NAME | ONLINE_BY_NAME

Trainable = torch.nn.Module | Iterable[Tensor] | Tensor
OptimizerChoice = str | Callable[..., SecantOptimizer] | SecantOptimizer
FitBounds = Bounds | Mapping[Any, Bounds | None] | None


def list_tensors(trainable: Trainable) -> list[Tensor]:
    if isinstance(trainable, torch.nn.Module):
        reshard(trainable)
        return list(trainable.parameters())
    tensors = [trainable] if isinstance(trainable, Tensor) else list(trainable)
    for tensor in tensors:
        require(isinstance(tensor, Tensor), "Each item to train", tensor, "a tensor")
    return tensors


def is_stochastic_optimizer(choice: OptimizerChoice | None) -> bool:
    """Return whether `choice` is a mini-batch optimizer, its class or its name."""
    if isinstance(choice, str):
        return choice in ONLINE_BY_NAME
    return issubclass(choice if isinstance(choice, type) else type(choice), OnlineOptimizer)


def build_optimizer(
    model: Trainable, extra_params: Trainable, choice: OptimizerChoice, bounds: FitBounds, options: dict[str, Any]
) -> SecantOptimizer:
    extra = list_tensors(extra_params)
    if not all(tensor.requires_grad for tensor in extra):
        raise ValueError("A tensor in extra_params has requires_grad=False. Create it with requires_grad=True.")
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    ddp = next((module for module in modules if isinstance(module, DistributedDataParallel)), None)
    if isinstance(choice, str):
        require(choice in _OPTIMIZERS_BY_NAME, "optimizer", choice, f"one of {', '.join(_OPTIMIZERS_BY_NAME)}")
        choice = _OPTIMIZERS_BY_NAME[choice]
    if callable(choice):
        inferred: dict[str, Any] = {} if ddp is None else {"process_group": ddp.process_group}
        params: list[Any] = list(dict.fromkeys(list_tensors(model) + extra))
        if isinstance(bounds, Mapping):
            params = _group_by_bounds(params, model, bounds)
        elif bounds is not None:
            inferred["bounds"] = bounds
        choice = choice(params, **inferred | options)
    elif options or bounds is not None:
        raise TypeError(f"The optimizer is built already. Pass {', '.join(options) or 'bounds'} to its constructor.")
    require(isinstance(choice, SecantOptimizer), "optimizer", type(choice), "one of Secant's, such as secant.LBFGS")
    if not set(list_tensors(model)) & set(choice.get_parameters()) and isinstance(model, torch.nn.Module) and not extra:
        raise ValueError("The optimizer was built for another model: it has none of this one's parameters.")
    if not set(extra) <= set(choice.get_parameters()):
        raise ValueError("The optimizer was built without some of extra_params. Give it all the tensors to train.")
    if ddp is not None and ddp.process_group.size() > 1 and not choice.process_group:
        raise ValueError("DDP averages the ranks' gradients, so the optimizer needs process_group=model.process_group.")
    return choice


def _group_by_bounds(
    tensors: list[Tensor], model: Trainable, bounds: Mapping[Any, Bounds | None]
) -> list[dict[str, Any]]:
    """Group `tensors` in their order, so that a checkpoint also loads with other bounds."""
    named = dict(model.named_parameters(remove_duplicate=False)) if isinstance(model, torch.nn.Module) else {}
    by_tensor, trained = {named.get(key, key): limits for key, limits in bounds.items()}, set(tensors)
    for key in by_tensor:
        require(key in trained, "Each key of bounds", key, "a tensor to train, or the name of one in the model")
    groups = (list(group) for _, group in groupby(tensors, lambda tensor: id(by_tensor.get(tensor))))
    return [{"params": group} | ({"bounds": by_tensor[group[0]]} if group[0] in by_tensor else {}) for group in groups]
