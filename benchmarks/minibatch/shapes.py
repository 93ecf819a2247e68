"""Memory and time per step of `OnlineQuasiNewton` and fused AdamW, on single layers of extreme shapes."""

import multiprocessing
import resource
import time

import torch

import secant
from benchmarks.harness.minibatch_runs import create_adamw
from benchmarks.harness.tables import print_table

SHAPES = (1_000_000, 4), (4, 800_000), (250_000, 16), (2000, 2000)
STEP_COUNT, BATCH_SIZE = 100, 8


def measure_step(inputs, outputs, use_secant):
    """Return the additional peak memory, in parameter-sized vectors, and the CPU seconds per step."""
    torch.set_num_threads(1)
    create_adamw([torch.zeros(1)], 0)  # keeps lazy imports out of the measurement
    model, x, y = torch.nn.Linear(inputs, outputs), torch.randn(BATCH_SIZE, inputs), torch.randn(BATCH_SIZE, outputs)

    def closure():
        model.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(x), y)).backward()
        return loss

    closure()
    initial_rss, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    optimizer = secant.OnlineQuasiNewton(model.parameters()) if use_secant else create_adamw(model.parameters(), 1e-3)
    for _ in range(STEP_COUNT):
        optimizer.step(closure)
        y.normal_()
    added_bytes = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_rss)
    return added_bytes / sum(p.nbytes for p in model.parameters()), (time.process_time() - start) / STEP_COUNT


def measure_shape(shape):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # ru_maxrss is per process
        (vectors, seconds), (adamw_vectors, adamw_seconds) = pool.starmap(
            measure_step, [(*shape, True), (*shape, False)], chunksize=1
        )
    return f"`Linear{shape}`", f"{vectors:.0f}", f"{adamw_vectors:.0f}", f"{seconds / adamw_seconds:.1f}×"


if __name__ == "__main__":
    print_table(("layer", "vectors at the peak", "AdamW's", "a step, over AdamW's"), map(measure_shape, SHAPES))
