"""Training a DeepXDE model, whose backend is PyTorch."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secant.driver import randomness
from secant.frameworks.deepxde_loop import compute_l2_penalty
from secant.options import is_count, require
from secant.training.fit import fit
from secant.training.optimizer_choice import is_stochastic_optimizer, list_tensors
from secant.training.result import Result, Row

# DeepXDE's callbacks that read no loss, metric or prediction from `train_state`.
_CALLBACKS_WITHOUT_MONITOR = (
    "DropoutUncertainty",
    "FirstDerivative",
    "MovieDumper",
    "OperatorPredictor",
    "PDEPointResampler",
    "Timer",
    "VariableValue",
)
_NOISE_FACTOR = 100  # the rounding error is estimated from one sample, which may be small by chance
_MAX_RELATIVE_NOISE = 0.1  # a larger estimate comes from a discontinuity at one of the points


def fit_deepxde(
    model: Any,
    *,
    resample: bool | None = None,
    callbacks: Iterable[Any] | None = None,
    display_every: int = 1000,
    **options: Any,
) -> Result:
    """Train a `dde.Model` and its `external_trainable_variables` with `fit`, in place of `model.train`.

    The loss, its weights and the metrics are those of `model.compile`, whose optimizer is not used.
    `model.losshistory` and `model.train_state` are kept up to date.

    Args:
        model: A compiled `dde.Model`.
        resample: Whether to resample the PDE's points at random, whenever the old ones are overfitted. By default
            that is done for a `PDE` or `TimePDE` with `num_domain` points, unless a callback resamples them, anchors
            have replaced them, the PDE uses data tabulated on them, or the optimizer is for mini-batches.
        callbacks: DeepXDE's callbacks.
        display_every: Iterations between tests, which go into `model.losshistory`.
        **options: For `fit`, such as `max_seconds` or `adam_steps`.
    """
    import deepxde as dde

    require(isinstance(model, dde.Model), "model", type(model), "a dde.Model")
    require(isinstance(model.net, torch.nn.Module), "DDE_BACKEND", dde.backend.backend_name, "'pytorch'")
    require(is_count(display_every), "display_every", display_every, "a positive integer")
    require(resample in (None, True, False), "resample", resample, "True, False or None")
    if model.outputs_losses_train is None:
        raise ValueError('Call model.compile("L-BFGS", ...) first. It sets the loss; its optimizer is not used.')
    data, state = model.data, model.train_state
    callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    for each in callbacks:
        require(hasattr(each, "set_model"), "Each of callbacks", each, "one of DeepXDE's (a function goes to callback)")
    can_resample = type(data) in (dde.data.PDE, dde.data.TimePDE) and data.pde is not None and data.num_domain > 0
    if resample and not (can_resample or hasattr(data, "resample_train_points")):
        raise ValueError(f"{type(data).__name__} has no points to resample. Pass resample=False.")
    variables = [variable for variable in model.external_trainable_variables if variable.requires_grad]
    variables += list_tensors(options.pop("extra_params", ()))
    # A callback may fill a table that is constant at the start, so the test is repeated before each resampling.
    rechecks_tabulated_data = resample is None and (bool(callbacks) or options.get("callback") is not None)
    if resample is None:
        has_resampler = any(isinstance(each, dde.callbacks.PDEPointResampler) for each in callbacks)
        uses_anchors = can_resample and data.train_x_all is data.anchors  # by `replace_with_anchors`
        resample = can_resample and not (
            has_resampler or uses_anchors or is_stochastic_optimizer(options.get("optimizer"))
        )
        resample = resample and not has_tabulated_data(model, variables)
    user_callback, verbose = options.pop("callback", None), int(options.get("progress", True))
    model.callbacks, model.batch_size, model.stop_training = dde.callbacks.CallbackList(callbacks), None, False
    model.callbacks.set_model(model)
    without_monitor = [getattr(dde.callbacks, name) for name in _CALLBACKS_WITHOUT_MONITOR]
    is_monitored = any(type(each) not in without_monitor for each in callbacks)
    early_stoppings = [each for each in callbacks if isinstance(each, dde.callbacks.EarlyStopping)]
    other_callbacks = dde.callbacks.CallbackList([each for each in callbacks if each not in early_stoppings])
    evaluation_count = 0.0

    def load_points() -> None:
        state.set_data_train(*data.train_next_batch(None))

    def resample_points() -> None:
        if rechecks_tabulated_data and has_tabulated_data(model, variables):
            return
        # The other distributions give the same points every time.
        distribution, data.train_distribution = data.train_distribution, "pseudo"
        try:
            data.resample_train_points(pde_points=True, bc_points=False)
        finally:
            data.train_distribution = distribution
        load_points()
        if early_stoppings:  # the increase of the loss on new points must not count toward `patience`
            previous_loss = sum(state.loss_train)
            update_train_state(record=False)
            for early_stopping in early_stoppings:
                if (
                    early_stopping.monitor == "loss_train"
                    and early_stopping.best <= previous_loss
                    and early_stopping.best != early_stopping.baseline
                ):
                    early_stopping.best += sum(state.loss_train) - previous_loss

    def compute_losses() -> dict[str, Tensor]:
        losses = model.outputs_losses_train(state.X_train, state.y_train, state.train_aux_vars)[1]
        terms = {"loss": losses.sum()} | {f"term_{index}": term for index, term in enumerate(losses.detach())}
        if (penalty := compute_l2_penalty(model.net)) is not None:
            terms["loss"] = terms["loss"] + penalty
        return terms

    def update_train_state(record: bool = True) -> None:
        """With `record`, also display the losses and append them to `model.losshistory`."""
        frozen_tensors = [tensor for tensor in model.net.parameters() if not tensor.requires_grad]
        history = model.losshistory
        model.losshistory = history if record else type(history)()
        try:
            model._test(verbose=verbose if record else 0)
        finally:
            model.losshistory = history
        for tensor in frozen_tensors:  # DeepXDE sets requires_grad on the whole network after a test
            tensor.requires_grad_(False)

    def callback(row: Row) -> object:
        nonlocal evaluation_count
        # The remaining iterations of a Gauss-Newton step evaluate nothing. They must not count toward `patience`.
        has_evaluated, evaluation_count = row["evaluations"] != evaluation_count, row["evaluations"]
        # A new model that resumes a checkpoint has not counted its steps.
        state.step = state.iteration = max(state.step + 1, int(row["iteration"]))
        if (record := state.step % display_every == 0) or (is_monitored and has_evaluated):
            update_train_state(record)
        for event in ("on_batch_end", "on_epoch_end", "on_epoch_begin", "on_batch_begin"):
            getattr(model.callbacks if has_evaluated else other_callbacks, event)()
        load_points()
        return model.stop_training or (user_callback is not None and user_callback(row))

    load_points()
    state.set_data_test(*data.test())
    update_train_state()
    for event in ("on_train_begin", "on_epoch_begin", "on_batch_begin"):
        getattr(model.callbacks, event)()
    result = fit(
        model.net,
        compute_losses,
        extra_params=variables,
        resample=resample_points if resample else None,
        callback=callback,
        **options,
    )
    state.step = state.iteration = max(state.step, result.iterations)
    update_train_state()
    model.callbacks.on_train_end()
    return result


def has_tabulated_data(model: Any, variables: Sequence[Tensor]) -> bool:
    """Return whether the PDE pairs its points with data by row index, such as a precomputed source term.

    Otherwise, permuting the points changes neither the PDE's losses nor their gradients by more than rounding error.
    """
    points, start = model.data.train_x, sum(model.data.num_bcs)
    permuted, shifted = points.copy(), points.copy()
    permuted[start:] = np.random.default_rng(0).permutation(points[start:])
    shifted[start:] = np.nextafter(points[start:], points[start:].mean(0))
    results = [_evaluate_pde(model, variables, each) for each in (points, permuted, shifted)]
    for expected, after_permutation, after_shift in zip(*results, strict=True):
        noise = (after_shift - expected).norm() + torch.finfo(expected.dtype).eps * expected.norm()
        tolerance = torch.minimum(_NOISE_FACTOR * noise, _MAX_RELATIVE_NOISE * expected.norm())
        if not (after_permutation - expected).norm() <= tolerance:
            return True
    return False


def _evaluate_pde(model: Any, variables: Sequence[Tensor], points: Any) -> list[Tensor]:
    """Return the loss of each equation, and the gradients of their sum for the network and for each of `variables`."""
    data, weights = model.data, [weight for weight in model.net.parameters() if weight.requires_grad]
    device = next(model.net.parameters()).device
    rng_states, original_points, data.train_x = randomness.get_rng_states(device), data.train_x, points
    try:
        auxiliary = data.auxiliary_var_fn(points).astype(points.dtype) if data.auxiliary_var_fn else None
        losses = model.outputs_losses_train(points, data.train_y, auxiliary)[1]
    finally:
        data.train_x = original_points
        randomness.set_rng_states(device, rng_states)
    losses = losses[: len(losses) - len(data.bcs)]
    inputs = [*weights, *(variable for variable in variables if variable.requires_grad)]
    gradients = [each.flatten() for each in torch.autograd.grad(losses.sum(), inputs, materialize_grads=True)]
    return [*losses.detach(), torch.cat([losses.new_zeros(0), *gradients[: len(weights)]]), *gradients[len(weights) :]]
