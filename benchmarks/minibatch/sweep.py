"""The mini-batch defaults at many scales: the final test loss, as a multiple of tuned AdamW's."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch

import secant
from benchmarks.harness.minibatch_runs import compute_final_error, create_adamw, load_or_compute
from benchmarks.harness.tables import print_table
from benchmarks.minibatch.settings import SETTINGS
from secant.optimizers.stochastic import ONLINE_BY_NAME

ADAMW_LEARNING_RATES = 1e-4, 1e-3, 1e-2, 1e-1, 1


def compute_best_adamw_error(setting, seed):
    return min(
        compute_final_error(SETTINGS[setting], seed, partial(create_adamw, lr=lr), cosine_decay=True)
        for lr in ADAMW_LEARNING_RATES
    )


def compute_loss_ratio(method, setting, seed, output_directory):
    best = load_or_compute(
        output_directory / "batch_sweep" / f"{setting} {seed}.json", partial(compute_best_adamw_error, setting, seed)
    )
    return compute_final_error(SETTINGS[setting], seed, getattr(secant, method)) / best


def summarize_method(method, options):
    ratios = {
        setting: np.median([compute_loss_ratio(method, setting, seed, options.out) for seed in range(options.seeds)])
        for setting in SETTINGS
    }
    values, worst = np.array(list(ratios.values())), sorted(ratios, key=ratios.get, reverse=True)[:3]
    worst_description = "; ".join(f"{setting}: {ratios[setting]:.2g}" for setting in worst)
    return (
        method,
        f"{(values <= 2).sum()} of {len(values)}",
        (values < 1).sum(),
        f"{np.median(values):.2f}",
        worst_description,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--methods", nargs="+", choices=ONLINE_BY_NAME, default=list(ONLINE_BY_NAME))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    header = "class", "within 2×", "below AdamW", "median", "the worst settings"
    print_table(header, (summarize_method(method, options) for method in options.methods))


if __name__ == "__main__":
    main()
