"""The Kronecker preconditioner, compared with a dense reference."""

import gc

import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power

from secant.curvature import factors
from secant.curvature.kronecker import KroneckerMemory
from secant.curvature.layers import Layers
from secant.evaluation.evaluator import Point
from secant.linalg.parameters import FlatParameters

OPTIONS = factors.WhiteningOptions()


def compute_inverse_root(covariance, power=OPTIONS.power, floor=OPTIONS.floor):
    size = len(covariance)
    return fractional_matrix_power(size * covariance / np.trace(covariance) + floor * np.eye(size), -power)


def build_memory(shapes, dtype=torch.float64, history_size=4, sharded=False):
    with torch.no_grad():
        parameters = FlatParameters([torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes])
    parameters.is_sharded = sharded
    return KroneckerMemory(parameters, history_size)


def take_first_step(memory, length=0.1):
    gradient = torch.randn_like(memory.momentum)
    memory.update(point := Point(0.0, gradient, gradient.norm().item()), 0.85)
    return gradient, memory.compute_step(point, [length] * len(memory.layers.shapes))


def test_first_step_matches_kronecker_product_of_inverse_roots():
    layers = [[(5, 3), (5,)], [(5, 5), (5,)], [(70, 2, 2)], [(5, 5), (5,)], [(4, 6)], [(4,), (4,)], [(9,)], [(4, 6)]]
    memory = build_memory([shape for layer in layers for shape in layer])
    assert [stack.layer_indices for stack in memory.whitening.stacks] == [[0], [1, 3], [2], [4, 7], [5], [6]]

    def split_matrices(vector):
        parts = iter(vector.split([int(np.prod(shape)) for layer in layers for shape in layer]))
        return [torch.cat([next(parts).view(shape[0], -1) for shape in layer], dim=1).numpy() for layer in layers]

    for layer, G, actual in zip(layers, *map(split_matrices, take_first_step(memory)), strict=True):
        outputs = compute_inverse_root(G @ G.T)
        if len(G) > 64 or len(layer[0]) == 1:
            outputs = compute_inverse_root(
                np.diag(np.diag(G @ G.T)), factors.DIAGONAL_POWER_FRACTION * OPTIONS.power, factors.DIAGONAL_FLOOR
            )
        direction = np.kron(outputs, compute_inverse_root(G.T @ G)) @ G.ravel()
        np.testing.assert_allclose(actual.ravel(), -0.1 * direction / np.linalg.norm(direction), atol=1e-9)


def test_normalisation_gain_is_not_classified_as_bias():
    shapes = [(8, 3, 3), (8,), (8,), (8, 8), (8,), (8,), (8,), (2, 8), (2,)]
    assert Layers(shapes, shapes).first_tensor_indices == [0, 1, 3, 5, 7]


def test_low_rank_factor_recovers_low_rank_plus_identity_covariance():
    size, like = 200, torch.zeros(1, dtype=torch.float64)
    eigenvectors = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64)).Q
    root = eigenvectors * torch.cat([torch.linspace(30, 5, factors.MAX_RANK), torch.ones(size - factors.MAX_RANK)])
    factor = factors.LowRankFactor(1, size, factors.MAX_RANK, like, OPTIONS)
    for _ in range(12):
        factor.update([part.numpy() for part in factor.compute_sums(root.T[None])], 1.0)
    actual, expected = (
        factor.apply(torch.eye(size, dtype=torch.float64)[None])[0].numpy(),
        compute_inverse_root((root @ root.T).numpy()),
    )
    np.testing.assert_allclose(actual / np.trace(actual), expected / np.trace(expected), atol=1e-8)


def count_reachable_bytes(root):
    storages, seen, pending = {}, set(), [root]
    while pending:
        if id(value := pending.pop()) in seen or isinstance(value, type):
            continue
        seen.add(id(value))
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            storages[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        else:
            pending += gc.get_referents(value)
    return sum(storages.values())


@pytest.mark.parametrize(
    ("rows", "columns", "count"),
    [(4, 100_000, 1), (16, 20_000, 1), (100_000, 4, 1), (1, 150, 800), (2, 4000, 40), (64, 2, 800), (256, 64, 20)],
)
def test_factor_memory_is_bounded_for_any_layer_shape(rows, columns, count):
    memory = build_memory([(rows, columns), (rows,)] * count, torch.float32, history_size=1)
    take_first_step(memory)
    assert 4 < count_reachable_bytes(memory) / memory.momentum.nbytes < 6 + 8  # six are parameter-sized buffers


def test_checkpoint_loads_across_sharded_and_unsharded_runs():
    memories = [build_memory([(5, 3)], sharded=sharded) for sharded in (True, False)]
    gradients = [take_first_step(memory)[0] for memory in memories][::-1]
    states = [
        memory.get_state() | {"recent": {"rows": [memory.recent_gradients.data], "count": 0}}
        for memory in memories[::-1]
    ]
    for memory, state, gradient in zip(memories, states, gradients, strict=True):
        memory.set_state(state)
        assert memory.compute_step(Point(0.0, gradient), [1.0]) @ gradient < 0
