"""One optimizer step, which leaves the model at an accepted point whatever happens inside it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Self

import torch
from torch import Tensor

from secant.driver.edits import ParametersEdited
from secant.driver.environment import Closure, Environment
from secant.driver.report import Report, Status
from secant.evaluation.errors import StepSkipped
from secant.evaluation.evaluator import Point
from secant.evaluation.graph import GraphEvaluator
from secant.linalg.bounds import BoundTensors
from secant.linalg.parameters import FlatParameters
from secant.solvers.base import StepOptions
from secant.solvers.termination import CONVERGED_STOPS, Stop
from secant.state import Stateful, declare_fields

# A deferred edit check discards up to two evaluations, and the restarted iteration may need two more.
_MIN_BUDGET_FOR_DEFERRED_CHECK = 4


class Driver(Stateful, ABC):
    checkpoint_fields = declare_fields(
        "environment", "solver", "iterations", "stop", "stop_measurements", problem="evaluator"
    )

    def __init__(self, parameters: FlatParameters, is_full_batch: bool = False) -> None:
        self.parameters, self.environment = parameters, Environment(parameters, is_full_batch)
        self.evaluator = GraphEvaluator(parameters, self.environment)
        self.iterations = 0
        self.stop = self.stop_measurements = ""  # the fields of a `Stop`
        self._is_change_announced = self._expects_edit = False

    @property
    def point(self) -> Point | None:
        """The accepted evaluation, also after an exception."""
        return self.evaluator.point

    @property
    def report(self) -> Report:
        loss, norm = (self.point.loss, self.point.norm) if self.point else (math.nan, math.nan)
        status = Status.CONVERGED if self.stop in CONVERGED_STOPS else Status.STALLED if self.stop else Status.RUNNING
        reason = Stop(self.stop, self.stop_measurements).format_message()
        if self.stop and (clamps := self.environment.edits.clamps) and clamps.has_bounds:
            reason += " That is within bounds inferred from the script's edits, which last while it keeps making them."
        return Report(status, reason, loss, norm, self.iterations, self.evaluator.evaluations)

    def announce_change(self) -> None:
        """Treat the next step like one after an edit, on all ranks."""
        self._is_change_announced = True

    def invalidate_evaluation(self) -> None:
        """The objective may have changed. On mini-batches that is always assumed."""

    def copy_counters(self, previous: Self) -> None:
        """Continue the counts of the driver that this one replaces."""
        self.iterations, self.evaluator.evaluations = previous.iterations, previous.evaluator.evaluations

    def set_bounds(self, bounds: Mapping[Tensor, BoundTensors], paused: Collection[Tensor] = ()) -> None:
        """Only the user moves the `paused` tensors."""
        self.parameters.set_bounds(bounds, paused)
        self.environment.edits.discard_clamps()

    def step(self, closure: Closure, limits: StepOptions) -> Point | None:
        """Iterate within `limits`. Return the accepted point, which the model then holds, or None if skipped."""
        evaluator, environment, parameters = self.evaluator, self.environment, self.parameters
        evaluator.remaining_evaluations, first_iteration, was_stopped = limits.max_eval, self.iterations, self.stop
        with torch.no_grad():
            try:
                undo_move = environment.begin_step(closure, self._is_change_announced)
                # On a GPU or several ranks the check for edits costs a transfer, so it joins the first evaluation's.
                checks_first = evaluator.reducer.is_local or self._expects_edit or environment.edits.expects_clamp
                checks_first |= limits.max_eval < _MIN_BUDGET_FOR_DEFERRED_CHECK
                self._is_change_announced = self._expects_edit = False
                last_iteration = first_iteration + limits.max_iter
                while edit := self._run_until_edit(limits, last_iteration, undo_move if checks_first else None):
                    self._expects_edit = True
                    self._handle_edit(edit, limits)
            except BaseException as error:
                self.invalidate_evaluation()
                self._expects_edit = True
                if isinstance(error, StepSkipped):
                    return None
                raise
            finally:
                parameters.write_trial_parameters(None)
                environment.end_step()
            if (point := evaluator.point) and point.evaluation != evaluator.evaluations:  # `grad` is a trial's
                unprojected = point.unprojected_gradient
                parameters.set_gradient(point.gradient if unprojected is None else unprojected)
            has_run = self.iterations > first_iteration or ((was_stopped or self.stop) and limits.max_iter)
            if has_run and environment.edits.probe_script_clamps():
                self.stop = ""
        return point or Point(math.nan, evaluator.position[:0])

    def _run_until_edit(self, limits: StepOptions, last: int, undo_move: Tensor | None) -> ParametersEdited | None:
        try:
            if undo_move is not None:
                self.environment.edits.check_step(undo_move)
            self._run(limits, last)
            self.environment.edits.check_step()
        except ParametersEdited as edit:
            return edit
        return None

    def _accept_statistics(self, point: Point | None, max_momentum: float = 1.0) -> None:
        """Update BatchNorm's running statistics from the evaluation of `point`."""
        if point:
            self.environment.statistics.accept_evaluation(self.evaluator.evaluations - point.evaluation, max_momentum)

    def get_accumulated_gradient(self) -> Tensor:
        """Return the gradient that the closure's backward passes have accumulated so far, averaged over the ranks."""
        gradient = self.parameters.compute_mean_gradient()
        return torch.zeros_like(self.evaluator.position) if gradient is None else gradient

    @abstractmethod
    def _run(self, limits: StepOptions, last: int) -> None:
        """Iterate until `iterations == last`, or until `limits` or the solver end the step."""

    @abstractmethod
    def _handle_edit(self, edit: ParametersEdited, limits: StepOptions) -> None: ...
