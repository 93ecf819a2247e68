"""Time `OnlineQuasiNewton`, AdamW, Muon and SOAP to the final test error of tuned AdamW."""

import argparse
import math
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

import secant
from benchmarks.harness.minibatch_runs import create_adamw, create_muon, create_soap, generate_curve, load_or_compute
from benchmarks.harness.tables import print_table
from benchmarks.problems.minibatch_tasks import TASKS

SAMPLE_COUNT = 20  # of the test error, per run
ADAMW_LEARNING_RATES = 3e-4, 1e-3, 3e-3, 1e-2, 3e-2
BASELINES = {"Muon": (create_muon, (1e-2, 3e-2, 3e-3)), "SOAP": (create_soap, (1e-2, 3e-3, 3e-2))}


def compute_time_to_target(points, target):
    """Return the time at which the curve first reaches `target`, by linear interpolation."""
    for (start, before), (end, after) in zip([(0, math.inf), *points], points, strict=False):
        if after <= target:
            return end if before == math.inf else end - (end - start) * (target - after) / (before - after)
    return math.inf


def truncate_curve(points, target, seconds):
    for point in points:
        yield point
        if point[1] <= target or point[0] > seconds:
            return


def tune_adamw(task):
    """Return the best learning rate on seed 0, with that run's seconds and final error."""
    runs = (
        (lr, *list(generate_curve(task, 0, partial(create_adamw, lr=lr), cosine_decay=True))[-1])
        for lr in ADAMW_LEARNING_RATES
    )
    return min(runs, key=lambda run: run[2])


def tune_baseline(name, task, target, seconds):
    """Return the (lr, cosine_decay) that reaches `target` first on seed 0, or comes closest within `seconds`."""
    (build, rates), results = BASELINES[name], []
    for cosine_decay, lr in product((True, False), rates):
        points = list(
            truncate_curve(generate_curve(task, 0, partial(build, lr=lr), cosine_decay, SAMPLE_COUNT), target, seconds)
        )
        results.append((compute_time_to_target(points, target), points[-1][1], lr, cosine_decay))
        seconds = min(seconds, results[-1][0])
    return min(results)[2:]


def interleave_curves(curves):
    """Advance the generators round-robin, so that all run under the same machine load."""
    points = {name: [] for name in curves}
    for _, name in product(range(SAMPLE_COUNT), curves):
        points[name] += [point] if (point := next(curves[name], None)) else []
    return points


def compare_on_task(name, options):
    task, output_directory = partial(TASKS[name], options.data), options.out / "minibatch" / name
    rate, seconds, error = load_or_compute(output_directory / "AdamW.json", partial(tune_adamw, task))
    baselines = {
        baseline: load_or_compute(
            output_directory / f"{baseline}.json", partial(tune_baseline, baseline, task, error, seconds)
        )
        for baseline in BASELINES
    }

    def run_seed(seed):
        curves = {"AdamW": generate_curve(task, seed, partial(create_adamw, lr=rate), True, SAMPLE_COUNT)}
        curves["ours"] = generate_curve(task, seed, secant.OnlineQuasiNewton, False, SAMPLE_COUNT)
        for baseline, (lr, cosine_decay) in baselines.items():
            points = generate_curve(task, seed, partial(BASELINES[baseline][0], lr=lr), cosine_decay, SAMPLE_COUNT)
            curves[baseline] = truncate_curve(points, 0.8 * error, seconds)
        return interleave_curves(curves)

    runs = [
        load_or_compute(output_directory / f"seed {seed}.json", partial(run_seed, seed))
        for seed in range(options.seeds)
    ]
    (adamw_seconds, target), (secant_seconds, secant_error) = (
        np.median([run[method][-1] for run in runs], 0) for method in ("AdamW", "ours")
    )
    times = {method: np.median([compute_time_to_target(run[method], target) for run in runs]) for method in runs[0]}
    times["AdamW"] = min(times["AdamW"], adamw_seconds)
    speedups = {
        method: f"{times['AdamW'] / time:.1f}×" if time < math.inf else "not reached" for method, time in times.items()
    }
    cells = (
        f"{speedups[baseline]} ({lr:g}{', cosine' * cosine_decay})"
        for baseline, (lr, cosine_decay) in baselines.items()
    )
    return (
        name,
        f"{target:.3g} ({rate:g})",
        f"{secant_error:.3g}",
        f"{secant_seconds / adamw_seconds:.1f}×",
        speedups["ours"],
        *cells,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds mnist/ and tabular/; see docs/benchmarks.md")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for build in (
        partial(create_adamw, lr=1e-3),
        secant.OnlineQuasiNewton,
    ):  # keeps lazy initialisation out of the timings
        next(generate_curve(partial(TASKS["airfoil"], options.data), 0, build, sample_count=100))
    header = "task", "AdamW's error (rate)", "ours", "cost of a step", "speed-up over AdamW", *BASELINES
    print_table(header, (compare_on_task(task, options) for task in options.tasks))


if __name__ == "__main__":
    main()
