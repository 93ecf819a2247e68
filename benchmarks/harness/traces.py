"""One timed training run, its record on disk, and the comparison of two."""

import contextlib
import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.problems.suite import PROBLEMS, WITH_POSITIVE_MINIMUM

MAX_EVALUATIONS = 3000


class BudgetExceeded(BaseException):
    """Not an Exception, so that no solver catches it."""


class LossRecorder:
    """The closure that every solver calls. It records each loss with its time, and ends the run.

    On one thread, processor time is wall time less whatever other programs take. The test error is not timed. It is
    measured at a new lowest loss, whenever the elapsed time has grown by 3%.
    """

    def __init__(self, problem, seconds=math.inf, evaluations=MAX_EVALUATIONS, target=-math.inf, target_error=math.inf):
        self.problem, self.params = problem, list(problem.model.parameters())
        self.seconds, self.evaluations, self.target, self.target_error = seconds, evaluations, target, target_error
        self.clock = time.process_time if self.params[0].is_cpu else time.perf_counter
        self.rows, self.min_loss, self.error, self.next_test_seconds = [], math.inf, math.nan, 0.0

    def start(self):
        for _ in range(3):  # warm-up: exclude torch's lazy initialization
            self.problem.loss().backward(inputs=self.params)
        self.start_time = self.clock()

    def closure(self, backward=True):
        self.problem.model.zero_grad()
        with torch.enable_grad():
            loss = self.problem.loss()
            if backward:
                loss.backward(inputs=self.params)
        self.record(loss)
        return loss

    def record(self, loss):
        value, seconds = loss.item(), self.clock() - self.start_time
        if value < self.min_loss:
            self.min_loss = value
            if self.problem.test_error and seconds >= self.next_test_seconds:
                with torch.no_grad():
                    self.error, self.next_test_seconds = self.problem.test_error().item(), 1.03 * seconds
                self.start_time = self.clock() - seconds
        self.rows.append((value, seconds, self.error))
        has_reached_target = self.min_loss < self.target and not self.error > self.target_error
        if has_reached_target or len(self.rows) >= self.evaluations or seconds >= self.seconds:
            raise BudgetExceeded


@dataclass
class Trace:
    """One entry per evaluation."""

    losses: np.ndarray  # the lowest so far
    seconds: np.ndarray
    errors: np.ndarray  # the latest test error

    @classmethod
    def measure(cls, solver, problem, **budget):
        recorder = LossRecorder(problem, **budget)
        with contextlib.suppress(BudgetExceeded, torch.linalg.LinAlgError):  # SOAP raises that once it has diverged
            solver(recorder)
        losses, seconds, errors = np.array(recorder.rows).T
        return cls(np.fmin.accumulate(losses), seconds, errors)

    def find_first_index(self, loss):
        return int(np.argmax(self.losses <= loss))


@dataclass(frozen=True)
class BenchmarkCase:
    """A problem in one precision, from one seed."""

    problem: str
    dtype: str
    seed: int
    data: Path
    output_directory: Path
    device: str = "cpu"

    def build_problem(self):
        torch.set_default_dtype(getattr(torch, self.dtype))
        torch.manual_seed(self.seed)
        with torch.device(self.device):
            return PROBLEMS[self.problem](self.data)

    def load_or_measure(self, name, solver, **budget):
        """Measure a solver, unless an earlier run has saved its trace."""
        path = self.output_directory / f"{name}_{self.problem}_{self.dtype}_{self.seed}.npz".replace(" ", "-")
        if not path.exists():
            trace = Trace.measure(solver, self.build_problem(), **budget)
            self.output_directory.mkdir(parents=True, exist_ok=True)
            np.savez(path.with_suffix(".part.npz"), **vars(trace))
            path.with_suffix(".part.npz").replace(path)
        with np.load(path) as saved:
            return Trace(**saved)


def relax_target(problem, loss):
    return loss * (1.01 if problem in WITH_POSITIVE_MINIMUM else 1)


def find_equal_loss_indices(problem, candidate, reference):
    """Return the index at which each run first has the lowest loss that both reach."""
    target = relax_target(problem, max(candidate.losses[-1], reference.losses[-1]))
    return candidate.find_first_index(target), reference.find_first_index(target)


def compute_speedup(problem, candidate, reference):
    i, j = find_equal_loss_indices(problem, candidate, reference)
    return reference.seconds[j] / candidate.seconds[i]


def compute_error_speedup(problem, candidate, reference):
    """Return the speed-up to the lowest test error that both runs reach."""
    target = max(np.nanmin(trace.errors) for trace in (candidate, reference))
    candidate_seconds, reference_seconds = (
        trace.seconds[np.argmax(trace.errors <= target)] for trace in (candidate, reference)
    )
    return reference_seconds / candidate_seconds
