"""`fit(resample=)`."""

import math

import pytest
import torch

import secant
from tests.helpers import create_network_task


class SampledRegression:
    """A regression on few points, which a network soon overfits. `draws` lists the points of each draw."""

    def __init__(self, count=12):
        self.task, self.count, self.draws, self.call_count = create_network_task(), count, [], 0
        self.task.x = None

    def resample(self):
        self.task.x = 2 * torch.rand(self.count, 2, dtype=torch.float64) - 1
        self.draws.append(self.task.x)

    def compute_loss(self):
        self.call_count += 1
        return self.task.loss()

    def fit(self, **options):
        return secant.fit(
            self.task.model, self.compute_loss, **{"resample": self.resample, "progress": False} | options
        )


@pytest.mark.parametrize("optimizer", ["Auto", "QuasiNewton"])
def test_resampling_solves_underdetermined_problem(optimizer):
    def compute_error(resampled):
        """Ten points at a time, for twenty unknowns that are all 1."""
        w, x = torch.zeros(20, dtype=torch.float64, requires_grad=True), torch.randn(10, 20, dtype=torch.float64)
        options = {"optimizer": optimizer, "target_loss": 1e-8, "progress": False}
        result = secant.fit(
            w, lambda: (x @ (w - 1)).square().mean(), resample=x.normal_ if resampled else None, **options
        )
        assert result.loss <= 1e-8
        return (w - 1).norm()

    assert compute_error(resampled=True) < 1e-3 < 1 < compute_error(resampled=False)


def test_resampling_period_grows_with_point_count():
    few, many = SampledRegression(12), SampledRegression(1000)
    for problem in (few, many):
        problem.fit(max_iter=300, optimizer="QuasiNewton")
    assert len(few.draws) > 2 * len(many.draws) > 4


@pytest.mark.parametrize(
    "termination",
    [
        {"max_iter": 27},
        {"max_eval": 40},
        {"target_loss": 1e-3},
        {"callback": lambda row: row["iteration"] == 60},
        {"max_iter": 90, "adam_steps": 70},
        {"max_iter": 90, "validation": lambda: 1.0},
    ],
    ids=lambda termination: "-".join(termination),
)
def test_reported_loss_uses_untrained_points(termination):
    problem, trained = SampledRegression(), []
    options = {"callback": lambda row: trained.append(problem.task.x)}
    result = problem.fit(**options | termination)
    assert result.loss == problem.task.compute_value() <= termination.get("target_loss", math.inf)
    assert all(points is not problem.task.x for points in trained)
    assert problem.call_count <= termination.get("max_eval", math.inf)


def test_run_stalls_when_new_points_give_similar_loss():
    w, sample = torch.zeros((), dtype=torch.float64, requires_grad=True), torch.empty(1000, dtype=torch.float64)
    result = secant.fit(w, lambda: (w - sample).square().mean(), resample=lambda: sample.normal_(3), progress=False)
    assert (result.status, w.item()) == ("stalled", pytest.approx(3, abs=0.2))
    assert result.history["fresh_loss"][-1] == result.loss
    assert result.evaluations < 150


def test_run_stalls_when_loss_on_new_points_stagnates():
    w, sample = torch.zeros((), dtype=torch.float64, requires_grad=True), torch.empty((), dtype=torch.float64)
    result = secant.fit(w, lambda: (w - sample).square(), resample=lambda: sample.add_(1), progress=False)
    assert (result.status, "stopped falling" in result.reason) == ("stalled", True)


def test_resampled_run_resumes_bit_for_bit(tmp_path):
    expected = SampledRegression().fit(max_iter=120)
    for budget in (50, 73, 120):
        result = SampledRegression().fit(max_iter=budget, checkpoint=tmp_path / "run.pt")
    assert (result.history["loss"], result.loss) == (expected.history["loss"], expected.loss)


def test_resample_with_mini_batch_optimizer_raises():
    with pytest.raises(ValueError, match="draw the points in loss_fn"):
        SampledRegression().fit(optimizer="OLBFGS")


def test_curriculum_that_raises_loss_is_not_stagnation():
    problem = SampledRegression(4)

    def increase_weight(row):
        problem.task.weight *= 30 if row["iteration"] % 100 == 55 else 1

    result = problem.fit(callback=increase_weight, max_iter=1300, optimizer="QuasiNewton", history_size=2)
    assert (result.status, len(problem.draws) > 110) == ("max_iter", True)
