"""Small problems that many tests share."""

import copy
import io
import math
import os

import pytest
import torch
from torch import nn

import secant
from secant.optimizers.least_squares import LEAST_SQUARES_BY_NAME
from secant.optimizers.quasi_newton import FULL_BATCH_BY_NAME
from secant.optimizers.stochastic import ONLINE_BY_NAME

SEED = int(os.environ.get("SECANT_TEST_SEED", 0))
BY_NAME = FULL_BATCH_BY_NAME | LEAST_SQUARES_BY_NAME | ONLINE_BY_NAME
PUBLISHED = [method for method in FULL_BATCH_BY_NAME.values() if hasattr(method, "as_published")]
# These do not evaluate their new point, so they return the loss that they measured before the step.
SINGLE_EVALUATION_METHODS = secant.OnlineQuasiNewton, secant.OLMoSR1, secant.OLBFGS1
with_every_optimizer = pytest.mark.parametrize("method", BY_NAME.values(), ids=BY_NAME)
with_every_full_batch_method = pytest.mark.parametrize("method", FULL_BATCH_BY_NAME.values(), ids=FULL_BATCH_BY_NAME)
with_every_stochastic_method = pytest.mark.parametrize("method", ONLINE_BY_NAME.values(), ids=ONLINE_BY_NAME)
with_every_published_method = pytest.mark.parametrize("method", PUBLISHED, ids=lambda method: method.__name__)
# One of each anchor, memory and kind of step.
with_representative_methods = pytest.mark.parametrize(
    "method",
    [secant.QuasiNewton, secant.LSR1N, secant.LMoSR1, secant.LBFGS, secant.LNAQ, secant.MoQ],
    ids=lambda method: method.__name__,
)


class Task:
    """A loss with its parameters. Calling it is the closure; `visited` lists the points of all calls."""

    def __init__(self, params, loss):
        self.params, self.loss, self.visited = list(params), loss, []

    def __call__(self):
        self.visited.append(self.get_position())
        loss = self.loss()
        loss.backward()
        return loss

    def get_position(self):
        return torch.cat([p.detach().flatten() for p in self.params])

    def compute_value(self):
        return self.loss().item()

    def train(self, optimizer, steps):
        """Take this many steps, or as many as make progress. Return the losses."""
        losses = []
        while len(losses) < steps and (not losses or optimizer.report.status == "running"):
            losses.append(optimizer.step(self).item())
        return losses


def save_and_load(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def is_stochastic(method):
    return issubclass(method, secant.OnlineOptimizer)


def create_function_task(f, start, dtype=torch.float64):
    w = torch.tensor(start, dtype=dtype, requires_grad=True)
    return Task([w], lambda: f(w))


def compute_rosenbrock(w):
    return (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum()


def create_quadratic_task(size=12, dtype=torch.float64, condition=100.0):
    """A convex quadratic whose minimum, zero, lies at `task.center`."""
    generator = torch.Generator().manual_seed(SEED + 1)
    rotation = torch.linalg.qr(torch.randn(size, size, generator=generator, dtype=dtype)).Q
    root = rotation * condition ** torch.linspace(0, 0.5, size, dtype=dtype)
    task = create_function_task(lambda w: ((w - task.center) @ root).square().sum() / 2, [0.0] * size, dtype)
    task.center = torch.randn(size, generator=generator, dtype=dtype)
    return task


def create_network_task(dtype=torch.float64, width=8, extra=nn.Identity, seed=0):
    """Regression on `task.x`, with the loss `task.weight * error + task.shift`."""
    torch.manual_seed(SEED + seed)
    model = nn.Sequential(nn.Linear(2, width), nn.Tanh(), extra(), nn.Linear(width, 1)).to(dtype)
    task = Task(model.parameters(), lambda: task.weight * task.error() + task.shift)
    task.model, task.weight, task.shift = model, 1.0, 0.0
    task.x = 2 * torch.rand(64, 2, dtype=dtype) - 1
    task.error = lambda: (model(task.x)[:, 0] - torch.sin(2 * task.x[:, 0]) * task.x[:, 1]).square().mean()
    return task


def assert_resumes(build, steps_before):
    task, twin = create_network_task(torch.float32), create_network_task(torch.float32)
    optimizer, resumed = build(task.params, history_size=4), build(twin.params)
    task.train(optimizer, steps_before)
    checkpoint, weights = optimizer.state_dict(), copy.deepcopy(task.model.state_dict())
    expected = task.train(optimizer, 25)  # must not disturb the checkpoint
    resumed.load_state_dict(save_and_load(checkpoint))
    twin.model.load_state_dict(weights)
    assert twin.train(resumed, 25) == expected
    assert resumed.report == optimizer.report


def compute_log_cosh(residuals):
    """The mean of log(cosh(r)), in a form that gives `Auto` no Gauss-Newton steps."""
    return torch.stack([residuals, -residuals]).logsumexp(0).mean() - math.log(2)
