"""The running statistics of BatchNorm and InstanceNorm. Only an accepted evaluation updates them."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from secant.linalg.reducer import Reducer
from secant.state import Stateful, declare_fields
from secant.torch_internals import bypass_compiled_code, get_version

Layer = Any  # a module that `tracks_statistics`


class Buffers(NamedTuple):
    """A copy of one layer's buffers."""

    mean: Tensor
    variance: Tensor
    batch_count: Tensor
    version: int  # of `running_mean`. It counts the calls of InstanceNorm, which does not increment `batch_count`


Update = tuple[Buffers, Buffers, int]  # before and after some calls, and the values per channel in one (0 if unknown)


def tracks_statistics(module: nn.Module) -> bool:
    names = "running_mean", "running_var", "num_batches_tracked"
    return hasattr(module, "momentum") and all(type(getattr(module, name, None)) is Tensor for name in names)


def copy_buffers(layers: Iterable[Layer]) -> dict[Layer, Buffers]:
    copies = {}
    for layer in layers:
        mean, variance, batch_count = _get_buffers(layer)
        copies[layer] = Buffers(mean.clone(), variance.clone(), batch_count.clone(), get_version(mean))
    return copies


def restore_buffers(copies: dict[Layer, Buffers]) -> None:
    for layer, copy in copies.items():
        for buffer, value in zip(_get_buffers(layer), copy[:3], strict=True):
            buffer.data.copy_(value)  # a new version would invalidate a graph that the closure has retained


