"""The named full-batch methods. Each is a set of `QuasiNewtonOptions`; `SecantOptimizer` has the other options.

"The paper" is Indrapriyadarsini, Mahboubi, Ninomiya, Kamio and Asai, Algorithms 15(1):6, 2022.
"""

from collections.abc import Mapping
from typing import Any

from secant.driver.base import Driver
from secant.linalg.parameters import FlatParameters
from secant.optimizers.base import Published, SecantOptimizer
from secant.optimizers.quasi_newton_factory import create_driver
from secant.optimizers.quasi_newton_options import QuasiNewtonOptions
from secant.solvers.base import StepOptions

# The settings of the paper's Algorithms 4 and 5. There a rejected trial counts as an iteration.
_PAPER: dict[str, Any] = {"damping": 0.0, "retry": False}
_ALGORITHM_5 = _PAPER | {"step_control": "cg"}
_ALGORITHM_4 = _PAPER | {"step_control": "armijo"}
_MOMENTUM_5, _MOMENTUM_4 = {"max_momentum": 1.0}, {"max_momentum": 0.95}
_TEN_PAIRS: dict[str, Any] = {"memory": "pairs", "history_size": 10}
_FROM_IDENTITY: dict[str, Any] = {"initial_curvature": 1.0}


class FullBatchOptimizer(SecantOptimizer):
    """The base of the full-batch optimizers, in which a group's `lr` scales only the first trial step."""

    def get_step_options(self) -> StepOptions:
        options, groups = super().get_step_options(), self.param_groups
        if not self.driver.iterations and any(float(group["lr"]) != options.lr for group in groups):
            factors = {tensor: float(group["lr"]) / options.lr for group in groups for tensor in group["params"]}
            options.first_rates = self.driver.parameters.expand_to_entries(factors)
        return options

    def _find_paused_groups(self) -> list[bool]:
        """A group is paused while its `lr` is 0. If that holds for all groups, the driver takes no step instead."""
        is_zero = [not group["lr"] for group in self.param_groups]
        return super()._find_paused_groups() if all(is_zero) else is_zero


class QuasiNewtonOptimizer(FullBatchOptimizer):
    """The base of the optimizers that take `QuasiNewtonOptions`."""

    options_type = QuasiNewtonOptions

    def _create_options(self, keywords: Mapping[str, Any]) -> QuasiNewtonOptions:
        for name in self.fixed_options:
            if name in keywords:
                raise TypeError(f"{type(self).__name__} fixes {name!r}. QuasiNewton lets you choose it.")
        options: QuasiNewtonOptions = super()._create_options(keywords)
        options.reject_unused(keywords)
        return options

    def _build_driver(self, options: Any, parameters: FlatParameters, history_size: int | None) -> tuple[Driver, int]:
        return create_driver(options, parameters, history_size)


class QuasiNewton(QuasiNewtonOptimizer):
    """The best plain quasi-Newton method that we have measured. Its options select any other."""

    default_options = {"update": "tempered", "anchor": "interpolated"}
    fixed_options = ()


class SSBroyden(QuasiNewtonOptimizer):
    """The self-scaled Broyden method of Urbán, Stefanou and Pons (2025), in subspace memory."""

    default_options = {"update": "ssbroyden", "anchor": "plain"}


class SSBFGS(QuasiNewtonOptimizer):
    """Self-scaled BFGS in subspace memory: before each update, H grows by max(1, sᵀBs/sᵀy)."""

    default_options = {"update": "ssbfgs", "anchor": "plain"}


class LSR1(Published, QuasiNewtonOptimizer):
    """Limited-memory SR1, B₊ = B + rrᵀ/rᵀs with r = y − Bs, wherever that keeps the model positive definite.

    On networks that is 40 to 75% of the updates; the others are `QuasiNewton`'s tempered ones. The step is the Newton
    step within a radius, in subspace memory. `as_published` is pure SR1 on ten pairs, with CG-Steihaug steps.
    """

    default_options = {"update": "sr1", "anchor": "plain", "retry": False}
    published_options = _ALGORITHM_5 | _TEN_PAIRS | {"initial_curvature": 0.0}


