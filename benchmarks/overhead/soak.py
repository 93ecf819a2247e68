"""50,000 float32 iterations on resampled points: the basis must stay orthonormal, and the model positive definite."""

import numpy as np
import torch

import secant
from benchmarks.problems.supervised import mlp, uniform


def main():
    torch.manual_seed(0)
    model = mlp(2, 20, 20, 1)
    optimizer = secant.QuasiNewton(model.parameters(), history_size=50)
    memory = optimizer.driver.solver.memory

    def closure():
        loss = (model(x)[:, 0] - torch.sin(5 * x[:, 0]) * torch.cos(4 * x.prod(1))).square().mean()
        loss.backward()
        return loss

    max_orthogonality_error, min_eigenvalue_ratio = 0.0, np.inf
    for step in range(50_001):
        if step % 100 == 0:
            x = uniform(300, (-1, 1), (-1, 1))
        loss = optimizer.step(closure).item()
        if step % 100 == 99:
            basis = memory.basis
            size = basis.size - basis.replaced_count  # the newest row is measured by the next step
            triangle = basis.triangle[:size, :size]
            axes = triangle @ basis.rows.data[:size].double().numpy()
            eigenvalues = np.linalg.eigvalsh(memory.model.matrix)
            max_orthogonality_error, min_eigenvalue_ratio = (
                max(max_orthogonality_error, np.abs(axes @ axes.T - np.eye(size)).max()),
                min(min_eigenvalue_ratio, eigenvalues[0] / eigenvalues[-1]),
            )
        if step % 10_000 == 9_999:
            print(
                f"{optimizer.report.iterations:6}  loss {loss:.1e}  "
                f"|QQᵀ − I| ≤ {max_orthogonality_error:.1e}  λmin/λmax ≥ {min_eigenvalue_ratio:.1e}"
            )


if __name__ == "__main__":
    main()
