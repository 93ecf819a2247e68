import math
import sys

import numpy as np
import pytest
import torch
from scipy.optimize import LinearConstraint, OptimizeWarning, basinhopping, minimize, rosen, rosen_der

import secant
from secant.optimizers.quasi_newton import FULL_BATCH_BY_NAME

START = [-1.2, 1.0, 0.0]


def run_minimize(fun=rosen, x0=START, name="QuasiNewton", **options):
    return minimize(fun, x0, method=secant.scipy_method(name), **{"jac": rosen_der} | options)


@pytest.mark.parametrize("name", FULL_BATCH_BY_NAME)
@pytest.mark.parametrize("jac", ["callable", True, None])
def test_each_form_of_jac_gives_a_complete_result(name, jac):
    calls = []

    def fun(x, shift):
        calls.append(x)
        return (rosen(x - shift) + 5, rosen_der(x - shift)) if jac is True else rosen(x - shift) + 5

    result = run_minimize(
        fun, name=name, args=(0.5,), jac=(lambda x, shift: rosen_der(x - shift)) if jac == "callable" else jac
    )
    assert (result.success, result.status, type(result.message)) == (True, 0, str)
    np.testing.assert_allclose(result.x, 1.5, atol=1e-5)
    np.testing.assert_allclose(result.jac, rosen_der(result.x - 0.5), atol=1e-6)
    assert result.fun == rosen(result.x - 0.5) + 5
    assert 0 < result.nit < result.njev <= result.nfev
    assert len(calls) == result.nfev or (jac is True and len(calls) < result.nfev)  # SciPy caches the last call
    assert calls[0].tolist() == START


@pytest.mark.parametrize("jac", [rosen_der, None])
@pytest.mark.parametrize("x0", [[-1.2, 1], [0, 0], [1e-12, 1], [2, 1e-200], [1e-9, 1e-9], [1e3, -1e3], [0.5] * 20])
def test_zero_minimum_succeeds_from_any_start(x0, jac):
    result = run_minimize(x0=x0, jac=jac)
    assert result.success or (jac is None and x0[1] == 1e-200)  # finite differences may not confirm that run
    np.testing.assert_allclose(result.x, 1, atol=1e-5)


def test_variables_may_lie_orders_of_magnitude_apart():
    units = np.array([1e-7, 1.0, 1e6])
    result = run_minimize(
        lambda x: rosen(x / units), units * [-1.2, 1, 0.5], jac=lambda x: rosen_der(x / units) / units
    )
    np.testing.assert_allclose(result.x, units, rtol=1e-7)
    assert result.nfev < 200


@pytest.mark.parametrize("first_unit", [1, 1e-9, 1e6])
def test_variables_of_a_random_start_share_a_unit(first_unit):
    units, start = np.r_[first_unit, np.ones(199)], np.random.default_rng(0).normal(size=200)
    result = run_minimize(
        lambda x: np.cosh(x / units - 1).sum(), units * start, jac=lambda x: np.sinh(x / units - 1) / units
    )
    np.testing.assert_allclose(result.x, units, rtol=1e-6)
    assert result.nit < 100


def test_confirmation_takes_few_evaluations():
    counts = []
    result = run_minimize(
        lambda x: np.cosh(x - 1).sum() + x @ x,
        jac=lambda x: np.sinh(x - 1) + 2 * x,
        callback=lambda intermediate_result: counts.append(intermediate_result.nfev),
    )
    assert result.success
    assert result.nfev - counts[-1] < 25


def test_auto_is_quasi_newton():
    assert run_minimize(name="Auto").nfev == run_minimize().nfev


def test_tensor_gradient_and_falsy_callback_are_accepted():
    class Path(list):
        __call__ = list.append

    result = run_minimize(jac=lambda x: torch.from_numpy(rosen_der(x)), callback=(path := Path()))
    assert (result.success, len(path)) == (True, result.nit)


def test_tolerances_and_budgets():
    coarse = run_minimize(tol=1e-2)
    assert coarse.success
    assert 1e-8 < np.abs(coarse.jac).max() <= 1e-2
    assert run_minimize(tol=1e-2, options={"gtol": 1e-7}).nit > coarse.nit
    for option, count, budget in [("maxiter", "nit", 0), ("maxiter", "nit", 7), ("maxfun", "nfev", 9)]:
        result = run_minimize(options={option: budget})
        assert (result.success, result.status, result[count], result.fun) == (False, 1, budget, rosen(result.x))
    assert run_minimize(jac=None, options={"maxfun": 50}).nfev == 50


