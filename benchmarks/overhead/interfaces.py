"""Time outside `step`: import, construction, checkpoints, `fit`, its compiler, the SciPy adapter and DeepXDE."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
import torch
from scipy.optimize import Bounds, minimize, rosen, rosen_der
from scipy.sparse import diags

import secant
from benchmarks.harness.tables import print_table
from benchmarks.overhead.step_cost import TORCH_LBFGS, Quadratic
from benchmarks.problems.pinns import burgers
from benchmarks.problems.supervised import mlp


def measure_seconds(function, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_import():
    code = "import time, torch; start = time.perf_counter(); import secant; print(time.perf_counter() - start)"
    return "import, after torch", float(subprocess.check_output([sys.executable, "-c", code])), 0


def measure_checkpoints(size, tensors):
    """torch's `state_dict` shares its tensors with the optimizer, so each side is timed through `torch.save`."""
    columns = []
    for build in (secant.QuasiNewton, TORCH_LBFGS):
        closure = Quadratic(size, tensors)
        optimizer = build(closure.params, history_size=20)
        while closure.evaluations < 50:
            optimizer.step(closure)

        def save(optimizer=optimizer):
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            return file.getvalue()

        def load(optimizer=optimizer, content=save()):  # noqa: B008
            optimizer.load_state_dict(torch.load(io.BytesIO(content)))

        columns.append(
            [measure_seconds(operation) for operation in (partial(build, closure.params, history_size=20), save, load)]
        )
    for name, *times in zip(("construct", "save", "load"), *columns, strict=True):
        yield f"{name}, d = {size:,} in {tensors} tensors", *times


def measure_fit(builder):
    def run_plain_loop():
        torch.manual_seed(0)
        problem = builder(None)
        optimizer = secant.QuasiNewton(problem.model.parameters())
        for _ in range(300):
            optimizer.step(lambda: (loss := problem.loss(), loss.backward())[0])
        return optimizer.report.evaluations

    def run_fit(compile):
        torch.manual_seed(0)
        problem = builder(None)
        history = secant.fit(problem.model, problem.loss, max_iter=300, compile=compile, progress=False).history
        elapsed, evaluations = (history[key][-1] - history[key][1] for key in ("seconds", "evaluations"))
        return elapsed / evaluations, history["seconds"][1]

    # Compile last, as the compiler's worker processes would slow later measurements.
    loop, eager = measure_seconds(run_plain_loop, 2) / run_plain_loop(), min(run_fit(False)[0] for _ in range(2))
    compiled, compilation = run_fit(True)
    yield f"`fit` per evaluation, {builder.__name__}", eager, loop
    yield f"the same with `compile=True`, after {compilation:.0f} s of compiling", compiled, loop


