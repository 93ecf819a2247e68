"""The trust radius of the paper's mini-batch methods."""

import math
from dataclasses import dataclass

from secant.curvature.memory import Pair, Step
from secant.curvature.pairs import LBFGSMemory, LSR1Memory
from secant.evaluation.evaluator import Point
from secant.solvers.base import StepOptions, Trial
from secant.solvers.quasi_newton.step_control import MIN_ACCEPTED_RATIO, compute_reduction_ratio
from secant.solvers.quasi_newton.subproblem import solve_cg_steihaug
from secant.state import Stateful, declare_fields

_EXPAND_RATIO, _SHRINK_RATIO = 0.75, 0.1  # the paper's thresholds on actual over predicted decrease
_MIN_TRUST_FACTOR, _MIN_SCALE_FACTOR = 1e-6, 1e-12  # a factor of 0 could never recover
RECOVERY_RATE = 1.05  # per step: reverts one halving in 14 steps
_TREND_WEIGHT, _TREND_THRESHOLD = 0.3, 0.75  # from 0, `trend` reaches the threshold after four equal observations
_GROWTH_RATE = 1.4  # of `scale_factor` per step: a factor of 1,000 takes 20 steps
# Bounds on sᵀy / −sᵀg, which is 1 at the minimum along s. Above 2 the step increases a quadratic loss.
_LINEAR_CURVATURE, _OVERSHOOT_CURVATURE = 0.15, 2.0
_MIN_OSCILLATION_FACTOR = 0.25  # limits the reduction after one oscillation, whose pair is noisy
_MIN_GRADIENT_GROWTH = 6.0  # over `reference_norm`; a lower ratio also occurs through sampling noise


@dataclass
class RadiusSchedule(Stateful):
    """The radius of iteration k is lr · trust_factor · scale_factor · min(max_radius, base_radius/√k)."""

    max_radius: float
    base_radius: float
    uses_ratio_test: bool
    scale_factor: float  # adapts to the problem's scale; 1 in the paper
    trust_factor: float = 1.0  # at most 1; follows the paper's ratio test
    trend: float = 0.0  # a moving average of the evidence for longer (+1) or shorter (−1) steps
    radius_was_used: bool = True  # whether the last step was at least a quarter of the radius
    reference_norm: float = 0.0  # the largest gradient norm before the first overshoot
    has_overshot: bool = False

    checkpoint_fields = declare_fields(
        "trend",
        share="trust_factor",
        reach="scale_factor",
        filled="radius_was_used",
        calm="reference_norm",
        rung="has_overshot",
    )

    def __post_init__(self) -> None:
        self._initial_scale_factor = self.scale_factor

    def restart(self) -> None:
        self.scale_factor, self.reference_norm, self.has_overshot = self._initial_scale_factor, 0.0, False

    @property
    def is_overshooting(self) -> bool:
        return self.trend < -_TREND_THRESHOLD

    def compute_radius(self, iteration: int, lr: float) -> float:
        return lr * self.trust_factor * self.scale_factor * self._compute_nominal_radius(iteration)

    def _compute_nominal_radius(self, iteration: int) -> float:
        return min(self.max_radius, self.base_radius / math.sqrt(iteration + 1))

    def compute_step(self, memory: LBFGSMemory | LSR1Memory, anchor: Point, iteration: int, lr: float) -> Step:
        """Return the L-BFGS direction scaled to the radius, or the CG-Steihaug step of the SR1 model."""
        radius = self.compute_radius(iteration, lr)
        if isinstance(memory, LBFGSMemory):
            step = memory.compute_newton_step(anchor, radius, radius)
            step.curvature = -step.slope  # as for a Newton step of this length
            return step
        step = memory.solve_subproblem(anchor, lambda g, B: solve_cg_steihaug(g, B, radius) if radius else 0 * g)
        if self.trend > _TREND_THRESHOLD and 0 < step.length < 0.99 * radius:
            step = step.scale_by(min(2, radius / step.length))  # relative damping limits it to the previous length
        self.radius_was_used = step.length >= radius / 4
        return step

    def check_sufficient_decrease(self, step: Step, trial: Trial) -> bool:
        """Apply the ratio test of Algorithm 5 on the batch of `step`, and update `trust_factor`."""
        ratio = compute_reduction_ratio(step, trial) if self.uses_ratio_test or trial.decrease == -math.inf else 1.0
        if ratio > _EXPAND_RATIO:
            self.multiply_trust_factor(2)
        elif not ratio >= _SHRINK_RATIO and step.length > 0:
            self.multiply_trust_factor(0.5)
        return ratio >= MIN_ACCEPTED_RATIO

    def multiply_trust_factor(self, factor: float) -> None:
        self.trust_factor = min(1.0, max(_MIN_TRUST_FACTOR, self.trust_factor * factor))

    def adapt_on_same_batch(self, pair: Pair, options: StepOptions, iteration: int) -> None:
        """Raise `scale_factor` above 1 only while the loss is almost linear, as any step can overfit its own batch."""
        if pair.step.slope < 0:
            relative_curvature = pair.curvature / -pair.step.slope * options.peak_lr / options.lr
            self.trend += _TREND_WEIGHT * ((abs(relative_curvature) < _LINEAR_CURVATURE) - self.trend)
            self._multiply_scale_factor(_GROWTH_RATE if self.trend > _TREND_THRESHOLD else self._relaxation, iteration)

    def adapt_across_batches(self, move_slope: float, pair: Pair, options: StepOptions, iteration: int) -> None:
        """Adapt `scale_factor` to `move_slope`, the new batch's slope along the last move, which is unbiased."""
        self.trend += _TREND_WEIGHT * (math.copysign(1, -move_slope) - self.trend)
        factor = 1 / _GROWTH_RATE if self.is_overshooting else self._relaxation
        if self.trend > _TREND_THRESHOLD and options.lr > options.peak_lr / 2:  # do not counteract a scheduler
            factor = _GROWTH_RATE
        if options.momentum and self._detect_oscillation(pair, move_slope):
            factor = min(factor, max(_MIN_OSCILLATION_FACTOR, -_OVERSHOOT_CURVATURE * pair.step.slope / pair.curvature))
        if not self.radius_was_used:  # a later step to the boundary would be far too long
            factor = min(factor, 1 / _GROWTH_RATE)
        self._multiply_scale_factor(factor, iteration)

    def _detect_oscillation(self, pair: Pair, move_slope: float) -> bool:
        """Return whether the iterates oscillate around a minimum of high curvature, with growing gradients.

        The signs of the slopes then balance at any step length, so `trend` cannot detect it. Sampling noise also
        makes short steps appear to overshoot, but it changes the loss by more than the slopes can account for.
        """
        overshot = pair.curvature > -_OVERSHOOT_CURVATURE * pair.step.slope > 0
        if not self.has_overshot:
            self.reference_norm, self.has_overshot = max(self.reference_norm, pair.start.norm), overshot
        exceeds_noise = abs(pair.end.loss - pair.start.loss) <= abs(move_slope) + pair.curvature
        return overshot and exceeds_noise and pair.end.norm > _MIN_GRADIENT_GROWTH * self.reference_norm

    @property
    def _relaxation(self) -> float:
        """The factor that moves `scale_factor` a tenth of the way to 1, on a log scale."""
        return min(math.pow(self.scale_factor, -0.1), RECOVERY_RATE)

    def _multiply_scale_factor(self, factor: float, iteration: int) -> None:
        upper_bound = self.max_radius / self._compute_nominal_radius(iteration)
        self.scale_factor = max(_MIN_SCALE_FACTOR, min(self.scale_factor * factor, upper_bound))
