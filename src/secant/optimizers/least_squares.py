"""The optimizers that read a sum of squares from the closure's graph. docs/least-squares.md describes them."""

from dataclasses import dataclass, replace
from typing import Any, Self

from secant.driver.base import Driver
from secant.driver.full_batch import FullBatchDriver
from secant.driver.report import Report
from secant.linalg.parameters import FlatParameters
from secant.optimizers import quasi_newton_factory as factory
from secant.optimizers.quasi_newton import FullBatchOptimizer, QuasiNewton, QuasiNewtonOptimizer
from secant.optimizers.quasi_newton_options import DEFAULT_MEMORY_BUDGET
from secant.options import is_number, require
from secant.solvers.gauss_newton.solver import MAX_CORRECTIONS, MOMENTUM, GaussNewtonSolver
from secant.solvers.hybrid import HybridSolver


@dataclass(frozen=True, kw_only=True)
class GaussNewtonOptions:
    momentum: float = MOMENTUM
    memory_budget: int = DEFAULT_MEMORY_BUDGET

    def __post_init__(self) -> None:
        require(is_number(self.momentum, below=1), "momentum", self.momentum, "in [0, 1)")
        require(is_number(self.memory_budget, 1), "memory_budget", self.memory_budget, "a number of bytes")


class GaussNewton(FullBatchOptimizer):
    """Damped Gauss-Newton steps for a loss that is a sum of squares, whose Jacobian it reads from the closure's graph.

    Any other loss raises a `ValueError` that names the cause. An iteration calls the closure about eight times.

    Args:
        momentum: The damping term is centred on this multiple of the previous step. The default is 0.7.
        history_size: The maximum number of geodesic corrections per step. The default is 12.
        memory_budget: Bytes for the Jacobian and the matrices computed from it. The default is 1 GiB.
    """

    options_type = GaussNewtonOptions

    def _build_driver(self, options: Any, parameters: FlatParameters, history_size: int | None) -> tuple[Driver, int]:
        history_size = history_size or MAX_CORRECTIONS
        solver = GaussNewtonSolver(float(options.momentum), history_size, options.memory_budget)
        # The output layer is fitted at once, because one step toward large targets can saturate the hidden units.
        driver = FullBatchDriver(parameters, solver, factory.has_hidden_layers(parameters), output_fit_delay=0)
        return driver, history_size


class HybridDriver(FullBatchDriver):
    solver: HybridSolver

    def copy_counters(self, previous: Self) -> None:
        super().copy_counters(previous)
        self.solver.surcharge, self.solver.step_counts = previous.solver.surcharge, previous.solver.step_counts


class Auto(QuasiNewtonOptimizer):
    """For any loss: the steps of `QuasiNewton`, and those of `GaussNewton` where they lower the loss more per cost.

    On networks, its quasi-Newton steps start from a Kronecker-factored matrix. It takes the options of `QuasiNewton`,
    and resumes its checkpoints. `report.reason` says which method is running, and why the other is not.
    """

    default_options = QuasiNewton.default_options
    fixed_options = ()
    compatible_methods = ("QuasiNewton",)
    driver: HybridDriver

    def _build_driver(self, options: Any, parameters: FlatParameters, history_size: int | None) -> tuple[Driver, int]:
        history_size = history_size or factory.get_default_history_size(options, parameters)
        quasi_newton = factory.create_solver(options, parameters, history_size, may_precondition=True)
        quasi_newton.reset_curvature()
        solver = HybridSolver(
            quasi_newton, GaussNewtonSolver(MOMENTUM, MAX_CORRECTIONS, options.memory_budget), history_size
        )
        return HybridDriver(parameters, solver, factory.uses_network_rules(options, parameters)), history_size

    @property
    def method(self) -> str:
        """The method that is running."""
        return "Gauss-Newton" if self.driver.solver.is_gauss_newton_active else "quasi-Newton"

    @property
    def surcharge(self) -> float:
        """The cost of the Gauss-Newton iterations beyond one quasi-Newton iteration each, in such iterations."""
        return self.driver.solver.surcharge

    @property
    def step_counts(self) -> dict[str, int]:
        """The number of accepted steps of each method."""
        return dict(self.driver.solver.step_counts)

    @property
    def report(self) -> Report:
        """As for every optimizer. The reason also says which method is running, and why the other is not."""
        report = super().report
        return replace(report, reason=f"{report.reason} {self.driver.solver.describe_steps()}")


LEAST_SQUARES_BY_NAME = {method.__name__: method for method in (Auto, GaussNewton)}
