"""Levenberg-Marquardt steps with momentum and geodesic corrections."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from secant.evaluation.evaluator import Evaluator, Point
from secant.jacobian.cost_model import GraphSummary
from secant.jacobian.linear_solvers import EPS, MIN_RANK, TINY
from secant.jacobian.linearization import Linearization
from secant.jacobian.terms import MAX_CURVE_FIT_SIZE, UnsupportedLossError
from secant.solvers.base import Outcome, Solver, StepOptions, Trial
from secant.solvers.gauss_newton.corrections import CorrectedStep, StepProposal
from secant.solvers.gauss_newton.curve_fit import MAX_RATIO_ERROR, RelativeTrustRegion, is_curve_fit
from secant.solvers.gauss_newton.damped_model import DampedModel
from secant.solvers.gauss_newton.metric import Metric
from secant.solvers.gauss_newton.minimum import compute_optimality_gap
from secant.solvers.termination import describe_gap, get_gap_criterion
from secant.state import declare_fields

MOMENTUM, MAX_CORRECTIONS = 0.7, 12  # the defaults of `momentum` and `history_size`, tuned on PINNs
_TARGET_CORRECTIONS = 7  # a step that needs this many is long enough, so the damping stops falling
_INITIAL_RELATIVE_STEP = 0.02  # of a network's norm; without this limit, runs took 1.4 times as long
_INITIAL_DAMPING = 1e-2  # at most, relative to the trace of JᵀJ, as Madsen, Nielsen and Tingleff suggest
_MIN_DAMPING_FACTOR, _MAX_DAMPING_FACTOR = 0.3, 2.0  # after an accepted step, as in Nielsen's rule
_LINEAR_RATIO_ERROR = 0.01  # |gain ratio − 1| below which the damping falls twice as fast
_FIRST_GROWTH, _GROWTH_INCREASE, _MAX_GROWTH = 3.0, 1.5, 30.0  # of the damping after successive rejections
_SUFFICIENT_RATIO = 0.25  # the gain ratio below which MINPACK shortens its steps
_RANK_DECAY = 0.99  # per exact solve, so that a subspace is eventually tried again
_MAX_IDLE_ITERATIONS = 3  # without an evaluation for a trial, after which `max_eval` is reported as too low


class IterationRecord(NamedTuple):
    trial: Trial
    initial_loss: float
    summary: GraphSummary
    solver_cost: float  # of the linear algebra
    evaluation_count: int


class GaussNewtonSolver(Solver):
    """An iteration computes the Jacobian, compares steps by their losses alone, and takes the gradient at the best.

    Only the last step and a few numbers outlive an iteration, so a new objective needs no special treatment.
    """

    checkpoint_fields = declare_fields(
        "damping",
        "rank",
        "velocity",
        "gap",
        "region",
        failures="failure_count",
        doubted="is_loss_stale",
        idle="idle_count",
    )
    retry = True

    def __init__(self, momentum: float, max_corrections: int, memory_budget: float) -> None:
        self.momentum, self.max_corrections, self.memory_budget = momentum, max_corrections, memory_budget
        self.damping = 0.0  # per unit of loss, as Fan and Yuan (2005) propose; zero before the first step
        self.rank = 2.0 * MIN_RANK  # that the last subspace needed
        self.velocity: Tensor | None = None  # the last step
        self.failure_count = 0  # consecutive iterations without a step; the second starts from the lowest damping
        self.gap = math.inf  # the fraction of the loss that is left to gain, once a minimum is known to be close
        self.is_loss_stale = False  # whether the last iteration found a loss other than the stored one
        self.idle_count = 0  # consecutive iterations that had no evaluation left for a trial
        self.region = RelativeTrustRegion()  # for a curve fit

    def iterate(self, evaluator: Evaluator, options: StepOptions) -> Trial:
        try:
            trial = self.run_iteration(evaluator, options, max_passes=math.inf).trial
        except UnsupportedLossError as error:
            raise UnsupportedLossError(f"GaussNewton cannot be used here: {error}. Auto takes any loss.") from None
        if self.idle_count >= _MAX_IDLE_ITERATIONS:
            self.idle_count = 0
            raise ValueError("GaussNewton needs three evaluations per step on a loss that changes. Raise max_eval.")
        return trial

    def run_iteration(self, evaluator: Evaluator, options: StepOptions, max_passes: float) -> IterationRecord:
        stored, first_evaluation, reducer = evaluator.point, evaluator.evaluations, evaluator.reducer
        assert stored
        generator = torch.Generator().manual_seed(first_evaluation * reducer.rank_count + reducer.rank)
        point, summary, linearization = evaluator.linearize(generator, self.memory_budget, max_passes)
        has_changed = abs(point.loss - stored.loss) > 4 * evaluator.get_loss_noise(stored.loss)
        self.is_loss_stale, self.gap = has_changed and not self.is_loss_stale, math.inf
        self.idle_count = 0 if evaluator.remaining_evaluations else self.idle_count + 1
        trial, solver_cost = None, 0.0
        if not (self.is_loss_stale or self.idle_count or point.loss == math.inf):
            trial, solver_cost = self._find_step(evaluator, options, point, linearization, generator)
        # A zero step that changes the loss makes the driver test for a new objective.
        trial = trial or Trial(Outcome.REJECTED, point, torch.zeros_like(evaluator.position), (0.0, 0.0))
        return IterationRecord(trial, point.loss, summary, solver_cost, evaluator.evaluations - first_evaluation)

    def _find_step(
        self,
        evaluator: Evaluator,
        options: StepOptions,
        point: Point,
        linearization: Linearization,
        generator: torch.Generator,
    ) -> tuple[Trial | None, float]:
        """Return the accepted trial, if any, and the cost of the linear algebra."""
        box, position, gradient = evaluator.box, evaluator.position.double(), linearization.gradient
        free = ~box.get_active_mask(position, gradient) if box else torch.ones_like(position, dtype=torch.bool)
        if linearization.is_exact and (self.failure_count or evaluator.size <= MAX_CURVE_FIT_SIZE):
            gap = compute_optimality_gap(linearization, position, free, evaluator.epsilon, self.region.scales)
            self.gap = gap / (linearization.sum_of_squares or 1.0)
        if self.has_converged(evaluator) and options.uses_minimum_test:
            self.failure_count += 1
            return None, 0.0
        # An entry without a gradient does not move. If its Jacobian column is zero, zeroing it in the step leaves
        # the predicted loss unchanged. Otherwise it must be excluded from the system.
        assert point.unprojected_gradient is not None
        masked = point.unprojected_gradient == 0
        # With fewer equations than parameters the metric selects the solution, so it must not follow the position.
        row_count = linearization.shape.residual_count * evaluator.reducer.rank_count
        is_determined = row_count + int(linearization.curvature.count_nonzero()) >= evaluator.size
        is_curve = is_curve_fit(evaluator.shapes) and is_determined
        excluded = masked & (gradient != 0)
        is_diagonal = (linearization.curvature > 0) | excluded | is_curve
        if box:  # a bound applies to an entry, so its parameter keeps its coordinates
            is_diagonal |= box.low.isfinite() | box.high.isfinite()
        metric = Metric(linearization.jacobian, linearization.columns, is_diagonal, linearization.all_reduce)
        loss_scale = max(linearization.sum_of_squares, math.sqrt(TINY))
        curvatures, weights, radii = (
            (metric.column_squares + linearization.curvature) / loss_scale,
            metric.weights,
            None,
        )
        if is_curve:
            if self.failure_count:  # on the floor of a narrow valley, an entry of the gradient may round to zero
                masked &= gradient.abs() >= (evaluator.epsilon * loss_scale * metric.column_squares).sqrt()
            radii = self.region.update_radii(position, curvatures.sqrt(), is_retry=self.failure_count > 0)
            excluded, weights = masked, radii**-2
        max_square = 1.0 if is_curve else float(weights.dot(position.square())) * _INITIAL_RELATIVE_STEP**2
        damping = self._select_damping(float((curvatures / weights).sum()) or 1.0, max_square, options.lr, is_curve)
        model = DampedModel(
            linearization, metric, damping * loss_scale * weights, self.rank, generator, uses_qr=is_curve
        )
        return self._increase_damping(evaluator, model, damping, free & ~excluded, masked, radii), model.cost

    def _select_damping(self, trace: float, max_square: float, lr: float, uses_qr: bool) -> float:
        """`trace` is that of JᵀJ per unit of loss. `max_square` limits the squared length of the first step."""
        if not self.damping:
            self.damping = min(_INITIAL_DAMPING * trace, 1 / max_square if max_square else math.inf) / lr
        lowest = EPS ** (2 if uses_qr else 1.5) * trace  # what the factorization can resolve
        return min(max(0.0 if self.failure_count else self.damping, lowest), trace / EPS)

    def _increase_damping(
        self,
        evaluator: Evaluator,
        model: DampedModel,
        damping: float,
        free: Tensor,
        masked: Tensor,
        radii: Tensor | None,
    ) -> Trial | None:
        """Multiply `damping` by a growing `ridge` until a step lowers the loss. `radii` are for a curve fit."""
        loss, position = model.linearization.loss, evaluator.position
        zero = torch.zeros_like(position, dtype=torch.float64)
        center = zero if self.velocity is None else self.momentum * self.velocity.double()
        self.velocity, ridge, growth, resolution = None, 1.0, _FIRST_GROWTH, evaluator.get_loss_resolution(loss)
        limits_length = radii is not None and not self.failure_count  # a retry ignores the radii
        while evaluator.remaining_evaluations:
            proposal = StepProposal(model, ridge, center, free, masked, evaluator)
            self.rank, ridge = model.system.target_rank or _RANK_DECAY * self.rank, proposal.ridge
            length = 0.0 if radii is None else float((proposal.step / radii).abs().max())
            if limits_length and length > 1 and ridge < EPS**-4:
                ridge, center = ridge * max(2.0, length), zero
                continue
            if proposal.predicted_decrease > resolution / 8 and not torch.equal(position + proposal.step, position):
                is_extrapolated = limits_length and self.region.is_extrapolated(proposal.step)
                may_correct = not is_extrapolated and self.gap == math.inf
                point, corrected = self._evaluate_proposal(evaluator, model, proposal, radii is not None, may_correct)
                ratio = (loss - point.loss) / proposal.predicted_decrease
                if is_extrapolated and not abs(ratio - 1) < MAX_RATIO_ERROR:
                    return None  # the next iteration has the minimum radii
                if point.loss < loss:
                    if radii is not None:
                        self.region.extrapolate_step(corrected.step, 0.0 if corrected.correction_count else ratio)
                    self.damping = damping * ridge * _compute_damping_factor(ratio, corrected.correction_count)
                    self.velocity, self.failure_count, self.gap = corrected.step, 0, math.inf
                    return Trial(Outcome.ACCEPTED, point, corrected.step)
            elif center.any():
                center = zero
                continue
            elif not (proposal.predicted_decrease < -resolution and ridge < EPS**-2):  # clipping may spoil a long step
                self.failure_count += 1
                return None
            ridge, growth, center = ridge * growth, min(_GROWTH_INCREASE * growth, _MAX_GROWTH), zero
        self.damping, self.failure_count = damping * ridge, 0
        return None

    def _evaluate_proposal(
        self, evaluator: Evaluator, model: DampedModel, proposal: StepProposal, is_curve: bool, may_correct: bool
    ) -> tuple[Point, CorrectedStep]:
        """Return the best step with its point. Most steps of a curve fit need no correction, so it tries that first."""
        loss = model.linearization.loss
        if is_curve or evaluator.remaining_evaluations == 1:
            point = evaluator.compute_gradient(proposal.step)[0]
            is_sufficient = loss - point.loss >= _SUFFICIENT_RATIO * proposal.predicted_decrease
            if is_sufficient or evaluator.remaining_evaluations < 3 or not may_correct:
                return point, CorrectedStep(point.loss, proposal.step, 0)
        max_evaluations = int(
            min(self.max_corrections + 1, evaluator.remaining_evaluations - 1)
        )  # one is for the gradient
        compute_loss = partial(evaluator.compute_loss, linearization=model.linearization)
        corrected = proposal.apply_geodesic_corrections(loss, compute_loss, max_evaluations)
        if corrected.loss < loss:
            return evaluator.compute_gradient(corrected.step)[0], corrected
        return evaluator.create_undefined_point(), corrected

    def reset_momentum(self) -> None:
        self.velocity = None

    def invalidate_gap(self) -> None:
        """Another solver has moved the point."""
        self.gap = math.inf

    def learn(self, evaluator: Evaluator) -> None:
        """A trial leaves no pending update."""

    def discard_trial(self) -> None:
        """A trial leaves no pending update."""

    def restart(self, factor: float) -> None:
        if self.failure_count:
            self.damping, self.region = 0.0, RelativeTrustRegion()
        self.velocity, self.failure_count, self.gap = None, 0, math.inf

    def has_converged(self, evaluator: Evaluator) -> bool:
        return get_gap_criterion(self.gap, evaluator.epsilon).is_met

    def describe_termination(self, evaluator: Evaluator) -> str:
        return describe_gap(self.gap, evaluator.epsilon)

    @property
    def is_exhausted(self) -> bool:
        return self.failure_count >= (2 if self.gap == math.inf else 1)

    def get_termination_reason(self, evaluator: Evaluator) -> str:
        return "no_progress" if self.gap == math.inf else "stationary"


def _compute_damping_factor(ratio: float, correction_count: int) -> float:
    """Apply Nielsen's rule to the gain `ratio`, with a lower limit that rises with `correction_count`."""
    if not correction_count and abs(ratio - 1) < _LINEAR_RATIO_ERROR:
        return _MIN_DAMPING_FACTOR**2
    lowest = math.pow(_MIN_DAMPING_FACTOR, 1 - correction_count / _TARGET_CORRECTIONS)
    return min(_MAX_DAMPING_FACTOR, max(lowest, 1 - (2 * min(ratio, 1) - 1) ** 3))
