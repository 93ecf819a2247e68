"""The result of `fit` is evaluated on the final objective."""

import pytest
import torch
from torch import nn

import secant
from tests.helpers import create_network_task


class Regression:
    def __init__(self, shift=0.0, **options):
        task = create_network_task(**options)
        self.model, self.x, self.call_count = task.model, task.x, 0
        self.model.register_buffer("shift", torch.tensor(shift))

    def compute_loss(self, x=None):
        x, self.call_count = self.x if x is None else x, self.call_count + 1
        return (self.model(x)[:, 0] - x[:, 0].sin() - self.model.shift).square().mean()

    def fit(self, *loader, **options):
        return secant.fit(self.model, self.compute_loss, *loader, progress=False, **options)

    def create_shift_callback(self, iteration):
        return lambda row: row["iteration"] == iteration and self.model.shift.add_(3)


@pytest.mark.parametrize("termination", [{"max_iter": 30}, {"max_iter": 35}, {"max_iter": 65}, {"patience": 2}])
def test_best_weights_follow_objective_changed_by_callback(termination):
    problem = Regression()
    options = {
        "validation": problem.compute_loss,
        "callback": problem.create_shift_callback(30),
        "target_loss": None,
        "max_iter": 70,
    }
    result = problem.fit(**options | termination)
    assert (problem.model.shift, result.loss) == (3, problem.compute_loss().item())
    assert result.loss < 0.1 or result.iterations < 60


def test_changed_validation_selects_among_later_candidates():
    problem, losses = Regression(), []

    def validation():  # from iteration 5 on, the loss of iteration 6 is the optimum
        return (
            abs(problem.compute_loss().item() - losses[min(5, len(losses) - 1)]) + 9
            if len(losses) > 5
            else problem.compute_loss()
        )

    result = problem.fit(
        optimizer="QuasiNewton",
        validation=validation,
        validate_every=1,
        callback=lambda row: losses.append(row["loss"]),
    )
    assert (result.status, result.best_iteration, result.loss) == ("early_stopping", 6, losses[5])


def test_random_validation_is_not_treated_as_change():
    results = []
    for callback in (None, lambda row: None):
        problem = Regression()
        results.append(problem.fit(validation=lambda: torch.rand(()), validate_every=1, patience=7, callback=callback))
    assert len({(result.status, result.iterations, result.best_iteration) for result in results}) == 1


@pytest.mark.parametrize("termination", ["callback", "max_eval"])
def test_result_reflects_change_in_last_iteration(termination):
    problem = Regression()

    def callback(row):
        problem.model.shift += 1
        return termination == "callback"

    result = problem.fit(callback=callback, max_eval=20)
    assert problem.call_count <= 20
    assert (result.status, result.loss) == (termination, problem.compute_loss().item())


@pytest.mark.parametrize("budget", [20, 60])
def test_resuming_on_other_data_revalidates_best_weights(tmp_path, budget):
    for scale, iterations in ((1, 20), (3, budget)):
        problem = Regression()
        problem.x *= scale
        result = problem.fit(validation=problem.compute_loss, max_iter=iterations, checkpoint=tmp_path / "run.pt")
    assert result.best_iteration >= budget - 20
    assert result.loss == problem.compute_loss().item()
    assert result.loss < 0.02 or budget == 20


@pytest.mark.parametrize("form", ["batches", "iterator", "dropout"])
def test_resuming_on_other_data_rechecks_target_loss(tmp_path, form):
    for scale in (1, 4):
        problem = Regression(extra=lambda: nn.Dropout(1e-4 * (form == "dropout")))
        problem.x *= scale
        loader = {"batches": [problem.x.split(16)], "iterator": [iter(problem.x.split(16) * 900)]}.get(form, [])
        result = problem.fit(*loader, target_loss=4e-3, checkpoint=tmp_path / "run.pt")
    problem.model.eval()
    assert result.status == "target_loss"
    assert problem.compute_loss() < 1.2e-2


def test_mini_batch_callback_corrects_result_without_affecting_history():
    plain, with_callback, changed = Regression(), Regression(), Regression()
    expected = plain.fit(plain.x.split(16), epochs=10)
    assert with_callback.fit(with_callback.x.split(16), epochs=10, callback=lambda row: None).history[
        "loss"
    ] == pytest.approx(expected.history["loss"], nan_ok=True)
    result = changed.fit(changed.x.split(16), epochs=10, callback=changed.create_shift_callback(39))
    assert result.loss == pytest.approx(changed.compute_loss().item())


def test_nondeterministic_sum_is_not_treated_as_change():
    counts = []
    for callback in (None, lambda row: None):
        generator = torch.Generator().manual_seed(1)
        x, w = torch.randn(512, 10, generator=generator), torch.zeros(10, requires_grad=True)

        def loss_fn(x=x, w=w, generator=generator):
            return nn.functional.softplus(x[torch.randperm(512, generator=generator)] @ w).mean()

        options = {"optimizer": "QuasiNewton", "max_eval": 500, "progress": False}
        counts.append(secant.fit(w, loss_fn, callback=callback, **options).evaluations)
    assert counts[1] == counts[0] + 1
