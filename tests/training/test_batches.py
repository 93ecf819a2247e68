"""`fit` with a loader."""

from collections import Counter, UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import secant
from secant.solvers.stochastic.base import MiniBatchSolver
from tests.helpers import SINGLE_EVALUATION_METHODS, create_network_task, with_every_stochastic_method


class IndexedDataset:
    """100 indexed samples of the regression task of `network`."""

    def __init__(self, batch_size=16, shuffle=True, **options):
        self.task = create_network_task(**options)
        self.model, self.calls = self.task.model, []
        self.x = 2 * torch.rand(100, 2, dtype=torch.float64) - 1
        self.loader = DataLoader(TensorDataset(self.x, torch.arange(100)), batch_size, shuffle)

    def compute_loss(self, batch):
        self.task.x, indices = batch
        self.calls.append((self.task.get_position(), indices.tolist()))
        return {"data": self.task.loss()}

    def compute_full_loss(self):
        self.task.x = self.x
        return self.task.loss()

    def fit(self, **options):
        return secant.fit(self.model, self.compute_loss, **{"loader": self.loader, "progress": False} | options)


@with_every_stochastic_method
def test_fit_matches_plain_loop(method):
    dataset = IndexedDataset()
    result = dataset.fit(optimizer=method, epochs=3)
    reference = IndexedDataset()
    optimizer = method(reference.task.params)
    for _ in range(3):
        for x, _ in reference.loader:
            reference.task.x = x
            optimizer.step(reference.task)
    assert torch.equal(dataset.task.get_position(), reference.task.get_position())
    assert (result.status, result.history["epoch"][1:]) == ("max_epochs", [1] * 7 + [2] * 7 + [3] * 7)
    assert result.loss == pytest.approx(sum(result.history["data"][-7:]) / 7)


def test_validation_and_target_loss_default_to_one_epoch():
    dataset = IndexedDataset()
    result = dataset.fit(validation=dataset.compute_full_loss, target_loss=1e-3)
    history = result.history
    assert (result.status, type(result.optimizer)) == ("target_loss", secant.OnlineQuasiNewton)
    assert sum(history["loss"][-7:]) / 7 <= 1e-3 < sum(history["loss"][-8:-1]) / 7
    validated = [index for index, value in enumerate(history["validation"][:-1]) if value >= 0]
    assert validated == list(range(0, result.iterations, 7))


@pytest.mark.parametrize("method", [secant.OLMoSR1, secant.OLBFGS1])
def test_overlap_evaluates_each_sample_once_per_step(method):
    dataset = IndexedDataset(batch_size=20)
    dataset.fit(optimizer=method, epochs=2, overlap=0.25)
    steps = {}
    for position, indices in dataset.calls:
        steps.setdefault(position.numpy().tobytes(), []).extend(indices)
    first, *others = steps.values()
    assert [len(indices) for indices in (first, *others)] == [20] + [25] * 9
    assert all(max(Counter(indices).values()) == 1 for indices in others[:4])


@pytest.mark.parametrize("method", SINGLE_EVALUATION_METHODS)
def test_overlap_pair_has_no_sampling_noise(method, monkeypatch):
    """The samples have different minima and the same Hessian 3·I, so y = 3s. Dropout adds more noise."""
    w, pairs = torch.zeros(4, dtype=torch.float64, requires_grad=True), []
    original = MiniBatchSolver.evaluate_iterate

    def spy(solver, *arguments):
        point, totals = original(solver, *arguments)
        if point.overlap_change is not None:
            pairs.append((solver.velocity.clone(), point.overlap_change))
        return point, totals

    monkeypatch.setattr(MiniBatchSolver, "evaluate_iterate", spy)
    batches = list(torch.randn(6, 16, 4, dtype=torch.float64))
    options = {"optimizer": method, "epochs": 2, "overlap": 0.25, "progress": False}
    secant.fit(w, lambda x: 1.5 * (w - nn.functional.dropout(x)).square().sum(1).mean(), batches, **options)
    assert len(pairs) == 11
    for s, y in pairs:
        torch.testing.assert_close(y, 3 * s)


def test_overlap_supports_batch_norm_and_short_last_batch():
    dataset = IndexedDataset(batch_size=14, extra=lambda: nn.BatchNorm1d(8))
    start = dataset.compute_full_loss().item()
    result = dataset.fit(epochs=20, overlap=0.25)
    assert dataset.model[2].num_batches_tracked == result.iterations + 1
    assert dataset.compute_full_loss() < start / 2  # BatchNorm over a chunk of four samples is noisy


@pytest.mark.parametrize("shuffle", [False, True])
def test_full_batch_optimizer_accumulates_chunks(shuffle):
    chunked, unchunked = IndexedDataset(batch_size=30, shuffle=shuffle), IndexedDataset()
    result = chunked.fit(optimizer="QuasiNewton", max_iter=8)
    expected = secant.fit(
        unchunked.model, unchunked.compute_full_loss, optimizer="QuasiNewton", max_iter=8, progress=False
    )
    assert result.history["data"] == pytest.approx(expected.history["loss"])


