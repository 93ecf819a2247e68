"""Compare each memory with the recursive dense update."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from secant.curvature.memory import Anchor, Pair, Step
from secant.curvature.models import InverseHessianModel, SR1HessianModel
from secant.curvature.pairs import LBFGSMemory, LSR1Memory
from secant.curvature.updates import INVERSE_RULES
from secant.evaluation.evaluator import Point
from secant.linalg.reducer import Reducer
from secant.linalg.rows import Rows
from secant.solvers.quasi_newton.subproblem import solve_exact
from tests.oracles import dense

seeds = st.integers(0, 10**6)
SIZE = 9


def create_rows(count):
    return Rows(count, torch.zeros(SIZE, dtype=torch.float64), Reducer(torch.device("cpu")))


def create_point(gradient):
    return Point(0.0, torch.tensor(gradient), float(np.linalg.norm(gradient)))


def add_pairs(memory, pairs, gradient):
    """Add `pairs` in order, along a path that ends at a point with `gradient`. Return that point."""
    start = create_point(gradient - sum(y for _, y in pairs))
    memory.update(None, Anchor(start), ())
    for s, y in pairs:
        g = start.gradient.numpy()
        end = create_point(g + y)
        memory.update(
            Pair(start, end, Step(torch.tensor(s), np.linalg.norm(s), g @ s, 1.0), (g + y) @ s), Anchor(end), ()
        )
        start = end
    return start


def sample_pairs(rng, count, definite):
    roots = rng.normal(size=(count, SIZE, SIZE))
    matrices = [root @ root.T / SIZE + np.eye(SIZE) if definite else root + root.T for root in roots]
    return [(s, matrix @ s) for s, matrix in zip(rng.normal(size=(count, SIZE)), matrices, strict=True)]


def assert_same_step(memory, anchor, B):
    """The exact step depends on the whole model, and not on the memory's basis."""
    step = memory.solve_subproblem(anchor, lambda g, hessian: solve_exact(g, hessian, 0.7))
    s = solve_exact(anchor.gradient.numpy(), B, 0.7)
    np.testing.assert_allclose(step.vector, s, atol=1e-6)
    assert (step.slope, step.curvature) == pytest.approx((anchor.gradient.numpy() @ s, s @ B @ s), rel=1e-5, abs=1e-7)


@given(seeds, st.integers(0, 9), st.sampled_from([0.0, 0.5]), st.sampled_from([0.0, 0.1]), st.booleans())
def test_compact_sr1_matches_recursive_update_of_last_pairs(seed, count, gamma, zeta, definite):
    rng = np.random.default_rng(seed)
    pairs, memory, B = sample_pairs(rng, count, definite), LSR1Memory(create_rows(4), zeta, gamma), gamma * np.eye(SIZE)
    for s, y in pairs[-4:]:
        B = dense.update_sr1(B, s, y + zeta * s)
    assert_same_step(memory, add_pairs(memory, pairs, rng.normal(size=SIZE)), B)


def test_sr1_skips_pair_with_small_denominator():
    e, memory = np.eye(SIZE), LSR1Memory(create_rows(4), 0.0, 0.0)
    anchor = add_pairs(memory, [(e[0], 2 * e[0]), (e[1], e[2] + 1e-10 * e[1]), (e[0], 2 * e[0])], np.ones(SIZE))
    assert_same_step(memory, anchor, 2 * np.outer(e[0], e[0]))


def test_sr1_omits_old_pairs_if_middle_matrix_is_singular():
    e, memory = np.eye(SIZE), LSR1Memory(create_rows(2), 0.0, 0.0)
    # The second pair has sᵀy = 0, which is safe only after the first.
    anchor = add_pairs(memory, [(e[0], e[0] + e[1]), (e[1], e[2]), (e[3], 3 * e[3])], np.ones(SIZE))
    assert_same_step(memory, anchor, 3 * np.outer(e[3], e[3]))


@given(seeds, st.integers(1, 9), st.sampled_from([0.0, 0.3]), st.sampled_from([2.0, "mean", None]))
def test_compact_bfgs_matches_recursive_update_of_last_pairs(seed, count, zeta, initial):
    rng = np.random.default_rng(seed)
    pairs, gradient = sample_pairs(rng, count, definite=True), rng.normal(size=SIZE)
    last_pairs = [(s, y + zeta * s) for s, y in pairs[-4:]]
    ratios = [s @ y / (y @ y) for s, y in last_pairs]
    H = {2.0: 0.5, "mean": np.mean(ratios), None: ratios[-1]}[initial] * np.eye(SIZE)
    for s, y in last_pairs:
        H = dense.update_bfgs(H, s, y)
    memory = LBFGSMemory(create_rows(8), zeta, initial)
    step, s = memory.compute_newton_step(add_pairs(memory, pairs, gradient)), -H @ gradient
    np.testing.assert_allclose(step.vector, s, atol=1e-9)
    assert (step.length, step.slope) == pytest.approx((np.linalg.norm(s), gradient @ s))


def initialize_model(model):
    model.reset(1.0)
    model.extend_matrix(SIZE)
    return model


@given(seeds, st.sampled_from(sorted(INVERSE_RULES)), st.floats(0.05, 20))
def test_inverse_rules_satisfy_secant_condition_and_match_dense_formulas(seed, rule, curvature):
    model = initialize_model(InverseHessianModel(SIZE, curvature, INVERSE_RULES[rule], SIZE))
    for s, y in sample_pairs(np.random.default_rng(seed), 6, definite=True):
        H = model.matrix.copy()
        predicted = s @ np.linalg.solve(H, s)
        model.add_pair(s, y, predicted)
        if rule == "sr1" and min(predicted, y @ H @ y) >= (s @ y) / 2:
            expected = dense.update_tempered(H, s, y)
        else:
            expected = dense.update_sr1(H, y, s) if rule == "sr1" else getattr(dense, f"update_{rule}")(H, s, y)
        np.testing.assert_allclose(model.matrix, expected, atol=1e-8 * np.abs(expected).max())
        np.testing.assert_allclose(model.matrix @ y, s, atol=1e-8)
        assert np.linalg.eigvalsh(model.matrix)[0] > 0


@given(seeds)
def test_sr1_recovers_the_hessian_of_an_indefinite_quadratic(seed):
    rng = np.random.default_rng(seed)
    root, model, memory = (
        rng.normal(size=(SIZE, SIZE)),
        initialize_model(SR1HessianModel(SIZE, 1.0)),
        LSR1Memory(create_rows(SIZE), 0.0, 0.0),
    )
    pairs = [(s, (root + root.T) @ s) for s in np.linalg.qr(rng.normal(size=(SIZE, SIZE))).Q]
    for s, y in pairs:
        model.add_pair(s, y, 0.0)
        np.testing.assert_allclose(model.matrix @ s, y, atol=1e-7)
    np.testing.assert_allclose(model.matrix, root + root.T, atol=1e-6)
    assert_same_step(memory, add_pairs(memory, pairs, rng.normal(size=SIZE)), root + root.T)


def test_indefinite_inverse_hessian_is_made_positive_definite():
    model = initialize_model(InverseHessianModel(SIZE, 1.0, INVERSE_RULES["bfgs"], SIZE))
    model.matrix[0, 0] = -2.0
    np.testing.assert_allclose(model.multiply_vector(np.eye(SIZE)[0]), 2 * np.eye(SIZE)[0])
