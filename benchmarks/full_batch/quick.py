"""Evaluations and processor time to a fixed loss on small problems, to compare two versions of a heuristic."""

import argparse
import time
from statistics import geometric_mean

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import secant
from benchmarks.harness.tables import print_table
from benchmarks.problems.supervised import mlp, partials, uniform

MAX_EVALUATIONS = 800  # a run that misses its target counts twice this


def create_regression(activation, widths, sample_count, scale=1.0, offset=0.0):
    model, x = mlp(2, *widths, 1, activation=activation), uniform(sample_count, (-1, 1), (-1, 1))
    y = scale * (4 * x[:, :1]).sin() * (2 * x[:, 1:]).cos() + offset
    return model, lambda: mse_loss(model(x), y) / scale**2


def create_pinn():
    model, x = mlp(1, 16, 16, 1), torch.linspace(-1, 1, 64)[:, None].requires_grad_()

    def compute_loss():
        (u_x,) = partials((1 - x**2) * model(x), x)
        return mse_loss(partials(u_x, x)[0] / 40, -(2 * torch.pi * x[:, 0].detach()).sin())

    return model, compute_loss


def create_classifier():
    model, x = mlp(8, 24, 3, activation=nn.SiLU), torch.randn(200, 8)
    labels = torch.stack([x[:, 0] * x[:, 1], x[:, 2].abs() - 1, x[:, 3].sin()], 1).argmax(1)
    return model, lambda: cross_entropy(model(x), labels) + 1e-6 * sum(p.square().sum() for p in model.parameters())


def create_autoencoder():
    model, x = mlp(16, 12, 3, 12, 16), (torch.randn(100, 3) @ torch.randn(3, 16) / 2).tanh()
    return model, lambda: mse_loss(model(x), x) / x.var()


def create_rosenbrock():
    (w,) = model = nn.ParameterList([0.5 * torch.randn(60)])
    return model, lambda: (100 * (w[1::2] - w[::2] ** 2) ** 2 + (1 - w[::2]) ** 2).sum().add(1).sqrt().sub(1)


# The builder, the dtype and the target loss.
PROBLEMS = {
    "tanh": (lambda: create_regression(nn.Tanh, (16, 16), 150), torch.float64, 3e-6),
    "wide": (lambda: create_regression(nn.Tanh, (48, 48), 100), torch.float32, 1e-6),
    "relu": (lambda: create_regression(nn.ReLU, (24, 24), 150), torch.float32, 2e-4),
    "offset": (lambda: create_regression(nn.GELU, (16, 16), 100, 100.0, 300.0), torch.float64, 3e-5),
    "pinn": (create_pinn, torch.float64, 1e-7),
    "classifier": (create_classifier, torch.float32, 3e-3),
    "autoencoder": (create_autoencoder, torch.float32, 2e-3),
    "rosenbrock": (create_rosenbrock, torch.float64, 1e-8),
}


def measure_run(method, name, seed):
    """Return the evaluations and the seconds that `method` needs for the problem's target."""
    build, dtype, target = PROBLEMS[name]
    torch.set_default_dtype(dtype)
    torch.manual_seed(seed)
    model, compute_loss = build()
    optimizer = getattr(secant, method)(model.parameters())

    def closure():
        (loss := compute_loss()).backward()
        return loss

    start = time.process_time()
    while optimizer.step(closure) > target:
        report = optimizer.report
        if report.evaluations >= MAX_EVALUATIONS or report.status != "running":
            return 2 * MAX_EVALUATIONS, (time.process_time() - start) * 2 * MAX_EVALUATIONS / report.evaluations
    return optimizer.report.evaluations, time.process_time() - start


def measure_problems(method, seed_count=2, names=PROBLEMS):
    """Return the geometric means over the seeds, by problem, and their geometric mean under "all"."""
    runs = {name: [measure_run(method, name, seed) for seed in range(seed_count)] for name in names}
    runs["all"] = [run for own in runs.values() for run in own]
    return {name: [geometric_mean(column) for column in zip(*own, strict=True)] for name, own in runs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="Auto")
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    results = measure_problems(options.method, options.seeds)
    rows = ((name, f"{count:.0f}", f"{seconds:.3f}") for name, (count, seconds) in results.items())
    print_table(("problem", "evaluations", "seconds"), rows)


if __name__ == "__main__":
    main()
