"""Rules for the anchor: the point and gradient that a step starts from."""

import math
from typing import Literal

from torch import Tensor

from secant.curvature.memory import Anchor, Memory, Pair
from secant.evaluation.evaluator import Evaluator, Point
from secant.state import Stateful, declare_fields

_ETA = 1e-6  # η of eq. 57
_MAX_REJECTIONS = 4  # consecutive; each anchor is estimated from the last, so their errors accumulate

Slopes = tuple[float, float] | None


class AnchorRule(Stateful):
    """The plain rule: each step starts from the accepted point."""

    evaluates_anchor = False
    previous: Point | None = None  # an earlier point that a later anchor may be estimated from

    def locate_anchor(self, evaluator: Evaluator, current: Point, pair: Pair | None, memory: Memory) -> Anchor | None:
        """Return the anchor, or None for the accepted point `current`. `pair` is that of the last trial."""
        return None

    def accept_move(self, current: Point, move: Tensor, slopes: Slopes) -> None:
        """Record that `move` from `current` was accepted."""

    def reject_trial(self, anchor: Anchor) -> None:
        """Record that the trial from `anchor` was rejected."""

    def restart(self) -> None:
        """Start the next step from the accepted point."""


class Momentum(AnchorRule):
    """ŵ = w + μv. μ is fixed or follows eqs. 56 and 57, and is zero while θ is 1."""

    checkpoint_fields = declare_fields("theta", "velocity")

    def __init__(self, momentum: float | Literal["adaptive"], max_momentum: float, restart_theta: float = 1.0) -> None:
        self.momentum, self.max_momentum, self.restart_theta = momentum, max_momentum, restart_theta
        self.theta = 1.0
        self.velocity: Tensor | None = None

    def _compute_next_theta(self) -> float:
        b = _ETA - self.theta**2
        return (b + math.sqrt(b**2 + 4 * self.theta**2)) / 2

    @property
    def mu(self) -> float:
        if self.theta == 1:
            return 0.0
        if self.momentum != "adaptive":
            return self.momentum
        return min(self.max_momentum, self.theta * (1 - self.theta) / (self.theta**2 + self._compute_next_theta()))

    @staticmethod
    def _clip_offset(evaluator: Evaluator, offset: Tensor) -> Tensor:
        return evaluator.box.clip_step(evaluator.position, offset) if evaluator.box else offset

    def accept_move(self, current: Point, move: Tensor, slopes: Slopes) -> None:
        self.theta, self.velocity = self._compute_next_theta(), move

    def reject_trial(self, anchor: Anchor) -> None:
        self.theta = self.restart_theta if self.momentum == "adaptive" else 1.0

    def restart(self) -> None:
        self.theta, self.velocity, self.previous = 1.0, None, None


class Nesterov(Momentum):
    """Evaluates the gradient at ŵ. One pass of the memory projects both it and the last trial's gradient."""

    evaluates_anchor = True

    def locate_anchor(self, evaluator: Evaluator, current: Point, pair: Pair | None, memory: Memory) -> Anchor | None:
        if not (mu := self.mu) or self.velocity is None or evaluator.remaining_evaluations < 2:
            return None
        offset, pending = self._clip_offset(evaluator, mu * self.velocity), [pair.end.gradient] if pair else []
        compute_sums = None if evaluator.box else lambda g: memory.compute_local_projection([*pending, g])
        point, projection = evaluator.compute_gradient(offset, compute_sums)
        if point.loss == math.inf or not point.norm:
            self.restart()
            return None
        point.projection = projection[0] if projection else None
        return Anchor(point, offset)


class Extrapolated(Momentum):
    """Estimates the gradient at ŵ from the last two (eq. 34), and the loss by the trapezoid rule."""

    checkpoint_fields = Momentum.checkpoint_fields | declare_fields("previous", "slopes")
    slopes: Slopes = None

    def locate_anchor(self, evaluator: Evaluator, current: Point, pair: Pair | None, memory: Memory) -> Anchor | None:
        if not (mu := self.mu) or self.velocity is None or self.previous is None:
            return None
        before, after = self.slopes or (0.0, 0.0)
        loss = current.loss + mu * (after + mu * (after - before) / 2)
        offset = self._clip_offset(evaluator, mu * self.velocity)
        return Anchor.from_interpolation(self.previous, current, 1 + mu, loss, offset)

    def accept_move(self, current: Point, move: Tensor, slopes: Slopes) -> None:
        super().accept_move(current, move, slopes)
        self.previous, self.slopes = current, slopes


class Interpolated(AnchorRule):
    """Eq. 34 along the last trial, accepted or not, with μ chosen where the estimated slope vanishes.

    After an overshoot that is an exact line search at no cost, which keeps successive steps conjugate.
    """

    checkpoint_fields = declare_fields("offset", chain="rejections")

    def __init__(self) -> None:
        self.rejections = _MAX_REJECTIONS  # since the last accepted trial
        self.offset: Tensor | None = None  # of the last rejected trial's anchor

    def locate_anchor(self, evaluator: Evaluator, current: Point, pair: Pair | None, memory: Memory) -> Anchor | None:
        if pair is None or self.rejections >= _MAX_REJECTIONS or not (curvature := pair.curvature) > 0:
            return None
        step = pair.step
        is_quadratic = abs(pair.end.loss - pair.start.loss - step.slope - curvature / 2) <= curvature / 2
        if not (is_quadratic and 0 < (weight := -step.slope / curvature) < 1):
            return None
        if not self.rejections:
            offset = step.vector.mul(weight - 1)
        else:
            offset = step.vector.mul(weight) if self.offset is None else self.offset.add(step.vector, alpha=weight)
        loss = pair.start.loss + weight * (step.slope + weight * curvature / 2)
        return Anchor.from_interpolation(pair.start, pair.end, weight, loss, offset)

    def accept_move(self, current: Point, move: Tensor, slopes: Slopes) -> None:
        self.rejections, self.offset = 0, None

    def reject_trial(self, anchor: Anchor) -> None:
        self.rejections, self.offset = self.rejections + 1, anchor.offset

    def restart(self) -> None:
        self.rejections = _MAX_REJECTIONS


def create_anchor_rule(
    name: str, momentum: float | Literal["adaptive"], max_momentum: float, restart_theta: float = 1.0
) -> AnchorRule:
    if name in ("nesterov", "extrapolated"):
        return (Nesterov if name == "nesterov" else Extrapolated)(momentum, max_momentum, restart_theta)
    return Interpolated() if name == "interpolated" else AnchorRule()
