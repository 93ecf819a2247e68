"""Checkpoints of released formats keep loading. The files are never written again."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch

import secant
from secant.checkpoint.format import pack_run, read_header, unpack_run
from secant.linalg.parameters import FlatParameters
from tests.helpers import Task, compute_rosenbrock, create_function_task, save_and_load

RUNS = [
    pytest.param(run, id=f"{path.stem}-{name}")
    for path in sorted(Path(__file__).parent.glob("version_*.pt"))
    for name, run in torch.load(path, weights_only=True).items()
]


@pytest.mark.parametrize("run", RUNS)
def test_released_checkpoint_resumes(run):
    task = create_function_task(compute_rosenbrock, run["weights"].tolist())
    optimizer = getattr(secant, run["method"])(task.params)
    optimizer.load_state_dict(run["optimizer"])
    assert optimizer.report.iterations == run.get("iterations", 15)
    # Format 3 had another scaling for the paper's mini-batch methods, so their recorded steps no longer apply.
    is_rescaled = read_header(run["optimizer"]["state"]).get("session", {}).get("solver", {}).get("limit")
    initial_loss = task.compute_value()
    optimizer.step(task)
    torch.testing.assert_close(task.visited[0], run["next_trial"])
    if run["method"] in ("Auto", "GaussNewton"):  # the recorded step of this curve fit had another metric
        assert task.compute_value() < initial_loss
    elif "next_weights" in run and not is_rescaled:
        torch.testing.assert_close(task.get_position(), run["next_weights"])


def create_robust_regression(x):
    model = torch.nn.Sequential(torch.nn.Linear(30, 12), torch.nn.Tanh(), torch.nn.Linear(12, 2)).double()
    return model, Task(model.parameters(), lambda: (model(x[:, 2:]) - x[:, :2]).cosh().log().mean())


@pytest.mark.parametrize("method", ["Auto", "OnlineQuasiNewton", "OLMoSR1"])
def test_released_checkpoint_restores_the_state_of_each_layer(method):
    saved = torch.load(Path(__file__).parent / "network_version_4.pt", weights_only=True)
    (model, task), run = create_robust_regression(saved["x"]), saved[method]
    model.load_state_dict(run["model"])
    (optimizer := getattr(secant, method)(task.params)).load_state_dict(run["optimizer"])
    optimizer.step(task)
    torch.testing.assert_close(task.get_position(), run["next_weights"])


def fit_with_batches(path, epochs):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(2, 3).double(), torch.linspace(-1, 1, 16, dtype=torch.float64).view(8, 2)

    def loss_fn(batch=x):
        return (model(batch) - batch[:, :1].square()).square().mean()

    return secant.fit(model, loss_fn, x.split(3), epochs=epochs, validation=loss_fn, checkpoint=path, progress=False)


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("fit_*.pt")), ids=lambda path: path.stem)
def test_released_file_of_fit_resumes(path, tmp_path):
    saved = torch.load(path, weights_only=True)["history"]["loss"].tolist()
    result = fit_with_batches(shutil.copy(path, tmp_path), epochs=5)
    assert (result.iterations, result.optimizer.report.iterations, result.history["loss"][1:10]) == (15, 15, saved[1:])
    assert result.history["validation"][15] < result.history["validation"][9]


@pytest.mark.parametrize("method", ["QuasiNewton", "LSR1N", "Auto", "GaussNewton", "OnlineQuasiNewton"])
def test_pickle_that_names_earlier_modules_resumes(method):
    result = pickle.loads((Path(__file__).parent / "results_version_5.pickle").read_bytes())[method]
    assert (type(result.optimizer), type(result.status)) == (getattr(secant, method), secant.Status)
    (weights,), iteration_count = result.optimizer.get_parameters(), result.optimizer.report.iterations
    result.optimizer.step(Task([weights], lambda: compute_rosenbrock(weights + 0.1)))  # GaussNewton had converged
    assert result.optimizer.report.iterations == iteration_count + 1 > 1


def test_solver_may_store_any_tensors():
    with torch.no_grad():
        parameters = FlatParameters([torch.zeros(shape, requires_grad=True) for shape in ((2, 3), (4,))])
    state = {
        "vectors": list(torch.randn(20, 10)),
        "mask": torch.rand(10) < 0.5,
        "matrix": torch.randn(3, 3, dtype=torch.float64),
        "memories": [{"rows": torch.randn(4, 10), "count": count} for count in (4, 3)],
    }
    packed = save_and_load(pack_run({"session": state}, parameters))
    restored = unpack_run(read_header(dict(enumerate(packed))), packed, parameters)["session"]
    for memory, expected in zip(restored.pop("memories"), state.pop("memories"), strict=True):
        rows = torch.cat([part.flatten(1) for part in memory["rows"]], 1)
        assert torch.equal(rows[: memory["count"]], expected["rows"][: expected["count"]])
    torch.testing.assert_close(restored, state, rtol=0, atol=0)
