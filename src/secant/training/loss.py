"""Wraps `loss_fn` in a closure for the optimizer."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from secant.driver import randomness
from secant.driver.running_statistics import copy_buffers, restore_buffers, tracks_statistics
from secant.evaluation.closure import Evaluation
from secant.jacobian.nodes import traverse_postorder
from secant.linalg.process_groups import reshard
from secant.optimizers.base import SecantOptimizer
from secant.options import require
from secant.training.compiled import CompiledLoss
from secant.training.data import DataSource, MicroBatch
from secant.training.result import RESERVED_COLUMNS

# A loss; named terms whose sum is the loss; or a loss with named values to log.
LossValue = Tensor | Mapping[str, Tensor] | tuple[Tensor, Mapping[str, Any]]


def unpack_loss(value: Any) -> tuple[Any, Mapping[Any, Any]]:
    """Split a `LossValue` into the loss and its named terms."""
    match value:
        case {"loss": loss, **terms} | (loss, {**terms}):
            return loss, terms
        case {**terms} if terms:
            return sum(terms.values()), terms
    return value, {}


class LossClosure:
    """Evaluates the loss and its gradient as a weighted sum over the micro-batches of one step."""

    def __init__(
        self, loss_fn: Callable[..., LossValue], model: nn.Module, data: DataSource, device: torch.device, compile: bool
    ) -> None:
        self._loss_fn, self.data, self.model, self.device = loss_fn, data, model, device
        self.norm_layers = list(filter(tracks_statistics, model.modules()))
        self.compiled = CompiledLoss(loss_fn, self._compute_loss, self.preserve_state) if compile else None
        self.evaluation_count = 0
        self._parameters: Sequence[Tensor] = ()
        self._needs_full_backward, self._is_first_call = False, True

    @contextlib.contextmanager
    def preserve_state(self) -> Iterator[None]:
        """Restore the random generators and BatchNorm's running statistics on exit."""
        with contextlib.ExitStack() as stack:
            stack.callback(restore_buffers, copy_buffers(self.norm_layers))
            stack.callback(randomness.set_rng_states, self.device, randomness.get_rng_states(self.device))
            yield

    def compute_mean_loss(self, step_count: int) -> dict[str, float]:
        """Return this rank's loss and terms, averaged over the data of up to `step_count` steps, without a gradient."""
        sums: dict[str, Any] = {}
        replayed_count = 0
        with self.preserve_state(), disable_backward_sync(self.model):
            for micro_batches in self.data.replay_steps(step_count):
                replayed_count += 1
                for arguments, weight in micro_batches:
                    _accumulate_terms(sums, weight, *self._compute_loss(*arguments))
        return {name: float(total) / replayed_count for name, total in sums.items()}

    def begin_step(self, optimizer: SecantOptimizer) -> None:
        self._parameters = [tensor for tensor in optimizer.get_parameters() if tensor.requires_grad]
        self._needs_full_backward |= optimizer.driver.parameters.is_sharded  # FSDP's graph has unsharded copies
        statistics = optimizer.driver.environment.statistics
        statistics.is_compiled |= self.compiled is not None
        # The search for BatchNorm layers needs an eager call, because a recording calls no modules.
        self._is_first_call |= statistics.may_have_layers and not statistics.has_searched

    def __call__(self) -> Evaluation:
        self.evaluation_count += 1
        sums: dict[str, Any] = {}
        for micro_batch in self.data.iterate_micro_batches():
            _accumulate_terms(sums, micro_batch.weight, *self._run_backward(micro_batch, is_first=not sums))
        self._is_first_call = False
        return Evaluation(sums.pop("loss"), sums, self.data.overlap_change)

    def _compute_loss(self, *arguments: Any) -> tuple[Tensor, Mapping[str, Any]]:
        loss, terms = unpack_loss(self._loss_fn(*arguments))
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            actual = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"type {type(loss).__name__}"
            raise ValueError(
                "loss_fn must return a scalar tensor, a dict of named scalar terms, or (loss, dict), "
                f"but its loss has {actual}."
            )
        for name, term in terms.items():
            if name in RESERVED_COLUMNS:
                raise ValueError(f"{name!r} is a reserved column of the history. Give that term another name.")
            require(not isinstance(term, Tensor) or term.numel() == 1, f"The term {name!r}", term, "one number")
        return loss, terms

    def _run_backward(self, micro_batch: MicroBatch, is_first: bool) -> tuple[Tensor, Mapping[str, Any]]:
        # The first call is eager, so that an error in `loss_fn` is not reported as a failed compilation.
        compiled = None if self._is_first_call else self.compiled
        if compiled and (outputs := compiled.replay(self._parameters, micro_batch)):
            return outputs
        loss, terms = self._compute_loss(*micro_batch.arguments)
        if is_first and any(tensor.grad is not None for tensor in self._parameters):
            raise ValueError("loss_fn has called backward(). Remove that call: fit calls backward() itself.")
        if loss.requires_grad:
            if self._is_first_call:  # a reentrant activation checkpoint does not support `backward(inputs=)`
                names = (node.name() for node, _ in traverse_postorder([loss.grad_fn]))
                self._needs_full_backward |= "CheckpointFunctionBackward" in names
            # With `inputs`, autograd skips the gradient of other leaves, such as collocation points.
            weighted = loss if micro_batch.weight == 1 else micro_batch.weight * loss
            weighted.backward(inputs=None if self._needs_full_backward else self._parameters)
        elif loss.isfinite():
            raise ValueError("The loss does not depend on the parameters. Return it without detach() or no_grad().")
        return loss, terms


def _accumulate_terms(sums: dict[str, Any], weight: float, loss: Tensor, terms: Mapping[str, Any]) -> None:
    for name, value in {"loss": loss, **terms}.items():
        weighted = weight * (value.detach() if isinstance(value, Tensor) else value)
        sums[name] = sums[name] + weighted if name in sums else weighted


@contextlib.contextmanager
def disable_backward_sync(model: nn.Module) -> Iterator[None]:
    """Prepare DDP and FSDP for forward passes without a backward pass. Autograd stays on for a PINN's residual."""
    with contextlib.ExitStack() as stack:
        stack.callback(reshard, model)
        for module in model.modules():  # synchronized forward passes deadlock if the ranks differ in their number
            if isinstance(module, nn.parallel.DistributedDataParallel):
                stack.enter_context(module.no_sync())
        yield
