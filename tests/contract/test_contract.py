"""The guarantees of every optimizer under default settings. Those of full batch only are tested in driver/."""

import copy
import gc
import itertools
import math
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import secant
from tests.helpers import (
    SINGLE_EVALUATION_METHODS,
    Task,
    assert_resumes,
    create_function_task,
    create_network_task,
    create_quadratic_task,
    is_stochastic,
    save_and_load,
    with_every_optimizer,
)

pytestmark = with_every_optimizer


def compute_barrier_loss(w):
    return (100 * w - w.log()).sum()  # its minimum is at 0.01, next to where it is undefined


def compute_cholesky_loss(w):
    return (100 * w - 2 * torch.linalg.cholesky(w.diag()).diag().log()).sum()


def compute_loss_with_nan_gradient(w):
    return torch.where(w > 0, 100 * w - w.sqrt().square().log(), -1e3).sum()


def convert_to_squares(method, loss):
    """`GaussNewton` gets a sum of squares with the same minimum, which is undefined in the same way."""
    if method is not secant.GaussNewton:
        return loss
    log = {
        compute_barrier_loss: torch.log,
        compute_cholesky_loss: lambda w: 2 * torch.linalg.cholesky(w.diag()).diag().log(),
        compute_loss_with_nan_gradient: lambda w: torch.where(w > 0, w.sqrt().square().log(), math.log(0.01)),
    }[loss]
    return lambda w: ((log(w) - math.log(0.01)).square() + 1 + math.log(100)).sum()


def select_expected(method, full_batch, online):
    """A scheduled step size does not reach zero, so mini-batch methods get a looser expected value."""
    return online if is_stochastic(method) else full_batch


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_step_returns_the_current_loss_which_never_increases(method, dtype):
    task = create_network_task(dtype)
    optimizer, losses = method(task.params), [task.compute_value()]
    for _ in range(80):
        call_count = len(task.visited)
        loss = optimizer.step(task)
        assert (loss.dtype, loss.item()) == (dtype, optimizer.report.loss)
        if method in SINGLE_EVALUATION_METHODS:
            task_copy = create_network_task(dtype)
            nn.utils.vector_to_parameters(task.visited[call_count], task_copy.params)
            assert loss.item() == pytest.approx(task_copy.compute_value())
        else:
            assert loss.item() == task.compute_value() <= losses[-1]
            for param, gradient in zip(task.params, torch.autograd.grad(task.loss(), task.params), strict=True):
                assert torch.equal(param.grad, gradient)
        losses.append(loss.item())
    assert task.compute_value() < losses[0] / select_expected(method, 100, 1.2)
    assert optimizer.report.evaluations == len(task.visited)
    assert optimizer.report.iterations == 80 or (optimizer.report.status == "stalled" and task.compute_value() < 1e-7)


@pytest.mark.parametrize(
    ("dtype", "weight", "shift"),
    [(torch.float32, 1e-10, 0), (torch.float32, 1e10, 0), (torch.float32, 1, -10), (torch.float64, 1, -1e6)],
)
def test_training_is_invariant_to_scaling_and_shifting_the_loss(method, dtype, weight, shift):
    plain, changed = create_network_task(dtype), create_network_task(dtype)
    # Rounding alone makes runs diverge, so they are short, and on batches the weight is a power of two.
    changed.weight, changed.shift = select_expected(method, weight, 2.0 ** round(math.log2(weight))), shift
    for task in (plain, changed):
        task.train(method(task.params), select_expected(method, 100 if shift else 40, 40))
    resolution = 4 * torch.finfo(dtype).eps * abs(shift)  # of the shifted loss
    assert changed.error() < select_expected(method, 10, 3) * max(plain.error(), resolution)


def test_steps_at_the_minimum_do_not_move(method):
    task = create_function_task(lambda w: w.square().sum(), [0.0, 0.0])
    optimizer = method(task.params)
    assert [optimizer.step(task).item() for _ in range(5)] == [0] * 5
    assert optimizer.report.status == select_expected(method, "converged", "running")
    assert len(task.visited) <= 15


def move_centre(task):
    task.center = task.center + 0.5


def edit_weights(task):
    task.params[0].data += 0.5  # leaves `_version` as it is


@pytest.mark.parametrize("change", [move_centre, edit_weights])
def test_unannounced_change_is_detected(method, change):
    task = create_quadratic_task(4, condition=10)
    optimizer = method(task.params)
    task.train(optimizer, 150)
    change(task)
    initial = task.compute_value()
    task.train(optimizer, 120)
    assert task.compute_value() < initial / 5


@pytest.mark.parametrize("loss", [compute_barrier_loss, compute_cholesky_loss, compute_loss_with_nan_gradient])
def test_undefined_trial_is_rejected(method, loss):
    task = create_function_task(convert_to_squares(method, loss), [0.3, select_expected(method, 0.05, 0.03)])
    losses = task.train(method(task.params), 200)
    assert all(map(math.isfinite, losses))
    assert min(point.min() for point in task.visited) < 0
    assert min(losses) == pytest.approx(2 + 2 * math.log(100), rel=select_expected(method, 1e-9, 0.1))