def _get_buffers(layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    return layer.running_mean, layer.running_var, layer.num_batches_tracked


def _get_momentum(layer: Layer, before: Buffers, after: Buffers) -> tuple[float, int]:
    """Return the total weight of the batches that `layer` has processed between two copies, and their number."""
    call_count = batch_count = int(after.batch_count - before.batch_count)
    if not batch_count and not torch.equal(before.variance, after.variance):
        call_count = after.version - before.version
    if call_count <= 0:
        return 0.0, 0
    if layer.momentum is None:  # a cumulative average, or no update for InstanceNorm
        return batch_count / max(1, int(after.batch_count)), call_count
    return (layer.momentum if call_count == 1 else 1 - (1 - layer.momentum) ** call_count), call_count


class RunningStatistics(Stateful):
    """Each evaluation's update of the buffers is recorded and reverted. `accept_evaluation` applies one of them.

    An optimizer is given no modules, so global forward hooks find the layers during the first evaluation.
    In full batch the hooks also record each call of a layer, unless the closure runs compiled code.
    """

    checkpoint_fields = declare_fields("may_have_layers")

    def __init__(self, reducer: Reducer, is_full_batch: bool) -> None:
        self._reducer, self._is_full_batch = reducer, is_full_batch
        self.may_have_layers = True
        self.is_compiled = False
        self.needs_repeat = False  # whether the last evaluation ran compiled code eagerly, and so with other numerics
        self.has_searched = self._is_replicated = False
        self._sample_counts: dict[Layer, int] = {}  # the values per channel in each layer's last call
        self._evaluations: list[dict[Layer, list[Update]]] = []  # since the last accepted one
        self._step_counts: dict[Layer, Tensor] = {}  # `num_batches_tracked` before its increment in this step

    @contextlib.contextmanager
    def record_evaluation(self) -> Iterator[None]:
        is_search, self.needs_repeat = not self.has_searched, False
        is_hooked = is_search or (self._is_full_batch and not self.is_compiled)
        initial = copy_buffers(self._sample_counts)
        updates: dict[Layer, list[Update]] = {}
        self._evaluations.append(updates)
        try:
            with self._record_calls(initial, updates) if is_hooked else contextlib.nullcontext():
                yield
        finally:
            for layer, final in copy_buffers(initial.keys() - updates.keys()).items():
                updates[layer] = [(initial[layer], final, self._sample_counts[layer])]
            restore_buffers(initial)
        if is_search:
            self._finish_search()

    @contextlib.contextmanager
    def _record_calls(self, initial: dict[Layer, Buffers], updates: dict[Layer, list[Update]]) -> Iterator[None]:
        visited: set[int] = set()
        before: dict[Layer, Buffers] = {}
        layer_ids, thread = set(map(id, initial)), threading.get_ident()

        def begin_call(module: nn.Module, _: object) -> None:
            if not self.has_searched and id(module) not in visited and threading.get_ident() == thread:
                for child in module.modules():
                    visited.add(id(child))
                    if id(child) not in layer_ids and tracks_statistics(child):
                        layer_ids.add(id(child))
                        initial.update(copy_buffers([child]))
                        self._sample_counts[child] = 0
            if id(module) in layer_ids and module.training:
                before.update(copy_buffers([module]))  # not `initial`: DDP's forward pass has overwritten that

        def end_call(layer: Layer, _: object, output: object) -> None:
            if id(layer) in layer_ids and layer in before and isinstance(output, Tensor):
                rank_count = self._reducer.rank_count if isinstance(layer, nn.SyncBatchNorm) else 1
                count = self._sample_counts[layer] = rank_count * output.numel() // layer.running_mean.numel()
                if self._is_full_batch:
                    updates.setdefault(layer, []).append((before.pop(layer), copy_buffers([layer])[layer], count))

        # torch.compile would trace the hooks, and compile again once they are removed.
        with (
            bypass_compiled_code() as bypassed,
            register_module_forward_pre_hook(begin_call),
            register_module_forward_hook(end_call),
        ):
            yield
        if bypassed:
            self.is_compiled = self.needs_repeat = True

    def _finish_search(self) -> None:
        size = sum(layer.running_mean.numel() for layer in self._sample_counts)
        self.has_searched, self.may_have_layers = True, size > 0
        if self._reducer.rank_count > 1:
            local_values = torch.tensor([size, self.needs_repeat], device="cpu")
            sizes, repeats = self._reducer.reduce_sums(
                (), [self._reducer.create_rank_vector(value) for value in local_values]
            )
            self._is_replicated, self.may_have_layers = len(set(sizes)) == 1, bool(sizes.any())
            self.is_compiled |= bool(repeats.any())
            self.needs_repeat = bool(repeats.any())

    def accept_evaluation(self, age: int, max_momentum: float = 1.0) -> None:
        """Apply the update from `age` evaluations ago, unless that precedes the last accepted evaluation."""
        evaluations, self._evaluations = self._evaluations, []
        if age >= len(evaluations) or not self._sample_counts:
            return
        updates = evaluations[-1 - age]
        results = self._average_batches(updates) if self._is_full_batch else self._blend_batch(updates, max_momentum)
        for layer, (mean, variance) in results:
            count = self._step_counts.setdefault(layer, layer.num_batches_tracked.clone())
            restore_buffers({layer: Buffers(mean, variance, count + 1, 0)})

    def end_step(self) -> None:
        self._evaluations, self._step_counts = [], {}

    def _average_batches(self, updates: dict[Layer, list[Update]]) -> Iterator[tuple[Layer, Any]]:
        """Yield the statistics that the layers have normalised by, averaged over their calls and the ranks."""
        totals = []
        for layer in self._sample_counts:
            dtype = torch.promote_types(layer.running_mean.dtype, torch.float32)
            total = layer.running_mean.new_zeros(3, len(layer.running_mean), dtype=dtype)
            for before, after, sample_count in updates.get(layer, ()):
                momentum, call_count = _get_momentum(layer, before, after)
                if momentum:
                    mean, variance = (
                        old.lerp(new, 1 / momentum) for old, new in zip(before[:2], after[:2], strict=True)
                    )
                    # `running_var` is the unbiased estimate, but a layer in training divides by the biased one.
                    variance = variance.clamp(min=0) * (1 - 1 / sample_count if sample_count else 1)
                    weight = call_count * (sample_count or 1)
                    total.add_(torch.stack([mean, variance, torch.ones_like(mean)]), alpha=weight)
            totals.append(total)
        if self._is_replicated:
            self._reducer.all_reduce(message := torch.cat(totals, 1))
            totals = list(message.split([total.shape[1] for total in totals], 1))
        for layer, total in zip(self._sample_counts, totals, strict=True):
            if total[2, 0]:  # buffers that were NaN before the evaluation recover at the next
                yield layer, (total[:2] / total[2]).nan_to_num(0, 0, 0)

    def _blend_batch(self, updates: dict[Layer, list[Update]], max_momentum: float) -> Iterator[tuple[Layer, Any]]:
        """Yield the update of a single call, however many the closure has made."""
        for layer, ((before, after, _),) in updates.items():
            momentum, _ = _get_momentum(layer, before, after)
            if momentum:
                expected = layer.momentum or 1 / (int(before.batch_count) + 1)
                weight = min(expected, max_momentum) / momentum
                yield layer, (before.mean.lerp(after.mean, weight), before.variance.lerp(after.variance, weight))
