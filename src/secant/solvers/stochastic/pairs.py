"""The solvers of the paper's mini-batch methods, which store curvature pairs."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from secant.curvature.memory import Anchor, Pair, Step
from secant.curvature.pairs import LBFGSMemory, LSR1Memory
from secant.curvature.scaling import Scaling
from secant.evaluation.evaluator import Evaluator, Point
from secant.linalg.host import Array
from secant.solvers.base import StepOptions, Trial, reset_on_failure
from secant.solvers.quasi_newton.anchors import AnchorRule, Momentum
from secant.solvers.quasi_newton.trials import evaluate_step
from secant.solvers.stochastic.base import IterationResult, MiniBatchSolver
from secant.solvers.stochastic.growth import WeightGrowth
from secant.solvers.stochastic.schedule import RECOVERY_RATE, RadiusSchedule
from secant.state import declare_fields

MAX_ADAPTIVE_MOMENTUM = 0.9  # the bound on μ in the paper's mini-batch methods
_MAX_DECAY_STEP = 0.2  # caps the ‖step‖/‖w‖ that multiplies `weight_decay`, as `OnlineQuasiNewton` does by default
_RELATIVE_STEP = 0.25  # of a layer's scale, per unit of radius; tuned on benchmarks/minibatch/sweep.py


def _compute_momentum_gain(momentum: Any) -> float:
    """Return 1/(1 − μ), the total displacement per unit of step."""
    return 1 / (1 - (MAX_ADAPTIVE_MOMENTUM if momentum == "adaptive" else float(momentum)))


class PairSolver(MiniBatchSolver):
    """With `scaling=None` it follows the paper: no change of variables, and no adaptation to the problem's scale."""

    checkpoint_fields = MiniBatchSolver.checkpoint_fields | declare_fields(
        "schedule", "memory", "anchors", "pair", "scaling", "growth"
    )

    def __init__(
        self, memory: LBFGSMemory | LSR1Memory, anchors: AnchorRule, schedule: RadiusSchedule, scaling: Scaling | None
    ) -> None:
        self.memory, self.anchors, self.schedule, self.scaling = memory, anchors, schedule, scaling
        self.growth = WeightGrowth(scaling.layers) if scaling else None
        self.pair: Pair | None = None  # not yet in `memory`

    def halve_step_size(self) -> None:
        self.schedule.multiply_trust_factor(0.5)

    def reset_adaptation(self) -> None:
        self.pair = None
        self.schedule.restart()
        if self.scaling and self.growth:
            self.scaling.restart()
            self.growth.restart()

    def reset_momentum(self) -> None:
        super().reset_momentum()
        self.anchors.restart()

    def _reset_model(self) -> None:
        self.memory.clear()
        self.anchors.restart()

    def handle_edit(self, evaluator: Evaluator, edit_norm: float) -> None:
        super().handle_edit(evaluator, edit_norm)
        if self.scaling and isinstance(self.anchors, Momentum) and self.anchors.velocity is not None:
            self.anchors.velocity = self.anchors.velocity.masked_fill(evaluator.position == 0, 0)  # pruned weights

    def _locate_anchor(self, evaluator: Evaluator, current: Point, options: StepOptions) -> Anchor | None:
        if isinstance(self.anchors, Momentum):
            self.anchors.momentum = options.momentum
        return self.anchors.locate_anchor(evaluator, current, None, self.memory) if options.lr else None

    def _propose_step(
        self, evaluator: Evaluator, anchor: Anchor, evaluated: Point, options: StepOptions, iteration: int
    ) -> Step:
        """Add `self.pair` to the memory and return a step, whose length and slope are estimates. Overflow gives 0."""
        pair, self.pair = self.pair, None
        with reset_on_failure(self._reset_model):
            if self.scaling and self.growth:
                if not self.scaling.step_count:  # stored pairs are in other variables
                    self.memory.clear()
                relative_step = _RELATIVE_STEP * math.pow(_compute_momentum_gain(options.momentum), -0.25)
                self.scaling.update(evaluated, relative_step)
                start = self.scaling.scale_point(anchor.point)
                radius = self.schedule.compute_radius(iteration, options.peak_lr)
                self.memory.update(pair and self.scaling.scale_pair(pair, radius), Anchor(start), ())
                step = self.schedule.compute_step(self.memory, start, iteration, options.lr)
                relative_step *= step.length
                self.scaling.unscale_step(step.vector, relative_step)
                self.growth.add_to_step(evaluator, step, anchor.point.gradient, relative_step)
                step.vector.mul_(torch.ne(evaluated.gradient, 0, out=torch.empty_like(step.vector)))  # masked entries
                step = replace(step, length=relative_step * (evaluated.position_norm or 1.0))
            else:
                self.memory.update(pair, anchor, ())
                step = self.schedule.compute_step(self.memory, anchor.point, iteration, options.lr)
            if not math.isfinite(step.length):
                raise FloatingPointError(f"The step's length is {step.length}.")
            if options.groups:
                options.groups.apply_lrs(step.vector)
            return step
        return Step(torch.zeros_like(anchor.point.gradient), 0.0, 0.0, 0.0)

    def _correct_step(
        self, proposed: Step, length: float, slope: float, sums: list[Array], options: StepOptions
    ) -> Step:
        """Return `proposed` with its measured `length` and `slope`, and pass `sums` to the input scales."""
        if self.scaling:
            self.scaling.update_inputs(sums)
            is_deflected = slope > 0.5 * proposed.slope * (min(options.groups.relative_lrs) if options.groups else 1)
        elif math.isclose(length, proposed.length, rel_tol=1e-3):
            return proposed
        else:
            is_deflected = slope * proposed.length > 0.5 * proposed.slope * length
        if is_deflected:  # clipping or group rates removed half of the slope, and the model would repeat this step
            self.memory.clear()
        return Step(proposed.vector, length, slope, -slope)

    def _add_decay(self, evaluator: Evaluator, move: Tensor, step: Step, point: Point, options: StepOptions) -> Tensor:
        if not (options.groups and any(options.groups.weight_decays) and point.position_norm > 0):
            return move
        rate = min(_compute_momentum_gain(options.momentum) * step.length / point.position_norm, _MAX_DECAY_STEP)
        return move.sub(options.groups.compute_decay(evaluator.position, step.vector), alpha=rate)