@pytest.mark.parametrize("loss", [compute_barrier_loss, compute_loss_with_nan_gradient])
def test_undefined_starting_point_raises(method, loss):
    task = create_function_task(convert_to_squares(method, loss), [-1.0, 1.0])
    optimizer = method(task.params)
    with pytest.raises(ValueError, match=r"not finite .* starting point"):
        optimizer.step(task)
    assert task.get_position().tolist() == [-1, 1]
    task.params[0].data.abs_()
    assert task.train(optimizer, 5)[-1] < 200


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_exception_restores_the_accepted_point_and_training_continues(method, error):
    task, calls = create_quadratic_task(4, condition=10), itertools.count()
    optimizer, error_count, initial = method(task.params), 0, task.compute_value()

    def closure():
        loss = task()
        if next(calls) % 7 == 5:
            raise error
        return loss

    for _ in range(200):
        before = task.get_position()
        try:
            optimizer.step(closure)
        except error:
            error_count += 1
            assert torch.equal(task.get_position(), before)
    assert error_count > 10
    assert task.compute_value() < initial * select_expected(method, 1e-12, 0.05)


@pytest.mark.parametrize("budget", [2, 3, 5])
def test_max_eval_is_never_exceeded(method, budget):
    task = create_network_task(torch.float32)
    optimizer, initial = method(task.params, max_iter=20, max_eval=budget), task.compute_value()
    for _ in range(40):
        before = len(task.visited)
        optimizer.step(task)
        assert 1 <= len(task.visited) - before <= budget
    assert task.compute_value() < initial


def test_step_retains_no_graph_or_closure_and_the_state_does_not_grow(method):
    task, references, sizes = create_network_task(), [], []
    optimizer = method(task.params, history_size=3)

    def closure():
        references.append(weakref.ref(loss := task()))
        return loss

    references.append(weakref.ref(closure))
    for _ in range(2):
        assert not any(optimizer.step(closure).requires_grad for _ in range(40))
        sizes.append(len(pickle.dumps(optimizer.state_dict())))
    del closure
    gc.collect()
    assert all(reference() is None for reference in references)
    assert sizes[1] < 1.5 * sizes[0]


def test_invalid_closures_raise(method):
    task = create_network_task()
    optimizer, initial = method(task.params), task.get_position()
    assert optimizer.state
    for closure, error, message in [
        (None, TypeError, r"step\(closure\)"),
        (task.loss(), TypeError, "got Tensor"),
        (task.loss, RuntimeError, r"loss\.backward\(\)"),
        (lambda: task.loss().backward(), ValueError, "returned None"),
        (lambda: task().expand(3), ValueError, r"shape \(3,\)"),
        (lambda: (task(), 1), ValueError, "tuple"),
    ]:
        with pytest.raises(error, match=message):
            optimizer.step(closure)
    assert torch.equal(task.get_position(), initial)
    assert optimizer.step(lambda: task().item()).item() == optimizer.report.loss


def test_invalid_options_and_incompatible_checkpoints_raise(method):
    task = create_network_task()
    for options in ({"lr": -1}, {"history_size": 0}, {"momentum": 1}, {"betas": (0.9, 0.99)}, {"process_group": 3}):
        with pytest.raises((ValueError, TypeError), match=next(iter(options))):
            method(task.params, **options)
    with pytest.raises(ValueError, match="float32 or float64"):
        method(nn.Linear(2, 2).half().parameters())
    if not is_stochastic(method):
        with pytest.raises(ValueError, match="penalty"):
            method([{"params": task.params, "weight_decay": 0.1}])
    other = secant.LSR1 if method is not secant.LSR1 else secant.OLSR1
    for checkpoint, message in [
        (other(task.params), "not " + method.__name__),
        (method(create_network_task(width=9).params), "another model"),
    ]:
        with pytest.raises(ValueError, match=message):
            method(task.params).load_state_dict(checkpoint.state_dict())


def test_closure_without_loss_or_gradients_skips_the_step(method):
    task = create_quadratic_task(4, condition=10)
    optimizer, initial = method(task.params), task.compute_value()
    for _ in range(3):
        before = task.get_position()
        assert optimizer.step(lambda: None) is None
        assert torch.equal(task.get_position(), before)
        task.train(optimizer, 50)
    assert task.compute_value() < initial * select_expected(method, 1e-12, 0.05)


