"""Converts the checkpoints and pickles of released formats to the current one. No other module knows old formats.

A field that a format lacks keeps its initial value, and an extra field is ignored, so neither needs a migration.

| format | the header is | the next format changed |
|---|---|---|
| 1 | the first parameter's state, with all vectors | vectors moved into stacks |
| 2 | `state["run"][0]` | the header became opaque; "engine" was restructured as "session" |
| 3 | serialized in `state["run"]` | the scaling of the paper's mini-batch methods |
| 4 | as in 3 | only added fields |
| 5 | as in 3 | tensors of any shape; "environment" split, "state" flattened; `GaussNewton`'s options |
"""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import numpy as np
import torch

from secant.linalg.parameters import FlatParameters
from secant.linalg.reducer import Reducer
from secant.linalg.rows import compute_inner_products
from secant.torch_internals import tree_map

Fields = dict[str, Any]

_MOVED_MODULES = {
    "secant.least_squares": "secant.optimizers.least_squares",
    "secant.online_optimizers": "secant.optimizers.stochastic",
    "secant.session": "secant.driver",
    "secant.session.report": "secant.driver.report",
}


def register_module_aliases() -> None:
    """Let `pickle` find each class under its earlier module. `secant.optimizers` was a module and is a package."""
    for old_name, new_name in _MOVED_MODULES.items():
        sys.modules[old_name] = import_module(new_name)
    vars(sys.modules["secant.optimizers"]).update(import_module("secant.optimizers.quasi_newton").FULL_BATCH_BY_NAME)


def migrate_pickle(state: Fields) -> Fields:
    """Convert an optimizer's pickled attributes. Formats 1 and 2 stored a single state, under "checkpoint"."""
    states = {"states": {0: state.pop("checkpoint")}} if "checkpoint" in state else {}
    return {"process_group": None, "shard_memory": False} | state | states


def migrate_fit_file(saved: Fields) -> Fields:
    """Return the content of a checkpoint file of `fit`, with the keys and names that earlier releases lack."""
    saved = _convert_dicts(saved, "numpy", _migrate_rng_states)
    rng_states = [states for _, states in saved["ranks"]]
    defaults = {"surcharge": (0.0, 0.0), "resampling": [None] * len(rng_states), "validation_seeds": rng_states}
    model = {name.removeprefix("_orig_mod.module.").replace("_orig_mod.", ""): v for name, v in saved["model"].items()}
    validation = saved["validation"] if saved["validation"] and saved["validation"][0] else None
    layers = saved["layers"] or ["Module"]  # `fit` substitutes an empty module if it trains bare tensors
    return defaults | saved | {"model": model, "layers": layers, "validation": validation}


def _migrate_rng_states(states: Fields) -> Fields:
    if not isinstance(legacy := states["numpy"], tuple):  # the first release stored NumPy's legacy tuple
        return states
    return states | {"numpy": (legacy[0], np.frombuffer(legacy[1], np.uint32).tolist(), *legacy[2:])}


def migrate_header(state: Mapping[str, Any], load_header: Callable[[Any], Fields]) -> Fields:
    """Return the header in `state` with current options. Its "version" tells `migrate_run` where to start."""
    version = state["format_version"]
    header = dict(state) if version == 1 else state["run"][0] if version == 2 else load_header(state["run"])
    options = header.get("recipe", {})  # absent for the Adam warm-up
    if version == 2:
        header = _convert_dicts(header, "data", lambda rows: rows["data"] | {"count": rows["count"]})
    if version <= 2 and (options.get("update"), options.get("momentum")) == ("kronecker", 0.75):
        options = options | {"momentum": 0.85}  # the default rose when the newest gradient got its own weight
    if options.get("update") == "kronecker":  # it never read `damping`
        options = {name: value for name, value in options.items() if name != "damping"}
    if options.get("update") == "gauss-newton":
        options = {name: options[name] for name in ("momentum", "memory_budget")}
    return {"groups": []} | header | {"recipe": options, "version": version}


def migrate_run(run: Fields, parameters: FlatParameters) -> Fields:
    """Convert the driver's state, `run["session"]`, from format `run["version"]` through each later one."""
    if run["version"] == 1:
        run = _migrate_from_1(run, parameters.accepted)
    if run["version"] <= 2:  # the Adam warm-up stored only the engine
        run["session"] = _migrate_from_2(run.get("engine", run), parameters.reducer)
    if run["version"] <= 3:
        _migrate_from_3(run["session"]["solver"])
    if run["version"] <= 5:
        _migrate_from_5(run["session"], parameters.accepted)
    return run


def _convert_dicts(tree: Fields, key: str, convert: Callable[[Fields], Any]) -> Fields:
    """Return a copy of `tree` with `convert` applied to each dict that has `key`."""

    def has_key(node: Any) -> bool:
        return isinstance(node, dict) and key in node

    return dict(tree_map(lambda node: convert(node) if has_key(node) else node, tree, is_leaf=has_key))


def _migrate_from_1(run: Fields, position: torch.Tensor) -> Fields:
    run = tree_map(
        lambda node: node.to(position, copy=True) if torch.is_tensor(node) else node,
        run,
        is_leaf=lambda node: isinstance(node, dict) and "host" in node,
    )
    return _convert_dicts(run, "data", lambda rows: {"rows": [rows["data"]], "count": len(rows["data"])})


