"""The running statistics of normalisation layers belong to the accepted evaluation."""

import contextlib
import copy
import gc
import io

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import secant
from tests.helpers import Task, create_network_task, save_and_load, with_every_optimizer, with_every_stochastic_method

LAYERS = {
    "default": lambda: nn.BatchNorm1d(8),
    "no affine": lambda: nn.BatchNorm1d(8, affine=False),
    "cumulative": lambda: nn.BatchNorm1d(8, momentum=None),
    "slow": lambda: nn.BatchNorm1d(8, momentum=0.001),
    "sync": lambda: nn.SyncBatchNorm(8),
}


def assert_eval_loss(task, expected, tolerance=1e-6):
    task.model.eval()
    assert task.compute_value() == pytest.approx(expected, rel=tolerance)
    task.model.train()


@pytest.mark.parametrize("method", [secant.Auto, secant.GaussNewton, secant.QuasiNewton, secant.LSR1N, secant.LNAQ])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("max_iter", [1, 7])
def test_eval_mode_has_the_loss_that_step_returned(method, layer, max_iter):
    task = create_network_task(extra=layer)
    optimizer = method(task.params, max_iter=max_iter)
    for step_count in (1, 2):
        assert_eval_loss(task, optimizer.step(task).item())
        assert task.model[2].num_batches_tracked <= step_count


@pytest.mark.parametrize("options", [{"max_iter": 1}, {"max_iter": 3, "adam_steps": 5}, {"max_iter": 150}])
@pytest.mark.parametrize("is_given_module", [True, False])
def test_eval_mode_has_the_loss_that_fit_reported(options, is_given_module):
    task = create_network_task(extra=LAYERS["default"])
    result = secant.fit(task.model if is_given_module else task.params, task.loss, progress=False, **options)
    assert_eval_loss(task, result.loss)


def test_validation_and_the_restored_best_weights_have_their_own_statistics():
    task = create_network_task(extra=LAYERS["default"])
    losses = []

    def validate():
        losses.append(task.compute_value())
        return abs(len(losses) - 3)

    options = {"optimizer": "QuasiNewton", "validate_every": 1, "max_iter": 6, "progress": False}
    result = secant.fit(task.model, task.loss, validation=validate, **options)
    assert result.best_iteration == 2
    assert losses == pytest.approx(result.history["loss"])
    assert_eval_loss(task, result.loss)


def test_statistics_reflect_the_last_change_of_the_data():
    task = create_network_task(extra=LAYERS["default"])
    options = {"optimizer": "QuasiNewton", "max_iter": 3, "progress": False}
    assert_eval_loss(task, secant.fit(task.model, task.loss, callback=lambda _: task.x.add_(0.1), **options).loss)


