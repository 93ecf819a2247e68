"""`fit(bounds=)`."""

import pytest
import torch
from torch import nn

import secant


class Quadratic:
    """Without bounds the weights would go to (−1, 3), the bias to 5 and `extra` to −2."""

    def __init__(self):
        torch.manual_seed(0)
        self.model, self.extra = nn.Linear(2, 1).double(), torch.ones((), dtype=torch.float64, requires_grad=True)
        self.visited = []

    def compute_loss(self, batch=None):
        self.visited.append(point := torch.cat([self.model.weight[0], self.model.bias, self.extra[None]]))
        return (point - torch.tensor([-1, 3, 5, -2])).square().sum()

    def fit(self, *loader, **options):
        secant.fit(self.model, self.compute_loss, *loader, extra_params=[self.extra], progress=False, **options)
        self.compute_loss()
        return self.visited[-1].tolist()


@pytest.mark.parametrize("options", [{}, {"adam_steps": 5, "adam_lr": 1.0}, {"optimizer": "LBFGS"}], ids=str)
def test_bounds_pair_applies_to_all_parameters_in_every_evaluation(options):
    problem = Quadratic()
    assert problem.fit(bounds=(0.5, 4), **options) == pytest.approx([0.5, 3, 4, 0.5], abs=1e-5)
    assert all(point.min() >= 0.5 and point.max() <= 4 for point in problem.visited)


@pytest.mark.parametrize("loader", [(), ([None] * 10,)], ids=["full batch", "mini-batches"])
def test_bounds_dict_accepts_tensors_and_names(loader):
    problem = Quadratic()
    bounds = {"weight": (torch.tensor([0.0, 0.0]), None), problem.extra: (-1, -1)}
    assert problem.fit(*loader, bounds=bounds, max_iter=400) == pytest.approx(
        [0, 3, 5, -1], abs=0.05 if loader else 1e-5
    )


def test_resumed_run_uses_new_bounds(tmp_path):
    path = tmp_path / "run.pt"
    assert Quadratic().fit(checkpoint=path) == pytest.approx([-1, 3, 5, -2], abs=1e-5)
    assert Quadratic().fit(checkpoint=path, bounds={"bias": (None, 1)}) == pytest.approx([-1, 3, 1, -2], abs=1e-5)
    assert Quadratic().fit(checkpoint=path) == pytest.approx([-1, 3, 5, -2], abs=1e-5)


def test_best_weights_are_projected_onto_new_bounds(tmp_path):
    for bounds in (None, (2, 4)):
        problem = Quadratic()
        actual = problem.fit(checkpoint=tmp_path / "run.pt", validation=problem.compute_loss, bounds=bounds)
    assert actual == pytest.approx([2, 3, 4, 2], abs=1e-5)


@pytest.mark.parametrize("bounds", [{"wieght": (0, 1)}, {torch.ones(1): (0, 1)}, {"bias": (1, 0)}, (1, 0)])
def test_invalid_bounds_raise(bounds):
    with pytest.raises(ValueError, match="bound"):
        Quadratic().fit(bounds=bounds)


def test_bounds_with_optimizer_instance_raise():
    problem = Quadratic()
    with pytest.raises(TypeError, match="Pass bounds to its constructor"):
        problem.fit(optimizer=secant.LBFGS([*problem.model.parameters(), problem.extra]), bounds=(0, 1))
