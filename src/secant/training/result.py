"""The result of `fit` and its history."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from secant.driver.report import Report, Status
from secant.optimizers.base import SecantOptimizer
from secant.options import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COUNTER_COLUMNS = ("iteration", "evaluations", "seconds", "epoch")
RESERVED_COLUMNS = (*COUNTER_COLUMNS, "loss", "gradient_norm", "validation", "fresh_loss")

Row = dict[str, float]
Termination = tuple[Status, str]
Weights = list[tuple[Tensor, Tensor]]  # pairs of a tensor and a saved value


def load_weights(weights: Weights) -> None:
    for tensor, value in weights:
        tensor.detach().copy_(value.detach())


class History(dict[str, list[float]]):
    """Columns of equal length, one row per iteration. `pandas.DataFrame(history)` reads it.

    The columns are iteration, evaluations, seconds, loss and gradient_norm; epoch, validation and fresh_loss (on new
    points), if there are any; and each named term of the loss. NaN stands where a row has no value.
    """

    def append(self, row: Mapping[str, float]) -> None:
        row_count = len(self.get("iteration", ()))
        for name in row:
            if name not in self:
                self[name] = [math.nan] * row_count
        for name, column in self.items():
            column.append(row.get(name, math.nan))

    def set_last(self, name: str, value: float) -> None:
        """Set the entry `name` of the last row."""
        self.setdefault(name, [math.nan] * len(self["iteration"]))[-1] = value

    def plot(self, path: str | Path | None = None, *, x: str = "iteration", axes: "Axes | None" = None) -> "Axes":
        """Draw the loss, its terms and the validation loss against `x`, and save to `path` if there is one.

        It needs matplotlib, which the `plot` extra installs.
        """
        from matplotlib import pyplot

        counters = [name for name in COUNTER_COLUMNS if name in self]
        require(x in counters, "x", x, f"one of {counters}")
        axes = axes or pyplot.subplots(layout="constrained")[1]
        plotted: list[float] = []
        for name, column in self.items():
            has_value = ~np.isnan(column)
            if has_value.any() and name not in (*COUNTER_COLUMNS, "gradient_norm"):
                axes.plot(np.compress(has_value, self[x]), values := np.compress(has_value, column), label=name)
                plotted.extend(values)
        axes.set(xlabel=x, yscale="log" if plotted and min(plotted) >= 0 < max(plotted) else "linear")
        axes.legend()
        if path is not None:
            pyplot.figure(axes.figure).savefig(path)
        return axes


@dataclass(frozen=True)
class Result(Report):
    """Why `fit` stopped, and how it got there. The loss, norm and terms are those of the model's weights."""

    seconds: float
    terms: dict[str, float]
    best_iteration: int | None  # with validation, the iteration whose weights the model has
    history: History = field(repr=False)
    optimizer: SecantOptimizer = field(repr=False)  # pass it to another `fit` to reuse its curvature
    best_weights: Weights = field(repr=False)  # those with the lowest validation loss

    def restore_best(self) -> None:
        """Put the weights that validated best into the model. `fit` has done so, unless it was interrupted."""
        load_weights(self.best_weights)

    def plot(self, path: str | Path | None = None, *, x: str = "iteration", axes: "Axes | None" = None) -> "Axes":
        """Plot the history, as `History.plot` does."""
        return self.history.plot(path, x=x, axes=axes)
