"""Problems whose residuals mix samples, and fits through an ODE integrator."""

import torch
from torch import nn
from torch.func import jvp
from torch.nn.functional import mse_loss

from benchmarks.problems.supervised import Problem, mlp


def deeponet(data):
    """The antiderivative operator (Lu et al., 2021), on 100 functions with 32 sensors and 60 query points."""
    sensors, queries, orders = (
        torch.linspace(0, 1, 32),
        torch.linspace(0, 1, 60)[:, None],
        torch.arange(1, 6) * torch.pi,
    )
    coefficients = torch.randn(300, 5) / torch.arange(1, 6)
    inputs = coefficients @ (orders[:, None] * sensors).cos()
    targets = coefficients / orders @ (orders * queries).sin().T
    branch, trunk = model = nn.ModuleList([mlp(32, 32, 16), mlp(1, 32, 32, 16)])

    def predict(rows):
        return torch.einsum("bp,tp->bt", branch(inputs[rows]), trunk(queries))

    train, test = slice(100), slice(100, None)
    return Problem(
        model,
        lambda: mse_loss(predict(train), targets[train]),
        lambda: (predict(test) - targets[test]).norm() / targets[test].norm(),
    )


def separable_pinn(data):
    """A Helmholtz equation on a 64 × 64 grid, with one network per axis (Cho et al., 2023)."""
    model, axis, test_axis = (
        nn.ModuleList(mlp(1, 32, 32, 12) for _ in range(2)),
        *(torch.linspace(-1, 1, n) for n in (64, 101)),
    )

    def compute_features(index, points):
        return (1 - points[:, None] ** 2) * model[index](points[:, None])

    def compute_solution(points):
        return torch.outer((torch.pi * points).sin(), (2 * torch.pi * points).sin())

    def compute_loss():
        ones, features, curvatures = torch.ones_like(axis), [], []
        for index in range(2):
            (value, _), (_, curvature) = jvp(
                lambda x, index=index: jvp(lambda z: compute_features(index, z), (x,), (ones,)), (axis,), (ones,)
            )
            features.append(value)
            curvatures.append(curvature)
        left_side = (curvatures[0] + features[0]) @ features[1].T + features[0] @ curvatures[1].T
        return mse_loss(left_side, (1 - 5 * torch.pi**2) * compute_solution(axis))

    def compute_error():
        expected = compute_solution(test_axis)
        return (compute_features(0, test_axis) @ compute_features(1, test_axis).T - expected).norm() / expected.norm()

    return Problem(model, compute_loss, compute_error)


def stencil(data):
    """A Poisson problem with the five-point Laplacian of the network's values on a 32 × 32 grid."""
    model, axis = mlp(2, 32, 32, 1), torch.linspace(0, 1, 32)
    grid = torch.cartesian_prod(axis, axis)
    expected, mask = (torch.pi * grid).sin().prod(1).view(32, 32), (grid * (1 - grid)).prod(1)

    def predict():
        return (16 * mask * model(grid)[:, 0]).view(32, 32)

    def apply_laplacian(u):
        return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]

    return Problem(
        model,
        lambda: mse_loss(apply_laplacian(predict()), apply_laplacian(expected)),
        lambda: (predict() - expected).norm() / expected.norm(),
    )


def integrate(compute_rate, state, step, step_count):
    """Return the states of the classical Runge-Kutta method."""
    states = []
    for _ in range(step_count):
        k1 = compute_rate(state)
        k2 = compute_rate(state + step / 2 * k1)
        k3 = compute_rate(state + step / 2 * k2)
        k4 = compute_rate(state + step * k3)
        states.append(state := state + step / 6 * (k1 + 2 * k2 + 2 * k3 + k4))
    return torch.stack(states)


def create_ode_fit(compute_rate, truth, state, step, step_count):
    model = nn.ParameterList([truth * (1 + 0.2 * torch.randn_like(truth))])
    observed = integrate(lambda y: compute_rate(truth, y), state, step, step_count)
    observed += 0.01 * torch.randn_like(observed)
    return Problem(
        model, lambda: mse_loss(integrate(lambda y: compute_rate(model[0], y), state, step, step_count), observed)
    )


def lotka_volterra(data):
    def compute_rate(p, y):
        return torch.stack([y[0] * (p[0] - p[1] * y[1]), y[1] * (p[2] * y[0] - p[3])])

    return create_ode_fit(compute_rate, torch.tensor([1.5, 1.0, 1.0, 3.0]), torch.ones(2), 0.1, 30)


def reaction_chain(data):
    """16 rates of reversible first-order reactions between nine species."""

    def compute_rate(p, y):
        return -nn.functional.pad(p[:8] * y[:-1] - p[8:] * y[1:], (1, 1)).diff()

    return create_ode_fit(compute_rate, 1 + torch.rand(16), torch.linspace(3, 0, 9) ** 2, 0.1, 40)
