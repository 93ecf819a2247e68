"""Mini-batch step sizes adapt to the scale of inputs, targets and initial weights."""

import math
import statistics

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import secant
from tests.helpers import create_network_task, with_every_stochastic_method


def train_model(model, x, y, steps, method=secant.OnlineQuasiNewton, batch_size=32):
    """Return the final loss divided by the variance of `y`."""
    optimizer, batches = method(model.parameters()), list(zip(x.split(batch_size), y.split(batch_size), strict=True))

    def closure():
        (loss := mse_loss(model(batch[0]), batch[1])).backward()
        return loss

    for step in range(steps):
        batch = batches[step % len(batches)]
        optimizer.step(closure)
    return (mse_loss(model.eval()(x), y) / y.var()).item()


def generate_linear_data():
    x = torch.randn(1024, 5)
    return x, x @ torch.tensor([[0.5], [0.2], [-0.3], [0.05], [0.8]]) + 1.5


@with_every_stochastic_method
@pytest.mark.parametrize("targets", [1e-3, 1e3])
def test_linear_regression_converges_at_any_target_scale(method, targets):
    x, y = generate_linear_data()
    assert train_model(nn.Linear(5, 1), x, targets * y, 400, method) < 1e-3


@with_every_stochastic_method
@pytest.mark.parametrize("inputs", [1e-3, 1e3, torch.logspace(-2, 2, 5)], ids=str)
def test_linear_regression_converges_at_any_input_scale(method, inputs):
    x, y = generate_linear_data()
    assert train_model(nn.Linear(5, 1), inputs * x, y, 400, method) < (
        1e-3 if method is secant.OnlineQuasiNewton else 0.03
    )


def build_scaled_network(activation, weights):
    model = nn.Sequential(nn.Linear(4, 16), activation(), nn.Linear(16, 16), activation(), nn.Linear(16, 1))
    for parameter in model.parameters():
        parameter.data *= weights
    return model


@with_every_stochastic_method
@pytest.mark.parametrize(("activation", "weights"), [(nn.ReLU, 1e-3), (nn.Tanh, 0.03)])
def test_small_initial_weights_do_not_collapse_to_rank_one(method, activation, weights):
    """A rank-1 layer fits only the linear term, which leaves half of the variance unexplained."""
    x = torch.randn(1024, 4)
    assert (
        train_model(build_scaled_network(activation, weights), x, x[:, :1] + x[:, 1:2] * x[:, 2:3], 400, method) < 0.2
    )


@with_every_stochastic_method
def test_small_batch_norm_gains_do_not_cause_dead_relus(method):
    x = torch.randn(1024, 4)
    model = build_scaled_network(lambda: nn.Sequential(nn.BatchNorm1d(16, track_running_stats=False), nn.ReLU()), 1e-3)
    assert train_model(model, x, x[:, :1] + x[:, 1:2] * x[:, 2:3], 300, method, batch_size=64) < 0.3


def build_fitted_network():
    """Return a model, inputs and noisy targets such that the model is at the minimum."""
    x, model = torch.randn(1024, 4), build_scaled_network(nn.ReLU, 0.03)
    y = model(x).detach()
    return model, x, y + 0.1 * y.std() * torch.randn_like(y)


@with_every_stochastic_method
def test_small_weights_at_minimum_are_not_scaled_up(method):
    model, x, y = build_fitted_network()
    norm = model[2].weight.norm()
    bound = 10 if method is secant.OLMoSR1 else 0.1  # the run may end on an overshoot; see the next test
    assert train_model(model, x, y, 100, method) < bound
    assert model[2].weight.norm() < 2 * norm


def test_olmosr1_is_stable_at_high_curvature_minimum():
    """The output bias is hundreds of times the targets' standard deviation. One run in ten ends on an overshoot."""
    errors = [train_model(*build_fitted_network(), 100, secant.OLMoSR1) for _ in range(16)]
    assert statistics.median(errors) < 0.1


@pytest.mark.parametrize("seed", [4, 18])
def test_small_first_gradient_does_not_limit_radius(seed):
    torch.manual_seed(seed)
    x = torch.randn(1024, 4)
    assert (
        train_model(build_scaled_network(nn.ReLU, 1e-3), x, x[:, :1] + x[:, 1:2] * x[:, 2:3], 400, secant.OLMoSR1) < 0.2
    )


@pytest.mark.parametrize(("weights", "targets"), [(1e-3, 1), (10, 1), (1, 1e-2), (1, 1e3)])
def test_network_converges_at_any_weight_and_target_scale(weights, targets):
    x, model = torch.randn(1024, 3), nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1))
    for parameter in model.parameters():
        parameter.data *= weights
    assert train_model(model, x, targets * x[:, :1].sin(), 500) < 0.03


@with_every_stochastic_method
def test_siren_converges(method):
    class Sine(nn.Module):
        def forward(self, x):
            return torch.sin(30 * x)

    x = 2 * torch.rand(2048, 2) - 1
    model = nn.Sequential(nn.Linear(2, 32), Sine(), nn.Linear(32, 32), Sine(), nn.Linear(32, 1))
    nn.init.uniform_(model[0].weight, -0.5, 0.5)
    for layer in model[2::2]:
        nn.init.uniform_(layer.weight, -math.sqrt(6 / 32) / 30, math.sqrt(6 / 32) / 30)
    assert train_model(model, x, torch.sin(6 * x[:, :1]) * torch.cos(4 * x[:, 1:]), 600, method, batch_size=128) < 0.02


@with_every_stochastic_method
def test_zero_initialised_layer_converges(method):
    x, y = generate_linear_data()
    nn.init.zeros_((model := nn.Linear(5, 1, bias=False)).weight)
    assert train_model(model, x, y - 1.5, 200, method) < 1e-3


@with_every_stochastic_method
@pytest.mark.parametrize("loaded_mid_run", [False, True])
def test_fine_tuning_preserves_low_loss(method, loaded_mid_run):
    trained, task = create_network_task(), create_network_task()
    trained.train(secant.QuasiNewton(trained.params), 100)
    optimizer, x = method(task.params), task.x
    if loaded_mid_run:
        for parameter in task.params:
            parameter.data.normal_()
        task.train(optimizer, 20)
    task.model.load_state_dict(trained.model.state_dict())
    for task.x in x.chunk(2) * 25:
        optimizer.step(task)
    task.x = x
    assert task.compute_value() < 10 * trained.compute_value()


@with_every_stochastic_method
def test_bias_before_batch_norm_is_insensitive_to_rounding_error(method):
    x = torch.rand(1024, 3) + 3
    model = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))
    bias = model[0].bias.clone()
    train_model(model, x, (3 * x[:, :1]).sin(), 200, method, batch_size=128)
    torch.testing.assert_close(model[0].bias, bias, atol=0.1, rtol=0)
