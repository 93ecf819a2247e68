"""Decides when a full-batch run ends, and reports the reason with the measured values and their tolerances.

A run ends when it meets a user's tolerance, when its solver is exhausted, or at a minimum. `StationarityTest` or
Gauss-Newton's optimality gap finds a candidate minimum, and `Confirmation` accepts it once the loss stops decreasing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from secant.evaluation.evaluator import Evaluator, Point
from secant.solvers.base import Outcome, Solver, StepOptions, Trial
from secant.state import Stateful, declare_fields

_MAX_REJECTIONS = 60  # consecutive; more than it takes to halve a step to zero in float64
_NULL_STEP_WEIGHT = 20  # in rejections: a step that rounds to zero cannot be shortened further
_MAX_STAGNANT_STEPS = 100  # consecutive accepted steps that lower neither the loss nor the gradient norm
_ROUNDED_STEP_WEIGHT = 10  # in stagnant steps, for a step at the resolution of the parameters
_MIN_GRADIENT_REDUCTION = 0.9  # where the loss is constant to rounding error, this factor counts as progress
_LOSS_TOLERANCE = 30  # times ε: a few times the rounding error of a sum over samples
_MIN_LOSS_TOLERANCE, _MIN_STEP_TOLERANCE = 1e-11, 3e-6  # in float64, which then costs about what torch's LBFGS does
_MIN_GAP_TOLERANCE = 1e-13  # in float64: the rounding error of a long sum of squares
_GRADIENT_MARGIN = 10  # times √(loss tolerance), which is the relative gradient of a well-scaled problem there
_MAX_NOISE = 2500  # times the resolution of the loss, as from a Cholesky factorization in float32
_CURVATURE_WINDOW = 6  # pairs; older ones describe another region
_MIN_GRADIENT_CHANGE = 0.1  # relative; an entry that changes less has no measured curvature
_LONG_RUN_EVALUATIONS = 100  # a longer run has flat directions, which all pairs of the window can miss by chance
_CONFIRMATION_FRACTION = 0.05  # of a long run's evaluations, which bounds the cost of confirming its minimum
_MIN_RESTART_DECREASE = 1e-3  # relative; well above the rounding error of a float32 loss
_MAX_REPEAT_DIFFERENCE = 1e-3  # relative, between two losses at one point; a reordered sum stays well below

# The keys are part of the checkpoint format. {} stands for the measurements.
CONVERGED_STOPS = ("tolerance_grad", "stationary", "minimum")
STOP_MESSAGES = {
    "": "The loss can still be lowered.",
    "tolerance_grad": "No entry of the gradient exceeds tolerance_grad{}.",
    "stationary": "The gradient is zero, to the precision of the parameters{}.",
    "minimum": "The loss is at a local minimum{}.",
    "tolerance_change": "The last iteration met tolerance_change{}. Lower it to continue.",
    "wrong_gradient": "The gradient is wrong: it disagrees with finite differences of the loss{}. Look for a detach(), "
    "no_grad() or .data, a custom backward, clipping, or a term that is added to the loss after backward().",
    "unrepeatable": "The closure gives different losses for the same parameters within one step{}. If it updates state "
    "that the loss depends on, such as a moving average of a loss weight, update that between steps or in fit's "
    "callback. If it draws random numbers, use the global generator of torch, NumPy or Python, which is replayed, or "
    "draw them between steps.",
    "one_evaluation": "The closure draws random numbers, so each step needs two evaluations or more{}. Raise max_eval.",
    "no_progress": "No step lowers the loss any more{}. That is usual at rounding error, which float32 reaches before "
    "float64. If the gradient is still large, check whether the loss is differentiable there.",
}


class Stop(NamedTuple):
    key: str  # of `STOP_MESSAGES`
    measurements: str = ""  # earlier checkpoints have none

    def format_message(self) -> str:
        return STOP_MESSAGES[self.key].format(self.measurements and f" ({self.measurements})")


class Criterion(NamedTuple):
    name: str
    value: float
    tolerance: float

    @property
    def is_met(self) -> bool:
        return self.value <= self.tolerance

    def __str__(self) -> str:
        return f"{self.name} {self.value:.3g} {'<=' if self.is_met else '>'} {self.tolerance:.3g}"


def check_gradient(evaluator: Evaluator, point: Point, options: StepOptions) -> Stop | None:
    if not point.norm:
        return Stop("stationary", "gradient norm 0")
    if point.norm > options.tolerance_grad * math.sqrt(evaluator.size):  # saves the pass for the maximum norm
        return None
    criterion = Criterion("largest entry", evaluator.reducer.compute_max_norm(point.gradient), options.tolerance_grad)
    return Stop("tolerance_grad", str(criterion)) if criterion.is_met else None


def check_change(evaluator: Evaluator, decrease: float, move: Tensor, options: StepOptions) -> Stop | None:
    if options.tolerance_change <= 0:
        return None
    criterion = Criterion("loss decrease", decrease, options.tolerance_change)
    if not criterion.is_met:
        criterion = Criterion("largest parameter change", evaluator.reducer.compute_max_norm(move), criterion.tolerance)
    return Stop("tolerance_change", str(criterion)) if criterion.is_met else None


def check_repeatability(loss: float, repeated_loss: float) -> Stop | None:
    if math.isclose(loss, repeated_loss, rel_tol=_MAX_REPEAT_DIFFERENCE):
        return None
    return Stop("unrepeatable", f"{loss:.6g} and {repeated_loss:.6g}, relative tolerance {_MAX_REPEAT_DIFFERENCE}")


def get_gap_criterion(gap: float, epsilon: float) -> Criterion:
    """Gauss-Newton's stationarity test. It measures the curvature, so its tolerance is near rounding error."""
    return Criterion("predicted relative decrease", gap, max(epsilon, _MIN_GAP_TOLERANCE))


