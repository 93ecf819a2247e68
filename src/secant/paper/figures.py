"""Plots and tables of the means over an experiment's trials."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from secant.paper.trials import Record

AXES = ("iterations", "evaluations", "seconds")
_MAX_INTERVALS = 400  # per curve, about one per pixel
_LINE_STYLES = (":", "--", "-")  # one for each family of three methods
_SKIPPED_DIVISOR = 40  # the limits of the y axis ignore the first 1/40 of a curve, which would flatten the rest
_MARGIN = 0.05  # of the y range, as in matplotlib


class Panel(NamedTuple):
    metric: str
    label: str
    visible_fraction: float = 1.0  # of the methods, whose curves lie within the limits of the y axis
    is_maximized: bool = False


def compute_mean_curves(records: Sequence[Record], axis: str, metrics: Sequence[str]) -> Record:
    """Return a grid along `axis`, and the mean of each metric on it. A trial that has ended keeps its last value."""
    point_count = min(_MAX_INTERVALS + 1, max(len(record[axis]) for record in records))
    grid = np.linspace(0, np.median([record[axis][-1] for record in records]), point_count)
    means = {key: np.mean([np.interp(grid, record[axis], record[key]) for record in records], 0) for key in metrics}
    return {axis: grid} | means


def write_results(
    by_method: Mapping[str, Sequence[Record]], panels: Sequence[Panel], output_directory: Path, name: str, title: str
) -> str:
    """Write one plot per axis, the curves and a summary. Return the summary as text."""
    metrics = list(dict.fromkeys(panel.metric for panel in panels))
    columns = [f"mean_{metric}" for metric in metrics]
    rows: list[Sequence[object]] = [("method", "axis", "position", *columns)]
    for axis in AXES:
        curves = {method: compute_mean_curves(records, axis, metrics) for method, records in by_method.items()}
        _plot_panels(curves, panels, axis, title).savefig(output_directory / f"{name}_{axis}.png", dpi=90)
        rows += [(method, axis, *row) for method in curves for row in zip(*curves[method].values(), strict=True)]
    _write_csv(output_directory / f"{name}_curves.csv", rows)
    summary = [("method", *columns, "standard_deviation", *AXES)]
    for method, records in by_method.items():
        final = {key: np.array([record[key][-1] for record in records]) for key in (*metrics, *AXES)}
        values = *(final[key].mean() for key in metrics), final[metrics[-1]].std(), *(final[key].mean() for key in AXES)
        summary.append((method, *(f"{value:.5g}" for value in values)))
    _write_csv(output_directory / f"{name}_summary.csv", summary)
    widths = [max(map(len, column)) for column in zip(*summary, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in summary)


def _plot_panels(curves: Mapping[str, Record], panels: Sequence[Panel], axis: str, title: str) -> Figure:
    figure = Figure(figsize=(3 + 4 * len(panels), 4), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels)), panels, strict=True):
        for index, (method, curve) in enumerate(curves.items()):
            axes.plot(curve[axis], curve[panel.metric], _LINE_STYLES[index // 3 % 3], label=method)
        sign = -1 if panel.is_maximized else 1
        series = [sign * curve[panel.metric] for curve in curves.values() if np.isfinite(curve[panel.metric]).all()]
        early_values = [values[max(1, len(values) // _SKIPPED_DIVISOR)] for values in series]
        best, worst = min(values.min() for values in series), np.quantile(early_values, panel.visible_fraction)
        margin = _MARGIN * ((worst - best) or abs(worst) or 1)
        axes.set(xlabel=axis, ylabel=panel.label, ylim=sorted([sign * (best - margin), sign * (worst + margin)]))
        axes.grid(alpha=0.3)
    figure.suptitle(title)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    return figure


def _write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
