"""The accelerator code path, run on the CPU: its results, and its numbers of host transfers and kernels."""

from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import secant
from tests.helpers import (
    BY_NAME,
    SINGLE_EVALUATION_METHODS,
    create_function_task,
    create_network_task,
    save_and_load,
    with_every_optimizer,
)

QUASI_NEWTON_METHODS = [m for m in BY_NAME.values() if m not in (secant.Auto, secant.GaussNewton)]
LIMITED_MEMORY_METHODS = [m for m in QUASI_NEWTON_METHODS if m.default_options.get("memory") != "dense"]
TRANSFER_FUNCTIONS = {"item", "tolist", "cpu", "__bool__", "__float__", "__int__"}


def use_device_path(optimizer):
    optimizer.driver.parameters.reducer.is_local = False
    return optimizer


class TransferCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in TRANSFER_FUNCTIONS
        return function(*args, **kwargs or {})


class KernelCounter(TorchDispatchMode):
    """Counts the operations on vectors of the parameters' length."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view and any(torch.is_tensor(arg) and arg.shape[-1:] == (5000,) for arg in args)
        return function(*args, **kwargs or {})


def create_quadratic_task():
    curvatures = torch.logspace(-4, 0, 5000)
    return create_function_task(lambda w: (curvatures * w.square()).sum() / 2, [1.0] * 5000, torch.float32)


def count_per_evaluation(counter, method, task, history_size):
    optimizer = use_device_path(method(task.params, history_size=history_size))
    task.train(optimizer, 2 * history_size)
    task.visited.clear()
    with counter:
        for _ in range(40):
            optimizer.step(task)
    return counter.count / len(task.visited)


@pytest.mark.parametrize("method", [*LIMITED_MEMORY_METHODS, secant.LSR1N.as_published, secant.LBFGS.as_published])
@pytest.mark.parametrize("history_size", [5, 40])
@pytest.mark.parametrize("task", [create_quadratic_task, lambda: create_network_task(torch.float32, width=30)])
def test_at_most_two_transfers_per_evaluation(method, history_size, task):
    assert 1 <= count_per_evaluation(TransferCounter(), method, task(), history_size) <= 2


@pytest.mark.parametrize("method", LIMITED_MEMORY_METHODS)
def test_kernel_count_does_not_grow_with_history_size(method):
    small_history_count, large_history_count = (
        count_per_evaluation(KernelCounter(), method, create_quadratic_task(), history_size) for history_size in (4, 40)
    )
    assert 5 < large_history_count < 1.5 * small_history_count  # ten times the history


@with_every_optimizer
def test_device_path_matches_cpu_path_after_edit_and_checkpoint(method):
    positions = []
    for prepare in (use_device_path, lambda optimizer: optimizer):
        task = create_network_task()
        optimizer = prepare(method(task.params, history_size=4))
        task.train(optimizer, 6)
        task.params[0].data *= 0.5
        task.train(optimizer, 3)
        optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
        task.train(prepare(optimizer), 3)
        positions.append(task.get_position())
    torch.testing.assert_close(*positions, atol=1e-6, rtol=0)


@with_every_optimizer
def test_parameter_edit_is_preserved_if_next_evaluation_raises(method):
    task = create_network_task()
    optimizer = use_device_path(method(task.params))
    task.train(optimizer, 12)
    task.params[0].data *= 0.5
    edited = task.get_position()
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert torch.equal(task.get_position(), edited)
    call_count, loss = len(task.visited), optimizer.step(task).item()
    assert torch.equal(task.visited[call_count], edited)
    assert loss == task.compute_value() or method in SINGLE_EVALUATION_METHODS


@pytest.mark.parametrize("method", [secant.QuasiNewton, secant.LBFGS, secant.OnlineQuasiNewton])
def test_reduced_matmul_precision_applies_only_to_closure(method, request):
    precisions = {"closure": set(), "optimizer": set()}
    task, backend = create_network_task(torch.float32, width=2000), torch.backends.mkldnn.matmul

    class PrecisionRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("mm", "bmm", "baddbmm", "linear", "matmul"):
                precisions["closure" if torch.is_grad_enabled() else "optimizer"].add(backend.fp32_precision)
            return function(*args, **kwargs or {})

    request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
    backend.fp32_precision = "bf16"
    with PrecisionRecorder():
        task.train(method(task.params), 5)
    assert (precisions, backend.fp32_precision) == ({"closure": {"bf16"}, "optimizer": {"ieee"}}, "bf16")


def test_inherited_precision_setting_is_restored_as_inherited(request):
    request.addfinalizer(partial(setattr, torch.backends, "fp32_precision", "none"))
    torch.backends.mkldnn.matmul.fp32_precision, torch.backends.fp32_precision = "none", "tf32"
    task = create_network_task(torch.float32)
    secant.QuasiNewton(task.params).step(task)
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
