"""Solve Burgers' equation with a physics-informed network, and plot the solution and its error.

    u_t + u·u_x = ν·u_xx on [−1, 1] × [0, 1],  ν = 0.01/π,  u(x, 0) = −sin(πx),  u(±1, t) = 0

The problem is from Raissi, Perdikaris and Karniadakis (2019). New points are drawn whenever `fit` calls `resample`,
more densely where the residual is large (Wu, Zhu, Tan, Kartha and Lu, 2023).
"""

import argparse
import math
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

import secant

NU = 0.01 / math.pi
POINT_COUNT, CANDIDATE_COUNT = 4000, 16_000
TORCH_RESAMPLING_PERIOD = 400  # iterations of torch.optim.LBFGS between draws


def compute_exact_solution(points):
    """The Cole-Hopf solution: a weighted mean of the initial values, by the trapezoid rule."""
    z = torch.linspace(-12, 12, 601, dtype=torch.float64)
    source = math.pi * (points[:, :1] - (4 * NU * points[:, 1:]).sqrt() * z)
    weights = torch.softmax(-z.square() - source.cos() / (2 * math.pi * NU), dim=1)
    return -(weights * source.sin()).sum(1)


class Burgers:
    def __init__(self):
        hidden = [layer for _ in range(3) for layer in (nn.Linear(20, 20), nn.Tanh())]
        self.model = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), *hidden, nn.Linear(20, 1)).double()
        for layer in self.model[::2]:
            nn.init.xavier_normal_(layer.weight)
        self.points = self.sample_uniform(POINT_COUNT)
        self.axes = [torch.linspace(start, 1, count, dtype=torch.float64) for start, count in ((-1, 512), (0, 101))]
        self.grid = torch.cartesian_prod(*self.axes)
        self.reference = compute_exact_solution(self.grid)

    @staticmethod
    def sample_uniform(count):
        return torch.rand(count, 2, dtype=torch.float64) * torch.tensor([2, 1]) - torch.tensor([1, 0])

    def compute_u(self, points):
        """This form satisfies the initial and boundary conditions exactly."""
        x, t = points.unbind(1)
        return t * (1 - x * x) * self.model(points)[:, 0] - torch.sin(math.pi * x)

    def compute_residual(self, points):
        points = points.detach().requires_grad_()
        u = self.compute_u(points)
        u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
        return u_t + u * u_x - NU * u_xx

    def compute_loss(self):
        return self.compute_residual(self.points).square().mean()

    def resample(self):
        candidates = self.sample_uniform(CANDIDATE_COUNT)
        candidates[::2, 0] **= 5  # concentrate half of them near the shock at x = 0, which is 0.01 wide
        magnitude = self.compute_residual(candidates).detach().abs()
        self.points = candidates[torch.multinomial(magnitude / magnitude.mean() + 1, POINT_COUNT)]

    @torch.no_grad()
    def compute_error(self):
        return ((self.compute_u(self.grid) - self.reference).norm() / self.reference.norm()).item()


def train_with_secant(problem, seconds, resample, is_accurate):
    secant.fit(
        problem.model, problem.compute_loss, resample=resample, max_seconds=seconds, callback=lambda row: is_accurate()
    )


def train_with_torch(problem, seconds, resample, is_accurate):
    params, deadline = list(problem.model.parameters()), time.perf_counter() + seconds
    optimizer = torch.optim.LBFGS(
        params, max_iter=TORCH_RESAMPLING_PERIOD, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = problem.compute_loss()
        loss.backward(inputs=params)
        return loss

    while not is_accurate() and time.perf_counter() < deadline:
        optimizer.step(closure)
        resample()


@torch.no_grad()
def plot_results(problem, errors, path):
    figure = Figure(figsize=(13, 3.4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    x, t = (axis.numpy() for axis in problem.axes)
    u = problem.compute_u(problem.grid)
    for axes, values, title in ((left, u, "u"), (middle, u - problem.reference, "u − exact")):
        limit = values.abs().max().item()
        mesh = axes.pcolormesh(t, x, values.view(len(x), len(t)).numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit)
        figure.colorbar(mesh)
        axes.set(title=title, xlabel="t", ylabel="x")
    right.semilogy(*zip(*errors, strict=True))
    right.set(title="relative L2 error", xlabel="seconds")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--optimizer", choices=("secant", "torch"), default="secant")
    parser.add_argument("--minutes", type=float, default=15, help="the time limit for training")
    parser.add_argument("--target", type=float, default=1e-7, help="stop at this relative L2 error")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("results/burgers.png"))
    options = parser.parse_args()
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(options.seed)
    problem, errors, start = Burgers(), [], time.perf_counter()

    def resample():
        errors.append((time.perf_counter() - start, problem.compute_error()))
        problem.resample()

    def is_accurate():
        return bool(errors) and errors[-1][1] <= options.target and problem.compute_error() <= options.target

    train = train_with_secant if options.optimizer == "secant" else train_with_torch
    train(problem, 60 * options.minutes, resample, is_accurate)
    errors.append((time.perf_counter() - start, problem.compute_error()))
    plot_results(problem, errors, options.plot)
    print("Relative L2 error {1:.2e} after {0:.0f} s. The plot is in {2}".format(*errors[-1], options.plot))


if __name__ == "__main__":
    main()
