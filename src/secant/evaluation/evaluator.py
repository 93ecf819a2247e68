"""The interface between a solver and its objective."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from secant.jacobian.cost_model import GraphSummary
from secant.jacobian.linearization import Linearization
from secant.jacobian.solver_selection import JacobianShape
from secant.linalg.bounds import Box
from secant.linalg.host import Array
from secant.linalg.reducer import Reducer
from secant.state import Record, declare_fields

# Maps an unprojected gradient to this rank's terms of the sums that are to be reduced together with the loss.
Sums = Callable[[Tensor], Sequence[Tensor]]


@dataclass(eq=False, slots=True)
class Point(Record):
    """A loss and its gradient. The loss is inf where either is undefined."""

    kind, checkpoint_fields = (
        "point",
        declare_fields("loss", "gradient", "norm", "evaluation", "projection", "position_norm"),
    )

    loss: float
    gradient: Tensor
    norm: float = math.nan  # of the gradient; for an estimate, an upper bound
    evaluation: int = 0  # the number of the closure call that computed it, or 0 for an estimate
    projection: Array | None = None  # the totals of the `Sums` that the curvature memory requested
    position_norm: float = math.nan
    raised: bool = False  # the closure raised a numerical error
    extras: Any = None  # `Evaluation.extras`
    unprojected_gradient: Tensor | None = None  # the gradient, before bounds have zeroed entries
    zero_count: int = 0  # entries of `unprojected_gradient` that are exactly zero
    overlap_change: Tensor | None = None  # of the gradient of the samples that this batch shares with the last


class Evaluator(Protocol):
    """Points are given as moves from the accepted one. Only the driver accepts a move."""

    point: Point | None  # the accepted point, as last evaluated
    remaining_evaluations: float  # in this step
    evaluations: int  # so far
    reducer: Reducer
    size: int  # the number of parameters
    epsilon: float  # the machine epsilon of the coarsest parameter dtype

    @property
    def position(self) -> Tensor:
        """The accepted parameters."""

    @property
    def box(self) -> Box | None:
        """The bounds. Every point is clamped to them, and its gradient is zero at active bounds."""

    def compute_gradient(self, move: Tensor | None, sums: Sums | None = None) -> tuple[Point, list[Any]]:
        """Evaluate a trial point. Return it and the totals of `sums`, which are empty if it is undefined.

        If the closure itself moves the parameters, `move` is changed in place to match.
        """

    def require_gradient(self, move: Tensor | None = None) -> Point:
        """Evaluate a point that must be defined. Every error propagates, also a numerical one."""

    def compute_loss(self, move: Tensor, linearization: Linearization) -> tuple[float, Tensor | None]:
        """Return the loss, or inf, and the residuals weighted as in `linearization`, unless their count differs."""

    def linearize(
        self, generator: torch.Generator, memory_budget: float, max_passes: float
    ) -> tuple[Point, GraphSummary, Linearization]:
        """Evaluate the accepted point with the Jacobian of its residuals, or raise `UnsupportedLossError`."""

    def estimate_costs(self) -> tuple[Point, GraphSummary, JacobianShape]:
        """Evaluate the accepted point, and estimate what `linearize` would cost there."""

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the parameters, in the order of `position`."""

    def create_undefined_point(self) -> Point:
        """Return a point with an infinite loss and no gradient."""

    def compute_rounding_loss(self, point: Point, move: Tensor, length: float) -> float:
        """Return the relative error of the last `move`, of norm about `length`, from rounding the parameters."""

    def get_loss_resolution(self, loss: float) -> float:
        """Return the largest difference near `loss` that the rounding of its dtype can explain."""

    def get_loss_noise(self, loss: float) -> float:
        """Return `get_loss_resolution(loss)` plus the noise that has been observed beyond it."""
