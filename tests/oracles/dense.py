"""Reference implementations of the published formulas, with d × d matrices. They share no code with the package."""

import numpy as np
from numpy.linalg import inv, norm


def update_sr1(B, s, y):
    """Eq. 30, under the skip test (31)."""
    r = y - B @ s
    return B + np.outer(r, r) / (r @ s) if abs(s @ r) > 1e-8 * norm(s) * norm(r) else B


def update_bfgs(H, s, y):
    """Eq. 6."""
    V = np.eye(len(s)) - np.outer(s, y) / (s @ y)
    return V @ H @ V.T + np.outer(s, s) / (s @ y)


def update_ssbfgs(H, s, y):
    return update_bfgs(H / min(1, (s @ y) / (s @ inv(H) @ s)), s, y)


def update_tempered(H, s, y):
    return update_ssbroyden(H, s, y, power=0.5)


def update_ssbroyden(H, s, y, power=1):
    sy, Hy = s @ y, H @ y
    b, h = s @ inv(H) @ s / sy, y @ Hy / sy
    a = b * h - 1
    r = min(1, h * (1 - np.sqrt(a / (1 + a))))
    theta = max((r - 1) / a, min(1 / r, (1 - b) / b))
    sigma = 1 + a * theta
    p, e = min(1, 1 / b), abs(sigma) ** (1 / (1 - len(s)))
    tau = (min(p * e, sigma) if theta <= 0 else p * min(e, 1 / theta)) ** power
    u = s / sy - Hy / (y @ Hy)
    scaled_part = H - np.outer(Hy, Hy) / (y @ Hy) + (1 - theta) / sigma * (y @ Hy) * np.outer(u, u)
    return scaled_part / tau + np.outer(s, s) / sy


def compute_compact_sr1(pairs, gamma, size):
    """Eqs. 36 and 37, with the oldest pair first."""
    if not pairs:
        return gamma * np.eye(size)
    S, Y = (np.column_stack(vectors) for vectors in zip(*pairs, strict=True))
    L, D = np.tril(S.T @ Y, -1), np.diag(np.diag(S.T @ Y))
    return gamma * np.eye(size) + (Y - gamma * S) @ inv(L + D + L.T - gamma * S.T @ S) @ (Y - gamma * S).T


def solve_cg_steihaug(g, B, radius):
    """Algorithm 6."""
    z, r, d = np.zeros_like(g), g, -g
    while True:
        boundary_points = [z + tau * d for tau in sorted(np.roots([d @ d, 2 * z @ d, z @ z - radius**2]))]
        if d @ B @ d <= 0:
            return min(boundary_points, key=lambda s: g @ s + s @ B @ s / 2)
        alpha = r @ r / (d @ B @ d)
        if norm(z + alpha * d) >= radius:
            return boundary_points[1]
        z, next_r = z + alpha * d, r + alpha * B @ d
        if norm(next_r) < 1e-8 * norm(g):
            return z
        r, d = next_r, -next_r + next_r @ next_r / (r @ r) * d


def compute_momentum(theta):
    """Eqs. 56 and 57: (μ, the next θ)."""
    next_theta = max(np.roots([1, theta**2 - 1e-6, -(theta**2)]))
    return theta * (1 - theta) / (theta**2 + next_theta), next_theta


def evaluate_anchor(kind, objective, w, v, mu, previous_gradient):
    E, g = objective(w)
    if kind == "nesterov":
        return objective(w + mu * v)
    estimate = (1 + mu) * g - mu * previous_gradient
    return E + mu * v @ (g + estimate) / 2, estimate


def run_algorithm_5(objective, w, anchor, history, zeta=0.0):
    """Yield each iterate. `history=None` is the dense method, from B = I."""
    v, previous_gradient, theta, radius, pairs, B = 0 * w, 0 * w, 1.0, 1.0, [], np.eye(len(w)) * (history is None)
    while True:
        mu, next_theta = compute_momentum(theta) if anchor != "plain" else (0, 1)
        E, g = evaluate_anchor(anchor, objective, w, v, mu, previous_gradient)
        s = solve_cg_steihaug(g, B, radius)
        E_trial, g_trial = objective(w + mu * v + s)
        ratio = (E - E_trial) / -(g @ s + s @ B @ s / 2)
        if ratio >= 1e-6 and E_trial < objective(w)[0]:
            previous_gradient, v, theta = objective(w)[1], mu * v + s, next_theta
            w = w + v
        else:
            theta = 1.0
        radius *= 2 if ratio > 0.75 else 0.5 if ratio < 0.1 else 1
        y = g_trial - g + zeta * s
        if history is None:
            B = update_sr1(B, s, y)
        elif update_sr1(B, s, y) is not B:
            pairs = [*pairs, (s, y)][-history:]
            B = compute_compact_sr1(pairs, 0, len(w))
        yield w


def run_algorithm_4(objective, w, anchor, history, damped):
    """Yield each iterate. `history=None` is the dense method, from H = I."""
    v, previous_gradient, theta, pairs = 0 * w, 0 * w, 1.0, []
    while True:
        mu, next_theta = compute_momentum(theta) if anchor != "plain" else (0, 1)
        mu = min(mu, 0.95)
        E, g = evaluate_anchor(anchor, objective, w, v, mu, previous_gradient)
        H = np.eye(len(w)) * (np.mean([s @ y / (y @ y) for s, y in pairs]) if history and pairs else 1)
        for s, y in pairs:
            H = update_bfgs(H, s, y)
        for halvings in range(11):
            s = -H @ g / 2**halvings
            E_trial, g_trial = objective(w + mu * v + s)
            if is_sufficient := E_trial <= E + 1e-3 * g @ s:
                break
        if is_sufficient and E_trial < objective(w)[0]:
            previous_gradient, v, theta = objective(w)[1], mu * v + s, next_theta
            w = w + v
        else:
            theta = 1.0
        y = g_trial - g
        if damped:
            y = y + ((2 if abs(g).max() > 1e-2 else 100) * abs(g).max() + max(0, -s @ y / (s @ s))) * s
        if s @ y > 0:
            pairs = [*pairs, (s, y)][-(history or 0) :]
        yield w
