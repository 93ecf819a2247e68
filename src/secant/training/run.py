"""The state of a `fit` run and its iterations: first the warm-up with Adam, then the optimizer."""

import math
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from secant.driver.report import Status
from secant.driver.running_statistics import copy_buffers, restore_buffers
from secant.driver.stochastic import WarmUp
from secant.evaluation.errors import NonFiniteStartError
from secant.linalg.reducer import Reducer
from secant.optimizers.base import SecantOptimizer
from secant.optimizers.stochastic import OnlineOptimizer
from secant.solvers.base import StepOptions
from secant.training.loss import LossClosure
from secant.training.result import History, Row, Termination

_MAX_SKIPPED_BATCHES = 10  # in a row; more suggest that the weights are at fault rather than the data
_MAX_GRADIENT_GROWTH = 4  # at a minimum the gradient is rounding error, so its norm repeats only within a factor


@dataclass
class Run:
    optimizer: SecantOptimizer
    closure: LossClosure
    reducer: Reducer
    tolerances: dict[str, float]
    adam_steps: int
    adam_lr: float
    warm_up: WarmUp | None = None
    iteration: int = 0
    loss: float = math.nan
    gradient_norm: float = math.nan
    terms: dict[str, float] = field(default_factory=dict)  # of this rank
    termination: Termination | None = None  # as reported by the optimizer
    history: History = field(default_factory=History)
    # A Gauss-Newton step of `Auto` is followed by idle iterations, which only advance the counter, until they match its
    # cost. Budgets and the schedules of callbacks then take about the same time with either of `Auto`'s methods.
    surcharge: float = 0.0
    idle_count: float = 0.0
    start_time: float = field(default_factory=time.perf_counter)
    _skipped_batch_count: int = 0
    _term_names: list[str] = field(default_factory=list)  # the union over all ranks and iterations

    @property
    def is_stochastic(self) -> bool:
        return isinstance(self.optimizer, OnlineOptimizer)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.start_time

    @property
    def step_count(self) -> int:
        return self.iteration - int(self.idle_count)

    @property
    def pending_idle_count(self) -> int:
        return int(self.surcharge - self.idle_count)

    def build_row(self, reduce_terms: bool = True) -> Row:
        epoch = self.closure.data.epoch
        return {
            "iteration": self.iteration,
            "evaluations": self.closure.evaluation_count,
            "seconds": self.seconds,
            **({"epoch": epoch} if epoch else {}),
            "loss": self.loss,
            "gradient_norm": self.gradient_norm,
            **(self.reduce_terms(self.terms) if reduce_terms else self.terms),
        }

    def reduce_terms(self, terms: Mapping[str, float]) -> dict[str, float]:
        """Average each term over the ranks. A missing term counts as zero, so that the terms still sum to the loss."""
        if self.reducer.rank_count == 1:
            return dict(terms)
        names = self._term_names
        has_new_name, *means = self.reducer.reduce_mean(
            not terms.keys() <= set(names), *(terms.get(name, 0) for name in names), *(name in terms for name in names)
        )
        if has_new_name:
            self._term_names = list(
                dict.fromkeys(name for local in self.reducer.gather([*names, *terms]) for name in local)
            )
            return self.reduce_terms(terms)
        return {name: mean for name, mean, present in zip(names, means, means[len(names) :], strict=False) if present}

    def start(self) -> None:
        """Evaluate the starting point, unless that would consume a mini-batch."""
        if not self.is_stochastic:
            self.optimizer.refresh()
            self._take_step(max_iter=0, max_eval=1)
            self.warm_up = WarmUp(self.optimizer.driver) if self.adam_steps else None

    def iterate(self, max_eval: float) -> bool:
        """Return whether an iteration was completed."""
        if self.pending_idle_count:
            self.iteration += 1
            self.idle_count += 1
            return True
        self.optimizer.sync_parameters()
        if self.warm_up and (self.warm_up.solver.failed or self.iteration >= self.adam_steps):
            self.warm_up = None
            self.optimizer.refresh()
        elif self.warm_up and self.warm_up.parameters is not self.optimizer.driver.parameters:
            self.warm_up = WarmUp(self.optimizer.driver)
        driver = self.warm_up or self.optimizer.driver
        previous_iterations = driver.iterations
        try:
            self._take_step(max_iter=1, max_eval=max_eval, warm_up=self.warm_up)
        except NonFiniteStartError:  # raising for one bad batch would end every resumed run at the same batch
            self._skipped_batch_count += 1
            if not (self.is_stochastic and self.iteration and self._skipped_batch_count <= _MAX_SKIPPED_BATCHES):
                raise
            warnings.warn("Skipped a batch whose loss or gradient is not finite. Check the data.", stacklevel=2)
            self.closure.data.end_step()
        if is_complete := driver.iterations > previous_iterations:
            self.iteration, self._skipped_batch_count = self.iteration + 1, 0
            self.closure.data.end_step()
        elif self.termination and (
            clamps := driver.environment.edits.clamps
        ):  # no callback will run, and none can clamp
            clamps.withdraw_probe()
        return is_complete

    def reevaluate(self) -> None:
        """Evaluate the accepted point again. `termination` is kept only if the objective is unchanged."""
        loss, gradient_norm, termination = self.loss, self.gradient_norm, self.termination
        self.optimizer.driver.invalidate_evaluation()
        if self.closure.compiled:
            self.closure.compiled.schedule_check()
        with self.closure.preserve_state():
            self._take_step(max_iter=0, max_eval=1)
            statistics = copy_buffers(self.closure.norm_layers)
        driver = self.optimizer.driver
        is_same_loss = abs(self.loss - loss) <= driver.evaluator.get_loss_noise(loss)  # GPU sums are not reproducible
        if is_same_loss and self.gradient_norm <= _MAX_GRADIENT_GROWTH * gradient_norm:
            self.termination = termination
        elif not driver.environment.replay.is_random:  # the change is not noise, so keep the new running statistics
            restore_buffers(statistics)

    def evaluate_new_points(self) -> None:
        self.optimizer.refresh()
        self.reevaluate()
        if self.warm_up:
            self.warm_up.announce_change()

    def _take_step(self, max_iter: int, max_eval: float, warm_up: WarmUp | None = None) -> None:
        """Step `warm_up`, or else the optimizer. Store the values of the accepted point, also after an exception."""
        optimizer = self.optimizer
        optimizer.sync_parameters()
        self.closure.begin_step(optimizer)
        driver = warm_up or optimizer.driver
        previous_point, previous_surcharge = driver.point, getattr(optimizer, "surcharge", 0.0)
        try:
            if warm_up:
                warm_up.step(self.closure, StepOptions(self.adam_lr, max_eval=max_eval))
                return
            options = replace(optimizer.get_step_options(), max_iter=max_iter, max_eval=max_eval, **self.tolerances)  # type: ignore[arg-type]
            optimizer.step(self.closure, limits=options)
        finally:
            if point := driver.point:
                self.loss, self.gradient_norm = point.loss, point.norm
                if point is not previous_point and point.extras is not None:
                    self.terms = {name: float(term) for name, term in point.extras.items()}
        self.surcharge += getattr(optimizer, "surcharge", 0.0) - previous_surcharge
        report = optimizer.report
        is_running = report.status == Status.RUNNING or driver.stop == "one_evaluation"  # caused by `max_eval` above
        self.termination = None if is_running else (report.status, report.reason)
