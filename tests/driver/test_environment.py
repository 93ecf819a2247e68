"""Settings of torch and of the operating system that the optimizers must respect."""

from types import SimpleNamespace

import pytest
import torch

import secant
from secant.driver.environment import UserPrecision
from secant.evaluation.closure import ClosureEvaluator
from secant.linalg.parameters import FlatParameters
from secant.linalg.rows import get_available_memory
from tests.helpers import create_network_task, with_every_optimizer


def build_task(dtype, grad_dtypes):
    task = create_network_task(dtype)
    for parameter, grad_dtype in zip(task.params, grad_dtypes, strict=False):
        parameter.grad_dtype = grad_dtype
    return task


@with_every_optimizer
@pytest.mark.parametrize(
    ("dtype", "grad_dtypes"),
    [
        (torch.float32, [torch.float64] * 4),
        (torch.float32, [torch.float64, None, torch.bfloat16]),
        (torch.float64, [torch.float32] * 4),
    ],
    ids=["wider", "mixed", "narrower"],
)
def test_grad_dtype_may_differ_from_dtype(method, dtype, grad_dtypes):
    task, reference = build_task(dtype, grad_dtypes), create_network_task(dtype)
    initial_loss = task.compute_value()
    for each in (task, reference):
        each.train(method(each.params), 15)
    assert initial_loss - task.compute_value() > (initial_loss - reference.compute_value()) / 2
    assert task.params[0].grad.dtype == grad_dtypes[0]


@pytest.mark.parametrize("options", [{}, {"adam_steps": 5}, {"compile": True}, {"bounds": (-3, 3)}], ids=str)
def test_fit_accepts_a_wider_grad_dtype(options, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda program, **_: program)
    task = build_task(torch.float32, [torch.float64] * 4)
    assert secant.fit(task.model, task.loss, max_iter=150, progress=False, **options).loss < 1e-3


@pytest.mark.parametrize("precision", ["tf32", "bfx9"])
def test_cuda_matmul_precision_is_ieee_outside_the_closure(precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", backend := SimpleNamespace(fp32_precision=precision))
    settings = UserPrecision("cuda")
    settings.suspend()
    assert backend.fp32_precision == "ieee"
    settings.resume()
    assert backend.fp32_precision == precision


@pytest.mark.parametrize(
    ("entry", "limit_file", "applies"),
    [
        ("0::/jobs/7/step", "jobs/7/step/memory.max", True),
        ("0::/jobs/7/step", "jobs/memory.max", True),
        ("0::/jobs/7/step", "jobs/8/memory.max", False),
        ("4:memory:/jobs/7", "memory/jobs/7/memory.limit_in_bytes", True),
        ("4:cpu,memory:/path/on/host", "memory/memory.limit_in_bytes", True),
    ],
)
def test_memory_limit_is_read_from_the_cgroup_and_its_ancestors(entry, limit_file, applies, tmp_path):
    (membership := tmp_path / "membership").write_text(f"9:pids:/other\n{entry}\n")
    (tmp_path / limit_file).parent.mkdir(parents=True)
    (tmp_path / limit_file).write_text("4096\n")
    assert (get_available_memory(tmp_path, membership) < 4096) == applies


@pytest.mark.parametrize("decay", [0.9, 0.99, 0.999])
def test_stall_reason_names_state_that_the_loss_updates(decay):
    task = create_network_task()

    def loss_fn():
        error = task.error()
        task.weight = decay * task.weight + (1 - decay) / error.item()
        return task.weight * error

    result = secant.fit(task.model, loss_fn, optimizer="QuasiNewton", max_iter=2000, progress=False)
    assert (result.status, "updates state" in result.reason) == ("stalled", True), result.reason


def test_ranks_with_different_loss_dtypes_use_the_same_resolution():
    weight = torch.ones(3, dtype=torch.float64, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    caller = SimpleNamespace(get_local_sums=list, receive_totals=lambda _: None)

    def get_resolution(loss_dtype, all_reduce):
        with torch.no_grad():
            evaluator = ClosureEvaluator(FlatParameters([weight]), caller)
            vars(evaluator.reducer).update(is_local=False, rank_count=2, all_reduce=all_reduce)
            evaluator.read_point(torch.ones((), dtype=loss_dtype))
        return evaluator.get_loss_resolution(1.0)

    for dtypes in ([torch.float32, torch.float64], [torch.float64, torch.float64]):
        messages = []
        for dtype in dtypes:  # records each rank's message
            get_resolution(dtype, lambda message, messages=messages: messages.append(message) or message)
        resolutions = {get_resolution(dtype, lambda _, messages=messages: sum(messages)) for dtype in dtypes}
        assert resolutions == {4 * torch.finfo(dtypes[0]).eps}
