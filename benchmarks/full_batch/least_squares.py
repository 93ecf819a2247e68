"""Auto's speed-up to the loss that QuasiNewton has after 3,000 evaluations. An interrupted run resumes."""

import argparse
import math
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median

import torch

import secant
from benchmarks.harness.solvers import run_secant
from benchmarks.harness.tables import print_table
from benchmarks.harness.traces import BenchmarkCase, find_equal_loss_indices, relax_target
from benchmarks.problems.classic import list_problems, load_nist_table
from benchmarks.problems.suite import PROBLEMS, PUBLISHED_SIZE

OTHERS = ["levy", "ripple_relu", "autoencoder", "photo", "mnist_full_batch", "cnn", "logistic"]
GROUPS = {
    "smooth": [name for name in PROBLEMS if name not in (*OTHERS, *PUBLISHED_SIZE)],
    "published": list(PUBLISHED_SIZE),
    "others": OTHERS,
}


def compare_methods(case):
    """Return the speed-up, whether the loss was reached in 1.5 times the time, and both test errors at that loss."""
    reference = case.load_or_measure("QuasiNewton", partial(run_secant, "QuasiNewton"))
    target = relax_target(case.problem, reference.losses[-1])
    candidate = case.load_or_measure(
        "Auto", partial(run_secant, "Auto"), target=target, seconds=1.5 * reference.seconds[-1], evaluations=math.inf
    )
    i, j = find_equal_loss_indices(case.problem, candidate, reference)
    return (
        reference.seconds[j] / candidate.seconds[i],
        candidate.losses[-1] <= target,
        reference.errors[j],
        candidate.errors[i],
    )


def print_group(group, dtype, options):
    ratios = []

    def measure_row(problem):
        cases = [
            BenchmarkCase(problem, dtype, seed, options.data, options.out / "traces") for seed in range(options.seeds)
        ]
        results, reached, *errors = zip(*map(compare_methods, cases), strict=True)
        ratios.append(geometric_mean(results))
        each = ", ".join(
            f"{ratio:.2f}{'' if is_reached else ' (not reached)'}"
            for ratio, is_reached in zip(results, reached, strict=True)
        )
        return problem, f"{ratios[-1]:.2f}×", each, *(f"{median(error):.1e}" for error in errors)

    print_table(
        (f"{group}, {dtype}", "speed-up", "by seed", "QuasiNewton's error", "Auto's"), map(measure_row, GROUPS[group])
    )
    print(f"Geometric mean {geometric_mean(ratios):.2f}×, worst {min(ratios):.2f}×\n")


def fit_nist(data, name):
    """Return whether `fit` with its defaults finds the certified sum to six digits, and its result."""
    model, x, y, start, certified = load_nist_table(data, name)
    b, x, y = torch.tensor(start, requires_grad=True), [torch.tensor(column) for column in x], torch.tensor(y)
    result = secant.fit([b], lambda: (model(b, *x) - y).square().sum(), progress=False)
    return result.loss <= certified * (1 + 1e-6) + 1e-20, result


def print_nist(data):
    results = {name: fit_nist(data, name) for name in list_problems("nist")}
    unsolved = [f"{name} ({result.status})" for name, (solved, result) in results.items() if not solved]
    claims = [solved for solved, result in results.values() if result.status == "converged"]
    evaluations = median(result.evaluations for _, result in results.values())
    header = "NIST, solved", "reports convergence", "false successes", "median evaluations", "unsolved"
    print_table(
        header,
        [
            (
                f"{len(results) - len(unsolved)} of {len(results)}",
                len(claims),
                claims.count(False),
                evaluations,
                ", ".join(unsolved),
            )
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="directory with mnist/, tabular/ and nist_strd/")
    parser.add_argument("--out", type=Path, default=Path("results/least_squares"))
    parser.add_argument("--groups", nargs="+", choices=[*GROUPS, "nist"], default=[*GROUPS, "nist"])
    parser.add_argument("--dtypes", nargs="+", choices=("float32", "float64"), default=["float64", "float32"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for group, dtype in product([group for group in options.groups if group in GROUPS], options.dtypes):
        print_group(group, dtype, options)
    if "nist" in options.groups:
        print_nist(options.data)


if __name__ == "__main__":
    main()