class SameBatchSolver(PairSolver):
    """Evaluates the anchor and the trial point on the same batch, so that a pair has no sampling noise."""

    checkpoint_fields = PairSolver.checkpoint_fields | declare_fields(fixed="is_objective_fixed")
    min_evaluation_count = 2
    is_objective_fixed = True  # whether the last two evaluations of one accepted point gave the same loss

    def iterate(self, evaluator: Evaluator, options: StepOptions, iteration: int) -> IterationResult:
        stored, pair, reducer = evaluator.point, self.pair, evaluator.reducer
        lookahead = self._locate_anchor(evaluator, stored, options) if stored else None
        anchor = lookahead or Anchor(evaluator.require_gradient())
        current = stored if lookahead and stored else anchor.point
        if not evaluator.remaining_evaluations:
            return current, None
        step = self._propose_step(evaluator, anchor, anchor.point, options, iteration)
        if self.scaling or options.groups:
            s = step.vector
            sums = self.scaling.compute_input_sums(pair.start, pair.end.gradient) if self.scaling and pair else []
            square, slope, *input_sums = reducer.reduce_sums([s.dot(s), anchor.point.gradient.dot(s), *sums])
            step = self._correct_step(step, reducer.compute_norm(s, square), slope, input_sums, options)
        trial = evaluate_step(evaluator, anchor.point, anchor, step)
        self.pair, accepted = trial.pair, self.schedule.check_sufficient_decrease(step, trial)
        if self.scaling and trial.pair:
            self.schedule.adapt_on_same_batch(trial.pair, options, iteration)
        if lookahead and (not accepted or self._may_increase_loss(current, anchor.point, step, trial)):
            stored_loss = current.loss
            current = evaluator.require_gradient() if evaluator.remaining_evaluations else anchor.point
            self.is_objective_fixed = current.loss == stored_loss
            accepted = accepted and trial.point.loss <= current.loss
        if accepted and (lookahead or not self.scaling or trial.point.loss <= current.loss):
            self.anchors.accept_move(current, trial.move, None)
            self.velocity = trial.move
            return trial.point, self._add_decay(evaluator, trial.move, step, trial.point, options)
        self.anchors.reject_trial(anchor)
        return current, None

    def _may_increase_loss(self, current: Point, anchor: Point, step: Step, trial: Trial) -> bool:
        """Compare the trial's loss with the anchor's tangent at `current`, a lower bound if the loss is convex."""
        if not (self.scaling and trial.slopes):
            return False
        bound = anchor.loss - (trial.slopes[0] - step.slope)
        return trial.point.loss > (min(bound, current.loss) if self.is_objective_fixed else bound)


