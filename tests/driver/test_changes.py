"""The objective changes between steps, unannounced."""

import pytest
import torch
from torch import nn

import secant
from tests.helpers import (
    create_network_task,
    create_quadratic_task,
    with_every_full_batch_method,
    with_representative_methods,
)


def move_centre(task):
    task.center = task.center + 1


def edit_weights(task):
    task.params[0].data += 1  # leaves `_version` as it is


def rebind_weights(task):
    task.params[0].data = task.params[0].data - 1


@with_every_full_batch_method
@pytest.mark.parametrize("change", [move_centre, edit_weights, rebind_weights])
@pytest.mark.parametrize("steps_before", [8, 35, 1000])
def test_change_is_detected_at_any_iteration(method, change, steps_before):
    task = create_quadratic_task()
    optimizer = method(task.params)
    task.train(optimizer, steps_before)
    change(task)
    initial_loss = task.compute_value()
    assert optimizer.step(task).item() == task.compute_value()
    assert task.train(optimizer, 8)[-1] < initial_loss / 2
    assert task.train(optimizer, 150)[-1] < 1e-12


@with_every_full_batch_method
def test_curvature_is_kept_after_convergence_and_a_change(method):
    task = create_quadratic_task(condition=1e4)
    optimizer = method(task.params)
    first_step_count = next(index for index, loss in enumerate(task.train(optimizer, 2000)) if loss < 1e-3)
    move_centre(task)
    assert min(task.train(optimizer, first_step_count * 2 // 3)) < 1e-3


@with_representative_methods
@pytest.mark.parametrize("weight", [1e-8, 0.01, 100.0, 1e8])
def test_new_loss_weight_is_detected(method, weight):
    task = create_network_task()
    optimizer = method(task.params)
    loss_before = task.train(optimizer, 40)[-1]
    task.weight = weight
    assert task.train(optimizer, 100)[-1] == task.compute_value() < weight * loss_before / 4


@with_representative_methods
@pytest.mark.parametrize("period", [1, 10])
def test_training_continues_on_resampled_points(method, period):
    task = create_network_task()
    optimizer, initial_loss = method(task.params), task.compute_value()
    for step in range(300):
        if step % period == 0:
            task.x = 2 * torch.rand(256, 2, dtype=torch.float64) - 1
        optimizer.step(task)
        assert optimizer.report.status == "running"
    task.x = 2 * torch.rand(2000, 2, dtype=torch.float64) - 1
    assert task.compute_value() < initial_loss / 100


@with_every_full_batch_method
@pytest.mark.parametrize("extra", [nn.Identity, nn.ReLU])
def test_change_detection_costs_under_a_tenth_of_an_evaluation_per_iteration(method, extra):
    task = create_network_task(torch.float32, extra=extra)
    optimizer, repeat_count = method(task.params), 0
    for _ in range(150):
        position, call_count = task.get_position(), max(1, len(task.visited))
        optimizer.step(task)
        repeat_count += sum(torch.equal(point, position) for point in task.visited[call_count:])
    assert repeat_count <= 15


def test_closure_that_clamps_the_parameters_trains():
    task = create_quadratic_task()
    task.center = task.center.clamp(-0.4, 0.4)
    optimizer = secant.QuasiNewton(task.params)

    def closure():
        task.params[0].data.clamp_(-0.5, 0.5)
        return task()

    for _ in range(100):
        optimizer.step(closure)
    assert task.compute_value() < 1e-10


@pytest.mark.parametrize("method", [secant.Auto, secant.QuasiNewton, secant.LSR1N, secant.LBFGS])
def test_weights_that_are_pruned_mid_run_stay_zero(method):
    task = create_network_task(width=16)
    task.loss = lambda: task.error().add(1).log().exp()  # no sum of squares, which a mask would make unreadable
    task.train(optimizer := method(task.params, history_size=5), 20)
    weight = task.params[0]
    mask = weight.abs() > weight.abs().median()
    weight.detach().mul_(mask)
    weight.register_hook(lambda gradient: gradient * mask)
    loss_before = task.compute_value() - 1
    task.train(optimizer, 80)
    assert not weight[~mask].any()
    assert task.compute_value() - 1 < loss_before / 10
