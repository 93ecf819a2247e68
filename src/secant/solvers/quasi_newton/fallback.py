"""Steepest-descent steps, which are tried before a stall is reported. They also check the gradient."""

from torch import Tensor

from secant.curvature.memory import Anchor, Step
from secant.evaluation.evaluator import Evaluator, Point
from secant.linalg.reducer import divide_by_norm
from secant.solvers.base import Outcome, Trial
from secant.solvers.quasi_newton.trials import MAX_ROUNDING_FRACTION, evaluate_step
from secant.state import Stateful, declare_fields

_LENGTH_COUNT = 10  # per direction: 0.1, 0.01, ... times the parameters, to below √ε of float64
_SIGNIFICANCE = 10  # a change of the loss must exceed its resolution by this factor to count
_DECREASE_MARGIN = 25  # a decrease must exceed the resolution by this factor, or rounding would restart the run forever
_NOISE_MARGIN = 3  # times the observed noise, which is the maximum of only a few samples
_SLOPE_TOLERANCE = 0.1  # relative; allows for third derivatives and for a gradient in low precision
_MATCH_TOLERANCE = 0.2  # relative, between the slope errors at two lengths; that of noise changes tenfold


class SteepestDescentFallback(Stateful):
    """Backtracks along the gradient, and then along the gradient in units of each parameter's magnitude.

    The second direction moves a large, flat parameter that a small, stiff one dominates, as an amplitude beside a rate.
    Last come steps of growing length on the `unexplored` entries, whose gradient no quasi-Newton step has changed.
    """

    checkpoint_fields = declare_fields("slope_error", tried="step_index", agreements="match_count")

    def __init__(self) -> None:
        self.step_index = 0
        self.slope_error = 0.0  # the finite difference of the loss less the directional derivative
        self.match_count = 0  # consecutive lengths at which `slope_error` has recurred

    @property
    def has_wrong_gradient(self) -> bool:
        """Whether three lengths had the same slope error, which noise, a jump or curvature does not cause."""
        return self.match_count >= 2

    @property
    def is_exhausted(self) -> bool:
        return self.step_index >= 3 * _LENGTH_COUNT

    def try_step(self, evaluator: Evaluator, current: Point, unexplored: Tensor | None = None) -> Trial:
        """Return the next trial, which is accepted if its decrease is well above rounding error."""
        is_long = self.step_index >= 2 * _LENGTH_COUNT
        step = self._compute_step(evaluator, current, unexplored if is_long else None)
        trial = evaluate_step(evaluator, current, Anchor(current), step)
        slopes, trial.slopes = trial.slopes, None  # or the monitor would take a long step's nonlinearity for noise
        change, resolution = trial.point.loss - current.loss, evaluator.get_loss_resolution(current.loss)
        noise = _NOISE_MARGIN * evaluator.get_loss_noise(current.loss)
        if trial.pair and -change > _DECREASE_MARGIN * resolution + noise:
            trial.outcome = Outcome.ACCEPTED
            return trial
        is_direction_done = trial.lost >= MAX_ROUNDING_FRACTION
        if is_long:
            is_direction_done = not change <= _SIGNIFICANCE * resolution + noise
        elif slopes and step.length and not is_direction_done:
            (before, after), error = slopes, change - sum(slopes) / 2
            tolerance = abs(after - before) + _SLOPE_TOLERANCE * abs(before) + _SIGNIFICANCE * resolution
            # Cross-entropy rounds to zero long before its gradient does.
            is_saturated = not change and abs(current.loss) < evaluator.epsilon
            self._record_slope_error(error / step.length if abs(error) > tolerance and not is_saturated else 0.0)
            is_direction_done = max(-before, abs(error)) <= _SIGNIFICANCE * resolution
        self.step_index += _LENGTH_COUNT - self.step_index % _LENGTH_COUNT if is_direction_done else 1
        if self.step_index == 2 * _LENGTH_COUNT and unexplored is None:
            self.step_index += _LENGTH_COUNT
        return trial

    def _record_slope_error(self, error: float) -> None:
        if not self.has_wrong_gradient:
            is_match = abs(error - self.slope_error) < _MATCH_TOLERANCE * abs(error)
            self.match_count, self.slope_error = self.match_count + 1 if is_match else 0, error

    def _compute_step(self, evaluator: Evaluator, point: Point, unexplored: Tensor | None) -> Step:
        is_scaled, exponent = divmod(self.step_index, _LENGTH_COUNT)
        position, reducer = evaluator.position, evaluator.reducer
        factor, direction = -(0.1 ** (exponent + 1)), divide_by_norm(point.gradient, point.norm)
        if unexplored is not None:
            vector = (
                point.gradient.sign().mul_(unexplored).mul_(-(10.0 ** (exponent - 1)) * (point.position_norm or 1.0))
            )
        elif is_scaled:
            direction *= position
            vector = direction.div_(reducer.compute_max_norm(direction) or 1.0).mul_(position).mul_(factor)
        else:
            vector = direction.mul_(factor * (reducer.compute_norm(position) or 1.0))
        return Step.from_vector(vector, point, reducer)
