"""`fit(compile=True)`. All but one test replay the trace without the slow compiler."""

import builtins
import collections
import contextlib
import dataclasses
import itertools
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import secant
from secant.training.compiled import capture_cuda_graph
from secant.training.python_state import PythonState
from tests.helpers import create_network_task

GLOBAL_WEIGHT = 1.0
FROZEN_DICT = getattr(builtins, "frozendict", dict)  # new in Python 3.15
every_device = pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))],
)


@pytest.fixture
def disable_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda program, **options: program)


class Equation:
    """u′ = −u with u(0) = `start`. `spy` counts the eager evaluations, in state that `fit` does not read."""

    def __init__(self, device="cpu"):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1)).to(device, torch.float64)
        self.t = torch.linspace(0, 1, 20, dtype=torch.float64, device=device)[:, None].requires_grad_()
        self.start, self.spy = 1.0, mock.Mock()

    def __call__(self):
        self.spy()
        u = self.model(self.t)
        (slope,) = torch.autograd.grad(u.sum(), self.t, create_graph=True)
        return {"equation": (slope + u).square().mean(), "start": (u[0, 0] - self.start) ** 2}

    def fit(self, **options):
        return secant.fit(self.model, self, progress=False, **options)


@every_device
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the compiler's own imports
def test_compiled_loss_with_derivatives_matches_eager(device, monkeypatch):
    # The compiler's cache on disk would reuse code for other vector instructions.
    monkeypatch.setattr(torch.compiler.config, "cache_key_tag", torch.backends.cpu.get_cpu_capability())
    compiled = Equation(device)
    result, expected = (
        compiled.fit(compile=True, max_iter=100),
        Equation(device).fit(optimizer="QuasiNewton", max_iter=10),
    )
    assert result.history["equation"][:11] == pytest.approx(expected.history["equation"], rel=1e-6)
    assert compiled.spy.call_count < 15 < 100 < result.evaluations


@pytest.mark.usefixtures("disable_compiler")
@every_device
@pytest.mark.parametrize("change", ["points", "number"])
def test_change_by_callback_is_detected_immediately(device, change):
    problem = Equation(device)

    def callback(row):
        assert row["loss"] == pytest.approx(sum(problem().values()).item(), rel=1e-9)
        if row["iteration"] % 20 == 0 and change == "points":
            problem.t = (1.1 * problem.t).detach().requires_grad_()
        elif row["iteration"] % 20 == 0:
            problem.start += 1

    assert problem.fit(compile=True, max_iter=70, callback=callback).iterations == 70


@pytest.mark.usefixtures("disable_compiler")
@every_device
def test_change_outside_callback_triggers_new_recording(device):
    problem = Equation(device)
    optimizer = secant.QuasiNewton(problem.model.parameters())
    optimizer.register_step_post_hook(lambda *_: setattr(problem, "start", 1.0 + (optimizer.report.iterations > 70)))
    result = problem.fit(compile=True, optimizer=optimizer, max_iter=300)
    assert problem.model(problem.t)[0].item() == pytest.approx(2, abs=1e-3)
    assert problem.spy.call_count < result.evaluations / 5


@pytest.mark.usefixtures("disable_compiler")
def test_batches_dropout_and_batch_norm_replay_exactly():
    states = []
    for compile in (False, True):
        task = create_network_task(extra=lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.1)))

        def loss_fn(x, model=task.model):
            return (model(x) - x[:, :1]).square().mean()

        secant.fit(task.model, loss_fn, task.x.split(24), epochs=4, compile=compile, progress=False)
        states.append(task.model.state_dict())
    torch.testing.assert_close(*states)


@pytest.mark.usefixtures("disable_compiler")
@pytest.mark.parametrize("factor", [lambda loss: 1 + (loss.item() > 5), lambda loss: 1 + np.random.rand() / 100])
def test_untraceable_loss_runs_eagerly(factor):
    task = create_network_task()
    with pytest.warns(UserWarning, match="cannot be compiled"):
        result = secant.fit(
            task.model, lambda: (loss := task.loss()) * factor(loss), compile=True, max_iter=60, progress=False
        )
    assert result.loss < 1e-3


def test_reentrant_activation_checkpoints_train():
    task = create_network_task()
    x = task.x.requires_grad_()
    result = secant.fit(
        task.model,
        lambda: (checkpoint(task.model, x, use_reentrant=True) - x[:, :1]).square().mean(),
        max_iter=40,
        progress=False,
    )
    assert result.loss < 1e-4


def test_numpy_batches_run_eagerly():
    task = create_network_task()
    with pytest.warns(UserWarning, match="values other than tensors"):
        result = secant.fit(
            task.model,
            lambda x: task.model(torch.tensor(x)).square().mean(),
            [np.ones((3, 2))] * 5,
            epochs=1,
            compile=True,
            progress=False,
        )
    assert result.iterations == 5


@pytest.mark.usefixtures("disable_compiler")
def test_change_that_affects_only_gradient_is_detected():
    histories = []
    for compile in (False, True):
        task, factor = create_network_task(), np.ones(1)  # no name leads to an array's entry

        def loss_fn(task=task, factor=factor):
            loss = task.loss()
            return loss.detach() + float(factor[0]) * (loss - loss.detach())

        result = secant.fit(
            task.model,
            loss_fn,
            callback=lambda row, factor=factor: row["iteration"] == 3 and factor.fill(0.5),
            optimizer="QuasiNewton",
            max_iter=6,
            compile=compile,
            progress=False,
        )
        histories.append(result.history["gradient_norm"])
    assert histories[1] == pytest.approx(histories[0])


