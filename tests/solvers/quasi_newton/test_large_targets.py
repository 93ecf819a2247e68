"""Targets with a large offset or scale do not saturate a network's units or cause false convergence."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import huber_loss, mse_loss

import secant
from tests.helpers import SEED, Task, save_and_load

MAX_RELATIVE_ERROR = 0.01  # mean squared error over the targets' variance; a constant has 1


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


class Recurrent(nn.Module):
    def __init__(self, layer_type):
        super().__init__()
        self.layer, self.head = layer_type(1, 8, batch_first=True), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.layer(x[:, None].expand(-1, 2, 1))[0][:, -1])


def build_network(activation=nn.Tanh, output_count=1):
    return nn.Sequential(nn.Linear(1, 16), activation(), nn.Linear(16, 12), activation(), nn.Linear(12, output_count))


def build_task(model, scale, offset, dtype=torch.float64, loss=mse_loss):
    inputs = torch.linspace(-1, 1, 48, dtype=dtype)[:, None]
    targets = torch.as_tensor(scale) * (3 * inputs).sin() + torch.as_tensor(offset)
    task = Task(model.to(dtype).parameters(), lambda: loss(model(inputs), targets))
    task.compute_error = lambda: ((model(inputs) - targets).square().mean(0) / targets.var(0)).max().item()
    return task


def compute_final_error(task, method=secant.QuasiNewton, step_count=120):
    task.train(method(task.params), step_count)
    return task.compute_error()


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(SEED)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Sigmoid, nn.ReLU, nn.GELU, Sine])
@pytest.mark.parametrize(("scale", "offset", "dtype"), [(1, 1e5, torch.float64), (1e4, 0, torch.float32)])
def test_large_targets_are_fitted_with_any_activation(activation, scale, offset, dtype):
    assert compute_final_error(build_task(build_network(activation), scale, offset, dtype)) < MAX_RELATIVE_ERROR


@pytest.mark.parametrize("method", [secant.Auto, secant.GaussNewton, secant.LBFGS, secant.LSR1N])
def test_large_targets_are_fitted_by_each_kind_of_solver(method):
    task = build_task(build_network(), 1e3, 1e5)
    assert compute_final_error(task, method, 20 if method is secant.GaussNewton else 100) < MAX_RELATIVE_ERROR


@pytest.mark.parametrize("layer_type", [nn.RNN, nn.LSTM, nn.GRU])
def test_recurrent_layers_do_not_saturate(layer_type):
    assert compute_final_error(build_task(Recurrent(layer_type), 100, 3e3), step_count=60) < MAX_RELATIVE_ERROR


def test_output_layer_is_found_in_any_parameter_order():
    task = build_task(build_network(), 100, 1e4)
    task.params = task.params[-2:] + task.params[:-2]
    assert compute_final_error(task) < MAX_RELATIVE_ERROR


def test_output_layer_is_found_under_weight_normalization():
    model = build_network()
    nn.utils.parametrizations.weight_norm(model[-1])
    assert compute_final_error(build_task(model, 100, 1e4)) < MAX_RELATIVE_ERROR


def test_outputs_may_have_different_offsets_and_scales():
    task = build_task(build_network(output_count=2), [1e3, 200], [-1e4, 10])
    assert compute_final_error(task) < MAX_RELATIVE_ERROR


def test_loss_need_not_be_quadratic():
    assert compute_final_error(build_task(build_network(), 100, 1e4, loss=huber_loss)) < MAX_RELATIVE_ERROR


def test_large_boundary_values_of_a_differential_equation_are_met():
    model, points = build_network().double(), torch.linspace(-1, 1, 32, dtype=torch.float64)[:, None].requires_grad_()
    expected = 5e3 + 100 * (2 * points.detach()).sin()

    def compute_loss():
        values = model(points)
        (slopes,) = torch.autograd.grad(values.sum(), points, create_graph=True)
        return mse_loss(slopes, 200 * (2 * points.detach()).cos()) + mse_loss(values[0], expected[0])

    secant.fit(model, compute_loss, max_iter=100, progress=False)
    assert mse_loss(model(points), expected) < MAX_RELATIVE_ERROR * expected.var()


def test_standardized_targets_cost_no_extra_evaluation():
    task = build_task(build_network(), 1, 1)
    optimizer = secant.LSR1(task.params)  # one trial per step
    task.train(optimizer, 5)
    assert optimizer.report.evaluations == 6


@pytest.mark.parametrize("step_count", [1, 2, 5])
def test_run_resumes_exactly_between_fits_of_the_output_layer(step_count):
    models = build_network(), build_network()
    task, resumed_task = (build_task(model, 1e4, 1e3) for model in models)
    optimizer, resumed = secant.QuasiNewton(task.params), secant.QuasiNewton(resumed_task.params)
    task.train(optimizer, step_count)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    models[1].load_state_dict(copy.deepcopy(models[0].state_dict()))
    assert resumed_task.train(resumed, 20) == task.train(optimizer, 20)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_second_run_does_not_improve_a_converged_network(dtype):
    for seed in range(4):
        torch.manual_seed(SEED + seed)
        model = build_network(nn.GELU)
        nn.init.constant_(model[2].bias, -6.0 if dtype == torch.float32 else -9.6)  # all units are nearly inactive
        task = build_task(model, 1, 1, dtype)
        optimizer = secant.QuasiNewton(task.params)
        loss = task.train(optimizer, 60)[-1]
        if optimizer.report.status == "converged":
            assert task.train(secant.QuasiNewton(task.params), 60)[-1] > 0.99 * loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1.0, 1e3])
@pytest.mark.parametrize("remove_offset", [lambda r: r.diff(dim=0), lambda r: r - r.mean()], ids=["diff", "centered"])
def test_output_bias_stays_small_if_the_loss_ignores_it(remove_offset, scale, dtype):
    for _ in range(4):
        model = build_network()
        task = build_task(model, scale, 0.0, dtype, lambda u, y: remove_offset(u - y).square().mean())
        task.train(secant.QuasiNewton(task.params), 5)
        assert model[-1].bias.abs().item() < 100 * scale


def test_huber_loss_reaches_an_offset_without_an_output_bias():
    model = nn.Sequential(*build_network()[:-1], nn.Linear(12, 1, bias=False))
    task = build_task(model, 1e4, 1e5, loss=huber_loss)
    task.train(secant.QuasiNewton(task.params), 3)
    assert model(torch.zeros(1, 1, dtype=torch.float64)).item() > 3e4
