"""An inferred bound never yields a wrong result, and scripts that clamp reach the bounded minimum."""

import pytest
import torch
from scipy.optimize import nnls

import secant
from tests.helpers import Task, create_function_task, save_and_load, with_every_stochastic_method

TIMES = torch.linspace(0, 2, 20, dtype=torch.float64)
DECAYS = [(3.0, 0.5), (4.0, 0.4), (5.0, 0.3), (6.0, 0.2), (7.0, 0.1)]


def create_scalars(*values):
    return [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]


def fit_decays(method, decays, reset_indices, step_count, **options):
    """Yield the fitted amplitude and rate, and the status, for each data set."""
    amplitude, rate = params = create_scalars(2.0, 1.0)
    optimizer = method(params, **options)
    for true_amplitude, true_rate in decays:
        observed = true_amplitude * (-true_rate * TIMES).exp()
        task = Task(params, lambda observed=observed: (amplitude * (-rate * TIMES).exp() - observed).square().sum())
        for index in reset_indices:
            params[index].data.fill_((2.0, 1.0)[index])
        for _ in range(step_count):
            optimizer.step(task)
        yield tuple(task.get_position().tolist()), optimizer.report.status


@pytest.mark.parametrize("method", [secant.Auto, secant.QuasiNewton])
@pytest.mark.parametrize("reset_indices", [[0, 1], [0], [1]], ids=str)
@pytest.mark.parametrize(("max_iter", "step_count"), [(100, 1), (10, 6), (1, 60)])
def test_reset_before_each_data_set_does_not_change_the_fit(method, reset_indices, max_iter, step_count):
    results = fit_decays(method, DECAYS, reset_indices, step_count, max_iter=max_iter)
    assert [fitted for fitted, _ in results] == [pytest.approx(decay, rel=1e-5) for decay in DECAYS]


def test_full_reset_on_the_same_data_does_not_change_the_fit():
    for fitted, _ in fit_decays(secant.Auto, DECAYS[:1] * 5, [0, 1], 1, max_iter=100):
        assert fitted == pytest.approx(DECAYS[0])


def test_partial_reset_on_the_same_data_is_probed_once_with_status_running():
    results = list(fit_decays(secant.Auto, DECAYS[:1] * 10, [0], 1, max_iter=100))
    assert [status for fitted, status in results if fitted != pytest.approx(DECAYS[0])] == ["running"]


@pytest.mark.parametrize("method", [secant.OnlineQuasiNewton, secant.OLBFGS])
def test_partial_reset_does_not_bound_a_mini_batch_optimizer(method):
    for (amplitude, _), _ in fit_decays(method, DECAYS, [0], 1, max_iter=150):
        assert amplitude > 2.5


@pytest.mark.parametrize("max_iter", [1, 50])
def test_clamped_scalar_converges_on_its_bound(max_iter):
    clamped, free = params = create_scalars(1.0, 1.0)
    task = Task(params, lambda: (clamped + 1) ** 2 + 10 * (free - clamped - 2) ** 2)
    optimizer = secant.QuasiNewton(params, max_iter=max_iter)
    for _ in range(10 + 60 // max_iter):
        optimizer.step(task)
        clamped.data.clamp_(min=0)
    assert task.get_position().tolist() == pytest.approx([0, 2])
    assert optimizer.report.status == "converged"


def create_regression(size=8):
    """Return the task, whose `rows` are those of the next evaluation, and its non-negative minimum."""
    features = torch.randn(512, size, dtype=torch.float64)
    targets = features @ torch.tensor([1, -1, 2, -0.5, 0.3, 0, -2, 1], dtype=torch.float64)
    task = create_function_task(lambda w: (features[task.rows] @ w - targets[task.rows]).square().mean(), [0.5] * size)
    task.rows = slice(None)
    return task, torch.tensor(nnls(features.numpy(), targets.numpy())[0])


@pytest.mark.parametrize("clamp_count", range(1, 7))
@pytest.mark.parametrize("new_limit", [None, -0.7, 0.2])
def test_status_converged_refers_to_the_latest_clamp(clamp_count, new_limit):
    task, _ = create_regression()
    weight, optimizer = task.params[0].data, secant.QuasiNewton(task.params, max_iter=100)
    for limit in [0.0] * clamp_count + [new_limit] * 7:
        if limit is not None:
            weight.clamp_(min=limit)
        optimizer.step(task)
        if optimizer.report.status == "converged":
            is_free = weight > (-torch.inf if limit is None else limit)
            assert task.params[0].grad[is_free].abs().max() < 1e-5
    assert optimizer.report.status == "converged"
    assert weight.min().item() == pytest.approx(new_limit or -2)


def test_clamp_in_the_callback_of_fit_converges():
    task, expected = create_regression()
    result = secant.fit(task.params, task.loss, callback=lambda _: task.params[0].data.clamp_(min=0), progress=False)
    assert result.status == "converged"
    torch.testing.assert_close(task.get_position(), expected, atol=1e-5, rtol=0)


def train_with_clamp(task, optimizer, batches, low=0.0):
    for task.rows in batches:
        optimizer.step(task)
        task.params[0].data.clamp_(min=low)
    task.rows = slice(None)


@with_every_stochastic_method
def test_mini_batch_optimizer_reaches_the_bounded_minimum_until_the_clamp_stops(method):
    (task, expected), batches = create_regression(), [slice(None)] * 200
    train_with_clamp(task, optimizer := method(task.params), batches)
    assert (task.get_position() - expected).norm() < 5e-3
    train_with_clamp(task, optimizer, batches, low=-torch.inf)
    assert task.get_position().min() < -1.5


def test_clamp_leaves_no_bias_in_the_average_of_noisy_iterates():
    task, expected = create_regression()
    batches = torch.cat([torch.randperm(512) for _ in range(40)]).split(32)
    train_with_clamp(task, secant.OnlineQuasiNewton(task.params), batches)
    assert (task.get_position() - expected).norm() < 0.15


@with_every_stochastic_method
def test_mini_batch_run_that_clamps_resumes_bit_for_bit(method):
    (task, _), batches = create_regression(), torch.randint(512, (80, 32))
    train_with_clamp(task, optimizer := method(task.params), batches[:60])
    checkpoint, start = save_and_load(optimizer.state_dict()), task.get_position()
    train_with_clamp(task, optimizer, batches[60:])
    expected, resumed = task.get_position(), method(task.params)
    resumed.load_state_dict(checkpoint)
    task.params[0].data.copy_(start)
    train_with_clamp(task, resumed, batches[60:])
    assert torch.equal(task.get_position(), expected)