@pytest.mark.usefixtures("disable_compiler")
def test_change_by_loader_is_detected_immediately():
    positions = []
    for compile in (False, True):
        task = create_network_task()

        def iterate_batches(task=task):
            for step in range(30):
                task.weight = 1.0 + (step > 20)
                yield task.x

        secant.fit(task.model, lambda x, task=task: task.loss(), iterate_batches(), compile=compile, progress=False)
        positions.append(task.get_position())
    torch.testing.assert_close(*positions)


def build_counter(storage):
    """Return a function that returns the number of its calls, which it keeps in `storage`."""

    class Counter:
        total = 0

        @property
        def incremented(self):
            type(self).total += 1
            return self.total

    def increment(owner):
        owner.total += 1
        return owner.total

    def increment_item(container, key):
        container[key] += 1
        return container[key]

    def rebind_tensor():
        namespace.tensor = namespace.tensor + 1
        return namespace.tensor

    items, queue, array, iterator = [], collections.deque(), np.zeros(1), itertools.count()
    slotted = dataclasses.make_dataclass("Slotted", [("total", int, 0)], slots=True)()
    namespace, table = types.SimpleNamespace(total=0, tensor=torch.zeros(())), dict.fromkeys(range(500), 0)
    module, increment.total = nn.Identity(), 0
    module.register_forward_hook(lambda *_: increment(namespace))
    return {
        "list": lambda: items.append(None) or len(items),
        "deque": lambda: queue.append(None) or len(queue),
        "iterator": lambda: next(iterator),
        "array": lambda: float(increment_item(array, 0)),
        "long_dict": lambda: increment_item(table, 499),
        "slot": lambda: increment(slotted),
        "class_attribute": lambda: Counter().incremented,
        "function_attribute": lambda: increment(increment),
        "forward_hook": lambda: module(None),
        "decorated": torch.enable_grad()(lambda: increment(namespace)),
        "tensor": rebind_tensor,
    }[storage]


@pytest.mark.usefixtures("disable_compiler")
@pytest.mark.parametrize(
    "storage",
    "list deque iterator array long_dict slot class_attribute function_attribute forward_hook decorated tensor".split(),  # noqa: SIM905
)
def test_loss_that_updates_python_state_runs_eagerly(storage):
    w, count_call = torch.tensor([-1.2, 1.0], dtype=torch.float64, requires_grad=True), build_counter(storage)

    def loss_fn():
        center = 1 + torch.as_tensor(count_call() // 20).clamp(max=1)
        return 100 * (w[1] - w[0] ** 2) ** 2 + (w[0] - center) ** 2

    with pytest.warns(UserWarning, match="updates other Python state"):
        secant.fit(w, loss_fn, compile=True, progress=False)
    assert w.tolist() == pytest.approx([2, 4], rel=1e-3)


@pytest.mark.usefixtures("disable_compiler")
def test_loss_that_only_stores_a_tensor_is_recorded():
    task, spy, outputs = create_network_task(), mock.Mock(), {}

    def loss_fn():
        spy()
        outputs["loss"] = task.loss()
        return outputs["loss"]

    result = secant.fit(task.model, loss_fn, compile=True, max_iter=100, progress=False)
    assert spy.call_count < result.evaluations / 4


@pytest.mark.parametrize("mapping_type", [types.MappingProxyType, collections.UserDict, FROZEN_DICT])
def test_python_state_traverses_mappings(mapping_type):
    weights = [3.0]
    config = mapping_type({"weights": weights})
    state = PythonState(lambda: config["weights"][0])
    assert state.list_replaced_values() == []
    weights[0] = 4.0
    assert state.list_replaced_values() == [3.0]


@pytest.mark.parametrize(
    "function",
    [lambda: (GLOBAL_WEIGHT for _ in "a"), lambda: lambda: GLOBAL_WEIGHT, lambda: globals()["GLOBAL_WEIGHT"]],
)
def test_python_state_finds_indirectly_named_globals(function, monkeypatch):
    state = PythonState(function)
    monkeypatch.setitem(globals(), "GLOBAL_WEIGHT", 5.0)
    assert state.list_replaced_values() == [1.0]


def test_stale_compiled_program_is_detected(monkeypatch):
    def compile_to_constant(program, **options):
        results = []
        return lambda *batch: (results or results.append(program(*batch)) or results)[0]

    monkeypatch.setattr(torch, "compile", compile_to_constant)
    task = create_network_task()
    assert (
        secant.fit(task.model, task.loss, compile=True, max_iter=80, progress=False).loss == task.compute_value() < 1e-3
    )


def test_cuda_graph_uses_its_device_and_is_bypassed_for_moved_tensors(monkeypatch):
    cuda = mock.MagicMock(stream=lambda stream: contextlib.nullcontext())
    monkeypatch.setattr(torch, "cuda", cuda)
    weight, device = torch.ones(2), torch.device("cpu")
    replay = capture_cuda_graph(weight.sum, [], [weight], device)
    cuda.device.assert_called_with(device)
    assert (replay(), cuda.CUDAGraph().replay.call_count) == (2, 1)
    weight.data = torch.full((2,), 3.0)
    assert (replay(), cuda.CUDAGraph().replay.call_count) == (6, 1)
