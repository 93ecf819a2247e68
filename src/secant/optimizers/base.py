"""The `torch.optim.Optimizer` interface to a driver: options, parameter groups, `step` and checkpoints."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, fields, replace
from itertools import compress
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from secant.checkpoint import format as checkpoint
from secant.checkpoint.migration import migrate_pickle
from secant.driver.base import Driver
from secant.driver.report import Report
from secant.frameworks import detection as frameworks
from secant.inverse_hessian.operator import InverseHessian
from secant.linalg.bounds import Bounds
from secant.linalg.parameters import FlatParameters, get_layout
from secant.linalg.process_groups import create_flat_parameters, get_world_size
from secant.optimizers import param_groups as groups
from secant.options import require
from secant.solvers.base import StepOptions
from secant.torch_internals import has_step_observers


class SecantOptimizer(torch.optim.Optimizer):
    """The base of Secant's optimizers. The positional arguments are those of `torch.optim.LBFGS`.

    Args:
        params: Tensors or parameter groups, float32 or float64, on one device.
        lr: In full batch, the length of the first trial step, which is shorter on small layers.
            On mini-batches, a multiplier of every step.
        max_iter: Iterations per call of `step`.
        max_eval: The maximum number of closure evaluations per call of `step`, or None for no limit.
        tolerance_grad: Report convergence once no entry of the gradient is larger.
        tolerance_change: End a `step` once an iteration changes the loss, or every parameter, by less.
        history_size: The memory holds 2 × `history_size` vectors of the model's size. None chooses by that size.
        line_search_fn: Has no effect, but is accepted so that scripts for `torch.optim.LBFGS` run.
        bounds: (low, high) for every entry. Each is a number, a tensor that broadcasts, or None.
        process_group: The ranks that share one objective, or False if each rank trains its own model.
        shard_memory: Whether each rank of `process_group` stores only its shard of the memory, as under FSDP.
        **method: Options such as `memory`, `step_control` and `momentum`; docs/optimizers.md lists them.
    """

    options_type: ClassVar[Any]  # a frozen dataclass
    default_options: ClassVar[dict[str, Any]] = {}
    fixed_options: ClassVar[tuple[str, ...]] = ("update", "anchor")  # implied by the class, so not keywords
    compatible_methods: ClassVar[tuple[str, ...]] = ()  # other classes whose checkpoints it loads
    group_options: ClassVar[tuple[str, ...]] = ()  # keys of a group, beyond the options of torch.optim.LBFGS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        max_iter: int = 1,
        max_eval: int | None = None,
        tolerance_grad: float = 0.0,
        tolerance_change: float = 0.0,
        history_size: int | None = None,
        line_search_fn: str | None = None,
        *,
        bounds: Bounds | None = None,
        process_group: "dist.ProcessGroup | bool | None" = None,
        shard_memory: bool = False,
        **method: Any,
    ) -> None:
        self.options = self._create_options(method)
        require(isinstance(shard_memory, bool), "shard_memory", shard_memory, "True or False")
        self.process_group, self.shard_memory = process_group, shard_memory
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        # torch.distributed.checkpoint requires each key of a group in the file, so "bounds" is added only if given.
        super().__init__(params, defaults if bounds is None else defaults | {"bounds": groups.convert_bounds(bounds)})
        self._install_driver(self.options, *self._create_driver(self.options, self.param_groups[0]["history_size"]))

    @classmethod
    def list_method_options(cls) -> list[str]:
        """Return the keywords that this class takes beyond those of `torch.optim.LBFGS`."""
        return [field.name for field in fields(cls.options_type) if field.name not in cls.fixed_options]

    def _create_options(self, keywords: Mapping[str, Any]) -> Any:
        known = self.list_method_options()
        for name in keywords:
            if name not in known:
                names = ", ".join(["lr", *groups.SHARED_OPTIONS, "bounds", "process_group", "shard_memory", *known])
                raise TypeError(f"{type(self).__name__} has no option {name!r}. Its options are {names}.")
        return self.options_type(**{**self.default_options, **keywords})

    def _check_group(self, group: Mapping[str, Any]) -> None:
        groups.validate_options(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. The next step starts a new curvature model for the larger set."""
        first_group = self.param_groups[0] if self.param_groups else param_group
        for name in groups.SHARED_OPTIONS:
            expected = first_group.get(name, self.defaults[name])
            if param_group.setdefault(name, expected) != expected:
                raise ValueError(f"All parameter groups take one step together, so {name} must be the same in each.")
        unused = {name: param_group[name] for name in param_group if name not in (*self.group_options, *self.defaults)}
        constructor_options = {field.name for field in fields(self.options_type)} | {"process_group", "shard_memory"}
        groups.reject_unused_options(type(self).__name__, unused, constructor_options)
        self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        if param_group.get("bounds") is not None:
            param_group["bounds"] = groups.convert_bounds(param_group["bounds"])
        if hasattr(self, "driver"):  # in the constructor, `_set_bounds` validates them
            try:
                groups.validate_group_bounds([param_group])
            except ValueError:
                self.param_groups.pop()
                raise

    @property
    def report(self) -> Report:
        """The status and its reason, the loss, the gradient's norm, and counts of iterations and evaluations."""
        report = self.driver.report
        return replace(report, loss=-report.loss) if groups.is_maximizing(self.param_groups) else report

    def step(self, closure: Callable[[], Any] | None = None, *, limits: StepOptions | None = None) -> Tensor | None:  # type: ignore[override]
        """Run `max_iter` iterations, and return the loss at the new parameters.

        `closure` computes the loss, calls `backward` and returns the loss. If it returns None and leaves no
        gradients, the step is skipped and returns None. `fit` passes `limits` in place of the optimizer's own.
        """
        framework_step = frameworks.detect_framework() if self._may_have_framework else None
        self._may_have_framework: bool = framework_step is not None  # a plain loop is not inspected again
        if not callable(closure):
            raise TypeError(
                f"{type(self).__name__} evaluates the loss itself, so it needs optimizer.step(closure), where "
                f"closure() computes the loss, calls backward() and returns the loss. It got {type(closure).__name__}."
            )
        self.sync_parameters()
        driver, tensors = self.driver, self.driver.parameters.tensors
        if (maximize := groups.is_maximizing(self.param_groups)) and limits:
            raise ValueError("fit minimises. Remove maximize, and return the negative from loss_fn.")
        objective = (lambda: groups.negate_loss(closure(), tensors)) if maximize else closure
        run_step = framework_step or Driver.step
        if not (point := run_step(driver, objective, limits or self.get_step_options())):
            return None
        loss = groups.negate_loss(point.loss, tensors) if maximize else point.loss
        dtype = torch.float64 if driver.evaluator.loss_is_double else torch.float32
        return torch.scalar_tensor(loss, dtype=dtype, device=driver.parameters.device)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Use torch's wrapper of `step` only with hooks or the profiler: it costs a small model 10% of its time."""
        wrapped = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: "SecantOptimizer", *args: Any, **kwargs: Any) -> Any:
            return (wrapped if has_step_observers(self) else func)(self, *args, **kwargs)

        return step

    def get_step_options(self) -> StepOptions:
        """Return the options of the next step, from the parameter groups."""
        group, lr = self.param_groups[0], max(float(group["lr"]) for group in self.param_groups)
        max_eval = group["max_eval"] or math.inf
        return StepOptions(lr, group["max_iter"], max_eval, group["tolerance_grad"], group["tolerance_change"])

    def inverse_hessian(self, closure: Callable[[], Any]) -> InverseHessian:
        """Return the inverse Hessian of `closure`'s loss, negated under `maximize`, with `to_dense()` and `@`."""
        self.sync_parameters()
        sign = -1.0 if groups.is_maximizing(self.param_groups) else 1.0
        return InverseHessian(self.driver.parameters, self.get_parameters(), closure, sign)

    def refresh(self) -> None:
        """Announce that the objective has changed. Changes are detected without this, but it saves one evaluation."""
        self.driver.announce_change()

    def sync_parameters(self) -> None:
        """Apply changed bounds. Start a new driver if parameters were added, frozen, unfrozen, moved or converted."""
        if self._get_layouts() != self._layouts:
            self._install_driver(self.options, *self._create_replacement_driver())
        elif (groups.get_bounds_fingerprint(self.param_groups), self._find_paused_groups()) != self._bounds_state:
            self._set_bounds()
            self.refresh()

    def _build_driver(self, options: Any, parameters: FlatParameters, history_size: int | None) -> tuple[Driver, int]:
        """Return a driver with this class's solver, and `history_size` or its default."""
        raise NotImplementedError

    def _create_driver(self, options: Any, history_size: int | None) -> tuple[Driver, int]:
        with torch.no_grad():
            parameters = create_flat_parameters(self.get_parameters(), self.process_group, self.shard_memory)
            return self._build_driver(options, parameters, history_size)

    def _create_replacement_driver(self) -> tuple[Driver, int]:
        driver, history_size = self._create_driver(self.options, self.param_groups[0]["history_size"])
        driver.copy_counters(self.driver)
        return driver, history_size

    def _install_driver(self, options: Any, driver: Driver, history_size: int) -> None:
        self.options, self.driver, self.history_size = options, driver, history_size
        self._layouts, self._may_have_framework = self._get_layouts(), True
        self._set_bounds()
        self.state = defaultdict(dict, checkpoint.create_placeholders(driver.parameters))

    def _get_layouts(self) -> list[object]:
        layouts = [get_layout(group["params"]) for group in self.param_groups]
        return [get_world_size(), self.param_groups[0]["history_size"], *layouts]

    def _find_paused_groups(self) -> list[bool]:
        """Return, for each group, whether bounds must fix it at its current values."""
        return [False] * len(self.param_groups)

    def _set_bounds(self) -> None:
        is_paused = self._find_paused_groups()
        paused_tensors = {tensor for group in compress(self.param_groups, is_paused) for tensor in group["params"]}
        self.driver.set_bounds(groups.validate_group_bounds(self.param_groups), paused_tensors)
        self._bounds = [group.get("bounds") for group in self.param_groups]  # keeps the ids in the fingerprint unique
        self._bounds_state = groups.get_bounds_fingerprint(self.param_groups), is_paused

    def get_parameters(self) -> list[Tensor]:
        """Return the parameters of all groups, without duplicates."""
        return list(dict.fromkeys(tensor for group in self.param_groups for tensor in group["params"]))

    def _list_shapes(self, trainable: Collection[Tensor]) -> list[list[int] | None]:
        return [list(tensor.shape) if tensor in trainable else None for tensor in self.get_parameters()]

    def _map_saved_keys(self, saved_groups: list[dict[str, Any]]) -> dict[Tensor, Any]:
        """Return each parameter's key in the "state" of a `state_dict` with these groups."""
        tensors = (tensor for group in self.param_groups for tensor in group["params"])
        return dict(zip(tensors, (key for group in saved_groups for key in group["params"]), strict=False))

    def _pack_states(self, keys: Mapping[Tensor, Any]) -> dict[Any, Any]:
        """Pack the driver that the next step would use. A model that is entirely frozen keeps the current one."""
        is_stale = self._get_layouts()[1:] != self._layouts[1:] and any(t.requires_grad for t in self.get_parameters())
        driver, history_size = self._create_replacement_driver() if is_stale else (self.driver, self.history_size)
        parameters = driver.parameters
        run = {
            "method": type(self).__name__,
            "recipe": asdict(self.options),
            "history_size": history_size,
            "shapes": self._list_shapes(set(parameters.tensors)),
            "groups": [{name: group[name] for name in self.group_options} for group in self.param_groups],
            "position": parameters.accepted,
            "session": driver.get_state(),
        }
        return dict(zip(map(keys.get, parameters.tensors), checkpoint.pack_run(run, parameters), strict=True))

    def _restore_driver(self, states: Mapping[Any, Any], keys: Mapping[Tensor, Any]) -> tuple[Any, Driver, int]:
        """Return the arguments of `_install_driver` for the run in `states`."""
        header = checkpoint.read_header(states)
        if header["shapes"] != (shapes := self._list_shapes({t for t in self.get_parameters() if t.requires_grad})):
            raise ValueError(
                f"The checkpoint is from another model: its parameters have the shapes {header['shapes']}, and "
                f"these have {shapes} (None is frozen). Construct the optimizer as it was when it was saved."
            )
        options = self.options_type(**header["recipe"])
        driver, history_size = self._create_driver(options, header["history_size"])
        parameters = driver.parameters
        with torch.no_grad():
            run = checkpoint.unpack_run(header, [states.get(keys.get(t), {}) for t in parameters.tensors], parameters)
            driver.set_state(run["session"])
            # The model's weights may differ or be loaded later. The next step detects that as an edit.
            parameters.accepted.copy_(run["position"])
        return options, driver, history_size

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, from which a run resumes bit for bit. It loads with `weights_only=True`."""

        def insert_state(_: object, saved: dict[str, Any]) -> None:
            saved["state"] = self._pack_states(self._map_saved_keys(saved["param_groups"]))
            # torch.distributed.checkpoint requires each key of these groups in the file that it loads, and released
            # files lack `group_options`. It skips empty dicts, so the values are stored in the header instead.
            for group in saved["param_groups"]:
                group |= {name: {} for name in self.group_options if name != "weight_decay" or not group[name]}

        with self.register_state_dict_post_hook(insert_state, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict`, with its options, unless this optimizer has bounds. An error changes nothing."""
        frameworks.detect_framework()  # DeepXDE may have to add its variables first
        restored: list[Any] = []

        def extract_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            if not {"state", "param_groups"} <= saved.keys():
                raise ValueError("This is not an optimizer's checkpoint. Pass the result of optimizer.state_dict().")
            header = checkpoint.read_header(saved["state"])
            method = type(self).__name__ if header["method"] in self.compatible_methods else header["method"]
            found = _describe_method(method, header["recipe"])
            if found != (expected := _describe_method(type(self).__name__, asdict(self.options))):
                raise ValueError(f"The checkpoint is from {found}, not {expected}. Load it into the same method.")
            restored.extend(self._restore_driver(saved["state"], self._map_saved_keys(saved["param_groups"])))
            groups = [
                {name: value for name, value in group.items() if not isinstance(value, dict) or value}
                for group in saved["param_groups"]
            ]
            for group, header_options in zip(groups, header["groups"], strict=False):
                group.update(header_options | group)
            for group, current in zip(groups, self.param_groups, strict=False):
                if "bounds" in current:
                    group["bounds"] = current["bounds"]
            return {"state": {}, "param_groups": groups}  # torch would cast the state to the parameters' dtype

        # These run last before loading and first after it, so that the user's hooks see the same as in torch.
        with (
            self.register_load_state_dict_pre_hook(extract_state),
            self.register_load_state_dict_post_hook(lambda _: self._install_driver(*restored), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        states = self._pack_states({tensor: index for index, tensor in enumerate(self.get_parameters())})
        # A process group cannot be pickled, but the default one can be looked up again.
        group = self.process_group and ("world" if self.process_group is dist.group.WORLD else None)
        return super().__getstate__() | {"states": states, "process_group": group, "shard_memory": self.shard_memory}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "defaults" not in state:  # called by torch's `load_state_dict`
            return super().__setstate__(state)
        state = migrate_pickle(state)
        states = state.pop("states")
        super().__setstate__(state)
        self.process_group = dist.group.WORLD if state["process_group"] == "world" else state["process_group"]
        keys = {tensor: index for index, tensor in enumerate(self.get_parameters())}
        self._install_driver(*self._restore_driver(states, keys))


def _describe_method(name: str, options: Mapping[str, Any]) -> str:
    return f"{name} (update={options['update']!r}, anchor={options['anchor']!r})" if "update" in options else name


class Published:
    """A mixin for the methods that the paper describes."""

    published_options: ClassVar[dict[str, Any]]

    @classmethod
    def as_published(cls, params: ParamsT, **options: Any) -> Self:
        """Return the method with the paper's settings and its misprints corrected. `options` override them."""
        return cls(params, **cls.published_options | options)  # type: ignore[call-arg]
