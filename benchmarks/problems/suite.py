"""The problems of the comparison to equal loss, by group."""

from benchmarks.problems.pinns import allen_cahn, burgers, convection_warm, helmholtz, inverse_heat, kovasznay, wave
from benchmarks.problems.supervised import (
    airfoil,
    autoencoder,
    cnn,
    large,
    levy,
    logistic,
    mnist_full_batch,
    pendulum,
    photo,
    ripple,
    ripple_relu,
    surrogate,
    wide,
)


def index_by_name(*builders):
    return {builder.__name__: builder for builder in builders}


TUNING = index_by_name(levy, ripple, ripple_relu, wide, airfoil, burgers, mnist_full_batch, autoencoder, photo)
TUNING |= index_by_name(allen_cahn, convection_warm, large)  # Gauss-Newton was tuned on these too
HELD_OUT = index_by_name(cnn, logistic)
PUBLISHED_SIZE = index_by_name(surrogate, wave, kovasznay)
HELD_OUT_LEAST_SQUARES = index_by_name(helmholtz, inverse_heat, pendulum)  # none was used in tuning
PROBLEMS = TUNING | HELD_OUT | PUBLISHED_SIZE | HELD_OUT_LEAST_SQUARES
PINNS = index_by_name(burgers, allen_cahn, convection_warm, helmholtz, inverse_heat, wave, kovasznay)
# These losses converge to a positive value, so the time at which a run reaches its last digits is noise.
WITH_POSITIVE_MINIMUM = index_by_name(levy, mnist_full_batch, cnn, logistic)
