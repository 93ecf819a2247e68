"""Detects the framework that calls `step`, and rejects the settings that would corrupt the curvature pairs.

Frameworks pass no settings to an optimizer, so these are read from the calling stack frames.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from secant.driver.base import Driver
from secant.driver.clipping import CLIPPING_REMEDY
from secant.driver.environment import Closure
from secant.evaluation.evaluator import Point
from secant.frameworks import deepxde_loop, step_logging
from secant.solvers.base import StepOptions

StepFunction = Callable[[Driver, Closure, StepOptions], Point | None]

NO_LOSS_SCALING = "fp16 loss scaling cannot work with a closure: use bf16, which needs none."
_NO_ACCUMULATION = (
    "Gradient accumulation by {} cannot work, because each trial needs the whole gradient again. Set {}=1, "
    "and use larger batches or call backward() on each chunk inside the closure."
)
_MAX_FRAME_DEPTH = 8  # leaves room for the frames of the hooks and schedulers that wrap `step`


def detect_framework() -> StepFunction | None:
    """Return how to step for the framework that is calling, if any. Raise if its settings would alter the gradients."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MAX_FRAME_DEPTH):
        if frame is None:
            break
        module: str = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if module == "torch.amp.grad_scaler":
            raise ValueError(NO_LOSS_SCALING)
        if module == "accelerate.optimizer" and "self" in frame.f_locals:
            _check_accelerate(frame.f_locals["self"])
            return Driver.step
        if package in ("lightning", "pytorch_lightning") and hasattr(frame.f_locals.get("model"), "trainer"):
            _check_lightning(frame.f_locals["model"].trainer)
            return partial(step_logging.run_lightning_step, frame.f_locals["model"].trainer.lightning_module)
        if module == "skorch.net":
            _check_skorch(frame.f_locals["self"])
            if "step_accumulator" not in frame.f_locals and frame.f_back:  # `train_step` holds it
                frame = frame.f_back
            return partial(step_logging.run_skorch_step, frame.f_locals.get("step_accumulator"))
        if module == "deepxde.model" and "self" in frame.f_locals:
            deepxde_loop.attach_optimizer(frame.f_locals["self"])
            return partial(deepxde_loop.run_step, frame.f_locals["self"].net)
        frame = frame.f_back
    return None


def _check_accelerate(optimizer: Any) -> None:
    if optimizer.gradient_state.num_steps > 1:
        raise ValueError(_NO_ACCUMULATION.format("accelerate", "gradient_accumulation_steps"))


def _check_lightning(trainer: Any) -> None:
    if trainer.accumulate_grad_batches > 1:
        raise ValueError(_NO_ACCUMULATION.format("Lightning", "accumulate_grad_batches"))
    if trainer.gradient_clip_val:
        raise ValueError(f"The Trainer's gradient_clip_val corrupts the curvature pairs. {CLIPPING_REMEDY}")


def _check_skorch(net: Any) -> None:
    if any(getattr(callback, "gradient_clip_value", None) is not None for _, callback in net.callbacks_):
        raise ValueError(f"The callback GradientNormClipping corrupts the curvature pairs. {CLIPPING_REMEDY}")
