"""Validation for early stopping, and the weights with the lowest validation loss."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from secant.driver import randomness
from secant.torch_internals import get_version
from secant.training.loss import disable_backward_sync, unpack_loss
from secant.training.result import Row, Weights, load_weights
from secant.training.run import Run

NOISE_TOLERANCE = 0.2  # relative; an epoch's mean lags the current loss, so a closer match cannot be expected
_ROUNDING_TOLERANCE = 1e-6  # relative; about ten times the epsilon of float32
_MAX_PENDING = 3  # candidates, each a copy of the weights; checking the best then adds a third to the validations


class Candidate(NamedTuple):
    row: Row
    weights: Weights
    rng_states: randomness.RngStates  # at the start of its validation


class Validation:
    def __init__(self, function: Callable[[], Any], run: Run, interval: int) -> None:
        self._function, self._run, self._interval = function, run, interval
        self._model, self._device = run.closure.model, run.closure.device
        self._parameters = run.optimizer.get_parameters()
        self.best: Candidate | None = None
        self.stagnant_count = 0  # validations since `best`
        self._is_stale = False  # whether `function` may have changed since it evaluated `best`
        self._pending: list[Candidate] = []  # those that were compared with a stale `best`

    def list_tensors(self) -> list[Tensor]:
        return [*self._parameters, *self._model.buffers()]

    def validate_if_due(self, row: Row) -> None:
        """Idle iterations add no evaluations, and do not validate the same weights again."""
        evaluations = self._run.history.get("evaluations", [])[-self._interval :]
        if row["iteration"] % self._interval == 0 and evaluations[:1] != [row["evaluations"]]:
            self.validate_row(row)
        if row["iteration"] <= self._run.adam_steps:  # the warm-up does not count toward `patience`
            self.stagnant_count = 0

    def validate_row(self, row: Row) -> None:
        """Set `row["validation"]` for the model's weights, and update `best`."""
        rng_states = randomness.get_rng_states(self._device)
        row["validation"] = self._compute_loss()
        self.stagnant_count += 1
        if row["validation"] < (self.best.row["validation"] if self.best else math.inf):
            self.best = self._create_candidate(row, rng_states)
            self.stagnant_count, self._is_stale, self._pending = 0, False, []
        elif self._is_stale:
            self._pending.append(self._create_candidate(row, rng_states))
            if len(self._pending) >= _MAX_PENDING:
                self.revalidate_best(row)

    @contextlib.contextmanager
    def track_changes(self) -> Iterator[None]:
        """Copy the buffers that this block writes to all candidates: they define the objective, unlike weights."""
        owners = (module for module in self._model.modules() if not hasattr(module, "track_running_stats"))
        versions = {buffer: get_version(buffer) for module in owners for buffer in module.buffers(recurse=False)}
        self._is_stale = True
        yield
        if written := {buffer for buffer, version in versions.items() if get_version(buffer) != version}:
            for candidate in filter(None, [self.best, *self._pending]):
                load_weights([(value, tensor) for tensor, value in candidate.weights if tensor in written])

    def revalidate_best(self, row: Row, is_resumed: bool = False) -> None:
        """Validate a stale `best` again. If its loss has changed, select among it and the later candidates."""
        if not (self.best and (self._is_stale or is_resumed)):
            return
        best, old_loss = self.best, self.best.row["validation"]
        current = self._create_candidate(row, randomness.get_rng_states(self._device))
        try:
            if not math.isclose(new_loss := self._revalidate_candidate(best), old_loss, rel_tol=_ROUNDING_TOLERANCE):
                others = [*(other for other in self._pending if other.row["iteration"] < row["iteration"]), current]
                lowest_loss = math.inf if math.isnan(new_loss) else new_loss
                for candidate in others:
                    if (loss := self._revalidate_candidate(candidate)) < lowest_loss:
                        self.best, lowest_loss = candidate, loss
                if is_resumed or self.best is not best or not math.isclose(new_loss, old_loss, rel_tol=NOISE_TOLERANCE):
                    self.stagnant_count = 0
        finally:
            load_weights(current.weights)
            randomness.set_rng_states(self._device, current.rng_states)
        self._is_stale, self._pending = False, []

    def _revalidate_candidate(self, candidate: Candidate) -> float:
        load_weights(candidate.weights)
        randomness.set_rng_states(self._device, candidate.rng_states)
        candidate.row["validation"] = self._compute_loss()
        return candidate.row["validation"]

    def _create_candidate(self, row: Row, rng_states: randomness.RngStates) -> Candidate:
        return Candidate(dict(row), [(tensor, tensor.detach().clone()) for tensor in self.list_tensors()], rng_states)

    def _compute_loss(self) -> float:
        with disable_backward_sync(self._model), contextlib.ExitStack() as stack:
            for module in self._model.modules():
                stack.callback(setattr, module, "training", module.training)
            self._model.eval()
            value = unpack_loss(self._function())[0]
        if value is None or (isinstance(value, Tensor) and value.numel() != 1):
            raise ValueError("validation must return one number, where lower is better.")
        (loss,) = self._run.reducer.reduce_mean(float(value.detach() if isinstance(value, Tensor) else value))
        if self.best is None and not loss < math.inf:
            raise ValueError(f"validation returned {loss} for the starting weights. Check its data.")
        return loss
