"""Quasi-Newton update rules.

With the pair scaled so that sᵀy = 1, write b = sᵀBs, h = yᵀHy and u = s − Hy/h. Each rule for the inverse
Hessian is then a choice of two numbers, τ and φ, in

    H₊ = (H − HyyᵀH/h + φ·h·uuᵀ)/τ + ssᵀ
"""

import math
from collections.abc import Callable

SR1_SKIP_THRESHOLD = 1e-8  # ρ of eq. 31
PARALLEL_TOLERANCE = 1e-10  # if bh − 1 is smaller, s and Hy are parallel, so φ has no effect
MAX_SR1_RATIO = 0.5  # of min(b, h); nearer to 1, SR1's denominator is small and its update too large

InverseRule = Callable[[float, float, int], tuple[float, float]]  # from (b, h, number of parameters) to (τ, φ)


def compute_bfgs_coefficients(b: float, h: float, dimension: int) -> tuple[float, float]:
    return 1.0, 1.0


def compute_ssbfgs_coefficients(b: float, h: float, dimension: int) -> tuple[float, float]:
    return min(1.0, 1 / b), 1.0


def compute_ssbroyden_coefficients(b: float, h: float, dimension: int) -> tuple[float, float]:
    """Self-scaled Broyden: Urbán, Stefanou and Pons, J. Comput. Phys. 523 (2025), after Al-Baali."""
    a = b * h - 1
    if a < PARALLEL_TOLERANCE:
        return compute_ssbfgs_coefficients(b, h, dimension)
    r = min(1.0, h / (1 + a) / (1 + math.sqrt(a / (1 + a))))  # h(1 − √(a/(1+a))) without cancellation
    theta = max((r - 1) / a, min(1 / r, (1 - b) / b))
    sigma = max(1 + a * theta, r)  # only rounding can make the first smaller
    p, e = min(1.0, 1 / b), sigma ** (1 / (1 - dimension)) if dimension > 1 else 1.0
    tau = min(p * e, sigma) if theta <= 0 else p * min(e, 1 / theta)
    return tau, (1 - theta) / sigma


def compute_tempered_coefficients(b: float, h: float, dimension: int) -> tuple[float, float]:
    """Self-scaled Broyden with √τ, so that one pair of low curvature cannot inflate H and a classifier's weights."""
    tau, phi = compute_ssbroyden_coefficients(b, h, dimension)
    return math.sqrt(tau), phi


def compute_definite_sr1_coefficients(b: float, h: float, dimension: int) -> tuple[float, float]:
    """SR1 (eq. 32) if b or h is well below 1, where it keeps H positive definite, and otherwise the tempered update.

    Rescaling H until SR1 is safe takes four times the evaluations.
    """
    if min(b, h) < MAX_SR1_RATIO and b * h > 1 + PARALLEL_TOLERANCE:
        return 1.0, 1 / (1 - h)
    return compute_tempered_coefficients(b, h, dimension)


INVERSE_RULES: dict[str, InverseRule] = {
    "bfgs": compute_bfgs_coefficients,
    "sr1": compute_definite_sr1_coefficients,
    "ssbfgs": compute_ssbfgs_coefficients,
    "ssbroyden": compute_ssbroyden_coefficients,
    "tempered": compute_tempered_coefficients,
}


def is_sr1_update_safe(denominator: float, step_length: float, residual_norm: float) -> bool:
    """The skip test (eq. 31), on sᵀ(y − Bs), ‖s‖ and ‖y − Bs‖."""
    return abs(denominator) > SR1_SKIP_THRESHOLD * step_length * residual_norm
