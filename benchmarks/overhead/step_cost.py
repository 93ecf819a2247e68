"""Time outside the closure, per evaluation, for every optimizer and a comparable peer."""

import argparse
import time
from functools import partial

import torch

import secant
from benchmarks.harness.minibatch_runs import create_adamw, create_soap
from benchmarks.harness.tables import print_table
from benchmarks.problems.supervised import mlp
from secant.optimizers.quasi_newton import FULL_BATCH_BY_NAME
from secant.optimizers.stochastic import ONLINE_BY_NAME

TORCH_LBFGS = partial(torch.optim.LBFGS, line_search_fn="strong_wolfe", tolerance_grad=0, tolerance_change=0)
# Parameters, tensors, dtype, threads and history_size. None leaves each side its default.
CASES = [
    (10, 2, torch.float64, 1, None),
    (1000, 6, torch.float32, 2, None),
    (1000, 6, torch.float32, 2, 10),
    (20_000, 500, torch.float32, 1, None),
    (100_000, 2, torch.float64, 1, 10),
    (1_000_000, 6, torch.float32, 2, 30),
]
SIZES, HISTORY_SIZES = (600, 60_000, 3_000_000), (10, 100)
NETWORKS = {"5-64-64-1": (5, 64, 64, 1), "250 layers of 16": (16,) * 251, "784-512-512-10": (784, 512, 512, 10)}


class Quadratic:
    """A condition number of 1e6, so that no method converges during the measurement. It times its own evaluations."""

    def __init__(self, size, tensors=6, dtype=torch.float32):
        generator = torch.Generator().manual_seed(0)
        self.curvatures = (10 ** (-6 * torch.rand(size, generator=generator, dtype=dtype))).chunk(tensors)
        self.params = [curvature.rsqrt().requires_grad_() for curvature in self.curvatures]
        self.evaluations, self.seconds = 0, 0.0

    @torch.no_grad()
    def __call__(self):
        start, loss = time.perf_counter(), 0
        for param, curvature in zip(self.params, self.curvatures, strict=True):
            param.grad = curvature * param
            loss = loss + param.grad @ param / 2
        self.evaluations += 1
        self.seconds += time.perf_counter() - start
        return loss


def measure_overhead(build, size, tensors, dtype, threads, history):
    """Seconds per evaluation, with the memory full, over enough evaluations to include its compressions."""
    torch.set_num_threads(threads)
    closure = Quadratic(size, tensors, dtype)
    optimizer = build(closure.params, **({"history_size": history} if history else {}))
    # Pairs are full after `history` iterations, and a basis after twice as many evaluations.
    history = getattr(optimizer, "history_size", history or 100)
    warm_up_count, timed_count = (
        (0, 40) if size == 10 else ((1.3 if build is TORCH_LBFGS else 2) * history, max(history, 60))
    )
    while closure.evaluations <= warm_up_count:
        optimizer.step(closure)
    closure.evaluations, closure.seconds, start = 0, 0.0, time.perf_counter()
    while closure.evaluations < timed_count:
        optimizer.step(closure)
    return (time.perf_counter() - start - closure.seconds) / closure.evaluations


def measure_full_batch(names):
    def measure_min_overhead(build, case):
        return min(measure_overhead(build, *case) for _ in range(3 if case[0] <= 1000 else 1))

    baseline = [measure_min_overhead(TORCH_LBFGS, case) for case in CASES]
    yield "`torch.optim.LBFGS`", *(f"{1000 * seconds:.3g} ms" for seconds in baseline)
    for name in names:
        optimizer_class = getattr(secant, name)
        is_dense = optimizer_class.default_options.get("memory") == "dense"
        cells = (
            ""
            if is_dense and (case[0] > 1000 or case[-1])
            else f"{torch_seconds / measure_min_overhead(optimizer_class, case):.1f}×"
            for case, torch_seconds in zip(CASES, baseline, strict=True)
        )
        yield f"`{name}`", *cells


def measure_equal_history():
    """`QuasiNewton` against torch, in float32 on one thread."""
    for history in HISTORY_SIZES:
        cells = []
        for size in SIZES:
            case, repeats = (size, 6, torch.float32, 1, history), 5 if size < 1e6 else 1
            torch_seconds, secant_seconds = (
                min(measure_overhead(build, *case) for _ in range(repeats))
                for build in (TORCH_LBFGS, secant.QuasiNewton)
            )
            cells.append(f"{1000 * secant_seconds:.3g} ms, {torch_seconds / secant_seconds:.2f}×")
        yield f"m = {history}", *cells


def measure_online_overhead(build, sizes):
    """Seconds per step, on random gradients that cost nothing."""
    torch.set_num_threads(1)
    params = list(mlp(*sizes).parameters())
    optimizer, gradients, loss = build(params), [list(map(torch.randn_like, params)) for _ in range(7)], torch.ones(())

    def closure():
        gradients.append(gradients.pop(0))
        for param, gradient in zip(params, gradients[0], strict=True):
            param.grad = gradient
        return loss

    # OnlineQuasiNewton refreshes its factors more often in its first steps.
    for steps in (130 if build is secant.OnlineQuasiNewton else 12, 40):
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.step(closure)
    return (time.perf_counter() - start) / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=FULL_BATCH_BY_NAME, default=list(FULL_BATCH_BY_NAME))
    options = parser.parse_args()
    print_table(("", *(f"d = {size:,}" for size in SIZES)), measure_equal_history())
    header = [
        f"d = {size:,}, {tensors} tensors, {dtype.itemsize * 8} bits, {threads} thr., m = {history or 'default'}"
        for size, tensors, dtype, threads, history in CASES
    ]
    print_table(("", *header), measure_full_batch(options.methods))
    builds = {"Adam, fused": partial(create_adamw, lr=1e-3), "SOAP": partial(create_soap, lr=1e-3)} | ONLINE_BY_NAME
    rows = (
        (name, *(f"{1000 * measure_online_overhead(build, sizes):.2g}" for sizes in NETWORKS.values()))
        for name, build in builds.items()
    )
    print_table(("ms per step", *NETWORKS), rows)


if __name__ == "__main__":
    main()
