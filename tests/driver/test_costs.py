"""The cost of an iteration, as counts of evaluations, passes over the memory and stored floats."""

import gc

import pytest
import torch

import secant
from secant.curvature import pairs
from secant.linalg.rows import Rows
from tests.helpers import create_function_task

SIZE, HISTORY = 3000, 10
LIMITED = [secant.LSR1, secant.LSR1N, secant.LMoSR1, secant.LBFGS, secant.LNAQ, secant.LMoQ]
limited_memory = pytest.mark.parametrize(
    "build", [secant.QuasiNewton, *LIMITED, *(method.as_published for method in LIMITED)]
)


def create_quadratic():
    curvatures = torch.logspace(-4, 0, SIZE)
    return create_function_task(lambda w: (curvatures * w.square()).sum() / 2, [1.0] * SIZE, torch.float32)


@limited_memory
def test_iteration_makes_two_passes_over_the_memory(build, monkeypatch):
    calls = []

    def record_calls(owner, name, is_pass=lambda *_: True):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (is_pass(*args) and calls.append(name), original(*args))[1])

    for name in ("compute_gram_rows", "combine_rows", "transform"):
        record_calls(Rows, name)
    record_calls(pairs, "compute_inner_products", lambda vectors, rows: rows is not vectors)
    task = create_quadratic()
    optimizer, counts = build(task.params, history_size=HISTORY, retry=False), []
    for _ in range(100):
        calls.clear()
        optimizer.step(task)
        if "transform" not in calls:  # a compression
            counts.append(len(calls))
    assert len(counts) > 70
    assert sorted(counts)[len(counts) // 2] == 2
    # A basis needs more for a gradient that lies almost inside its span.
    assert sum(count > 2 for count in counts) <= (20 if optimizer.options.memory == "subspace" else 0)


@pytest.mark.parametrize("method", [secant.LSR1, secant.LSR1N, secant.LMoSR1, secant.SR1N])
@pytest.mark.parametrize("published", [False, True])
def test_iteration_costs_one_evaluation_and_one_more_for_the_nesterov_anchor(method, published):
    task = create_function_task(lambda w: (torch.logspace(-4, 0, 200) * w.square()).sum(), [1.0] * 200)
    task.train((method.as_published if published else method)(task.params), 60)
    if method.__name__.endswith("N"):
        assert 70 < len(task.visited) <= 120
    else:
        assert len(task.visited) == 61


def count_stored_floats():
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()) / 4


@limited_memory
def test_memory_stays_within_its_bound(build):
    task, peaks = create_quadratic(), []
    before = count_stored_floats()
    optimizer = build(task.params, history_size=HISTORY)
    for _ in range(2):
        task.train(optimizer, 41)
        task.visited.clear()
        peaks.append(count_stored_floats() - before)
    assert HISTORY * SIZE < max(peaks) <= (2 * HISTORY + 10) * SIZE
