"""Physics-informed networks. Each builder draws its problem from torch's global generator and default dtype."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.integrate import solve_ivp
from torch import nn
from torch.func import grad, jacfwd, jacrev
from torch.nn.functional import mse_loss

from benchmarks.problems.supervised import Problem, mlp, partials, uniform
from examples.burgers import compute_exact_solution


@dataclass
class Condition:
    """The loss has `weight` times the mean square of `residual(u, *row)`, over the rows of `columns`."""

    residual: Callable
    columns: Sequence[torch.Tensor]
    weight: float = 1.0


def sample_boundary(count, *bounds):
    """Random points on the sides of a rectangle."""
    points, ends = uniform(count, *bounds), torch.tensor(bounds, dtype=torch.get_default_dtype())
    axis, side = torch.randint(2, (2, count))
    points[torch.arange(count), axis] = ends[axis, side]
    return points


def build_relative_error(model, compute_solution, points):
    exact = compute_solution(points)
    return lambda: (model(points)[:, 0] - exact).norm() / exact.norm()


def compute_second_derivative(u, point, axis):
    return grad(lambda p: grad(u)(p)[axis])(point)[axis]


def compute_data_residual(u, point, value):
    return u(point) - value


def burgers(data):
    model, interior = mlp(2, 20, 20, 20, 1), uniform(1500, (-1, 1), (0, 1)).requires_grad_()
    x, t = torch.linspace(-1, 1, 100), torch.linspace(0, 1, 50)
    boundary = torch.cat([torch.stack(side, 1) for side in [(x, 0 * x), (0 * t - 1, t), (0 * t + 1, t)]])
    boundary_values = torch.cat([-torch.sin(math.pi * x), 0 * x])

    def compute_loss():
        u = model(interior)[:, 0]
        u_x, u_t = partials(u, interior)
        residual = u_t + u * u_x - 0.01 / math.pi * partials(u_x, interior)[0]
        return residual.square().mean() + mse_loss(model(boundary)[:, 0], boundary_values)

    def compute_residual(u, point):
        (u_x, u_t), u_xx = grad(u)(point), compute_second_derivative(u, point, 0)
        return u_t + u(point) * u_x - 0.01 / math.pi * u_xx

    conditions = [
        Condition(compute_residual, [interior]),
        Condition(compute_data_residual, [boundary, boundary_values]),
    ]
    grid = torch.cartesian_prod(torch.linspace(-1, 1, 128), torch.linspace(0, 1, 32))
    return Problem(
        model, compute_loss, build_relative_error(model, compute_exact_solution, grid), conditions=conditions
    )


@functools.cache
def solve_allen_cahn():
    """Points and the solution there, by the method of lines."""
    x, t = np.linspace(-1, 1, 8001)[1:-1], np.linspace(0, 1, 32)

    def compute_rate(_, u):
        return 1e-3 * np.diff(np.pad(u, 1, constant_values=-1), 2) / (x[1] - x[0]) ** 2 + 5 * (u - u**3)

    solved = solve_ivp(
        compute_rate, (0, 1), x**2 * np.cos(np.pi * x), "LSODA", t, lband=1, uband=1, rtol=1e-9, atol=1e-11
    )
    return np.stack(np.meshgrid(x[::62], t, indexing="ij"), -1).reshape(-1, 2), solved.y[::62].ravel()


def allen_cahn(data):
    model, interior = mlp(2, 24, 24, 24, 1), uniform(1000, (-1, 1), (0, 1)).requires_grad_()
    x, t = torch.linspace(-1, 1, 128), torch.linspace(0, 1, 32)
    boundary = torch.cat([torch.stack(side, 1) for side in [(x, 0 * x), (0 * t - 1, t), (0 * t + 1, t)]])
    boundary_values = torch.cat([x**2 * torch.cos(math.pi * x), -torch.ones(64)])

    def compute_loss():
        u = model(interior)[:, 0]
        u_x, u_t = partials(u, interior)
        residual = u_t - 1e-3 * partials(u_x, interior)[0] + 5 * (u**3 - u)
        return residual.square().mean() + 100 * mse_loss(model(boundary)[:, 0], boundary_values)

    def compute_residual(u, point):
        value = u(point)
        return grad(u)(point)[1] - 1e-3 * compute_second_derivative(u, point, 0) + 5 * (value**3 - value)

    conditions = [
        Condition(compute_residual, [interior]),
        Condition(compute_data_residual, [boundary, boundary_values], 100),
    ]
    grid, values = (torch.tensor(array, dtype=torch.get_default_dtype()) for array in solve_allen_cahn())
    return Problem(model, compute_loss, build_relative_error(model, lambda _: values, grid), conditions=conditions)


def convection_warm(data):
    """u_t + 10 u_x = 0, starting after 500 Adam steps."""
    domain = (0, 2 * math.pi), (0, 1)
    model, interior = mlp(2, 40, 40, 40, 1), uniform(800, *domain).requires_grad_()
    x, t = torch.linspace(*domain[0], 100), torch.linspace(*domain[1], 50)
    sides = [(x, 0 * x), (0 * t, t), (0 * t + 2 * math.pi, t)]
    boundary = torch.cat([torch.stack(side, 1) for side in sides])

    def compute_loss():
        u_x, u_t = partials(model(interior), interior)
        start, left, right = model(boundary)[:, 0].split([100, 50, 50])
        return (u_t + 10 * u_x).square().mean() + mse_loss(start, x.sin()) + mse_loss(left, right)

    adam = torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(500):
        adam.zero_grad()
        compute_loss().backward()
        adam.step()
    error = build_relative_error(model, lambda p: torch.sin(p[:, 0] - 10 * p[:, 1]), uniform(4000, *domain))
    conditions = [
        Condition(lambda u, point: grad(u)(point)[1] + 10 * grad(u)(point)[0], [interior]),
        Condition(compute_data_residual, [boundary[:100], x.sin()]),
        Condition(lambda u, left, right: u(left) - u(right), boundary[100:].chunk(2)),
    ]
    return Problem(model, compute_loss, error, conditions=conditions)


def helmholtz(data):
    """Δu + u = f on a square, with zero on its sides."""
    domain = (-1, 1), (-1, 1)
    model, interior, boundary = (
        mlp(2, 32, 32, 1),
        uniform(1200, *domain).requires_grad_(),
        sample_boundary(200, *domain),
    )

    def compute_solution(p):
        return torch.sin(math.pi * p[:, 0]) * torch.sin(2 * math.pi * p[:, 1])

    source = (1 - 5 * math.pi**2) * compute_solution(interior.detach())

    def compute_loss():
        u = model(interior)[:, 0]
        u_x, u_y = partials(u, interior)
        return (
            mse_loss(partials(u_x, interior)[0] + partials(u_y, interior)[1] + u, source)
            + 100 * (model(boundary) ** 2).mean()
        )

    conditions = [
        Condition(
            lambda u, point, f: (
                compute_second_derivative(u, point, 0) + compute_second_derivative(u, point, 1) + u(point) - f
            ),
            [interior, source],
        ),
        Condition(lambda u, point: u(point), [boundary], 100),
    ]
    return Problem(
        model,
        compute_loss,
        build_relative_error(model, compute_solution, uniform(4000, *domain)),
        conditions=conditions,
    )


def inverse_heat(data):
    """Find u and the diffusivity in u_t = κ u_xx from 200 values of u."""
    domain = (0, 1), (0, 1)
    model, interior, observed_points = (
        mlp(2, 20, 20, 20, 1),
        uniform(800, *domain).requires_grad_(),
        uniform(200, *domain),
    )
    model.log_diffusivity = nn.Parameter(torch.tensor(-1.0))
    values = sum(
        torch.sin(k * math.pi * observed_points[:, 0]) * torch.exp(-0.05 * (k * math.pi) ** 2 * observed_points[:, 1])
        for k in (1, 3)
    )

    def compute_loss():
        u_x, u_t = partials(model(interior), interior)
        residual = u_t - model.log_diffusivity.exp() * partials(u_x, interior)[0]
        return (residual**2).mean() + 10 * mse_loss(model(observed_points)[:, 0], values)

    return Problem(model, compute_loss, lambda: (model.log_diffusivity.exp() / 0.05 - 1).abs())


def wave(data):
    """u_tt = 4 u_xx with two modes: 10,000 residuals and 8,577 parameters."""
    domain = (0, 1), (0, 1)
    model, interior = mlp(2, 64, 64, 64, 1), uniform(8800, *domain).requires_grad_()
    line = torch.linspace(0, 1, 300)
    start = torch.stack([line, 0 * line], 1).requires_grad_()
    ends = torch.cat([torch.stack([0 * line + x, line], 1) for x in (0, 1)])

    def compute_solution(p):
        x, t = (math.pi * p).unbind(1)
        return x.sin() * (2 * t).cos() + 0.5 * (2 * x).sin() * (4 * t).cos()

    def compute_loss():
        u_x, u_t = partials(model(interior), interior)
        residual = partials(u_t, interior)[1] - 4 * partials(u_x, interior)[0]
        u = model(start)[:, 0]
        condition_loss = mse_loss(u, compute_solution(start.detach())) + model(ends).square().mean()
        return residual.square().mean() + 100 * condition_loss + 10 * partials(u, start)[1].square().mean()

    conditions = [
        Condition(
            lambda u, point: compute_second_derivative(u, point, 1) - 4 * compute_second_derivative(u, point, 0),
            [interior],
        ),
        Condition(compute_data_residual, [start, compute_solution(start.detach())], 100),
        Condition(lambda u, point: u(point), [ends], 100),
        Condition(lambda u, point: grad(u)(point)[1], [start], 10),
    ]
    return Problem(
        model,
        compute_loss,
        build_relative_error(model, compute_solution, uniform(4000, *domain)),
        conditions=conditions,
    )


def kovasznay(data):
    """Steady Navier-Stokes at Re = 40: 10,000 residuals and 8,583 parameters."""
    domain, viscosity = ((-0.5, 1), (-0.5, 1.5)), 1 / 40
    model, interior = mlp(2, 52, 52, 52, 52, 3), uniform(2900, *domain).requires_grad_()
    boundary, rate = sample_boundary(433, *domain), 20 - math.sqrt(400 + 4 * math.pi**2)

    def compute_solution(p):
        decay, phase = torch.exp(rate * p[:, 0]), 2 * math.pi * p[:, 1]
        return torch.stack([1 - decay * phase.cos(), rate / (2 * math.pi) * decay * phase.sin(), (1 - decay**2) / 2], 1)

    def compute_loss():
        u, v, pressure = model(interior).unbind(1)
        gradients = partials(u, interior), partials(v, interior)
        residuals = [
            u * f_x
            + v * f_y
            + pressure_gradient
            - viscosity * (partials(f_x, interior)[0] + partials(f_y, interior)[1])
            for (f_x, f_y), pressure_gradient in zip(gradients, partials(pressure, interior), strict=True)
        ]
        residuals.append(gradients[0][0] + gradients[1][1])
        return sum(r.square().mean() for r in residuals) + mse_loss(model(boundary), compute_solution(boundary))

    def compute_residuals(flow, point):
        gradients, hessians = jacrev(flow)(point), jacfwd(jacrev(flow))(point)
        momentum = (
            gradients[:2] @ flow(point)[:2] + gradients[2] - viscosity * (hessians[:2, 0, 0] + hessians[:2, 1, 1])
        )
        return torch.cat([momentum, (gradients[0, 0] + gradients[1, 1])[None]])

    conditions = [
        Condition(compute_residuals, [interior], 3),
        Condition(compute_data_residual, [boundary, compute_solution(boundary)]),
    ]
    error = build_relative_error(model, lambda p: compute_solution(p)[:, 0], uniform(4000, *domain))
    return Problem(model, compute_loss, error, conditions=conditions)
