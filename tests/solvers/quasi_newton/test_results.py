"""The result of a run, at any scale and down to rounding error."""

import pytest
import torch

import secant
from secant.optimizers.quasi_newton import FULL_BATCH_BY_NAME as BY_NAME
from tests.helpers import (
    PUBLISHED,
    Task,
    compute_rosenbrock,
    create_function_task,
    create_network_task,
    create_quadratic_task,
    with_every_full_batch_method,
)

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@with_every_full_batch_method
@pytest.mark.parametrize("unit", [1e-6, 1e6])
@both_dtypes
def test_result_does_not_depend_on_parameter_scale(method, unit, dtype):
    task = create_function_task(lambda w: compute_rosenbrock(w / unit), [-1.2 * unit, unit], dtype)
    task.train(method(task.params), 400)
    assert task.compute_value() < torch.finfo(dtype).eps


@with_every_full_batch_method
@both_dtypes
def test_run_ends_at_rounding_error_and_further_steps_cost_one_evaluation(method, dtype):
    task = create_quadratic_task(dtype=dtype)
    optimizer = method(task.params)
    task.train(optimizer, 1000)
    assert optimizer.report.status in ("converged", "stalled")
    assert (task.get_position() - task.center).norm() < 300 * torch.finfo(dtype).eps
    position, evaluations = task.get_position(), len(task.visited)
    for _ in range(5):
        assert optimizer.step(task).item() == task.compute_value()
    assert torch.equal(task.get_position(), position)
    assert len(task.visited) == evaluations + 5


@with_every_full_batch_method
def test_slopes_accept_steps_below_loss_resolution(method):
    task = create_function_task(lambda w: 1e4 + compute_rosenbrock(w), [-1.2, 1.0], torch.float32)
    task.train(method(task.params), 1000)
    assert (task.get_position() - 1).abs().max() < 1e-3


@with_every_full_batch_method
def test_large_initial_gradient_does_not_converge_early(method):
    task = create_function_task(lambda w: w[0].exp() - w[0] + (w[1] - 3) ** 2, [60.0, 0.0])
    optimizer = method(task.params)
    task.train(optimizer, 1000)
    assert task.get_position().tolist() == pytest.approx([0, 3], abs=1e-6)


@with_every_full_batch_method
@pytest.mark.parametrize(
    "loss", [lambda w: (w - 0.3).abs().sum() + w.sum() / 2, lambda w: 2 * w.detach().sum() - w.sum()]
)
def test_nonsmooth_loss_or_wrong_gradient_stalls(method, loss):
    task = create_function_task(lambda w: loss(w + 1e-9) + 1, [1.0, -2.0])
    optimizer = method(task.params)
    task.train(optimizer, 2000)
    assert optimizer.report.status == "stalled"


@with_every_full_batch_method
@both_dtypes
def test_unbounded_loss_keeps_parameters_finite(method, dtype):
    task = create_function_task(lambda w: -w.square().sum(), [1.0, 2.0], dtype)
    optimizer = method(task.params)
    losses = task.train(optimizer, 1500)
    assert task.get_position().isfinite().all()
    assert -float("inf") < losses[-1] < -1e20
    assert optimizer.report.status != "converged"


@with_every_full_batch_method
@pytest.mark.parametrize(("dtype", "amplitude"), [(torch.float32, 1e2), (torch.float32, 1e4), (torch.float64, 1e13)])
def test_badly_scaled_exponential_fit_reaches_minimum(method, dtype, amplitude):
    t = torch.linspace(0, 1000, 30, dtype=dtype)
    data = amplitude * (-2e-3 * t).exp()
    task = create_function_task(
        lambda w: (w[0] * (-w[1] * t).exp() - data).square().mean(), [amplitude / 3, 1e-3], dtype
    )
    task.train(method(task.params), 1500)
    assert task.get_position().tolist() == pytest.approx([amplitude, 2e-3], rel=1e-3)


@with_every_full_batch_method
def test_large_unused_parameter_does_not_loosen_step_tolerance(method):
    task = create_function_task(
        lambda w: (w[1] - 1) ** 2 + 3 * (w[2] - 1) ** 2 + 0 * (0.8 - w[1]).sqrt(), [1e4, 0, 0], torch.float32
    )
    optimizer = method(task.params)
    task.train(optimizer, 2000)
    assert optimizer.report.status == "stalled"


@pytest.mark.parametrize("build", [*BY_NAME.values(), *(method.as_published for method in PUBLISHED)])
@pytest.mark.parametrize(
    "loss", [lambda w: w.exp().sum(), lambda w: w[0] ** 2 + 10 * w[1] ** 2, lambda w: w.cosh().sum()]
)
def test_gradients_may_span_float32_range(build, loss):
    task = create_function_task(loss, [80.0, 1.0], torch.float32)
    losses = task.train(build(task.params), 250)
    assert losses[-1] == task.compute_value() <= losses[0]
    assert task.get_position().isfinite().all()


@with_every_full_batch_method
def test_loss_underflow_ends_run(method):
    task = create_function_task(lambda w: w[0] ** 2 + 10 * w[1] ** 2, [1.0, 2.0], torch.float32)
    assert len(task.train(method(task.params), 400)) < 400
    assert len(task.visited) < 1000


def test_nondeterministic_closure_is_reported():
    task, generator = create_network_task(), torch.Generator().manual_seed(0)

    def compute_loss():
        task.x = 2 * torch.rand(64, 2, generator=generator, dtype=torch.float64) - 1
        return task.error()

    assert "global generator" in secant.fit(task.model, compute_loss, optimizer="QuasiNewton", progress=False).reason


@with_every_full_batch_method
@pytest.mark.parametrize("start", [0.02, 0.05, 0.1, 0.3])
def test_anchor_at_line_minimum_does_not_end_run(method, start):
    task = create_function_task(lambda w: (100 * w - w.log()).sum(), [start], torch.float32)
    task.train(method(task.params), 300)
    assert task.get_position().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("method", [secant.QuasiNewton, secant.Auto, secant.LSR1N])
@pytest.mark.parametrize("lr", [1.0, 0.1])
def test_first_trial_limits_relative_change_of_each_layer(method, lr):
    """A step of length 1 is three times the norm of a SIREN's hidden layer, which destroys its initialization."""
    first, hidden, last = (
        (size * torch.randn(shape)).requires_grad_()
        for shape, size in [((1, 20), 0.5), ((20, 20), 0.01), ((20, 1), 0.01)]
    )
    x = torch.linspace(-1, 1, 50)[:, None]
    task = Task([first, hidden, last], lambda: ((30 * (30 * x @ first).sin() @ hidden).sin() @ last - x).abs().mean())
    method(task.params, lr=lr).step(task)
    start, trial = task.visited[0], next(point for point in task.visited if not point.equal(task.visited[0]))
    moves = zip((trial - start).split([20, 400, 20]), start.split([20, 400, 20]), strict=True)
    assert max((move.norm() / layer.norm()).item() for move, layer in moves) == pytest.approx(0.1 * lr, rel=1e-3)
