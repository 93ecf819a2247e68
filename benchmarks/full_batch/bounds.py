"""Time to equal loss against SciPy's L-BFGS-B, on problems with bounds."""

import argparse
import math
from functools import partial
from statistics import geometric_mean, median

import numpy as np
import scipy.optimize
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import secant
from benchmarks.harness.tables import print_table
from benchmarks.harness.traces import Trace
from benchmarks.problems.supervised import Problem, mlp, partials, uniform

MAX_EVALUATIONS = 600


def draw_discs(flatten_bound):
    """Discs on black, some of them at full brightness."""
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, flatten_bound)] * 2)
    discs = (grid[:, None] - torch.rand(12, 2)).norm(dim=2) < 0.15 * torch.rand(12) + 0.03
    return (discs * (0.3 + torch.rand(12))).sum(1).clamp(max=1).view(1, 1, flatten_bound, flatten_bound)


def wrap_parameters(*tensors):
    return nn.ParameterList(tensors)


def deblurring():
    kernel = (-(torch.arange(-4.0, 5) ** 2) / 6).softmax(0)

    def apply_blur(image):
        return functional.conv2d(functional.conv2d(image, kernel.view(1, 1, 9, 1)), kernel.view(1, 1, 1, 9))

    observed, image = apply_blur(draw_discs(96)), wrap_parameters(torch.full((1, 1, 96, 96), 0.5))
    observed += 0.003 * torch.randn_like(observed)
    return Problem(image, lambda: (apply_blur(image[0]) - observed).square().sum() + 1e-4 * image[0].square().sum()), [
        (0, 1)
    ]


def style_transfer():
    """Gatys's loss, on the features of a random network."""
    first, second = nn.Conv2d(3, 12, 3).requires_grad_(False), nn.Conv2d(12, 16, 3, 2).requires_grad_(False)

    def compute_features(image):
        maps = [shallow := functional.silu(4 * first(image - 0.5)), functional.silu(4 * second(shallow))]
        return maps[1], [(flat := each[0].flatten(1)) @ flat.T / flat.shape[1] for each in maps]

    content, style = torch.cat([draw_discs(40) for _ in range(3)], 1), torch.rand(1, 3, 20, 20).round()
    content_features, grams = compute_features(content)[0], compute_features(functional.interpolate(style, 40))[1]
    image = wrap_parameters(content)

    def compute_loss():
        deep, image_grams = compute_features(image[0])
        return functional.mse_loss(deep, content_features) + 30 * sum(map(functional.mse_loss, image_grams, grams))

    return Problem(image, compute_loss), [(0, 1)]


def factorisation():
    table = torch.randn(200, 10).relu() @ torch.randn(10, 120).relu() + 0.05 * torch.rand(200, 120)
    factors = wrap_parameters(torch.rand(200, 10), torch.rand(10, 120))
    return Problem(factors, lambda: (factors[0] @ factors[1] - table).square().mean()), [(0, None)] * 2


def inverse_heat():
    """A network for u, and the diffusivity 0.01 in u_t = k·u_xx."""
    net, inner, observed = (
        mlp(2, 16, 16, 1),
        uniform(400, (0, 1), (0, 1)).requires_grad_(),
        uniform(100, (0, 1), (0, 1)),
    )
    values, k = (
        (2 * math.pi * observed[:, 0]).sin() * (-0.04 * math.pi**2 * observed[:, 1]).exp(),
        wrap_parameters(torch.tensor(0.5)),
    )

    def compute_loss():
        u_x, u_t = partials(net(inner), inner)
        return (u_t - k[0] * partials(u_x, inner)[0]).square().mean() + functional.mse_loss(net(observed)[:, 0], values)

    return Problem(nn.ModuleList([net, k]), compute_loss), [(None, None)] * 6 + [(0, None)]


def obstacle():
    """A membrane's energy above an obstacle."""
    barrier, height = functional.avg_pool2d(draw_discs(72), 9, 1)[0, 0] - 0.3, wrap_parameters(torch.ones(64, 64))

    def compute_loss():
        padded = functional.pad(height[0], (1, 1, 1, 1))
        return padded.diff(dim=0).square().sum() + padded.diff(dim=1).square().sum() + 2e-3 * height[0].sum()

    return Problem(height, compute_loss), [(barrier, None)]


