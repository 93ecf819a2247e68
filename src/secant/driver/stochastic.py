"""The drivers of the mini-batch optimizers and of the Adam warm-up."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from secant.driver import clamps
from secant.driver.base import Driver
from secant.driver.edits import ParametersEdited
from secant.linalg.parameters import FlatParameters
from secant.solvers.base import StepOptions, StochasticSolver
from secant.solvers.stochastic.adam import Adam
from secant.state import declare_fields


class StochasticDriver(Driver):
    """Each step may have a new objective, so a stored loss is never reused."""

    def __init__(self, parameters: FlatParameters, solver: StochasticSolver) -> None:
        super().__init__(parameters)
        self.solver = solver

    def _run(self, limits: StepOptions, last: int) -> None:
        evaluator, required_evaluations = self.evaluator, min(self.solver.min_evaluation_count, limits.max_eval)
        while self.iterations < last and evaluator.remaining_evaluations >= required_evaluations:
            point, move = self.solver.iterate(evaluator, limits, self.iterations)
            if move is not None:
                self.parameters.accept(move)
            evaluator.point = point
            self.iterations += 1
            self._accept_statistics(point, self.solver.newest_weight)

    def _handle_edit(self, edit: ParametersEdited, limits: StepOptions) -> None:
        self.solver.handle_edit(self.evaluator, edit.norm)


class MiniBatchDriver(StochasticDriver):
    """If the script sets an entry to the same value twice, that value is a bound for the next step.

    The entry ends that step one rounding unit outside the bound, so only another edit renews the bound.
    """

    checkpoint_fields = StochasticDriver.checkpoint_fields | declare_fields(
        last_reset="_last_edited_values", ask_first="_expects_edit", announced="_is_change_announced"
    )

    def __init__(self, parameters: FlatParameters, solver: StochasticSolver) -> None:
        super().__init__(parameters, solver)
        self._last_edited_values: Tensor | None = None  # NaN for entries that were never edited
        self._bound_signs: Tensor | None = None  # in this step: -1 for a lower bound, 1 for an upper one, or 0

    def _handle_edit(self, edit: ParametersEdited, limits: StepOptions) -> None:
        super()._handle_edit(edit, limits)
        parameters, values, undo_move = self.parameters, self.parameters.accepted, edit.undo_move
        if undo_move is None or parameters.is_sharded or self.environment.edits.is_in_closure:
            return
        if not clamps.resembles_clamp(values, undo_move, parameters.local_sizes):
            return
        previous = torch.full_like(values, math.nan) if self._last_edited_values is None else self._last_edited_values
        self._last_edited_values = values.where(undo_move != 0, previous)
        signs = undo_move.sign() * (values == previous)
        if limits.max_iter > 1:  # after a reset, a wrong bound would constrain many iterations
            signs *= clamps.find_evident_clamps(values, undo_move, parameters.local_sizes)
        self._bound_signs = signs if signs.any() else None

    def _run(self, limits: StepOptions, last: int) -> None:
        parameters, signs, self._bound_signs = self.parameters, self._bound_signs, None
        if signs is None:
            return super()._run(limits, last)
        start, first_iteration = parameters.accepted.clone(), self.iterations
        clamps.restrict_box(parameters, start.where(signs < 0, -math.inf), start.where(signs > 0, math.inf))
        try:
            super()._run(limits, last)
        finally:
            parameters.box = parameters.declared_box
        if self.iterations > first_iteration:
            is_active = (parameters.accepted - start) * signs >= 0
            parameters.accept(clamps.get_rounding_unit(start, parameters.epsilon) * signs * is_active)
            self.announce_change()  # the squared norm of so small an edit may underflow


class WarmUp(StochasticDriver):
    """The Adam steps of `fit`, on the parameters and running statistics of the main driver."""

    solver: Adam

    def __init__(self, main: Driver) -> None:
        super().__init__(main.parameters, Adam(main.evaluator))
        self.environment.statistics = main.environment.statistics
        self.evaluator.point = main.point and replace(main.point, evaluation=0)
