"""Selects the evaluation of a step that skorch and Lightning log.

skorch keeps the first call of the closure, and Lightning the last one or the mean of all. Any of these may be a
rejected trial. A full-batch step reports its accepted point instead, and a mini-batch step its first call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from secant.driver import randomness
from secant.driver.base import Driver
from secant.driver.environment import Closure
from secant.driver.stochastic import StochasticDriver
from secant.evaluation.evaluator import Point
from secant.solvers.base import StepOptions
from secant.torch_internals import tree_map_only


def run_skorch_step(accumulator: Any, driver: Driver, closure: Closure, options: StepOptions) -> Point | None:
    if type(accumulator).__name__ != "FirstStepAccumulator":  # a custom accumulator selects its own call
        return driver.step(closure, options)
    return _run_step(driver, closure, options, clear_record=accumulator.__init__)


def run_lightning_step(module: Any, driver: Driver, closure: Closure, options: StepOptions) -> Point | None:
    """Defer the calls of `module.log`, and then make those of one evaluation."""
    log, instance_log = module.log, vars(module).get("log")
    calls: list[list[Callable[[], None]]] = []

    def evaluate() -> Any:
        calls.append([])
        return closure()

    def log_in_hook(hook_name: str, /, *args: Any, **kwargs: Any) -> None:
        """Lightning takes the defaults of `log` from the name of the running hook."""
        current_name, module._current_fx_name = module._current_fx_name, hook_name
        try:
            log(*args, **kwargs)
        finally:
            module._current_fx_name = current_name

    def defer_log(*args: Any, **kwargs: Any) -> None:
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))  # `loss += term` may follow
        calls[-1].append(partial(log_in_hook, module._current_fx_name, *args, **kwargs))

    module.log = defer_log
    try:
        point = _run_step(driver, evaluate, options, clear_record=calls.clear)
    finally:
        del module.log
        if instance_log:
            module.log = instance_log
    for call in calls[0] if calls else ():
        call()
    return point


def _run_step(driver: Driver, closure: Closure, options: StepOptions, clear_record: Callable[[], None]) -> Point | None:
    """In full batch, clear the framework's record before each call, and make the last call at the accepted point."""
    if isinstance(driver, StochasticDriver):
        return driver.step(closure, options)
    evaluator, parameters = driver.evaluator, driver.parameters
    evaluated: torch.Tensor | None = None  # `parameters.accepted` at the last call, unless that call was a trial

    def evaluate() -> Any:
        nonlocal evaluated
        evaluated = parameters.accepted if parameters.current is parameters.accepted else None
        clear_record()
        return closure()

    point = driver.step(evaluate, options)
    # A check of the objective evaluates the old point between a trial and its acceptance, which swaps the buffers.
    is_recorded = not point or point.evaluation == evaluator.evaluations or evaluated is parameters.accepted
    if not is_recorded and evaluator.remaining_evaluations >= 1:
        rng_states = randomness.get_rng_states(parameters.device)
        evaluator.evaluations += 1
        parameters.clear_gradients()
        with torch.enable_grad():
            evaluate()
        randomness.set_rng_states(parameters.device, rng_states)
    return point
