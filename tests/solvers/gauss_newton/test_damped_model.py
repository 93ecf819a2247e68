"""Each linear solver of the damped model, against dense normal equations."""

import math

import pytest
import torch
from torch import nn

from secant.jacobian import linear_solvers, solver_selection
from secant.jacobian.builder import JacobianBuilder
from secant.jacobian.intercept import InterceptBackward
from secant.jacobian.linearization import Linearization
from secant.jacobian.terms import UnsupportedLossError
from secant.solvers.gauss_newton.damped_model import DampedModel
from secant.solvers.gauss_newton.metric import Metric

SOLVER_NAMES = ["columns", "rows", "kernel", "pivots", "sketch"]


class Regression:
    """A model of a small network's loss, with a given linear solver, and the same as dense matrices."""

    def __init__(self, monkeypatch, name, size, samples=40, decay=0.0, fixed=(), damping=1e-3):
        self.net = nn.Sequential(nn.Linear(2, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 2)).double()
        self.x, params = torch.rand(samples, 2, dtype=torch.float64), list(self.net.parameters())
        self.start, builder = (
            nn.utils.parameters_to_vector(params).detach(),
            JacobianBuilder(params, torch.Generator(), 1e9, 99),
        )
        with InterceptBackward(params, builder.add_loss):
            (self.compute_residuals().square().sum() + decay * params[2].square().sum()).backward()
        jacobian, values, sqrt_weights = (
            builder.get_jacobian(),
            torch.cat(builder.values),
            torch.cat(builder.sqrt_weights),
        )
        gradient, shape = (
            2 * (jacobian.compute_vjp(values) + builder.slope),
            solver_selection.JacobianShape(len(values), jacobian.parameter_count, None, False),
        )
        self.linearization = Linearization(
            1.0,
            1.0,
            values,
            sqrt_weights,
            jacobian,
            builder.slope,
            builder.curvature,
            gradient,
            builder.columns,
            shape,
            0,
            1e9,
            lambda own: own,
        )
        self.matrix = jacobian.to_dense(values)
        self.free = torch.ones(jacobian.parameter_count, dtype=torch.bool)
        self.free[list(fixed)] = False
        metric = Metric(jacobian, builder.columns, (builder.curvature > 0) | ~self.free, self.linearization.all_reduce)
        monkeypatch.setattr(
            solver_selection, "select_solver", lambda *_: solver_selection.SolverChoice(name, size, 0.0)
        )
        self.model = DampedModel(self.linearization, metric, damping * metric.weights, size, torch.Generator())
        self.model.factorize(1.0, self.free)
        change = torch.stack(
            [metric.compute_variables(unit) for unit in torch.eye(jacobian.parameter_count, dtype=torch.float64)], 1
        )
        self.penalty = change.T * (damping * metric.weights) @ change
        self.center = 0.01 * torch.randn_like(self.start) * self.free

    def compute_residuals(self):
        return self.net(self.x) - (3 * self.x).sin()

    def compute_residuals_at(self, step):
        nn.utils.vector_to_parameters(self.start + step, self.net.parameters())
        return self.compute_residuals().detach().flatten()

    def evaluate_model(self, step):
        return -self.model.predict_decrease(step) + (step - self.center) @ self.penalty @ (step - self.center)

    def compute_minimizer(self):
        hessian = self.matrix.T @ self.matrix + self.linearization.curvature.diag() + self.penalty
        step, right = torch.zeros_like(self.start), self.penalty @ self.center - self.linearization.gradient / 2
        step[self.free] = torch.linalg.solve(hessian[self.free][:, self.free], right[self.free])
        return step


@pytest.mark.parametrize("name", SOLVER_NAMES[:3])
@pytest.mark.parametrize("options", [{}, {"decay": 0.01}, {"fixed": [30, 31, 217]}], ids=["plain", "decay", "fixed"])
def test_exact_solver_returns_the_minimizer(monkeypatch, name, options):
    monkeypatch.setattr(linear_solvers, "_MAX_FLOAT32_GRAM_TRACE", 0)
    case = Regression(monkeypatch, name, 0, **options)
    step, expected = next(case.model.generate_steps(case.center, 0 * case.center)), case.compute_minimizer()
    assert (step - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize("name", ["rows", "kernel"])
def test_a_float32_factor_gets_nearly_all_of_the_decrease(monkeypatch, name):
    case = Regression(monkeypatch, name, 0)
    assert case.model.system.gram.dtype == torch.float32
    assert case.evaluate_model(
        next(case.model.generate_steps(case.center, 0 * case.center))
    ) < 0.999 * case.evaluate_model(case.compute_minimizer())


@pytest.mark.parametrize("name", SOLVER_NAMES[3:])
@pytest.mark.parametrize("options", [{}, {"decay": 0.01}, {"fixed": [30, 31, 217]}], ids=["plain", "decay", "fixed"])
def test_a_small_subspace_gets_nearly_all_of_the_decrease(monkeypatch, name, options):
    case = Regression(monkeypatch, name, 100, samples=300, **options)
    step = next(case.model.generate_steps(case.center, 0 * case.center))
    assert len(case.model.system.gram) < len(step) / 2
    assert (
        case.evaluate_model(case.compute_minimizer())
        <= case.evaluate_model(step)
        < 0.999 * case.evaluate_model(case.compute_minimizer())
    )
    assert not step[~case.free].any()


def test_a_sketch_reads_weights_that_are_fixed_in_part(monkeypatch):
    case = Regression(monkeypatch, "sketch", 100, fixed=range(40, 120, 3))
    step = next(case.model.generate_steps(case.center, 0 * case.center))
    assert case.evaluate_model(step) < 0.999 * case.evaluate_model(case.compute_minimizer())
    assert not step[~case.free].any()


@pytest.mark.parametrize("name", SOLVER_NAMES[:3])
def test_corrections_converge_to_their_fixed_point(monkeypatch, name):
    case = Regression(monkeypatch, name, 0, damping=30.0)
    steps, errors = case.model.generate_steps(case.center, 0 * case.center), []
    step = next(steps)
    for _ in range(8):
        residuals = case.compute_residuals_at(step)
        errors.append((residuals @ case.matrix + case.penalty @ (step - case.center)).norm())
        step = steps.send(residuals)
    assert errors[-1] < 1e-4 * errors[0]


@pytest.mark.parametrize("kernel", [None, 600])
@pytest.mark.parametrize(("row_count", "column_count"), [(10**4, 10**4), (10**6, 5000), (5000, 10**6)])
def test_selected_solver_fits_the_memory_budget(row_count, column_count, kernel):
    shape = solver_selection.JacobianShape(row_count, column_count, kernel, False)
    for rank in (50, 500, 5000):
        chosen = solver_selection.select_solver(shape, rank, 2**30)
        others = {"sketch": row_count + column_count, "pivots": row_count, "rows": column_count}.get(chosen.name, 0)
        assert 8 * chosen.size * (3 * chosen.size + others) <= 2**30
    with pytest.raises(UnsupportedLossError, match="memory_budget"):
        solver_selection.select_solver(shape, 50, 2**20)
    assert solver_selection.select_solver(
        solver_selection.JacobianShape(row_count, column_count, kernel, True), math.e, 2**30
    ).name in (
        "columns",
        "sketch",
    )
