"""`fit(compile=True)`: the loss and its gradient as one recorded program.

Tracing the backward pass together with the loss supports losses with derivatives, which `torch.compile` alone rejects.
A recording reads tensors in place, but misses a rebound tensor or a changed Python number. It is therefore compared
with an eager evaluation when such a value changes, and periodically for the values that `PythonState` cannot reach.
A loss that itself changes such values is not recorded.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from secant.driver import randomness
from secant.training.batches import list_leaves, map_leaves
from secant.training.data import MicroBatch
from secant.training.python_state import PythonState

_CHECK_INTERVAL = 64  # replays, so that checks cost a few percent; a new recording is also checked at its divisors
_BREAK_EVEN_REPLAYS = 200  # about the cost of a trace; a recording that is invalidated earlier delays the next
_MIN_BACKOFF = 8  # eager evaluations; doubling the delay makes the number of wasted recordings logarithmic
_MAX_COMPILATIONS = 2  # each takes seconds, so later traces are replayed without compiling
_LOSS_EPSILONS = 16  # the tolerance of the loss and its terms, for the varying order of sums on a GPU
_COMPILED_LOSS_TOLERANCE = 1e-2  # relative; fused kernels round differently, which shows in a loss near zero

Outputs = tuple[Tensor, Mapping[str, Any], Sequence[Tensor | None]]  # the loss, its terms and its gradient
Program = Callable[..., Outputs]


class CompiledLoss:
    def __init__(
        self,
        loss_fn: Callable[..., Any],
        compute_loss: Callable[..., tuple[Tensor, Mapping[str, Any]]],
        preserve_state: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        """`compute_loss` calls `loss_fn` and validates its result. `preserve_state` undoes its side effects."""
        self._loss_fn, self._compute_loss, self._preserve_state = loss_fn, compute_loss, preserve_state
        # Each stage is built from the one before. On CUDA, `_program` is a graph of `_compiled`.
        self._traced: Any = None
        self._compiled: Any = None
        self._program: Program | None = None
        self._parameters: Sequence[Tensor] = ()
        self._signature: object = None
        self._state, self._is_check_scheduled = PythonState(loss_fn), False
        self._compilation_count = self._replay_count = self._backoff = 0
        self._delay = 0.0  # eager evaluations before the next recording

    def schedule_check(self) -> None:
        self._is_check_scheduled = True

    def replay(self, parameters: Sequence[Tensor], micro_batch: MicroBatch) -> tuple[Tensor, Mapping[str, Any]] | None:
        """Accumulate the gradient in `parameters`, and return the loss and terms. None asks for an eager call."""
        tensors, eager = list_leaves(micro_batch.arguments, Tensor), partial(self._evaluate_eagerly, micro_batch)
        signature = map_leaves(lambda tensor: (tensor.shape, tensor.dtype), micro_batch.arguments, Tensor)
        if list(map(id, parameters)) != list(map(id, self._parameters)):
            self._program = None
        if self._program is not None and signature != self._signature:  # such as a short last batch
            return None
        if self._program is not None and not self._check_program(self._program, eager, tensors):
            self._backoff = 2 * self._backoff + _MIN_BACKOFF if self._replay_count < _BREAK_EVEN_REPLAYS else 0
            self._program, self._delay = None, self._backoff
        if self._program is None and self._delay <= 0:
            self._parameters, self._signature = parameters, signature
            try:
                self._program = self._record_program(micro_batch, eager, tensors)
            except Exception as error:  # tracing and compiling raise many types, and eager mode still works
                self._delay, reason = math.inf, str(error).strip().partition("\n")[0]
                warnings.warn(f"loss_fn cannot be compiled, so it runs eagerly: {reason}", stacklevel=2)
            self._replay_count, self._is_check_scheduled, self._state = 0, False, PythonState(self._loss_fn)
        if self._program is None:
            self._delay -= 1
            return None
        with torch.no_grad():
            loss, terms, gradients = self._program(*tensors)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if gradient is not None:
                    weighted = micro_batch.weight * gradient
                    parameter.grad = weighted if parameter.grad is None else parameter.grad + weighted
        return loss, terms

    def _evaluate_eagerly(self, micro_batch: MicroBatch, *tensors: Tensor) -> Outputs:
        remaining = iter(tensors)
        with torch.enable_grad():
            loss, terms = self._compute_loss(*map_leaves(lambda _: next(remaining), micro_batch.arguments, Tensor))
            return loss, dict(terms), torch.autograd.grad(loss, self._parameters, allow_unused=True)

    def _run_isolated(self, program: Program, tensors: list[Tensor]) -> Outputs:
        with self._preserve_state(), torch.no_grad():
            return program(*tensors)

    def _check_program(self, program: Program, eager: Program, tensors: list[Tensor]) -> bool:
        """Return whether `program` is still valid. It is compared with `eager` only if that is due."""
        self._replay_count += 1
        is_periodic = _CHECK_INTERVAL % self._replay_count == 0 or self._replay_count % _CHECK_INTERVAL == 0
        if not (self._is_check_scheduled or is_periodic or self._state.list_replaced_values()):
            return True
        expected, self._is_check_scheduled = self._run_isolated(eager, tensors), False
        if self._state.list_replaced_values():
            self._state = PythonState(self._loss_fn)
        actual = self._run_isolated(program, tensors)
        # Compiled code rounds differently, but the trace repeats the eager operations, and a graph the compiled ones.
        return _are_close(actual, expected) or (
            bool(torch.isclose(actual[0], expected[0], _COMPILED_LOSS_TOLERANCE, 0))
            and _are_close(self._run_isolated(self._traced, tensors), expected)
            and (program is self._compiled or _are_close(self._run_isolated(self._compiled, tensors), actual))
        )

    def _record_program(self, micro_batch: MicroBatch, eager: Program, tensors: list[Tensor]) -> Program:
        from torch.fx.experimental.proxy_tensor import make_fx

        if not all(isinstance(leaf, Tensor | int | float | str | None) for leaf in list_leaves(micro_batch.arguments)):
            raise ValueError("its batches contain values other than tensors, numbers and strings.")
        device, state = self._parameters[0].device, PythonState(self._loss_fn, exhaustive=True)
        with self._preserve_state():
            states_before = randomness.get_rng_states(device)
            traced = make_fx(lambda *inputs: eager(*inputs))(*tensors)
            states_after = randomness.get_rng_states(device)
        # A replay skips the side effects of loss_fn. Only a tensor that it stores and never reads cannot affect it.
        read_ids = set(map(id, _get_constants(traced).values()))
        replaced = state.list_replaced_values()
        if state.has_iterator or any(not isinstance(old, Tensor) or id(old) in read_ids for old in replaced):
            raise ValueError("it counts its calls or updates other Python state. Move that to the callback.")
        if any(states_after[name] != states_before[name] for name in ("numpy", "python")):
            raise ValueError("it draws random numbers outside torch.")
        traced.graph.eliminate_dead_code()
        traced.recompile()
        self._compile_trace(traced)
        self._run_isolated(self._compiled, tensors)  # torch.compile is lazy
        constants = list(_get_constants(traced).values())
        # A CUDA graph cannot capture a copy from the host.
        if device.type != "cuda" or any(tensor.ndim and not tensor.is_cuda for tensor in (*tensors, *constants)):
            return self._compiled  # type: ignore[no-any-return]
        with self._preserve_state(), torch.no_grad():
            return capture_cuda_graph(self._compiled, tensors, constants, device)

    def _compile_trace(self, traced: Any) -> None:
        if self._traced is not None and traced.code == self._traced.code:  # only tensors were rebound
            for name, constant in _get_constants(traced).items():
                setattr(self._traced, name, constant)
            return
        self._traced = self._compiled = traced
        if self._compilation_count < _MAX_COMPILATIONS:
            self._compilation_count += 1
            self._compiled = torch.compile(traced, dynamic=False, options={"fallback_random": True})


def _get_constants(traced: Any) -> dict[str, Any]:
    return {node.target: getattr(traced, node.target) for node in traced.graph.find_nodes(op="get_attr")}


def _are_close(actual: Outputs, expected: Outputs) -> bool:
    epsilon = torch.finfo(expected[0].dtype).eps
    tolerances = [_LOSS_EPSILONS * epsilon] * (1 + len(expected[1])) + [math.sqrt(epsilon)] * len(expected[2])
    values = ([loss, *terms.values(), *gradients] for loss, terms, gradients in (actual, expected))
    return actual[1].keys() == expected[1].keys() and all(map(_is_close, *values, tolerances))


def _is_close(actual: Any, expected: Any, tolerance: float) -> bool:
    """For tensors, `tolerance` is relative to the largest finite entry of `expected`."""
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return bool(actual == expected)
    actual, expected = actual.detach().to_dense(), expected.detach().to_dense()
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.is_floating_point() and expected.numel() else 0
    return torch.allclose(actual.to(expected), expected, 0, tolerance * scale, equal_nan=True)


def capture_cuda_graph[Results](
    program: Callable[..., Results], batch: Sequence[Tensor], constants: Sequence[Tensor], device: torch.device
) -> Callable[..., Results]:
    """Replay `program`, which takes `batch` and reads `constants`, in one launch that overwrites the last results."""

    def list_captured_values(tensors: Sequence[Tensor]) -> list[object]:
        """Return the host scalars and the addresses that a graph stores as constants."""
        host_scalars = [tensor.item() for tensor in (*constants, *tensors) if tensor.device != device]
        return [*host_scalars, *(tensor.data_ptr() for tensor in constants)]

    static_inputs, captured = [tensor.clone() for tensor in batch], list_captured_values(batch)
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # unlike torch.cuda.graph, restores the stream after a failed capture
            program(*static_inputs)  # libraries have to initialize before the capture
            with torch.cuda.graph(graph, stream=stream):
                results = program(*static_inputs)
        torch.cuda.current_stream().wait_stream(stream)

    def replay(*tensors: Tensor) -> Results:
        if list_captured_values(tensors) != captured:
            return program(*tensors)
        for target, tensor in zip(static_inputs, tensors, strict=True):
            target.copy_(tensor)
        with torch.cuda.device(device):
            graph.replay()
        return results

    return replay