class LSR1N(Published, QuasiNewtonOptimizer):
    """L-SR1-N: `LSR1` from w + μv, with a second evaluation for the gradient there.

    By default μ is at most 0.3, and only 40 to 75% of the updates are SR1's, as in `LSR1`. `as_published` is the
    paper's Algorithm 5.
    """

    default_options = LSR1.default_options | {"anchor": "nesterov"}
    published_options = LSR1.published_options | _MOMENTUM_5


class LMoSR1(Published, QuasiNewtonOptimizer):
    """L-MoSR1: `LSR1` from w + μv, with the gradient there estimated as (1 + μ)gₖ − μgₖ₋₁.

    By default μ is at most 0.3, and only 40 to 75% of the updates are SR1's, as in `LSR1`. `as_published` is the
    paper's method, in which all are.
    """

    default_options = LSR1.default_options | {"anchor": "extrapolated"}
    published_options = LSR1.published_options | _MOMENTUM_5


class LBFGS(Published, QuasiNewtonOptimizer):
    """Limited-memory BFGS: H₊ = (I − syᵀ/sᵀy) H (I − ysᵀ/sᵀy) + ssᵀ/sᵀy."""

    default_options = {"update": "bfgs", "anchor": "plain", "memory": "pairs"}
    published_options = _ALGORITHM_4 | _TEN_PAIRS | {"initial_curvature": "mean"}


class LNAQ(Published, QuasiNewtonOptimizer):
    """L-NAQ: L-BFGS from w + μv, with a second evaluation for the gradient there."""

    default_options = LBFGS.default_options | {"anchor": "nesterov"}
    published_options = LBFGS.published_options | _MOMENTUM_4 | {"damping": "adaptive"}


class LMoQ(Published, QuasiNewtonOptimizer):
    """L-MoQ: L-BFGS from w + μv, with the gradient there estimated as (1 + μ)gₖ − μgₖ₋₁."""

    default_options = LBFGS.default_options | {"anchor": "extrapolated"}
    published_options = LNAQ.published_options


class SR1(Published, QuasiNewtonOptimizer):
    """`LSR1` with a dense matrix, for up to a few thousand parameters."""

    default_options = LSR1.default_options | {"memory": "dense"}
    published_options = _ALGORITHM_5 | _FROM_IDENTITY


class SR1N(Published, QuasiNewtonOptimizer):
    """`LSR1N` with a dense matrix."""

    default_options = LSR1N.default_options | {"memory": "dense"}
    published_options = SR1.published_options | _MOMENTUM_5


class MoSR1(Published, QuasiNewtonOptimizer):
    """`LMoSR1` with a dense matrix."""

    default_options = LMoSR1.default_options | {"memory": "dense"}
    published_options = SR1.published_options | _MOMENTUM_5


class BFGS(Published, QuasiNewtonOptimizer):
    """`LBFGS` with a dense matrix: the paper's Algorithm 3."""

    default_options = LBFGS.default_options | {"memory": "dense"}
    published_options = _ALGORITHM_4 | _FROM_IDENTITY


class NAQ(Published, QuasiNewtonOptimizer):
    """`LNAQ` with a dense matrix: the paper's Algorithm 4."""

    default_options = LNAQ.default_options | {"memory": "dense"}
    published_options = BFGS.published_options | _MOMENTUM_4


class MoQ(Published, QuasiNewtonOptimizer):
    """`LMoQ` with a dense matrix."""

    default_options = LMoQ.default_options | {"memory": "dense"}
    published_options = BFGS.published_options | _MOMENTUM_4


FULL_BATCH_BY_NAME = {
    method.__name__: method for method in QuasiNewtonOptimizer.__subclasses__() if method.__module__ == __name__
}
