"""Detects a change of the objective between steps, for under 0.1 evaluations per iteration."""

import math

from secant.driver import clipping
from secant.evaluation.closure import ClosureEvaluator
from secant.evaluation.evaluator import Point
from secant.solvers.base import Outcome, Trial
from secant.state import Stateful, declare_fields

_BUDGET_PER_ITERATION = 0.08  # evaluations that find no change; the documented limit is 0.1
_MAX_BUDGET = 3.0  # bounds a burst of such evaluations
_NOISE_DECAY = 0.99  # per iteration, so that an overestimate of the noise expires
_REJECTION_LIMIT = 6  # by then the step is so short that the loss is convex or concave along it
_CLIPPED_TRIAL_LIMIT = clipping.CHECK_EVALUATIONS  # so the check at most doubles the cost of a run
_ZERO_COUNT_WINDOW = 25  # a random count is the maximum of this many at half the rate `_BUDGET_PER_ITERATION`
_NOISE_MARGIN = 4  # a discrepancy combines the rounding errors of two losses and two slopes
_RESCALE_TOLERANCE = 0.1  # relative; admits a new weight on the term that dominates the loss


class Monitor(Stateful):
    """A loss that is inconsistent with the gradients indicates either a new objective or rounding noise."""

    checkpoint_fields = declare_fields(
        "expects_change", "zero_counts", credit="check_budget", rejections="rejection_count", clips="clipped_count"
    )

    def __init__(self) -> None:
        self.expects_change = False  # at the next step, for example because this step had one
        self.check_budget = 1.0  # evaluations
        self.rejection_count = self.clipped_count = 0  # of consecutive trials
        self.zero_counts: list[int] = []  # of the gradients of the latest trials

    @property
    def can_afford_check(self) -> bool:
        return self.check_budget >= 1 or self.rejection_count >= _REJECTION_LIMIT

    @property
    def suspects_clipping(self) -> bool:
        return self.clipped_count >= _CLIPPED_TRIAL_LIMIT

    def is_consistent(self, evaluator: ClosureEvaluator, trial: Trial) -> bool:
        """A new gradient mask leaves the loss unchanged, so its only sign is a gradient with more zeros."""
        has_more_zeros = trial.point.zero_count > max(self.zero_counts, default=math.inf)
        suspects_mask = has_more_zeros and evaluator.remaining_evaluations and self.can_afford_check
        return not (suspects_mask or _compute_discrepancy(evaluator, trial))

    def has_new_mask(self, evaluator: ClosureEvaluator, old: Point, new: Point) -> bool:
        """Return whether `new`, a second evaluation of the accepted point, has masked entries that `old` did not.

        New data also change which ReLU units have a gradient, but they change the loss and rarely double the count.
        """
        if not new.zero_count:
            return False
        is_same_loss = abs(new.loss - old.loss) <= evaluator.get_loss_resolution(new.loss)
        is_mask = is_same_loss or new.zero_count > 2 * max(self.zero_counts, default=0)
        masked = ((evaluator.position == 0) | is_mask) & (new.unprojected_gradient == 0) & (old.gradient != 0)
        return bool(evaluator.reducer.reduce_sums([masked.sum()])[0])

    def observe_trial(self, evaluator: ClosureEvaluator, trial: Trial) -> None:
        if self.rejection_count >= _REJECTION_LIMIT:
            evaluator.observe_noise(2 * _compute_discrepancy(evaluator, trial), trial.point.loss)
        self.zero_counts = [*self.zero_counts[1 - _ZERO_COUNT_WINDOW :], trial.point.zero_count]
        self.rejection_count = 0 if trial.outcome is Outcome.ACCEPTED else self.rejection_count + 1
        if not ((point := evaluator.point) and trial.slopes and clipping.have_equal_norms(point, trial.point)):
            self.clipped_count = 0
        else:
            decrease, noise = point.loss - trial.point.loss, evaluator.get_loss_noise(point.loss)
            self.clipped_count += clipping.exceeds_prediction(decrease, abs(min(trial.slopes)), noise)

    def end_iteration(self, evaluator: ClosureEvaluator) -> None:
        self.check_budget = min(self.check_budget + _BUDGET_PER_ITERATION, _MAX_BUDGET)
        evaluator.observed_noise *= _NOISE_DECAY


def _compute_discrepancy(evaluator: ClosureEvaluator, trial: Trial) -> float:
    """Return the distance of the loss's change from the interval between the two slopes, or 0 if within the noise.

    The change lies in that interval if one objective is convex or concave along the move.
    """
    if not (trial.slopes and evaluator.point):
        return 0.0
    loss, change = evaluator.point.loss, trial.point.loss - evaluator.point.loss
    discrepancy = max(min(trial.slopes) - change, change - max(trial.slopes))
    return discrepancy if discrepancy > _NOISE_MARGIN * evaluator.get_loss_noise(loss) else 0.0


def has_objective_changed(evaluator: ClosureEvaluator, old: Point, new: Point) -> bool:
    """Return whether two evaluations of one point differ by more than a nondeterministic summation order explains."""
    return abs(new.loss - old.loss) > evaluator.get_loss_resolution(new.loss) or (
        evaluator.reducer.compute_norm(new.gradient - old.gradient) > math.sqrt(evaluator.epsilon) * old.norm
    )


def compute_scale_factor(evaluator: ClosureEvaluator, old: Point, new: Point) -> float:
    """Return the factor that multiplies both the loss and the gradient, if it is the only change and beyond 2, or 1."""
    if not (old.norm and new.norm) or 0.5 < (factor := new.norm / old.norm) < 2:
        return 1.0
    rotation = evaluator.reducer.compute_norm(new.gradient / new.norm - old.gradient / old.norm)
    is_rescaled = rotation < _RESCALE_TOLERANCE and math.isclose(
        new.loss, factor * old.loss, rel_tol=_RESCALE_TOLERANCE
    )
    return factor if is_rescaled else 1.0
