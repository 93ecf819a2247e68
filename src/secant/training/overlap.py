"""Overlapping mini-batches (Berahas, Nocedal and Takáč, 2016)."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from secant.driver import randomness
from secant.linalg.reducer import Reducer
from secant.optimizers.base import SecantOptimizer
from secant.training.batches import CountSamples, list_shapes, map_leaves
from secant.training.data import MicroBatch, MiniBatches

_MIN_SAMPLES = 2  # per micro-batch, as BatchNorm requires


class _Overlap(NamedTuple):
    batch: Any
    sample_count: int
    rng_states: randomness.RngStates
    gradient: Tensor


class OverlappingBatches(MiniBatches):
    """Each step also includes the last samples of the previous batch.

    They are a separate micro-batch in both steps, so the difference of their gradients has no sampling noise.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        epochs: int | None,
        optimizer: SecantOptimizer,
        reducer: Reducer,
        count_samples: CountSamples,
        overlap: float,
    ) -> None:
        if optimizer.default_options["same_batch"]:
            raise ValueError("overlap requires OnlineQuasiNewton, OLMoSR1 or OLBFGS1. The others use same-batch pairs.")
        super().__init__(loader, epochs, optimizer.driver.parameters.device, reducer, count_samples)
        self._optimizer, self._driver, self._fraction = optimizer, optimizer.driver, overlap
        self._previous: _Overlap | None = None
        self._current: _Overlap | None = None

    def iterate_micro_batches(self) -> Iterator[MicroBatch]:
        if (driver := self._optimizer.driver) is not self._driver:  # the set of trainable parameters has changed
            self._driver, self._previous = driver, None
        count, split_index = self._find_split()
        previous = self._previous
        previous_count, tail_count = previous.sample_count if previous else 0, count - split_index
        # The gradients are means over the ranks, so their divisors have to be too.
        mean_previous, mean_tail, total = self._reducer.reduce_mean(previous_count, tail_count, previous_count + count)
        self.overlap_change, rng_states = None, randomness.get_rng_states(self._device)
        accumulated: Tensor | float = 0.0
        if previous:
            randomness.set_rng_states(self._device, previous.rng_states)  # the dropout masks of the previous step
            yield MicroBatch((previous.batch,), previous_count / total)
            randomness.set_rng_states(self._device, rng_states)
            accumulated = driver.get_accumulated_gradient()
            self.overlap_change = accumulated / (mean_previous / total) - previous.gradient
        tail = map_leaves(lambda tensor: tensor[split_index:], self.batch, Tensor)
        yield MicroBatch((tail,), tail_count / total)
        if self._current is None:  # the first evaluation of this step
            gradient = (driver.get_accumulated_gradient() - accumulated) / (mean_tail / total)
            self._current = _Overlap(tail, tail_count, rng_states, gradient)
        if split_index:
            head = map_leaves(lambda tensor: tensor[:split_index], self.batch, Tensor)
            yield MicroBatch((head,), split_index / total)

    def _find_split(self) -> tuple[int, int]:
        """Return the number of samples in the batch, and the index of the first that the next step reuses."""
        shapes = list_shapes(self.batch)
        lengths = {shape[0] if shape else None for shape in shapes}
        sample_count = lengths.pop() if len(lengths) == 1 else None
        if not sample_count or self.sample_count not in (None, sample_count):
            raise ValueError(f"overlap requires one row per sample in each tensor of a batch; got shapes {shapes}.")
        split_index = sample_count - max(_MIN_SAMPLES, round(self._fraction * sample_count))
        return sample_count, 0 if self._reducer.reduce_any(split_index < _MIN_SAMPLES)[0] else split_index

    def end_step(self) -> None:
        super().end_step()
        self._previous, self._current = self._current, None
