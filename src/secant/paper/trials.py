"""Runs independent trials on all cores and caches them on disk, so that an interrupted experiment resumes."""

import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import torch
from tqdm.auto import tqdm

from secant.linalg.host import Array

Record = dict[str, Array]
# The first-order methods of all three figures, at "default values": for GD and NAG, those of Keras.
GD = partial(torch.optim.SGD, lr=0.01)
NAG = partial(GD, momentum=0.9, nesterov=True)
ADAM = partial(torch.optim.Adam, fused=True)


def run_methods(
    run_trial: Callable[[str, int], Record], methods: Collection[str], trial_count: int, directory: Path
) -> dict[str, list[Record]]:
    """Return `run_trial(method, seed)` for each method and seed."""
    seeds = range(trial_count)
    trials = {f"{method}_{seed}": partial(run_trial, method, seed) for seed in seeds for method in methods}
    records = run_trials(trials, directory)
    return {method: [records[f"{method}_{seed}"] for seed in seeds] for method in methods}


def run_trials(trials: Mapping[str, Callable[[], Record]], directory: Path) -> dict[str, Record]:
    """Run each named trial that is not cached in `directory`, and return the records of all."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = {name: directory / f"{name}.npz" for name in trials}
    jobs = [joblib.delayed(_run_and_save)(trials[name], path) for name, path in paths.items() if not _load_record(path)]
    finished = joblib.Parallel(n_jobs=-1, batch_size=1, return_as="generator_unordered")(jobs)
    list(tqdm(finished, total=len(trials), initial=len(trials) - len(jobs), unit="trial", smoothing=0))
    return {name: _load_record(path) for name, path in paths.items()}


def _run_and_save(trial: Callable[[], Record], path: Path) -> None:
    torch.set_num_threads(1)  # so that the times are comparable
    record, temporary_path = trial(), path.with_suffix(".part")
    with temporary_path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **record)
    temporary_path.replace(path)


def _load_record(path: Path) -> Record:
    """Return an empty record if the file is missing or corrupt."""
    try:
        with path.open("rb") as file, np.load(file) as saved:
            return dict(saved)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error):
        return {}
