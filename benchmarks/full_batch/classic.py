"""Performance profiles on CUTEst and NIST problems, through scipy.optimize.minimize. An interrupted run resumes."""

import argparse
import contextlib
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import SR1, minimize

import secant
from benchmarks.harness.tables import print_table
from benchmarks.problems.classic import COLLECTIONS, list_problems
from secant.paper.trials import run_trials

SECANT_METHODS = ("QuasiNewton", "LSR1N", "LMoSR1")
# The peers' tolerances are off, so that only the budget or a failure ends them.
SOLVERS = {name: lambda name=name: {"method": secant.scipy_method(name)} for name in SECANT_METHODS} | {
    "L-BFGS-B": lambda: {"method": "L-BFGS-B", "options": {"maxcor": 100, "ftol": 0, "gtol": 0}},
    "BFGS": lambda: {"method": "BFGS", "options": {"gtol": 0, "maxiter": 10**6}},
    "trust-constr SR1": lambda: {
        "method": "trust-constr",
        "hess": SR1(),
        "options": {"gtol": 0, "xtol": 1e-15, "maxiter": 3000},
    },
}


def list_solvers(collection):
    return ["QuasiNewton", "L-BFGS-B"] if collection == "bounded" else list(SOLVERS)


class BudgetExceeded(BaseException):
    pass


def run_solver(solver, problem, start):
    """Return the lowest value after each evaluation, and the result unless the budget ran out or a peer failed."""
    values, result = [], None

    def evaluate(x):
        if len(values) >= problem.evaluations:
            raise BudgetExceeded
        value, gradient = problem.function(x)
        values.append(value)
        return value, gradient

    suppressed = (BudgetExceeded,) if solver in SECANT_METHODS else (BudgetExceeded, ValueError, np.linalg.LinAlgError)
    with contextlib.suppress(*suppressed), warnings.catch_warnings(action="ignore"):
        result = minimize(evaluate, start, jac=True, bounds=problem.bounds, **SOLVERS[solver]())
    return np.fmin.accumulate(values), result


def compute_tolerance(best, first, certified):
    return 1e-6 * certified + 1e-20 if certified else 1e-6 * min(first - best, max(1, abs(best)))


def run_trial(solver, collection, data, name):
    problem = COLLECTIONS[collection](data, name)
    values, result = run_solver(solver, problem, problem.start)
    success = solver in SECANT_METHODS and result is not None and result.success
    assert solver not in SECANT_METHODS or result is None or np.isfinite([result.fun, *result.x]).all()
    # A success is false if a peer can still lower the value from there.
    decrease = (
        result.fun - run_solver("L-BFGS-B" if problem.bounds else "BFGS", problem, result.x)[0][-1] if success else 0
    )
    is_false_success = decrease > compute_tolerance(values[-1], values[0], problem.certified)
    return {
        "values": values,
        "claims": np.array([success, is_false_success]),
        "certified": np.array(problem.certified or 0),
    }


def count_evaluations_to_solve(records):
    """Return each solver's evaluations to the certified value, or else to the lowest that any solver found."""
    values = [record["values"] for record in records]
    certified = float(records[0]["certified"])
    best = certified or min(each[-1] for each in values)
    target = best + compute_tolerance(best, values[0][0], certified)
    return [1 + np.argmax(each <= target) if each[-1] <= target else np.inf for each in values]


def measure_collection(collection, options):
    """Return each solver's evaluations and reported successes, by problem."""
    problems, solver_names = list_problems(collection), list_solvers(collection)
    trials = {
        f"{s}_{name}": partial(run_trial, s, collection, options.data, name) for name in problems for s in solver_names
    }
    results = run_trials(trials, options.out / "classic" / collection)
    records = [[results[f"{solver}_{name}"] for solver in solver_names] for name in problems]
    claims = np.array([[record["claims"] for record in row] for row in records])
    return np.array(list(map(count_evaluations_to_solve, records))), claims


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="directory with nist_strd/; see docs/benchmarks.md")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--collections", nargs="+", choices=COLLECTIONS, default=list(COLLECTIONS))
    options = parser.parse_args()
    figure, rows = Figure(figsize=(5.5 * len(options.collections), 4), layout="constrained"), []
    for index, collection in enumerate(options.collections, 1):
        costs, claims = measure_collection(collection, options)
        axes, factors = figure.add_subplot(1, len(options.collections), index), np.geomspace(1, 32, 200)
        min_counts = np.minimum(costs.min(1), 1e9)
        for column, solver in enumerate(list_solvers(collection)):
            counts = costs[:, column]
            axes.semilogx(
                factors,
                (counts[:, None] <= factors * min_counts[:, None]).mean(0),
                "-" if solver in SECANT_METHODS else "--",
                label=solver,
            )
            both_solved = np.isfinite(counts + costs[:, 0])
            claim_counts = claims[:, column].sum(0) if solver in SECANT_METHODS else ("", "")
            ratio = geometric_mean(counts[both_solved] / costs[both_solved, 0])
            rows.append(
                (f"{collection} ({len(counts)})", solver, np.isfinite(counts).sum(), f"{ratio:.2f}×", *claim_counts)
            )
        axes.set(
            title=collection, xlabel="evaluations, as a multiple of the fewest", ylabel="fraction solved", ylim=(0, 1)
        )
        axes.legend()
    figure.savefig(options.out / "profiles.png", dpi=90)
    print_table(("problems", "solver", "solved", "evaluations", "reports success", "false successes"), rows)


if __name__ == "__main__":
    main()
