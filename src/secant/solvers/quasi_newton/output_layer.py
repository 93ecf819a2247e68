"""Fits a network's output layer first, if the targets have a large offset or scale.

Steps in all parameters would reach such targets through the hidden layers, which saturates or deactivates their units.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secant.curvature.layers import Layers
from secant.evaluation.evaluator import Evaluator, Point
from secant.linalg.parameters import FlatParameters
from secant.linalg.reducer import divide_by_norm
from secant.solvers.base import Outcome, Trial
from secant.state import Stateful, declare_fields

_LARGE_RESIDUAL = 3.0  # root mean square per output; standardised targets give about 1
_LOSS_JUMP = 100.0  # new targets raise the loss by this factor; resampling the old ones rarely does
# A move must lower the loss by this fraction, or multiply the output weights by this factor. The large source of an
# oscillating equation, whose solution is small, gives moves that do neither and that would slow convergence.
_MIN_DECREASE, _MIN_GROWTH = 0.1, 50.0
_MAX_WEIGHT_RATIO = 25.0  # of their move to the residual; less lets deep GELU layers grow, more hurts conditioning
_MAX_ATTEMPTS = 6  # at intervals that double, so that the last comes after about 60 trials
_MAX_SEARCH_EVALUATIONS = 8  # a quadratic loss needs 2
_SEARCH_TOLERANCE = 1e-6  # predicted decrease relative to the loss; about the resolution of float32
_VANISHED_RATIO = 0.01  # of a gradient's norm: allows for weight decay
_PROBE_SHIFT = 0.5  # added to vectors, so that a zeroed hidden layer with zero biases still has nonzero outputs

Flags = NDArray[np.bool_]  # one per parameter tensor


class _Iterate(NamedTuple):
    move: Tensor  # from the accepted point
    point: Point


class OutputLayerFit(Stateful):
    """Line searches along the output bias, then along the output weights with the bias kept at its minimum."""

    checkpoint_fields = declare_fields("attempts", "countdown")

    def __init__(self, parameters: FlatParameters, is_network: bool, delay: int) -> None:
        """`delay` is the number of trials before the first attempt."""
        self._is_network, self._delay = is_network, delay
        self._shapes, self._entry_counts = parameters.shapes, np.array(list(map(math.prod, parameters.shapes)))
        self._first_tensors = Layers(parameters.shapes, parameters.local_shapes).first_tensor_indices
        self._sizes = parameters.local_sizes
        self.attempts, self.countdown = _MAX_ATTEMPTS, 0  # `countdown` is in trials, until the next attempt

    def observe_objective(self, old: Point | None, new: Point, iterations: int) -> None:
        """Schedule an attempt at the start, and after a jump of the loss."""
        if not iterations or (old and new.loss > _LOSS_JUMP * abs(old.loss)):
            self.schedule_attempt()

    def schedule_attempt(self) -> None:
        if self._is_network:
            self.attempts, self.countdown = 0, self._delay

    @property
    def is_due(self) -> bool:
        return not self.countdown and self.attempts < _MAX_ATTEMPTS

    def observe_trial(self, trial: Trial) -> None:
        """Cancel the attempts if the first trial's curvature exceeds the loss, which implies a residual below 1."""
        self.countdown, pair = max(0, self.countdown - 1), trial.pair
        if not self.attempts and pair and abs(pair.start.loss) * pair.step.length * pair.step.length < pair.curvature:
            self.attempts = _MAX_ATTEMPTS

    def attempt_fit(self, evaluator: Evaluator) -> Trial | None:
        """Return an accepted trial only if the output layer has to move much farther than on ordinary targets."""
        assert evaluator.point
        best, is_residual_large = _Iterate(torch.zeros_like(evaluator.position), evaluator.point), False
        is_weight, is_bias = self._find_output_tensors(evaluator, evaluator.point)
        if is_weight.any():
            best, is_residual_large = self._fit_tensors(evaluator, best, is_weight, is_bias)
        self.attempts = self.attempts + 1 if is_residual_large or not evaluator.remaining_evaluations else _MAX_ATTEMPTS
        self.countdown = 2**self.attempts if evaluator.remaining_evaluations else 1
        weight_norm = evaluator.reducer.compute_norm(self._expand_to_entries(is_weight, best.move) * evaluator.position)
        has_decreased = evaluator.point.loss - best.point.loss > _MIN_DECREASE * abs(evaluator.point.loss)
        min_length = max(_LARGE_RESIDUAL, 0.0 if has_decreased else _MIN_GROWTH * weight_norm)
        is_long = evaluator.reducer.compute_norm(best.move) > min_length
        return Trial(Outcome.ACCEPTED, best.point, best.move) if is_long else None

    def _fit_tensors(
        self, evaluator: Evaluator, best: _Iterate, is_weight: Flags, is_bias: Flags
    ) -> tuple[_Iterate, bool]:
        """Also return whether the residual is large once the bias is at its minimum."""
        weights, biases = self._expand_to_entries(is_weight, best.move), self._expand_to_entries(is_bias, best.move)
        loss, curvature = math.inf, 0.0
        while abs(best.point.loss) < loss / 2:  # outputs with unequal weights in the loss need several searches
            loss = abs(best.point.loss)
            # If the loss ignores an offset, the slope is rounding error, and a search would absorb the targets.
            noise = math.sqrt(evaluator.epsilon) * evaluator.reducer.compute_norm(weights * best.point.gradient)
            slopes = biases * best.point.gradient
            best, new_curvature = _search_line(evaluator, best, -slopes * (slopes.abs() > noise))
            curvature = new_curvature or curvature
        # The residual's norm, in units of the outputs. Without a bias, assume a mean squared error.
        residual = math.sqrt(2 * abs(best.point.loss) / (curvature or 2.0))
        threshold = _LARGE_RESIDUAL * math.sqrt(max(1, int(self._entry_counts[is_bias].sum())))
        if max(residual, evaluator.reducer.compute_norm(best.move)) < threshold:
            return best, False
        direction = weights * best.point.gradient
        direction = divide_by_norm(direction, evaluator.reducer.compute_norm(direction)).mul_(-residual)
        if curvature and (probe := _evaluate_move(evaluator, best.move + direction)).point.loss < math.inf:
            direction -= divide_by_norm(biases * (probe.point.gradient - best.point.gradient), curvature)
        max_length = evaluator.reducer.compute_norm(direction) * _MAX_WEIGHT_RATIO
        best, weight_curvature = _search_line(evaluator, best, direction, max_length)
        if not (curvature or weight_curvature):  # a mean absolute error, as a Huber loss is for large residuals
            best = _search_line(evaluator, best, direction, abs(best.point.loss) * _MAX_WEIGHT_RATIO)[0]
        return best, residual >= threshold

    def _find_output_tensors(self, evaluator: Evaluator, current: Point) -> tuple[Flags, Flags]:
        """Return flags for the output weights and biases. Zeroing a weight zeroes the gradient of earlier layers.

        Weights are zeroed from the last on until no other has a gradient, which usually takes one evaluation.
        """
        is_weight = np.isin(range(len(self._shapes)), self._first_tensors)
        is_hidden, is_zeroed, position = np.zeros_like(is_weight), np.zeros_like(is_weight), evaluator.position
        for index in reversed(self._first_tensors):
            if is_hidden[index]:
                continue
            is_zeroed[index] = True
            move = (
                self._expand_to_entries(_PROBE_SHIFT * ~is_weight, position)
                - self._expand_to_entries(is_zeroed, position) * position
            )
            move, point = _evaluate_move(evaluator, move)
            if point.loss == math.inf:  # as for the direction of a normalised weight
                is_zeroed[index] = False
                continue
            old, new = divide_by_norm(current.gradient, current.norm), divide_by_norm(point.gradient, current.norm)
            values = position + move
            products = old * old, new * new, values * values, new * values
            sums = [torch.stack([part.sum() for part in product.split(self._sizes)]) for product in products]
            old_squares, new_squares, squares, alignments = evaluator.reducer.reduce_sums(sums)
            # A penalty's gradient remains, but it is small and within 60 degrees of the parameters.
            is_penalty = 2 * alignments >= np.sqrt(new_squares * squares)
            is_hidden |= is_penalty & (new_squares <= _VANISHED_RATIO**2 * old_squares)
        is_bias = ~is_hidden & ~is_weight
        if not is_bias.any() and (~is_hidden).sum() > 1:  # a bias that does not follow its weight is the smallest
            is_bias[min(np.flatnonzero(~is_hidden), key=lambda i: (self._entry_counts[i], len(self._shapes[i])))] = True
        return is_zeroed & ~is_hidden & ~is_bias & is_hidden.any(), is_bias

    def _expand_to_entries(self, values: NDArray[Any], like: Tensor) -> Tensor:
        """Return a vector that repeats one value per tensor over its entries."""
        return torch.cat([like.new_full((size,), float(v)) for size, v in zip(self._sizes, values, strict=True)])