def test_message_gives_the_value_and_its_tolerance():
    result = run_minimize(tol=1e-2)
    assert f"= {np.abs(result.jac).max():.2g} <= gtol = 0.01" in result.message
    assert "maxiter = 7" in run_minimize(options={"maxiter": 7}).message


def test_both_forms_of_callback_and_stop_iteration():
    points, values = [], []

    def stop_at_five(intermediate_result):
        values.append(intermediate_result.fun)
        if len(values) == 5:
            raise StopIteration

    assert run_minimize(callback=points.append).nit == len(points)
    result = run_minimize(callback=stop_at_five)
    assert (result.status, result.success, result.nit, result.fun) == (99, False, 5, values[-1])
    assert values == [rosen(x) for x in points[:5]]


def test_kink_and_wrong_gradient_report_a_stall():
    assert (
        run_minimize(
            lambda x: np.abs(x - 0.3).sum() + x.sum() / 2 + 9, jac=lambda x: np.where(x > 0.3, 1.5, -0.5)
        ).status
        == 2
    )
    assert run_minimize(jac=lambda x: -rosen_der(x)).status == 2


def test_function_may_return_nan_and_overwrite_its_argument():
    def compute_barrier(x):
        value = (100 * x - np.log(x)).sum() if (x > 0).all() else np.nan
        x[:] = 7
        return np.array([value])

    np.testing.assert_allclose(run_minimize(compute_barrier, [3, 1], jac=None).x, 0.01, rtol=1e-6)


def test_basinhopping_accepts_the_method():
    local = {"method": secant.scipy_method("LMoSR1"), "tol": 1e-5}
    result = basinhopping(
        lambda x: (x[0] ** 2 - 1) ** 2 + x[0] / 4, [1.0], 8, stepsize=2, minimizer_kwargs=local, seed=0
    )
    assert result.x[0] == pytest.approx(-1.03, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraints": {"type": "eq", "fun": sum}}, "no other constraints"),
        ({"constraints": LinearConstraint(np.eye(3), 0, 1)}, "no other constraints"),
        ({"name": "OLSR1"}, "one of QuasiNewton"),
        ({"fun": lambda x: x}, "scalar"),
        ({"fun": lambda x: None}, "scalar, but returned None"),
        ({"fun": lambda x: (rosen(x), rosen_der(x)), "jac": None}, "jac=True"),
        ({"x0": [np.inf, 0, 0]}, "finite"),
        ({"jac": lambda x: x[:2]}, "3 numbers"),
        ({"tol": -1}, "tol"),
        ({"options": {"memory": "disk"}}, "memory"),
    ],
)
def test_invalid_argument_raises(options, message):
    with pytest.raises(ValueError, match=message):
        run_minimize(**options)


def test_unused_arguments_warn():
    with pytest.warns(OptimizeWarning, match="maxls"):
        run_minimize(options={"maxls": 9})
    with pytest.warns(RuntimeWarning, match="Hessian"):
        run_minimize(hess=np.diag)


@pytest.mark.parametrize(
    ("fun", "x0", "minimum"),
    [
        (lambda x: ((x - 1) ** 2).sum(), [1e-16, 1e-16], 1),
        (lambda x: 1e10 + ((x - 1) ** 2).sum(), [0, 0], 1),
        (lambda x: ((x - 1e12) ** 2).sum(), [1, 1], 1e12),
        (lambda x: np.float32(100 + ((x - 1) ** 2).sum()), [0, 0], 1),
    ],
)
def test_differences_that_round_to_zero_use_a_longer_step(fun, x0, minimum):
    np.testing.assert_allclose(run_minimize(fun, x0, jac=None).x, minimum, rtol=0.02)


@pytest.mark.parametrize("jac", [rosen_der, None])
@pytest.mark.parametrize("x0", [[1e-100, 0], [1e-30, 1e-30], [1e8, 1e8], [-1e12, 1], [1e-100] + [0] * 59])
def test_success_implies_a_minimum_for_any_magnitude_of_x0(x0, jac):
    result = run_minimize(x0=x0, jac=jac, options={"maxiter": 300 if jac or len(x0) == 2 else 10})
    assert result.fun < 1e-8 or not result.success
    assert result.success or max(map(abs, x0)) > 1 or len(x0) > 2


@pytest.mark.parametrize("has_gradient", [True, False])
@pytest.mark.parametrize("distance", [0.5, 1.6])
@pytest.mark.parametrize("offset", [0, 2020, 2_460_000, 1.7e9])
def test_peak_is_found_at_any_offset(offset, distance, has_gradient):
    days = np.linspace(-5, 5, 50)
    observed = np.exp(-((days - distance) ** 2))

    def fun(t):
        peak = np.exp(-((displacement := days - (t - offset)) ** 2))
        value = ((peak - observed) ** 2).sum()
        return (value, 4 * (peak - observed) @ (peak * displacement)) if has_gradient else value

    result = run_minimize(fun, [offset], jac=has_gradient)
    assert (result.success, result.x[0] - offset) == (True, pytest.approx(distance, abs=1e-4))


