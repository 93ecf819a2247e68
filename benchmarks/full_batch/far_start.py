"""The final losses on `large`, whose targets are unscaled, from many seeds."""

import argparse
from functools import partial

import torch

from benchmarks.harness.solvers import run_secant, run_torch_lbfgs
from benchmarks.harness.tables import print_table
from benchmarks.harness.traces import Trace
from benchmarks.problems.supervised import large

TARGET_LOSS = 1e-4  # of a starting loss of about 4,000


def measure_trace(solver, seed, **budget):
    torch.manual_seed(seed)
    return Trace.measure(solver, large(None), **budget)


def generate_rows(method, seeds):
    for seed in range(seeds):
        trace = measure_trace(partial(run_secant, method), seed, target=TARGET_LOSS)
        baseline_loss = (
            f"{measure_trace(run_torch_lbfgs, seed).losses[-1]:.2g}" if trace.losses[-1] > TARGET_LOSS else ""
        )
        yield seed, f"{trace.losses[-1]:.2g}", len(trace.losses), baseline_loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="QuasiNewton")
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print_table(("seed", "loss", "evaluations", "torch, where unsolved"), generate_rows(options.method, options.seeds))


if __name__ == "__main__":
    main()
