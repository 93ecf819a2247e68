"""The paper's Algorithm 5, for every full-batch quasi-Newton method."""

from secant.curvature.layers import Layers
from secant.curvature.memory import INITIAL_STEP_LENGTH, Anchor, Memory, Pair, Step
from secant.evaluation.evaluator import Evaluator, Point
from secant.solvers.base import Outcome, Solver, StepOptions, Trial, reset_on_failure
from secant.solvers.quasi_newton.anchors import AnchorRule
from secant.solvers.quasi_newton.fallback import SteepestDescentFallback
from secant.solvers.quasi_newton.step_control import StepControl, limit_initial_step
from secant.solvers.quasi_newton.trials import evaluate_step
from secant.solvers.termination import StallDetector, StationarityTest, get_step_criterion
from secant.state import declare_fields


class QuasiNewtonSolver(Solver):
    """Takes quasi-Newton steps until they stall, and then steepest-descent steps."""

    checkpoint_fields = declare_fields(
        "memory", "anchors", "control", "pair", progress="stall", descents="fallback", convergence="stationarity"
    )

    def __init__(
        self, memory: Memory, anchors: AnchorRule, control: StepControl, retry: bool, layers: Layers | None
    ) -> None:
        """`layers` is None unless the parameters are those of a network."""
        self.memory, self.anchors, self.control, self.retry, self._layers = memory, anchors, control, retry, layers
        self.pair: Pair | None = None  # of the last trial; it enters `memory` with the next anchor, in the same pass
        self.stall, self.fallback, self.stationarity = StallDetector(), SteepestDescentFallback(), StationarityTest()

    def iterate(self, evaluator: Evaluator, options: StepOptions) -> Trial:
        current = evaluator.point
        assert current
        if not self.stall.is_stalled:
            trial = self._try_step(evaluator, current, options)
            self.stationarity.observe_trial(evaluator, current, trial)
        else:
            trial = self.fallback.try_step(evaluator, current, self.stationarity.get_unexplored_mask(evaluator))
            if trial.outcome is Outcome.ACCEPTED and trial.pair:
                self.reset_curvature(trial.pair.step.length)  # the curvature model caused the stall
                self.restart(1.0, trial.pair.step.length)
        self.stall.observe_trial(evaluator, trial)
        return trial

    def _try_step(self, evaluator: Evaluator, current: Point, options: StepOptions) -> Trial:
        """One iteration of Algorithm 5. Unlike the paper, it accepts no loss above that of `current`."""
        memory, anchors, control = self.memory, self.anchors, self.control
        lr, rates = options.lr, None if control.has_started else options.first_rates
        if self._layers is not None and not control.has_started:
            lr = limit_initial_step(evaluator, self._layers, lr)
        anchor = anchors.locate_anchor(evaluator, current, self.pair, memory) or Anchor(current)
        step: Step | None = None
        with reset_on_failure(self.reset_curvature):
            memory.update(self.pair, anchor, (current, anchors.previous))
            self.pair = None
            step = control.propose_step(anchor.point, lr).apply_rates(rates, anchor.point, evaluator.reducer)
        if step is None:
            return Trial(Outcome.INVALID, evaluator.create_undefined_point(), evaluator.position[:0])
        while step:
            trial = evaluate_step(evaluator, current, anchor, step, None if anchors.evaluates_anchor else memory)
            is_sufficient = control.check_sufficient_decrease(trial.step or step, trial)
            step = None if is_sufficient or not evaluator.remaining_evaluations else control.backtrack(step)
        self.pair = trial.pair
        is_sufficient |= anchor.is_interpolated and trial.point.loss < current.loss  # the anchor's loss is an estimate
        if is_sufficient and trial.point.loss <= current.loss and trial.lost < 1:
            trial.outcome = Outcome.ACCEPTED
            anchors.accept_move(current, trial.move, trial.slopes)
        else:
            anchors.reject_trial(Anchor(current) if trial.pair and trial.pair.start is current else anchor)
        return trial

    def learn(self, evaluator: Evaluator) -> None:
        current, anchors = evaluator.point, self.anchors
        assert current
        anchor = None if anchors.evaluates_anchor else anchors.locate_anchor(evaluator, current, self.pair, self.memory)
        pair, self.pair = self.pair, None
        with reset_on_failure(self.reset_curvature):
            if pair or not anchors.evaluates_anchor:
                self.memory.update(pair, anchor or Anchor(current), (current, anchors.previous))

    def discard_trial(self) -> None:
        self.pair = None

    def reset_curvature(self, first_step: float = INITIAL_STEP_LENGTH) -> None:
        self.memory.clear(first_step)
        self.anchors.restart()
        self.pair = None

    def restart(self, factor: float, step_length: float = 1.0) -> None:
        if factor != 1:
            self.memory.scale_hessian(factor)
            self.discard_trial()
        self.anchors.restart()
        self.control.allow_length(step_length)
        self.stall = StallDetector(self.stall.min_curvature)
        self.fallback, self.stationarity = SteepestDescentFallback(), StationarityTest()

    def has_converged(self, evaluator: Evaluator) -> bool:
        return evaluator.point is not None and self.stationarity.is_passed(evaluator, evaluator.point)

    @property
    def is_exhausted(self) -> bool:
        return self.fallback.is_exhausted

    def get_termination_reason(self, evaluator: Evaluator) -> str:
        assert evaluator.point
        if self.fallback.has_wrong_gradient:
            return "wrong_gradient"
        # A loss that tends to zero has no relative precision, so only the step is tested, with the safest curvature.
        is_stationary = get_step_criterion(evaluator, evaluator.point, self.stall.min_curvature).is_met
        return "stationary" if is_stationary else "no_progress"

    def describe_termination(self, evaluator: Evaluator) -> str:
        assert evaluator.point
        if self.fallback.has_wrong_gradient:
            return f"the directional derivative is off by {abs(self.fallback.slope_error):.3g}"
        if self.is_exhausted:
            return str(get_step_criterion(evaluator, evaluator.point, self.stall.min_curvature))
        return ", ".join(map(str, self.stationarity.compute_criteria(evaluator, evaluator.point)))
