"""One Poisson problem, written in many ways: the time that each needs for the error of the plain form."""

import argparse
import math
import time
from functools import partial
from statistics import geometric_mean

import torch
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, stack_module_state, vmap
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import secant
from benchmarks.harness.tables import print_table

WIDTH = 32


class FactorizedLinear(nn.Linear):
    """Random weight factorization (Wang et al., 2022)."""

    def __init__(self, input_count, output_count):
        super().__init__(input_count, output_count)
        self.log_scale = nn.Parameter(1 + 0.1 * torch.randn(output_count, 1))
        self.weight.data /= self.log_scale.data.exp()

    def forward(self, x):
        return F.linear(x, self.log_scale.exp() * self.weight, self.bias)


class LowRankLinear(nn.Linear):
    def __init__(self, input_count, output_count):
        super().__init__(input_count, output_count)
        self.left, self.right = (
            nn.Parameter(torch.zeros(output_count, 2)),
            nn.Parameter(torch.randn(2, input_count) / 6),
        )

    def forward(self, x):
        return F.linear(x, self.weight + self.left @ self.right, self.bias)


class SlopedLinear(nn.Linear):
    """A trained slope per neuron (Jagtap et al., 2020)."""

    def __init__(self, input_count, output_count):
        super().__init__(input_count, output_count)
        self.slope = nn.Parameter(torch.full((output_count,), 0.1))

    def forward(self, x):
        return 10 * self.slope * super().forward(x)


class EinsumLinear(nn.Linear):
    def forward(self, x):
        return torch.einsum("...i,oi->...o", x, self.weight) + self.bias


class ChebyshevLayer(nn.Module):
    def __init__(self, input_count, output_count, degree=4):
        super().__init__()
        self.coefficients = nn.Parameter(
            torch.randn(input_count, output_count, degree + 1) / (input_count * (degree + 1))
        )

    def forward(self, x):
        basis = [torch.ones_like(x), x.tanh()]
        while len(basis) < self.coefficients.shape[2]:
            basis.append(2 * basis[1] * basis[-1] - basis[-2])
        return torch.einsum("bid,iod->bo", torch.stack(basis, 2), self.coefficients)


