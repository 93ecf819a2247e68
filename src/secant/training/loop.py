"""The loop of `fit`: the callback, validation, resampling and checkpoints between iterations, and termination."""

import contextlib
import math
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from secant.driver.report import Status
from secant.training.checkpoint_file import CheckpointFile
from secant.training.reported_loss import ReportedLoss
from secant.training.resampling import Resampling
from secant.training.result import RESERVED_COLUMNS, Result, Row, Termination, load_weights
from secant.training.run import Run
from secant.training.signals import defer_signals
from secant.training.validation import NOISE_TOLERANCE, Validation


@dataclass
class TrainingLoop:
    run: Run
    validation: Validation | None
    resampling: Resampling | None
    callback: Callable[[Row], object] | None
    file: CheckpointFile | None
    # Limits that were not given are infinite.
    max_iter: float
    max_eval: float
    max_seconds: float
    target_loss: float
    patience: float

    def __post_init__(self) -> None:
        reducer, self._is_stop_requested = self.run.reducer, False
        self._signals: set[int] = set()
        # A callback, a timeout or a save can concern one rank alone. Without them, the ranks need no collective.
        self._has_callback, has_timeout = reducer.reduce_any(self.callback is not None, self.max_seconds < math.inf)
        self._reduces_flags = self._has_callback or has_timeout or self.file is not None
        objective_may_change = self._has_callback or self.resampling is not None
        self._reported_loss = ReportedLoss(self.run, objective_may_change)
        self._usable_evaluations = self.max_eval
        if objective_may_change and not self.run.is_stochastic:  # the final checks count toward max_eval
            self._usable_evaluations -= 1 + bool(self.validation) + bool(self.resampling) * (1 + self._has_callback)

    def train(self, progress_bar: "tqdm[Any]") -> Result:
        run = self.run
        self._start(progress_bar)
        with defer_signals(self._signals, include_sigterm=self.file is not None):
            try:
                while not (termination := self._prepare_iteration()):
                    previous_loss = run.loss
                    if run.iterate(self._usable_evaluations - run.closure.evaluation_count):
                        self._report_row(self._record_row(), progress_bar)
                    if self.resampling and run.loss > previous_loss:  # no step raises the loss of a fixed objective
                        self.resampling.reset_lowest_loss()
            except BaseException as error:
                if self._signals and isinstance(error, Exception):  # the signal may have killed a loader's workers
                    raise self._handle_abort(KeyboardInterrupt()) from error
                self._handle_abort(error)
                raise
            try:
                if self.file:
                    self.file.save()
            except Exception as error:
                error.result = self._finish(termination)  # type: ignore[attr-defined]
                error.add_note("Training has ended, and only the last save failed. This error's `result` has the run.")
                raise
            if self._signals:
                raise self._handle_abort(KeyboardInterrupt())
        return self._finish(termination)

    def _start(self, progress_bar: "tqdm[Any]") -> None:
        run = self.run
        is_resumed = self.file and self.file.resume()
        if self.resampling:
            self.resampling.draw_initial_points()
        run.closure.data.update_weights()
        if self.file and is_resumed:
            self._reported_loss.resumed_iteration = run.iteration + run.pending_idle_count
            if not progress_bar.disable:
                progress_bar.write(f"Resuming {self.file.path} from iteration {run.iteration:,}. Delete it to restart.")
            if self.validation:
                self.validation.revalidate_best(run.build_row(), is_resumed=True)
        else:
            run.start()
            self._record_row()
        progress_bar.update(run.iteration)

    def _handle_abort(self, error: BaseException) -> BaseException:
        """Save the run, and attach its result to a `KeyboardInterrupt`. The other ranks may not join a collective."""
        if isinstance(error, KeyboardInterrupt):
            row = self.run.build_row(reduce_terms=False)
            error.result = self._build_result((Status.INTERRUPTED, "Ctrl-C ended the run."), row)  # type: ignore[attr-defined]
        try:
            if self.file and self.run.reducer.rank_count == 1:
                self.file.save()
        except OSError as save_error:
            error.add_note(f"Saving the checkpoint failed too: {save_error}")
        return error

    def _record_row(self) -> Row:
        row = self.run.build_row()
        try:
            if self.validation:
                self.validation.validate_if_due(row)
        finally:
            self.run.history.append(row)
        return row

    def _report_row(self, row: Row, progress_bar: "tqdm[Any]") -> None:
        progress_bar.set_postfix_str(f"loss {row['loss']:.4g}", refresh=False)
        progress_bar.update()
        if self._has_callback:
            with self._allow_objective_change():
                value = None if self.callback is None else self.callback(row)
                # Only a boolean stops the run: a lambda may return the tensor that it has modified.
                is_boolean = isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool")
                self._is_stop_requested = is_boolean and bool(value)

    @contextlib.contextmanager
    def _allow_objective_change(self) -> Iterator[None]:
        with self.validation.track_changes() if self.validation else contextlib.nullcontext():
            yield
        self.run.closure.data.update_weights()
        if self.run.closure.compiled:
            self.run.closure.compiled.schedule_check()

    def _prepare_iteration(self) -> Termination | None:
        """Save, resample and load the next batch as needed. Return the reason to stop, if there is one."""
        run, validation = self.run, self.validation
        flags = [self._is_stop_requested, run.seconds >= self.max_seconds, bool(self.file and self.file.is_due)]
        flags += [bool(self._signals), signal.SIGTERM in self._signals]
        flags = run.reducer.reduce_any(*flags) if self._reduces_flags else flags
        is_stop_requested, is_timeout, is_save_due, is_interrupted, has_sigterm = flags
        if has_sigterm:
            self._signals.add(signal.SIGTERM)
        if self.file and (is_save_due or (is_interrupted and run.reducer.rank_count > 1)):
            self.file.save_or_warn()
        if is_interrupted:
            raise KeyboardInterrupt
        if is_stop_requested:
            return Status.CALLBACK, "The callback returned True."
        if validation and validation.stagnant_count >= self.patience:
            validation.revalidate_best(run.build_row())
            if validation.stagnant_count:
                return Status.EARLY_STOPPING, f"The last patience={self.patience} validations found no lower loss."
        if self.resampling and (termination := self._resample_if_due(self.resampling, is_timeout)):
            return termination
        if (termination := self._check_convergence()) and self._reported_loss.verify_row(run.build_row()):
            termination = self._check_convergence()
        if termination := termination or self._check_budget(is_timeout):
            return termination
        return None if run.closure.data.begin_step() else (Status.MAX_EPOCHS, "The last epoch has ended.")

    def _check_budget(self, is_timeout: bool) -> Termination | None:
        run = self.run
        evaluation_count = max(run.closure.evaluation_count, run.iteration)
        for status, limit, is_reached in (
            (Status.MAX_ITER, self.max_iter, run.iteration >= self.max_iter),
            (Status.MAX_EVAL, self.max_eval, evaluation_count >= self._usable_evaluations),
            (Status.MAX_SECONDS, self.max_seconds, is_timeout),
        ):
            if is_reached:
                return status, f"The run has reached {status}={limit}. Raise it to train further."
        return None

    def _check_convergence(self) -> Termination | None:
        if self.target_loss > -math.inf and self._reported_loss.is_available and not self._has_used_points:
            row = self._reported_loss.correct_row(self.run.build_row(reduce_terms=False))
            if row["loss"] <= self.target_loss:
                return Status.TARGET_LOSS, f"The loss {row['loss']:g} has reached target_loss={self.target_loss:g}."
        return self.run.termination

    @property
    def _has_used_points(self) -> bool:
        """Whether the model has been trained on the current points of `resample`, which biases their loss."""
        return self.resampling is not None and self.run.iteration > self.resampling.draw_iteration

    def _resample_if_due(self, resampling: Resampling, is_timeout: bool) -> Termination | None:
        run, trained_loss, has_terminated = self.run, self.run.loss, bool(self.run.termination)
        can_continue = not (run.pending_idle_count or self._check_budget(is_timeout))
        is_due = can_continue and resampling.is_due(run, self.target_loss)
        if not (self._has_used_points and (has_terminated or is_due)):
            return None
        if self._has_callback:  # do not attribute the callback's changes to the new points
            run.reevaluate()
            if run.loss > trained_loss + NOISE_TOLERANCE * abs(trained_loss):
                resampling.reset_lowest_loss()
                has_terminated = False
            trained_loss = run.loss
        with self._allow_objective_change():
            resampling.draw_points()
        run.evaluate_new_points()
        run.history.set_last("fresh_loss", run.loss)
        self._reported_loss.adopt_evaluation()
        is_gap_small = resampling.update_period(run, trained_loss)
        if termination := self._check_convergence():
            return termination
        if has_terminated and is_gap_small:
            return Status.STALLED, "The optimizer has terminated on its points, and new points give a similar loss."
        if resampling.is_stagnant:
            return Status.STALLED, "The loss on new points has stopped falling. More points, or float64, may lower it."
        return None

    def _finish(self, termination: Termination) -> Result:
        row, validation, (status, reason) = self.run.build_row(), self.validation, termination
        if validation:
            if math.isnan(self.run.history.get("validation", [math.nan])[-1]):
                validation.validate_row(row)
                self.run.history.set_last("validation", row["validation"])
            validation.revalidate_best(row)
            if validation.best and validation.best.row["iteration"] < self.run.iteration:
                row = validation.best.row
                load_weights(validation.best.weights)
                reason += f" The model has the weights of iteration {row['iteration']} (lowest validation loss)."
        if self.resampling and self._has_used_points:
            with self._allow_objective_change():
                self.resampling.draw_points()
        self._reported_loss.verify_row(row)
        return self._build_result((status, reason), row)

    def _build_result(self, termination: Termination, row: Row) -> Result:
        run, best, row = self.run, self.validation and self.validation.best, self._reported_loss.correct_row(row)
        return Result(
            *termination,
            loss=row["loss"],
            gradient_norm=row["gradient_norm"],
            iterations=run.iteration,
            evaluations=run.closure.evaluation_count,
            seconds=run.seconds,
            terms={name: value for name, value in row.items() if name not in RESERVED_COLUMNS},
            best_iteration=int(best.row["iteration"]) if best else None,
            history=run.history,
            optimizer=run.optimizer,
            best_weights=best.weights if best else [],
        )
