"""Quasi-Newton iterations, and Gauss-Newton iterations wherever those gain more for their cost.

A gain is a decrease of log(loss), and a rate is a gain per cost. Costs are in quasi-Newton iterations, from the cost
model. Under quasi-Newton steps the loss falls about as a power of the cost, so while they are suspended their rate is
assumed to decay as 1/cost.
"""

import math
from dataclasses import replace
from typing import Any

from secant.evaluation.evaluator import Evaluator
from secant.jacobian.cost_model import TYPICAL_RANK, estimate_relative_cost
from secant.jacobian.solver_selection import estimate_cholesky_cost, select_solver
from secant.jacobian.terms import MAX_CURVE_FIT_SIZE, UnsupportedLossError
from secant.solvers.base import Outcome, Solver, StepOptions, Trial
from secant.solvers.gauss_newton.curve_fit import is_curve_fit
from secant.solvers.gauss_newton.solver import GaussNewtonSolver
from secant.solvers.quasi_newton.solver import QuasiNewtonSolver
from secant.state import declare_fields

# The first probe of Gauss-Newton comes after the cost of this many of its iterations. It rarely wins on ReLU networks.
_FIRST_PROBE_DELAY, _NONSMOOTH_PROBE_DELAY = 10.0, 60.0
# Before a first probe that comes this early, steps have no preconditioner: it raises the Jacobian's numerical rank.
_EARLY_PROBE_COST = 300.0
_PROBE_ITERATIONS = 4  # the damping takes a few iterations to adapt
_PROBE_RATE_INCREMENT = 0.1  # the relative rate that each further iteration of a probe must reach
_MIN_RELATIVE_RATE = 0.4  # Gauss-Newton's lead grows during a run, so it continues below the other's rate
_LARGE_GAIN = 0.04  # per iteration; smaller gains show residuals that stay large, where that lead does not grow
_MAX_WASTED_FRACTION = 0.07  # of the run's cost, for failed probes
_MAX_UNOPPOSED_ITERATIONS = 100  # with small gains, while the quasi-Newton rate is unknown
_BACKOFF, _UNSUPPORTED_BACKOFF, _MIN_BACKOFF = 1.5, 2.0, 100.0  # the next probe is at this multiple of the cost so far
_GAUSS_NEWTON_DECAY = 0.75  # of its running sums, which then span about one probe
_QUASI_NEWTON_WINDOW = 1 / 6  # of the run, which its running sums span
_MAX_GAIN = math.log(100)  # the last step to an exact fit would otherwise outweigh all others
_MIN_EVALUATIONS = 5  # that `max_eval` must leave for a Gauss-Newton iteration
_TYPICAL_EVALUATIONS = 8  # of a Gauss-Newton iteration on a network
_MAX_PASSES_PER_COST = 0.5  # for a Jacobian: an iteration takes about five, so that is a tenth of the run's cost