def test_all_kinds_of_parameters_train_together(method):
    complex_weight = torch.zeros(3, dtype=torch.complex64, requires_grad=True)
    single, unused, frozen = torch.zeros(3, requires_grad=True), torch.ones(2, requires_grad=True), torch.ones(2)
    strided = torch.zeros(2, 3, 2, 2, dtype=torch.float64).to(memory_format=torch.channels_last).requires_grad_()
    table, target = nn.Embedding(4, 2, sparse=True), torch.randn(2, 3, 2, 2, dtype=torch.float64)
    scalar, empty = torch.zeros((), requires_grad=True), torch.zeros(0, 3, requires_grad=True)

    def loss():
        parts = (
            complex_weight.conj() - (1 + 2j),
            2 * single - frozen[0],
            3 * (strided - target),
            table(torch.tensor([1, 2])),
        )
        return sum((part * part.conj()).real.sum() for part in (*parts, scalar - 1, empty))

    task = Task([single, complex_weight, unused, frozen, strided, table.weight, scalar, empty], loss)
    optimizer, initial = (
        method([{"params": task.params[:3]}, {"params": task.params[3:], "lr": 0.5}]),
        task.compute_value(),
    )
    task.train(optimizer, 100)
    optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    task.train(optimizer, 100)
    assert task.compute_value() < initial * select_expected(method, 1e-11, 0.05)
    assert unused.tolist() == frozen.tolist() == [1, 1]


def test_parameters_may_be_added_frozen_and_converted_mid_run(method):
    task = create_network_task(torch.float32)
    optimizer, initial = method(task.params[2:]), task.compute_value()
    task.train(optimizer, 10)
    optimizer.add_param_group({"params": task.params[:2]})
    task.train(optimizer, 30)
    frozen = task.params[0].requires_grad_(False).clone()
    task.train(optimizer, 10)
    assert torch.equal(task.params[0], frozen)
    task.params[0].requires_grad_()
    task.model.double()
    task.x = task.x.double()
    task.train(optimizer, 60)
    assert not torch.equal(task.params[0], frozen.double())
    assert task.compute_value() < initial / select_expected(method, 30, 1.2)
    assert optimizer.report.evaluations == len(task.visited)


def test_compiled_loss_trains_like_the_eager_one(method):
    plain, task = create_network_task(), create_network_task()
    task.loss = torch.compile(task.loss, backend="aot_eager")
    for each in (plain, task):
        each.train(method(each.params), 6)
    torch.compiler.reset()
    torch.testing.assert_close(task.get_position(), plain.get_position())


def test_autocast_around_the_step_applies_only_to_the_closure(method):
    positions = []
    for inside in (True, False):
        task = create_network_task(torch.float32, width=300)
        optimizer = method(task.params)
        with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
            for _ in range(8):
                optimizer.step(torch.autocast("cpu", torch.bfloat16)(task) if inside else task)
        positions.append(task.get_position())
    assert torch.equal(*positions)


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()).item(), np.random.rand, random.random], ids=["torch", "numpy", "python"]
)
def test_random_numbers_are_the_same_within_a_step_and_new_at_the_next(method, draw):
    task, draws = create_network_task(), []
    optimizer = method(task.params)

    def closure():
        draws[-1].add(number := draw())
        task.weight = 1 + number / 10
        return task()

    for _ in range(20):
        draws.append(set())
        optimizer.step(closure)
    assert all(len(step_draws) == 1 for step_draws in draws)
    assert len(set.union(*draws)) == 20


def test_batch_norm_advances_once_per_step_in_fit(method):
    task = create_network_task(extra=lambda: nn.BatchNorm1d(8))
    # Without `retry`, a rejected trial counts as an iteration.
    options = {"retry": True} if "retry" in method.list_method_options() else {}
    result = secant.fit(task.model, task.loss, optimizer=method, max_iter=30, progress=False, **options)
    assert task.model[2].num_batches_tracked == result.optimizer.report.iterations + (not is_stochastic(method))


def test_stale_gradients_are_cleared_and_a_closure_may_sum_chunks(method):
    whole, chunked = create_network_task(), create_network_task()

    def closure():
        x, total = chunked.x, 0
        for chunked.x in x.chunk(2):
            (loss := chunked.loss() / 2).backward()
            total += loss.item()
        chunked.x = x
        return total

    (100 * chunked.loss()).backward()
    for task, step in ((whole, whole), (chunked, closure)):
        optimizer = method(task.params)
        for _ in range(6):
            optimizer.step(step)
    torch.testing.assert_close(chunked.get_position(), whole.get_position())


@pytest.mark.parametrize("steps_before", [0, 1, 17, 22])
def test_checkpoint_resumes_bit_for_bit(method, steps_before):
    assert_resumes(method, steps_before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_resume_bit_for_bit(method, duplicate):
    width = 200 if is_stochastic(method) else 8  # wide enough for each kind of Kronecker factor
    task, task_copy = create_network_task(width=width), create_network_task(width=width)
    optimizer = method(task.params, history_size=4)
    task.train(optimizer, 15)
    model, resumed = duplicate((task.model, optimizer))
    for index, layer in enumerate(model):
        task_copy.model[index] = layer
    task_copy.params = list(model.parameters())
    assert task_copy.train(resumed, 15) == task.train(optimizer, 15)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_model_trains_on_cuda(method):
    task = create_network_task(torch.float32)
    optimizer, initial = method(task.params), task.compute_value()
    task.model.cuda()
    task.x = task.x.cuda()
    task.train(optimizer, 80)
    optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    task.train(optimizer, 20)
    assert task.compute_value() < initial / select_expected(method, 100, 1.2)
