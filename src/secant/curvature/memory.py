"""The interface of a curvature memory, and the values that it takes and returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from secant.evaluation.evaluator import Point
from secant.linalg.host import Array
from secant.linalg.reducer import Reducer
from secant.state import Record, Stateful, declare_fields

# Updates correct too large an H faster than too small a one, but a long early step can saturate a network.
INITIAL_STEP_LENGTH = 0.1
POWELL_FRACTION = 0.2  # Powell's damping raises sᵀy to this fraction of sᵀBs (Nocedal and Wright, procedure 18.2)
MIN_RELATIVE_CURVATURE = 1e-5  # of |gᵀs|; where the loss is linear, rounding decides the sign of a smaller sᵀy
MAX_STEP_FACTOR = 1e30  # within the range of float32
UNDAMPED = 1.0, -1.0, 0.0  # the weights of y = end.gradient − start.gradient

Damping = float | Literal["adaptive", "powell", "relative"]
SubproblemSolver = Callable[[Array, Array], Array]  # minimises gᵀs + ½sᵀBs, given (g, B) in orthonormal coordinates


class Anchor(NamedTuple):
    """The point that a step starts from. Its gradient is evaluated, or estimated from two others."""

    point: Point
    offset: Tensor | None = None  # from the accepted point
    interpolation: tuple[Point, Point, float] | None = None  # (start, end, weight) of an estimate

    @property
    def is_interpolated(self) -> bool:
        return self.interpolation is not None and self.interpolation[2] < 1

    @classmethod
    def from_interpolation(cls, start: Point, end: Point, weight: float, loss: float, offset: Tensor) -> "Anchor":
        """Interpolate the gradient at start + weight · (end − start)."""
        norm_bound = abs(1 - weight) * start.norm + abs(weight) * end.norm
        gradient = start.gradient.lerp(end.gradient, weight)
        return cls(Point(loss, gradient, norm_bound), offset, (start, end, weight))


@dataclass(eq=False, slots=True)
class Step(Record):
    """A step s from a point with gradient g, under a model with Hessian B."""

    kind, checkpoint_fields = "step", declare_fields("vector", "length", "slope", "curvature", "share")

    vector: Tensor
    length: float
    slope: float  # gᵀs
    curvature: float  # sᵀBs
    share: float = 1.0  # s as a multiple of the step that the memory returned last, or 0 if it is no multiple

    @classmethod
    def from_vector(cls, vector: Tensor, start: Point, reducer: Reducer) -> "Step":
        """Describe a step that no model has computed as a Newton step, for which sᵀBs = −gᵀs."""
        squared_length, slope = reducer.compute_dots((vector, vector), (start.gradient, vector))
        return cls(vector, reducer.compute_norm(vector, squared_length), slope, -slope, share=0.0)

    @property
    def predicted_decrease(self) -> float:
        return -self.slope - self.curvature / 2

    def apply_rates(self, rates: Tensor | None, start: Point, reducer: Reducer) -> "Step":
        """Multiply each entry by the relative learning rate of its parameter group."""
        return self if rates is None else Step.from_vector(self.vector * rates, start, reducer)

    def scale_by(self, factor: float) -> "Step":
        if factor == 1:
            return self
        curvature = self.curvature * factor * factor
        return Step(self.vector * factor, self.length * factor, self.slope * factor, curvature, self.share * factor)


@dataclass(eq=False, slots=True)
class Pair(Record):
    """A curvature pair (s, y): a step, and the points at its ends, whose gradients differ by y."""

    kind, checkpoint_fields = "pair", declare_fields("start", "end", "step", "end_slope")

    start: Point
    end: Point
    step: Step
    end_slope: float

    @property
    def curvature(self) -> float:
        """sᵀy."""
        return self.end_slope - self.step.slope

    def compute_damping_weights(self, damping: Damping, reducer: Reducer) -> tuple[float, float, float]:
        """Return the weights of `end.gradient`, `start.gradient` and s in the damped y."""
        step = self.step
        if damping == "powell":
            threshold = min(-MIN_RELATIVE_CURVATURE * step.slope, POWELL_FRACTION * step.curvature)
            if self.curvature > threshold or not step.slope < 0:
                return UNDAMPED
            # The damped y is θy + (1 − θ)Bs, and Bs is parallel to g for a Newton step.
            theta = (1 - POWELL_FRACTION) * step.curvature / (step.curvature - self.curvature)
            return theta, (1 - theta) * step.curvature / step.slope - theta, 0.0
        if isinstance(damping, str):
            concavity = max(0, -self.curvature / step.length / step.length)
            if damping == "relative":  # the ζ at which a flat direction gets a step as long as the last
                return 1.0, -1.0, self.end.norm / step.length + concavity
            max_norm = reducer.compute_max_norm(self.start.gradient)  # the ζ of the L-NAQ authors' code
            return 1.0, -1.0, (2 if max_norm > 1e-2 else 100) * max_norm + concavity
        return 1.0, -1.0, damping


def compute_clamp_factor(length: float, min_length: float, max_length: float) -> float:
    """Return the factor that brings `length` into [min_length, max_length]."""
    factor = min(max(length, min_length), max_length) / length if 0 < length < math.inf else 1.0
    return min(factor, MAX_STEP_FACTOR)


class Memory(Stateful, ABC):
    """A quasi-Newton approximation of the Hessian. It never evaluates the objective."""

    def compute_local_projection(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Return this rank's inner products, if any, to reduce together with the loss into `Point.projection`."""
        return []

    def postpone_preconditioner(self, pair_count: int) -> None:
        """Start no preconditioner within the next `pair_count` curvature pairs."""

    @abstractmethod
    def update(self, pair: Pair | None, anchor: Anchor, retained: Sequence[Point | None]) -> None:
        """Add `pair`, and prepare steps from `anchor`, in one pass. Later anchors may interpolate `retained` points."""

    @abstractmethod
    def scale_hessian(self, factor: float) -> None: ...

    @abstractmethod
    def clear(self, initial_step_length: float = INITIAL_STEP_LENGTH) -> None:
        """Discard all curvature information."""


class DefiniteMemory(Memory):
    @abstractmethod
    def compute_newton_step(self, anchor: Point, min_length: float = 0.0, max_length: float = math.inf) -> Step:
        """Return −Hg, scaled to a length in [min_length, max_length], in one pass."""


class QuadraticMemory(Memory):
    @abstractmethod
    def solve_subproblem(self, anchor: Point, solver: SubproblemSolver) -> Step:
        """Return the step that `solver` computes in subspace coordinates, in one pass."""
