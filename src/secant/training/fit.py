"""`fit`: validates its arguments and assembles the training loop."""

import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from secant.optimizers.least_squares import GaussNewton
from secant.optimizers.stochastic import OnlineOptimizer
from secant.options import is_count, is_number, require, require_optional_counts
from secant.training.batches import CountSamples
from secant.training.checkpoint_file import CheckpointFile
from secant.training.data import ChunkedBatch, DataSource, MiniBatches
from secant.training.loop import TrainingLoop
from secant.training.loss import LossClosure, LossValue
from secant.training.optimizer_choice import FitBounds, OptimizerChoice, Trainable, build_optimizer
from secant.training.overlap import OverlappingBatches
from secant.training.resampling import Resampling
from secant.training.result import Result, Row
from secant.training.run import Run
from secant.training.validation import Validation

_DEFAULT_MAX_ITER = 10_000  # as in the paper's full-batch experiment
_DEFAULT_VALIDATION_INTERVAL = 10  # full-batch iterations, so that validation adds at most a tenth to the time


def fit(
    model: Trainable,
    loss_fn: Callable[..., LossValue],
    loader: Iterable[Any] | None = None,
    *,
    optimizer: OptimizerChoice | None = None,
    epochs: int | None = None,
    overlap: float = 0.0,
    count_samples: CountSamples = None,
    extra_params: Trainable = (),
    bounds: FitBounds = None,
    max_iter: int | None = None,
    max_eval: int | None = None,
    max_seconds: float | None = None,
    target_loss: float | None = None,
    tolerance_grad: float | None = None,
    tolerance_change: float | None = None,
    adam_steps: int = 0,
    adam_lr: float = 1e-3,
    resample: Callable[[], object] | None = None,
    validation: Callable[[], Any] | None = None,
    validate_every: int | None = None,
    patience: int | None = 20,
    callback: Callable[[Row], object] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60.0,
    compile: bool = False,
    progress: bool = True,
    **options: Any,
) -> Result:
    """Train `model` until it converges or stalls, or until a budget, a target, validation or the callback ends it.

    Args:
        model: A module, or the tensors to train.
        loss_fn: Takes a batch if there is a loader, or else nothing, and does not call `backward`. It returns the
            loss; or a dict of named terms, whose sum (or whose entry "loss") is the loss; or (loss, dict).
        loader: Batches. A mini-batch optimizer steps on each; a full-batch one takes their mean as one loss.
        optimizer: A Secant class or its name, a function such as `LSR1N.as_published`, or an instance to continue with.
            The default is `Auto`, or with a loader `OnlineQuasiNewton`.
        epochs: The maximum number of passes over the loader, for a mini-batch optimizer.
        overlap: The fraction of each batch that the next step reuses, for curvature pairs without sampling noise.
        count_samples: Takes what `loss_fn` takes, and returns its number of samples, the weight of a chunk or rank.
            It is needed only if neither a DataLoader nor the shapes determine that number.
        extra_params: Tensors outside the module to train as well, as in an inverse problem.
        bounds: (low, high) for all parameters, or a dict from a parameter, or its name in the model, to its bounds.
        max_iter: The maximum number of iterations, warm-up included. With no budget, 10,000 follow the warm-up.
            A Gauss-Newton step of `Auto` spans as many iterations as it costs.
        max_eval: The maximum number of evaluations of the loss, warm-up included. It also limits the iterations.
        max_seconds: No iteration begins after this time.
        target_loss: Stop at or below this loss.
        tolerance_grad: Stop once no entry of the gradient is larger.
        tolerance_change: Stop once an iteration changes the loss, or every parameter, by less.
        adam_steps: Steps of Adam to take first.
        adam_lr: Their learning rate.
        resample: Draws new points for `loss_fn`, as for a PINN. It is called at the start, and again whenever the old
            ones are overfitted. The result's loss, and `target_loss`, are then measured on new points.
        validation: Returns a number to minimise; it runs in eval mode. The model ends with its best weights.
        validate_every: Iterations between validations: by default 10, or on mini-batches an epoch.
        patience: Stop after this many validations without improvement. None never stops.
        callback: Gets each iteration's row of the history, and returns True to stop. It may change the objective.
        checkpoint: A file to save the run in, and to resume from if it exists.
        checkpoint_seconds: The time between saves. The run is also saved when it ends, on Ctrl-C and on SIGTERM.
        compile: Whether to record the loss with its gradient, compile that, and on CUDA replay it as a graph.
        progress: Whether to show a progress bar.
        **options: For the optimizer, such as `history_size`.
    """
    require_optional_counts(
        max_iter=max_iter, max_eval=max_eval, epochs=epochs, patience=patience, validate_every=validate_every
    )
    tolerances: dict[str, Any] = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
    for name, value in (tolerances | {"max_seconds": max_seconds}).items():
        require(value is None or is_number(value), name, value, "a number ≥ 0 or None")
    tolerances = {name: value for name, value in tolerances.items() if value is not None}
    require(target_loss is None or is_number(target_loss, -math.inf), "target_loss", target_loss, "a number or None")
    require(is_count(adam_steps, 0), "adam_steps", adam_steps, "an integer ≥ 0")
    require(is_number(adam_lr), "adam_lr", adam_lr, "a number ≥ 0")
    require(is_number(overlap) and overlap <= 1, "overlap", overlap, "a number in [0, 1]")
    require(is_number(checkpoint_seconds), "checkpoint_seconds", checkpoint_seconds, "a number ≥ 0")
    require(isinstance(checkpoint, str | os.PathLike | None), "checkpoint", checkpoint, "a path or None")
    is_loader = isinstance(loader, Iterable | None) and not isinstance(loader, Tensor | torch.utils.data.Dataset)
    require(is_loader, "loader", type(loader), "a DataLoader or another iterable of batches")
    require(callable(loss_fn), "loss_fn", loss_fn, "a function, such as lambda: mse_loss(model(x), y)")
    functions = {"validation": validation, "callback": callback, "count_samples": count_samples, "resample": resample}
    for name, function in functions.items():
        require(function is None or callable(function), name, function, "a function or None")
    if max_iter is None and max_eval is None and max_seconds is None and epochs is None:
        max_iter = adam_steps + _DEFAULT_MAX_ITER

    choice = optimizer or ("Auto" if loader is None else "OnlineQuasiNewton")
    try:
        optimizer = build_optimizer(model, extra_params, choice, bounds, options)
    except TypeError as error:
        if options:
            arguments = ", ".join(list(inspect.signature(fit).parameters)[:-1])
            error.add_note(f"fit passed {', '.join(options)} to the optimizer. Its own arguments are {arguments}.")
        raise
    is_stochastic, parameters = isinstance(optimizer, OnlineOptimizer), optimizer.driver.parameters
    if is_stochastic and (adam_steps or any(tolerances.values())):
        raise ValueError("adam_steps, tolerance_grad and tolerance_change require a full-batch optimizer.")
    if is_stochastic and resample:
        raise ValueError("resample requires a full-batch optimizer. With a mini-batch one, draw the points in loss_fn.")
    if (epochs or overlap) and (loader is None or not is_stochastic):
        raise ValueError("epochs and overlap require a loader and a mini-batch optimizer. In full batch, set max_iter.")
    if compile and isinstance(optimizer, GaussNewton):
        raise ValueError("GaussNewton reads the autograd graph of the loss, so it requires compile=False.")
    reducer = parameters.reducer
    reducer.require_same(
        budgets=(max_iter, max_eval, epochs, target_loss, tolerances, adam_steps, overlap),
        validation=bool(validation) and (validate_every, patience),
        checkpoint=checkpoint is not None,
        functions=(count_samples is not None, resample is not None),
    )
    if compile and reducer.rank_count > 1:
        warnings.warn("compile=True has no effect on several ranks. Use model.compile() instead.", stacklevel=2)

    if loader is None:
        data = DataSource(reducer, count_samples)
    elif not is_stochastic:
        data = ChunkedBatch(loader, reducer, count_samples)
    elif overlap:
        data = OverlappingBatches(loader, epochs, optimizer, reducer, count_samples, overlap)
    else:
        data = MiniBatches(loader, epochs, parameters.device, reducer, count_samples)
    module = model if isinstance(model, torch.nn.Module) else torch.nn.Module()  # an empty one avoids special cases
    closure = LossClosure(loss_fn, module, data, parameters.device, compile and reducer.rank_count == 1)
    run = Run(optimizer, closure, reducer, tolerances, adam_steps, adam_lr)
    interval = validate_every or (data.epoch_length if is_stochastic else _DEFAULT_VALIDATION_INTERVAL)
    validator = Validation(validation, run, interval) if validation else None
    resampling = Resampling(resample, parameters.device) if resample else None
    file = None if checkpoint is None else CheckpointFile(checkpoint, checkpoint_seconds, run, validator, resampling)
    loop = TrainingLoop(
        run,
        validator,
        resampling,
        callback,
        file,
        max_iter=max_iter or math.inf,
        max_eval=max_eval or math.inf,
        max_seconds=math.inf if max_seconds is None else max_seconds,
        target_loss=-math.inf if target_loss is None else target_loss,
        patience=patience or math.inf,
    )
    total = min(filter(None, (max_iter, epochs and epochs * data.epoch_length)), default=None)
    with tqdm(total=total, disable=not progress or reducer.rank > 0) as progress_bar:
        return loop.train(progress_bar)
