"""Schedulers, learning rates, weight decay, masks and BatchNorm with the mini-batch optimizers."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.nn.functional import mse_loss
from torch.optim import lr_scheduler

import secant
from tests.helpers import create_function_task, create_network_task, save_and_load, with_every_stochastic_method

WITH_MOMENTUM = secant.OnlineQuasiNewton, secant.OLSR1N, secant.OLMoSR1, secant.OLNAQ
SCHEDULERS = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=151),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.1, 1.0, 25),
    "warm-up from zero": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 30)),
}


def train_with_scheduler(scheduler, task, steps):
    for _ in range(steps):
        scheduler.optimizer.step(task)
        scheduler.step()


@with_every_stochastic_method
@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_training_with_scheduler_reduces_loss(method, schedule):
    task = create_network_task(width=16)
    start = task.compute_value()
    train_with_scheduler(SCHEDULERS[schedule](method(task.params)), task, 150)
    assert task.compute_value() < start / 2


@with_every_stochastic_method
def test_step_size_adaptation_does_not_cancel_lr_schedule(method):
    distances = []
    for factor in (1, 1e-3):
        task = create_function_task(lambda w: w.sum(), [1.0] * 20)
        scheduler = lr_scheduler.MultiStepLR(method(task.params), [5], factor)
        train_with_scheduler(scheduler, task, 60)
        before = task.get_position()
        train_with_scheduler(scheduler, task, 20)
        distances.append((task.get_position() - before).norm())
    assert distances[1] < distances[0] / 100


@with_every_stochastic_method
def test_small_constant_lr_reduces_loss(method):
    task = create_network_task(width=16)
    start = task.compute_value()
    task.train(method(task.params, lr=0.01), 200)
    assert task.compute_value() < start / (30 if method is secant.OnlineQuasiNewton else 2)


def test_small_lr_shortens_steps_and_large_lr_reduces_loss():
    distances = []
    for lr in (1e-3, 1, 10):
        task = create_network_task(width=16)
        start, loss = task.get_position(), task.compute_value()
        task.train(secant.OnlineQuasiNewton(task.params, lr=lr), 30)
        distances.append((task.get_position() - start).norm())
    assert distances[0] < distances[1] / 5
    task.train(secant.OnlineQuasiNewton(task.params, lr=10), 200)
    assert task.compute_value() < loss / 30


@with_every_stochastic_method
def test_clamp_in_closure_reaches_bounded_minimum(method):
    coupling, target = torch.tensor([[1, 0.9], [0.9, 1]]), torch.tensor([-1.0, 2.0])
    task = create_function_task(lambda w: (w - target) @ coupling @ (w - target), [0.5, 0.5], torch.float32)
    optimizer = method(task.params)
    for _ in range(250):
        optimizer.step(lambda: (task.params[0].data.clamp_(min=0), task())[1])
    assert task.get_position().tolist() == pytest.approx([0, 1.1], abs=0.1)


@with_every_stochastic_method
def test_group_options_are_restored_without_new_flattened_checkpoint_keys(method):
    task = create_network_task()
    optimizer, resumed = method(task.params, lr=0.1), method(task.params)
    flat = flatten_state_dict(optimizer.state_dict())[0]
    assert "param_groups.0.lr" in flat
    assert not [key for key in flat if key.endswith(("momentum", "weight_decay", "peak_lr"))]
    optimizer.param_groups[0]["weight_decay"] = 0.2
    train_with_scheduler(SCHEDULERS["one cycle"](optimizer), task, 3)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    for name in ("lr", "momentum", "weight_decay", "peak_lr"):
        assert resumed.param_groups[0][name] == optimizer.param_groups[0][name]


def test_skorch_set_params_changes_lr():
    from skorch import NeuralNetRegressor

    task = create_network_task(torch.float32, width=16)
    x, y = task.x.numpy(), task.x[:, :1].sin().numpy()
    options = {"max_epochs": 100, "batch_size": 32, "train_split": None, "verbose": 0}
    net = NeuralNetRegressor(task.model, optimizer=secant.OnlineQuasiNewton, **options)
    before = 1 - net.fit(x, y).score(x, y)
    assert before < 1e-3
    assert 1 - net.set_params(lr=0.5).partial_fit(x, y, epochs=3).score(x, y) < 10 * before
    frozen = task.get_position()
    net.set_params(lr=0.0).partial_fit(x, y, epochs=1)
    assert torch.equal(task.get_position(), frozen)


@with_every_stochastic_method
def test_momentum_changes_iterates_or_is_rejected(method):
    if method not in WITH_MOMENTUM:
        for params, options in (
            (create_network_task().params, {"momentum": 0.5}),
            ([{"params": create_network_task().params, "momentum": 0.5}], {}),
        ):
            with pytest.raises(ValueError, match="has no momentum"):
                method(params, **options)
        return
    default, explicit, scheduled = tasks = [create_network_task() for _ in range(3)]
    optimizers = method(default.params), method(explicit.params, momentum=0.5), method(scheduled.params)
    optimizers[2].param_groups[0]["momentum"] = 0.5
    for task, optimizer in zip(tasks, optimizers, strict=True):
        task.train(optimizer, 10)
    assert default.compute_value() != explicit.compute_value() == scheduled.compute_value()
    with pytest.raises(ValueError, match="the same in each"):
        optimizers[0].add_param_group({"params": explicit.params, "momentum": 0.5})


@with_every_stochastic_method
def test_guarded_changes_iterates(method):
    losses = set()
    for guarded in (True, False):
        task = create_function_task(lambda w: (w - 1e4).square().sum(), [1.0, 1.0])
        losses.add(task.train(method(task.params, guarded=guarded), 30)[-1])
    assert len(losses) == 2


@with_every_stochastic_method
def test_weight_decay_is_per_group_and_invariant_to_loss_scale(method):
    def compute_final_means(weight, decay):
        params = [torch.ones(4, 4, dtype=torch.float64, requires_grad=True) for _ in range(2)]
        optimizer = method([{"params": params[:1]}, {"params": params[1:], "weight_decay": 0}], weight_decay=decay)

        def closure():
            (loss := weight * -sum(param.sum() for param in params)).backward()
            return loss

        for _ in range(60):
            optimizer.step(closure)
        return [param.mean().item() for param in params]

    undecayed, decayed = compute_final_means(1, 0), compute_final_means(1, 0.3)
    assert undecayed[0] == pytest.approx(undecayed[1], rel=0.01)
    assert decayed[0] < 0.9 * decayed[1]
    assert compute_final_means(2**20, 0.3) == pytest.approx(decayed, rel=0.01)
    for options in (
        {"params": create_network_task().params, "weight_decay": -1},
        {"params": [{"params": create_network_task().params, "weight_decay": "a"}]},
    ):
        with pytest.raises(ValueError, match="weight_decay"):
            method(**options)


@with_every_stochastic_method
@pytest.mark.parametrize("pruned_after", [0, 40])
def test_masked_entries_are_unchanged(method, pruned_after):
    task = create_network_task(width=16)
    optimizer, weight = method(task.params, weight_decay=0.1), task.params[0]
    pruned, frozen = torch.rand(16, 2) < 0.3, torch.rand(16, 2) < 0.3
    mask = ~frozen
    weight.register_hook(lambda gradient: gradient * mask)
    start = weight.clone()
    task.train(optimizer, pruned_after)
    mask &= ~pruned
    weight.data[pruned] = 0
    task.train(optimizer, 60)
    assert not any(point[:32][pruned.flatten()].any() for point in task.visited[-60:])
    assert torch.equal(weight[~mask], start.masked_fill(pruned, 0)[~mask])
    assert (weight != start)[mask].all()


def build_batch_norm_task(affine=True):
    x = torch.rand(1024, 3) + 3
    hidden = [layer for n in (3, 16) for layer in (nn.Linear(n, 16), nn.BatchNorm1d(16, affine=affine), nn.ReLU())]
    model, batches = nn.Sequential(*hidden, nn.Linear(16, 1)), x.split(256)
    return model, x, batches, lambda x: mse_loss(model(x), (3 * x[:, :1]).sin())


def step_on_batch(optimizer, loss_fn, batch):
    def closure():
        (loss := loss_fn(batch)).backward()
        return loss

    optimizer.step(closure)


@pytest.mark.parametrize(("in_fit", "affine"), [(False, True), (False, False), (True, True), (True, False)])
def test_batch_norm_statistics_match_averaged_weights(in_fit, affine):
    model, x, batches, loss_fn = build_batch_norm_task(affine)
    unused_model = copy.deepcopy(model)
    if in_fit:
        secant.fit(model, loss_fn, batches, max_iter=400, progress=False)
    else:
        optimizer = secant.OnlineQuasiNewton(model.parameters())
        for batch in batches * 100:
            step_on_batch(optimizer, loss_fn, batch)
    assert (model[1].num_batches_tracked, unused_model[1].running_mean._version) == (
        400,
        unused_model[4].running_mean._version,
    )
    model.eval()
    eval_mode_loss = loss_fn(x)
    model.train()
    assert eval_mode_loss < 3 * loss_fn(x)


def test_nan_batch_leaves_batch_norm_statistics_unchanged():
    model, _, batches, loss_fn = build_batch_norm_task()
    optimizer = secant.OnlineQuasiNewton(model.parameters())
    for _ in range(2):
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(ValueError, match="not finite"):
            step_on_batch(optimizer, loss_fn, batches[0] * torch.nan)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        step_on_batch(optimizer, loss_fn, batches[0])
