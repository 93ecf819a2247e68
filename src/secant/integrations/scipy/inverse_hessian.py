"""The result's `hess_inv`, by finite differences. A quasi-Newton model is too inaccurate for standard errors."""

import contextlib
import math
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from secant.checkpoint.migration import migrate_hess_inv
from secant.integrations.scipy.problem import Objective, Point
from secant.integrations.scipy.quadratic_model import MAX_DENSE_SIZE, QuadraticModel
from secant.inverse_hessian.linalg import MAX_DIRECT_SIZE, Hessian, HessianError
from secant.linalg.host import Array

_REPEATABILITY = 1e-9  # relative; it allows for the summation order of a threaded function


class InverseHessian(LinearOperator):  # type: ignore[misc]
    """An operator with `todense`, as L-BFGS-B returns, which also serves as the array that BFGS returns.

    Variables at an active bound have rows and columns of zeros.
    """

    def __init__(self, objective: Objective, point: Point, model: QuadraticModel | None) -> None:
        super().__init__(np.float64, (len(point.x),) * 2)
        self._objective: Objective | None = objective  # None after unpickling
        self._point = point
        self._fallback: Array | None = None  # the result if the objective has changed or is None
        self._error_message = ""  # of the measurement before pickling
        with contextlib.suppress(HessianError):
            self._fallback = model.invert_hessian() if model else None

    def _is_objective_unchanged(self) -> bool:
        """The function may read variables that have changed since the run, as in a loop over data sets."""
        x, value, _ = self._point
        return bool(self._objective and math.isclose(self._objective.compute_value(x), value, rel_tol=_REPEATABILITY))

    @cached_property
    def _hessian(self) -> Hessian:
        assert self._objective
        return self._objective.build_differences(self._point).build_hessian()

    @cached_property
    def _matrix(self) -> Any:
        with np.errstate(all="ignore"):
            if self._is_objective_unchanged():
                return self._hessian.inverse
        if self._fallback is not None:
            return self._fallback
        if self._error_message:
            raise HessianError(self._error_message)
        raise RuntimeError("hess_inv is measured on first use, but the function has changed or the result was pickled.")

    def _matmat(self, columns: Array) -> Any:
        with np.errstate(all="ignore"):
            if self.shape[0] <= MAX_DIRECT_SIZE or "_matrix" in vars(self) or not self._is_objective_unchanged():
                return self._matrix @ columns
            solutions = self._hessian.solve_system(np.moveaxis(columns, -2, 0).reshape(self.shape[0], -1), math.inf)
        return np.moveaxis(solutions.reshape(self.shape[0], *columns.shape[:-2], -1), 0, -2)

    def _matvec(self, rows: Array) -> Any:
        return self._matmat(np.asarray(rows).reshape(-1, self.shape[0]).T).T.reshape(rows.shape)

    def _adjoint(self) -> "InverseHessian":
        return self

    def todense(self) -> Any:
        return self._matrix.copy()

    def diagonal(self) -> Any:
        return self._matrix.diagonal()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._matrix, dtype)

    def __getitem__(self, index: Any) -> Any:
        return self._matrix[index]

    def __mul__(self, other: Any) -> Any:
        return self._matrix * other if np.isscalar(other) else super().__mul__(other)

    def __rmul__(self, other: Any) -> Any:
        return self._matrix * other if np.isscalar(other) else super().__rmul__(other)

    def __truediv__(self, other: Any) -> Any:
        return self._matrix / other

    def __getstate__(self) -> dict[str, Any]:
        """Store the matrix in place of the user's function, which may not be picklable."""
        if self._fallback is None and self.shape[0] <= MAX_DENSE_SIZE:
            try:
                self._fallback = self._matrix
            except HessianError as error:
                self._error_message = str(error)
            except Exception:  # the function has changed or fails, which the copy reports on first use
                pass
        state = dict(super().__getstate__(), _objective=None)
        return {name: value for name, value in state.items() if name != "_hessian"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_hess_inv(state))
