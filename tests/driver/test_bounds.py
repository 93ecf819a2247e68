"""Declared bounds, and bounds inferred from scripts that clamp."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import lsq_linear
from torch import nn

import secant
from tests.helpers import (
    PUBLISHED,
    Task,
    create_function_task,
    create_network_task,
    is_stochastic,
    save_and_load,
    with_every_optimizer,
    with_representative_methods,
)


def create_least_squares(low, high, size=12, dtype=torch.float64, start=0.25):
    """The task has `min_loss`, the bounded minimum from SciPy's active-set solver."""
    a = torch.randn(3 * size, size, dtype=dtype)
    b = a @ torch.randn(size, dtype=dtype)
    task = create_function_task(lambda w: (a @ w - b).square().sum(), [start] * size, dtype)
    task.min_loss = (
        2 * lsq_linear(a.double().numpy(), b.double().numpy(), (np.asarray(low), np.asarray(high)), "bvls").cost
    )
    return task


@with_every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bounded_minimum_is_reached_with_feasible_trials_only(method, dtype):
    task = create_least_squares(0.01, 0.7, dtype=dtype, start=2.0)
    optimizer = method(task.params, bounds=(0.01, 0.7))
    task.train(optimizer, 400)
    visited = torch.stack([*task.visited, task.get_position()]).double()
    assert 0.01 <= visited.min() <= visited.max() <= 0.7
    assert task.compute_value() == pytest.approx(task.min_loss, rel=0.05 if is_stochastic(method) else 1e-5)
    assert is_stochastic(method) or optimizer.report.status == "converged"


@pytest.mark.parametrize("method", PUBLISHED)
def test_published_methods_accept_bounds(method):
    task = create_least_squares(0, math.inf)
    task.train(method.as_published(task.params, bounds=(0, None)), 400)
    assert torch.stack(task.visited).min() == 0
    assert task.compute_value() == pytest.approx(task.min_loss, rel=1e-3)


def test_many_bounds_become_active_in_one_step():
    task = create_least_squares(0, math.inf, size=200)
    assert len(task.train(secant.QuasiNewton(task.params, bounds=(0, None)), 200)) < 60
    assert (task.get_position() == 0).sum() > 60
    assert task.compute_value() == pytest.approx(task.min_loss, rel=1e-9)


@with_every_optimizer
def test_group_bounds_broadcast_and_may_fix_an_entry(method):
    matrix, number, free = (torch.zeros(shape, requires_grad=True) for shape in ((2, 3), (), (2,)))
    task = Task([matrix, number, free], lambda: sum((p - 1).square().sum() for p in (matrix, number, free)))
    groups = [
        {"params": [matrix], "bounds": (np.array([-1, 0.5, 1.5]), torch.tensor([0.2, 0.5, 3]))},
        {"params": [number]},
        {"params": [free], "bounds": None},
    ]
    task.train(method(groups, bounds=(None, -0.5)), 300)
    expected = [0.2, 0.5, 1.5] * 2 + [-0.5, 1, 1]
    assert task.get_position().tolist() == pytest.approx(expected, abs=0.1 if is_stochastic(method) else 1e-3)
    assert all(point[1] == 0.5 for point in task.visited)


@with_every_optimizer
def test_bounded_run_resumes_bit_for_bit(method):
    task, resumed_task = create_network_task(), create_network_task()
    optimizer, resumed = (
        method(task.params, bounds=(-0.4, torch.tensor(0.5)), history_size=4),
        method(resumed_task.params),
    )
    task.train(optimizer, 12)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    resumed_task.model.load_state_dict(task.model.state_dict())
    assert resumed_task.train(resumed, 15) == task.train(optimizer, 15)
    assert resumed_task.get_position().abs().max() <= 0.5


def test_bounds_may_change_and_constructor_bounds_override_a_checkpoint():
    task = create_function_task(lambda w: (w - 3).square().sum(), [0.0, 0.0])
    optimizer = secant.QuasiNewton(task.params, max_iter=50, bounds=(0, 1))
    optimizer.step(task)
    assert (task.get_position().tolist(), task.params[0].grad.tolist()) == ([1, 1], [-4, -4])
    optimizer.param_groups[0]["bounds"] = 0, 2
    optimizer.step(task)
    assert task.get_position().tolist() == [2, 2]
    optimizer.param_groups[0]["bounds"] = 0, (high := torch.tensor(2.0))
    optimizer.step(task)
    high.fill_(2.25)
    optimizer.step(task)
    assert task.get_position().tolist() == [2.25, 2.25]
    resumed = secant.QuasiNewton(task.params, bounds=(0, 2.5))
    resumed.load_state_dict(optimizer.state_dict())
    resumed.step(task)
    assert task.get_position().tolist() == [2.5, 2.5]


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((1, 0), "low <= high"),
        ((math.inf, None), "low <= high"),
        ((0, math.nan), "NaN"),
        ((torch.zeros(3), None), r"broadcasts.*\(2,\)"),
        (("low", 1), "must be a number"),
        (0, "pair"),
        ([(0, 1), (0, 1), (0, 1)], "pair"),
    ],
)
def test_invalid_bounds_raise(bounds, message):
    with pytest.raises(ValueError, match=message):
        secant.QuasiNewton([torch.zeros(2, requires_grad=True)], bounds=bounds)


