"""Tables and plots of the times to equal loss."""

import math
from statistics import geometric_mean, median

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness.solvers import BASELINE, PEERS, SECANT_METHODS
from benchmarks.harness.tables import format_table_lines
from benchmarks.harness.traces import compute_error_speedup, compute_speedup, find_equal_loss_indices
from benchmarks.problems.suite import PINNS, TUNING

PEER_GROUPS = {BASELINE: [BASELINE], "SOAP": ["SOAP", "SOAP without decay"], "the best peer": list(PEERS)}


class ProblemResults:
    """One problem in one precision: for each seed, the trace of each solver."""

    def __init__(self, problem, seeds):
        self.problem, self.seeds = problem, seeds
        self.name = problem + "†" * (problem not in TUNING)

    def find_min_speedup(self, method, peer_group, measure=compute_speedup):
        """Return the lowest speed-up over any peer of the group, as a median over its seeds, and that peer."""
        ratios = {
            peer: [measure(self.problem, traces[method], traces[peer]) for traces in self.seeds if peer in traces]
            for peer in PEER_GROUPS[peer_group]
        }
        return min(((median(values), peer) for peer, values in ratios.items() if values), default=(math.nan, ""))

    def compute_loss_ratios(self):
        """Return `Auto`'s final loss over each peer's, as a median over the seeds, where that exceeds 1.01."""
        ratios = {peer: [t["Auto"].losses[-1] / t[peer].losses[-1] for t in self.seeds if peer in t] for peer in PEERS}
        return {peer: median(values) for peer, values in ratios.items() if values and median(values) > 1.01}

    def compute_test_errors(self):
        """Return the test errors of `Auto` and the baseline at equal loss."""
        pairs = [(traces["Auto"], traces[BASELINE]) for traces in self.seeds]
        values = [
            [t.errors[i] for t, i in zip(pair, find_equal_loss_indices(self.problem, *pair), strict=True)]
            for pair in pairs
        ]
        return np.median(values, axis=0)


def format_table(header, rows):
    return "\n".join(format_table_lines(header, rows))


def format_summary(method, peer_group, dtype, group):
    ratios = {result.problem: result.find_min_speedup(method, peer_group)[0] for result in group}
    parts = [[ratio for name, ratio in ratios.items() if (name in TUNING) == tuned] for tuned in (True, False)]
    worst = min(ratios, key=ratios.get)
    means = [f"{geometric_mean(part):.1f}×" if part else "" for part in (ratios.values(), *parts)]
    return f"`{method}`", peer_group, dtype, f"**{means[0]}**", *means[1:], f"{ratios[worst]:.1f}× ({worst})"


def format_speedups(result, measure):
    *first, (ratio, peer) = (result.find_min_speedup("Auto", peer_group, measure) for peer_group in PEER_GROUPS)
    return result.name, *(f"{ratio:.1f}×" if peer_name else "" for ratio, peer_name in first), f"{ratio:.1f}× ({peer})"


def format_loss_row(result):
    peer, loss_ratio = max(result.compute_loss_ratios().items(), key=lambda item: item[1], default=("", 1))
    errors = ", ".join(f"{error:.2g}" for error in result.compute_test_errors())
    return *format_speedups(result, compute_speedup), peer and f"{peer}, by {loss_ratio:.3g}×", errors


def format_error_row(result):
    lowest = [median(np.nanmin(traces[name].errors) for traces in result.seeds) for name in ("Auto", BASELINE)]
    return *format_speedups(result, compute_error_speedup), ", ".join(f"{error:.2g}" for error in lowest)


def plot_traces(group, dtype):
    figure = Figure(figsize=(13, 2.5 * math.ceil((len(group) + 1) / 4)), layout="constrained")
    panels = figure.subplots(math.ceil((len(group) + 1) / 4), 4, squeeze=False).ravel()
    colours = dict(zip([*SECANT_METHODS, *PEERS], ["black", *(f"C{index}" for index in range(10))], strict=True))
    lines = {}
    for axes, result in zip(panels, group, strict=False):
        for name, trace in result.seeds[0].items():
            (lines[name],) = axes.loglog(
                trace.seconds, trace.losses, color=colours[name], lw=1 + (name in SECANT_METHODS)
            )
        axes.set(title=result.problem, xlabel="seconds", ylabel="loss", xlim=(0.02, None))
    for axes in panels[len(group) :]:
        axes.set_axis_off()
    panels[len(group)].legend(lines.values(), lines, loc="center", title=f"{dtype}, seed 0", fontsize="small")
    return figure


def write_report(results, methods, output_directory):
    by_dtype = {}
    for case, traces in results.items():
        by_dtype.setdefault(case.dtype, {}).setdefault(case.problem, []).append(traces)
    results_by_dtype = {
        dtype: [ProblemResults(*item) for item in problems.items()] for dtype, problems in by_dtype.items()
    }
    peer_groups = [
        peer_group for peer_group, peers in PEER_GROUPS.items() if set(peers) & set().union(*results.values())
    ]
    rows = [
        format_summary(method, peer_group, *item)
        for method in methods
        for peer_group in peer_groups
        for item in results_by_dtype.items()
    ]
    sections = [
        format_table(["method", "against", "precision", "all problems", "tuning", "held out", "worst problem"], rows)
    ]
    for dtype, group in results_by_dtype.items():
        plot_traces(group, dtype).savefig(output_directory / f"race_{dtype}.png", dpi=90)
        pinns = [result for result in group if result.problem in PINNS]
        sections += [
            f"### {dtype}",
            format_table(
                ["to equal loss", *PEER_GROUPS, "lower final loss", "test error: `Auto`, torch"],
                map(format_loss_row, group),
            ),
            format_table(["to equal error", *PEER_GROUPS, "lowest error: `Auto`, torch"], map(format_error_row, pinns)),
        ]
    text = "\n\n".join(sections) + "\n"
    (output_directory / "race.md").write_text(text, encoding="utf-8")
    return text
