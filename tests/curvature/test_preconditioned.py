"""`Auto`'s Kronecker initial matrix."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import secant
from secant.curvature.preconditioned import LAYER_POWER, WHITENING_OPTIONS, Preconditioner
from secant.linalg.parameters import FlatParameters
from tests.helpers import SEED, Task, compute_log_cosh, save_and_load


def create_correlated_task(dtype=torch.float64, output_count=2):
    """A regression, whose loss Gauss-Newton does not support, on inputs whose principal axes differ a hundredfold."""
    torch.manual_seed(SEED)
    model = nn.Sequential(nn.Linear(30, 12), nn.Tanh(), nn.Linear(12, output_count)).to(dtype)
    hidden = torch.randn(200, 30, dtype=dtype)
    x = hidden * torch.logspace(0.5, -1.5, 30, dtype=dtype) @ torch.linalg.qr(torch.randn(30, 30, dtype=dtype)).Q
    y = hidden @ torch.randn(30, output_count, dtype=dtype) / 10
    task = Task(model.parameters(), lambda: compute_log_cosh(model(x) - y))
    task.model = model
    return task


def get_memory(optimizer):
    return optimizer.driver.solver.quasi_newton.memory


def compute_matrix(multiply, vector):
    return torch.stack(
        [multiply(column) for column in torch.eye(len(vector), dtype=vector.dtype, device=vector.device)]
    )


def compute_factor(covariance):
    values, vectors = torch.linalg.eigh(covariance / covariance.diag().mean())
    return vectors * (values + WHITENING_OPTIONS.floor) ** -WHITENING_OPTIONS.power @ vectors.T


@torch.no_grad()
def test_preconditioner_matches_dense_kronecker_product():
    shapes = [(5, 3), (2, 5)]
    preconditioner = Preconditioner(FlatParameters([torch.randn(shape).double().requires_grad_() for shape in shapes]))
    gradients = torch.randn(9, 25).double() * torch.rand(25)
    preconditioner.update_factors(gradients.unbind())
    differences = nn.functional.normalize(gradients.diff(dim=0))
    layers = [part.view(8, *shape) for part, shape in zip(differences.split([15, 10], 1), shapes, strict=True)]
    logs = torch.stack([layer.square().mean().log() for layer in layers])
    scales = (LAYER_POWER * (logs.mean() - logs)).exp()
    blocks = [
        scale
        * torch.kron(compute_factor((G @ G.mT).sum(0)).contiguous(), compute_factor((G.mT @ G).sum(0)).contiguous())
        for scale, G in zip(scales, layers, strict=True)
    ]
    torch.testing.assert_close(compute_matrix(preconditioner.multiply_vector, gradients[0]), torch.block_diag(*blocks))


@pytest.mark.parametrize("shapes", [[(70, 3), (70,), (1,)], [(2, 200), (2,), (4,), (4,)], [(3, 2, 2, 2), (0,), (5, 5)]])
@torch.no_grad()
def test_preconditioner_is_positive_definite_with_masked_entries(shapes):
    parameters = FlatParameters([torch.randn(shape).double().requires_grad_() for shape in shapes])
    preconditioner, is_trained = Preconditioner(parameters), torch.rand(parameters.size) < 0.8
    for _ in range(3):
        preconditioner.update_factors((torch.randn(5, parameters.size).double() * is_trained).unbind())
    matrix = compute_matrix(preconditioner.multiply_vector, parameters.accepted)
    torch.testing.assert_close(matrix, matrix.T)
    assert torch.linalg.eigvalsh(matrix)[0] > 1e-4
    assert not matrix[is_trained][:, ~is_trained].any()


def test_step_matches_dense_inverse_hessian():
    task = create_correlated_task()
    optimizer = secant.Auto(task.params, history_size=10)
    task.train(optimizer, 80)
    memory, driver = get_memory(optimizer), optimizer.driver
    driver.solver.restart(1.0)
    driver.solver.learn(driver.evaluator)
    step, size, vector = memory.compute_newton_step(driver.point), memory.basis.size, driver.point.gradient
    axes = torch.stack([memory.basis.expand_coordinates(column) for column in np.eye(size)])
    low_rank_term = vector.new_tensor(memory.model.matrix - memory.model.complement_scale * np.eye(size))
    P = compute_matrix(memory.preconditioner.multiply_vector, vector)
    expected = (
        -P @ (axes.T @ low_rank_term @ axes + memory.model.complement_scale * torch.eye(len(vector))) @ P @ vector
    )
    torch.testing.assert_close(step.vector, expected, rtol=1e-5, atol=1e-6 * step.length)
    assert (step.length, step.slope) == pytest.approx((expected.norm().item(), expected.dot(vector).item()), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_preconditioner_saves_evaluations_on_correlated_inputs(dtype):
    plain, task = create_correlated_task(dtype), create_correlated_task(dtype)
    secant.QuasiNewton(plain.params, history_size=10, max_iter=400, max_eval=400).step(plain)
    secant.Auto(task.params, history_size=10, max_iter=300, max_eval=300).step(task)
    assert task.compute_value() < plain.compute_value()


@pytest.mark.parametrize("step_count", [3, 12, 20, 70])
@pytest.mark.parametrize("output_count", [2, 70])
def test_preconditioned_run_resumes_exactly(step_count, output_count):
    task, resumed_task = (
        create_correlated_task(torch.float32, output_count),
        create_correlated_task(torch.float32, output_count),
    )
    for run in (task, resumed_task):
        run.params[0].register_hook(lambda gradient: gradient.triu())
    optimizer, resumed = secant.Auto(task.params, history_size=10), secant.Auto(resumed_task.params)
    task.train(optimizer, step_count)
    checkpoint, weights = optimizer.state_dict(), copy.deepcopy(task.model.state_dict())
    expected = task.train(optimizer, 80)
    resumed.load_state_dict(save_and_load(checkpoint))
    resumed_task.model.load_state_dict(weights)
    assert resumed_task.train(resumed, 80) == expected
    assert get_memory(resumed).preconditioner


def test_preconditioner_starts_from_checkpoint_of_quasi_newton():
    task = create_correlated_task()
    plain, optimizer = secant.QuasiNewton(task.params, history_size=10), secant.Auto(task.params)
    initial_loss = task.train(plain, 20)[-1]
    optimizer.load_state_dict(plain.state_dict())
    assert task.train(optimizer, 100)[-1] < initial_loss / 2
    assert get_memory(optimizer).preconditioner


def test_masked_entries_do_not_change():
    task = create_correlated_task()
    weight, start = task.params[0], task.params[0].detach().clone()
    weight.register_hook(lambda gradient: gradient.triu())
    task.train(optimizer := secant.Auto(task.params, history_size=10), 100)
    assert get_memory(optimizer).preconditioner
    assert torch.equal(weight.tril(-1), start.tril(-1))


def test_preconditioner_is_disabled_with_bounds():
    task = create_correlated_task()
    optimizer = secant.Auto(task.params, history_size=10)
    task.train(optimizer, 80)
    assert get_memory(optimizer).preconditioner
    optimizer.param_groups[0]["bounds"] = (-0.3, 0.3)
    losses = task.train(optimizer, 100)
    assert not get_memory(optimizer).preconditioner
    assert task.get_position().abs().max() == 0.3
    assert losses[-1] < losses[0] / 2


def test_preconditioner_does_not_inflate_weights_on_separable_data():
    """Refreshing it while the gradient norm falls fast gives larger weights, which generalise worse."""
    x, labels = torch.randn(60, 500), torch.randint(3, (60,))
    model = nn.Sequential(nn.Linear(500, 16), nn.ReLU(), nn.Linear(16, 3))
    reference = copy.deepcopy(model)
    for module, method in ((model, secant.Auto), (reference, secant.QuasiNewton)):
        task = Task(module.parameters(), lambda module=module: nn.functional.cross_entropy(module(x), labels))
        task.train(method(task.params), 60)
    assert model[0].weight.norm() < 1.2 * reference[0].weight.norm()