def gaussian_process():
    """Relevance weights for eight inputs, of which three matter."""
    x = torch.rand(150, 8)
    y = (5 * x[:, :1]).sin() + x[:, 1:2] * x[:, 2:3] + 0.05 * torch.randn(150, 1)
    squares, hyperparameters = (
        (x[:, None] - x).square(),
        wrap_parameters(torch.ones(8), torch.tensor(1.0), torch.tensor(0.1)),
    )

    def compute_loss():
        kernel = hyperparameters[1] * (-squares @ hyperparameters[0]).exp() + hyperparameters[2] * torch.eye(150)
        factor = torch.linalg.cholesky(kernel)
        return torch.linalg.solve_triangular(factor, y, upper=False).square().sum() / 2 + factor.diag().log().sum()

    return Problem(hyperparameters, compute_loss), [(0, 100), (1e-2, 100), (1e-4, 10)]


def lasso():
    """L1-regularised logistic regression, with the weights split into two non-negative parts."""
    x = torch.randn(500, 1000) + 0.5 * torch.randn(500, 1)
    y, parts = (x[:, :20] @ torch.randn(20) > 0).to(x.dtype), wrap_parameters(torch.zeros(2, 1000))

    def compute_loss():
        return functional.binary_cross_entropy_with_logits(x @ (parts[0][0] - parts[0][1]), y) + 3e-3 * parts[0].sum()

    return Problem(parts, compute_loss), [(0, None)]


PROBLEMS = [deblurring, style_transfer, factorisation, inverse_heat, obstacle, gaussian_process, lasso]


def run_secant(name, bounds, recorder):
    groups = [{"params": [param], "bounds": limits} for param, limits in zip(recorder.params, bounds, strict=True)]
    optimizer = getattr(secant, name)(groups, max_iter=10**6)
    recorder.start()
    optimizer.step(recorder.closure)


def run_lbfgsb(history, bounds, recorder):
    def compute_loss_and_gradient(x):
        vector_to_parameters(torch.tensor(x), recorder.params)
        return recorder.closure().item(), parameters_to_vector(p.grad for p in recorder.params).numpy()

    def flatten_bound(index, missing):
        limits = (torch.as_tensor(missing if pair[index] is None else pair[index]) for pair in bounds)
        return np.concatenate([end.expand_as(p).flatten() for end, p in zip(limits, recorder.params, strict=True)])

    start, box = (
        parameters_to_vector(recorder.params).detach().numpy(),
        (flatten_bound(0, -math.inf), flatten_bound(1, math.inf)),
    )
    options = {"maxcor": history, "ftol": 0, "gtol": 0}
    recorder.start()
    scipy.optimize.minimize(
        compute_loss_and_gradient,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(*box),
        options=options,
    )


def measure_trace(build, seed, solver, **budget):
    torch.manual_seed(seed)
    problem, bounds = build()
    return Trace.measure(partial(solver, bounds), problem, **budget)


def compute_speedups(trace, peer):
    """Return the speed-up in evaluations and in seconds, to a relative 1e-6 of the lowest loss that both reach."""
    target = max(trace.losses[-1], peer.losses[-1])
    i, j = (int(np.argmax(each.losses <= target + 1e-6 * abs(target))) for each in (trace, peer))
    return (j + 1) / (i + 1), peer.seconds[j] / trace.seconds[i]


def run_case(build, seed, names):
    peers = [
        measure_trace(build, seed, partial(run_lbfgsb, history), evaluations=MAX_EVALUATIONS) for history in (10, 100)
    ]
    min_loss, seconds = min(peer.losses[-1] for peer in peers), max(peer.seconds[-1] for peer in peers)
    for name in names:
        budget = {"evaluations": 10**6, "seconds": seconds, "target": min_loss - 1e-3 * abs(min_loss)}
        trace = measure_trace(build, seed, partial(run_secant, name), **budget)
        yield (
            *compute_speedups(trace, peers[0]),
            *compute_speedups(trace, peers[1]),
            (trace.losses[-1] - min_loss) / abs(min_loss),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", default=["QuasiNewton", "Auto"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    results = np.array(
        [[list(run_case(build, seed, options.methods)) for seed in range(options.seeds)] for build in PROBLEMS]
    )
    for name, cases in zip(options.methods, results.transpose(2, 0, 1, 3), strict=True):
        ratios = [[median(column) for column in each.T[:4]] for each in cases]
        rows = [
            (build.__name__, *(f"{ratio:.1f}×" for ratio in medians), f"{each[:, 4].max():.0e}")
            for build, medians, each in zip(PROBLEMS, ratios, cases, strict=True)
        ]
        rows.append(("geometric mean", *(f"{geometric_mean(column):.1f}×" for column in zip(*ratios, strict=True)), ""))
        print_table((name, "evaluations, m = 10", "time", "evaluations, m = 100", "time", "worst excess"), rows)


if __name__ == "__main__":
    main()
