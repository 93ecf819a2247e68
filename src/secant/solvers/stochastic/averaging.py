"""The solver of `OnlineQuasiNewton`: Kronecker-preconditioned steps with iterate averaging."""

import math
from functools import partial

import numpy as np
from torch import Tensor

from secant.curvature.kronecker import NESTEROV_WEIGHT, KroneckerMemory
from secant.evaluation.evaluator import Evaluator, Point
from secant.linalg.host import Array, ignore_float_errors
from secant.solvers.base import StepOptions, reset_on_failure
from secant.solvers.stochastic.base import IterationResult, MiniBatchSolver
from secant.solvers.stochastic.step_sizes import StepSizes
from secant.state import declare_fields
from secant.torch_internals import foreach

_WINDOW_DIVISOR = 16  # the average spans about the last 1/16 of the run; tuned on benchmarks/minibatch


class AveragingSolver(MiniBatchSolver):
    """Gradients are evaluated at the iterate, and the model's parameters are its running average.

    The average spans a fixed fraction of the run, which replaces learning-rate decay without a known horizon.
    """

    checkpoint_fields = MiniBatchSolver.checkpoint_fields | declare_fields("memory", "sizes", count="averaged_count")

    def __init__(self, memory: KroneckerMemory, sizes: StepSizes, guarded: bool) -> None:
        self.memory, self.sizes, self.guarded, self.averaged_count = memory, sizes, guarded, 0

    @property
    def newest_weight(self) -> float:
        return _WINDOW_DIVISOR / max(self.averaged_count, _WINDOW_DIVISOR)

    def reset_momentum(self) -> None:
        super().reset_momentum()
        self.averaged_count = 0

    def halve_step_size(self) -> None:
        self.sizes.halve()

    def reset_adaptation(self) -> None:
        self.sizes.restart()
        self.memory.clear()

    def handle_edit(self, evaluator: Evaluator, edit_norm: float) -> None:
        super().handle_edit(evaluator, edit_norm)
        is_pruned = evaluator.position == 0
        self.memory.momentum.masked_fill_(is_pruned, 0)
        if self.iterate_offset is not None:
            self.iterate_offset.masked_fill_(is_pruned, 0)

    def iterate(self, evaluator: Evaluator, options: StepOptions, iteration: int) -> IterationResult:
        memory, sizes, groups, step = self.memory, self.sizes, options.groups, None
        adapts = sizes.is_adaptation_due and options.lr > 0
        point, totals = self.evaluate_iterate(evaluator, partial(self._compute_sums, evaluator) if adapts else None)
        if point.loss == math.inf:
            return self.roll_back(evaluator)
        slopes: list[Array] = []  # per layer, along the last step: assumed, measured, and their change on the overlap
        if adapts:
            squares, *slopes = totals
            sizes.update_scales(np.sqrt(squares), iteration, options.peak_lr)
            slopes = [slopes[0] * memory.gradient_scale, slopes[1]] if slopes else []
            if point.overlap_change is not None and self.velocity is not None:
                change = memory.layers.compute_dots(point.overlap_change, self.velocity)
                slopes += evaluator.reducer.reduce_sums([change])
        self.velocity = None  # `compute_step` overwrites its buffer
        if evaluator.box:
            memory.momentum.masked_fill_(evaluator.box.get_active_mask(self._get_iterate(evaluator), point.gradient), 0)
        with reset_on_failure(memory.clear):
            memory.update(point, float(options.momentum))
            step = memory.compute_step(point, sizes.compute_next_lengths(iteration, options.lr))
        if step is None:
            return point, None
        if groups:
            groups.apply_lrs(step)
        self._clip_to_bounds(evaluator, step)
        if adapts:
            self._adapt_sizes(evaluator, point, step, slopes, options, iteration)
        if groups and any(groups.weight_decays):
            decay = groups.compute_decay(self._get_iterate(evaluator), step)
            foreach.mul_(memory.layers.split(decay), sizes.compute_decay_rates(iteration, options.lr))
            self._clip_to_bounds(evaluator, step.sub_(decay))
        return point, self._update_average(step) if options.lr else None

    def _get_iterate(self, evaluator: Evaluator) -> Tensor:
        return evaluator.position if self.iterate_offset is None else evaluator.position + self.iterate_offset

    def _clip_to_bounds(self, evaluator: Evaluator, step: Tensor) -> None:
        """Keep the iterate feasible. The average is then feasible too, as the box is convex."""
        if evaluator.box:
            step.copy_(evaluator.box.clip_step(self._get_iterate(evaluator), step))

    def _compute_sums(self, evaluator: Evaluator, gradient: Tensor) -> list[Tensor]:
        """Return each layer's squared norm, and the slopes of the momentum and of `gradient` along the last step."""
        memory, layers, s = self.memory, self.memory.layers, self.velocity
        slopes = [] if s is None else [layers.compute_dots(vector, s) for vector in (memory.momentum, gradient)]
        return [memory.input_scales.compute_layer_squares(layers.split(evaluator.position)), *slopes]

    @ignore_float_errors
    def _adapt_sizes(
        self, evaluator: Evaluator, point: Point, s: Tensor, slopes: list[Array], options: StepOptions, iteration: int
    ) -> None:
        """Adapt the step sizes, and shorten the step `s` in place where it is too long."""
        curvatures: list[Array] = []
        if slopes:  # between rare, large gradients, the small ones have consistent but misleading slopes
            slopes[1] = slopes[1] * np.where(slopes[1] < 0, np.minimum(self.memory.relative_norms, 1) ** 2, 1)
        if not self.guarded:
            slopes = []
        elif len(slopes) == 3:
            curvatures = [slopes[2], -slopes[0]]
        elif evaluator.remaining_evaluations:
            curvatures = self._measure_curvatures(evaluator, point, s)
        factors = self.sizes.adapt(curvatures, slopes[:2], options, iteration, self.memory.period)
        foreach.mul_(self.memory.layers.split(s), np.minimum(factors, 1).tolist())

    def _measure_curvatures(self, evaluator: Evaluator, start: Point, s: Tensor) -> list[Array]:
        """Return each layer's sᵀy on the same batch, and its sᵀBs for the B under which `s` is a Newton step."""
        memory, layers = self.memory, self.memory.layers

        def compute_sums(gradient: Tensor) -> list[Tensor]:
            dots = (layers.compute_dots(v, s) for v in (gradient - start.gradient, memory.momentum, start.gradient))
            return [*dots, *memory.input_scales.compute_sums(start, gradient)]

        move = s.clone() if self.iterate_offset is None else self.iterate_offset + s
        if not (totals := evaluator.compute_gradient(move, compute_sums)[1]):
            return [np.full(len(layers.shapes), math.nan), np.ones(len(layers.shapes))]
        measured, momentum_slopes, slopes, *input_sums = totals
        memory.input_scales.update(*input_sums)
        return [measured, -(1 - NESTEROV_WEIGHT) * memory.gradient_scale * momentum_slopes - NESTEROV_WEIGHT * slopes]

    def _update_average(self, step: Tensor) -> Tensor:
        """Add `step` to the iterate, and return the move of the average."""
        self.averaged_count, self.velocity = self.averaged_count + 1, step
        if self.averaged_count <= _WINDOW_DIVISOR:
            return step.clone()
        offset = step.clone() if self.iterate_offset is None else self.iterate_offset.add_(step)
        move = offset * self.newest_weight
        self.iterate_offset = offset.sub_(move)
        return move
