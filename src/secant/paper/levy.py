"""Section 5.1 of the paper: a 5-50-1 network learns the Levy function, in full batch."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import secant
from secant.paper.figures import Panel, write_results
from secant.paper.trials import ADAM, GD, NAG, Record, run_methods

INPUT_COUNT, HIDDEN_COUNT, SAMPLE_COUNT = 5, 50, 5000  # as in section 5.1
GRADIENT_TOLERANCE = 1e-6  # the paper's ε, on the norm of the gradient

METHODS: dict[str, Callable[[list[Tensor]], Any]] = {
    "GD": GD,
    "NAG": NAG,
    "Adam": ADAM,
    "L-BFGS": secant.LBFGS.as_published,
    "L-NAQ": secant.LNAQ.as_published,
    "L-MoQ": secant.LMoQ.as_published,
    "L-SR1": secant.LSR1.as_published,
    "L-SR1-N": secant.LSR1N.as_published,
    "L-MoSR1": secant.LMoSR1.as_published,
}
# The paper does not say how it scales the data.
SCALINGS = {
    "range": "inputs and targets scaled to [−1, 1]",
    "standard": "raw inputs, standardised targets",
}


def compute_levy(x: Tensor) -> Tensor:
    """Evaluate eq. 58 for each row of `x`."""
    sine_terms = 10 * torch.sin(math.pi * x) ** 2
    terms = ((x[:, :-1] - 1) ** 2 * (1 + sine_terms[:, 1:])).sum(1) + sine_terms[:, 0] + (x[:, -1] - 1) ** 2
    return math.pi / x.shape[1] * terms


class Network:
    """The network with its data. An analytic gradient with one reused buffer is faster than autograd."""

    def __init__(self, seed: int, scaling: str) -> None:
        generator = torch.Generator().manual_seed(seed)
        x = 8 * torch.rand(SAMPLE_COUNT, INPUT_COUNT, generator=generator) - 4
        y = compute_levy(x)
        if scaling == "range":
            x, y = x / 4, 2 * (y - y.min()) / (y.max() - y.min()) - 1
        else:
            y = (y - y.mean()) / y.std()
        self.inputs, self.targets = torch.vstack([x.T, torch.ones(SAMPLE_COUNT)]), y  # a constant input for the biases
        shapes = (HIDDEN_COUNT, INPUT_COUNT + 1), (HIDDEN_COUNT,), ()
        self.parameters = [(torch.rand(shape, generator=generator) - 0.5).requires_grad_() for shape in shapes]
        self._hidden = torch.empty(HIDDEN_COUNT, SAMPLE_COUNT)
        self.evaluation_count = 0

    @torch.no_grad()
    def compute_gradient(self) -> Tensor:
        """Return the mean squared error, and store its gradient in the parameters."""
        self.evaluation_count += 1
        hidden_weight, output_weight, bias = self.parameters
        hidden = torch.mm(hidden_weight, self.inputs, out=self._hidden).sigmoid_()
        errors = torch.addmv(bias - self.targets, hidden.T, output_weight)
        output_gradient = errors * (2 / SAMPLE_COUNT)
        output_weight.grad, bias.grad = hidden @ output_gradient, output_gradient.sum()
        hidden.addcmul_(hidden, hidden, value=-1)  # the sigmoid's derivative
        hidden_weight.grad = ((self.inputs * output_gradient) @ hidden.T * output_weight).T.contiguous()
        return errors.square().mean()


def run_trial(method: str, seed: int, iterations: int, scaling: str) -> Record:
    """Return the error, evaluations and CPU seconds at the start and after each iteration."""
    network = Network(seed, scaling)
    optimizer = METHODS[method](network.parameters)
    rows = [(network.compute_gradient().item(), 0, 0.0)]
    network.evaluation_count, start = 0, time.thread_time()
    for _ in range(iterations):
        if isinstance(optimizer, secant.SecantOptimizer):
            optimizer.step(network.compute_gradient)
            report = optimizer.report
            error, is_done = report.loss, report.status != "running" or report.gradient_norm <= GRADIENT_TOLERANCE
        else:
            optimizer.step()  # with the gradient of the last call, so that each error belongs to its iterate
            error, is_done = network.compute_gradient().item(), False
        rows.append((error, network.evaluation_count, time.thread_time() - start))
        if is_done:
            break
    errors, evaluations, seconds = np.array(rows).T
    return {"error": errors, "iterations": np.arange(float(len(rows))), "evaluations": evaluations, "seconds": seconds}


def run_experiment(output_directory: Path, trial_count: int, iterations: int, scaling: str) -> str:
    """Write Figure 1 and its data to `output_directory`, and return a table of the final results."""
    directory = output_directory / "trials" / f"levy_{scaling}_{iterations}"
    by_method = run_methods(partial(run_trial, iterations=iterations, scaling=scaling), METHODS, trial_count, directory)
    panels = Panel("error", "training error (mean squared)"), Panel("error", "close-up", visible_fraction=0.5)
    title = f"Levy function, mean of {trial_count} trials ({SCALINGS[scaling]})"
    return write_results(by_method, panels, output_directory, "levy", title)
