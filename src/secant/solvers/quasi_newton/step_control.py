"""Step controls: trust regions and a line search, which limit the step of the curvature model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from secant.curvature.layers import Layers
from secant.curvature.memory import DefiniteMemory, QuadraticMemory, Step
from secant.evaluation.evaluator import Evaluator, Point
from secant.linalg.host import Array
from secant.linalg.reducer import divide_by_norm
from secant.solvers.base import Trial
from secant.state import Stateful, declare_fields

MIN_ACCEPTED_RATIO = 1e-6  # η of Algorithm 5
_SHRINK_RATIO, _EXPAND_RATIO = 0.1, 0.75  # as in the authors' code
_MAX_RADIUS_FACTOR = 1e3  # of the step's length, so that interior steps do not inflate the radius without limit
# A long step can lower the loss and yet deactivate a layer, so the radius grows fast only if the model was accurate.
_MAX_RATIO_ERROR, _FAST_GROWTH, _SLOW_GROWTH = 0.3, 3.0, 1.3
_MIN_RADIUS_FRACTION = 0.01  # of the last radius: a step from an anchor near a line minimum is short by chance
# A rejected trial updates the model and turns the next step, so the radius shrinks slowly at first.
_MAX_MILD_REJECTIONS, _MILD_SHRINK = 4, 0.7
_MIN_SHRINK, _MAX_SHRINK = 0.1, 0.5  # the usual safeguards of backtracking by quadratic interpolation
_ARMIJO_CONSTANT, _MAX_HALVINGS = 1e-3, 10  # as in Algorithms 3 and 4
# A first step larger than a layer's weights destroys their initialization, from which a SIREN does not recover.
_MAX_RELATIVE_CHANGE = 0.1
_MIN_STEP_FRACTION = 1e-3  # of `lr`, so that a layer initialized near zero does not block the others


class StepControl(Stateful, ABC):
    @property
    @abstractmethod
    def has_started(self) -> bool:
        """Whether it has proposed its first step, whose length `lr` sets."""

    @abstractmethod
    def propose_step(self, anchor: Point, lr: float) -> Step: ...

    @abstractmethod
    def check_sufficient_decrease(self, step: Step, trial: Trial) -> bool:
        """Return whether `trial` decreases the loss sufficiently, and adapt the length of the next step."""

    def backtrack(self, step: Step) -> Step | None:
        """Return another step to try within the same iteration. Only a line search has one."""
        return None

    @abstractmethod
    def allow_length(self, length: float) -> None:
        """Allow steps of `length` again, after the objective or the curvature model has been replaced."""


def compute_reduction_ratio(step: Step, trial: Trial) -> float:
    return trial.decrease / step.predicted_decrease if step.predicted_decrease > 0 else -math.inf


class _Region(StepControl):
    checkpoint_fields = declare_fields("radius")
    radius = 0.0  # until the first trial

    @property
    def has_started(self) -> bool:
        return self.radius != 0

    def allow_length(self, length: float) -> None:
        self.radius = self.radius and max(self.radius, length)


class TrustRegion(_Region):
    """Lines 4 to 6 and 11 of Algorithm 5."""

    def __init__(self, memory: QuadraticMemory, solver: Callable[..., Array]) -> None:
        self.memory, self.solver = memory, solver

    def propose_step(self, anchor: Point, lr: float) -> Step:
        self.radius = self.radius or lr
        return self.memory.solve_subproblem(anchor, partial(self.solver, radius=self.radius))

    def check_sufficient_decrease(self, step: Step, trial: Trial) -> bool:
        ratio = compute_reduction_ratio(step, trial)
        if ratio > _EXPAND_RATIO:
            self.radius = min(2 * self.radius, max(self.radius, _MAX_RADIUS_FACTOR * step.length))
        elif not ratio >= _SHRINK_RATIO:
            self.radius /= 2
        return ratio >= MIN_ACCEPTED_RATIO


class NewtonRegion(_Region):
    """The Newton step, truncated at the radius: the exact solution for a region in the model's own metric."""

    checkpoint_fields = declare_fields("radius", misses="rejections", ever_missed="has_rejected")

    def __init__(self, memory: DefiniteMemory) -> None:
        self.memory, self.rejections, self.has_rejected = memory, 0, False

    def propose_step(self, anchor: Point, lr: float) -> Step:
        min_length, self.radius = (0.0, self.radius) if self.radius else (lr, lr)
        return self.memory.compute_newton_step(anchor, min_length, self.radius)

    def check_sufficient_decrease(self, step: Step, trial: Trial) -> bool:
        if trial.decrease > -MIN_ACCEPTED_RATIO * step.slope:
            is_accurate = abs(compute_reduction_ratio(step, trial) - 1) <= _MAX_RATIO_ERROR
            growth = _FAST_GROWTH if is_accurate else _SLOW_GROWTH
            # Do not reduce `radius` before the first rejected step.
            min_radius = self.radius * (_MIN_RADIUS_FRACTION if self.has_rejected else 1.0)
            self.radius, self.rejections = max(growth * step.length, min_radius), 0
            return True
        self.rejections, self.has_rejected = self.rejections + 1, True
        if trial.pair and self.rejections <= _MAX_MILD_REJECTIONS:
            self.radius *= _MILD_SHRINK
        elif step.length > 0:
            minimum = step.slope / (2 * (step.slope + trial.decrease)) if step.slope < 0 else 0.0  # of the parabola
            self.radius = min(self.radius, step.length) * min(max(minimum, _MIN_SHRINK), _MAX_SHRINK)
        return False

    def allow_length(self, length: float) -> None:
        super().allow_length(length)
        self.rejections = 0


