"""The checkpoint file of `fit`. It stores unsharded tensors, so any number of ranks can read it."""

import math
import os
import pickle
import time
import warnings
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from secant.checkpoint import format as checkpoint
from secant.checkpoint.migration import migrate_fit_file
from secant.driver import randomness
from secant.driver.stochastic import WarmUp
from secant.linalg.process_groups import distribute_like, gather_tensor
from secant.optimizers.base import SecantOptimizer
from secant.optimizers.param_groups import validate_group_bounds
from secant.torch_internals import tree_map_only
from secant.training.resampling import Resampling
from secant.training.result import COUNTER_COLUMNS, Weights
from secant.training.run import Run
from secant.training.validation import Candidate, Validation

FORMAT_VERSION = 1


class CheckpointFile:
    def __init__(
        self,
        path: str | os.PathLike[str],
        interval: float,
        run: Run,
        validation: Validation | None,
        resampling: Resampling | None,
    ) -> None:
        self.path, self._interval = Path(path).expanduser().resolve(), interval
        self._run, self._validation, self._resampling = run, validation, resampling
        model = getattr(run.closure.model, "_orig_mod", run.closure.model)  # the wrapper of torch.compile
        self._model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
        leaves = (module for module in self._model.modules() if not list(module.children()))
        self._layers = [type(module).__name__.removeprefix("FSDP") for module in leaves]
        self._save_time, self._exists = -math.inf, False

    @property
    def is_due(self) -> bool:
        return time.perf_counter() - self._save_time >= self._interval

    def _get_weights(self) -> tuple[dict[str, Any], list[Tensor]]:
        """Return the model's `state_dict`, and the optimizer's tensors outside the model."""
        state, parameters = self._model.state_dict(), set(self._model.parameters())
        return state, [tensor.detach() for tensor in self._run.optimizer.get_parameters() if tensor not in parameters]

    def save(self) -> None:
        """Replace the file atomically, unless a callback has made the weights non-finite."""
        run, error = self._run, None
        tensors = map(gather_tensor, run.optimizer.driver.parameters.tensors)
        if run.reducer.rank_count == 1 and not all(tensor.isfinite().all() for tensor in tensors):
            return
        content = tree_map_only(Tensor, gather_tensor, self._collect_state())
        try:
            if run.reducer.rank == 0:
                self._write_content(content)
        except Exception as write_error:  # torch reports a full disk as a RuntimeError
            error = write_error.__context__ if isinstance(write_error.__context__, OSError) else write_error
        self._save_time = time.perf_counter()
        if run.reducer.reduce_any(error is not None)[0]:  # also a barrier, so that no rank reads an incomplete file
            raise error or OSError(f"Rank 0 could not write {self.path}.")
        self._exists = True

    def save_or_warn(self) -> None:
        """A temporarily full disk does not end the run. A path that has never been written raises."""
        try:
            self.save()
        except OSError as error:
            if not self._exists:
                raise
            warnings.warn(f"{self.path} keeps an older state, because saving failed: {error}", stacklevel=2)

    def _collect_state(self) -> dict[str, Any]:
        run, warm_up, validation = self._run, self._run.warm_up, self._validation
        (model_state, tensors), best = self._get_weights(), validation.best if validation else None
        row_count = min(map(len, run.history.values()))  # an interrupt may have left an incomplete row
        history = {name: torch.tensor(column[:row_count], dtype=torch.float64) for name, column in run.history.items()}
        stagnant_count = validation and validation.stagnant_count
        return {
            "fit_format_version": FORMAT_VERSION,
            "model": {_unwrap_name(name): value for name, value in model_state.items()},
            "tensors": tensors,
            "layers": self._layers,
            "optimizer": run.optimizer.state_dict(),
            "warm_up": warm_up and checkpoint.pack_run({"session": warm_up.get_state()}, warm_up.parameters),
            "history": history,
            "counts": (run.iteration, run.closure.evaluation_count, run.seconds),
            "surcharge": (run.surcharge, run.idle_count),
            "last": (run.loss, run.gradient_norm, run.terms),
            "validation": (best.row, [value for _, value in best.weights], stagnant_count) if best else None,
            "validation_seeds": run.reducer.gather(best and best.rng_states),
            "resampling": run.reducer.gather(self._resampling and self._resampling.get_state()),
            "ranks": run.reducer.gather((run.closure.data.get_state(), randomness.get_rng_states(run.closure.device))),
        }

    def _write_content(self, content: dict[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = self.path.with_name(self.path.name + ".part")
        try:
            with temporary_path.open("wb") as file:
                torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
            if not self._exists and not all(map(torch.is_tensor, content["model"].values())):
                torch.load(temporary_path, "cpu", weights_only=True)  # fail early on extra state that cannot be loaded
            temporary_path.replace(self.path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def resume(self) -> bool:
        """Load the file if it exists. After an error, the file, the model and the optimizer are unchanged."""
        run = self._run
        run.reducer.require_same(checkpoint_exists=self.path.exists())
        if not self.path.exists():
            return False
        saved, (model_state, tensors) = self._read_content(), self._get_weights()
        saved_structure = saved["layers"], _collect_shapes(saved["model"], saved["tensors"])
        if saved_structure != (self._layers, _collect_shapes(model_state, tensors)):
            raise ValueError(f"{self.path} is from another model. Pass another path, or delete it to restart.")
        rank, has_same_ranks = run.reducer.rank % len(saved["ranks"]), len(saved["ranks"]) == run.reducer.rank_count
        data_state, rng_states = saved["ranks"][rank]
        if data_state.keys() != run.closure.data.get_state().keys():
            kind = "with" if data_state else "without"
            raise ValueError(f"{self.path} is from a run {kind} mini-batches. Pass another path.")
        load_optimizer(run.optimizer, saved["optimizer"], self.path)
        self._model.load_state_dict(
            {name: distribute_like(value, saved["model"][_unwrap_name(name)]) for name, value in model_state.items()}
        )
        for tensor, value in zip(tensors, saved["tensors"], strict=True):
            tensor.copy_(distribute_like(tensor, value))
        self._restore_progress(saved)
        if self._resampling and (state := saved["resampling"][rank]):
            # With another rank count, several ranks would share generator states and draw the same points.
            self._resampling.set_state(state if has_same_ranks else state | {"seeds": {}})
        weights = []
        if self._validation and saved["validation"]:
            row, values, self._validation.stagnant_count = saved["validation"]
            pairs = zip(self._validation.list_tensors(), values, strict=True)
            weights = [(tensor, distribute_like(tensor, value)) for tensor, value in pairs]
            self._validation.best = Candidate(row, weights, saved["validation_seeds"][rank])
        project_onto_bounds(run.optimizer, weights)
        run.closure.data.set_state(data_state)
        if has_same_ranks:
            randomness.set_rng_states(run.closure.device, rng_states)
        self._save_time, self._exists = time.perf_counter(), True
        return True

    def _read_content(self) -> dict[str, Any]:
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, KeyError, IndexError, OSError, pickle.UnpicklingError) as error:
            raise ValueError(f"{self.path} cannot be read as a checkpoint of fit. Pass another path.") from error
        if not (isinstance(saved, dict) and "fit_format_version" in saved):
            raise ValueError(f"{self.path} is not a checkpoint of fit, and would be overwritten. Pass another path.")
        if saved["fit_format_version"] > FORMAT_VERSION:
            raise ValueError(f"{self.path} has the newer format {saved['fit_format_version']}. Upgrade Secant.")
        return migrate_fit_file(saved)

    def _restore_progress(self, saved: dict[str, Any]) -> None:
        run = self._run
        run.iteration, run.closure.evaluation_count, seconds = saved["counts"]
        run.start_time -= seconds
        run.surcharge, run.idle_count = saved["surcharge"]
        run.loss, run.gradient_norm, run.terms = saved["last"]
        for name, column in saved["history"].items():
            is_integer = name in COUNTER_COLUMNS and name != "seconds"
            run.history[name] = [int(x) if is_integer and not math.isnan(x) else x for x in column.tolist()]
        if states := saved["warm_up"]:
            run.warm_up = WarmUp(run.optimizer.driver)
            header = checkpoint.read_header(dict(enumerate(states)))
            run.warm_up.set_state(checkpoint.unpack_run(header, states, run.warm_up.parameters)["session"])


def _unwrap_name(name: str) -> str:
    """Remove the wrappers of torch.compile from a key of a `state_dict`."""
    return name.replace("_orig_mod.", "")


def _collect_shapes(model_state: dict[str, Any], tensors: list[Tensor]) -> object:
    shapes = {_unwrap_name(name): getattr(value, "shape", None) for name, value in model_state.items()}
    return shapes, [tensor.shape for tensor in tensors]


def load_optimizer(optimizer: SecantOptimizer, saved: dict[str, Any], path: Path) -> None:
    """Load the `state_dict` `saved` with its `requires_grad` flags. Keep the current learning rates and bounds."""
    options, history_size = optimizer.options, optimizer.history_size
    requires_grad = {tensor: tensor.requires_grad for tensor in optimizer.get_parameters()}
    learning_rates = [group["lr"] for group in optimizer.param_groups]
    try:
        for tensor, shape in zip(requires_grad, checkpoint.read_header(saved["state"])["shapes"], strict=False):
            tensor.requires_grad_(shape is not None)
        optimizer.load_state_dict(saved | {"param_groups": _regroup_parameters(saved["param_groups"], optimizer)})
    except ValueError:
        for tensor, flag in requires_grad.items():
            tensor.requires_grad_(flag)
        raise
    for group, lr in zip(optimizer.param_groups, learning_rates, strict=True):
        if "initial_lr" not in group:  # no scheduler controls it
            group["lr"] = lr
    if options != optimizer.options or (history_size != optimizer.history_size and optimizer.defaults["history_size"]):
        warnings.warn(f"The run in {path} continues with its own method options and history_size.", stacklevel=2)


def _regroup_parameters(saved_groups: list[dict[str, Any]], optimizer: SecantOptimizer) -> list[dict[str, Any]]:
    """Return `saved_groups` without bounds, split like the groups of `optimizer`, which depend on its bounds."""
    group_by_key = {key: group for group in saved_groups for key in group["params"]}
    if len(group_by_key) != len(optimizer.get_parameters()):
        return saved_groups  # `load_state_dict` reports the mismatch
    remaining, groups = iter(group_by_key), []
    for group in optimizer.param_groups:
        keys = list(islice(remaining, len(group["params"])))
        options = group_by_key[keys[0]] if keys else {}
        groups.append({name: value for name, value in options.items() if name != "bounds"} | {"params": keys})
    return groups


def project_onto_bounds(optimizer: SecantOptimizer, best_weights: Weights) -> None:
    """Project the parameters and `best_weights`, which may have been saved under other bounds."""
    best = dict(best_weights)
    for tensor, bounds in validate_group_bounds(optimizer.param_groups).items():
        if tensor.requires_grad:
            low, high = (distribute_like(tensor, bound.expand(tensor.shape)) for bound in bounds)
            for value in (tensor.detach(), best.get(tensor, tensor.detach())):
                value.copy_(value.maximum(low).minimum(high))
