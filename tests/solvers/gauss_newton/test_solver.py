"""What `GaussNewton` and `Auto` promise beyond the contract of all optimizers."""

import copy
import itertools
import math
import warnings

import pytest
import torch
from scipy.optimize import nnls
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import secant
from tests.helpers import SEED, Task, compute_rosenbrock, create_function_task, create_network_task, save_and_load

with_both_optimizers = pytest.mark.parametrize("method", [secant.GaussNewton, secant.Auto])


def create_wide_network_task(activation=nn.Tanh, samples=200, noise=0.0, dtype=torch.float64):
    """Too many parameters for a curve fit, so `Auto` starts with quasi-Newton steps."""
    torch.manual_seed(SEED)
    model = nn.Sequential(nn.Linear(2, 12), activation(), nn.Linear(12, 12), activation(), nn.Linear(12, 1)).to(dtype)
    x = 2 * torch.rand(samples, 2, dtype=dtype) - 1
    y = (2 * x[:, :1]).sin() * x[:, 1:] + noise * torch.randn(samples, 1, dtype=dtype)
    task = Task(model.parameters(), lambda: F.mse_loss(model(x), y))
    task.model, task.x, task.y = model, x, y
    return task


def train_until_gauss_newton_runs(task, optimizer):
    for _ in range(1000):
        optimizer.step(task)
        if optimizer.method == "Gauss-Newton":
            return
    pytest.fail(optimizer.report.reason)


@with_both_optimizers
def test_a_linear_fit_ends_promptly_at_the_solution_and_says_so(method):
    matrix = torch.randn(40, 6, dtype=torch.float64) * torch.logspace(-3, 3, 6, dtype=torch.float64)
    target = torch.randn(40, dtype=torch.float64)
    task = create_function_task(lambda w: (matrix @ w - target).square().sum() + 1e-4 * w.square().sum(), [0.0] * 6)
    task.train(optimizer := method(task.params), 100)
    expected = torch.linalg.solve(matrix.T @ matrix + 1e-4 * torch.eye(6, dtype=torch.float64), target @ matrix)
    torch.testing.assert_close(task.get_position(), expected, rtol=1e-5, atol=0)
    assert optimizer.report.status == "converged"


@with_both_optimizers
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_curve_fit_with_parameters_of_very_different_sizes_converges(method, dtype):
    x = torch.linspace(50, 800, 15, dtype=dtype)
    task = create_function_task(
        lambda b: (b[0] * (1 - (-b[1] * x).exp()) - 240 * (1 - (-5e-4 * x).exp())).square().sum(), [500.0, 1e-4], dtype
    )
    task.train(optimizer := method(task.params), 300)
    assert task.get_position().tolist() == pytest.approx([240, 5e-4], rel=torch.finfo(dtype).eps ** 0.5)
    assert optimizer.report.status == "converged"


@with_both_optimizers
def test_plateau_is_not_reported_as_converged(method):
    x = torch.linspace(1, 2, 9, dtype=torch.float64)
    task = create_function_task(lambda b: (b[0] * (1 - (-b[1] * x).exp()) - x).square().sum(), [1.0, 200.0])
    task.train(optimizer := method(task.params), 300)
    assert optimizer.report.status != "converged" or task.compute_value() < 1e-6