def describe_gap(gap: float, epsilon: float) -> str:
    if (criterion := get_gap_criterion(gap, epsilon)).is_met:
        return str(criterion)
    if gap < math.inf:
        return f"the Gauss-Newton step is within its rounding error, with a {criterion.name} of {gap:.3g}"
    return "the Gauss-Newton step does not show a unique minimum"


def _get_loss_tolerance(evaluator: Evaluator) -> float:
    return max(_LOSS_TOLERANCE * evaluator.epsilon, _MIN_LOSS_TOLERANCE)


def _divide(value: float, scale: float) -> float:
    return value / scale if 0 < scale < math.inf else math.inf


class StallDetector(Stateful):
    """Distinguishes slow quasi-Newton progress from none."""

    checkpoint_fields = declare_fields(
        flattest="min_curvature",
        failures="rejections",
        idle="stagnant_steps",
        record_loss="best_loss",
        record_norm="best_norm",
    )

    def __init__(self, min_curvature: float = math.inf) -> None:
        self.min_curvature = min_curvature  # the lowest positive curvature along any accepted step
        self.rejections = self.stagnant_steps = 0
        self.best_loss = self.best_norm = math.inf

    @property
    def is_stalled(self) -> bool:
        return self.rejections >= _MAX_REJECTIONS or self.stagnant_steps >= _MAX_STAGNANT_STEPS

    def observe_trial(self, evaluator: Evaluator, trial: Trial) -> None:
        point, pair = trial.point, trial.pair
        if trial.outcome is not Outcome.ACCEPTED:
            self.rejections += _NULL_STEP_WEIGHT if trial.lost >= 1 else 1
            return
        self.rejections = 0
        has_lower_loss = point.loss < self.best_loss - evaluator.get_loss_resolution(point.loss)
        if has_lower_loss or point.norm < _MIN_GRADIENT_REDUCTION * self.best_norm:
            self.stagnant_steps, self.best_loss, self.best_norm = 0, point.loss, min(point.norm, self.best_norm)
        else:
            self.stagnant_steps += 1 if pair else _ROUNDED_STEP_WEIGHT
        if pair and pair.curvature > 0:
            self.min_curvature = min(self.min_curvature, pair.curvature / pair.step.length / pair.step.length)


def get_step_criterion(evaluator: Evaluator, point: Point, curvature: float) -> Criterion:
    """Whether a Newton step with this `curvature` changes each parameter by less than √ε of its magnitude."""
    magnitudes, slopes = evaluator.position.abs(), point.gradient.abs()
    # A minimum at zero is compared with the other parameters that have a gradient, or else with underflow.
    is_active = slopes.sign()
    total, count = evaluator.reducer.compute_dots((magnitudes, is_active), (is_active, is_active))
    floor = evaluator.epsilon**0.25 * total / max(count, 1) + torch.finfo(slopes.dtype).tiny ** 0.125
    slope = evaluator.reducer.compute_max_norm(slopes.div_(magnitudes.add_(floor)))
    return Criterion("predicted relative step", _divide(slope, curvature), math.sqrt(evaluator.epsilon))


