"""Constructs a quasi-Newton solver from its options."""

import torch

from secant.curvature.layers import Layers
from secant.curvature.memory import INITIAL_STEP_LENGTH, DefiniteMemory, Memory, QuadraticMemory
from secant.curvature.models import InverseHessianModel, SR1HessianModel
from secant.curvature.pairs import LBFGSMemory, LSR1Memory
from secant.curvature.preconditioned import PreconditionedMemory
from secant.curvature.subspace import InverseSubspaceMemory, SubspaceMemory
from secant.curvature.updates import INVERSE_RULES
from secant.driver.full_batch import FullBatchDriver
from secant.linalg.basis import Basis
from secant.linalg.parameters import FlatParameters
from secant.linalg.rows import Rows, require_memory
from secant.optimizers.quasi_newton_options import QuasiNewtonOptions
from secant.solvers.quasi_newton.anchors import create_anchor_rule
from secant.solvers.quasi_newton.solver import QuasiNewtonSolver
from secant.solvers.quasi_newton.step_control import Armijo, NewtonRegion, StepControl, TrustRegion
from secant.solvers.quasi_newton.subproblem import solve_cg_steihaug, solve_exact

# By maximum parameter count. More history always saves evaluations; beyond these sizes it no longer saved time.
_HISTORY_SIZES = {2000: 150, 50_000: 100, float("inf"): 50}
_MIN_HISTORY_SIZE = 2  # a compressed basis needs room for the new gradient and step
# From this parameter count, passes over the basis dominate the time. A float32 basis reaches the same losses.
_MIN_FLOAT32_BASIS_SIZE = 5000


def has_hidden_layers(parameters: FlatParameters) -> bool:
    return sum(len(shape) > 1 for shape in parameters.shapes) > 1


def uses_network_rules(options: QuasiNewtonOptions, parameters: FlatParameters) -> bool:
    """Return whether the rules for hidden layers apply. The published step controls run without them."""
    return options.step_control == "newton" and has_hidden_layers(parameters)


def get_default_history_size(options: QuasiNewtonOptions, parameters: FlatParameters) -> int:
    fastest = next(history_size for size, history_size in _HISTORY_SIZES.items() if parameters.size <= size)
    affordable = options.memory_budget // (2 * parameters.size * _get_storage_dtype(options, parameters).itemsize)
    return max(_MIN_HISTORY_SIZE, min(fastest, int(affordable)))


def create_driver(
    options: QuasiNewtonOptions,
    parameters: FlatParameters,
    history_size: int | None,
    first_step: float = INITIAL_STEP_LENGTH,
) -> tuple[FullBatchDriver, int]:
    """Return a driver of quasi-Newton steps, and `history_size` or its default."""
    history_size = history_size or get_default_history_size(options, parameters)
    solver = create_solver(options, parameters, history_size)
    solver.reset_curvature(first_step)
    return FullBatchDriver(parameters, solver, uses_network_rules(options, parameters)), history_size


def create_solver(
    options: QuasiNewtonOptions, parameters: FlatParameters, history_size: int, may_precondition: bool = False
) -> QuasiNewtonSolver:
    memory = _create_memory(options, parameters, history_size, may_precondition)
    layers = Layers(parameters.shapes, parameters.local_shapes) if uses_network_rules(options, parameters) else None
    anchors = create_anchor_rule(options.anchor, options.momentum, options.max_momentum)
    return QuasiNewtonSolver(memory, anchors, _create_step_control(options, memory), options.retry, layers)


def _get_storage_dtype(options: QuasiNewtonOptions, parameters: FlatParameters) -> torch.dtype:
    is_large_basis = options.memory == "subspace" and parameters.size >= _MIN_FLOAT32_BASIS_SIZE
    return torch.float32 if is_large_basis else parameters.dtype


def _create_memory(
    options: QuasiNewtonOptions, parameters: FlatParameters, history_size: int, may_precondition: bool
) -> Memory:
    position, size, gamma = parameters.accepted, parameters.size, options.initial_curvature
    # Powell's damping needs Newton steps.
    damping = 0.0 if options.solves_subproblem and options.damping == "powell" else options.damping
    if gamma == "mean" or (options.memory == "pairs" and options.update == "bfgs"):
        return LBFGSMemory(Rows(2 * history_size, position, parameters.reducer), damping, gamma)
    if options.memory == "pairs":
        return LSR1Memory(Rows(history_size, position, parameters.reducer), damping, gamma or 0.0)
    rank = size if options.memory == "dense" else min(size, 2 * max(history_size, _MIN_HISTORY_SIZE))
    dtype = _get_storage_dtype(options, parameters)
    host_bytes = 2 * rank**2 * torch.float64.itemsize + position.is_cpu * rank * len(position) * dtype.itemsize
    remedy = "Use a limited-memory class, such as QuasiNewton, or a lower history_size."
    require_memory(host_bytes, f"A dense matrix of rank {rank:,} on {size:,} parameters", remedy)
    basis = Basis(rank, size, position, parameters.reducer, dtype)
    if options.is_indefinite:
        return SubspaceMemory(basis, SR1HessianModel(rank, gamma), damping, parameters.dtype)
    model = InverseHessianModel(rank, gamma, INVERSE_RULES[options.update], size)
    if may_precondition and rank < size and _benefits_from_preconditioner(options, parameters):
        return PreconditionedMemory(basis, model, damping, parameters)
    return InverseSubspaceMemory(basis, model, damping, parameters.dtype)


def _benefits_from_preconditioner(options: QuasiNewtonOptions, parameters: FlatParameters) -> bool:
    """Other values of these options refer to the original variables.

    Matrices without biases may be a matrix factorisation, which the preconditioner slowed by half or more.
    """
    has_defaults = (options.step_control, options.initial_curvature, options.damping) == ("newton", None, "powell")
    matrices = [layer for layer in Layers(parameters.shapes, parameters.local_shapes).shapes if not layer.is_vector]
    return has_defaults and len(matrices) > 1 and any(layer.bias for layer in matrices)


def _create_step_control(options: QuasiNewtonOptions, memory: Memory) -> StepControl:
    if options.solves_subproblem and isinstance(memory, QuadraticMemory):
        return TrustRegion(memory, solve_exact if options.step_control == "exact" else solve_cg_steihaug)
    if isinstance(memory, DefiniteMemory):
        return Armijo(memory) if options.step_control == "armijo" else NewtonRegion(memory)
    raise TypeError(f"step_control={options.step_control!r} cannot use a {type(memory).__name__}.")
