"""The status of a run, and its reason."""

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    """Each status compares equal to its name in lower case. Only `fit` reports those after `STALLED`."""

    RUNNING = "running"
    CONVERGED = "converged"
    STALLED = "stalled"
    TARGET_LOSS = "target_loss"
    MAX_ITER = "max_iter"
    MAX_EPOCHS = "max_epochs"
    MAX_EVAL = "max_eval"
    MAX_SECONDS = "max_seconds"
    EARLY_STOPPING = "early_stopping"
    CALLBACK = "callback"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class Report:
    """The state of an optimizer at its accepted point. Before the first step, `loss` and `gradient_norm` are NaN."""

    status: Status
    reason: str
    loss: float
    gradient_norm: float
    iterations: int
    evaluations: int

    def __str__(self) -> str:
        return (
            f"{self.status}: {self.reason}\nloss {self.loss:.6g}, gradient norm {self.gradient_norm:.3g}, "
            f"{self.iterations:,} iterations, {self.evaluations:,} evaluations"
        )
