"""The trust-region subproblem solvers against the optimality conditions and a dense reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import norm

from secant.solvers.quasi_newton.subproblem import solve_cg_steihaug, solve_exact
from tests.oracles import dense

KINDS = ["definite", "indefinite", "singular", "zero", "hard", "nearly hard", "repeated hard"]


@st.composite
def generate_subproblems(draw, kinds=KINDS):
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    size, kind = draw(st.integers(3, 8)), draw(st.sampled_from(kinds))
    eigenvalues, g = np.sort(rng.normal(size=size)), rng.normal(size=size)
    if kind in ("definite", "singular", "zero"):
        eigenvalues = (np.abs(eigenvalues) + 0.01) * (kind != "zero")
        eigenvalues[: 2 * (kind == "singular")] = 0
    if "hard" in kind:
        lowest = slice(1 + (kind == "repeated hard"))
        eigenvalues[lowest], g[lowest] = -4, 1e-11 * (kind == "nearly hard")
    eigenvectors = np.linalg.qr(rng.normal(size=(size, size))).Q if draw(st.booleans()) else np.eye(size)
    return eigenvectors @ g, eigenvectors * eigenvalues @ eigenvectors.T, 10 ** draw(st.floats(-3, 3))


@given(generate_subproblems())
def test_exact_step_meets_optimality_conditions(problem):
    g, B, radius = problem
    s = solve_exact(g, B, radius)
    multiplier, scale = -(g + B @ s) @ s / (s @ s), norm(g) + norm(B, 2) * radius
    assert norm(s) <= radius * (1 + 1e-10)
    assert norm(g + B @ s + multiplier * s) <= 1e-9 * scale
    assert multiplier * radius >= -1e-9 * scale
    assert (np.linalg.eigvalsh(B)[0] + multiplier) * radius >= -1e-9 * scale
    assert abs(multiplier) * (radius - norm(s)) <= 1e-9 * scale


def test_exact_step_leaves_saddle_point():
    assert np.abs(solve_exact(np.zeros(2), np.diag([1.0, -1.0]), 2.0)) == pytest.approx([0, 2])


@pytest.mark.parametrize("solver", [solve_cg_steihaug, solve_exact])
@given(generate_subproblems(), st.sampled_from([1e-150, 1.0, 1e150]))
def test_cauchy_decrease_at_any_scale(solver, problem, scale):
    """Eq. 42."""
    g, B, radius = problem
    s = solver(scale * g, scale * B, radius)
    assert norm(s) <= radius * (1 + 1e-10)
    assert -(g @ s + s @ B @ s / 2) >= (1 - 1e-9) * norm(g) * min(radius, norm(g) / (norm(B, 2) or 1e-99)) / 2


@given(generate_subproblems(["definite", "indefinite"]))
def test_cg_matches_algorithm_6(problem):
    np.testing.assert_allclose(solve_cg_steihaug(*problem), dense.solve_cg_steihaug(*problem), atol=1e-6 * problem[2])
