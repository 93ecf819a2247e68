"""`as_published` against plain transcriptions of the paper's algorithms."""

import numpy as np
import pytest
import torch

import secant
from tests.helpers import (
    compute_rosenbrock,
    create_function_task,
    create_network_task,
    create_quadratic_task,
    with_every_published_method,
)
from tests.oracles import dense

START = np.linspace(-1.0, 0.6, 14)


def compute_nonconvex_loss(w):
    return compute_rosenbrock(w) / 100 + torch.cos(3 * w).sum() / 5


def compute_loss_and_gradient(w):
    w = torch.tensor(w, requires_grad=True)
    loss = compute_nonconvex_loss(w)
    return loss.item(), torch.autograd.grad(loss, w)[0].numpy()


def assert_iterates_match(oracle, method, steps=18, **options):
    task = create_function_task(compute_nonconvex_loss, START)
    optimizer = method.as_published(task.params, **options)
    for _ in range(steps):
        optimizer.step(task)
        np.testing.assert_allclose(task.get_position(), next(oracle), atol=1e-6)
    assert np.abs(task.get_position().numpy() - START).max() > 0.3


@pytest.mark.parametrize("zeta", [0.0, 0.1])
@pytest.mark.parametrize("name", ["LSR1", "LSR1N", "LMoSR1", "SR1", "SR1N", "MoSR1"])
def test_iterates_follow_algorithms_5_and_6(name, zeta):
    method, history = getattr(secant, name), 4 if name.startswith("L") else None
    oracle = dense.run_algorithm_5(compute_loss_and_gradient, START, method.default_options["anchor"], history, zeta)
    assert_iterates_match(oracle, method, history_size=history, damping=zeta)


@pytest.mark.parametrize("name", ["LBFGS", "LNAQ", "LMoQ", "BFGS", "NAQ", "MoQ"])
def test_iterates_follow_algorithms_3_and_4(name):
    method, history = getattr(secant, name), 4 if name.startswith("L") else None
    oracle = dense.run_algorithm_4(
        compute_loss_and_gradient, START, method.default_options["anchor"], history, name in ("LNAQ", "LMoQ")
    )
    assert_iterates_match(oracle, method, history_size=history)


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("names", ["LSR1 LSR1N LMoSR1", "SR1 SR1N MoSR1", "LBFGS LNAQ LMoQ", "BFGS NAQ MoQ"])
def test_zero_momentum_equals_plain_method(names, published):
    trajectories = []
    for name in names.split():
        task, method = create_network_task(), getattr(secant, name)
        task.train((method.as_published if published else method)(task.params, momentum=0.0, damping=0.0), 30)
        trajectories.append(torch.stack(task.visited))
    assert torch.equal(trajectories[0], trajectories[1])
    assert torch.equal(trajectories[0], trajectories[2])


def test_adaptive_momentum_follows_equations_56_and_57():
    task = create_function_task(lambda w: w.sum(), [0.0])  # linear, so every step is accepted
    optimizer = secant.LSR1N.as_published(task.params)
    momenta = []
    for _ in range(4):
        momenta.append(optimizer.driver.solver.anchors.mu)
        optimizer.step(task)
    assert momenta == pytest.approx([0, 0.282, 0.434, 0.531], abs=1e-3)


def test_fixed_momentum_extrapolates_last_move():
    task = create_function_task(lambda w: w.sum(), [0.0])
    task.train(secant.LSR1N.as_published(task.params, momentum=0.8), 2)
    assert [point.item() for point in task.visited] == pytest.approx([0, -1, -1.8, -3.8])


@with_every_published_method
def test_converges_to_a_stationary_point(method):
    task = create_function_task(compute_nonconvex_loss, START[:6])
    optimizer = method.as_published(task.params, tolerance_grad=1e-7)
    losses = task.train(optimizer, 3000)
    assert optimizer.report.status == "converged"
    assert np.abs(compute_loss_and_gradient(task.get_position().numpy())[1]).max() <= 1e-7
    assert losses == sorted(losses, reverse=True)


@pytest.mark.parametrize("method", [secant.LSR1, secant.LSR1N, secant.SR1, secant.LMoSR1])
@pytest.mark.parametrize("solver", ["cg", "exact"])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_history_may_exceed_dimension(method, solver, size):
    task = create_quadratic_task(size)
    task.train(method.as_published(task.params, step_control=solver), 200)
    torch.testing.assert_close(task.get_position(), task.center, atol=1e-7, rtol=0)
