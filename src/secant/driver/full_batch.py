"""The driver for one objective, which may change between steps without notice."""

from enum import Enum, auto

from torch import Tensor

from secant.driver import clipping
from secant.driver.base import Driver
from secant.driver.edits import ParametersEdited
from secant.driver.monitor import Monitor, compute_scale_factor, has_objective_changed
from secant.evaluation.evaluator import Point
from secant.linalg.parameters import FlatParameters
from secant.solvers import termination
from secant.solvers.base import Outcome, Solver, StepOptions, Trial
from secant.solvers.quasi_newton.output_layer import OutputLayerFit
from secant.state import declare_fields

_OPTION_STOPS = ("tolerance_grad", "tolerance_change", "one_evaluation")  # each step tests these with its own options
_CLAMP_TEST_EVALUATIONS = 3  # before and after the edit, and again within the new bounds


class Validity(Enum):
    """The validity of the loss and gradient that are stored for the accepted point."""

    MEASURED = auto()  # in this step
    ASSUMED = auto()  # from an earlier step, with no sign of a change since
    STALE = auto()  # to be evaluated before the next trial


class FullBatchDriver(Driver):
    checkpoint_fields = Driver.checkpoint_fields | declare_fields("monitor", "output_fit", "confirmation")

    def __init__(
        self, parameters: FlatParameters, solver: Solver, is_network: bool = False, output_fit_delay: int = 1
    ) -> None:
        super().__init__(parameters, is_full_batch=True)
        self.solver, self.monitor = solver, Monitor()
        self._is_network, self.confirmation = is_network, termination.Confirmation(is_network)
        self.output_fit = OutputLayerFit(parameters, is_network, output_fit_delay)
        self._validity = Validity.STALE
        self._before_edit: Point | None = None
        self._undo_move: Tensor | None = None  # back to `_before_edit`, if the edit may be a clamp

    def invalidate_evaluation(self) -> None:
        self.monitor.expects_change = True

    def _handle_edit(self, edit: ParametersEdited, options: StepOptions) -> None:
        if self.evaluator.point:  # a step that detects the edit late has already learned, and both must agree
            self.solver.learn(self.evaluator)
            self._before_edit = self.evaluator.point
        self.evaluator.point, self._undo_move, clamps = None, None, self.environment.edits.clamps
        if clamps and clamps.candidates is not None and edit.undo_move is not None:
            if options.max_iter == 1 or options.max_eval <= _CLAMP_TEST_EVALUATIONS:  # the step is not a whole solve
                clamps.adopt_candidates()
            else:
                self._undo_move = edit.undo_move.clone()

    def _run(self, options: StepOptions, last_iteration: int) -> None:
        evaluator = self.evaluator
        has_ended = self.stop not in ("", "tolerance_change")
        is_stale = has_ended or self.monitor.expects_change or self.environment.replay.is_random or not evaluator.point
        self._validity = Validity.STALE if is_stale else Validity.ASSUMED
        if self.stop == "minimum" and options.tolerance_grad > 0 >= options.tolerance_change:
            self._reset_termination()
        elif self.stop in _OPTION_STOPS:
            self.stop = ""
        if evaluator.point and not is_stale and options.tolerance_grad:
            self._record_stop(termination.check_gradient(evaluator, evaluator.point, options))
        while evaluator.remaining_evaluations:
            if self._validity is Validity.STALE:
                self._evaluate_accepted_point(options)
            elif self.stop or self.iterations >= last_iteration:
                return
            elif not options.lr:  # as at the start of a warm-up schedule
                self.iterations = last_iteration
            elif self.monitor.suspects_clipping and evaluator.remaining_evaluations >= clipping.CHECK_EVALUATIONS:
                self.monitor.clipped_count = 0
                clipping.check_gradient_clipping(evaluator)
            elif self.solver.is_exhausted:
                self._handle_exhaustion(options)
            elif not self.output_fit.is_due:
                self._run_trial(options)
            elif trial := self.output_fit.attempt_fit(evaluator):
                self._restart_solver()
                self._accept_trial(trial, options)
                self.iterations += 1
        if self._validity is Validity.STALE:
            self.invalidate_evaluation()
        if self.environment.replay.is_random and options.max_eval < 2 and options.max_iter and not self.stop:
            self._record_stop(termination.Stop("one_evaluation", f"max_eval is {options.max_eval:g}"))

    def _evaluate_accepted_point(self, options: StepOptions) -> bool:
        """Return whether the stored loss and gradient belonged to another objective."""
        evaluator, old = self.evaluator, self.evaluator.point
        new = evaluator.require_gradient()
        self._accept_statistics(new)
        before, self._before_edit = self._before_edit or old, None
        has_new_mask = before is not None and self.monitor.has_new_mask(evaluator, before, new)
        has_changed = old is None or has_new_mask or has_objective_changed(evaluator, old, new)
        self._validity, self.monitor.expects_change = Validity.MEASURED, has_changed and old is not None
        if has_new_mask:  # the curvature model would move the masked entries
            self.solver.reset_curvature()
        if has_changed:
            self.output_fit.observe_objective(old, new, self.iterations)
            self._reset_termination()
            self.solver.restart(compute_scale_factor(evaluator, old, new) if old else 1.0)
            evaluator.point, evaluator.observed_noise, self.monitor.rejection_count = new, 0.0, 0
        self._record_stop(termination.check_gradient(evaluator, evaluator.point or new, options))
        undo_move, self._undo_move, clamps = self._undo_move, None, self.environment.edits.clamps
        if before and clamps and undo_move is not None and self._is_same_objective(before, new, undo_move):
            clamps.adopt_candidates()
            evaluator.point, self._validity, self.stop = None, Validity.STALE, ""
        return has_changed

    def _is_same_objective(self, before: Point, after: Point, undo_move: Tensor) -> bool:
        """Return whether the point `before` the edit still has its loss.

        If so, a step without new bounds would only repeat the last one. If not, the script is solving a sequence
        of problems, and a wrongly inferred bound would change their results.
        """
        if self.evaluator.remaining_evaluations < _CLAMP_TEST_EVALUATIONS - 1:
            return False
        tolerance = self.evaluator.get_loss_resolution(abs(before.loss) + abs(after.loss))
        return abs(self.evaluator.compute_gradient(undo_move)[0].loss - before.loss) <= tolerance

    def _run_trial(self, options: StepOptions) -> None:
        evaluator = self.evaluator
        trial = self.solver.iterate(evaluator, options)
        if not self.monitor.is_consistent(evaluator, trial) and self._detect_objective_change(options):
            return
        self.monitor.observe_trial(evaluator, trial)
        self.output_fit.observe_trial(trial)
        if trial.outcome is Outcome.ACCEPTED:
            self._accept_trial(trial, options)
        elif trial.point.raised:  # if the accepted point raises too, the fault is in the closure
            self._validity = Validity.STALE
        if trial.outcome is Outcome.ACCEPTED or not self.solver.retry:
            self.iterations += 1
            self.monitor.end_iteration(evaluator)
        assert evaluator.point
        # A trial with the stored loss, to rounding error, shows that the objective is unchanged.
        has_same_loss = abs(trial.point.loss - evaluator.point.loss) <= evaluator.get_loss_noise(evaluator.point.loss)
        is_requested = self.stop == "tolerance_change" or (not self.stop and options.uses_minimum_test)
        if is_requested and (self._validity is Validity.MEASURED or has_same_loss):
            self._confirm_stop("minimum" if self.solver.has_converged(evaluator) else "")

    def _detect_objective_change(self, options: StepOptions) -> bool:
        """Check the stored point after a trial that contradicts it. Without a budget for that, discard the trial."""
        if self._validity is Validity.MEASURED:
            return False
        if not (self.evaluator.remaining_evaluations and self.monitor.can_afford_check):
            self.monitor.expects_change = self.monitor.can_afford_check
            self.solver.discard_trial()
            return False
        has_changed = True
        try:
            has_changed = self._evaluate_accepted_point(options)
        finally:
            if has_changed:
                self.solver.discard_trial()
        self.monitor.check_budget -= not has_changed
        return has_changed

    def _accept_trial(self, trial: Trial, options: StepOptions) -> None:
        evaluator = self.evaluator
        assert evaluator.point
        decrease = evaluator.point.loss - trial.point.loss
        self.parameters.accept(trial.move)
        evaluator.point, self._validity = trial.point, Validity.MEASURED
        self._accept_statistics(trial.point)
        stop = termination.check_gradient(evaluator, trial.point, options)
        self._record_stop(stop or termination.check_change(evaluator, decrease, trial.move, options))

    def _handle_exhaustion(self, options: StepOptions) -> None:
        """End the run for the solver's reason, if the closure reproduces the stored loss."""
        evaluator = self.evaluator
        assert evaluator.point
        if self._validity is not Validity.ASSUMED:
            self._record_stop(termination.check_repeatability(evaluator.point.loss, evaluator.require_gradient().loss))
        elif self._evaluate_accepted_point(options):
            return
        if not self.stop:
            self._confirm_stop(self.solver.get_termination_reason(evaluator))

    def _confirm_stop(self, key: str) -> None:
        def restart_network() -> None:
            self.stop = ""
            self._restart_solver()
            self.output_fit.schedule_attempt()

        self._record_stop(self.confirmation.find_stop(self.evaluator, self.solver, key, restart_network))

    def _record_stop(self, stop: termination.Stop | None) -> None:
        if stop:
            self.stop, self.stop_measurements = stop

    def _reset_termination(self) -> None:
        self.stop, self.confirmation = "", termination.Confirmation(self._is_network, self.evaluator.evaluations)

    def _restart_solver(self) -> None:
        self.solver.reset_curvature()
        self.solver.restart(1.0)
