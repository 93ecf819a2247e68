"""Detects that the user's code has modified the parameters, between steps or inside the closure."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from secant.driver.clamps import Clamps, resembles_clamp
from secant.linalg.parameters import FlatParameters
from secant.state import Stateful, declare_fields

# A check for an edit in the closure is a pass over the parameters. It follows the first calls, then one per interval.
_INITIAL_CHECK_COUNT, _CHECK_INTERVAL = 3, 16


class ParametersEdited(Exception):
    """`undo_move` leads back to the previous parameters. It is None if a trial has already overwritten it."""

    def __init__(self, norm: float, undo_move: Tensor | None) -> None:
        self.norm, self.undo_move = norm, undo_move


class EditDetector(Stateful):
    """Compares values, because writes through `.data` leave a tensor's version unchanged. Edits go on to `clamps`."""

    checkpoint_fields = declare_fields(calls="call_count", closure_edits="is_in_closure")

    def __init__(self, parameters: FlatParameters, is_full_batch: bool) -> None:
        self._parameters, self._infers_script_bounds = parameters, is_full_batch and not parameters.is_sharded
        self.clamps: Clamps | None = None  # allocated on demand
        self.call_count = 0
        self.is_in_closure = self._is_announced = False  # the first stays True once the closure has made an edit
        # This rank's terms of the sums that await reduction, for the last call and for the start of the step.
        self._call_terms: list[Tensor] = []
        self._step_terms: list[Tensor] = []

    def begin_step(self, is_announced: bool) -> Tensor:
        parameters = self._parameters
        undo_move = parameters.adopt_model_parameters()
        square = undo_move.dot(undo_move) if parameters.reducer.contributes_entries else undo_move.new_zeros(())
        # An exception may have left the previous step unchecked. A single rank may have announced a change.
        square, self._is_announced = sum(self._step_terms[:1], square), self._is_announced or is_announced
        self._step_terms = [square, torch.full_like(square, self._is_announced), *parameters.compute_weight_checksums()]
        if self.is_in_closure and not self.clamps:
            self._get_clamps().update_box()
        return undo_move

    def check_step(self, undo_move: Tensor | None = None) -> None:
        """Raise `ParametersEdited` if the step began at new weights, unless `receive_totals` has checked that."""
        if self._step_terms:
            self._check_step_totals(self._parameters.reducer.reduce_sums((), self._step_terms), undo_move)

    def _check_step_totals(self, totals: Sequence[Any], undo_move: Tensor | None) -> None:
        square, announced_count, *checksums = totals
        self._step_terms, self._is_announced, have_bounds_changed = [], False, False
        if checksums and len(set(checksums[0])) > 1:
            raise RuntimeError(
                "The ranks of process_group hold different weights. Wrap the model in DistributedDataParallel, and "
                "make each edit on all ranks. For independent runs, pass process_group=False."
            )
        if undo_move is not None and self._infers_script_bounds and not self.is_in_closure:
            values = self._parameters.accepted
            if self.expects_clamp or (square and resembles_clamp(values, undo_move, self._parameters.local_sizes)):
                have_bounds_changed = self._get_clamps().observe_script_edit(values, undo_move)
        if square or announced_count or have_bounds_changed:
            raise ParametersEdited(math.sqrt(square), undo_move)

    def begin_call(self) -> None:
        if self.is_in_closure:
            self._get_clamps().write_probe(is_in_closure=True)

    def end_call(self, is_accepted_point: bool) -> bool:
        """Return whether the closure has moved the parameters, which then become the evaluated point."""
        parameters = self._parameters
        self.call_count += 1
        if self.is_in_closure:
            undo_move = parameters.compute_external_edit()
            if has_moved := bool(undo_move.any()):
                parameters.adopt_external_edit(undo_move)
            self._get_clamps().observe_closure_edit(parameters.current, undo_move)
            return has_moved
        is_due = is_accepted_point or self.call_count <= _INITIAL_CHECK_COUNT or not self.call_count % _CHECK_INTERVAL
        if is_due and not parameters.is_sharded:
            undo_move = parameters.compute_external_edit()
            self._call_terms = [undo_move.dot(undo_move)]
        return False

    def get_local_sums(self) -> list[Tensor]:
        return [*self._call_terms, *self._step_terms]

    def receive_totals(self, totals: Sequence[Any]) -> None:
        call_term_count, self._call_terms = len(self._call_terms), []
        if self._step_terms:
            self._check_step_totals(totals[call_term_count:], None)
        if call_term_count and totals[0] > 0:
            self.is_in_closure = True
            self._get_clamps().update_box()  # with a box, solvers form their pairs from the move that was evaluated
            self._parameters.invalidate_written()
            raise ParametersEdited(0.0, None)

    def _get_clamps(self) -> Clamps:
        self.clamps = self.clamps or Clamps(self._parameters)
        return self.clamps

    def discard_clamps(self) -> None:
        self.clamps = None

    @property
    def expects_clamp(self) -> bool:
        return self.clamps is not None and not self.is_in_closure and self.clamps.expects_edit

    def probe_script_clamps(self) -> bool:
        """Prepare the next step's test of the inferred bounds. Return whether an active one is unconfirmed."""
        return self.clamps is not None and not self.is_in_closure and self.clamps.write_probe(is_in_closure=False)
