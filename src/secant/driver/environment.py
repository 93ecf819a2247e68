"""Runs the closure with the user's precision and the step's random numbers, and tracks its side effects."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from secant.driver.edits import EditDetector
from secant.driver.randomness import RandomReplay
from secant.driver.running_statistics import RunningStatistics
from secant.linalg.parameters import FlatParameters
from secant.state import Stateful, declare_fields

Closure = Callable[[], Any]


class UserPrecision:
    """Confines autocast and TF32 to the closure. They would round the solver's products to 3 digits."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self._has_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        self._backend = torch.backends.cuda.matmul if device_type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        self._precision = self._backend.fp32_precision
        self._is_reduced = self._precision not in ("ieee", "none")
        if self._is_reduced:  # a value that the backend inherits from a global setting is restored as "none"
            self._backend.fp32_precision = "none"
            self._precision = "none" if self._backend.fp32_precision == self._precision else self._precision

    def suspend(self) -> None:
        if self._has_autocast:
            torch.set_autocast_enabled(self._device_type, False)
        if self._is_reduced:
            self._backend.fp32_precision = "ieee"

    def resume(self) -> None:
        torch.clear_autocast_cache()  # it holds casts of weights that have changed since
        if self._has_autocast:
            torch.set_autocast_enabled(self._device_type, True)
        if self._is_reduced:
            self._backend.fp32_precision = self._precision


class Environment(Stateful):
    """Implements the evaluator's `ClosureCaller`."""

    checkpoint_fields = declare_fields("replay", "edits", "statistics")

    def __init__(self, parameters: FlatParameters, is_full_batch: bool) -> None:
        self._parameters, self._is_distributed = parameters, parameters.reducer.rank_count > 1
        self.replay, self.edits = RandomReplay(parameters.device), EditDetector(parameters, is_full_batch)
        self.statistics = RunningStatistics(parameters.reducer, is_full_batch)
        self.needs_repeat = False
        self._closure: Closure | None = None

    def begin_step(self, closure: Closure, announced: bool) -> Tensor:
        """Accept the model's weights, and return the move back to the previous ones."""
        self._closure, self._precision = closure, UserPrecision(self._parameters.device.type)
        self._precision.suspend()
        self.replay.begin_step()
        return self.edits.begin_step(announced)

    def end_step(self) -> None:
        self._closure = None  # it may reference a graph or a batch
        self.statistics.end_step()
        self._precision.resume()

    def call_closure(self, context: contextlib.AbstractContextManager[object]) -> Any:
        assert self._closure is not None
        parameters, statistics = self._parameters, self.statistics
        is_accepted_point, has_layers = parameters.current is parameters.accepted, statistics.may_have_layers
        recording = statistics.record_evaluation() if has_layers else contextlib.nullcontext()
        self.replay.begin_call(is_accepted_point)
        self.edits.begin_call()
        self._precision.resume()
        try:
            with recording, torch.enable_grad(), parameters.create_evaluation_context(), context:
                returned = self._closure()
        finally:
            self._precision.suspend()
            self.replay.end_call()
        self.needs_repeat = self.edits.end_call(is_accepted_point) or (has_layers and statistics.needs_repeat)
        return returned

    def get_local_sums(self) -> list[Tensor]:
        flags = [torch.tensor(self.replay.is_random, device="cpu")] if self._is_distributed else []
        return [*flags, *self.edits.get_local_sums()]

    def receive_totals(self, totals: Sequence[Any]) -> None:
        if self._is_distributed:
            self.replay.is_random, totals = bool(totals[0]), totals[1:]
        self.edits.receive_totals(totals)
