"""Checkpoints and signals in `fit`."""

import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import secant
from tests.helpers import SEED, create_network_task


@pytest.fixture(autouse=True)
def restore_sigint_handler():
    """A background job starts with SIGINT ignored, and `fit` respects that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def fit(path, interrupt_at=None, batches=None, **options):
    """A run with dropout, BatchNorm, a tensor outside the model and validation, as if in a new process."""
    task = create_network_task(extra=lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.01)))
    scale, calls, x = torch.ones((), dtype=torch.float64, requires_grad=True), [], task.x

    def loss_fn(batch=x):
        calls.append(None)
        if len(calls) == interrupt_at:
            signal.raise_signal(signal.SIGINT)
        task.x = batch
        return {"data": task.loss(), "scale": (scale - 2) ** 2}

    generator = torch.Generator().manual_seed(1) if batches == "own generator" else None
    loader = batches and DataLoader(x, 16, sampler=torch.utils.data.RandomSampler(x, generator=generator))
    options = {"max_iter": 30, "validation": loss_fn, "extra_params": [scale], "progress": False} | options
    result = secant.fit(task.model, loss_fn, loader, checkpoint=path, **options)
    return result, task.model.state_dict() | {"scale": scale}


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "QuasiNewton"},
        {"adam_steps": 12},
        {"batches": True},
        {"batches": "own generator", "optimizer": "OLSR1N"},
    ],
    ids=str,
)
@pytest.mark.parametrize("interrupt_at", [3, 10, 24])
def test_run_resumes_bit_for_bit_after_sigint(tmp_path, options, interrupt_at):
    expected, weights = fit(None, **options)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "new" / "run.pt", interrupt_at, **options)
    for _ in range(2):  # the second call resumes a finished run
        result, actual = fit(tmp_path / "new" / "run.pt", **options)
        torch.testing.assert_close(actual, weights, atol=0, rtol=0)
        for history in (result.history, expected.history):
            history.pop("seconds", None)
        assert str(result.history) == str(expected.history)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_finished_run_continues_with_larger_budget(tmp_path):
    fit(tmp_path / "run.pt", max_iter=13)
    torch.testing.assert_close(fit(tmp_path / "run.pt")[1], fit(None)[1], atol=0, rtol=0)


def test_keyboard_interrupt_has_result():
    task, validation_losses = create_network_task(), iter([3, 1, 2, 2])

    def callback(row):
        if row["iteration"] == 1:
            task.best = task.get_position()
        if row["iteration"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        secant.fit(
            task.model,
            task.loss,
            validation=lambda: next(validation_losses),
            validate_every=1,
            callback=callback,
            progress=False,
        )
    result = caught.value.result
    assert (result.status, result.history["loss"][3], result.best_iteration) == ("interrupted", task.compute_value(), 1)
    result.restore_best()
    assert torch.equal(task.get_position(), task.best)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_sigkill_during_write_keeps_previous_checkpoint(tmp_path):
    script = """
import os, signal, sys, torch
from tests.training.test_resume import fit
def save(content, file, original=torch.save):
    if content["counts"][0] == 9:
        file.write(b"half a file"), file.flush(), os.kill(os.getpid(), signal.SIGKILL)
    original(content, file)
torch.save = save
torch.set_num_threads(1)
fit(sys.argv[1], checkpoint_seconds=0)
"""
    path = tmp_path / "run.pt"
    process = subprocess.run([sys.executable, "-c", script, path], cwd=Path(__file__).parents[2], timeout=120)
    assert process.returncode == -signal.SIGKILL
    assert torch.load(path, weights_only=True)["counts"][0] == 8
    torch.testing.assert_close(fit(path)[1], fit(None)[1], atol=0, rtol=0)
    assert os.listdir(tmp_path) == ["run.pt"]


def test_non_finite_weights_are_not_saved(tmp_path):
    task = create_network_task()
    with pytest.raises(ValueError, match="not finite"):
        secant.fit(
            task.model,
            task.loss,
            callback=lambda row: task.params[0].data.div_(0),
            checkpoint=tmp_path / "run.pt",
            progress=False,
        )
    assert torch.load(tmp_path / "run.pt")["model"]["0.weight"].isfinite().all()


def test_incompatible_file_raises_and_is_unchanged(tmp_path):
    other = create_network_task(width=3)
    secant.fit(other.model, other.loss, max_iter=1, checkpoint=tmp_path / "model.pt", progress=False)
    fit(tmp_path / "method.pt", optimizer="LBFGS", max_iter=1)
    fit(tmp_path / "batches.pt", batches=True, max_iter=1)
    torch.save(other.model.state_dict(), tmp_path / "weights.pt")
    (tmp_path / "notes.pt").write_text("my notes")
    (tmp_path / "truncated.pt").write_bytes((tmp_path / "model.pt").read_bytes()[:500])
    messages = {
        "model": "another model",
        "method": "from LBFGS",
        "batches": "with mini-batches",
        "weights": "not a checkpoint",
    }
    for path in tmp_path.iterdir():
        content = path.read_bytes()
        with pytest.raises(ValueError, match=messages.get(path.stem, "cannot be read")):
            fit(path)
        assert path.read_bytes() == content


def test_unwritable_path_raises_before_training(tmp_path):
    task = create_network_task()
    (tmp_path / "file").touch()
    start = task.get_position()
    with pytest.raises(OSError, match="file"):
        secant.fit(task.model, task.loss, checkpoint=tmp_path / "file" / "run.pt", progress=False)
    assert torch.equal(task.get_position(), start)


def test_finished_run_is_rechecked_on_changed_problem(tmp_path):
    task, options = create_network_task(), {"target_loss": 1e-4, "checkpoint": tmp_path / "run.pt", "progress": False}
    secant.fit(task.model, task.loss, **options)
    task.x = 1.5 * task.x
    assert secant.fit(task.model, task.loss, **options).loss == task.compute_value() <= 1e-4
    task.model[1] = nn.ReLU()
    with pytest.raises(ValueError, match="another model"):
        secant.fit(task.model, task.loss, **options)


def test_resume_restores_frozen_layers_and_options_but_not_lr(tmp_path):
    first, second = create_network_task(), create_network_task()
    options = {"optimizer": "OLNAQ", "checkpoint": tmp_path / "run.pt", "progress": False}
    secant.fit(
        first.model, first.loss, max_iter=3, callback=lambda row: first.params[0].requires_grad_(False), **options
    )
    with pytest.warns(UserWarning, match="its own method options"):
        result = secant.fit(second.model, second.loss, max_iter=6, lr=0.5, history_size=2, **options)
    assert torch.equal(first.params[0], second.params[0])
    assert (result.iterations, result.optimizer.param_groups[0]["lr"]) == (6, 0.5)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigterm_saves_and_exits(tmp_path):
    script = """