class PirateNet(nn.Module):
    """One gated residual block with factorized weights (Wang et al., 2024)."""

    def __init__(self, width=16):
        super().__init__()
        self.register_buffer("frequencies", 2 * torch.randn(2, width // 2))
        self.layers = nn.ModuleList(FactorizedLinear(width, width) for _ in range(5))
        self.skip, self.output = nn.Parameter(torch.zeros(())), FactorizedLinear(width, 1)

    def forward(self, x):
        features = hidden = torch.cat([(x @ self.frequencies).sin(), (x @ self.frequencies).cos()], 1)
        first, second = (layer(features).tanh() for layer in self.layers[:2])
        for layer in self.layers[2:4]:
            hidden = torch.lerp(second, first, layer(hidden).tanh())
        return self.output(self.skip * self.layers[4](hidden).tanh() + (1 - self.skip) * features)


class Ensemble(nn.Module):
    """The mean of three networks under `vmap`."""

    def __init__(self):
        super().__init__()
        members = [build_mlp(width=18) for _ in range(3)]
        stacked = stack_module_state(members)[0]
        self.names, self.values = list(stacked), nn.ParameterList(stacked.values())
        self.call_member = partial(functional_call, members[0])

    def forward(self, x):
        return vmap(lambda *own: self.call_member(dict(zip(self.names, own, strict=True)), x))(*self.values).mean(0)


class Labelled(torch.Tensor):
    pass


def build_mlp(create_layer=nn.Linear, create_activation=nn.Tanh, width=WIDTH):
    sizes = (2, width), (width, width), (width, 1)
    return nn.Sequential(*[part for size in sizes for part in (create_layer(*size), create_activation())][:-1])


def build_convolutional():
    return nn.Sequential(
        *(nn.Linear(2, 16), nn.Tanh(), nn.Unflatten(1, (4, 4))),
        *(nn.ConvTranspose1d(4, 8, 3), nn.Tanh(), nn.Conv1d(8, 8, 3, groups=2), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(32, 1)),
    )


def compute_laplacian(model, points):
    x = points.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return sum(torch.autograd.grad(gradient[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(2))


def trace_hessian(differentiate, model, points):
    return vmap(differentiate(lambda x: model(x)[0]))(points).diagonal(dim1=1, dim2=2).sum(1)


def compute_nested_jvps(model, points):
    directions = [unit.expand_as(points).clone() for unit in torch.eye(2)]
    return sum(jvp(lambda x, v=v: jvp(model, (x,), (v,))[1], (points,), (v,))[1][:, 0] for v in directions)


# The first two groups change the parameters, so that the plain form's error is a target only.
NETWORKS = {
    "plain": build_mlp,
    "weight_norm": partial(build_mlp, lambda *size: parametrizations.weight_norm(nn.Linear(*size))),
    "factorized": partial(build_mlp, FactorizedLinear),
    "low_rank_sum": partial(build_mlp, LowRankLinear),
    "masked": partial(build_mlp, lambda *size: prune.random_unstructured(nn.Linear(*size), "weight", 0.1)),
    "slopes": partial(build_mlp, SlopedLinear),
    "einsum": partial(build_mlp, EinsumLinear),
    "rms_norm": partial(build_mlp, nn.Linear, lambda: nn.Sequential(nn.RMSNorm(WIDTH), nn.Tanh())),
    "layer_norm": partial(build_mlp, nn.Linear, lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Tanh())),
    "convolutions": build_convolutional,
    "chebyshev_kan": partial(build_mlp, ChebyshevLayer, nn.Identity, 12),
    "pirate_net": PirateNet,
    "stacked": Ensemble,
}
LAPLACIANS = {
    "hessian": partial(trace_hessian, hessian),
    "jacfwd_grad": partial(trace_hessian, lambda function: jacfwd(grad(function))),
    "jacrev_jacrev": partial(trace_hessian, lambda function: jacrev(jacrev(function))),
    "nested_jvp": compute_nested_jvps,
    "subclass": lambda model, points: compute_laplacian(model, points.as_subclass(Labelled)),
}
LOSSES = {
    "huber": lambda residual, model: 2 * F.huber_loss(residual, torch.zeros_like(residual)),
    "smooth_l1": lambda residual, model: 2 * F.smooth_l1_loss(residual, torch.zeros_like(residual)),
    "log_cosh": lambda residual, model: 2 * residual.cosh().log().mean(),
    "cauchy": lambda residual, model: residual.square().log1p().mean(),
    "multipliers": lambda residual, model: residual.square().mean() + (torch.zeros_like(residual) * residual).sum(),
    "l1_penalty": lambda residual, model: (
        residual.square().mean() + 1e-12 * sum(p.abs().sum() for p in model.parameters())
    ),
}


def compute_solution(points):
    return torch.sin(torch.pi * points).prod(1)


def measure_errors(form, seed, seconds):
    """Return (processor seconds, relative L2 error) after each step that changes the loss."""
    torch.manual_seed(seed)
    points, boundary, test_points = torch.rand(600, 2), torch.rand(120, 2), torch.rand(2000, 2)
    boundary[:60, 0].round_(), boundary[60:, 1].round_()
    model, source = NETWORKS.get(form, build_mlp)(), -2 * torch.pi**2 * compute_solution(points)
    penalize = LOSSES.get(form, lambda residual, model: residual.square().mean())

    def compute_loss():
        residual = LAPLACIANS.get(form, compute_laplacian)(model, points) - source
        return penalize(residual, model) + model(boundary).square().mean()

    def record_error(row):
        nonlocal start, last_loss
        elapsed = time.process_time() - start
        if row["loss"] != last_loss and elapsed > 1.03 * errors[-1][0]:
            with torch.no_grad():
                error = (model(test_points)[:, 0] - expected).norm() / expected.norm()
            errors.append((elapsed, error.item()))
            start, last_loss = time.process_time() - elapsed, row["loss"]
        return elapsed > seconds

    compute_loss().backward()
    errors, expected, last_loss, start = [(0.0, math.inf)], compute_solution(test_points), None, time.process_time()
    secant.fit(model, compute_loss, max_iter=10**7, callback=record_error, progress=False)
    return errors


def get_error_at(run, seconds):
    return [error for elapsed, error in run if elapsed <= seconds][-1]


def find_time_to_error(run, target):
    return next((elapsed for elapsed, error in run if error <= target), math.inf)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", default=[*NETWORKS, *LAPLACIANS, *LOSSES])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # keeps lazy imports out of the timings

    seconds, seeds = options.seconds, range(options.seeds)
    plain_runs = [measure_errors("plain", seed, seconds) for seed in seeds]
    targets = [get_error_at(run, seconds) for run in plain_runs]

    def compute_row(form):
        runs = plain_runs if form == "plain" else [measure_errors(form, seed, 2 * seconds) for seed in seeds]
        ratios = [
            find_time_to_error(run, target) / find_time_to_error(plain, target)
            for run, plain, target in zip(runs, plain_runs, targets, strict=True)
        ]
        error = geometric_mean(get_error_at(run, seconds) for run in runs)
        return form, f"{error:.0e}", ", ".join(f"{ratio:.1f}" if ratio < math.inf else ">2" for ratio in ratios)

    header = "form", f"error after {seconds:g} s", "relative time to the plain form's error, by seed"
    print_table(header, map(compute_row, options.forms))


if __name__ == "__main__":
    main()
