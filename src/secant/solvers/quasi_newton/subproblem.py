"""Solvers for the trust-region subproblem (eq. 41): minimise gᵀs + ½sᵀBs subject to ‖s‖ ≤ radius."""

import math

import numpy as np

from secant.linalg import host
from secant.linalg.host import Array

_CG_TOLERANCE = 1e-8  # relative to ‖g‖; √ε of float64
_RADIUS_TOLERANCE = 1e-13  # relative; a few hundred times ε of float64
_MAX_NEWTON_STEPS = 100  # a safeguard: the iteration on λ converges monotonically and quadratically
_NEGLIGIBLE_GRADIENT = 1e-100  # in scaled units; the square of a smaller entry could underflow


def solve_cg_steihaug(gradient: Array, hessian: Array, radius: float) -> Array:
    """Algorithm 6, with β = r₊ᵀr₊/rᵀr."""
    z, gradient_norm = np.zeros_like(gradient), math.hypot(*gradient)
    if not gradient_norm:
        return z
    # In units of ‖g‖ and the radius, no square can overflow.
    residual, hessian_scale = gradient / gradient_norm, radius / gradient_norm
    direction, square = -residual, 1.0
    for _ in range(2 * len(gradient)):  # twice what exact arithmetic needs
        product = hessian_scale * host.multiply_vector(hessian, direction)
        curvature = float(direction @ product)
        forward, backward = _compute_boundary_distances(z, direction)
        if curvature <= 0:
            # rᵀd = −rᵀr, so the model changes by −τ·rᵀr + ½τ²·curvature.
            tau = min(forward, backward, key=lambda tau: tau * (tau * curvature / 2 - square))
            return radius * (z + tau * direction)
        alpha = square / curvature
        if alpha >= forward:
            return radius * (z + forward * direction)
        z = z + alpha * direction
        residual = residual + alpha * product
        square, old_square = float(residual @ residual), square
        if square < _CG_TOLERANCE**2:
            break
        direction = square / old_square * direction - residual
    return radius * z


def _compute_boundary_distances(z: Array, direction: Array) -> tuple[float, float]:
    """Return both τ with ‖z + τd‖ = 1, the positive one first."""
    a, b, c = float(direction @ direction), float(z @ direction), float(z @ z) - 1
    root = math.sqrt(max(0.0, b * b - a * c))
    return (root - b) / a, -(root + b) / a


def solve_exact(gradient: Array, hessian: Array, radius: float) -> Array:
    """Return the global minimiser: (B + λI)s = −g with B + λI ⪰ 0 and λ(radius − ‖s‖) = 0 (Moré and Sorensen, 1983)."""
    eigenvalues, eigenvectors = host.eigh(hessian)
    g = host.multiply_vector(eigenvectors.T, gradient)
    scale = max(math.hypot(*g) / radius, -eigenvalues[0], eigenvalues[-1]) or 1.0
    g, eigenvalues = g / (scale * radius), eigenvalues / scale
    # Measuring λ from the lowest admissible value keeps its distance to the pole exact.
    gaps = eigenvalues - min(eigenvalues[0], 0)
    g[np.abs(g) < _NEGLIGIBLE_GRADIENT] = 0
    is_nonzero = g != 0
    s = np.zeros_like(g)
    shift = max(0.0, (np.abs(g) - gaps).max())  # a lower bound, from which Newton's method increases to the root
    for _ in range(_MAX_NEWTON_STEPS):
        denominators = gaps[is_nonzero] + shift
        s[is_nonzero] = entries = -g[is_nonzero] / denominators
        length = math.sqrt(s @ s)
        if length <= 1 + _RADIUS_TOLERANCE:
            break
        shift += (length - 1) * length * length / (entries @ (entries / denominators))
    if shift == 0 and eigenvalues[0] < 0:  # the hard case: g has no component along the lowest eigenvector
        s[0] = math.sqrt(max(0.0, 1 - length * length))
    return radius * host.multiply_vector(eigenvectors, s)
