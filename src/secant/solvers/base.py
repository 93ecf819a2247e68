"""The interface between a driver and its solver, and what all solvers share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from secant.curvature.memory import Pair, Step
from secant.evaluation.evaluator import Evaluator, Point
from secant.state import Stateful
from secant.torch_internals import foreach


class GroupFactors(NamedTuple):
    """The learning rates and weight decays of the groups, with one item per tensor of the flat parameters."""

    sizes: list[int]
    relative_lrs: list[float]  # divided by the largest `lr`
    weight_decays: list[float]

    def apply_lrs(self, step: Tensor) -> None:
        if min(self.relative_lrs) < 1:
            foreach.mul_(step.split_with_sizes(self.sizes), self.relative_lrs)

    def compute_decay(self, weights: Tensor, step: Tensor) -> Tensor:
        """Return relative lr · weight decay · `weights`, and 0 where `step` is 0, so masked entries do not decay."""
        decay = torch.ne(step, 0, out=torch.empty_like(step)).mul_(weights)
        factors = [lr * weight_decay for lr, weight_decay in zip(self.relative_lrs, self.weight_decays, strict=True)]
        foreach.mul_(decay.split_with_sizes(self.sizes), factors)
        return decay


@dataclass(slots=True)
class StepOptions:
    """The options of one step."""

    lr: float
    max_iter: int = 1
    max_eval: float = math.inf
    tolerance_grad: float = 0.0
    tolerance_change: float = 0.0
    stop_at_minimum: bool = True  # False continues to rounding error
    first_rates: Tensor | None = None  # in full batch, each entry's fraction of `lr`, if the groups differ
    # On mini-batches:
    peak_lr: float = 1.0  # the highest `lr` of the schedule
    momentum: Any = 0.0
    groups: GroupFactors | None = None  # if any group has a lower rate or weight decay

    @property
    def uses_minimum_test(self) -> bool:
        """Whether an estimated minimum ends the run. A `tolerance_grad` replaces that test."""
        return self.stop_at_minimum and self.tolerance_grad <= 0


class Outcome(Enum):
    ACCEPTED = auto()
    REJECTED = auto()
    INVALID = auto()  # the loss is undefined there, or the curvature model gave no step


@dataclass(eq=False, slots=True)
class Trial:
    outcome: Outcome
    point: Point
    move: Tensor  # from the accepted point
    slopes: tuple[float, float] | None = None  # gᵀ · move at its start and end, if they are reliable
    decrease: float = -math.inf  # from the anchor
    lost: float = 0.0  # the fraction of `move` lost to rounding
    pair: Pair | None = None  # if it measures the curvature
    step: Step | None = None  # for the sufficient-decrease test


class Solver(Stateful, ABC):
    """A full-batch solver. It proposes moves, which its driver accepts."""

    retry: bool  # whether an iteration continues until a trial is accepted

    @abstractmethod
    def iterate(self, evaluator: Evaluator, options: StepOptions) -> Trial:
        """Try a move from `evaluator.point`. At least one evaluation remains."""

    @abstractmethod
    def learn(self, evaluator: Evaluator) -> None:
        """Update the curvature model with the last trial now, instead of in the next iteration."""

    @abstractmethod
    def discard_trial(self) -> None:
        """Do not update the model with the last trial, which may belong to another objective."""

    @abstractmethod
    def restart(self, factor: float) -> None:
        """Multiply the curvature by `factor`, and reset all other state that describes the old objective or point."""

    def reset_curvature(self) -> None:
        """Discard the curvature model."""

    @abstractmethod
    def has_converged(self, evaluator: Evaluator) -> bool:
        """Whether the accepted point passes the solver's stationarity test."""

    @property
    @abstractmethod
    def is_exhausted(self) -> bool:
        """Whether no step remains to be tried."""

    @abstractmethod
    def get_termination_reason(self, evaluator: Evaluator) -> str:
        """Return why the solver is exhausted, as a key of `termination.STOP_MESSAGES`."""

    @abstractmethod
    def describe_termination(self, evaluator: Evaluator) -> str:
        """Return the measured values and tolerances behind `has_converged` or `get_termination_reason`."""


class StochasticSolver(Stateful, ABC):
    """A mini-batch solver: each step has a new objective."""

    min_evaluation_count = 1  # per iteration

    @property
    def newest_weight(self) -> float:
        """The weight of the last iterate in the model's parameters."""
        return 1.0

    @abstractmethod
    def iterate(
        self, evaluator: Evaluator, options: StepOptions, iterations: int
    ) -> tuple[Point | None, Tensor | None]:
        """Return the point to report, and the move to accept."""

    @abstractmethod
    def handle_edit(self, evaluator: Evaluator, edit_norm: float) -> None:
        """Adapt to an external edit of the parameters, of norm `edit_norm`."""


@contextmanager
def reset_on_failure(reset_model: Callable[[], object]) -> Iterator[None]:
    """Call `reset_model` if the block raises, since the model may be partially updated.

    An `ArithmeticError` (overflow) is then suppressed. Any other exception, such as `KeyboardInterrupt`, propagates.
    """
    try:
        yield
    except BaseException as error:
        reset_model()
        if not isinstance(error, ArithmeticError):
            raise