def _migrate_from_2(engine: Fields, reducer: Reducer) -> Fields:
    trail, watch, memory = engine["trail"], engine.get("watch", {}), _migrate_memory_from_2(engine["memory"], reducer)
    point_fields = {"record": "point", "projection": None, "position_norm": 0.0}
    points = [
        point | point_fields | {"norm": point["norm"] or reducer.compute_norm(point["gradient"])}
        for point in trail["points"]
    ]
    current, previous, *pair_ends = (None if index is None else points[index] for index in trail["roles"])
    pair = None
    if step := trail["step"]:
        pair = {"record": "pair", "start": pair_ends[0], "end": pair_ends[1], "end_slope": trail["end_slope"]}
        pair["step"] = step | {"record": "step", "share": 1.0}
    if "basis" in memory:
        memory["gradients"] = {point["evaluation"]: point["coordinates"] for point in points if point["coordinates"]}
        memory["last_step"] = (step or {}).get("coordinates") or {"host": memory["basis"]["triangle"]["host"][0] * 0}
    velocity, offset, slopes = trail["velocity"], trail["offset"], None
    if "schedule" in engine:  # on mini-batches, the next step made the current point the previous one
        previous = current
    elif previous and current and velocity is not None:
        slopes = tuple(reducer.compute_dots((previous["gradient"], velocity), (current["gradient"], velocity)))
    anchors = engine["anchor"] | {"velocity": velocity, "offset": offset, "previous": previous, "slopes": slopes}
    solver = engine | engine["anchor"] | {"memory": memory, "anchors": anchors, "pair": pair}
    solver["control"] = engine.get("control", {}) | {"ever_missed": True}
    solver |= {"velocity": velocity, "lead": offset}
    if "layers" in memory:  # the Kronecker factors and step sizes have changed, and are estimated again
        kept = {name: memory[name] for name in ("momentum", "unit", "steps")}
        solver |= {"memory": kept | {"recent": memory["recent"] | {"count": 0}}, "sizes": {}}
    elif "schedule" in engine:
        solver |= {"schedule": engine["schedule"] | {"reach": 1.0}, "limit": {}}
    elif "progress" not in engine:  # the Adam warm-up
        solver = {"moments": memory["rows"], "steps": memory["steps"], "failed": bool(engine["outcome"])}
    return {
        "problem": engine["objective"] | {"point": current, "seen_noise": watch.get("seen_noise", 0.0)},
        "environment": {"random": engine["objective"]["random"]},
        "monitor": {"expects_change": watch.get("doubt"), "credit": watch.get("credit")},
        "solver": solver,
        "iterations": engine["iterations"],
        "stop": engine["outcome"].replace("starved", "one_evaluation"),
    }


def _migrate_memory_from_2(memory: Fields, reducer: Reducer) -> Fields:
    if "model" in memory:
        basis, model = memory["basis"], memory["model"]
        triangle, settled_count = basis["triangle"]["host"].cpu().clone(), basis["settled"]
        triangle[:settled_count] = torch.eye(settled_count, len(triangle), device="cpu")  # these rows were implicit
        return memory | {
            "basis": basis | {"triangle": {"host": triangle}},
            "model": model | {"matrix": model["storage"]},
        }
    if "order" not in memory:
        return memory
    count, is_sr1 = memory["rows"]["count"], "middle" in memory
    capacity = len(memory["middle"]["host"]) if is_sr1 else 2 * len(memory["stiffness"]["host"])
    parts = [part[:count].flatten(1) for part in memory["rows"]["rows"]]
    gram = torch.zeros(capacity + 3, capacity + 3, dtype=torch.float64, device="cpu")
    products = reducer.reduce_sums([compute_inner_products(part, part) for part in parts])
    gram[:count, :count] = torch.from_numpy(sum(products))
    if not is_sr1:  # "stiffness" was ordered by age, and is ordered by slot
        by_age = memory["stiffness"]["host"].cpu()
        memory["stiffness"] = {"host": by_age.clone()}
        memory["stiffness"]["host"][memory["order"]] = by_age[: len(memory["order"])]
    return memory | {"gram": {"host": gram}}


def _migrate_from_3(solver: Fields) -> None:
    if "limit" in solver:  # the paper's mini-batch methods
        solver["schedule"]["filled"] = True
        solver |= {"scaling": solver["limit"], "growth": None if solver["limit"] is None else {}}


def _migrate_from_5(driver: Fields, position: torch.Tensor) -> None:
    environment = driver["environment"]
    for component, names in (("replay", {"random"}), ("edits", {"calls", "closure_edits"})):
        environment[component] = {name: environment.pop(name) for name in names & environment.keys()}
    solver = driver["solver"].get("quasi_newton", driver["solver"])
    solver |= solver.pop("state", {})
    if (pair := solver.get("pair")) and np.shape(pair["start"]["gradient"]) != position.shape:
        solver["anchors"].pop("chain", None)  # an interpolated gradient was not stored, so no anchor may follow from it
    memory = solver.get("memory", {})  # Auto's preconditioner stored its tensors as host arrays
    if "gathered" in memory:
        memory["gathered"] = [gradient["host"].to(position) for gradient in memory["gathered"]]
    if preconditioner := memory.get("preconditioner"):
        for name in ("variances", "left_out"):
            preconditioner[name] = preconditioner[name] and preconditioner[name]["host"].to(position.device)


def migrate_hess_inv(state: Fields) -> Fields:
    """Up to version 0.4.1, a pickled `hess_inv` of `scipy_method` stored its matrix as `_spare`."""
    return {"_objective": None, "_error_message": "", "_fallback": state.get("_spare")} | state
