"""From a damped model to a step: the active set of the bounds, and the geodesic corrections."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from secant.evaluation.evaluator import Evaluator
from secant.solvers.gauss_newton.damped_model import DampedModel

_TARGET_RATIO = 0.9  # a step with this gain ratio needs no further correction
_MIN_CORRECTIONS = 3  # Anderson mixing needs a few iterates before the loss falls monotonically
_MAX_ACTIVE_SETS = 4  # per step; each takes a factorization
_MIN_CLIPPED_RATIO = 0.99  # clipping that keeps this fraction of the predicted decrease needs no new active set


class CorrectedStep(NamedTuple):
    loss: float
    step: Tensor
    correction_count: int


class StepProposal:
    """The minimizer `step` of the model, with its `predicted_decrease`.

    Entries that would cross a bound are fixed on it, and the others are solved for again. Each step is zero at the
    `masked` entries, which must have a zero Jacobian column or not be `free`.
    """

    def __init__(
        self, model: DampedModel, ridge: float, center: Tensor, free: Tensor, masked: Tensor, evaluator: Evaluator
    ) -> None:
        self._position, self._box, self._masked = evaluator.position, evaluator.box, masked
        fixed = torch.zeros_like(center)
        for _ in range(_MAX_ACTIVE_SETS):
            self.ridge = model.factorize(ridge, free)
            self._steps = model.generate_steps(center, fixed)
            unclipped = next(self._steps).masked_fill(masked, 0)
            self.step = self._project(unclipped)
            self.predicted_decrease = model.predict_decrease(self.step.double())
            if not self._box or not (is_clipped := free & (self.step != unclipped.to(self.step))).any():
                break
            if self.predicted_decrease >= _MIN_CLIPPED_RATIO * model.predict_decrease(unclipped):
                break
            free, fixed = free & ~is_clipped, torch.where(is_clipped, self.step, fixed)

    def _project(self, step: Tensor) -> Tensor:
        step = step.to(self._position).masked_fill(self._masked, 0)
        return self._box.clip_step(self._position, step) if self._box else step

    def apply_geodesic_corrections(
        self, initial_loss: float, compute_loss: Callable[[Tensor], tuple[float, Tensor | None]], max_evaluations: int
    ) -> CorrectedStep:
        """Return the best step. `compute_loss` also returns the residuals, unless their number has changed."""
        step, best = self.step, CorrectedStep(math.inf, self.step, 0)
        target_loss = initial_loss - _TARGET_RATIO * self.predicted_decrease
        for correction_count in range(max_evaluations):
            loss, residuals = compute_loss(step)
            if loss < best.loss:
                best = CorrectedStep(loss, step, correction_count)
            elif correction_count >= _MIN_CORRECTIONS:
                break
            if best.loss <= target_loss or residuals is None or correction_count + 1 == max_evaluations:
                break
            try:
                step = self._project(self._steps.send(residuals))
            except StopIteration:
                break
        return best
