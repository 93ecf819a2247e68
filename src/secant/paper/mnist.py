"""Section 5.2 of the paper: two networks learn MNIST from mini-batches."""

import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import secant
from secant.paper import mnist_files
from secant.paper.figures import Panel, write_results
from secant.paper.mnist_files import Split
from secant.paper.trials import ADAM, GD, NAG, Record, run_methods

METHODS: dict[str, Callable[[list[Tensor]], Any]] = {
    "SGD": GD,
    "NAG": NAG,
    "Adam": ADAM,
    "oLBFGS-1": secant.OLBFGS1.as_published,
    "oLBFGS": secant.OLBFGS.as_published,
    "oLNAQ": secant.OLNAQ.as_published,
    "oL-SR1": secant.OLSR1.as_published,
    "oL-SR1-N": secant.OLSR1N.as_published,
    "oL-MoSR1": secant.OLMoSR1.as_published,
}
_INTERVAL_COUNT = 20  # between measurements in a trial, enough for a smooth curve
_MEASURED_IMAGES = 5000  # for the training loss; all 50,000 would take longer than the training
_CHUNK_SIZE = 500  # images per forward pass of a measurement, to limit memory
_PANELS = (
    Panel("train_loss", "training loss", visible_fraction=0.6),
    Panel("test_loss", "test loss", visible_fraction=0.6),
    Panel("test_accuracy", "test accuracy, %", visible_fraction=0.6, is_maximized=True),
)


def build_mlp() -> nn.Module:
    """Return the 784-100-50-10 network."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 50), nn.ReLU(), nn.Linear(50, 10))


def build_lenet() -> nn.Module:
    """LeNet-5, with 61,706 parameters."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 120, 5), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    return model.to(memory_format=torch.channels_last)


# Each experiment's network, batch size and title.
EXPERIMENTS = {"mnist-mlp": (build_mlp, 128, "784-100-50-10"), "lenet": (build_lenet, 256, "LeNet-5")}


def _iterate_batches(split: Split, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    while True:
        for indices in torch.randperm(len(split.labels)).split(size):
            yield split.images[indices] / 255, split.labels[indices]


@torch.no_grad()
def _compute_metrics(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[float, float]:
    logits = torch.cat([model(part / 255) for part in images.split(_CHUNK_SIZE)])
    return cross_entropy(logits, labels).item(), 100 * (logits.argmax(1) == labels).float().mean().item()


def run_trial(method: str, seed: int, experiment: str, iterations: int, data: Path) -> Record:
    """Return losses, accuracy and costs at even intervals. The seconds are CPU time, without these measurements."""
    training, test = mnist_files.load_splits(data)
    build_model, batch_size, _ = EXPERIMENTS[experiment]
    torch.manual_seed(seed)
    model = build_model()
    optimizer, batches = METHODS[method](list(model.parameters())), _iterate_batches(training, batch_size)
    iteration, evaluations, seconds, rows = 0, 0, 0.0, []

    def closure(images: Tensor, labels: Tensor) -> Tensor:
        nonlocal evaluations
        evaluations += 1
        optimizer.zero_grad()
        loss = cross_entropy(model(images), labels)
        loss.backward()
        return loss

    for next_iteration in np.unique(np.linspace(0, iterations, _INTERVAL_COUNT + 1).round().astype(int)).tolist():
        start = time.thread_time()
        for batch in islice(batches, next_iteration - iteration):
            optimizer.step(partial(closure, *batch))
        iteration, seconds = next_iteration, seconds + time.thread_time() - start
        train_loss, _ = _compute_metrics(model, *(part[:_MEASURED_IMAGES] for part in training))
        rows.append((iteration, evaluations, seconds, train_loss, *_compute_metrics(model, *test)))
    names = "iterations", "evaluations", "seconds", "train_loss", "test_loss", "test_accuracy"
    return dict(zip(names, np.array(rows).T, strict=True))


def run_experiment(
    experiment: str, output_directory: Path, trial_count: int, iterations: int, data: Path | None
) -> str:
    """Write Figure 2 or 3 and its data to `output_directory`, and return a table of the final results."""
    data = (data or mnist_files.download_files()).expanduser().resolve()
    checksum = 0  # trials on other data must not be resumed
    for split in mnist_files.load_splits(data):
        for part in split:
            checksum = zlib.crc32(part.numpy().tobytes(), checksum)
    directory = output_directory / "trials" / f"{experiment}_{iterations}_{checksum:08x}"
    trial = partial(run_trial, experiment=experiment, iterations=iterations, data=data)
    by_method = run_methods(trial, METHODS, trial_count, directory)
    _, batch_size, network = EXPERIMENTS[experiment]
    title = f"MNIST, {network}, batches of {batch_size}, mean of {trial_count} trials"
    return write_results(by_method, _PANELS, output_directory, experiment, title)