class Armijo(StepControl):
    """The backtracking line search of Algorithms 3 and 4."""

    checkpoint_fields = declare_fields("fraction")

    def __init__(self, memory: DefiniteMemory) -> None:
        self.memory, self._halvings = memory, 0
        self.fraction: float | None = None  # of the Newton step

    @property
    def has_started(self) -> bool:
        return self.fraction is not None

    def propose_step(self, anchor: Point, lr: float) -> Step:
        self.fraction, self._halvings = lr if self.fraction is None else self.fraction, 0
        return self.memory.compute_newton_step(anchor).scale_by(self.fraction)

    def check_sufficient_decrease(self, step: Step, trial: Trial) -> bool:
        is_sufficient = trial.decrease >= -_ARMIJO_CONSTANT * step.slope
        self._halvings += 1
        # A failed search resumes from its last fraction, unless its pair is about to change the model.
        is_finished = is_sufficient or (trial.pair and self._halvings > _MAX_HALVINGS)
        self.fraction = 1.0 if is_finished else (self.fraction or 0.0) / 2
        return is_sufficient

    def backtrack(self, step: Step) -> Step | None:
        return step.scale_by(0.5) if self._halvings <= _MAX_HALVINGS else None

    def allow_length(self, length: float) -> None:
        self.fraction = None if self.fraction is None else 1.0


def limit_initial_step(evaluator: Evaluator, layers: Layers, lr: float) -> float:
    """Return the length of a gradient step that changes no layer by more than `lr * _MAX_RELATIVE_CHANGE`."""
    assert evaluator.point
    direction = divide_by_norm(evaluator.point.gradient, evaluator.point.norm)
    squares = evaluator.reducer.reduce_sums([layers.compute_dots(v, v) for v in (evaluator.position, direction)])
    norm_ratios = [
        math.sqrt(weight_square / direction_square)
        for shape, weight_square, direction_square in zip(layers.shapes, *squares, strict=True)
        if weight_square and direction_square and not shape.is_vector
    ]
    return lr * min(1.0, max(_MAX_RELATIVE_CHANGE * min(norm_ratios, default=math.inf), _MIN_STEP_FRACTION))
