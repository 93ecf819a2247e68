"""Secant under skorch, in a scikit-learn pipeline with a grid search."""

import numpy as np
import torch
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetRegressor

import secant


class Network(torch.nn.Sequential):
    def __init__(self, width=16):
        super().__init__(torch.nn.Linear(2, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))


def generate_data():
    x = np.random.default_rng(0).uniform(0, 100, (200, 2)).astype(np.float32)
    return x, np.sin(x[:, :1] / 30) * x[:, 1:] / 100


def build_regressor(**settings):
    """batch_size=-1 is the full batch. For smaller ones, use secant.OnlineQuasiNewton."""
    defaults = {"optimizer": secant.QuasiNewton, "batch_size": -1, "max_epochs": 60, "train_split": None, "verbose": 0}
    return NeuralNetRegressor(Network, torch_load_kwargs={"weights_only": False}, **defaults | settings)


def run_grid_search():
    torch.manual_seed(0)
    grid = {"neuralnetregressor__module__width": [1, 16], "neuralnetregressor__optimizer__history_size": [5, 50]}
    return GridSearchCV(make_pipeline(StandardScaler(), build_regressor()), grid, cv=2, error_score="raise").fit(
        *generate_data()
    )


if __name__ == "__main__":
    search = run_grid_search()
    print(search.best_params_, "R² =", search.best_score_)
