"""Quasi-Newton optimizers for training neural networks with PyTorch."""

from secant.checkpoint.migration import register_module_aliases
from secant.driver.report import Report, Status
from secant.integrations.deepxde import fit_deepxde
from secant.integrations.scipy.method import scipy_method
from secant.optimizers.base import SecantOptimizer
from secant.optimizers.least_squares import Auto, GaussNewton
from secant.optimizers.quasi_newton import (
    BFGS,
    LBFGS,
    LNAQ,
    LSR1,
    LSR1N,
    NAQ,
    SR1,
    SR1N,
    SSBFGS,
    LMoQ,
    LMoSR1,
    MoQ,
    MoSR1,
    QuasiNewton,
    SSBroyden,
)
from secant.optimizers.stochastic import (
    OLBFGS,
    OLBFGS1,
    OLNAQ,
    OLSR1,
    OLSR1N,
    OLMoSR1,
    OnlineOptimizer,
    OnlineQuasiNewton,
)
from secant.training.fit import fit
from secant.training.result import History, Result

register_module_aliases()

__all__ = [
    "BFGS",
    "LBFGS",
    "LNAQ",
    "LSR1",
    "LSR1N",
    "NAQ",
    "OLBFGS",
    "OLBFGS1",
    "OLNAQ",
    "OLSR1",
    "OLSR1N",
    "SR1",
    "SR1N",
    "SSBFGS",
    "Auto",
    "GaussNewton",
    "History",
    "LMoQ",
    "LMoSR1",
    "MoQ",
    "MoSR1",
    "OLMoSR1",
    "OnlineOptimizer",
    "OnlineQuasiNewton",
    "QuasiNewton",
    "Report",
    "Result",
    "SSBroyden",
    "SecantOptimizer",
    "Status",
    "fit",
    "fit_deepxde",
    "scipy_method",
]
