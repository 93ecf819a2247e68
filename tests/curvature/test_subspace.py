import numpy as np
import pytest
import torch

import secant
from secant.curvature.memory import Anchor
from tests.helpers import create_network_task, create_quadratic_task, with_every_full_batch_method
from tests.oracles import dense


def get_basis_vectors(memory):
    return np.array([memory.basis.expand_coordinates(unit).double().numpy() for unit in np.eye(memory.basis.size)])


@pytest.mark.parametrize("rule", ["bfgs", "ssbfgs", "ssbroyden", "tempered"])
def test_subspace_matches_dense_method_before_compression(rule):
    task = create_quadratic_task(30)
    optimizer = secant.QuasiNewton(
        task.params, update=rule, anchor="plain", step_control="armijo", initial_curvature=200.0, history_size=8
    )

    def compute_gradient():
        return torch.autograd.grad(task.loss(), task.params)[0].numpy()

    H = np.eye(30) / 200
    for _ in range(12):
        w, g = task.get_position().numpy(), compute_gradient()
        optimizer.step(task)
        s = task.get_position().numpy() - w
        np.testing.assert_allclose(s / np.linalg.norm(s), -H @ g / np.linalg.norm(H @ g), atol=1e-8)
        H = getattr(dense, f"update_{rule}")(H, s, compute_gradient() - g)


@pytest.mark.parametrize("update", ["bfgs", "sr1", "ssbfgs", "ssbroyden", "tempered"])
@pytest.mark.parametrize("anchor", ["plain", "nesterov", "extrapolated", "interpolated"])
@pytest.mark.parametrize("control", ["newton", "armijo", "cg", "exact"])
def test_every_combination_converges_with_compression(update, anchor, control):
    task = create_quadratic_task(20, condition=30)
    task.train(secant.QuasiNewton(task.params, update=update, anchor=anchor, step_control=control, history_size=6), 300)
    torch.testing.assert_close(task.get_position(), task.center, atol=1e-6, rtol=0)


def test_compression_preserves_gradient_and_projects_model():
    task = create_network_task(width=20)
    optimizer = secant.SSBroyden(task.params, history_size=20)
    task.train(optimizer, 15)
    memory, point = optimizer.driver.solver.memory, optimizer.driver.evaluator.point
    memory.update(None, Anchor(point), ())
    old_basis = get_basis_vectors(memory)
    H = old_basis.T @ memory.model.matrix @ old_basis
    memory._compress_basis()
    new_basis = get_basis_vectors(memory)
    assert len(new_basis) < 0.6 * len(old_basis)
    np.testing.assert_allclose(
        memory.gradients[point.evaluation][: len(new_basis)] @ new_basis, point.gradient, atol=1e-10
    )
    np.testing.assert_allclose(memory.model.matrix, new_basis @ H @ new_basis.T, atol=1e-8 * np.abs(H).max())


def test_basis_stays_orthonormal_in_long_float32_run():
    task = create_network_task(torch.float32, width=16)
    optimizer = secant.QuasiNewton(task.params, history_size=10)
    for _ in range(12):
        task.x = 2 * torch.rand(64, 2) - 1
        loss = task.train(optimizer, 150)[-1]
        memory = optimizer.driver.solver.memory
        optimizer.driver.solver.learn(optimizer.driver.evaluator)
        axes = get_basis_vectors(memory)
        np.testing.assert_allclose(axes @ axes.T, np.eye(len(axes)), atol=1e-2)
        assert np.linalg.eigvalsh(memory.model.matrix)[0] > 0
    assert loss < 1e-5


@pytest.mark.parametrize(("size", "row_count"), [(1, 3), (100, 102), (1000, 300), (200_000, 100), (10**7, 26)])
def test_default_row_count_depends_on_parameter_count_and_budget(size, row_count):
    optimizer = secant.QuasiNewton([torch.zeros(size, requires_grad=True)])
    assert optimizer.driver.solver.memory.basis.rows.data.shape == (row_count, size)


def test_float32_basis_reaches_float64_accuracy():
    w = torch.zeros(6000, dtype=torch.float64, requires_grad=True)
    centre, curvatures = torch.randn_like(w), 1 + 20 * torch.rand_like(w)
    result = secant.fit(
        [w],
        lambda: (curvatures * (w - centre).square()).sum(),
        optimizer="QuasiNewton",
        progress=False,
        history_size=10,
    )
    assert result.optimizer.driver.solver.memory.basis.rows.data.dtype == torch.float32
    torch.testing.assert_close(w, centre, atol=1e-13, rtol=0)


def test_training_recovers_from_linearly_dependent_basis():
    task = create_quadratic_task(40, torch.float32)
    optimizer = secant.QuasiNewton(task.params, history_size=6)
    task.train(optimizer, 5)
    rows = optimizer.driver.solver.memory.basis.rows
    rows.data[1 : rows.count] = rows.data[0]
    assert task.train(optimizer, 300)[-1] < 1e-9


@with_every_full_batch_method
@pytest.mark.parametrize("history_size", [1, 2, 3])
def test_smallest_history_sizes_converge(method, history_size):
    task = create_quadratic_task(condition=10)
    assert task.train(method(task.params, history_size=history_size), 100)[-1] < 1e-6