def test_iterator_of_dict_batches_is_read_once():
    dataset = IndexedDataset()
    batches = ({"x": x, "indices": indices} for x, indices in dataset.loader)
    result = secant.fit(
        dataset.model, lambda batch: dataset.compute_loss(batch.values()), batches, overlap=0.5, progress=False
    )
    assert (result.status, result.iterations) == ("max_epochs", 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loader": []}, "no batch"),
        ({"loader": [], "optimizer": "LBFGS"}, "no batch"),
        ({"loader": torch.ones(3, 2)}, "DataLoader"),
        ({"loader": iter([]), "epochs": 2}, "only once"),
        ({"loader": iter([]), "optimizer": "LBFGS"}, "many times"),
        ({"optimizer": "LBFGS", "epochs": 2}, "set max_iter"),
        ({"optimizer": "OLNAQ", "overlap": 0.2}, "overlap requires"),
        ({"overlap": 2}, "overlap must"),
        ({"adam_steps": 2}, "full-batch"),
        ({"loader": [(torch.ones(8, 2), torch.ones(3))], "overlap": 0.2}, "one row per sample"),
    ],
)
def test_invalid_argument_raises_before_training(options, message):
    dataset = IndexedDataset()
    start = dataset.task.get_position()
    with pytest.raises(ValueError, match=message):
        dataset.fit(**options)
    assert torch.equal(dataset.task.get_position(), start)


def test_unshuffled_loader_needs_as_many_evaluations_as_list():
    first, second = IndexedDataset(shuffle=False), IndexedDataset(shuffle=False)
    options = {"optimizer": "QuasiNewton", "max_iter": 20}
    assert first.fit(**options).evaluations == second.fit(loader=list(second.loader), **options).evaluations


def test_chunk_weights_ignore_shared_tensor():
    w, x = torch.zeros((), requires_grad=True), torch.arange(10.0)
    chunks = [(torch.ones(4), chunk) for chunk in x.split(9)]
    secant.fit(w, lambda chunk: (w - chunk[1]).square().mean(), chunks, optimizer="QuasiNewton", progress=False)
    assert w.item() == pytest.approx(4.5)


def test_non_finite_batch_is_skipped():
    dataset = IndexedDataset(shuffle=False)
    dataset.x[20] = torch.nan
    with pytest.warns(UserWarning, match="Skipped a batch"):
        assert dataset.fit(epochs=3).iterations == 18
    assert dataset.task.get_position().isfinite().all()


def test_set_epoch_reaches_sampler_inside_batch_sampler():
    dataset = IndexedDataset()
    sampler = torch.utils.data.DistributedSampler(dataset.loader.dataset, num_replicas=1, rank=0)
    loader = DataLoader(dataset.loader.dataset, batch_sampler=torch.utils.data.BatchSampler(sampler, 100, False))
    dataset.fit(loader=loader, optimizer="OLBFGS1", epochs=2)
    assert dataset.calls[0][1] != dataset.calls[1][1]


SAMPLES = [torch.zeros(5, 1)] * 9 + [torch.ones(5, 1)]
CHUNKS = SAMPLES[:9], SAMPLES[9:]


def fit_mean(loader, values=lambda batch: batch, **options):
    mean = torch.zeros((), requires_grad=True)

    def loss_fn(batch):
        return (torch.stack(list(values(batch))) - mean).square().mean()

    secant.fit(mean, loss_fn, loader, optimizer="QuasiNewton", progress=False, **options)
    return mean.item()


@pytest.mark.parametrize("collate", [pad_sequence, list, torch.cat])
def test_data_loader_sample_count_is_independent_of_collate_fn(collate):
    loader = DataLoader(SAMPLES, 9, collate_fn=collate)
    assert fit_mean(loader) == pytest.approx(0.1, abs=1e-4)
    assert loader.collate_fn is collate


@pytest.mark.parametrize(("collate", "count"), [(pad_sequence, lambda batch: batch.shape[1]), (list, len)])
def test_ambiguous_shapes_require_count_samples(collate, count):
    batches = list(map(collate, CHUNKS))
    with pytest.raises(ValueError, match="count_samples"):
        fit_mean(batches)
    assert fit_mean(batches, count_samples=count) == pytest.approx(0.1, abs=1e-4)


def test_samples_are_counted_in_arrays_and_custom_mappings():
    batches = [UserDict(x=np.stack(chunk), name="a") for chunk in CHUNKS]
    assert fit_mean(batches, lambda batch: torch.tensor(batch["x"])) == pytest.approx(0.1, abs=1e-4)


def test_callback_can_add_chunks():
    batches = [torch.stack(chunk) for chunk in CHUNKS]
    actual = fit_mean(batches, callback=lambda row: row["iteration"] == 1 and batches.append(torch.ones(10, 5, 1)))
    assert actual == pytest.approx(0.55, abs=1e-4)
