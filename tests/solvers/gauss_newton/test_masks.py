"""An entry whose gradient the user masks never moves."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import secant
from tests.helpers import SEED, Task


class MaskedRegression(Task):
    """A small network. `apply_mask` masks half of the entries of its middle weight."""

    def __init__(self, weight_decay=0.0):
        torch.manual_seed(SEED)
        self.model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 1)).double()
        self.weight, inputs = self.model[2].weight, torch.linspace(-1, 1, 40, dtype=torch.float64)[:, None]
        self.mask, self.masks_grad = torch.randperm(48).view(6, 8) < 24, False

        def compute_loss():
            loss = (self.model(inputs) - (3 * inputs).sin()).square().mean()
            return loss + weight_decay * self.weight.square().sum() if weight_decay else loss

        super().__init__(self.model.parameters(), compute_loss)

    def __call__(self):
        loss = super().__call__()
        if self.masks_grad:
            self.weight.grad.mul_(self.mask)
        return loss

    def apply_mask(self, kind):
        if kind == "prune":
            prune.custom_from_mask(self.model[2], "weight", self.mask)
        elif kind == "product":
            self.weight.detach().mul_(self.mask)
            product = nn.Module()
            product.forward = lambda weight: weight * self.mask
            parametrize.register_parametrization(self.model[2], "weight", product)
        elif kind == "hook":
            self.weight.register_hook(lambda gradient: gradient * self.mask)
        else:
            self.masks_grad = True

    def assert_trains_with_mask(self, optimizer, kind, step_count):
        self.apply_mask(kind)
        expected, initial_loss = self.weight.detach()[~self.mask], self.compute_value()
        assert self.train(optimizer, step_count)[-1] < initial_loss
        assert torch.equal(self.weight[~self.mask], expected)


@pytest.mark.parametrize("kind", ["prune", "product", "hook", "grad"])
@pytest.mark.parametrize("unmasked_step_count", [0, 12, 60])
def test_auto_never_moves_masked_entries(kind, unmasked_step_count):
    task = MaskedRegression()
    task.train(optimizer := secant.Auto(task.params, history_size=5), unmasked_step_count)
    task.assert_trains_with_mask(optimizer, kind, 70)


@pytest.mark.parametrize("kind", ["prune", "product", "hook"])
@pytest.mark.parametrize("unmasked_step_count", [0, 4])
def test_gauss_newton_never_moves_masked_entries(kind, unmasked_step_count):
    task = MaskedRegression()
    task.train(optimizer := secant.GaussNewton(task.params), unmasked_step_count)
    task.assert_trains_with_mask(optimizer, kind, 6)


@pytest.mark.parametrize("kind", ["product", "hook", "grad"])
def test_weight_decay_does_not_move_masked_entries(kind):
    task = MaskedRegression(weight_decay=1e-9)
    task.assert_trains_with_mask(secant.Auto(task.params), kind, 80)


@pytest.mark.parametrize("method", [secant.QuasiNewton, secant.LSR1N, secant.LBFGS])
def test_quasi_newton_memory_does_not_move_entries_masked_mid_run(method):
    task = MaskedRegression()
    task.train(optimizer := method(task.params), 30)
    task.assert_trains_with_mask(optimizer, "hook", 10)
