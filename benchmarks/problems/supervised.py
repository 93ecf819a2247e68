"""Regressions and classifiers. Each builder draws its problem from torch's global generator and default dtype."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from matplotlib import cbook, image
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from secant.paper import mnist_files


@dataclass
class Problem:
    model: nn.Module
    loss: Callable[[], torch.Tensor]
    test_error: Callable[[], torch.Tensor] | None = None
    # Inputs and targets, where the loss is their plain mean squared error: Levenberg-Marquardt needs them.
    least_squares: tuple[torch.Tensor, torch.Tensor] | None = None
    # The terms of a physics-informed loss as pointwise residuals, for the natural gradient.
    conditions: list | None = None


def mlp(*sizes, activation=nn.Tanh):
    layers = []
    for fan_in, fan_out in pairwise(sizes):
        linear = nn.Linear(fan_in, fan_out)
        if activation is nn.Tanh:
            nn.init.xavier_normal_(linear.weight)
            nn.init.zeros_(linear.bias)
        layers += [linear, activation()]
    return nn.Sequential(*layers[:-1])


def uniform(count, *bounds):
    low, high = torch.tensor(bounds, dtype=torch.get_default_dtype()).T
    return low + (high - low) * torch.rand(count, len(bounds))


def partials(output, points):
    return torch.autograd.grad(output.sum(), points, create_graph=True)[0].unbind(1)


def build_regression(model, x, y, train_size):
    y = y.view(len(y), -1)
    (x, x_test), (y, y_test) = x.tensor_split([train_size]), y.tensor_split([train_size])
    return Problem(model, lambda: mse_loss(model(x), y), lambda: mse_loss(model(x_test), y_test), (x, y))


def build_classification(model, x, y, train_size, decay):
    (x, x_test), (y, y_test) = x.tensor_split([train_size]), y.tensor_split([train_size])
    return Problem(
        model,
        lambda: cross_entropy(model(x), y) + decay * sum(p.square().sum() for p in model.parameters()),
        lambda: (model(x_test).argmax(1) != y_test).float().mean(),
    )


def load_digits(data, count, side=28):
    images, labels = mnist_files.load_splits(data / "mnist")[0]
    images, labels = (part[:count].to(torch.get_default_device()) for part in (images, labels))
    return nn.functional.adaptive_avg_pool2d(images / 255, side), labels


def airfoil_table(data):
    """Standardised, with the target last."""
    table = np.loadtxt(data / "tabular" / "airfoil_self_noise.csv", delimiter=",", skiprows=1)
    return (table - table.mean(0)) / table.std(0)


def levy(data):
    x = uniform(7000, *[(-4, 4)] * 5)
    waves = 10 * torch.sin(math.pi * x) ** 2
    y = ((x[:, :-1] - 1) ** 2 * (1 + waves[:, 1:])).sum(1) + waves[:, 0] + (x[:, -1] - 1) ** 2
    return build_regression(mlp(5, 50, 1, activation=nn.Sigmoid), x, (y - y.mean()) / y.std(), 5000)


def ripple(data, width=32, activation=nn.Tanh):
    x = uniform(3000, (-1, 1), (-1, 1))
    y = torch.sin(3 * math.pi * x[:, 0]) * torch.cos(2 * math.pi * x.prod(1)) + x[:, 1] ** 2
    return build_regression(mlp(2, width, width, 1, activation=activation), x, y, 1000)


def ripple_relu(data):
    return ripple(data, 48, nn.ReLU)


def wide(data):
    x = uniform(2600, *[(-1, 1)] * 3)
    y = torch.sin(2 * math.pi * x[:, 0]) * torch.cos(math.pi * x[:, 1] * x[:, 2]) + x[:, 1] ** 2
    return build_regression(mlp(3, 96, 96, 96, 1), x, y, 600)


def airfoil(data):
    table = torch.tensor(airfoil_table(data), dtype=torch.get_default_dtype())
    table = table[torch.randperm(len(table))]
    return build_regression(mlp(5, 40, 40, 1), table[:, :5], table[:, 5], 1300)


def mnist_full_batch(data):
    images, labels = load_digits(data, 4000)
    return build_classification(mlp(784, 32, 10, activation=nn.ReLU), images.flatten(1), labels, 2000, 1e-4)


def autoencoder(data):
    pixels = load_digits(data, 1500, side=14)[0].flatten(1)
    return build_regression(mlp(196, 32, 8, 32, 196), pixels, pixels, 500)


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(30 * x)


def photo(data):
    """A SIREN (Sitzmann et al., 2020) fits the portrait that comes with matplotlib, at 72 × 72 in colour."""
    model = mlp(2, 40, 40, 40, 3, activation=Sine)
    for index, layer in enumerate(model[::2]):
        bound = math.sqrt(6 / layer.in_features) / 30 if index else 1 / layer.in_features
        nn.init.uniform_(layer.weight, -bound, bound)
    portrait = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))) / 255
    colours = nn.functional.adaptive_avg_pool2d(portrait.permute(2, 0, 1), 72).flatten(1).T
    x, order = torch.cartesian_prod(*[torch.linspace(-1, 1, 72)] * 2), torch.randperm(72 * 72)
    return build_regression(model, x[order], 2 * colours[order] - 1, 4500)


def cnn(data):
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 4, stride=2), nn.SiLU()),
        *(nn.Conv2d(8, 16, 3), nn.SiLU()),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )
    return build_classification(model, *load_digits(data, 1300, side=14), 300, 1e-4)


def logistic(data):
    """Convex: softmax regression."""
    images, labels = load_digits(data, 5000, side=14)
    return build_classification(nn.Linear(196, 10), images.flatten(1), labels, 3000, 1e-6)


def large(data):
    """d = 200,725, with unscaled targets: the loss starts in the thousands."""
    x = uniform(1256, *[(-1, 1)] * 2)
    y = 100 * torch.exp(-(x[:, 0] ** 2)) * torch.sin(4 * x[:, 0] + 5 * x[:, 1] ** 2) + 30
    return build_regression(mlp(2, 256, 256, 256, 256, 10, 1, activation=nn.GELU), x, y, 256)


def pendulum(data):
    """A surrogate with two outputs: the state of a damped pendulum after 3 s, from its start and its damping."""
    x = uniform(1700, (-2, 2), (-1, 1), (0.1, 0.5))
    angle, speed, damping = x.unbind(1)
    for _ in range(300):
        speed = speed - 0.01 * (angle.sin() + damping * speed)
        angle = angle + 0.01 * speed
    return build_regression(mlp(3, 40, 40, 2, activation=nn.SiLU), x, torch.stack([angle, speed], 1), 700)


def surrogate(data):
    """10,000 residuals and 19,105 parameters."""
    x = uniform(12000, *[(-1, 1)] * 3)
    y = torch.sin(math.pi * (x[:, 0] + x[:, 1] * x[:, 2])) * torch.exp(-2 * x[:, 1] ** 2) + (x[:, 2] + 2).log()
    return build_regression(mlp(3, 96, 96, 96, 1), x, y, 10000)
