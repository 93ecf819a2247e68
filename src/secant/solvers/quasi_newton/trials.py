"""The evaluation of one step from an anchor."""

import math
from dataclasses import replace

from torch import Tensor

from secant.curvature.memory import Anchor, Memory, Pair, Step
from secant.evaluation.evaluator import Evaluator, Point
from secant.solvers.base import Outcome, Trial

MAX_ROUNDING_FRACTION = 0.3  # of a step; if more is lost to rounding, the pair does not measure the curvature
_MAX_CLIPPED_FRACTION = 0.02  # of a step's length; with less clipping, the memory can reuse its coordinates
# Multiples of the slopes at both ends. On a smooth objective the loss changes by at most about their sum.
_MAX_ANCHOR_ERROR, _MAX_LOSS_JUMP = 10, 1e3


def evaluate_step(
    evaluator: Evaluator, current: Point, anchor: Anchor, step: Step, memory: Memory | None = None
) -> Trial:
    """Return an invalid trial, or a rejected one that the caller may accept.

    The products of `memory` with the new gradient are reduced across ranks in the same message as the loss.
    """
    move = step.vector if anchor.offset is None else anchor.offset + step.vector
    if not math.isfinite(step.length):
        return Trial(Outcome.INVALID, evaluator.create_undefined_point(), move, step=step)
    if evaluator.box:
        return _evaluate_bounded_step(evaluator, current, anchor, step, move)

    def compute_sums(gradient: Tensor) -> list[Tensor]:
        move_slopes = [] if move is step.vector else [current.gradient.dot(move), gradient.dot(move)]
        projections = memory.compute_local_projection([gradient]) if memory else []
        return [gradient.dot(step.vector), *move_slopes, *projections]

    point, totals = evaluator.compute_gradient(move, compute_sums)
    if not totals:
        return Trial(Outcome.INVALID, point, move, step=step)
    if not isinstance(totals[-1], float):
        point.projection = totals[-1]
    slopes = (step.slope, totals[0]) if move is step.vector else (totals[1], totals[2])
    return _build_trial(evaluator, current, anchor, Pair(anchor.point, point, step, totals[0]), move, slopes)


def _evaluate_bounded_step(evaluator: Evaluator, current: Point, anchor: Anchor, proposed: Step, move: Tensor) -> Trial:
    """Project `move` onto the bounds. The pair has the projected step."""
    assert evaluator.box
    is_active = evaluator.box.get_active_mask(evaluator.position, current.gradient)
    move = evaluator.box.clip_step(evaluator.position, move).masked_fill_(is_active, 0)

    def compute_step_vector() -> Tensor:  # only after the evaluation, since a closure that projects changes `move`
        return move if anchor.offset is None else move - anchor.offset

    def compute_sums(gradient: Tensor) -> list[Tensor]:
        clipped = (s := compute_step_vector()) - proposed.vector
        factors = (gradient, s), (current.gradient, move), (gradient, move), (s, s), (anchor.point.gradient, s)
        return [left.dot(right) for left, right in (*factors, (clipped, clipped))]

    point, totals = evaluator.compute_gradient(move, compute_sums)
    if not totals:
        return Trial(Outcome.INVALID, point, move, step=proposed)
    (end_slope, before, after, square, slope, clipped_square), step = totals, proposed
    if math.sqrt(clipped_square) > _MAX_CLIPPED_FRACTION * proposed.length:
        curvature = proposed.curvature * slope / proposed.slope if slope < 0 and proposed.slope < 0 else 0.0
        vector = compute_step_vector()
        step = Step(vector, evaluator.reducer.compute_norm(vector, square), min(slope, 0.0), curvature, share=0.0)
    trial = _build_trial(evaluator, current, anchor, Pair(anchor.point, point, step, end_slope), move, (before, after))
    if trial.step is step:  # the step control updates its radius from the length that it proposed
        trial.step = replace(step, length=proposed.length)
    return trial


def _build_trial(
    evaluator: Evaluator, current: Point, anchor: Anchor, pair: Pair, move: Tensor, slopes: tuple[float, float]
) -> Trial:
    step, point = pair.step, pair.end
    decrease, noise = pair.start.loss - point.loss, evaluator.get_loss_noise(current.loss)
    slope_sum = abs(step.slope) + abs(pair.end_slope)
    if anchor.is_interpolated and abs(decrease) > _MAX_ANCHOR_ERROR * slope_sum + noise:
        # The anchor's error exceeds the effect of the step, but the whole move is still a valid secant.
        step = Step(move, evaluator.reducer.compute_norm(move), slopes[0], max(0.0, slopes[1] - slopes[0]), share=0.0)
        return _build_trial(evaluator, current, Anchor(current), Pair(current, point, step, slopes[1]), move, slopes)
    lost = evaluator.compute_rounding_loss(point, move, step.length)
    is_smooth = abs(decrease) <= _MAX_LOSS_JUMP * slope_sum + noise
    has_curvature = is_smooth and lost < MAX_ROUNDING_FRACTION and step.length > 0 and math.isfinite(pair.curvature)
    if abs(decrease) <= noise:  # the slopes still resolve a decrease that the losses cannot
        decrease = -(step.slope + pair.end_slope) / 2
    return Trial(Outcome.REJECTED, point, move, slopes, decrease, lost, pair if has_curvature else None, step)
