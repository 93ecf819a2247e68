"""Small mini-batch problems at many scales. Each takes up to `STEP_COUNT` steps and uses torch's global generator."""

import math
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy, l1_loss, mse_loss

from benchmarks.problems.minibatch_models import Factorisation, Recurrent, Sine
from benchmarks.problems.minibatch_tasks import Task

STEP_COUNT, TRAIN_SIZE, TEST_SIZE = 1024, 4096, 1024


def build_task(model, x, y, criterion=mse_loss, batch_size=64):
    train, test = zip(x.split(TRAIN_SIZE), y.split(TRAIN_SIZE), strict=True)
    return Task(model, criterion, train, test, batch_size, epochs=STEP_COUNT * batch_size // TRAIN_SIZE)


def build_network(activation, outputs=1, inputs=8, depth=2):
    layers = [layer for size in (inputs, *[32] * (depth - 1)) for layer in (nn.Linear(size, 32), *activation())]
    return nn.Sequential(*layers, nn.Linear(32, outputs))


ACTIVATIONS = {
    "ReLU": lambda: [nn.ReLU()],
    "tanh": lambda: [nn.Tanh()],
    "BatchNorm": lambda: [nn.BatchNorm1d(32), nn.ReLU()],
    "LayerNorm": lambda: [nn.LayerNorm(32), nn.GELU()],
    "dropout": lambda: [nn.ReLU(), nn.Dropout(0.1)],
}


def generate_data(noise=0.05):
    x = torch.randn(TRAIN_SIZE + TEST_SIZE, 8)
    return x, torch.sin(x[:, :1] * math.pi / 2) + x[:, 1:2] * x[:, 2:3] / 2 + noise * torch.randn(len(x), 1)


def build_regression(activation, inputs=1.0, targets=1.0, weights=1.0, offset=0.0, noise=0.05, depth=2, **options):
    (x, y), model = generate_data(noise), build_network(ACTIVATIONS[activation], depth=depth)
    for parameter in model.parameters():
        parameter.data *= weights
    return build_task(model, inputs * x + offset, targets * y + offset, **options)


def build_classification(activation, inputs=1.0, weights=1.0):
    (x, y), model = generate_data(0.2), build_network(ACTIVATIONS[activation], 3)
    for parameter in model.parameters():
        parameter.data *= weights
    return build_task(model, inputs * x, torch.bucketize(y[:, 0], torch.tensor([-0.5, 0.5])), cross_entropy)


def build_linear_regression(inputs=1.0, targets=1.0):
    x = torch.randn(TRAIN_SIZE + TEST_SIZE, 5)
    y = x @ torch.tensor([[0.5], [0.2], [-0.3], [0.05], [0.8]]) + 1.5 + 0.01 * torch.randn(len(x), 1)
    return build_task(nn.Linear(5, 1), inputs * x, targets * y)


def build_zero_head():
    task = build_regression("ReLU")
    for parameter in task.model[-1].parameters():
        nn.init.zeros_(parameter)
    return task


def build_siren():
    model, x = build_network(lambda: [Sine()], inputs=2, depth=3), 2 * torch.rand(TRAIN_SIZE + TEST_SIZE, 2) - 1
    nn.init.uniform_(model[0].weight, -0.5, 0.5)
    for layer in model[2::2]:
        nn.init.uniform_(layer.weight, -math.sqrt(6 / 32) / 30, math.sqrt(6 / 32) / 30)
    return build_task(model, x, torch.sin(6 * x[:, :1]) * torch.cos(4 * x[:, 1:]))


def build_ratings():
    pairs = torch.randint(100, (TRAIN_SIZE + TEST_SIZE, 2))
    y = Factorisation(100, 100, 3)(pairs).detach() + 0.1 * torch.randn(len(pairs), 1)
    return build_task(Factorisation(100, 100, 4), pairs, y)


def build_bag_of_words():
    """Word frequencies follow Zipf's law."""
    x = torch.multinomial(1 / torch.arange(1.0, 501), (TRAIN_SIZE + TEST_SIZE) * 4, replacement=True).view(-1, 4)
    y = torch.randn(500)[x].sum(1, keepdim=True).tanh()
    return build_task(nn.Sequential(nn.EmbeddingBag(500, 8), build_network(ACTIVATIONS["ReLU"], depth=1)), x, y)


def build_lstm():
    x = torch.randn(TRAIN_SIZE + TEST_SIZE, 6, 2)
    return build_task(Recurrent(2, 16), x, (x[..., 0] * x[..., 1].sigmoid()).sum(1, keepdim=True), batch_size=32)


def build_fine_tuning(shift, steps):
    """Pretrain with full-batch L-BFGS, then perturb the targets by `shift`."""
    task = build_regression("tanh", noise=0.01)
    optimizer = torch.optim.LBFGS(task.model.parameters(), max_iter=300, history_size=20, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := task.compute_loss(task.train)).backward()
        return loss

    optimizer.step(closure)
    for x, y in (task.train, task.test):
        y += shift * x[:, 3:4].tanh()
    task.epochs = steps // len(task)
    return task


SCALES = (1e-3, 3e-2, 3e1, 1e3)
SETTINGS = {
    **{activation: partial(build_regression, activation) for activation in ACTIVATIONS},
    **{
        f"{activation}, {quantity} × {scale:g}": partial(build_regression, activation, **{quantity: scale})
        for activation in ("ReLU", "tanh")
        for quantity in ("inputs", "targets", "weights")
        for scale in SCALES
    },
    **{
        f"{name}, {quantity} × {scale:g}": partial(build, **{quantity: scale})
        for name, build, quantities in (
            ("linear", build_linear_regression, ("inputs", "targets")),
            ("classes", partial(build_classification, "ReLU"), ("inputs", "weights")),
            ("BatchNorm", partial(build_regression, "BatchNorm"), ("targets", "weights")),
        )
        for quantity in quantities
        for scale in (1e-3, 1e3)
    },
    "classes": partial(build_classification, "ReLU"),
    "mixed inputs": partial(build_regression, "ReLU", inputs=torch.tensor([0.1, 10, 1, 100, 0.01, 1, 1, 1])),
    "linear, mixed inputs": partial(build_linear_regression, inputs=torch.logspace(2, -2, 5)),
    "offset of 10": partial(build_regression, "ReLU", offset=10),
    "noisy targets": partial(build_regression, "ReLU", noise=1),
    "L1, targets × 100": partial(build_regression, "ReLU", targets=100, criterion=l1_loss),
    "8 layers": partial(build_regression, "ReLU", depth=8),
    "batches of 4": partial(build_regression, "ReLU", batch_size=4),
    "batches of 512": partial(build_regression, "tanh", batch_size=512),
    "zero head": build_zero_head,
    "SIREN": build_siren,
    "embeddings, ratings": build_ratings,
    "embeddings, words": build_bag_of_words,
    "LSTM": build_lstm,
    "fine-tuning, 64 steps": partial(build_fine_tuning, 0, 64),
    "fine-tuning, new targets": partial(build_fine_tuning, 0.2, 256),
}
