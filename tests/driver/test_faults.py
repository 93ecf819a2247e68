"""Undefined losses, exceptions, budgets and invalid closures."""

import math
from functools import partial

import numpy as np
import pytest
import scipy.optimize
import torch

import secant
from tests.helpers import (
    create_function_task,
    create_network_task,
    create_quadratic_task,
    with_every_full_batch_method,
    with_every_published_method,
    with_representative_methods,
)


def compute_barrier_loss(w):
    return (100 * w - w.log()).sum()  # its minimum is at 0.01, next to where it is undefined


@with_every_published_method
def test_published_methods_reject_undefined_trials(method):
    task = create_function_task(compute_barrier_loss, [0.3, 0.05])
    task.train(method.as_published(task.params), 300)
    assert task.get_position().tolist() == pytest.approx([0.01, 0.01], rel=1e-4)


@with_representative_methods
def test_interrupt_inside_the_optimizer_loses_only_curvature(method, monkeypatch):
    task = create_quadratic_task()
    optimizer = method(task.params)
    task.train(optimizer, 8)

    def raise_interrupt(self, weights):
        self.data.fill_(math.nan)
        raise KeyboardInterrupt

    before = task.get_position()
    with monkeypatch.context() as patch:
        patch.setattr(secant.linalg.rows.Rows, "combine_rows", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step(task)
    assert torch.equal(task.get_position(), before)
    assert task.train(optimizer, 150)[-1] < 1e-12


@with_every_full_batch_method
@pytest.mark.parametrize("budget", [1, 2, 5])
def test_run_terminates_within_max_eval_per_step(method, budget):
    task = create_quadratic_task(dtype=torch.float32)
    optimizer = method(task.params, max_iter=20, max_eval=budget)
    for _ in range(1000):
        before = len(task.visited)
        assert optimizer.step(task).item() == task.compute_value()
        assert 1 <= len(task.visited) - before <= budget
        if optimizer.report.status != "running":
            break
    assert optimizer.report.status != "running"
    assert task.compute_value() < 1e-9


@with_every_full_batch_method
def test_gradient_clipping_raises(method):
    task = create_quadratic_task()
    optimizer, start = method(task.params), task.compute_value()

    def closure():
        loss = task()
        torch.nn.utils.clip_grad_norm_(task.params, 0.1)
        return loss

    with pytest.raises(ValueError, match=r"clips the gradient to a norm of 0\.1"):
        [optimizer.step(closure) for _ in range(20)]
    assert task.compute_value() < start


@with_every_full_batch_method
def test_constant_gradient_norm_is_not_reported_as_clipping(method):
    task = create_function_task(lambda w: (w - 30).norm(), [0.0, 5.0, -3.0])
    assert task.train(method(task.params), 100)[-1] < 1e-3


def test_random_closure_with_max_eval_1_stalls_with_a_reason():
    task = create_network_task(extra=torch.nn.Dropout)
    optimizer = secant.QuasiNewton(task.params, max_eval=1)
    optimizer.step(task)
    assert (optimizer.report.status, "Raise max_eval" in optimizer.report.reason) == ("stalled", True)
    optimizer.param_groups[0]["max_eval"] = None
    optimizer.step(task)
    assert (optimizer.report.status, optimizer.report.iterations) == ("running", 1)


def test_curvature_model_is_reset_after_underflow():
    task = create_quadratic_task()
    optimizer = secant.QuasiNewton(task.params)
    task.train(optimizer, 5)
    optimizer.driver.solver.memory.model.complement_scale = 0.0  # as after an underflow
    assert task.train(optimizer, 100)[-1] < 1e-12
    with pytest.raises(ZeroDivisionError):
        secant.QuasiNewton(task.params).step(lambda: 1 / 0)


class NotPSDError(RuntimeError):
    pass


class NanError(RuntimeError):
    pass


def create_raising_task(error):
    def loss(w):
        if w <= 0:
            raise error
        return (w.log() + 4e-4 / w).sum()

    return create_function_task(loss, [0.3])


@with_representative_methods
@pytest.mark.parametrize(
    "error",
    [
        NotPSDError(),
        NanError("cholesky_cpu: 4 of 4 elements"),
        RuntimeError("Matrix not positive definite"),
        RuntimeError("all elements of input should be between 0 and 1"),
        ValueError("Expected parameter scale of distribution Normal to satisfy the constraint GreaterThan(0.0)"),
        ValueError("array must not contain infs or NaNs"),
        ValueError("math domain error"),
        ValueError("any message"),
        RuntimeWarning("any message"),
        AssertionError("underflow in dt 0.0"),
        np.linalg.LinAlgError(),
        OverflowError(),
    ],
    ids=repr,
)
def test_numerical_error_at_a_trial_point_is_a_rejected_trial(method, error):
    task = create_raising_task(error)
    task.train(method(task.params), 300)
    assert min(task.visited) < 0
    assert task.get_position().item() == pytest.approx(4e-4, rel=1e-3)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("mat1 and mat2 shapes cannot be multiplied (3x2 and 4x1)"),
        RuntimeError("target reached: training has converged, see the info"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        torch.OutOfMemoryError("CUDA out of memory"),
        MemoryError(),
        KeyError("nan"),
        StopIteration(),
        RuntimeError("stop: the loss has diverged"),
        ValueError("stop requested"),
        RuntimeError("CUDA error: assertion t >= 0 failed"),
        type("Diverged", (Exception,), {})("the loss is NaN"),
    ],
    ids=repr,
)
def test_non_numerical_error_propagates_immediately(error):
    task = create_raising_task(error)
    with pytest.raises(type(error)):
        secant.QuasiNewton(task.params).step(task)
    assert (len(task.visited), task.get_position().item()) == (2, 0.3)


