"""Secant under DeepXDE: find the coefficient in Poisson's equation from five observations. Set DDE_BACKEND=pytorch."""

import deepxde as dde
import numpy as np
import torch

import secant


def compute_solution(x):
    return np.sin(np.pi * x)


def build(optimizer=lambda net: "L-BFGS"):
    dde.config.set_random_seed(0)
    coefficient = dde.Variable(1.0)  # the true value is 2

    def compute_residual(x, u):
        return coefficient * dde.grad.hessian(u, x) + 2 * np.pi**2 * torch.sin(np.pi * x)

    observed = np.linspace(-1, 1, 5)[:, None]
    conditions = dde.icbc.PointSetBC(observed, compute_solution(observed))
    interval = dde.geometry.Interval(-1, 1)
    data = dde.data.PDE(interval, compute_residual, conditions, 64, solution=compute_solution, num_test=100)
    model = dde.Model(data, dde.nn.FNN([1, 16, 16, 1], "tanh", "Glorot normal"))
    model.compile(optimizer(model.net), metrics=["l2 relative error"], external_trainable_variables=coefficient)
    return model, coefficient


if __name__ == "__main__":
    model, coefficient = build()
    print(secant.fit_deepxde(model, target_loss=1e-7))
    print("coefficient:", coefficient.item(), "relative error:", model.train_state.metrics_test[0])