def measure_fit_features(width, points, iterations):
    """A regression through `fit`, with all that it does between steps, against a loop of `Auto.step`."""

    def train(uses_fit):
        torch.manual_seed(0)
        model, x, validation_x = mlp(4, width, width, 1), torch.randn(points, 4), torch.randn(points // 4, 4)

        def loss(x=x):
            return (model(x) - (x[:, :1] * x[:, 1:2]).cos() / (2 + x[:, 2:].sum(1, keepdim=True) ** 2)).square().mean()

        if uses_fit:
            with tempfile.TemporaryDirectory() as output_directory:
                parts = {
                    "validation": partial(loss, validation_x),
                    "resample": x.normal_,
                    "checkpoint": f"{output_directory}/run.pt",
                }
                secant.fit(model, loss, max_iter=iterations, patience=None, progress=False, **parts)
            return
        optimizer = secant.Auto(model.parameters())
        while optimizer.report.iterations + optimizer.surcharge < iterations:
            optimizer.step(lambda: (value := loss(), value.backward())[0])

    name = f"`fit` per iteration, with validation, resampling and a checkpoint, d = {width * (width + 7) + 1:,}"
    return name, *(measure_seconds(partial(train, uses_fit), 2) / iterations for uses_fit in (True, False))


def measure_scipy(name, fun, start, target, bounds=None):
    def stop_at_target(intermediate_result):
        if intermediate_result.fun < target:
            raise StopIteration

    def solve(method, **options):
        assert (
            minimize(fun, start, jac=True, bounds=bounds, method=method, callback=stop_at_target, options=options).fun
            < target
        )

    run_secant, run_peer = partial(solve, secant.scipy_method()), partial(solve, "L-BFGS-B", ftol=0, gtol=0)
    repeats = 5 if len(start) < 10**4 else 1
    return (
        f"SciPy adapter, {name}, d = {len(start):,}",
        measure_seconds(run_secant, repeats),
        measure_seconds(run_peer, repeats),
    )


def measure_rosenbrock(size):
    """From near the minimum, as the iterations from the standard start grow with `size`."""
    start = 1 + np.random.default_rng(0).uniform(-0.5, 0.5, size)
    return measure_scipy("Rosenbrock", lambda x: (rosen(x), rosen_der(x)), start, 1e-10)


def measure_deblurring(size):
    """Recover a non-negative signal, half of whose entries are zero, until the loss has fallen by a factor of 1e8."""
    blur = diags([0.1, 0.2, 0.45, 0.2, 0.1], range(-2, 3), (size, size), "csr")
    observed = blur @ np.random.default_rng(0).normal(size=size).clip(0)

    def evaluate(x):
        return (residuals := blur @ x - observed) @ residuals, 2 * (blur @ residuals)

    return measure_scipy(
        "deblurring with bounds", evaluate, np.zeros(size), 1e-8 * observed @ observed, Bounds(0, np.inf)
    )


def measure_deepxde(width, points):
    """Fisher's equation on fixed points, until the loss that DeepXDE's L-BFGS has after 1,000 iterations."""
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde as dde

    def compute_residual(x, u):
        return dde.grad.jacobian(u, x, j=1) - 0.05 * dde.grad.hessian(u, x) - 4 * u * (1 - u)

    def build():
        dde.config.set_random_seed(0)
        space = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))
        start = dde.icbc.IC(space, lambda x: np.exp(-20 * x[:, :1] ** 2), lambda _, initial: initial)
        ends = dde.icbc.DirichletBC(space, lambda _: 0, lambda _, boundary: boundary)
        data = dde.data.TimePDE(space, compute_residual, [start, ends], points, points // 10, points // 10)
        model = dde.Model(data, dde.nn.FNN([2, width, width, width, 1], "tanh", "Glorot normal"))
        model.compile("L-BFGS", verbose=0)
        return model

    dde.optimizers.set_LBFGS_options(maxiter=1000, gtol=0)
    with contextlib.redirect_stdout(io.StringIO()):
        peer_seconds, model = measure_seconds(partial((peer := build()).train, verbose=0), 1), build()
    target = float(sum(peer.train_state.loss_train))
    secant_seconds = measure_seconds(
        partial(secant.fit_deepxde, model, resample=False, target_loss=target, progress=False), 1
    )
    assert sum(model.train_state.loss_train) <= 1.01 * target
    return f"`fit_deepxde`, d = {width * (2 * width + 6) + 1:,}, {points:,} points", secant_seconds, peer_seconds


def generate_rows():
    yield measure_import()
    for size, tensors in ((1000, 2), (100_000, 500), (1_000_000, 2)):
        yield from measure_checkpoints(size, tensors)
    yield from map(measure_rosenbrock, (10, 1000, 100_000))
    yield from map(measure_deblurring, (100, 10_000, 100_000))
    yield from (
        measure_fit_features(12, 200, 500),
        measure_fit_features(100, 2000, 200),
        measure_fit_features(320, 2000, 100),
    )
    yield from (measure_deepxde(12, 200), measure_deepxde(40, 2000))
    yield from measure_fit(burgers)


if __name__ == "__main__":
    print_table(
        ("ms", "Secant", "peer"), ((name, *(f"{1000 * t:.3g}" for t in times)) for name, *times in generate_rows())
    )
