"""`scipy_method` with bounds, its inverse Hessian, and BoTorch."""

import pickle

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, minimize, nnls, rosen, rosen_der, rosen_hess

import secant


def run_minimize(fun, x0, **options):
    return minimize(fun, x0, method=secant.scipy_method(), **options)


@pytest.mark.parametrize("form", [list, np.array, lambda pairs: Bounds(*zip(*pairs, strict=True))])
@pytest.mark.parametrize("jac", [rosen_der, None])
def test_evaluations_stay_within_bounds(form, jac):
    pairs = [(-np.inf, 0.5), (0.3, 0.3), (0.1, 0.1 + 1e-9), (-2, 2)]
    low, high = np.array(pairs).T

    def fun(x):
        assert ((low <= x) & (x <= high)).all()
        return rosen(x)

    result = run_minimize(fun, [3, 3, 3, 3], jac=jac, bounds=form(pairs))
    assert result.success
    np.testing.assert_allclose(result.x, [0.5, 0.3, 0.1, 0.01], atol=1e-7)
    np.testing.assert_allclose(result.jac[0], rosen_der(result.x)[0], rtol=1e-6)
    assert run_minimize(fun, [3, 3, 3, 3], jac=jac, bounds=form(pairs), tol=1e-5).success


@pytest.mark.parametrize("size", [20, 150])
def test_non_negative_least_squares(size):
    generator = np.random.default_rng(0)
    a, b = generator.normal(size=(3 * size, size)), generator.normal(size=3 * size)
    result = run_minimize(
        lambda x: ((r := a @ x - b) @ r, 2 * r @ a), np.ones(size), jac=True, bounds=[(0, None)] * size
    )
    assert result.success
    np.testing.assert_allclose(result.x, nnls(a, b)[0], atol=1e-6)


@pytest.mark.parametrize("start", [900.0, 1e-5, -1])
def test_bound_near_a_pole_is_handled(start):
    result = run_minimize(lambda x: (x[0] + 4 / x[0], 1 - 4 / x**2), [start], jac=True, bounds=[(1e-10, None)])
    assert (result.success, result.x[0]) == (True, pytest.approx(2))


@pytest.mark.parametrize("bounds", [Bounds(1, 3), Bounds(1, 1)])
def test_all_bounds_active_succeeds(bounds):
    result = run_minimize(lambda x: x.sum(), [2, 2], bounds=bounds)
    assert (result.success, result.x.tolist(), result.hess_inv.todense().any()) == (True, [1, 1], False)


@pytest.mark.parametrize("bounds", [[(1, 0)] * 3, [(np.nan, 1)] * 3, [(0, 1)] * 2, [0, 1, 2]])
def test_invalid_bounds_raise(bounds):
    with pytest.raises(ValueError, match="bounds"):
        run_minimize(rosen, [0, 0, 0], bounds=bounds)


@pytest.mark.parametrize("jac", [rosen_der, None])
@pytest.mark.parametrize("options", [{}, {"gtol": 1e-3}])
def test_hess_inv_matches_the_exact_inverse(jac, options):
    result = run_minimize(lambda x: rosen(x) + 3, np.zeros(4), jac=jac, options=options)
    expected, actual = np.linalg.inv(rosen_hess(result.x)), result.hess_inv
    for matrix in (actual.todense(), actual @ np.eye(4), np.eye(4) @ actual, 2 * actual / 2, actual[:], actual):
        np.testing.assert_allclose(matrix, expected, rtol=1e-3)
    np.testing.assert_allclose(np.diag(pickle.loads(pickle.dumps(result)).hess_inv), np.diag(expected), rtol=1e-3)


@pytest.mark.parametrize("min_value", [0, 1])
@pytest.mark.parametrize(
    ("centre", "unit", "high"), [(1, 1, None), (1, 1, 1 + 1e-7), (1e6, 1, None), (1e-6, 1e-6, 2e-6)]
)
def test_hess_inv_of_many_variables_is_an_operator(centre, unit, high, min_value):
    scales = np.linspace(1, 5, 600)

    def fun(x):
        displacement = (x - centre) / unit
        return scales @ (2 * np.sinh(displacement / 2) ** 2 + min_value), scales * np.sinh(displacement) / unit

    result = run_minimize(fun, np.full(600, float(centre)), jac=True, bounds=[(None, high)])
    np.testing.assert_allclose(result.hess_inv @ scales, unit**2, rtol=1e-4)
    assert not (result.hess_inv @ np.zeros(600)).any()


@pytest.mark.parametrize("bounds", [lambda: zip([0] * 3, [1e308] * 3, strict=True), lambda: [(-1e308, 1e308)]])
def test_bounds_may_be_an_iterator_or_huge(bounds):
    np.testing.assert_allclose(run_minimize(rosen, [0.5] * 3, jac=rosen_der, bounds=bounds()).x, 1)


def test_hess_inv_is_not_measured_on_a_changed_function():
    scale = [1.0]
    confirmed, unconfirmed = (run_minimize(lambda x: scale[0] * (1 + x @ x), [1.0], tol=tol) for tol in (None, 1e-3))
    scale[0] = 5.0
    assert confirmed.hess_inv[0, 0] == pytest.approx(0.5, rel=1e-3)
    with pytest.raises(RuntimeError, match="has changed"):
        unconfirmed.hess_inv.todense()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the packages' own imports
def test_documented_botorch_call_uses_the_method_for_two_outputs():
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    x, results = torch.rand(12, 2, dtype=torch.float64), []
    model = SingleTaskGP(x, (3 * x).sin())
    mll = ExactMarginalLogLikelihood(model.likelihood, model)

    def run_method(*args, **kwargs):
        results.append(secant.scipy_method()(*args, **kwargs))
        return results[-1]

    fit_gpytorch_mll(mll, closure_kwargs={}, optimizer_kwargs={"method": run_method})
    assert -mll.train()(model(*model.train_inputs), model.train_targets).sum().item() == pytest.approx(results[-1].fun)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_botorch_fits_a_gaussian_process():
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    x = torch.rand(30, 3, dtype=torch.float64)

    def fit_likelihood(**options):
        model = SingleTaskGP(
            x, torch.sin(5 * x[:, :1]) + x[:, 1:2]
        )  # without noise, so the lower bound of the noise is active
        mll = fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), optimizer_kwargs=options).train()
        assert model.likelihood.noise >= 1e-4 - 1e-11
        return mll(model(x), model.train_targets).item()

    best = fit_likelihood(method=secant.scipy_method())
    assert best >= fit_likelihood() - 1e-6
    assert best > fit_likelihood(method=secant.scipy_method(), options={"maxiter": 2})  # BoTorch must not raise


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("jac", [True, None])
def test_not_psd_error_rejects_the_trial_point(jac):
    from gpytorch.utils.errors import NotPSDError

    rejected_points = []

    def fun(x):
        if x[0] <= 0:
            rejected_points.append(x)
            raise NotPSDError("Matrix not positive definite after repeatedly adding jitter up to 1.0e-06.")
        value = np.log(x[0]) + 4e-4 / x[0]
        return (value, 1 / x - 4e-4 / x**2) if jac else value

    result = run_minimize(fun, [0.3], jac=jac, options={"lr": 10})
    assert (result.success, result.x[0], bool(rejected_points)) == (True, pytest.approx(4e-4, rel=1e-5), True)
