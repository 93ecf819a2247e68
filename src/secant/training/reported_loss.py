"""The loss that `fit` reports and compares with `target_loss`. It has to be that of the current objective."""

import math
from statistics import fmean

from secant.training.result import COUNTER_COLUMNS, Row
from secant.training.run import Run
from secant.training.validation import NOISE_TOLERANCE


class ReportedLoss:
    """The loss of an iteration, or on mini-batches the mean over a window of one epoch that ends there."""

    def __init__(self, run: Run, objective_may_change: bool) -> None:
        self._run, self._objective_may_change = run, objective_may_change or run.closure.compiled is not None
        self._window = run.closure.data.epoch_length if run.is_stochastic else 1
        self.resumed_iteration = -1  # the last iteration whose loss comes from a checkpoint
        self._verified_iteration = -1
        self._correction: Row = {}  # replaces the history's values for `_verified_iteration`

    @property
    def is_available(self) -> bool:
        """Whether the window of the last iteration is full, and has no loss from before a correction."""
        run = self._run
        start = self._verified_iteration if self._correction and self._verified_iteration < run.iteration else 0
        return not run.is_stochastic or run.iteration >= start + self._window

    def correct_row(self, row: Row) -> Row:
        """Return `row` with the reported loss."""
        iteration = int(row["iteration"])
        if self._correction and self._verified_iteration == iteration:
            return self._correction
        losses = self._run.is_stochastic and self._run.history["loss"][self._get_start(iteration) : iteration + 1]
        return row | {"loss": fmean(losses)} if losses else row

    def _get_start(self, iteration: int) -> int:
        """Return the first iteration of the window. On mini-batches, iteration 0 has no loss."""
        return max(1, iteration + 1 - self._window) if self._run.is_stochastic else iteration

    def adopt_evaluation(self) -> None:
        """Call this after `Run.reevaluate`."""
        self._verified_iteration = self._run.iteration
        self._correction = {name: value for name, value in self._run.build_row().items() if name not in COUNTER_COLUMNS}

    def verify_row(self, row: Row) -> bool:
        """Evaluate the model, which has the weights of `row`, if the objective may have changed. Return whether so."""
        run, iteration = self._run, int(row["iteration"])
        window_start = self._get_start(iteration)
        may_have_changed = self._objective_may_change and run.iteration > 0
        is_from_checkpoint = window_start <= self.resumed_iteration
        if self._verified_iteration == iteration or not (may_have_changed or is_from_checkpoint):
            return False
        self._correction, is_stale = {}, True
        if run.is_stochastic or (not may_have_changed and run.optimizer.driver.environment.replay.is_random):
            mean = run.reduce_terms(run.closure.compute_mean_loss(max(1, iteration + 1 - window_start)))
            if not mean and is_from_checkpoint:  # an iterator cannot be replayed
                mean = {"loss": fmean(run.history["loss"][self.resumed_iteration + 1 : iteration + 1] or [math.nan])}
            # Within the tolerance the history is kept, so that a resumed run reports the same as an uninterrupted one.
            reported = self.correct_row(row)["loss"]
            is_stale = bool(mean) and not math.isclose(mean["loss"], reported, rel_tol=NOISE_TOLERANCE)
        if is_stale and run.is_stochastic:
            self._correction = mean | {"gradient_norm": math.nan}
        elif is_stale:
            run.reevaluate()
            self.adopt_evaluation()
        self._verified_iteration = iteration
        return True
