"""SciPy's conventions for a custom method."""

import inspect
import math
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from secant.integrations.scipy.problem import Objective
from secant.integrations.scipy.solver import SUCCESS, Solver
from secant.linalg.host import Array
from secant.optimizers.quasi_newton import FULL_BATCH_BY_NAME, QuasiNewton
from secant.optimizers.quasi_newton_options import QuasiNewtonOptions
from secant.options import is_number, require, require_optional_counts

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult


def scipy_method(name: str = "QuasiNewton", **settings: Any) -> Callable[..., "OptimizeResult"]:
    """A `method` for `scipy.optimize.minimize`, which takes `bounds` too.

    Its `options` are `maxiter`, `maxfun`, `gtol` (which `tol` sets), `ftol`, `maxcor` and `disp`, as in SciPy, and
    `lr`, `history_size` and the method's own keywords.

    Args:
        name: Any full-batch class of Secant but `GaussNewton`. Without an autograd graph, "Auto" is "QuasiNewton".
        **settings: Defaults for `options`.
    """
    names = [*FULL_BATCH_BY_NAME, "Auto"]
    require(name in names, "name", name, f"one of {', '.join(names)}")
    return partial(_minimize, "QuasiNewton" if name == "Auto" else name, **settings)


def _get_parameter_names(function: Callable[..., Any]) -> set[str]:
    """Leave annotations unevaluated: they may name types that are imported only under `TYPE_CHECKING`."""
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        import annotationlib

        options["annotation_format"] = annotationlib.Format.FORWARDREF
    try:
        return set(inspect.signature(function, **options).parameters)
    except ValueError:  # a builtin without a signature
        return set()


def _parse_bounds(bounds: Any, size: int) -> tuple[Array, Array]:
    """Accept None, a `Bounds`, or one (min, max) pair per variable, in which None is no bound."""
    try:
        if hasattr(bounds, "lb"):
            low, high = bounds.lb, bounds.ub
        else:
            pairs = list(() if bounds is None else bounds) or [(None, None)]
            low = [-math.inf if bound is None else np.asarray(bound).item() for bound, _ in pairs]
            high = [math.inf if bound is None else np.asarray(bound).item() for _, bound in pairs]
        low, high = (np.full(size, bound, np.float64) for bound in (low, high))
    except (TypeError, ValueError) as error:
        raise ValueError(f"bounds must be a Bounds, or a (min, max) pair for each of {size} variables.") from error
    if (is_empty := ~((low <= high) & (low < math.inf) & (high > -math.inf))).any():
        index = is_empty.argmax()
        raise ValueError(f"bounds require low <= high; got low={low[index]}, high={high[index]} at index {index}.")
    return low, high


def _minimize(
    name: str,
    fun: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    tol: float | None = None,
    gtol: float | None = None,
    ftol: float | None = None,
    maxcor: int | None = None,
    maxiter: float | None = None,
    maxfun: float | None = None,
    disp: bool = False,
    lr: float | None = None,
    history_size: int | None = None,
    **options: Any,
) -> "OptimizeResult":
    from scipy.optimize import OptimizeResult, OptimizeWarning

    from secant.integrations.scipy.inverse_hessian import InverseHessian

    if constraints:
        raise ValueError(f"{name} takes bounds, but no other constraints. Use SLSQP, or change variables.")
    if hess is not None or hessp is not None:
        warnings.warn(f"Method {name} does not use Hessian information (hess, hessp).", RuntimeWarning, stacklevel=3)
    require(
        np.size(x0) > 0 and not np.iscomplexobj(x0) and bool(np.isfinite(x0).all()), "x0", x0, "finite real numbers"
    )
    gtol = tol if gtol is None else gtol
    for option, value in {"tol": gtol, "ftol": ftol, "maxiter": maxiter, "maxfun": maxfun, "lr": lr}.items():
        require(value in (None, math.inf) or is_number(value), option, value, "a number ≥ 0")
    require_optional_counts(history_size=history_size, maxcor=maxcor)
    require(not history_size or maxcor in (None, history_size), "maxcor", maxcor, "the same as history_size")
    optimizer_class = FULL_BATCH_BY_NAME[name]
    if unknown_names := sorted(options.keys() - optimizer_class.list_method_options()):
        warnings.warn(f"Unknown solver options: {', '.join(unknown_names)}", OptimizeWarning, stacklevel=3)
    options.setdefault("retry", True)  # SciPy counts only accepted steps
    if optimizer_class is QuasiNewton:  # its default, the tempered update, suits networks and only slows these problems
        options.setdefault("update", "ssbroyden")
    method_options = QuasiNewtonOptions(
        **optimizer_class.default_options | {key: value for key, value in options.items() if key not in unknown_names}
    )

    takes_result = callback is not None and _get_parameter_names(callback) == {"intermediate_result"}

    def build_result(**termination: Any) -> OptimizeResult:
        x, value, gradient = solver.point
        counts = {"nit": solver.iterations, "nfev": objective.nfev, "njev": objective.njev}
        return OptimizeResult(x=x.copy(), fun=value, jac=gradient.copy(), **counts, **termination)

    def call_callback() -> None:
        if callback is not None and takes_result:
            callback(intermediate_result=build_result())
        elif callback is not None:
            callback(solver.point.x.copy())

    # The user's functions keep the caller's floating-point error handling.
    with_user_errstate = np.errstate(**np.geterr())
    low, high = _parse_bounds(bounds, np.size(x0))
    objective = Objective(
        with_user_errstate(fun), jac and with_user_errstate(jac), args, np.array(x0, np.float64), low, high
    )
    objective.max_nfev = math.inf if maxfun is None else maxfun
    maxiter = max(10_000, 200 * np.size(x0)) if maxiter is None else maxiter
    solver = Solver(
        objective,
        method_options,
        history_size or maxcor,
        lr,
        gtol or 0,
        ftol or 0,
        maxiter,
        with_user_errstate(call_callback),
    )
    with np.errstate(all="ignore"):  # trial points and probes may overflow
        status, message = solver.run()
        objective.max_nfev, hess_inv = math.inf, InverseHessian(objective, solver.point, solver.model)
    if disp:
        counts = f"{solver.iterations} iterations and {objective.nfev} evaluations"
        print(f"{message}\n  value {solver.point.value:.6g} after {counts}")
    return build_result(status=status, success=status == SUCCESS, message=message, hess_inv=hess_inv)
