"""Auto's speed-up on residuals that mix samples, and on fits through an ODE integrator."""

import argparse
import math
from functools import partial
from statistics import geometric_mean

import torch

from benchmarks.harness.solvers import run_secant, run_torch_lbfgs
from benchmarks.harness.tables import print_table
from benchmarks.harness.traces import Trace, compute_error_speedup
from benchmarks.problems import structured

PROBLEMS = "deeponet", "separable_pinn", "stencil", "lotka_volterra", "reaction_chain"
SOLVERS = partial(run_secant, "Auto"), partial(run_secant, "QuasiNewton"), run_torch_lbfgs
LOSS_TOLERANCE = 1e-4  # relative, above the minimum of a noisy fit


def measure_trace(solver, problem, seed, seconds):
    torch.manual_seed(seed)
    return Trace.measure(solver, getattr(structured, problem)(None), seconds=seconds, evaluations=math.inf)


def compute_speedup(candidate, reference):
    """Compare the times to equal test error, or to equal loss if the problem has no test set."""
    if not math.isnan(candidate.errors[-1]):
        return compute_error_speedup(None, candidate, reference)
    target = (1 + LOSS_TOLERANCE) * max(candidate.losses[-1], reference.losses[-1])
    return reference.seconds[reference.find_first_index(target)] / candidate.seconds[candidate.find_first_index(target)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)

    def compute_row(problem):
        speedups = []
        for seed in range(options.seeds):
            candidate, *references = (measure_trace(solver, problem, seed, options.seconds) for solver in SOLVERS)
            speedups.append([compute_speedup(candidate, reference) for reference in references])
        return problem, *(f"{geometric_mean(column):.1f}×" for column in zip(*speedups, strict=True))

    print_table(("problem", "against QuasiNewton", "against torch.optim.LBFGS"), map(compute_row, options.problems))


if __name__ == "__main__":
    main()
