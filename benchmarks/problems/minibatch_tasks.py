"""The mini-batch tasks. Each builder initialises its model from torch's global generator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from benchmarks.problems.minibatch_models import LanguageModel, ResidualBlock, build_convolution
from benchmarks.problems.supervised import airfoil_table, mlp
from secant.paper import mnist, mnist_files


@dataclass
class Task:
    model: nn.Module
    criterion: Callable
    train: tuple[torch.Tensor, torch.Tensor]
    test: tuple[torch.Tensor, torch.Tensor]
    batch_size: int
    epochs: int
    is_classification: bool = False

    def __iter__(self):
        x, y = self.train
        return ((x[rows], y[rows]) for rows in torch.randperm(len(x)).split(self.batch_size))

    def __len__(self):
        return -(-len(self.train[0]) // self.batch_size)

    def compute_loss(self, batch):
        return self.criterion(self.model(batch[0]), batch[1])

    @torch.no_grad()
    def compute_test_error(self):
        """Return the misclassification rate in percent if `is_classification`, otherwise the test loss."""
        x, y = self.test
        self.model.eval()
        output = torch.cat([self.model(part) for part in x.split(500)])
        self.model.train()
        return float(
            100 * (output.argmax(1) != y).float().mean() if self.is_classification else self.criterion(output, y)
        )


@cache
def load_mnist(data_directory):
    return [(split.images / 255, split.labels) for split in mnist_files.load_splits(data_directory / "mnist")]


def build_mnist_mlp(data_directory):
    return Task(
        mnist.build_mlp(),
        cross_entropy,
        *load_mnist(data_directory),
        batch_size=128,
        epochs=10,
        is_classification=True,
    )


def build_lenet(data_directory):
    return Task(
        mnist.build_lenet(),
        cross_entropy,
        *load_mnist(data_directory),
        batch_size=256,
        epochs=5,
        is_classification=True,
    )


def build_autoencoder(data_directory):
    model = nn.Sequential(mlp(784, 128, 32, 128, 784, activation=nn.ReLU), nn.Sigmoid())
    return Task(
        model, mse_loss, *((x.flatten(1),) * 2 for x, _ in load_mnist(data_directory)), batch_size=128, epochs=5
    )


def build_airfoil(data_directory):
    table = torch.tensor(np.random.default_rng(0).permutation(airfoil_table(data_directory))).float()
    train, test = ((part[:, :5], part[:, 5:]) for part in table.tensor_split([1200]))
    return Task(mlp(5, 64, 64, 1, activation=nn.ReLU), mse_loss, train, test, batch_size=32, epochs=100)


def build_surrogate(data_directory):
    """Noise-free regression from six inputs to a curve of 200 points."""
    x, t = 2 * torch.rand(9000, 6) - 1, torch.linspace(0, 1, 200)
    centre, width, height, amplitude, frequency, phase = x.T[..., None]
    y = (1 + height / 2) * torch.exp(-(((t - 0.5 - 0.3 * centre) / (0.12 + 0.06 * width)) ** 2))
    y += 0.3 * amplitude * torch.sin((8 + 4 * frequency) * t + phase)
    train, test = zip(x.split(8000), y.split(8000), strict=True)
    return Task(mlp(6, 64, 64, 200, activation=nn.GELU), mse_loss, train, test, batch_size=128, epochs=50)


def build_transformer(data_directory):
    """Predicts the next character of Python's reference manual, which comes with Python."""
    text = " ".join(" ".join(dict.fromkeys("\n".join(topics.values()).splitlines())).split()).encode("ascii", "ignore")
    windows = (torch.tensor(list(text)) - 32).unfold(0, 33, 32)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    test, train = ((part[:, :-1], part[:, 1:]) for part in windows.tensor_split([300]))

    def criterion(logits, next_tokens):
        return cross_entropy(logits.flatten(0, 1), next_tokens.flatten())

    return Task(LanguageModel(96, 32, 48), criterion, train, test, batch_size=16, epochs=2)


def build_resnet(data_directory):
    """Two residual blocks with BatchNorm, on MNIST downsampled to 14 × 14."""
    stages = (
        layer for a, b in ((1, 8), (8, 16)) for layer in (build_convolution(a, b, 2), nn.ReLU(), ResidualBlock(b))
    )
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(256, 10)).to(memory_format=torch.channels_last)
    train, test = ((nn.functional.avg_pool2d(x, 2), y) for x, y in load_mnist(data_directory))
    return Task(model, cross_entropy, train, test, batch_size=64, epochs=2, is_classification=True)


TASKS = {
    "mnist_mlp": build_mnist_mlp,
    "lenet": build_lenet,
    "surrogate": build_surrogate,
    "airfoil": build_airfoil,
    "transformer": build_transformer,
    "autoencoder": build_autoencoder,
    "resnet": build_resnet,
}