@pytest.mark.parametrize("memory_budget", [2**30, 4 * 10**6])
def test_a_poisson_problem_is_solved_with_new_points_in_every_call(memory_budget):
    model = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1)).double()

    def u(x):
        return x * (1 - x) * model(x)

    def loss():
        x = torch.rand(100, 1, dtype=torch.float64, requires_grad=True)
        (slope,) = torch.autograd.grad(u(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature + math.pi**2 * (math.pi * x).sin()).square().mean()

    task, grid = Task(model.parameters(), loss), torch.linspace(0, 1, 50, dtype=torch.float64)[:, None]
    task.train(secant.GaussNewton(task.params, memory_budget=memory_budget), 25)
    assert (u(grid) - (math.pi * grid).sin()).abs().max() < 1e-5


@with_both_optimizers
def test_points_may_be_replaced_between_steps_unannounced(method):
    task = create_network_task(width=12)
    optimizer = method(task.params)
    if method is secant.Auto:
        train_until_gauss_newton_runs(task, optimizer)
    for _ in range(25):
        task.x = 2 * torch.rand(100, 2, dtype=torch.float64) - 1
        before = task.compute_value()
        assert optimizer.step(task).item() == task.compute_value() < before
    assert task.compute_value() < 1e-4


@with_both_optimizers
def test_a_loss_that_only_squares_the_parameters_needs_no_jacobian(method):
    task = create_function_task(lambda w: (torch.logspace(-4, 0, 40) * (w - 2).square()).sum(), [1.0] * 40)
    task.train(optimizer := method(task.params), 100)
    assert task.get_position().tolist() == pytest.approx([2] * 40)
    assert optimizer.report.status == "converged"


def test_host_transfers_are_small():
    sizes, task = [], create_wide_network_task()

    class TransferRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("cpu", "numpy", "tolist") and args[0].is_floating_point():
                sizes.append(args[0].numel())
            return function(*args, **kwargs or {})

    optimizer = secant.GaussNewton(task.params, history_size=4)
    with TransferRecorder():
        task.train(optimizer, 10)
    assert 0 < max(sizes) <= 16


@with_both_optimizers
def test_an_inverse_problem_is_solved_with_a_coefficient_on_its_bound(method):
    task, rate = create_wide_network_task(), torch.tensor([0.5, 0.5], dtype=torch.float64, requires_grad=True)
    fit, task.params = task.loss, [*task.params, rate]
    task.loss = lambda: fit() + (rate[0] + 1e-3) ** 2 + (task.x[:, 0] * (rate.sum() - 0.8)).square().mean()
    optimizer = method([{"params": task.params[:-1]}, {"params": [rate], "bounds": (0, None)}])
    if method is secant.Auto:
        train_until_gauss_newton_runs(task, optimizer)
    task.train(optimizer, 15)
    assert rate.tolist() == pytest.approx([0, 0.8], abs=1e-4)
    assert torch.stack(task.visited)[:, -2:].min() == 0


def test_many_entries_reach_their_bounds_in_a_few_iterations():
    matrix = torch.randn(120, 45, dtype=torch.float64)
    target = matrix @ torch.randn(45, dtype=torch.float64)
    task = create_function_task(lambda w: (matrix @ w - target).square().sum(), [0.5] * 45)
    assert len(task.train(optimizer := secant.GaussNewton(task.params, bounds=(0, None)), 100)) < 20
    torch.testing.assert_close(task.get_position().numpy(), nnls(matrix.numpy(), target.numpy())[0], atol=1e-6, rtol=0)
    assert optimizer.report.status == "converged"


def rescale_gradient(task):
    loss = task()
    task.params[0].grad[0] *= 0.5
    return loss


def assign_gradients(task):
    loss = task.loss()
    for param, gradient in zip(task.params, torch.autograd.grad(loss, task.params), strict=True):
        param.grad = gradient
    return loss


def add_penalty(task):
    (loss := task.loss() + 1e-6 * task.params[0].cosh().sum()).backward()
    return loss


@pytest.mark.parametrize(
    ("closure", "cause"), [(rescale_gradient, "edits"), (assign_gradients, "does not call"), (add_penalty, "Cosh")]
)
def test_unsupported_loss_is_named_and_auto_trains_it(closure, cause):
    task = create_function_task(lambda w: (w.exp() - 2).square().sum(), [0.0, 3.0])
    start, loss = task.get_position(), task.compute_value()
    with pytest.raises(ValueError, match=f"{cause}.*Auto"):
        secant.GaussNewton(task.params).step(lambda: closure(task))
    assert torch.equal(task.get_position(), start)
    optimizer = secant.Auto(task.params)
    for _ in range(50):
        optimizer.step(lambda: closure(task))
    assert cause in optimizer.report.reason
    assert (optimizer.method, optimizer.surcharge) == ("quasi-Newton", 0)
    assert task.compute_value() < loss


def test_a_closure_that_reads_its_gradients_always_finds_them():
    task, norms = create_function_task(compute_rosenbrock, [-1.2, 1.0]), []

    def closure():
        loss = task()
        norms.append(task.params[0].grad.norm())
        return loss

    optimizer = secant.GaussNewton(task.params)
    for _ in range(3):
        optimizer.step(closure)
    assert len(norms) > 6
    assert all(norms)


def test_a_derivative_may_be_taken_by_backward_within_the_closure():
    task = create_network_task()

    def loss():
        x = task.x.clone().requires_grad_()
        with warnings.catch_warnings(action="ignore"):  # of a reference cycle
            task.model(x).sum().backward(create_graph=True, inputs=[x])
        return (x.grad - task.x).square().mean()

    task.loss = loss
    start = task.compute_value()
    assert task.train(secant.GaussNewton(task.params), 20)[-1] < 1e-3 * start


def test_many_terms_on_one_long_graph_are_refused():
    cell = nn.Linear(8, 8).double()

    def loss():
        states = itertools.accumulate(
            range(300), lambda state, _: cell(state).tanh(), initial=torch.ones(1, 8).double()
        )
        return sum((state - 0.5).square().sum() for state in states)

    task = Task(cell.parameters(), loss)
    task.train(optimizer := secant.Auto(task.params), 2)
    assert "many terms" in optimizer.report.reason


def test_limits_that_allow_no_step_are_named():
    task = create_wide_network_task()
    with pytest.raises(ValueError, match="memory_budget"):
        secant.GaussNewton(task.params, memory_budget=10**4).step(task)
    with pytest.raises(ValueError, match="max_eval"):
        task.train(secant.GaussNewton(task.params, max_eval=1), 10)
    with pytest.raises(TypeError, match="no option 'memory'"):
        secant.GaussNewton(task.params, memory="pairs")


@pytest.mark.parametrize("option", [{"momentum": 0.0}, {"history_size": 1}, {"lr": 0.01}])
def test_each_option_of_gauss_newton_has_an_effect(option):
    plain, changed = create_network_task(), create_network_task()
    assert plain.train(secant.GaussNewton(plain.params), 10) != changed.train(
        secant.GaussNewton(changed.params, **option), 10
    )


def test_on_another_loss_auto_follows_quasi_newton_from_the_same_initial_matrix():
    tasks = create_wide_network_task(), create_wide_network_task()
    for task in tasks:
        task.loss = lambda task=task: F.softplus(-task.y.sign() * task.model(task.x)).mean()
    options = {"update": "ssbroyden", "history_size": 5, "initial_curvature": 1.0}
    optimizer, plain = secant.Auto(tasks[0].params, **options), secant.QuasiNewton(tasks[1].params, **options)
    assert tasks[0].train(optimizer, 30) == tasks[1].train(plain, 30)
    assert len(tasks[0].visited) == len(tasks[1].visited) + 1


def test_auto_does_not_step_across_a_pole():
    x = torch.linspace(2e-5, 1e-3, 40, dtype=torch.float64)
    task = create_function_task(lambda b: (b[0] * x / (b[1] + x) - 5 * x / (2e-4 + x)).square().mean(), [1.0, 1.0])
    task.train(optimizer := secant.Auto(task.params), 200)
    assert task.get_position().tolist() == pytest.approx([5, 2e-4])
    assert optimizer.report.status == "converged"


def test_auto_switches_on_a_smooth_loss_and_gains_by_it():
    task, other_task = create_wide_network_task(), create_wide_network_task()
    train_until_gauss_newton_runs(task, optimizer := secant.Auto(task.params))
    task.train(optimizer, 20)
    assert "The steps are Gauss-Newton, not quasi-Newton" in optimizer.report.reason
    assert optimizer.step_counts["Gauss-Newton"] == 21
    assert (
        "{quasi-Newton} quasi-Newton and 21 Gauss-Newton".format_map(optimizer.step_counts) in optimizer.report.reason
    )
    other_task.train(secant.QuasiNewton(other_task.params), optimizer.report.iterations + round(optimizer.surcharge))
    assert task.compute_value() < other_task.compute_value()


@pytest.mark.parametrize(
    ("options", "cause"), [({"activation": nn.ReLU}, "kinks"), ({"noise": 1.0, "samples": 1500}, "costs about")]
)
def test_failed_probes_cost_little_on_nonsmooth_or_noisy_losses(options, cause):
    task = create_wide_network_task(**options)
    task.train(optimizer := secant.Auto(task.params), 5)
    assert cause in optimizer.report.reason
    task.train(optimizer, 300)
    assert optimizer.surcharge < 0.5 * optimizer.report.evaluations


def test_auto_suspends_gauss_newton_when_the_loss_changes_form():
    task = create_network_task()
    train_until_gauss_newton_runs(task, optimizer := secant.Auto(task.params))
    task.loss = lambda: task.error() + task.params[0].cosh().sum()
    losses = task.train(optimizer, 20)
    assert optimizer.method == "quasi-Newton"
    assert losses[-1] == task.compute_value() < losses[0]


def test_auto_resumes_bit_for_bit_across_a_switch():
    task, other_task = create_wide_network_task(), create_wide_network_task()
    optimizer, resumed = secant.Auto(task.params), secant.Auto(other_task.params)
    task.train(optimizer, 20)
    saved = [(optimizer.state_dict(), copy.deepcopy(task.model.state_dict()))]
    train_until_gauss_newton_runs(task, optimizer)
    saved.append((optimizer.state_dict(), copy.deepcopy(task.model.state_dict())))
    task.train(optimizer, 4)
    for state, weights in saved:
        resumed.load_state_dict(save_and_load(state))
        other_task.model.load_state_dict(weights)
        other_task.train(resumed, optimizer.report.iterations - resumed.report.iterations)
        assert torch.equal(other_task.get_position(), task.get_position())
        assert (resumed.report, resumed.surcharge) == (optimizer.report, optimizer.surcharge)


def test_auto_resumes_a_checkpoint_of_quasi_newton():
    task, other_task = create_wide_network_task(), create_wide_network_task()
    task.train(optimizer := secant.QuasiNewton(task.params, history_size=7), 10)
    other_task.model.load_state_dict(task.model.state_dict())
    (resumed := secant.Auto(other_task.params)).load_state_dict(save_and_load(optimizer.state_dict()))
    task.visited.clear()
    other_task.train(resumed, 1)
    task.train(optimizer, 1)
    assert torch.equal(other_task.visited[1], task.visited[0])  # Auto's first evaluation analyzes the loss
    train_until_gauss_newton_runs(other_task, resumed)
