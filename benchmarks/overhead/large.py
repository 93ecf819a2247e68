"""From 1 to 10 million parameters: time, peak memory, and the two passes against plain matrix-vector products."""

import argparse
import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch

import secant
from benchmarks.harness.tables import print_table
from benchmarks.overhead.interfaces import measure_seconds
from benchmarks.overhead.step_cost import TORCH_LBFGS, Quadratic, measure_overhead
from secant.linalg.reducer import Reducer
from secant.linalg.rows import Rows, compute_inner_products

HISTORY_SIZE = 10
CONSTRUCTORS = {"torch.optim.LBFGS": TORCH_LBFGS, "QuasiNewton": secant.QuasiNewton, "LBFGS": secant.LBFGS}


def measure_time_and_memory(name, size):
    """Call it in a new process, as `ru_maxrss` is the peak of the whole process."""
    CONSTRUCTORS[name](Quadratic(10).params)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = measure_overhead(CONSTRUCTORS[name], size, 6, torch.float32, torch.get_num_threads(), HISTORY_SIZE)
    return 1000 * seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def measure_passes(size, device):
    """Return the milliseconds of Secant's two passes and of `torch.mv` on the same data, and Secant's GB/s."""
    vector, rows = (
        torch.randn(size, device=device),
        Rows(2 * HISTORY_SIZE, torch.empty(size, device=device), Reducer(torch.device(device))),
    )
    weights = rows.data.normal_()[:, 0].clone()

    def time_passes(*operations):  # reading a result waits for the device
        return sum(measure_seconds(lambda each=each: each().flatten()[0].item(), repeats=5) for each in operations)

    secant_seconds = time_passes(
        lambda: compute_inner_products(vector[None], rows.data).cpu(), lambda: rows.combine(np.ones(len(weights)))
    )
    mv_seconds = time_passes(lambda: rows.data @ vector, lambda: weights @ rows.data)
    return (
        f"{1000 * secant_seconds:.3g}",
        f"{1000 * mv_seconds:.3g}",
        f"{2 * rows.data.nbytes / secant_seconds / 1e9:.3g}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="for the passes")
    device, sizes = parser.parse_args().device, (10**6, 10**7)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        results = {
            name: [pool.submit(measure_time_and_memory, name, size).result() for size in sizes] for name in CONSTRUCTORS
        }
    rows = (
        (
            f"`{name}`",
            *(f"{small:.0f} → {large:.0f} ({large / small:.1f}×)" for small, large in zip(*measurements, strict=True)),
        )
        for name, measurements in results.items()
    )
    print_table(("", "ms per evaluation", "peak MiB"), rows)
    # Last, because new processes inherit the peak of this one.
    print_table(
        ("d", "two passes, ms", "torch.mv, ms", "GB/s"),
        ((f"{size:,}", *measure_passes(size, device)) for size in sizes),
    )


if __name__ == "__main__":
    main()