def _evaluate_move(evaluator: Evaluator, move: Tensor) -> _Iterate:
    """The point is undefined if no evaluation remains."""
    move = evaluator.box.clip_step(evaluator.position, move) if evaluator.box else move
    if not evaluator.remaining_evaluations:
        return _Iterate(move, evaluator.create_undefined_point())
    return _Iterate(move, evaluator.compute_gradient(move)[0])


def _search_line(
    evaluator: Evaluator, start: _Iterate, direction: Tensor, max_length: float = math.inf
) -> tuple[_Iterate, float]:
    """Return the lowest iterate along `direction`, and the last positive curvature measured, or 0."""
    direction = divide_by_norm(direction, evaluator.reducer.compute_norm(direction))
    best, curvature, (slope,) = start, 0.0, evaluator.reducer.compute_dots((start.point.gradient, direction))
    length = -2 * abs(start.point.loss) / slope if slope else 0.0  # exact for a parabola whose minimum is 0
    for _ in range(_MAX_SEARCH_EVALUATIONS):
        length = min(length, max_length)
        if not (evaluator.remaining_evaluations and -slope * length > _SEARCH_TOLERANCE * abs(best.point.loss)):
            break
        trial = _evaluate_move(evaluator, best.move + length * direction)
        if trial.point.loss == math.inf:
            length /= 10
            continue
        if (change := trial.point.loss - best.point.loss) < 0:
            (new_slope,) = evaluator.reducer.compute_dots((trial.point.gradient, direction))
            best, slope, new_curvature = trial, new_slope, (new_slope - slope) / length
            max_length -= length
        else:
            new_curvature = 2 * (change / length - slope) / length
        curvature = new_curvature if new_curvature > 0 else curvature
        length = -slope / new_curvature if new_curvature > 0 else 2 * length
    return best, curvature
