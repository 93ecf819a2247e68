"""Curve fits are independent of their units, need few evaluations, and reach the best minimum from ordinary starts."""

import numpy as np
import pytest
import torch
from torch import nn

import secant
from tests.helpers import SEED

with_both_optimizers = pytest.mark.parametrize("optimizer", ["Auto", "GaussNewton"])
TIMES = torch.linspace(0, 8, 40, dtype=torch.float64)


def fit_curve(compute_residuals, start, optimizer="Auto", dtype=torch.float64):
    parameters = torch.tensor(start, dtype=dtype, requires_grad=True)
    options = {"optimizer": optimizer, "progress": False}
    result = secant.fit([parameters], lambda: compute_residuals(parameters).square().mean(), **options)
    return parameters.detach(), result


@with_both_optimizers
def test_iterates_do_not_depend_on_units(optimizer):
    """Powers of two scale every operation exactly."""
    targets = 3 * (-TIMES / 4).exp() * (2 * TIMES + 0.5).cos() + 0.05 * torch.randn_like(TIMES)

    def fit_in_units(exponents, residual_unit):
        units = 2 ** torch.tensor(exponents, dtype=torch.float64)

        def compute_residuals(parameters):
            amplitude, lifetime, frequency, phase = parameters * units
            return (amplitude * (-TIMES / lifetime).exp() * (frequency * TIMES + phase).cos() - targets) / residual_unit

        found, result = fit_curve(compute_residuals, (torch.tensor([1, 2, 1.8, 0]) / units).tolist(), optimizer)
        assert result.status == "converged"
        return found * units, result.evaluations

    expected, evaluation_count = fit_in_units([0, 0, 0, 0], 1.0)
    assert evaluation_count < 60
    torch.testing.assert_close(fit_in_units([-40, 30, -25, 9], 2.0**-35), (expected, evaluation_count))


@with_both_optimizers
@pytest.mark.parametrize("interval", [0.5, 60, 86400])
def test_linear_layer_fits_line_over_timestamps(optimizer, interval):
    seconds = interval * torch.arange(50, dtype=torch.float64)[:, None]
    targets = 20 + seconds / seconds.max() + 0.01 * torch.randn_like(seconds)
    model = nn.Linear(1, 1).double()
    result = secant.fit(
        model, lambda: (model(1.8e9 + seconds) - targets).square().mean(), optimizer=optimizer, progress=False
    )
    assert model.weight.item() == pytest.approx(np.polyfit(seconds[:, 0], targets[:, 0], 1)[0], rel=1e-3, abs=0)
    assert result.status == "converged"
    assert result.evaluations < 100


@with_both_optimizers
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("expected", [[0, 3, 0], [0, 0, 0.7], [0, 0, 0]])
def test_exact_data_with_zero_coefficients_converges(optimizer, dtype, expected):
    design = torch.vander(TIMES / 4, 3, increasing=True).to(dtype)
    targets = design @ torch.tensor(expected, dtype=dtype)
    found, result = fit_curve(lambda p: design @ p - targets, [1, 2, 1], optimizer, dtype)
    assert found.tolist() == pytest.approx(expected, abs=100 * torch.finfo(dtype).eps)
    assert result.status == "converged"
    assert result.evaluations < 100


@with_both_optimizers
@pytest.mark.parametrize("amplitude", [200, 1e5])
def test_logistic_curve_from_ones_avoids_plateau(optimizer, amplitude):
    targets = amplitude * ((1.2 * (TIMES - 5)).sigmoid() + 0.002 * torch.randn_like(TIMES))
    found, result = fit_curve(lambda p: p[0] * (p[1] * (TIMES - p[2])).sigmoid() - targets, [1, 1, 1], optimizer)
    assert found.tolist() == pytest.approx([amplitude, 1.2, 5], rel=0.05)
    assert result.status == "converged"


def test_overlapping_peaks_in_matrix_separate():
    def compute_spectrum(peaks):
        return (peaks[:, 0] * (-(((TIMES[:, None] - peaks[:, 1]) / peaks[:, 2]) ** 2)).exp()).sum(1)

    targets = compute_spectrum(torch.tensor([[1, 3, 1.2], [3, 5.5, 0.7]]))
    _, result = fit_curve(lambda peaks: compute_spectrum(peaks) - targets, [[1, 3.9, 1.4], [1, 4.1, 1.4]])
    assert result.loss < 1e-20


@with_both_optimizers
@pytest.mark.parametrize("offset", [0, 1e-30, 1e-9])
def test_negligible_initial_value_does_not_freeze_parameter(optimizer, offset):
    targets = 2 * (-TIMES / 3).exp() - 5
    found, _ = fit_curve(lambda p: p[0] * (-TIMES / p[1]).exp() + p[2] - targets, [1, 2, offset], optimizer)
    assert found.tolist() == pytest.approx([2, 3, -5])


@pytest.mark.parametrize("amplitude", [-0.9, -0.007, 1e-4])
def test_rate_from_zero_does_not_diverge_under_wrong_amplitude(amplitude):
    times = TIMES / 8
    found, _ = fit_curve(lambda p: p[0] * ((1 + p[1]) * times).exp() + p[2] - (3 * times).exp(), [amplitude, 0, 0.5])
    assert found.tolist() == pytest.approx([1, 2, 0], abs=1e-6)


@with_both_optimizers
def test_masked_parameter_of_curve_does_not_move(optimizer):
    generator = torch.Generator().manual_seed(SEED)
    targets = 2 * (-TIMES / 3).exp() + 0.01 * torch.randn(40, generator=generator)
    parameters = torch.tensor([1, 0.1, 2], dtype=torch.float64, requires_grad=True)
    parameters.register_hook(lambda gradient: gradient * torch.tensor([1, 0, 1]))

    def compute_loss():
        return (parameters[0] * (-TIMES / parameters[2]).exp() + parameters[1] - targets).square().mean()

    assert secant.fit([parameters], compute_loss, optimizer=optimizer, progress=False).loss < 0.01
    assert parameters[1].item() == 0.1


@pytest.mark.parametrize("optimizer", ["Auto", "GaussNewton"])
@pytest.mark.parametrize("compute_norm", [torch.norm, lambda p: p.square().sum().sqrt()], ids=["norm", "sqrt"])
def test_the_kink_of_a_norm_is_not_reported_as_a_minimum(optimizer, compute_norm):
    times = torch.linspace(0, 4, 40, dtype=torch.float64)
    p = torch.full((2,), 1e-20, dtype=torch.float64, requires_grad=True)

    def compute_loss():
        return (p[0] * times + p[1] - 2 * times - 1).square().sum() + 0.1 * compute_norm(p)

    result = secant.fit([p], compute_loss, optimizer=optimizer, progress=False)
    assert result.loss < 0.23 or (optimizer == "GaussNewton" and result.status != "converged")
