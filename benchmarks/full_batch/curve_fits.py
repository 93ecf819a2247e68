"""Curve fits from random starts: `fit` against SciPy's Levenberg-Marquardt and torch's L-BFGS.

Each problem also runs in other units, where each parameter and the residuals are scaled by a random power of ten.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from statistics import median

import numpy as np
import torch
from scipy.optimize import least_squares

import secant
from benchmarks.harness.tables import print_table
from benchmarks.problems.classic import cos, exp, sin

NOISE = 0.02  # relative to the standard deviation of the curve
LOSS_TOLERANCE = 0.01  # a run succeeds if its loss is within this fraction of the best minimum
MAX_EVALUATIONS = 2000
LAYOUTS = ("vector", "scalars", "matrix")


@dataclass(frozen=True)
class Curve:
    evaluate: Callable  # from the parameters and the abscissae, as arrays or as tensors
    interval: tuple[float, float]
    parameters: list[float]
    held_out: bool = False
    needs_float64: bool = False


def sum_gaussians(p, x):
    return sum(p[i] * exp(-0.5 * ((x - p[i + 1]) / p[i + 2]) ** 2) for i in range(0, len(p), 3))


def sum_lorentzians(p, x):
    return sum(p[i] / (1 + ((x - p[i + 1]) / p[i + 2]) ** 2) for i in range(0, len(p), 3))


def compute_sigmoid(x):
    return torch.sigmoid(x) if torch.is_tensor(x) else (1 + np.tanh(x / 2)) / 2


CURVES = {
    "Gaussian on a baseline": Curve(lambda p, x: sum_gaussians(p[:3], x) + p[3], (0, 10), [5, 4, 0.8, 1]),
    "two Gaussians": Curve(sum_gaussians, (0, 10), [1, 4, 1, 4, 7, 0.4]),
    "three Gaussians": Curve(sum_gaussians, (0, 10), [2, 2.5, 0.6, 3, 5, 0.9, 1.5, 7, 0.5]),
    "logistic": Curve(lambda p, x: p[0] * compute_sigmoid(p[1] * (x - p[2])), (0, 10), [300, 1.5, 6]),
    "decay": Curve(lambda p, x: p[0] * exp(-x / p[1]) + p[2], (0, 10), [20, 2.5, 3]),
    "two decays": Curve(lambda p, x: p[0] * exp(-p[1] * x) + p[2] * exp(-p[3] * x), (0, 8), [5, 3, 2, 0.3]),
    "damped cosine": Curve(lambda p, x: p[0] * exp(-p[1] * x) * cos(p[2] * x + p[3]), (0, 6), [3, 0.4, 2.5, 0.7]),
    "power law": Curve(lambda p, x: p[0] * x ** p[1] + p[2], (1, 50), [4, -0.7, 0.5]),
    "Michaelis-Menten": Curve(lambda p, x: p[0] * x / (p[1] + x), (0.002, 0.1), [5, 0.02]),
    "saturation": Curve(lambda p, x: p[0] * (1 - exp(-p[1] * x)), (1, 10), [200, 0.5]),
    "line over timestamps": Curve(lambda p, x: p[0] * x + p[1], (1.7e9, 1.7e9 + 600), [0.01, -1.7e7], False, True),
    "resonance": Curve(lambda p, x: p[0] / ((x**2 - p[1] ** 2) ** 2 + (p[2] * x) ** 2) ** 0.5, (0.5, 6), [8, 3, 0.6]),
    "two Lorentzians": Curve(sum_lorentzians, (0, 10), [3, 3.5, 0.5, 2, 6, 1], True),
    "Gompertz": Curve(lambda p, x: p[0] * exp(-p[1] * exp(-p[2] * x)), (0, 12), [80, 5, 0.5], True),
    "Hill": Curve(lambda p, x: p[0] + p[1] / (1 + (p[2] / x) ** p[3]), (0.2, 20), [2, 10, 4, 2], True),
    "sine": Curve(lambda p, x: p[0] * sin(p[1] * x + p[2]) + p[3], (0, 5), [2, 1.8, 0.5, 4], True),
    "stretched decay": Curve(lambda p, x: p[0] * exp(-((x / p[1]) ** p[2])), (0.1, 15), [12, 3, 0.6], True),
    "parabola over years": Curve(
        lambda p, x: p[0] + p[1] * x + p[2] * x**2, (1990, 2020), [4e4, -40, 0.01], True, True
    ),
}


class Problem:
    """Seed 0 starts from ones. The others start within a factor of two of the true parameters."""

    def __init__(self, curve, seed, rescaled=False):
        generator, expected = np.random.default_rng(seed), np.array(curve.parameters, float)
        self.curve, self.x = curve, np.linspace(*curve.interval, 80)
        exact = curve.evaluate(expected, self.x)
        self.y = exact + NOISE * exact.std() * generator.normal(size=len(exact))
        start = expected * 2 ** generator.uniform(-1, 1, len(expected)) if seed else np.ones_like(expected)
        units = 10.0 ** generator.integers(-6, 7, len(expected) + 1) if rescaled else np.ones(len(expected) + 1)
        self.units, self.residual_unit, self.start = units[1:], units[0], start / units[1:]
        reference = least_squares(lambda p: curve.evaluate(p, self.x) - self.y, expected, x_scale="jac", method="lm")
        self.best_loss = 2 * reference.cost / self.residual_unit**2

    def compute_residuals(self, parameters):
        return (self.curve.evaluate(parameters * self.units, self.x) - self.y) / self.residual_unit

    def is_solved(self, parameters):
        return np.square(self.compute_residuals(parameters)).sum() <= (1 + LOSS_TOLERANCE) * self.best_loss

    def build_loss(self, dtype, layout):
        """Return the tensors to optimize, and a function that returns their mean squared error."""
        start, units, x, y = (torch.tensor(array, dtype=dtype) for array in (self.start, self.units, self.x, self.y))
        parts = {"vector": [start], "scalars": start.unbind(), "matrix": [start.view(2 - len(start) % 2, -1)]}[layout]
        tensors = [part.clone().requires_grad_() for part in parts]

        def compute_loss():
            parameters = torch.cat([tensor.flatten() for tensor in tensors]) * units
            return ((self.curve.evaluate(parameters, x) - y) / self.residual_unit).square().mean()

        return tensors, compute_loss


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).double().numpy()


def run_secant(problem, dtype, layout):
    """Each runner returns the parameters, the number of evaluations, and whether it reported convergence."""
    tensors, compute_loss = problem.build_loss(dtype, layout)
    result = secant.fit(tensors, compute_loss, max_eval=MAX_EVALUATIONS, progress=False)
    return flatten_tensors(tensors), result.evaluations, result.status == "converged"


def run_scipy(problem, dtype, layout):
    """Always in float64. The count includes the evaluations for finite differences."""
    calls = []

    def compute_residuals(parameters):
        calls.append(None)
        return problem.compute_residuals(parameters)

    result = least_squares(compute_residuals, problem.start, method="lm", x_scale="jac", max_nfev=MAX_EVALUATIONS)
    return result.x, len(calls), result.success


def run_lbfgs(problem, dtype, layout):
    tensors, compute_loss = problem.build_loss(dtype, layout)
    optimizer, calls = torch.optim.LBFGS(tensors, max_iter=500, history_size=20, line_search_fn="strong_wolfe"), []

    def evaluate_closure():
        calls.append(None)
        optimizer.zero_grad()
        (loss := compute_loss()).backward()
        return loss

    try:
        optimizer.step(evaluate_closure)
    except (RuntimeError, IndexError):  # its line search fails on a loss that is not finite
        return problem.start, len(calls), False
    return flatten_tensors(tensors), len(calls), False


RUNNERS = {"secant": run_secant, "scipy": run_scipy, "lbfgs": run_lbfgs}


def run_starts(runner, curve, dtype, rescaled, start_count):
    """For each start: whether it reached the best minimum, its evaluations, and whether it reported convergence."""
    problems = [Problem(curve, seed, rescaled) for seed in range(start_count)]
    results = [runner(problem, dtype, LAYOUTS[seed % len(LAYOUTS)]) for seed, problem in enumerate(problems)]
    return [(problem.is_solved(solution), *rest) for problem, (solution, *rest) in zip(problems, results, strict=True)]


def format_runs(runs):
    counts = [evaluation_count for solved, evaluation_count, _ in runs if solved]
    return f"{len(counts)}/{len(runs)} in {median(counts or [0]):.0f}"


def print_comparison(curves, dtype, rescaled, options):
    totals = {(name, held_out): [] for held_out in (False, True) for name in options.solvers}

    def generate_rows():
        for label, curve in curves.items():
            runs = {name: run_starts(RUNNERS[name], curve, dtype, rescaled, options.starts) for name in options.solvers}
            for name, solver_runs in runs.items():
                totals[name, curve.held_out] += solver_runs
            yield label + "†" * curve.held_out, *map(format_runs, runs.values())
        for held_out, label in ((False, "used in tuning"), (True, "held out (†)")):
            yield label, *(format_runs(totals[name, held_out]) for name in options.solvers)

    title = f"{dtype}, {'random' if rescaled else 'natural'} units: solved, in median evaluations"
    print_table((title, *options.solvers), generate_rows())
    runs = totals.get(("secant", False), []) + totals.get(("secant", True), [])
    print(f"Secant reports convergence on {sum(solved and converged for solved, _, converged in runs)} solved runs.\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=20)
    parser.add_argument("--solvers", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--dtypes", nargs="+", choices=("float64", "float32"), default=["float64", "float32"])
    parser.add_argument("--units", nargs="+", choices=("natural", "random"), default=["natural", "random"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    for dtype, units in product(options.dtypes, options.units):
        curves = {name: curve for name, curve in CURVES.items() if dtype == "float64" or not curve.needs_float64}
        with np.errstate(all="ignore"):
            print_comparison(curves, getattr(torch, dtype), units == "random", options)


if __name__ == "__main__":
    main()
