"""The options of the mini-batch optimizers, and the solvers that they build."""

from dataclasses import dataclass
from typing import Literal

from secant.curvature.kronecker import KroneckerMemory
from secant.curvature.pairs import LBFGSMemory, LSR1Memory
from secant.curvature.scaling import Scaling
from secant.driver.stochastic import MiniBatchDriver
from secant.linalg.parameters import FlatParameters
from secant.linalg.rows import Rows
from secant.options import is_number, require
from secant.solvers.quasi_newton.anchors import create_anchor_rule
from secant.solvers.stochastic.averaging import AveragingSolver
from secant.solvers.stochastic.pairs import MAX_ADAPTIVE_MOMENTUM, CrossBatchSolver, SameBatchSolver
from secant.solvers.stochastic.schedule import RadiusSchedule
from secant.solvers.stochastic.step_sizes import StepSizes

_LARGE_MODEL_SIZE = 300_000  # parameters; large layers estimate their factors from one gradient, so need less history
# The initial `scale_factor` preserves a pretrained model. It is lower where no second evaluation can reject a step.
_SAME_BATCH_SCALE_FACTOR, _CROSS_BATCH_SCALE_FACTOR = 0.03, 1e-3


@dataclass(frozen=True, kw_only=True)
class StochasticOptions:
    """The options of `OnlineQuasiNewton`, which `PairOptions` extends. docs/minibatch.md describes the keywords."""

    update: Literal["bfgs", "sr1", "kronecker"]
    anchor: Literal["plain", "nesterov", "extrapolated", "averaged"]
    same_batch: bool
    momentum: float | Literal["adaptive"] = 0.0
    radius: float = 1.0
    max_radius: float = 0.5
    guarded: bool = True
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        self.check_momentum(self.momentum)
        require(is_number(self.weight_decay), "weight_decay", self.weight_decay, "a number ≥ 0")
        for name, value in (("radius", self.radius), ("max_radius", self.max_radius)):
            require(is_number(value) and value > 0, name, value, "a positive number")
        require(isinstance(self.guarded, bool), "guarded", self.guarded, "True or False")

    def check_momentum(self, momentum: object) -> None:
        is_adaptive = momentum == "adaptive" and self.update != "kronecker"
        require(is_adaptive or is_number(momentum, below=1), "momentum", momentum, "in [0, 1)")

    def get_default_history_size(self, parameters: FlatParameters) -> int:
        return 2 if self.update == "kronecker" and parameters.size > _LARGE_MODEL_SIZE else 8

    def build(self, parameters: FlatParameters, history_size: int) -> MiniBatchDriver:
        memory = KroneckerMemory(parameters, history_size)
        sizes = StepSizes(memory.layers, self.radius, self.max_radius)
        return MiniBatchDriver(parameters, AveragingSolver(memory, sizes, self.guarded))


@dataclass(frozen=True, kw_only=True)
class PairOptions(StochasticOptions):
    damping: float | Literal["relative"] = "relative"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.damping == "relative" or is_number(self.damping), "damping", self.damping, "'relative' or ≥ 0")

    def build(self, parameters: FlatParameters, history_size: int) -> MiniBatchDriver:
        is_sr1 = self.update == "sr1"
        rows = Rows(history_size * (1 if is_sr1 else 2), parameters.accepted, parameters.reducer)
        scaling = Scaling(parameters, self.damping) if self.guarded else None
        damping = 0.0 if scaling else self.damping  # `Scaling` damps the pairs itself
        memory = LSR1Memory(rows, damping, 0.0) if is_sr1 else LBFGSMemory(rows, damping, "mean")
        factor = _SAME_BATCH_SCALE_FACTOR if self.same_batch else _CROSS_BATCH_SCALE_FACTOR
        schedule = RadiusSchedule(self.max_radius, self.radius, is_sr1 or self.guarded, factor if scaling else 1.0)
        anchors = create_anchor_rule(self.anchor, self.momentum, MAX_ADAPTIVE_MOMENTUM, restart_theta=0.5)
        solver_type = SameBatchSolver if self.same_batch else CrossBatchSolver
        return MiniBatchDriver(parameters, solver_type(memory, anchors, schedule, scaling))
