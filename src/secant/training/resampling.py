"""`fit(resample=)`: adapts the period between draws to how fast the optimizer overfits the points."""

import math
from collections.abc import Callable

import torch

from secant.driver import randomness
from secant.state import Stateful, declare_fields
from secant.training.run import Run

# Periods are in iterations.
_INITIAL_PERIOD = 50.0  # about the cost of the most expensive Gauss-Newton step
_MIN_PERIOD = 10.0  # a draw costs at least one evaluation, which is then a tenth of the total
_MAX_PERIOD = 1000.0  # overfitting is only measured at a draw, so this bounds the iterations that it can waste
_MIN_STEPS = 3  # per draw; the first Gauss-Newton step fits the regions that the old points missed, and can overshoot
_MIN_FACTOR, _MAX_FACTOR = 0.5, 1.5  # limit the change of the period, because one gap is a noisy estimate
_TARGET_GAP = 0.7  # relative to the trained loss; below 1, that loss is within a factor of two of the true one
_MIN_STAGNANT_DRAWS = 100  # the loss on new points is noisy, so long runs without a new minimum are normal


class Resampling(Stateful):
    checkpoint_fields = declare_fields(
        "period",
        iteration="draw_iteration",
        step="draw_step",
        lowest="lowest_loss",
        draws="draw_count",
        lowest_at="lowest_draw",
        seeds="rng_states",
    )

    def __init__(self, resample: Callable[[], object], device: torch.device) -> None:
        self._resample, self._device = resample, device
        self.period, self.lowest_loss = _INITIAL_PERIOD, math.inf
        self.draw_iteration = self.draw_step = self.draw_count = self.lowest_draw = 0
        self.rng_states: randomness.RngStates = {}  # before the last draw

    def draw_points(self) -> None:
        self.rng_states = randomness.get_rng_states(self._device)
        self._resample()

    def draw_initial_points(self) -> None:
        """A resumed run draws its last points again, if `resample` depends only on the global generators."""
        current, saved = randomness.get_rng_states(self._device), self.rng_states
        randomness.set_rng_states(self._device, saved or current)
        self.draw_points()
        if saved:
            randomness.set_rng_states(self._device, current)

    def is_due(self, run: Run, target_loss: float) -> bool:
        period = _MIN_PERIOD if run.loss <= target_loss else self.period
        return run.iteration - self.draw_iteration >= period and run.step_count - self.draw_step >= _MIN_STEPS

    def update_period(self, run: Run, trained_loss: float) -> bool:
        """Compare the loss before a draw with `run.loss` after it. Return whether their gap is within the target."""
        gap, target_gap = run.loss - trained_loss, _TARGET_GAP * abs(trained_loss)
        factor = min(max(math.sqrt(target_gap / gap), _MIN_FACTOR), _MAX_FACTOR) if gap > 0 else _MAX_FACTOR
        self.period = min(max(self.period * factor, _MIN_PERIOD), _MAX_PERIOD)
        self.draw_iteration, self.draw_step, self.draw_count = run.iteration, run.step_count, self.draw_count + 1
        if run.loss < self.lowest_loss:
            self.lowest_loss, self.lowest_draw = run.loss, self.draw_count
        return gap <= target_gap

    def reset_lowest_loss(self) -> None:
        """Call this after a change of the objective, which makes earlier losses incomparable."""
        self.lowest_loss = math.inf

    @property
    def is_stagnant(self) -> bool:
        return self.draw_count - self.lowest_draw >= max(_MIN_STAGNANT_DRAWS, self.lowest_draw)
