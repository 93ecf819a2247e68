"""Runs a quasi-Newton driver until it stops, confirms the minimum, and restarts from any lower point."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from secant.evaluation.closure import Evaluation
from secant.integrations.scipy.problem import MaxEvaluationsExceeded, Objective, Point
from secant.integrations.scipy.quadratic_model import QuadraticModel
from secant.linalg.host import Array
from secant.linalg.parameters import FlatParameters
from secant.optimizers.quasi_newton_factory import create_driver
from secant.optimizers.quasi_newton_options import QuasiNewtonOptions
from secant.solvers.base import StepOptions

# SciPy's status codes. Messages for _LIMIT_REACHED begin as L-BFGS-B's do, by which BoTorch tells them from failures.
SUCCESS, _LIMIT_REACHED, _STALLED, _NOT_FINITE, _STOPPED = 0, 1, 2, 3, 99
_MAX_RESTARTS = 12  # limits the cost of the Hessians where each restart gains little, as along a kink
_FIRST_PERIODIC_CHECK = 300  # iterations; more than most runs take, so that they need only the final check
_SCALED_FIRST_STEP = 0.1  # a step of one unit could take a variable to zero, where many models are singular

# The units of the variables, which may lie many orders of magnitude apart.
_MAX_SCALED_SIZE = 300  # up to this size the default memory is dense, and so can correct poor units
_MIN_SENSITIVITY = 1e-3  # of |unit × gradient|, relative to the largest; a lower one marks an accidentally small start
_MIN_POOLED_COUNT = 20  # fewer variables give no reliable variance, and poor units cost them little
_OUTLIER_FACTOR = 30  # times the median, which normally distributed values do not reach

Termination = tuple[int, str]  # status and message


@dataclass
class Solver:
    objective: Objective
    options: QuasiNewtonOptions
    history_size: int | None
    lr: float | None
    gtol: float
    ftol: float
    maxiter: float
    callback: Callable[[], None]

    def __post_init__(self) -> None:
        self.point, self.iterations = self.objective.start, 0
        self.model: QuadraticModel | None = None  # the one that has confirmed `point`
        self._stall_reason = ""

    def run(self) -> Termination:
        if not self.point.is_finite:
            return _NOT_FINITE, "The function or its gradient is not finite (NaN or inf) at x0. Choose another x0."
        try:
            return self._run_driver(self.lr) or self._confirm_or_restart()
        except MaxEvaluationsExceeded:
            return _LIMIT_REACHED, f"STOP: TOTAL NO. OF F,G EVALUATIONS EXCEEDS LIMIT. maxfun = {self.objective.nfev}."

    def _confirm_or_restart(self) -> Termination:
        """The driver also stops at a saddle point, on a plateau, and in a narrow valley if the units are poor."""
        for restart_count in range(_MAX_RESTARTS + 1):
            model = QuadraticModel(self.objective, self.point)
            if model.is_plateau:
                return _STALLED, "The Hessian is zero at x, so x need not be a minimum. Choose x0 closer to one."
            if not self.gtol and model.is_minimum():
                return self._report_minimum(model, f"the rounding error {model.resolution:.2g}")
            if restart_count == _MAX_RESTARTS or (lower := model.search_lower_point()) is None:
                break
            self.point = lower
            if termination := self._run_driver(None):
                return termination
        if not self.gtol and model.is_minimum_within_noise():
            return self._report_minimum(model, "the noise of the value, which no step lowers")
        return _STALLED, (
            f"Stalled: max |projected gradient| = {self._compute_gradient_norm():.2g} (gtol = {self.gtol or None}), "
            f"predicted decrease = {model.predicted_decrease:.2g} (rounding error = {model.resolution:.2g}), "
            f"smallest eigenvalue of the scaled Hessian = {model.min_eigenvalue:.2g}. {self._stall_reason}"
        ).strip()

    def _report_minimum(self, model: QuadraticModel, tolerance: str) -> Termination:
        self.model = model
        return SUCCESS, f"A Newton step predicts a decrease of {model.predicted_decrease:.2g}, within {tolerance}."

    def _compute_gradient_norm(self) -> float:
        return float(np.abs(self.objective.project_gradient(self.point)).max())

    def _run_driver(self, lr: float | None) -> Termination | None:
        """Run a new driver on x / units, from `point`. Return None if it stops before a tolerance or limit is met."""
        objective, unused_start = self.objective, [self.point]
        estimated_units = estimate_units(self.point, objective.high - objective.low)
        objective.units = units = np.ones_like(self.point.x) if estimated_units is None else estimated_units
        scaled_x = self.point.x / units
        weights = torch.from_numpy(scaled_x).requires_grad_()  # shares its memory with `scaled_x`

        def closure() -> Evaluation:
            point = unused_start.pop() if unused_start else objective.evaluate(scaled_x * units)
            weights.grad = torch.from_numpy(point.gradient * units)
            return Evaluation(torch.scalar_tensor(point.value, dtype=torch.float64, device="cpu"), point)

        with torch.no_grad():
            parameters = FlatParameters([weights])
        driver, _ = create_driver(self.options, parameters, self.history_size, first_step=1.0)
        if np.isfinite(objective.low).any() or np.isfinite(objective.high).any():
            low, high = (torch.from_numpy(bound / units) for bound in (objective.low, objective.high))
            driver.set_bounds({weights: (low, high)})
        if not lr and estimated_units is not None:
            # If a variable is mostly an offset, a step relative to its size would leave the basin. Polyak's step,
            # over which the linear model changes the value by |value|, does not depend on that size.
            slope = np.linalg.norm(self.point.gradient * units)
            lr = min(_SCALED_FIRST_STEP, float(abs(self.point.value) / slope) or math.inf)
        options, next_check = StepOptions(lr or 1.0, max_iter=0, stop_at_minimum=not self.gtol), 0
        periodic_check = self.iterations + _FIRST_PERIODIC_CHECK
        while True:
            previous_iterations, previous_value = driver.iterations, self.point.value
            accepted = driver.step(closure, options)
            assert accepted
            self.point, options.max_iter = accepted.extras, 1
            if driver.iterations > previous_iterations:
                self.iterations += 1
                try:
                    self.callback()
                except StopIteration:
                    return _STOPPED, "`callback` raised `StopIteration`."
            if self.gtol and (norm := self._compute_gradient_norm()) <= self.gtol:
                return SUCCESS, f"max |projected gradient| = {norm:.2g} <= gtol = {self.gtol:.2g}."
            tolerance = self.ftol * max(abs(previous_value), abs(self.point.value), 1)
            is_slow = 0 < previous_value - self.point.value <= tolerance and self.iterations >= next_check
            # At a singular minimum, such as that of x⁴, the driver would continue until the value underflows.
            if is_slow or (self.iterations >= periodic_check and not self.gtol):
                model, tolerance = QuadraticModel(objective, self.point), tolerance if is_slow else 0.0
                if model.is_minimum(tolerance) and not model.is_plateau:
                    return self._report_minimum(model, f"the tolerance {tolerance + model.resolution:.2g}")
                if not is_slow and 0 < previous_value - self.point.value <= model.resolution:
                    return None  # steps that gain only rounding error could continue until maxiter
                next_check = self.iterations + model.gradient_count  # so that checks cost at most half of a run
                periodic_check = max(periodic_check, 2 * self.iterations)
            if driver.stop:
                self._stall_reason = driver.report.reason if driver.report.status == "stalled" else ""
                return None
            if self.iterations >= self.maxiter:
                return _LIMIT_REACHED, f"STOP: TOTAL NO. OF ITERATIONS REACHED LIMIT. maxiter = {self.iterations}."


def estimate_units(point: Point, widths: Array) -> Array | None:
    """Return each variable's order of magnitude, at most the width of its bounds, or None for no scaling."""
    sizes, slopes = np.abs(point.x), np.abs(point.gradient)
    is_informative = (sizes > 0) & (slopes > 0)
    if len(sizes) > _MAX_SCALED_SIZE or not is_informative.any():
        return None
    min_units = np.nan_to_num(_MIN_SENSITIVITY * (sizes * slopes).max() / slopes)
    units = np.where(sizes > 0, np.clip(min_units, sizes, sizes.max()), sizes.max())
    median_size, median_slope = np.median(sizes[is_informative]), np.median(slopes[is_informative])
    is_typical = (sizes < _OUTLIER_FACTOR * median_size) & (slopes < _OUTLIER_FACTOR * median_slope)
    if (is_compared := is_informative & is_typical).sum() >= _MIN_POOLED_COUNT:
        # With true units, smaller variables have steeper slopes, so size × slope varies less than the slope does.
        # Otherwise the sizes differ by chance, as at a random start, and the variables share one unit.
        log_sizes, log_slopes = np.log(sizes[is_compared]), np.log(slopes[is_compared])
        if (log_sizes + log_slopes).var() > log_slopes.var():
            units[is_typical] = median_size
    units = np.where(widths > 0, np.minimum(units, widths), units)
    return np.asarray(np.exp2(np.log2(units).round().clip(-1000, 1000)))  # finite powers of two scale without rounding
