"""The mini-batch solvers."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import secant
from secant.optimizers.stochastic import ONLINE_BY_NAME
from tests.helpers import (
    SINGLE_EVALUATION_METHODS,
    Task,
    create_function_task,
    create_network_task,
    create_quadratic_task,
    with_every_stochastic_method,
)
from tests.oracles import dense

PAPER_METHODS = [method for method in ONLINE_BY_NAME.values() if hasattr(method, "as_published")]


def train_on_batches(task, optimizer, steps, before_step=lambda: None):
    for _ in range(steps):
        task.x = 2 * torch.rand(32, 2, dtype=task.x.dtype) - 1
        before_step()
        optimizer.step(task)
    task.x = 2 * torch.rand(1000, 2, dtype=task.x.dtype) - 1


@pytest.mark.parametrize("build", [*ONLINE_BY_NAME.values(), *(method.as_published for method in PAPER_METHODS)])
def test_loss_decreases_with_documented_evaluation_count(build):
    task = create_network_task(torch.float32, width=16)
    optimizer, start = build(task.params), task.compute_value()
    train_on_batches(task, optimizer, 400)
    is_noisy = "BFGS" in type(optimizer).__name__ or not optimizer.options.guarded  # or as_published
    assert task.compute_value() < start / (2 if is_noisy else 10)
    lowest, highest = {secant.OnlineQuasiNewton: (1, 1.1), secant.OLMoSR1: (1, 1), secant.OLBFGS1: (1, 1)}.get(
        type(optimizer), (2, 2.6)
    )
    assert lowest <= len(task.visited) / 400 <= highest


@with_every_stochastic_method
def test_iterates_are_invariant_to_per_batch_loss_offset(method):
    positions = []
    for spread in (0, 100):
        task, shifts = create_network_task(), np.random.default_rng(0)
        train_on_batches(task, method(task.params), 60, lambda: setattr(task, "shift", spread * shifts.normal()))  # noqa: B023
        positions.append(task.get_position())
    torch.testing.assert_close(*positions)


@with_every_stochastic_method
def test_group_lr_and_scheduler_scale_step(method):
    moves = []
    for lr in (1.0, 0.25):
        task = create_function_task(lambda w: (w - 100).square().sum(), [0.0, 0.0])
        method(task.params, lr=lr).step(task)
        moves.append(task.get_position())
    torch.testing.assert_close(moves[1], moves[0] / 4)

    task = create_network_task()
    optimizer = method([{"params": task.params[:2], "lr": 0.0}, {"params": task.params[2:]}])
    scheduler, start = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step < 20), task.get_position()
    for _ in range(20):
        optimizer.step(task)
        scheduler.step()
    trained = task.get_position()
    assert (trained != start).tolist() == [False] * 24 + [True] * 9
    task.train(optimizer, 3)
    assert torch.equal(task.get_position(), trained)


@pytest.mark.parametrize("method", SINGLE_EVALUATION_METHODS)
def test_step_to_nan_is_rolled_back_in_next_call(method):
    task = create_network_task()
    optimizer = method(task.params)
    train_on_batches(task, optimizer, 19)
    evaluation_count = len(task.visited)
    expected = optimizer.step(task).item()
    last_evaluated = task.visited[evaluation_count]
    loss = optimizer.step(
        lambda: task() * (1 if torch.allclose(task.get_position(), last_evaluated, 0, 1e-12) else math.nan)
    )
    torch.testing.assert_close(task.get_position(), last_evaluated)
    assert loss.item() == pytest.approx(expected)


@with_every_stochastic_method
def test_nan_batch_raises_and_preserves_parameters(method):
    task = create_network_task()
    optimizer = method(task.params)
    train_on_batches(task, optimizer, 30)
    task.x[0, 0], before = math.nan, task.get_position()
    with pytest.raises(ValueError, match="not finite"):
        optimizer.step(task)
    assert torch.equal(task.get_position(), before)
    train_on_batches(task, optimizer, 5)
    assert not torch.equal(task.get_position(), before)


@with_every_stochastic_method
def test_external_weight_decay_preserves_momentum(method):
    plain, decayed = create_network_task(), create_network_task()
    for task, factor in ((plain, 1), (decayed, 1 - 1e-12)):
        torch.manual_seed(0)
        train_on_batches(task, method(task.params), 40, lambda: task.params[0].data.mul_(factor))  # noqa: B023
    torch.testing.assert_close(decayed.get_position(), plain.get_position(), atol=1e-4, rtol=0)


def test_step_size_is_reduced_at_high_curvature():
    errors = []
    for guarded in (True, False):
        task = create_quadratic_task(condition=10)
        task.center = task.center / 1000
        errors.append(max(task.train(secant.OnlineQuasiNewton(task.params, guarded=guarded), 600)[-20:]))
    assert errors[0] < errors[1] / 100


def test_rare_large_gradients_are_not_normalised_away():
    """One batch in 50 has a positive label. Normalised steps would drive the probability to 0, not 0.02."""
    logit = torch.zeros(1, requires_grad=True)
    optimizer = secant.OnlineQuasiNewton([logit], lr=5)
    task = Task([logit], lambda: nn.functional.softplus(-logit if len(task.steps) % 50 == 0 else logit).sum())
    task.steps = []
    for _ in range(2500):
        task.steps.append(optimizer.step(task))
    assert 0.01 < logit.sigmoid().item() < 0.04


@pytest.mark.parametrize("method", [secant.OLBFGS, secant.OLNAQ])
def test_published_bfgs_methods_match_dense_reference(method):
    task, mu = create_quadratic_task(condition=10), 0.85 * (method is secant.OLNAQ)
    optimizer = method.as_published(task.params)
    probe = create_quadratic_task(condition=10)

    def compute_gradient(w):
        probe.params[0].data = torch.tensor(w)
        return torch.autograd.grad(probe.loss(), probe.params)[0].numpy()

    w, v, pairs = np.zeros(12), np.zeros(12), []
    for k in range(1, 15):
        lookahead = w + mu * v
        inverse_hessian = np.eye(12) * (np.mean([s @ y / (y @ y) for s, y in pairs[-8:]]) if pairs else 1)
        for s, y in pairs[-8:]:
            inverse_hessian = dense.update_bfgs(inverse_hessian, s, y)
        direction = -inverse_hessian @ compute_gradient(lookahead)
        s = min(0.5, 1 / math.sqrt(k)) * direction / np.linalg.norm(direction)
        pairs.append((s, compute_gradient(lookahead + s) - compute_gradient(lookahead) + s))
        w, v = lookahead + s, mu * v + s
        optimizer.step(task)
        np.testing.assert_allclose(task.get_position(), w, atol=1e-9)


@with_every_stochastic_method
def test_full_batch_options_are_rejected(method):
    with pytest.raises(ValueError, match="one batch says nothing"):
        method(create_quadratic_task().params, tolerance_grad=1e-5)
    with pytest.raises(TypeError, match="no option 'memory'"):
        method(create_quadratic_task().params, memory="dense")


def test_clamp_after_each_step_constrains_unaveraged_iterate():
    coupling, target = torch.tensor([[1, 0.9], [0.9, 1]]), torch.tensor([-1.0, 2.0])
    task = create_function_task(lambda w: (w - target) @ coupling @ (w - target), [0.5, 0.5], torch.float32)
    optimizer = secant.OnlineQuasiNewton(task.params)
    for _ in range(600):
        optimizer.step(task)
        task.params[0].data.clamp_(min=0)
    assert task.get_position()[0] == 0
    assert task.compute_value() < 0.3  # the bounded minimum is 0.19


@pytest.mark.parametrize("build", [*ONLINE_BY_NAME.values(), *(method.as_published for method in PAPER_METHODS)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "loss",
    [
        lambda w: (40 * w).exp().sum(),
        lambda w: -(10 * w).exp().sum(),
        lambda w: 1e-40 * w.square().sum(),
        lambda w: 1e36 * w.square().sum(),
        lambda w: w.relu().sum(),
    ],
)
def test_extreme_gradients_leave_parameters_finite(build, dtype, loss):
    task = create_function_task(loss, [2.0, 1.0, 0.5], dtype)
    task.train(build(task.params), 80)
    assert task.get_position().isfinite().all()


@with_every_stochastic_method
@pytest.mark.parametrize("seed", range(3))
def test_training_continues_if_group_lrs_yield_ascent_direction(method, seed):
    torch.manual_seed(seed)
    flat, steep, target = torch.zeros(6, requires_grad=True), torch.zeros(12, requires_grad=True), torch.randn(12)
    task = Task([flat, steep], lambda: (flat - 1.5).square().sum() + 9 * (steep - target).square().sum())
    start = task.compute_value()
    task.train(method([{"params": [flat]}, {"params": [steep], "lr": 0.5}]), 150)
    assert task.compute_value() < start / 10