def test_small_variances_are_accurate_in_float32():
    features = 0.003 * torch.randn(64, 2)
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    task = Task(model.parameters(), lambda: (model(features) - 1).square().mean())
    secant.QuasiNewton(task.params).step(task)
    torch.testing.assert_close(model[0].running_var, features.var(0, correction=0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("in_fit", [False, True])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_calls_within_one_evaluation_are_weighted_by_their_samples(in_fit, momentum):
    task = create_network_task(extra=lambda: nn.BatchNorm1d(8, momentum=momentum))
    chunks = task.x.split(30)

    def compute_loss(chunk):
        return (task.model(chunk) - chunk[:, :1]).square().mean()

    if in_fit:
        secant.fit(task.model, compute_loss, chunks, optimizer="QuasiNewton", max_iter=3, progress=False)
    else:
        secant.QuasiNewton(task.params, max_iter=3).step(Task(task.params, lambda: sum(map(compute_loss, chunks))))
    torch.testing.assert_close(task.model[2].running_mean, task.model[:2](task.x).mean(0))


def test_instance_norm_has_the_statistics_of_the_final_weights():
    signal = torch.randn(1, 2, 40, dtype=torch.float64) + 5
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.InstanceNorm1d(3, track_running_stats=True)).double()
    task = Task(model.parameters(), lambda: (model(signal) - signal[:, :1].sin()).square().mean())
    task.model = model
    assert_eval_loss(task, secant.QuasiNewton(task.params, max_iter=3).step(task).item())


@with_every_optimizer
def test_undefined_trial_or_exception_leaves_statistics_unchanged(method):
    task = create_network_task(extra=LAYERS["default"])
    optimizer, inputs = method(task.params), task.x

    def closure():
        task.x = inputs * torch.nan if len(task.visited) % 7 == 5 else inputs
        return task()

    def raise_interrupt():
        task.model(inputs + 100)
        raise KeyboardInterrupt

    for _ in range(10):
        with contextlib.suppress(ValueError):  # the accepted point is undefined too
            optimizer.step(closure)
        assert task.model[2].running_var.isfinite().all()
        assert task.model[2].running_var.min() > 0
    expected = copy.deepcopy(task.model.state_dict())
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(raise_interrupt)
    torch.testing.assert_close(task.model.state_dict(), expected, rtol=0, atol=0)


@with_every_stochastic_method
def test_mini_batch_step_applies_one_update_from_the_returned_evaluation(method):
    task = create_network_task(extra=LAYERS["default"])
    gc.freeze()
    try:
        optimizer, means = method(task.params), {}

        def closure():
            loss = task()
            means[loss.item()] = task.model[:2](task.x).detach().mean(0)
            return loss

        expected = torch.zeros(8, dtype=torch.float64)
        for _ in range(12):
            task.x = torch.randn_like(task.x)
            loss = optimizer.step(closure).item()
            expected.lerp_(means[loss], 0.1)
    finally:
        gc.unfreeze()
    torch.testing.assert_close(task.model[2].running_mean, expected)
    assert task.model[2].num_batches_tracked == 12


def test_layers_in_eval_mode_are_unchanged_and_the_closure_may_save_the_model():
    task = create_network_task(extra=LAYERS["default"])
    task.model[2].eval()
    expected = copy.deepcopy(list(task.model.buffers()))
    secant.QuasiNewton(task.params, max_iter=3).step(lambda: (torch.save(task.model, io.BytesIO()), task())[1])
    torch.testing.assert_close(list(task.model.buffers()), expected, rtol=0, atol=0)
    assert not nn.modules.module._has_any_global_hook()


@pytest.mark.parametrize("compiles_function", [False, True])
@pytest.mark.parametrize("layer", ["default", "no affine"])
def test_compiled_model_is_compiled_once_and_gets_its_statistics(compiles_function, layer):
    torch.compiler.reset()
    task, counter = create_network_task(extra=LAYERS[layer]), CompileCounter()
    target = (lambda inputs: task.model(inputs)) if compiles_function else task.model
    compiled = torch.compile(target, backend=counter, fullgraph=True)
    task.error = lambda: (compiled(task.x) - task.x[:, :1]).square().mean()
    optimizer = secant.QuasiNewton(task.params, max_iter=3)
    optimizer.step(task)
    loss = optimizer.step(task).item()
    assert (counter.frame_count, optimizer.report.evaluations) == (1, len(task.visited))
    assert_eval_loss(task, loss)


@pytest.mark.parametrize("method", [secant.Auto, secant.OnlineQuasiNewton, secant.OLNAQ])
def test_statistics_resume_bit_for_bit(method):
    task, resumed_task = create_network_task(extra=LAYERS["default"]), create_network_task(extra=LAYERS["default"])
    optimizer, resumed = method(task.params), method(resumed_task.params)
    task.train(optimizer, 5)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    resumed_task.model.load_state_dict(task.model.state_dict())
    assert resumed_task.train(resumed, 5) == task.train(optimizer, 5)
    torch.testing.assert_close(resumed_task.model.state_dict(), task.model.state_dict(), rtol=0, atol=0)
