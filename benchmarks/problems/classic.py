"""Test problems by others: CUTEst, as translated in S2MPJ (Gratton and Toint), and NIST's certified regressions."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
import torch
from numpy import pi
from scipy.optimize import Bounds

MAX_CUTEST_SIZE = 12
# Each evaluation of these takes from 30 ms to a second.
SLOW_PREFIXES = ("VESUVI", "FBRAIN", "MUONSINE", "ARGLIN")


@dataclass
class Problem:
    function: Callable  # returns the value and the gradient
    start: np.ndarray
    evaluations: int
    certified: float | None = None
    bounds: Bounds | None = None


def _dispatch_by_type(name):
    """Return the function `name` of torch for a tensor, and of NumPy otherwise."""
    return lambda x: getattr(torch if torch.is_tensor(x) else np, name)(x)


arctan, cos, exp, sin = map(_dispatch_by_type, ("arctan", "cos", "exp", "sin"))


def _evaluate_polynomial(coefficients, x):
    return reduce(lambda value, coefficient: value * x + coefficient, reversed(list(coefficients)))


def _build_rational(degree):
    return lambda b, x: _evaluate_polynomial(b[: degree + 1], x) / _evaluate_polynomial([1, *b[degree + 1 :]], x)


def _evaluate_sinusoid(period, cosine, sine, x):
    return cosine * cos(2 * pi * x / period) + sine * sin(2 * pi * x / period)


NIST_MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": lambda b, x: (
        b[0] + _evaluate_sinusoid(12, *b[1:3], x) + _evaluate_sinusoid(*b[3:6], x) + _evaluate_sinusoid(*b[6:], x)
    ),
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": lambda b, x: (
        b[0] * exp(-b[1] * x) + sum(b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    ),
    "Hahn1 Thurber": _build_rational(3),
    "Kirby2": _build_rational(2),
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4)),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * exp(-b[2] * x2),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}
NIST = {name: model for names, model in NIST_MODELS.items() for name in names.split()}


def load_nist_table(data, name):
    """Return the model, inputs, targets, start and certified sum of squares. `name` is like "Rat42-1"."""
    name, start = name.split("-")
    path = data / "nist_strd" / f"{name}.dat"
    text, (y, *x) = path.read_text(), np.loadtxt(path, skiprows=60).T
    y = np.log(y) if name == "Nelson" else y
    starts = np.array(re.findall(r"^\s*b\d+ =\s+(\S+)\s+(\S+)", text, re.MULTILINE), float)
    certified = float(re.search(r"Residual Sum of Squares:\s+(\S+)", text)[1])
    return NIST[name], x, y, starts[:, int(start) - 1], certified


def load_nist(data, name):
    model, x, y, start, certified = load_nist_table(data, name)

    def evaluate(b):
        residuals = model(b, *x) - y
        # Complex steps give derivatives that are exact to rounding.
        jacobian = np.array([model(b + 1e-100j * unit, *x).imag for unit in np.eye(len(b))]) * 1e100
        return residuals @ residuals, 2 * jacobian @ residuals

    return Problem(evaluate, start, 3000, certified)


@cache
def load_cutest(data, name):
    from optiprofiler.problem_libs.s2mpj import s2mpj_load

    problem = s2mpj_load(name)
    bounds = Bounds(problem.xl, problem.xu) if problem.ptype == "b" else None
    start = np.clip(problem.x0, problem.xl, problem.xu)
    return Problem(lambda x: (problem.fun(x), problem.grad(x)), start, 500, bounds=bounds)


def list_problems(collection):
    if collection == "nist":
        return [f"{name}-{start}" for name in NIST for start in (1, 2)]
    from optiprofiler.problem_libs.s2mpj import s2mpj_select

    excluded_prefixes = (*SLOW_PREFIXES, *map(str.upper, NIST))
    return [
        name
        for name in s2mpj_select(
            {"ptype": "b" if collection == "bounded" else "u", "maxdim": MAX_CUTEST_SIZE, "oracle": 1}
        )
        if not name.startswith(excluded_prefixes)
    ]


COLLECTIONS = {"nist": load_nist, "cutest": load_cutest, "bounded": load_cutest}