class StationarityTest(Stateful):
    """Predicts the Newton step from the lowest recent curvature. The scale of the loss has no effect on it."""

    checkpoint_fields = declare_fields("curvatures", "first_loss", "noise", near="pass_count", unresolved="unexplored")

    def __init__(self) -> None:
        self.curvatures: list[float] = []  # sᵀy / sᵀs of the latest pairs, or 0 if the losses contradict the gradients
        self.first_loss = -math.inf
        self.noise = 0.0  # the largest change of the loss in consecutive trials whose slopes cannot explain it
        self.pass_count = 0  # consecutive trials after which the Newton step and its decrease were within tolerance
        self.unexplored: Tensor | None = None  # 1 for each entry whose gradient none of those trials has changed

    def observe_trial(self, evaluator: Evaluator, current: Point, trial: Trial) -> None:
        if not trial.slopes:
            return
        change, slope_sum = trial.point.loss - current.loss, sum(map(abs, trial.slopes))
        may_be_noise = abs(change) <= _MAX_NOISE * evaluator.get_loss_resolution(current.loss)
        is_noise = not change or (may_be_noise and abs(change) > 3 * slope_sum)
        self.noise = max(self.noise, abs(change)) if is_noise else 0.0
        self.first_loss = max(self.first_loss, current.loss)
        if pair := trial.pair:
            is_consistent = may_be_noise or abs(change - sum(trial.slopes) / 2) <= slope_sum
            curvature = pair.curvature / pair.step.length / pair.step.length if is_consistent else 0.0
            self.curvatures = [*self.curvatures[1 - _CURVATURE_WINDOW :], curvature]
        accepted = trial.point if trial.outcome is Outcome.ACCEPTED else current
        if not all(criterion.is_met for criterion in self._get_newton_criteria(evaluator, accepted)):
            self.pass_count, self.unexplored = 0, None
            return
        # Steps that suit a stiff direction hardly move along a flat one, whose gradient then stays constant.
        difference = (trial.point.gradient - current.gradient).abs_()
        is_constant = (difference < _MIN_GRADIENT_CHANGE * current.gradient.abs()).to(difference.dtype)
        self.unexplored = is_constant if self.unexplored is None else is_constant.mul_(self.unexplored)
        self.pass_count += 1

    def _get_newton_criteria(self, evaluator: Evaluator, point: Point) -> list[Criterion]:
        has_curvature = len(self.curvatures) >= min(_CURVATURE_WINDOW, evaluator.size + 1) and min(self.curvatures) > 0
        step = point.norm / min(self.curvatures) if has_curvature else math.inf
        noise = _divide(self.noise, abs(point.loss)) if self.noise > evaluator.get_loss_resolution(point.loss) else 0.0
        step_tolerance = max(math.sqrt(3 * evaluator.epsilon + noise), _MIN_STEP_TOLERANCE)
        decrease = _divide(step * point.norm / 2, abs(point.loss))
        return [
            Criterion("predicted relative step", _divide(step, point.position_norm), step_tolerance),
            Criterion("predicted relative decrease", decrease, _get_loss_tolerance(evaluator) + noise),
        ]

    def compute_criteria(self, evaluator: Evaluator, point: Point) -> list[Criterion]:
        """Steps across a kink or a narrow valley measure a large curvature, so the gradient must be small too."""
        step, decrease = self._get_newton_criteria(evaluator, point)
        # Until a whole window has passed, the scale is the decrease so far, which no constant in the loss inflates.
        scale = min(abs(point.loss), self.first_loss - point.loss if self.pass_count <= _CURVATURE_WINDOW else math.inf)
        gradient = _divide(evaluator.reducer.compute_max_norm(point.gradient * evaluator.position), scale)
        return [
            step,
            decrease,
            Criterion("relative gradient", gradient, _GRADIENT_MARGIN * math.sqrt(decrease.tolerance)),
        ]

    def get_unexplored_mask(self, evaluator: Evaluator) -> Tensor | None:
        is_empty = self.unexplored is None or not evaluator.reducer.compute_max_norm(self.unexplored)
        return None if is_empty else self.unexplored

    def is_passed(self, evaluator: Evaluator, point: Point) -> bool:
        if self.pass_count < min(2, evaluator.size) or self.get_unexplored_mask(evaluator) is not None:
            return False
        return all(criterion.is_met for criterion in self.compute_criteria(evaluator, point))


class Confirmation(Stateful):
    """Accepts a candidate minimum of one objective if further iterations fail to lower the loss.

    A long run continues for `_CONFIRMATION_FRACTION` of its length. A network is then optimized again without its
    curvature model, because on a plateau of saturated units the model describes only the output bias.
    """

    checkpoint_fields = declare_fields("first_evaluation", "candidate", "loss_threshold", "deadline", "has_restarted")

    def __init__(self, is_network: bool, first_evaluation: int = 0) -> None:
        self._is_network, self.first_evaluation = is_network, first_evaluation
        self.candidate = "", ""  # the fields of its `Stop`
        self.loss_threshold = math.inf  # a lower loss refutes the candidate
        self.deadline, self.has_restarted = 0.0, False  # in evaluations

    def find_stop(self, evaluator: Evaluator, solver: Solver, key: str, restart: Callable[[], None]) -> Stop | None:
        """Return why the run ends, or None to continue. `key` is the stop that `solver` proposes, or empty."""
        assert evaluator.point
        loss, evaluations = evaluator.point.loss, evaluator.evaluations
        if loss < self.loss_threshold or key == "wrong_gradient":
            proposed = Stop(key, solver.describe_termination(evaluator)) if key else None
            if proposed is None or key not in CONVERGED_STOPS:
                return proposed
            self.candidate, self.has_restarted = (key, proposed.measurements), False
            self.loss_threshold = loss - _get_loss_tolerance(evaluator) * abs(loss) - evaluator.get_loss_noise(loss)
            run_length = evaluations - self.first_evaluation
            self.deadline = evaluations + (run_length >= _LONG_RUN_EVALUATIONS) * _CONFIRMATION_FRACTION * run_length
        if self.has_restarted:
            return Stop(*self.candidate) if key else None
        if evaluations < self.deadline and not solver.is_exhausted:
            return None
        if not self._is_network:
            return Stop(*self.candidate)
        self.has_restarted, self.loss_threshold = True, loss - _MIN_RESTART_DECREASE * abs(loss)
        restart()
        return None
