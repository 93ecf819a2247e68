"""The arguments of `loss_fn` in one evaluation: none, each chunk of a full batch, or one mini-batch."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from secant.driver import randomness
from secant.linalg.reducer import Reducer
from secant.state import Stateful, declare_fields
from secant.training import batches
from secant.training.batches import CountingLoader, CountSamples, count_rows, list_shapes

_DEFAULT_EPOCH_LENGTH = 100  # without a `len`; a mean over 100 batches has a tenth of the noise of one
_END: Any = object()


class MicroBatch(NamedTuple):
    """One call of `loss_fn`. The loss is the weighted sum of such calls, averaged over the ranks."""

    arguments: tuple[Any, ...]
    weight: float = 1.0


class DataSource(Stateful):
    """The source without a loader, where `loss_fn` takes no arguments."""

    epoch = 0
    epoch_length = _DEFAULT_EPOCH_LENGTH
    overlap_change: Tensor | None = None  # of the gradient on the samples that the last two steps share

    def __init__(self, reducer: Reducer, count_samples: CountSamples = None) -> None:
        self._reducer, self._count_samples, self._weight = reducer, count_samples, 1.0

    def update_weights(self) -> None:
        """Count the samples. Call this at the start, and whenever the data may have changed."""
        if self._count_samples:
            sample_count = batches.validate_count(self._count_samples())
            self._weight = sample_count / (self._reducer.reduce_mean(sample_count)[0] or 1)

    def begin_step(self) -> bool:
        """Load the data of the next step. Return False if there are none."""
        return True

    def iterate_micro_batches(self) -> Iterator[MicroBatch]:
        yield MicroBatch((), self._weight)

    def replay_steps(self, step_count: int) -> Iterator[Iterable[MicroBatch]]:
        """Yield the data of up to `step_count` steps, without advancing the training position."""
        yield self.iterate_micro_batches()

    def end_step(self) -> None:
        pass


class ChunkedBatch(DataSource):
    """One full batch, accumulated over the batches of `loader`, so that only one graph exists at a time."""

    def __init__(self, loader: Iterable[Any], reducer: Reducer, count_samples: CountSamples) -> None:
        if isinstance(loader, Iterator):
            raise ValueError("A full-batch optimizer reads the loader many times. Pass a DataLoader or a list.")
        self._source, self._loader, self._reducer = loader, CountingLoader(loader, count_samples), reducer
        self._size: object = None  # detects a change of the data without a pass over the loader

    def update_weights(self) -> None:
        dataset = getattr(self._source, "dataset", self._source)
        length = len(dataset) if isinstance(dataset, Sized) else 0
        size = list(map(list_shapes, self._source)) if isinstance(self._source, list) else length
        if not self._reducer.reduce_any(size != self._size)[0]:
            return
        by_rank = self._reducer.gather([(count, list_shapes(batch)) for batch, count in self._open_loader()])
        if not all(by_rank):
            raise ValueError("The loader yielded no batch.")
        chunks = [chunk for rank_chunks in by_rank for chunk in rank_chunks]
        uncounted = [shapes for count, shapes in chunks if count is None]
        self._leaf_index = batches.find_sample_leaf(uncounted) if uncounted else None
        total = sum(count_rows(shapes, self._leaf_index) if count is None else count for count, shapes in chunks)
        self._size, self._samples_per_rank, self._max_chunk_count = size, total / len(by_rank), max(map(len, by_rank))

    def _open_loader(self) -> Iterator[tuple[Any, int | None]]:
        with torch.random.fork_rng(devices=[]):  # a DataLoader draws a seed even if it does not shuffle
            return iter(self._loader)

    def iterate_micro_batches(self) -> Iterator[MicroBatch]:
        arguments: tuple[Any, ...] = ()
        chunk_count = 0
        for batch, count in self._open_loader():
            if sample_count := count_rows(list_shapes(batch), self._leaf_index) if count is None else count:
                arguments, chunk_count = (batch,), chunk_count + 1
                yield MicroBatch(arguments, sample_count / self._samples_per_rank)
        if self._reducer.rank_count > 1:  # each backward pass is a collective, so all ranks need the same number
            yield from [MicroBatch(arguments or (batch,), 0.0)] * (self._max_chunk_count - chunk_count)


class MiniBatches(DataSource):
    """One batch per step. An epoch ends as soon as the loader of any rank is exhausted."""

    checkpoint_fields = declare_fields("epoch", position="batch_index", epoch_seeds="epoch_rng_states")

    def __init__(
        self,
        loader: Iterable[Any],
        epochs: int | None,
        device: torch.device,
        reducer: Reducer,
        count_samples: CountSamples,
    ) -> None:
        super().__init__(reducer)
        self._is_iterator = isinstance(loader, Iterator)
        if self._is_iterator and (epochs or 1) > 1:
            raise ValueError(f"An iterator can be read only once. For epochs={epochs}, pass a DataLoader or a list.")
        self._source, self._loader, self._device = loader, CountingLoader(loader, count_samples), device
        self._max_epochs = 1 if self._is_iterator else epochs
        is_streamed = isinstance(getattr(loader, "dataset", None), torch.utils.data.IterableDataset)
        length = len(loader) if isinstance(loader, Sized) and not is_streamed else _DEFAULT_EPOCH_LENGTH
        self.epoch_length = max(1, min(reducer.gather(length)))
        self.batch_index = 0
        self.epoch_rng_states: randomness.RngStates = {}
        self._batches: Iterator[tuple[Any, int | None]] = iter(())
        owners = loader, getattr(loader, "batch_sampler", None)
        self._samplers = [sampler for owner in owners for sampler in (owner, getattr(owner, "sampler", None))]
        generators = (getattr(sampler, "generator", None) for sampler in self._samplers)
        self._generators = [generator for generator in generators if isinstance(generator, torch.Generator)]

    def begin_step(self) -> bool:
        if self.epoch and self._fetch_batch():
            return True
        if self._max_epochs and self.epoch >= self._max_epochs:
            return False
        generator_states = [randomness.convert_to_bytes(generator.get_state()) for generator in self._generators]
        self.epoch_rng_states = randomness.get_rng_states(self._device) | {"loader": generator_states}
        self.epoch, self.batch_index = self.epoch + 1, 0
        self._seek_batch(0)
        if not self._fetch_batch():
            raise ValueError(f"The loader yielded no batch in epoch {self.epoch}.")
        return True

    def _seek_batch(self, batch_index: int) -> None:
        """Open the loader in the order of the current epoch, and skip the first `batch_index` batches."""
        randomness.set_rng_states(self._device, self.epoch_rng_states)
        for generator, state in zip(self._generators, self.epoch_rng_states["loader"], strict=False):
            generator.set_state(randomness.convert_to_tensor(state))
        for sampler in self._samplers:
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(self.epoch - 1)  # otherwise a DistributedSampler repeats its order
        self._batches = iter(self._loader)
        for _ in islice(self._batches, batch_index):
            pass

    def _fetch_batch(self) -> bool:
        self.batch, self.sample_count = next(self._batches, (_END, 0))
        count = self.sample_count
        is_exhausted, is_uncounted, mean_count = self._reducer.reduce_mean(
            self.batch is _END, count is None, count or 0
        )
        if is_exhausted or self._reducer.rank_count == 1:
            return not is_exhausted
        if is_uncounted:
            by_rank = self._reducer.gather(shapes := list_shapes(self.batch))
            leaf_index = batches.find_sample_leaf(by_rank) if any(other != shapes for other in by_rank) else None
            count = count_rows(shapes, leaf_index)
            mean_count = sum(count_rows(other, leaf_index) for other in by_rank) / len(by_rank)
        self._weight = (count or 0) / (mean_count or 1)
        return True

    def iterate_micro_batches(self) -> Iterator[MicroBatch]:
        yield MicroBatch((self.batch,), self._weight)

    def replay_steps(self, step_count: int) -> Iterator[list[MicroBatch]]:
        if self._is_iterator or not self.epoch:
            return
        self._seek_batch(0)
        for _ in range(step_count):
            if not self._fetch_batch():
                break
            yield [MicroBatch((self.batch,), self._weight)]
        self._seek_batch(self.batch_index)

    def end_step(self) -> None:
        self.batch_index += 1

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if self.epoch > 1 and getattr(self._source, "persistent_workers", False):
            iter(self._loader)  # persistent workers draw their seed only in the first epoch
        if self.epoch:
            self._seek_batch(self.batch_index)
