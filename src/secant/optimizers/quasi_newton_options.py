"""The options of the quasi-Newton methods, and their validation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from secant.curvature.memory import Damping
from secant.options import is_number, require

UpdateName = Literal["bfgs", "sr1", "ssbfgs", "ssbroyden", "tempered"]
AnchorName = Literal["plain", "nesterov", "extrapolated", "interpolated"]
MemoryName = Literal["subspace", "pairs", "dense"]
ControlName = Literal["newton", "cg", "exact", "armijo"]

DEFAULT_MEMORY_BUDGET = 2**30  # bytes


@dataclass(frozen=True, kw_only=True)
class QuasiNewtonOptions:
    """Each field is a keyword of the optimizers; docs/optimizers.md describes them."""

    update: UpdateName
    anchor: AnchorName
    memory: MemoryName = "subspace"
    step_control: ControlName = "newton"
    momentum: float | Literal["adaptive"] = "adaptive"
    max_momentum: float = 0.3
    damping: Damping = "powell"
    initial_curvature: float | Literal["mean"] | None = None
    retry: bool = True
    memory_budget: int = DEFAULT_MEMORY_BUDGET

    def __post_init__(self) -> None:
        choices = {"update": UpdateName, "anchor": AnchorName, "memory": MemoryName, "step_control": ControlName}
        for name, literal in choices.items():
            require(getattr(self, name) in get_args(literal), name, getattr(self, name), f"one of {get_args(literal)}")
        momentum, damping, gamma = self.momentum, self.damping, self.initial_curvature
        require(momentum == "adaptive" or is_number(momentum, below=1), "momentum", momentum, "'adaptive' or in [0, 1)")
        require(is_number(self.max_momentum) and self.max_momentum <= 1, "max_momentum", self.max_momentum, "in [0, 1]")
        is_valid = damping in ("powell", "adaptive") or is_number(damping)
        require(is_valid, "damping", damping, "'powell', 'adaptive' or ≥ 0")
        is_valid = gamma is None or is_number(gamma) or (gamma, self.memory, self.update) == ("mean", "pairs", "bfgs")
        require(is_valid, "initial_curvature", gamma, "None, ≥ 0, or for BFGS pairs 'mean'")
        require(gamma != 0 or self.is_indefinite, "initial_curvature", gamma, "> 0, except in SR1 with 'cg' or 'exact'")
        require(isinstance(self.retry, bool), "retry", self.retry, "True or False")
        require(is_number(self.memory_budget, 1), "memory_budget", self.memory_budget, "a number of bytes")
        if self.memory == "pairs" and self.update != ("sr1" if self.solves_subproblem else "bfgs"):
            raise ValueError(
                "memory='pairs' requires update='sr1' with step_control 'cg' or 'exact', or update='bfgs' with "
                "'newton' or 'armijo'. memory='subspace' supports every combination."
            )

    def reject_unused(self, given: Mapping[str, Any]) -> None:
        """Raise for an option in `given` that would have no effect on this method."""
        if self.anchor in ("plain", "interpolated"):
            for name in ("momentum", "max_momentum"):
                require(given.get(name, 0) == 0, name, given.get(name), f"0 with anchor={self.anchor!r}")
        if "max_momentum" in given and self.momentum != "adaptive":
            require(self.momentum <= self.max_momentum, "momentum", self.momentum, "at most max_momentum")
        if self.solves_subproblem:
            require(given.get("damping") != "powell", "damping", "powell", "'adaptive' or ≥ 0 for 'cg' and 'exact'")

    @property
    def solves_subproblem(self) -> bool:
        """Whether a step minimises the model within the trust region, instead of scaling the Newton step."""
        return self.step_control in ("cg", "exact")

    @property
    def is_indefinite(self) -> bool:
        """Whether the model may be indefinite. Only a subproblem solver can use the unmodified SR1 update."""
        return self.update == "sr1" and self.solves_subproblem