@pytest.mark.parametrize(
    "fun", [lambda x: x[0] - 0.001 * np.log(abs(x[0])), lambda x: x[0], lambda x: -np.log1p(x[0] ** 2)]
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_unbounded_function_does_not_succeed(fun):
    result = run_minimize(fun, [3.0], jac=None, options={"maxiter": 400})
    assert np.isfinite(result.x).all()
    assert not result.success or result.x[0] == pytest.approx(0.001)


def test_run_restarts_from_a_saddle_point():
    result = run_minimize(lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2, [1.0, 0.0], jac=None)
    assert (result.success, abs(result.x[1])) == (True, pytest.approx(1))


@pytest.mark.parametrize("undefined", [math.inf, math.nan])
def test_non_finite_start_returns_status_3(undefined):
    def fun(x):
        return undefined if x[0] < 0 else (x[0] - 0.1) ** 2 + math.cos(5 * x[1])

    result = run_minimize(fun, [-1.0, 1.0], jac=None)
    assert (result.success, result.status, result.x.tolist()) == (False, 3, [-1, 1])
    assert basinhopping(fun, [1.0, 1.0], 8, seed=0, minimizer_kwargs={"method": secant.scipy_method()}).fun < -0.999


def test_maxcor_and_ftol_are_applied():
    start = np.linspace(-1, 1, 6)
    short, same, default = (
        run_minimize(x0=start, options=o | {"maxiter": 25}).fun for o in ({"maxcor": 2}, {"history_size": 2}, {})
    )
    assert short == same != default
    coarse, fine = (
        run_minimize(lambda x: (x**4).sum(), jac=lambda x: 4 * x**3, options={"ftol": f}) for f in (1e-4, 1e-12)
    )
    assert coarse.success
    assert fine.fun < 1e-11 < coarse.fun < 1e-3


@pytest.mark.parametrize(
    ("fun", "x0", "min_value"),
    [
        (lambda x: (x[0] + x[1] - 1) ** 2, [3, 1], 0),
        (lambda x: np.maximum(x, 0).sum() ** 2, [3, 1], 0),
        (lambda x: (x**4).sum(), [1, 2], 0),
        (lambda x: 1e9 + rosen(x), [-1.2, 1], 1e9),
    ],
    ids=["valley", "hinge", "quartic", "offset"],
)
def test_singular_minimum_succeeds(fun, x0, min_value):
    result = run_minimize(fun, x0, jac=None)
    assert (result.success, result.fun) == (True, pytest.approx(min_value, abs=1e-20, rel=1e-12))
    assert result.nit < 1300


@pytest.mark.parametrize("level", [0, 1])
def test_start_on_a_plateau_does_not_succeed(level):
    assert not run_minimize(lambda x: level - np.exp(-x @ x), [100, 100], jac=lambda x: 2 * x * np.exp(-x @ x)).success


def test_trial_outside_the_domain_of_a_math_function_is_rejected():
    result = run_minimize(lambda x: (math.atanh(x[0]) - 3) ** 2, [0.5], jac=None)
    assert result.x[0] == pytest.approx(math.tanh(3))


@pytest.mark.parametrize("remaining_calls", [1, 2, 10])
def test_persistent_value_error_propagates(remaining_calls):
    calls = iter(range(run_minimize(rosen, [-1.2, 1]).nfev - remaining_calls))

    def raise_after_limit(x):
        if next(calls, None) is None:
            raise ValueError("I/O operation on closed file")
        return rosen(x)

    with pytest.raises(ValueError, match="closed file"):
        run_minimize(raise_after_limit, [-1.2, 1])


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at definition")
def test_callback_annotation_is_not_evaluated():
    values = []

    def record_value(intermediate_result: UndefinedType):  # noqa: F821
        values.append(intermediate_result.fun)

    assert run_minimize(rosen, [-1.2, 1], jac=rosen_der, callback=record_value).nit == len(values)


def test_exact_linear_fit_without_jac_succeeds():
    design = np.vander(np.linspace(0, 2, 9), 3)
    targets = design @ [3, 0, 0]
    result = minimize(lambda p: np.sum((design @ p - targets) ** 2), np.ones(3), method=secant.scipy_method())
    assert result.success
    assert result.nit < 1000
