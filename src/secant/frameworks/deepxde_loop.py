"""DeepXDE's `model.train` gives a custom optimizer no external variables and no L2 term, and ignores its status."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from secant.driver.base import Driver
from secant.driver.environment import Closure
from secant.evaluation.evaluator import Point
from secant.solvers.base import StepOptions


def compute_l2_penalty(net: Any) -> Tensor | None:
    """Return the term whose gradient is the `weight_decay` that DeepXDE passes to its own optimizers, if any."""
    kind, decay, *_ = net.regularizer or (None, 0)
    if kind != "l2":
        return None
    return torch.stack([p.square().sum() for p in net.parameters()]).sum() * (float(decay) / 2)


def run_step(net: Any, driver: Driver, closure: Closure, options: StepOptions) -> Point | None:
    def evaluate_with_penalty() -> Any:
        loss = closure()
        if (penalty := compute_l2_penalty(net)) is None:
            return loss
        if penalty.requires_grad:
            penalty.backward()
        return loss + penalty

    return driver.step(evaluate_with_penalty, options)


def attach_optimizer(model: Any) -> None:
    """Add the external variables to `model.opt`, and a hook that ends training. Each step calls this."""
    optimizer = model.opt
    optimized = set(optimizer.get_parameters())
    if missing := [variable for variable in model.external_trainable_variables if variable not in optimized]:
        optimizer.add_param_group({"params": missing})
    hooks = optimizer._optimizer_step_post_hooks.values()
    if not any(getattr(hook, "func", None) is _stop_if_terminated for hook in hooks):
        optimizer.register_step_post_hook(partial(_stop_if_terminated, model))


def _stop_if_terminated(model: Any, optimizer: Any, *_: object) -> None:
    """End training at termination, unless mini-batches, a resampler or a user's callback can change the objective."""
    callback_types = map(type, model.callbacks.callbacks if model.callbacks else ())
    is_objective_fixed = model.batch_size is None and all(
        cls.__module__ == "deepxde.callbacks" and "Resampler" not in cls.__name__ for cls in callback_types
    )
    if optimizer.report.status != "running" and is_objective_fixed and model.opt is optimizer:
        model.stop_training = True
        model._test(verbose=0)  # record the final losses in `losshistory`