class HybridSolver(Solver):
    checkpoint_fields = declare_fields(
        "quasi_newton",
        "gauss_newton",
        "surcharge",
        "reason",
        "step_counts",
        clock="total_cost",
        due="next_probe",
        surveyed="is_supported",
        streak="phase_iteration",
        gain="recent_gain",
        cost="recent_cost",
        rate="suspended_rate",
        since="suspended_at",
        wasted="wasted_cost",
        constant="loss_offset",
    )

    def __init__(self, quasi_newton: QuasiNewtonSolver, gauss_newton: GaussNewtonSolver, history_size: int) -> None:
        self.quasi_newton, self.gauss_newton, self._history_size = quasi_newton, gauss_newton, history_size
        self.step_counts = {"quasi-Newton": 0, "Gauss-Newton": 0}  # accepted steps
        self.total_cost = 0.0
        self.surcharge = 0.0  # what Gauss-Newton iterations have cost, beyond one each
        self.wasted_cost = 0.0  # what they have cost beyond quasi-Newton iterations with the same gain
        self.next_probe = 0.0  # the `total_cost` at which to analyze the loss, or to probe Gauss-Newton
        self.is_supported = False  # whether the last analysis found a loss that Gauss-Newton supports
        self.phase_iteration = 0  # the number of the next Gauss-Newton iteration of this phase, or 0 if suspended
        self.recent_gain = self.recent_cost = 0.0  # running sums of the active method
        self.suspended_rate = self.suspended_at = 0.0  # the quasi-Newton rate, and the `total_cost` of its measurement
        self.loss_offset = 0.0  # the loss without its squares
        self.reason = "the loss has not been read yet"  # why the other method is suspended

    def set_state(self, snapshot: dict[str, Any]) -> None:
        """`Auto` also resumes the checkpoints of `QuasiNewton`."""
        super().set_state(snapshot if "quasi_newton" in snapshot else {"quasi_newton": snapshot})

    @property
    def is_gauss_newton_active(self) -> bool:
        return self.phase_iteration > 0

    def describe_steps(self) -> str:
        """Return which method is running, why the other is not, and how many steps each has taken."""
        other, active = self.step_counts if self.is_gauss_newton_active else reversed(self.step_counts)
        counts = " and ".join(f"{count:,} {name}" for name, count in self.step_counts.items())
        return f"The steps are {active}, not {other}: {self.reason}. It has taken {counts} steps."

    @property
    def retry(self) -> bool:  # type: ignore[override]
        return self.quasi_newton.retry or self.is_gauss_newton_active

    def iterate(self, evaluator: Evaluator, options: StepOptions) -> Trial:
        is_affordable = evaluator.remaining_evaluations >= _MIN_EVALUATIONS
        has_ended = self.quasi_newton.is_exhausted or (
            self._confirms_minimum(evaluator) and self.quasi_newton.has_converged(evaluator)
        )
        self.is_supported &= is_affordable or not has_ended
        try:
            if (has_ended or self.total_cost >= self.next_probe) and is_affordable and not self.is_gauss_newton_active:
                self._start_probe(evaluator, has_ended)
            if self.is_gauss_newton_active and is_affordable:
                return self._iterate_gauss_newton(evaluator, options)
        except UnsupportedLossError as error:
            self.is_supported = False
            self._suspend_gauss_newton(str(error), _UNSUPPORTED_BACKOFF * self.total_cost + _MIN_BACKOFF)
        if self.is_gauss_newton_active:
            self._suspend_gauss_newton("max_eval leaves too few evaluations for it", self.total_cost)
        if self.quasi_newton.is_exhausted or not evaluator.remaining_evaluations:
            return Trial(Outcome.INVALID, evaluator.create_undefined_point(), evaluator.position[:0])
        return self._iterate_quasi_newton(evaluator, options)

    def _start_probe(self, evaluator: Evaluator, has_ended: bool) -> None:
        """Activate Gauss-Newton, unless a new analysis of the loss schedules its first probe later."""
        if not self.total_cost and not self.next_probe and is_curve_fit(evaluator.shapes):
            self.is_supported = True  # until its first iteration raises
        if not self.is_supported:
            point, summary, shape = evaluator.estimate_costs()
            choice = select_solver(shape, TYPICAL_RANK, self.gauss_newton.memory_budget)
            solver_cost = choice.cost + estimate_cholesky_cost(choice.size)
            cost = estimate_relative_cost(
                summary, solver_cost, _TYPICAL_EVALUATIONS, evaluator.position, self._history_size
            )
            self.is_supported, self.loss_offset = True, point.loss - summary.sum_of_squares
            self.next_probe = cost * (_NONSMOOTH_PROBE_DELAY if summary.is_nonsmooth else _FIRST_PROBE_DELAY)
            if not summary.is_nonsmooth and self.next_probe < _EARLY_PROBE_COST:
                self.quasi_newton.memory.postpone_preconditioner(round(self.next_probe - self.total_cost))
            cause = (
                "the loss has kinks, as from ReLU" if summary.is_nonsmooth else "early quasi-Newton steps gain as much"
            )
            self.reason = f"{cause}, and an iteration costs about {cost:.0f} quasi-Newton ones"
            if self.total_cost < self.next_probe and not has_ended:
                return
        self.suspended_rate = self.recent_gain / self.recent_cost if self.recent_cost and not has_ended else 0.0
        self.suspended_at, self.phase_iteration, self.recent_gain, self.recent_cost = self.total_cost, 1, 0.0, 0.0
        self.reason = "Gauss-Newton is being probed"

    def _iterate_quasi_newton(self, evaluator: Evaluator, options: StepOptions) -> Trial:
        assert evaluator.point
        initial_loss, first_evaluation = evaluator.point.loss, evaluator.evaluations
        trial = self.quasi_newton.iterate(evaluator, options)
        self.gauss_newton.invalidate_gap()
        self.total_cost += (cost := evaluator.evaluations - first_evaluation)
        self._record_gain(initial_loss, trial, cost, 1 - 1 / (2 + _QUASI_NEWTON_WINDOW * self.total_cost))
        self.step_counts["quasi-Newton"] += trial.outcome is Outcome.ACCEPTED
        return trial

    def _iterate_gauss_newton(self, evaluator: Evaluator, options: StepOptions) -> Trial:
        max_passes = max(MAX_CURVE_FIT_SIZE + 1, _MAX_PASSES_PER_COST * self.total_cost)
        # `lr` sizes the very first trial only.
        record = self.gauss_newton.run_iteration(evaluator, replace(options, lr=1.0), max_passes)
        trial, initial_loss, summary, solver_cost, evaluation_count = record
        cost = estimate_relative_cost(summary, solver_cost, evaluation_count, evaluator.position, self._history_size)
        self.total_cost += cost
        if not self.gauss_newton.is_loss_stale:
            self.loss_offset = initial_loss - summary.sum_of_squares
            self._compare_rates(self._record_gain(initial_loss, trial, cost, _GAUSS_NEWTON_DECAY), cost)
        is_accepted = trial.outcome is Outcome.ACCEPTED
        self.surcharge += max(0.0, cost - is_accepted)
        self.step_counts["Gauss-Newton"] += is_accepted
        if is_accepted:
            self.quasi_newton.learn(evaluator)
            self.quasi_newton.restart(1.0)
        return trial

    def _record_gain(self, initial_loss: float, trial: Trial, cost: float, decay: float) -> float:
        """Add the gain of `trial` to the running sums, and return it."""
        gain, decrease = 0.0, initial_loss - trial.point.loss
        if trial.outcome is Outcome.ACCEPTED and decrease > 0:
            remainder = abs(trial.point.loss - self.loss_offset)
            gain = min(math.log1p(decrease / remainder), _MAX_GAIN) if remainder else _MAX_GAIN
        self.recent_gain, self.recent_cost = decay * self.recent_gain + gain, decay * self.recent_cost + cost
        return gain

    def _compare_rates(self, gain: float, cost: float) -> None:
        """Continue with Gauss-Newton, or suspend it until `wasted_cost / total_cost <= _MAX_WASTED_FRACTION`."""
        other_rate, backoff = self.suspended_rate * self.suspended_at / self.total_cost, _BACKOFF * self.total_cost
        self.wasted_cost = max(0.0, self.wasted_cost + cost - gain / other_rate) if other_rate else 0.0
        relative_rate = self.recent_gain / self.recent_cost / other_rate if other_rate else math.inf
        has_small_gains = self.recent_gain * (1 - _GAUSS_NEWTON_DECAY) <= _LARGE_GAIN
        required_rate = 1.0 if has_small_gains else _MIN_RELATIVE_RATE
        if self.phase_iteration < _PROBE_ITERATIONS:
            required_rate = _PROBE_RATE_INCREMENT * (self.phase_iteration - 1)
        if self.gauss_newton.is_exhausted:
            self._suspend_gauss_newton("none of its steps lowers the loss", backoff + _MIN_BACKOFF)
        elif not other_rate and self.phase_iteration > _MAX_UNOPPOSED_ITERATIONS and has_small_gains:
            self._suspend_gauss_newton("its gains have become small", backoff)
        elif relative_rate < required_rate:
            reason = f"it gained {relative_rate:.2g} times as much as quasi-Newton steps for its cost"
            self._suspend_gauss_newton(reason, max(backoff, self.wasted_cost / _MAX_WASTED_FRACTION))
        else:
            self.phase_iteration += 1
            if self.phase_iteration > _PROBE_ITERATIONS:
                self.reason = f"Gauss-Newton gains {'more' if relative_rate >= 1 else 'nearly as much'} for its cost"

    def _suspend_gauss_newton(self, reason: str, next_probe: float) -> None:
        if self.is_gauss_newton_active:
            self.recent_gain = self.recent_cost = 0.0
        self.phase_iteration, self.reason, self.next_probe = 0, reason, next_probe
        self.gauss_newton.reset_momentum()

    def learn(self, evaluator: Evaluator) -> None:
        self.quasi_newton.learn(evaluator)

    def discard_trial(self) -> None:
        self.quasi_newton.discard_trial()

    def reset_curvature(self) -> None:
        self.quasi_newton.reset_curvature()

    def restart(self, factor: float) -> None:
        if self.gauss_newton.is_exhausted:
            self.next_probe = self.total_cost
        self.quasi_newton.restart(factor)
        self.gauss_newton.restart(factor)

    def _confirms_minimum(self, evaluator: Evaluator) -> bool:
        """Return whether the problem is so small that Gauss-Newton can confirm each estimated minimum."""
        return self.is_supported and evaluator.size <= MAX_CURVE_FIT_SIZE and not self.gauss_newton.is_exhausted

    def has_converged(self, evaluator: Evaluator) -> bool:
        if self.is_gauss_newton_active or (self.is_supported and evaluator.size <= MAX_CURVE_FIT_SIZE):
            return self.gauss_newton.has_converged(evaluator)
        return self.quasi_newton.has_converged(evaluator)

    @property
    def is_exhausted(self) -> bool:
        if self.gauss_newton.is_exhausted and self.gauss_newton.gap < math.inf:
            return True
        has_alternative = self.is_gauss_newton_active or (self.is_supported and not self.gauss_newton.is_exhausted)
        return self.quasi_newton.is_exhausted and not has_alternative

    def get_termination_reason(self, evaluator: Evaluator) -> str:
        """On a small problem Gauss-Newton has measured the curvature, which quasi-Newton has only estimated."""
        if self.gauss_newton.is_exhausted and self.gauss_newton.gap < math.inf:
            return "stationary"
        reason = self.quasi_newton.get_termination_reason(evaluator)
        is_disputed = self.gauss_newton.is_exhausted and evaluator.size <= MAX_CURVE_FIT_SIZE
        return "no_progress" if reason == "stationary" and is_disputed else reason

    def describe_termination(self, evaluator: Evaluator) -> str:
        is_overruled = self.get_termination_reason(evaluator) != self.quasi_newton.get_termination_reason(evaluator)
        uses_gap = self.gauss_newton.gap < math.inf or (is_overruled and self.is_exhausted)
        return (self.gauss_newton if uses_gap else self.quasi_newton).describe_termination(evaluator)
