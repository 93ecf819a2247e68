"""The compared solvers. Each trains through a `LossRecorder` until it stops or `BudgetExceeded` is raised."""

import math
from functools import partial

import scipy.optimize
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import secant
from benchmarks.harness.minibatch_runs import create_muon
from benchmarks.harness.natural_gradient import run_natural_gradient


def step_until_budget(optimizer, recorder):
    while True:
        optimizer.step(recorder.closure)


def run_secant(name, recorder, **options):
    optimizer = getattr(secant, name)(recorder.params, **options)
    recorder.start()
    optimizer.step(recorder.closure)
    while optimizer.report.status == "running":
        optimizer.step(recorder.closure)


def run_torch_lbfgs(recorder):
    optimizer = torch.optim.LBFGS(
        recorder.params, max_iter=10**9, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    )
    recorder.start()
    step_until_budget(optimizer, recorder)


def run_scipy_lbfgsb(recorder):
    def compute_loss_and_gradient(x):
        vector_to_parameters(torch.tensor(x).to(recorder.params[0]), recorder.params)
        return recorder.closure().item(), parameters_to_vector(p.grad for p in recorder.params).double().cpu().numpy()

    start = parameters_to_vector(recorder.params).detach().double().cpu().numpy()
    options = {"maxcor": 100, "ftol": 0, "gtol": 0, "maxiter": 10**9, "maxfun": 10**9}
    recorder.start()
    scipy.optimize.minimize(compute_loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)


def run_scimba_ssbroyden(recorder):
    from scimba_torch.optimizers.ssbroyden import SSBroyden

    torch.set_default_dtype(recorder.params[0].dtype)  # the import changes it
    torch.set_default_device(None)  # and installs a hook that slows every torch call
    optimizer = SSBroyden(recorder.params, method="ssbroyden", tolerance_grad=1e-30)
    recorder.start()
    step_until_budget(optimizer, recorder)


def run_first_order(optimizer, decay, recorder):
    """The cosine decay reaches zero at `recorder.evaluations` or `recorder.seconds`, whichever comes first."""
    peak_lrs = [group["lr"] for group in optimizer.param_groups]
    recorder.start()
    while True:
        recorder.closure()
        progress = (
            max(len(recorder.rows) / recorder.evaluations, recorder.rows[-1][1] / recorder.seconds) if decay else 0
        )
        for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
            group["lr"] = peak_lr * (1 + math.cos(math.pi * progress)) / 2
        optimizer.step()


def run_soap(lr, recorder, decay=True):
    from pytorch_optimizer import SOAP

    run_first_order(SOAP(recorder.params, lr=lr, weight_decay=0), decay, recorder)


def run_adam(lr, recorder):
    run_first_order(torch.optim.Adam(recorder.params, lr=lr, fused=True), True, recorder)


def run_muon(lr, recorder):
    run_first_order(create_muon(recorder.params, lr), True, recorder)


def run_levenberg_marquardt(method, recorder):
    from torch_levenberg_marquardt.training import LevenbergMarquardtModule

    module = LevenbergMarquardtModule(recorder.problem.model, solve_method=method)
    recorder.start()
    while True:
        recorder.record(module.training_step(*recorder.problem.least_squares)[1])


def bind_settings(solver, *settings):
    return {str(setting): partial(solver, setting) for setting in settings}


BASELINE = "torch L-BFGS"
SECANT_METHODS = {name: partial(run_secant, name) for name in ("Auto", "QuasiNewton")}
LEARNING_RATES = 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0
# Each peer's settings, sorted. The search for the best setting starts at the middle one.
PEERS = {
    BASELINE: {"": run_torch_lbfgs},
    "SOAP": bind_settings(run_soap, *LEARNING_RATES),
    "SOAP without decay": bind_settings(partial(run_soap, decay=False), *LEARNING_RATES),
    "Levenberg-Marquardt": bind_settings(run_levenberg_marquardt, "solve", "cholesky", "qr"),
    "natural gradient": bind_settings(run_natural_gradient, 1e-7, 1e-5, 1e-3, 0.1, 10.0),
    "dense SSBroyden": {"": run_scimba_ssbroyden},
    "SciPy L-BFGS-B": {"": run_scipy_lbfgsb},
    "Adam": bind_settings(run_adam, *LEARNING_RATES),
    "Muon": bind_settings(run_muon, *LEARNING_RATES),
}
FIRST_ORDER = {"SOAP", "SOAP without decay", "Adam", "Muon"}


def list_applicable_peers(problem):
    size = sum(p.numel() for p in problem.model.parameters())
    is_applicable = {
        "dense SSBroyden": size <= 2000,
        "Levenberg-Marquardt": problem.least_squares is not None and problem.least_squares[1].numel() * size <= 2e8,
        "natural gradient": problem.conditions is not None,
    }
    return [peer for peer in PEERS if is_applicable.get(peer, True)]