class CrossBatchSolver(PairSolver):
    """One evaluation per step. A pair has the gradients of two consecutive batches, or those of their overlap."""

    def iterate(self, evaluator: Evaluator, options: StepOptions, iteration: int) -> IterationResult:
        pending = self.pair if self.pair and self.pair.step.length > 0 and self.velocity is not None else None
        point, totals = self.evaluate_iterate(evaluator, partial(self._compute_sums, pending) if pending else None)
        if point.loss == math.inf:
            result, self.pair = self.roll_back(evaluator), None
            return result
        completed = None
        if pending and totals:
            move_slope, end_slope, slope, square, *input_sums = totals
            step = self._correct_step(pending.step, length := math.sqrt(square), slope, input_sums, options)
            completed = Pair(pending.start, point, step, end_slope) if length else None
            if self.scaling and completed and options.lr:
                self.schedule.adapt_across_batches(move_slope, completed, options, iteration)
                if self.schedule.is_overshooting:  # the shorter steps could not stop the momentum
                    self.anchors.restart()
        if overlap_pair := self._build_overlap_pair(evaluator, point):
            self.anchors.previous = overlap_pair.start
        self.pair = overlap_pair or completed
        anchor = self._locate_anchor(evaluator, point, options) or Anchor(point)
        step = self._propose_step(evaluator, anchor, point, options, iteration)
        move = step.vector if anchor.offset is None else anchor.offset + step.vector
        if evaluator.box:
            move = evaluator.box.clip_step(evaluator.position, move)
            step.vector = move if anchor.offset is None else move - anchor.offset
        self.anchors.accept_move(point, move, None)
        self.schedule.multiply_trust_factor(RECOVERY_RATE)
        self.pair = Pair(anchor.point, anchor.point, step, math.nan)  # the next batch supplies its end
        self.velocity = self._add_decay(evaluator, move, step, point, options)
        return point, self.velocity

    def _compute_sums(self, pair: Pair, gradient: Tensor) -> list[Tensor]:
        assert self.velocity is not None
        s, input_sums = pair.step.vector, self.scaling.compute_input_sums(pair.start, gradient) if self.scaling else []
        return [gradient.dot(self.velocity), gradient.dot(s), pair.start.gradient.dot(s), s.dot(s), *input_sums]

    def _build_overlap_pair(self, evaluator: Evaluator, point: Point) -> Pair | None:
        """Return the pair of the samples that the last two batches share, if any."""
        if point.overlap_change is None or (s := self.velocity) is None:
            return None
        gradient, reducer = point.gradient - point.overlap_change, evaluator.reducer
        gradient_square, step_square, slope, end_slope = reducer.compute_dots(
            (gradient, gradient), (s, s), (gradient, s), (point.gradient, s)
        )
        start = Point(math.nan, gradient, reducer.compute_norm(gradient, gradient_square))
        pair = Pair(start, point, Step(s, reducer.compute_norm(s, step_square), slope, -slope), end_slope)
        return pair if pair.step.length > 0 and math.isfinite(pair.curvature) else None