@pytest.mark.parametrize(
    "check",
    [
        lambda w: torch.nn.functional.gaussian_nll_loss(w, w, w),
        lambda w: scipy.optimize.brentq(lambda x: x - w.item(), 0, 10),
        lambda w: torch.distributions.Normal(0, w),
        lambda w: math.atanh(1 - math.tanh(w.item())),
        lambda w: math.acosh(1 + w.item()),
        lambda w: math.log1p(w.item() - 1),
    ],
)
def test_domain_error_of_a_library_is_a_rejected_trial(check):
    task = create_function_task(lambda w: (check(w), (w.log() + 4e-4 / w).sum())[1], [0.3])
    task.train(secant.QuasiNewton(task.params), 300)
    assert task.get_position().item() == pytest.approx(4e-4, rel=1e-3)


def test_numerical_error_at_the_accepted_point_propagates():
    task = create_quadratic_task()
    optimizer = secant.QuasiNewton(task.params)
    task.train(optimizer, 5)
    call_count, task.loss = len(task.visited), lambda: math.log(-1)
    with pytest.raises(ValueError, match=r"domain|positive"):
        optimizer.step(task)
    assert len(task.visited) == call_count + 2


@with_representative_methods
def test_jumps_between_equal_slopes_are_not_reported_as_clipping(method):
    task = create_function_task(
        lambda w: -(w + 5 * torch.sigmoid(200 * (w - w.detach().round())) + 5 * w.detach().round()).sum(), [0.3]
    )
    assert task.train(method(task.params), 15)[-1] < -10


def test_forward_pass_outside_the_closure_raises_with_a_note():
    task = create_network_task()
    prediction = task.model(task.x)
    task.loss = lambda: prediction.square().mean()
    with pytest.raises(RuntimeError, match="inside the closure"):
        task.train(secant.QuasiNewton(task.params), 3)


@pytest.mark.parametrize("generator", [np.random.PCG64, np.random.Philox, np.random.SFC64])
def test_any_global_generator_of_numpy_is_replayed(generator, request):
    request.addfinalizer(partial(np.random.set_bit_generator, np.random.get_bit_generator()))
    np.random.set_bit_generator(generator(0))
    task, draws = create_quadratic_task(), []
    secant.QuasiNewton(task.params, max_iter=3).step(lambda: (draws.append(np.random.rand()), task())[1])
    assert (len(draws) > 3, len(set(draws))) == (True, 1)
