"""A run ends neither early nor late, and reports the correct reason with its measurements."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional

import secant
from secant.paper import levy
from secant.solvers.quasi_newton.fallback import SteepestDescentFallback
from secant.solvers.termination import STOP_MESSAGES
from tests.helpers import (
    SEED,
    Task,
    compute_rosenbrock,
    create_function_task,
    save_and_load,
    with_every_full_batch_method,
    with_representative_methods,
)

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def build_linear_probe(dtype, get_rows=lambda: slice(None)):
    x, model = torch.randn(400, 12, dtype=dtype), nn.Linear(12, 3).to(dtype)
    y = (x[:, :3] + torch.randn(400, 3)).argmax(1)

    def compute_loss():
        order = get_rows()
        return functional.cross_entropy(model(x[order]), y[order]) + 1e-3 * model.weight.square().sum()

    return Task(model.parameters(), compute_loss)


def build_temperature_scaling(dtype):
    logits = 3 * torch.randn(500, 10, dtype=dtype)
    labels = torch.multinomial((logits / 2.2).softmax(1), 1)[:, 0]
    return create_function_task(lambda t: functional.cross_entropy(logits / t, labels), [1.5], dtype)


def build_gaussian_process(dtype):
    x = torch.rand(40, 1, dtype=dtype)
    y = (6 * x).sin() + 0.1 * torch.randn_like(x)

    def compute_loss(raw):
        length, scale, noise = functional.softplus(raw)
        kernel = scale * (-((x - x.T) / length).square() / 2).exp() + (noise + 1e-4) * torch.eye(40)
        return -torch.distributions.MultivariateNormal(0 * y[:, 0], kernel).log_prob(y[:, 0]) / 40

    return create_function_task(compute_loss, [0.0] * 3, dtype)


@both_dtypes
@pytest.mark.parametrize("build_task", [build_linear_probe, build_temperature_scaling, build_gaussian_process])
def test_evaluation_count_is_close_to_that_of_torch_lbfgs(build_task, dtype):
    counts, converged_count, low_loss_count = {torch.optim.LBFGS: 0, secant.QuasiNewton: 0}, 0, 0
    for seed in range(6):
        losses = []
        for method in counts:
            torch.manual_seed(seed)
            task = build_task(dtype)
            optimizer = method(task.params, max_iter=500, line_search_fn="strong_wolfe")
            optimizer.step(lambda: (optimizer.zero_grad(), task())[1])  # noqa: B023
            counts[method] += len(task.visited)
            losses.append(task.compute_value())
        converged_count += optimizer.report.status == "converged"
        low_loss_count += losses[1] < losses[0] + 1e3 * torch.finfo(dtype).eps + 1e-10  # or in another local minimum
    assert counts[secant.QuasiNewton] < 1.5 * counts[torch.optim.LBFGS]
    assert min(converged_count, low_loss_count) >= 4


def test_loss_with_random_summation_order_converges():
    generator = torch.Generator().manual_seed(1)
    task = build_linear_probe(torch.float32, lambda: torch.randperm(400, generator=generator))
    optimizer = secant.QuasiNewton(task.params)
    task.train(optimizer, 1000)
    assert (optimizer.report.status, len(task.visited) < 80) == ("converged", True)


@with_every_full_batch_method
@pytest.mark.parametrize("start", [-1.2, -0.5, 2.0])
def test_narrow_valley_with_large_loss_offset_does_not_converge_early(method, start):
    task = create_function_task(lambda w: 1e3 + compute_rosenbrock(w), [start, start**2 + 0.5], torch.float32)
    task.train(method(task.params), 1000)
    assert (task.get_position() - 1).abs().max() < 1e-2


@pytest.mark.parametrize("seed", range(4))
def test_sigmoid_plateau_does_not_converge_early(seed):
    torch.manual_seed(seed)
    layers = [layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.Sigmoid())]
    model, x = (
        nn.Sequential(nn.Linear(1, 8), nn.Sigmoid(), *layers, nn.Linear(8, 1)),
        torch.linspace(-1, 1, 50)[:, None],
    )
    task = Task(model.parameters(), lambda: (model(x) - (3 * x).sin() - 2).square().mean())
    assert task.train(secant.QuasiNewton(task.params), 250)[-1] < 0.05


def test_slow_steady_decrease_does_not_converge_early():
    errors = levy.run_trial("L-MoQ", SEED, iterations=5000, scaling="standard")["error"]
    assert (len(errors), errors[-1] < 0.9999 * errors[-1000]) == (5001, True)


def build_ill_conditioned_quadratic(start=None):
    """Its minimum is 1, which takes hundreds of steps with a small `history_size`."""
    curvatures, centre = torch.logspace(2, -2, 60).double(), torch.linspace(-15, 15, 60).double()
    start = centre + 1 if start is None else start
    return create_function_task(lambda w: 1 + (curvatures * (w - centre).square()).sum(), start.tolist())


@with_representative_methods
def test_long_run_converges_at_minimum(method):
    task = build_ill_conditioned_quadratic()
    optimizer = method(task.params, history_size=5)
    losses = task.train(optimizer, 5000)
    assert (optimizer.report.status, len(losses) > 100, losses[-1] - 1 < 1e-9) == ("converged", True, True)


def test_run_resumed_during_confirmation_ends_at_same_step():
    uninterrupted, first = build_ill_conditioned_quadratic(), build_ill_conditioned_quadratic()
    losses = uninterrupted.train(secant.QuasiNewton(uninterrupted.params, history_size=5), 5000)
    first.train(optimizer := secant.QuasiNewton(first.params, history_size=5), len(losses) - 4)
    second = build_ill_conditioned_quadratic(first.get_position())
    (resumed := secant.QuasiNewton(second.params)).load_state_dict(save_and_load(optimizer.state_dict()))
    assert second.train(resumed, 100) == losses[-4:]


@pytest.mark.parametrize("loss", [functional.l1_loss, functional.huber_loss])
@pytest.mark.parametrize("seed", range(5))
def test_steps_grow_where_loss_is_linear(loss, seed):
    torch.manual_seed(seed)
    x, model = torch.randn(200, 6), nn.Linear(6, 1)
    y = (x @ torch.randn(6, 1) + 0.1 * torch.randn(200, 1) + 3) * 1e5
    task = Task(model.parameters(), lambda: loss(model(x + 2), y))
    assert task.train(secant.QuasiNewton(task.params), 300)[-1] < 1.1e4


def test_large_targets_do_not_deactivate_gelu_units():
    losses = []
    for seed in range(5):
        torch.manual_seed(seed)
        x = 2 * torch.rand(128, 2) - 1
        y = 100 * torch.sin(4 * x[:, :1] + 2 * x[:, 1:]) + 30
        layers = [layer for _ in range(2) for layer in (nn.Linear(32, 32), nn.GELU())]
        model = nn.Sequential(nn.Linear(2, 32), nn.GELU(), *layers, nn.Linear(32, 8), nn.GELU(), nn.Linear(8, 1))
        task = Task(model.parameters(), lambda: functional.mse_loss(model(x), y))  # noqa: B023
        losses.append(task.train(secant.QuasiNewton(task.params), 150)[-1])
    assert sorted(losses)[3] < 10


@with_representative_methods
@both_dtypes
@pytest.mark.parametrize(
    "loss",
    [
        lambda w: (w - 3).square().sum() + 5 * (w.detach() * w).sum(),
        lambda w: (w - 3).square().sum() + 20 * w.detach().square().sum(),
        lambda w: 2 * w.detach().square().sum() - w.square().sum(),
    ],
)
def test_wrong_gradient_is_reported(method, dtype, loss):
    task = create_function_task(loss, [1.0, -2.0, 0.5], dtype)
    optimizer = method(task.params)
    task.train(optimizer, 2000)
    assert (optimizer.report.status, optimizer.report.reason[:21]) == ("stalled", "The gradient is wrong")


@with_representative_methods
@both_dtypes
@pytest.mark.parametrize(
    "loss", [compute_rosenbrock, lambda w: (w - 0.3).abs().sum() + w.sum() / 2, lambda w: w.norm()]
)
def test_correct_gradient_is_not_reported_as_wrong(method, dtype, loss):
    task = create_function_task(loss, [1.1, -2.0, 0.5], dtype)
    optimizer = method(task.params)
    task.train(optimizer, 1000)
    assert "wrong" not in optimizer.report.reason


def test_tolerance_grad_continues_converged_run():
    task = build_linear_probe(torch.float64)
    optimizer = secant.QuasiNewton(task.params, max_iter=500)
    optimizer.step(task)
    assert (optimizer.report.status, optimizer.report.gradient_norm > 1e-11) == ("converged", True)
    optimizer.param_groups[0]["tolerance_grad"] = optimizer.report.gradient_norm / 100
    before = optimizer.report.gradient_norm
    optimizer.step(task)
    assert optimizer.report.gradient_norm < before / 3


def test_large_targets_do_not_saturate_sigmoid_units():
    losses = []
    for seed in range(3):
        torch.manual_seed(seed)
        x = 2 * torch.rand(64, 2) - 1
        model = nn.Sequential(nn.Linear(2, 16), nn.Sigmoid(), nn.Linear(16, 16), nn.Sigmoid(), nn.Linear(16, 1))
        task = Task(model.parameters(), lambda: functional.mse_loss(model(x), 50 * x[:, :1] + 100))  # noqa: B023
        losses.append(task.train(secant.QuasiNewton(task.params), 150)[-1])
    assert max(losses) < 10


def compute_normal_nll(w):
    data = 5000 + 1000 * torch.linspace(-1.7, 1.7, 50, dtype=w.dtype)
    return -torch.distributions.Normal(w[0], w[1].exp()).log_prob(data).mean()


@both_dtypes
@pytest.mark.parametrize("method", [secant.QuasiNewton, secant.Auto, secant.LBFGS])
@pytest.mark.parametrize(
    ("loss", "start", "expected_loss"),
    [
        (compute_normal_nll, [0.0, 0.0], 8.3283),
        (lambda w: 1 + (w[0] - 1).cosh() + (1e-4 * w[1] - 1) ** 2, [3.0, 1.0], 2),
        (lambda w: 1 + (w[0] - 1).cosh() + (1e-6 * w[1] - 1) ** 2, [3.0, 1.0], 2),
        (lambda w: (w[0] - 1).cosh() + (w[1].sigmoid() - 0.5) ** 2, [3.0, -8.0], 1),
    ],
)
def test_unexplored_flat_parameter_does_not_converge_early(method, dtype, loss, start, expected_loss):
    task = create_function_task(loss, start, dtype)
    assert task.train(method(task.params), 1000)[-1] == pytest.approx(expected_loss, abs=1e-3)


def test_cross_entropy_rounded_to_zero_is_not_reported_as_wrong_gradient():
    """At this margin the loss is 0 and stays so, while the gradient is 1e-12."""
    task = create_function_task(
        lambda w: torch.nn.functional.cross_entropy(w, torch.tensor(0)), [128.0, 100.0], torch.float32
    )
    fallback, optimizer = SteepestDescentFallback(), secant.QuasiNewton(task.params, lr=0)
    optimizer.step(task)
    driver = optimizer.driver
    with torch.no_grad():
        driver.environment.begin_step(task, announced=False)
        while not fallback.is_exhausted:
            fallback.try_step(driver.evaluator, driver.point)
    assert (driver.point.loss, fallback.has_wrong_gradient) == (0, False)


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        (secant.QuasiNewton, {}, ["predicted relative step", "predicted relative decrease", "relative gradient"]),
        (secant.GaussNewton, {}, ["predicted relative decrease"]),
        (secant.Auto, {}, ["predicted relative decrease"]),
        (secant.QuasiNewton, {"tolerance_grad": 1e-3}, ["largest entry"]),
        (secant.QuasiNewton, {"tolerance_change": 1e-2}, ["loss decrease"]),
    ],
)
def test_reason_gives_measured_values_and_tolerances(method, options, expected):
    design = torch.vander(torch.linspace(-1, 1, 20, dtype=torch.float64), 3)
    task = create_function_task(lambda w: (design @ w - design[:, 1].exp()).square().sum(), [2.0, 3.0, 4.0])
    task.train(optimizer := method(task.params, **options), 100)
    criteria = re.findall(r"([a-z][a-z ]+) (\S+) <= ([^,)]+)", optimizer.report.reason)
    assert [name for name, _, _ in criteria] == expected
    assert all(float(value) <= float(tolerance) for _, value, tolerance in criteria)
    (resumed := method(task.params)).load_state_dict(save_and_load(optimizer.state_dict()))
    assert resumed.report == optimizer.report


@pytest.mark.parametrize("key", STOP_MESSAGES)
def test_stop_without_measurements_from_earlier_checkpoint_has_message(key):
    optimizer = secant.QuasiNewton(create_function_task(compute_rosenbrock, [0.0, 0.0]).params)
    optimizer.driver.set_state({"stop": key})
    assert optimizer.report.reason == STOP_MESSAGES[key].replace("{}", "")
