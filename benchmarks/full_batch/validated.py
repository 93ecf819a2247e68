"""The test error of `fit` with a validation set on noisy data, under `Auto` and `QuasiNewton`."""

import argparse
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from torch.nn.functional import mse_loss

import secant
from benchmarks.harness.tables import print_table
from benchmarks.problems.supervised import mlp

TABLES = {"airfoil": "airfoil_self_noise.csv", "concrete": "Concrete_Data.csv", "wine": "winequality-red.csv"}
NOISE_LEVELS = {"ripple, noise 0.1": 0.1, "ripple, noise 0.01": 0.01}


def load_samples(name, data):
    if name in NOISE_LEVELS:
        x = 2 * torch.rand(1000, 2, dtype=torch.float64) - 1
        return x, (4 * x[:, :1]).sin() * (3 * x[:, 1:]).cos() + NOISE_LEVELS[name] * torch.randn(1000, 1)
    lines = (data / "tabular" / TABLES[name]).read_text().replace(";", ",").splitlines()
    table = torch.from_numpy(np.loadtxt(lines[1:], delimiter=","))
    table = ((table - table.mean(0)) / table.std(0))[torch.randperm(len(table))]
    return table[:, :-1], table[:, -1:]


def run_trial(name, data, optimizer, seed):
    """Return the test error and the seconds. The split is 60 : 20 : 20."""
    torch.manual_seed(seed)
    x, y = load_samples(name, data)
    model, split_indices = mlp(x.shape[1], 24, 24, 1).double(), [len(x) * 3 // 5, len(x) * 4 // 5]
    parts = zip(x.tensor_split(split_indices), y.tensor_split(split_indices), strict=True)
    train, validation, test = (lambda part=part: mse_loss(model(part[0]), part[1]) for part in parts)
    start = time.process_time()
    secant.fit(model, train, validation=validation, optimizer=optimizer, progress=False)
    return test().item(), time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="directory with tabular/")
    parser.add_argument("--seeds", type=int, default=10)
    options, rows = parser.parse_args(), []
    for name in (*TABLES, *NOISE_LEVELS):
        means = []
        for optimizer in ("QuasiNewton", "Auto"):
            results = [run_trial(name, options.data, optimizer, seed) for seed in range(options.seeds)]
            means.append([geometric_mean(column) for column in zip(*results, strict=True)])
        (reference_error, reference_time), (auto_error, auto_time) = means
        rows.append(
            (
                name,
                f"{reference_error:.3g}",
                f"{auto_error:.3g}",
                f"{auto_error / reference_error:.3f}×",
                f"{auto_time / reference_time:.2f}×",
            )
        )
    print_table(("data", "`QuasiNewton`", "`Auto`", "test error", "time"), rows)


if __name__ == "__main__":
    main()