def run_script(task, optimizer, project, location, step_count):
    def closure():
        if location == "before the loss":
            project(task.params[0].data)
        loss = task()
        if location == "after backward":
            project(task.params[0].data)
        return loss

    for _ in range(step_count):
        returned = optimizer.step(closure).item()
        if location == "after the step":
            project(task.params[0].data)
    return returned


CLAMP_LOCATIONS = ["before the loss", "after backward", "after the step"]


@pytest.mark.parametrize("method", [secant.QuasiNewton, secant.Auto, secant.LSR1N, secant.LBFGS])
@pytest.mark.parametrize("location", CLAMP_LOCATIONS)
@pytest.mark.parametrize("max_iter", [1, 20])
@pytest.mark.parametrize("low", [0.0, torch.linspace(-0.5, 0.2, 12, dtype=torch.float64)], ids=["number", "tensor"])
def test_script_that_clamps_reaches_the_bounded_minimum(method, location, max_iter, low):
    task = create_least_squares(low, 0.9)
    optimizer = method(task.params, max_iter=max_iter)
    run_script(task, optimizer, lambda w: w.clamp_(min=low).clamp_(max=0.9), location, 15 + 100 // max_iter)
    assert task.compute_value() == pytest.approx(task.min_loss, rel=1e-4)
    assert (task.get_position() >= low).all()


@pytest.mark.parametrize("location", CLAMP_LOCATIONS)
def test_removed_or_partial_clamp_constrains_no_other_entry(location):
    task = create_least_squares([0] * 6 + [-math.inf] * 6, math.inf)
    optimizer = secant.QuasiNewton(task.params)
    run_script(task, optimizer, lambda w: w.clamp_(min=0), location, 60)
    run_script(task, optimizer, lambda w: w[:6].clamp_(min=0), location, 80)
    assert task.compute_value() == pytest.approx(task.min_loss, rel=1e-4)
    run_script(task, optimizer, lambda w: w, location, 80)
    assert task.compute_value() < 1e-12


@pytest.mark.parametrize("location", CLAMP_LOCATIONS)
@pytest.mark.parametrize("seed", range(4))
def test_clamp_may_modify_every_entry(location, seed):
    torch.manual_seed(seed)
    task = create_least_squares(-0.1, 0.1, start=0.0)
    run_script(task, secant.QuasiNewton(task.params, max_iter=20), lambda w: w.clamp_(-0.1, 0.1), location, 15)
    assert task.compute_value() == pytest.approx(task.min_loss, rel=1e-4)
    rates, others = (torch.full((3,), start, dtype=torch.float64, requires_grad=True) for start in (0.5, 0.0))
    task = Task([rates, others], lambda: ((rates + 1) ** 2 + 10 * (others - rates) ** 2).sum())
    run_script(task, secant.QuasiNewton(task.params, max_iter=20), lambda w: w.clamp_(min=0), location, 15)
    assert task.compute_value() == pytest.approx(3)


@pytest.mark.parametrize("size", [1, 5])
def test_reset_before_each_solve_is_not_inferred_as_bounds(size):
    task = create_function_task(lambda w: (w + 1).square().sum(), [0.0] * size)
    optimizer = secant.QuasiNewton(task.params, max_iter=50)
    for _ in range(5):
        task.params[0].data.zero_()
        assert optimizer.step(task) < 1e-20


def test_reinitialised_output_layer_has_an_unbounded_bias():
    task = create_network_task()
    task.loss = lambda: (task.model(task.x) - 3).square().mean()
    optimizer = secant.QuasiNewton(task.params[2:], max_iter=100)
    for _ in range(4):
        nn.init.xavier_uniform_(task.params[2])
        nn.init.zeros_(task.params[3])
        assert optimizer.step(task) < 1e-6
        assert task.params[3].item() > 1


def test_removed_mask_leaves_no_bounds():
    task = create_function_task(lambda w: (w - torch.tensor([1.0, -1, 2, 3])).square().sum(), [0.0] * 4)
    optimizer = secant.QuasiNewton(task.params, max_iter=50)
    run_script(task, optimizer, lambda w: w[:2].zero_(), "after the step", 4)
    assert optimizer.step(task) < 1e-20


@with_representative_methods
@pytest.mark.parametrize("location", CLAMP_LOCATIONS[:2])
def test_normalising_closure_trains_and_returns_the_projected_loss(method, location):
    root = torch.randn(8, 8, dtype=torch.float64)
    task = create_function_task(lambda w: (root @ w).square().sum(), [1.0] * 8)
    loss = run_script(task, method(task.params, max_iter=20), lambda w: w.div_(w.norm()), location, 10)
    assert (loss, task.get_position().norm()) == pytest.approx((task.compute_value(), 1))
    assert loss < torch.linalg.svdvals(root)[-2] ** 2