import signal, sys, torch
from tests.training.test_resume import fit
torch.set_num_threads(1)
fit(sys.argv[1], callback=lambda row: row["iteration"] == 9 and signal.raise_signal(signal.SIGTERM))
"""
    path = tmp_path / "run.pt"
    process = subprocess.run([sys.executable, "-c", script, path], cwd=Path(__file__).parents[2], timeout=120)
    assert (process.returncode, torch.load(path)["counts"][0]) == (-signal.SIGTERM, 9)
    torch.testing.assert_close(fit(path)[1], fit(None)[1], atol=0, rtol=0)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_iteration_completes_after_sigint_to_workers():
    task, others, calls = create_network_task(), set(multiprocessing.active_children()), []
    loader = DataLoader(task.x, 16, num_workers=1, persistent_workers=True)

    def loss_fn(x):
        calls.append(None)
        if len(calls) == 4:  # the last chunk of the start
            task.workers = set(multiprocessing.active_children()) - others
        if len(calls) == 5:
            for process in (*task.workers, multiprocessing.current_process()):
                os.kill(process.pid, signal.SIGINT)
        return (task.model(x) - x[:, :1]).square().mean()

    with pytest.raises(KeyboardInterrupt) as caught:
        secant.fit(task.model, loss_fn, loader, optimizer="QuasiNewton", progress=False)
    assert (len(task.workers), caught.value.result.iterations) == (1, 1)


@pytest.mark.parametrize("seconds", [0, 60])
@pytest.mark.filterwarnings("ignore:.*keeps an older state")
def test_error_of_last_save_has_result(tmp_path, monkeypatch, seconds):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def callback(row):
        monkeypatch.setattr(os, "fsync", raise_disk_full)

    with pytest.raises(OSError, match="No space") as caught:
        fit(tmp_path / "run.pt", max_iter=5, callback=callback, checkpoint_seconds=seconds)
    assert (caught.value.result.status, caught.value.result.iterations) == ("max_iter", 5)
    assert os.listdir(tmp_path) == ["run.pt"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the compiler's own imports
def test_compiled_and_eager_models_share_checkpoint(tmp_path):
    for budget, wrapped in enumerate(["whole", None, "layer", None], 1):
        task = create_network_task()
        if wrapped == "layer":
            task.model[0] = torch.compile(task.model[0], backend="eager")
        model = torch.compile(task.model, backend="eager") if wrapped == "whole" else task.model
        result = secant.fit(model, task.loss, max_iter=budget, checkpoint=tmp_path / "run.pt", progress=False)
        create_network_task().model.load_state_dict(torch.load(tmp_path / "run.pt")["model"])
    assert result.history["iteration"] == [0, 1, 2, 3, 4]


def test_reentrant_activation_checkpoints_resume(tmp_path):
    def run_fit(budget, path):
        task = create_network_task()

        def loss_fn():
            return (checkpoint(task.model[1:], task.model[0](task.x), use_reentrant=True) - 1).square().mean()

        return secant.fit(task.model, loss_fn, max_iter=budget, checkpoint=path, progress=False).loss

    assert run_fit(3, tmp_path / "run.pt") > run_fit(6, tmp_path / "run.pt") == run_fit(6, None)


@pytest.mark.parametrize("first", [None, "QuasiNewton"])
def test_auto_resumes_within_step_and_from_quasi_newton(tmp_path, first):
    def run_fit(budget, path, optimizer=None):
        task = create_network_task()
        options = {"optimizer": optimizer, "max_iter": budget, "validation": task.loss, "history_size": 7}
        return secant.fit(task.model, task.loss, checkpoint=path, progress=False, **options)

    before, result = run_fit(153, tmp_path / "run.pt", first), run_fit(300, tmp_path / "run.pt")
    assert result.history["loss"][:154] == before.history["loss"]
    assert (type(result.optimizer), result.optimizer.history_size) == (secant.Auto, 7)
    assert result.loss < before.loss
    assert first or result.history["loss"] == run_fit(300, None).history["loss"]


def fit_with_warm_up(path, budget):
    task = create_network_task(width=2, seed=-SEED)  # the seed that the file was saved with
    options = {"adam_steps": 12, "adam_lr": 0.02, "validation": task.loss, "progress": False}
    return secant.fit(task.model, task.loss, max_iter=budget, checkpoint=path, **options)


def test_released_file_resumes_within_warm_up(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "checkpoints" / "warm_up_fit_version_1.pt", tmp_path)
    assert torch.load(path)["counts"][0] == 5
    assert fit_with_warm_up(path, 14).history["loss"][:13] == pytest.approx(
        fit_with_warm_up(None, 12).history["loss"], rel=1e-5
    )
