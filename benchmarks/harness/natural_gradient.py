"""Energy natural gradient descent (Müller and Zeinhofer, 2023), as a peer for physics-informed networks.

The Jacobian comes point by point from `torch.func`. The damped Gram matrix is formed on its smaller side, and solved
in float64. The authors try all of the step lengths 1, 1/2, 1/4, …; here the search ends once the loss rises again.
"""

import math

import torch
from torch.func import functional_call, jacrev, vmap
from torch.nn.utils import parameters_to_vector, vector_to_parameters


def linearize(model, conditions):
    """Residuals whose squares sum to the loss, and their Jacobian."""
    weights = {name: param.detach() for name, param in model.named_parameters()}
    residuals, rows = [], []
    for condition in conditions:

        def compute_residual(weights, *row, condition=condition):
            value = condition.residual(lambda point: functional_call(model, weights, point).squeeze(), *row)
            return value, value

        columns = [column.detach() for column in condition.columns]
        parts, values = vmap(jacrev(compute_residual, has_aux=True), (None, *[0] * len(columns)))(weights, *columns)
        sqrt_weight = math.sqrt(condition.weight / values.numel())
        residuals.append(sqrt_weight * values.flatten())
        rows.append(torch.cat([part.reshape(values.numel(), -1) for part in parts.values()], 1).mul_(sqrt_weight))
    return torch.cat(residuals).double(), torch.cat(rows).double()


def solve_damped_system(jacobian, residuals, damping):
    is_tall = len(jacobian) > jacobian.shape[1]
    gram = jacobian.T @ jacobian if is_tall else jacobian @ jacobian.T
    gram.diagonal().add_(damping + 1e-15 * gram.trace())
    right_hand_side = jacobian.T @ residuals if is_tall else residuals
    solution = torch.cholesky_solve(right_hand_side[:, None], torch.linalg.cholesky(gram))[:, 0]
    return solution if is_tall else jacobian.T @ solution


def run_natural_gradient(damping, recorder):
    """The damping falls with the loss, once that is below 1."""
    model, conditions = recorder.problem.model, recorder.problem.conditions
    assert math.isclose(linearize(model, conditions)[0].square().sum(), recorder.problem.loss().item(), rel_tol=1e-3)
    recorder.start()
    loss = recorder.closure(backward=False).item()
    while True:
        residuals, jacobian = linearize(model, conditions)
        start = best = parameters_to_vector(recorder.params).detach()
        step = solve_damped_system(jacobian, residuals, damping * min(1, loss)).to(start)
        for halvings in range(31):
            vector_to_parameters(trial := start - 0.5**halvings * step, recorder.params)
            if (trial_loss := recorder.closure(backward=False).item()) < loss:
                best, loss = trial, trial_loss
            elif best is not start:
                break
        vector_to_parameters(best, recorder.params)
        if best is start:
            return
