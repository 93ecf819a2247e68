"""The named mini-batch methods. Call `step(closure)` once per batch."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from secant.driver.base import Driver
from secant.linalg.parameters import FlatParameters
from secant.optimizers.base import Published, SecantOptimizer
from secant.optimizers.stochastic_options import PairOptions, StochasticOptions
from secant.options import is_number, require
from secant.solvers.base import GroupFactors, StepOptions

# A peak `lr` below 1 is probably meant for Adam, so it rises to its fourth root: skorch's 0.01 to 0.32 in 25 steps.
_SMALL_LR_EXPONENT, _LR_GROWTH_RATE, _MAX_GROWTH_STEPS = 0.25, 1.15, 200


class OnlineOptimizer(SecantOptimizer):
    """The base of the mini-batch optimizers. `lr` multiplies the steps. It and `weight_decay` may differ by group."""

    options_type: ClassVar[type[StochasticOptions]] = PairOptions
    options: StochasticOptions
    fixed_options: ClassVar[tuple[str, ...]] = ("update", "anchor", "same_batch")
    group_options = ("momentum", "weight_decay", "peak_lr")

    def _check_group(self, group: Mapping[str, Any]) -> None:
        super()._check_group(group)
        for name in ("tolerance_grad", "tolerance_change"):
            require(group[name] <= 0, name, group[name], "0, as one batch says nothing about convergence")
        if self.default_options["same_batch"]:
            require(group["max_eval"] != 1, "max_eval", 1, f"2 or more for {type(self).__name__}")
        require(is_number(decay := group.get("weight_decay", 0)), "weight_decay", decay, "a number ≥ 0")
        self._get_shared_momentum([{"momentum": self.options.momentum} | dict(group)])

    def _get_shared_momentum(self, groups: Sequence[Mapping[str, Any]]) -> Any:
        momentum = groups[0]["momentum"]
        if self.options.anchor == "plain":
            if momentum and "base_momentum" not in groups[0]:  # OneCycleLR and CyclicLR set it on every optimizer
                raise ValueError(
                    f"{type(self).__name__} has no momentum; got {momentum}. Use OLSR1N, OLMoSR1 or OLNAQ."
                )
            return 0.0
        if any(group["momentum"] != momentum for group in groups):
            values = [group["momentum"] for group in groups]
            raise ValueError(f"Parameter groups share one step, so momentum must be the same in each; got {values}.")
        if not (isinstance(momentum, float) and 0 <= momentum < 1):
            self.options.check_momentum(momentum)
        return momentum

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. The next step starts a new curvature model for the larger set."""
        if self.param_groups:
            momentum = self.param_groups[0].get("momentum", self.options.momentum)
            self._get_shared_momentum([{"momentum": momentum} | group for group in (self.param_groups[0], param_group)])
            if self.options.anchor != "plain":  # a scheduler may have changed it
                param_group.setdefault("momentum", momentum)
        super().add_param_group(param_group)

    def _build_driver(self, options: Any, parameters: FlatParameters, history_size: int | None) -> tuple[Driver, int]:
        history_size = history_size or options.get_default_history_size(parameters)
        return options.build(parameters, history_size), history_size

    def _install_driver(self, options: Any, driver: Driver, history_size: int) -> None:
        """Also add the `group_options` to each parameter group that lacks them, since schedulers read them there."""
        super()._install_driver(options, driver, history_size)
        momentum, peak_lr = 0.0 if options.anchor == "plain" else options.momentum, float(self.defaults["lr"])
        self.defaults |= {"momentum": momentum, "weight_decay": options.weight_decay, "peak_lr": peak_lr}
        for group in self.param_groups:
            for name in self.group_options:
                group.setdefault(name, self.defaults[name])

    def get_step_options(self) -> StepOptions:
        options, groups = super().get_step_options(), self.param_groups
        lr, first = max(float(group["lr"]) for group in groups), groups[0]
        first["peak_lr"] = peak = max(lr, first["peak_lr"], first.get("max_lr", 0))
        boost = 1.0
        if 0 < peak < 1:
            boost = min(
                peak ** (_SMALL_LR_EXPONENT - 1), _LR_GROWTH_RATE ** min(self.driver.iterations, _MAX_GROWTH_STEPS)
            )
        options.lr, options.peak_lr = lr * boost, peak * boost or 1.0
        options.momentum = self._get_shared_momentum(groups)
        if lr and any(group["lr"] < lr or group["weight_decay"] for group in groups):
            parameters = self.driver.parameters
            group_by_id = {id(tensor): group for group in groups for tensor in group["params"]}
            tensor_groups = [group_by_id[id(tensor)] for tensor in parameters.tensors]
            options.groups = GroupFactors(
                parameters.local_sizes,
                [float(group["lr"]) / lr for group in tensor_groups],
                [group["weight_decay"] for group in tensor_groups],
            )
        return options


# Values that the paper does not state are from its authors' code.
_PAPER_SR1: dict[str, Any] = {"damping": 0.1, "radius": 2.0, "max_radius": 1.0, "guarded": False}
_PAPER_BFGS: dict[str, Any] = {"damping": 1.0, "radius": 1.0, "max_radius": 0.5, "guarded": False}


class OnlineQuasiNewton(OnlineOptimizer):
    """The default mini-batch method: Kronecker preconditioning, adaptive step sizes and iterate averaging."""

    default_options = {
        "update": "kronecker",
        "anchor": "averaged",
        "same_batch": False,
        "momentum": 0.85,
        "radius": 0.63,
    }
    options_type = StochasticOptions


class OLSR1(Published, OnlineOptimizer):
    """oL-SR1: L-SR1 with both gradients of a pair from one batch, in a trust region that shrinks as 1/√k."""

    default_options = {"update": "sr1", "anchor": "plain", "same_batch": True, "radius": 4.0}
    published_options = _PAPER_SR1


class OLSR1N(Published, OnlineOptimizer):
    """oL-SR1-N: `OLSR1` from w + μv."""

    default_options = OLSR1.default_options | {"anchor": "nesterov", "momentum": 0.85, "radius": 1.0}
    published_options = _PAPER_SR1 | {"momentum": "adaptive"}


class OLMoSR1(Published, OnlineOptimizer):
    """oL-MoSR1: one evaluation per step, with the gradient at w + μv extrapolated from the last two batches."""

    default_options = OLSR1N.default_options | {"anchor": "extrapolated", "same_batch": False}
    published_options = OLSR1N.published_options


class OLBFGS(Published, OnlineOptimizer):
    """oLBFGS (Schraudolph, Yu and Günter, 2007): L-BFGS with both gradients of a pair from one batch."""

    default_options = {"update": "bfgs", "anchor": "plain", "same_batch": True, "radius": 4.0}
    published_options = _PAPER_BFGS


class OLBFGS1(Published, OnlineOptimizer):
    """oLBFGS-1: one evaluation per step, with pairs from the gradients of two batches."""

    default_options = OLBFGS.default_options | {"same_batch": False}
    published_options = _PAPER_BFGS


class OLNAQ(Published, OnlineOptimizer):
    """oLNAQ: `OLBFGS` from w + μv."""

    default_options = OLBFGS.default_options | {"anchor": "nesterov", "momentum": 0.85, "radius": 1.0}
    published_options = _PAPER_BFGS | {"momentum": 0.85}


ONLINE_BY_NAME: dict[str, type[OnlineOptimizer]] = {cls.__name__: cls for cls in OnlineOptimizer.__subclasses__()}
