"""The Hessian of a closure, by double backward or finite differences, measured without side effects."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from secant.driver import randomness
from secant.evaluation.errors import is_numerical_error
from secant.inverse_hessian import linalg
from secant.inverse_hessian.differences import FIRST_STEP_EXPONENT, FiniteDifferences
from secant.jacobian.nodes import traverse_postorder
from secant.linalg.host import Array
from secant.linalg.parameters import FlatParameters, allocate_position, concatenate_flat
from secant.torch_internals import bypass_compiled_code, is_custom_node


class ExactProductsUnavailable(Exception):
    """Autograd cannot differentiate the gradient that the closure leaves."""


def to_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def has_custom_node(losses: Sequence[Tensor]) -> bool:
    """Autograd silently omits the second derivative of a custom `backward` that it cannot trace."""
    return any(is_custom_node(node) for node, _ in traverse_postorder(loss.grad_fn for loss in losses))


class DoubleBackward(TorchFunctionMode):
    """Before each `backward` runs, adds the Hessian of its loss times each row of `directions` to `products`.

    A failure only sets `failed`, so that the closure ends as usual on every rank.
    """

    def __init__(self, parameters: FlatParameters, directions: Tensor) -> None:
        super().__init__()
        self.parameters, self.directions, self.products = parameters, directions, torch.zeros_like(directions)
        self.failed = False
        self.raw_gradient = torch.zeros_like(directions[0])  # as autograd computes it
        self.gradient: Tensor | None = None  # as the last `backward` left it

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.backward and func is not torch.autograd.backward:
            return func(*args, **(kwargs or {}))
        losses = [args[0]] if isinstance(args[0], Tensor) else args[0]
        # An explicit upstream gradient may depend on the parameters outside the graph.
        self.failed |= kwargs.get("gradient", kwargs.get("grad_tensors")) is not None or has_custom_node(losses)
        try:
            if not self.failed:
                self._accumulate_products(losses)
        except RuntimeError:  # an operator has no second derivative, or the second graph does not fit in memory
            self.failed = True
        func(*args, **kwargs)
        self.gradient = self.parameters.flatten_gradients()
        return None

    def _accumulate_products(self, losses: Sequence[Tensor]) -> None:
        tensors = self.parameters.tensors
        with torch.enable_grad(), torch.autocast(self.parameters.device.type, enabled=False):
            gradient = concatenate_flat(torch.autograd.grad(losses, tensors, create_graph=True, materialize_grads=True))
            self.raw_gradient += gradient.detach()
            if gradient.requires_grad:
                for direction, product in zip(self.directions, self.products, strict=True):
                    parts = torch.autograd.grad(gradient, tensors, direction, retain_graph=True, materialize_grads=True)
                    product += concatenate_flat(parts).detach()


class ClosureHessian:
    """Evaluates `sign` × the loss of `closure`, averaged over the ranks, near the current weights."""

    def __init__(self, parameters: FlatParameters, closure: Callable[[], Any], sign: float) -> None:
        self.parameters, self.closure, self.sign = parameters, closure, sign
        self.position = to_array(concatenate_flat(parameters.tensors))
        self.rng_states = randomness.get_rng_states(parameters.device)
        self.loss, self.gradient = self._evaluate(self.position)
        self._raw_gradient = self.gradient  # summed over the ranks, before the closure edits it
        self._edited = np.zeros(parameters.size, bool)  # gradient entries that the closure changes after `backward`

    def build_hessian(self) -> linalg.Hessian:
        """Use exact products, unless autograd lacks them or finite differences contradict them."""
        differences = self._build_differences()
        with contextlib.suppress(ExactProductsUnavailable):
            while len(indices := differences.indices):
                multiply = partial(self._multiply, indices)
                scale = linalg.equilibrate(multiply, differences.magnitudes)
                probe = linalg.draw_probes(scale, 1)
                exact = scale * multiply(probe, scale)[0][0]
                approximate, error = (scale * rows[0] for rows in differences.multiply(probe, scale))
                shortest = scale * differences.multiply_with_shortest_step(probe[0], scale)
                is_masked = (
                    (self.gradient[indices] == 0)
                    & (approximate == 0)
                    & (shortest == 0)
                    & (self._raw_gradient[indices] != 0)
                )
                if is_masked.any() and approximate.any():  # the closure zeroes these entries after `backward`
                    differences = replace(differences, indices=indices[~is_masked])
                    continue
                mismatch = np.abs(exact - approximate).max()
                is_contradicted = (
                    error.max() < linalg.MAX_RELATIVE_ERROR * np.abs(approximate).max()
                    and mismatch > linalg.SAFETY_FACTOR * (error.max() + self.parameters.epsilon**FIRST_STEP_EXPONENT)
                    and not mismatch > 2 * np.abs(exact - shortest).max()
                )
                if is_contradicted or self._edited[indices].any():
                    break
                return linalg.Hessian(multiply, scale, indices, len(self.position))
        return differences.build_hessian()

    def _build_differences(self) -> FiniteDifferences:
        parameters, tensors = self.parameters, self.parameters.tensors
        loss, gradient = self.loss, self.gradient
        if not np.isfinite(np.append(gradient, loss)).all():
            raise linalg.HessianError("The loss or its gradient is not finite (NaN or inf) at the current weights.")
        if not math.isclose(loss, repeated := self._evaluate(self.position)[0], rel_tol=linalg.MAX_RELATIVE_ERROR):
            raise linalg.HessianError(f"The closure is not repeatable: it returned {loss:.6g}, then {repeated:.6g}.")
        infinities, box = np.full(len(gradient), math.inf), parameters.box
        low, high = (to_array(box.low), to_array(box.high)) if box else (-infinities, infinities)
        is_active = (
            (low == high) | ((self.position <= low) & (gradient >= 0)) | ((self.position >= high) & (gradient <= 0))
        )
        with torch.enable_grad():  # passes ones through the tensors' hooks, which may mask entries
            mask = to_array(
                concatenate_flat(torch.autograd.grad(tensors, tensors, list(map(torch.ones_like, tensors))))
            )
        ones = to_array(concatenate_flat(map(torch.ones_like, tensors)))
        is_masked = (mask == 0) & (ones != 0) & (gradient == 0)
        epsilons = to_array(parameters.expand_to_entries({tensor: torch.finfo(tensor.dtype).eps for tensor in tensors}))
        indices = np.flatnonzero(~(is_active | is_masked))
        return FiniteDifferences(self._compute_gradient, self.position, loss, low, high, epsilons, indices)

    def _compute_gradient(self, position: Array, steps: Array) -> Array:
        try:
            return self._evaluate(position)[1]
        except Exception as error:
            if self.parameters.reducer.rank_count > 1 or not is_numerical_error(error):
                raise
            return position * math.nan

    def _multiply(self, indices: linalg.Indices, directions: Array, scale: Array) -> tuple[Array, Array]:
        parameters, reducer = self.parameters, self.parameters.reducer
        # A power of two avoids underflow in float32, and lets proportional directions round differently.
        norms = np.exp2(np.log2(np.abs(directions / scale).max(1, keepdims=True)).round())
        padded = np.zeros((len(directions), len(self.position)))
        padded[:, indices] = directions / norms
        mode = DoubleBackward(parameters, torch.from_numpy(padded).to(parameters.device, parameters.dtype))
        changes = torch.full_like(mode.products[0], math.nan)

        def run_closure() -> Any:
            with mode, sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
                loss = self.closure()
            gradient = parameters.flatten_gradients()
            if not mode.failed and mode.gradient is not None and gradient is not None:
                changes.copy_(gradient != mode.gradient)
            return loss

        self._evaluate(self.position, run_closure)
        totals = to_array(reducer.all_reduce(torch.vstack([changes, mode.raw_gradient, mode.products])))
        if not np.isfinite(totals[:, indices]).all():
            raise ExactProductsUnavailable
        self._raw_gradient = totals[1]
        self._edited |= totals[0] > 0
        products = self.sign / reducer.rank_count * norms * totals[2:, indices]
        return products, parameters.epsilon * np.abs(products)

    @torch.no_grad()
    def _evaluate(self, position: Array, closure: Callable[[], Any] | None = None) -> tuple[float, Array]:
        """Return the loss and gradient. Restore weights, gradients, module buffers and random generators."""
        parameters, device = self.parameters, self.parameters.device
        original, trial = (allocate_position(parameters.tensors, parameters.dtype) for _ in range(2))
        parameters.read_from_model(original)
        trial.flat.copy_(torch.from_numpy(position))
        with contextlib.ExitStack() as stack:
            stack.callback(randomness.set_rng_states, device, randomness.get_rng_states(device))
            stack.callback(torch.clear_autocast_cache)
            stack.callback(parameters.write_to_model, original)
            for tensor in parameters.tensors:
                stack.callback(setattr, tensor, "grad", tensor.grad)
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(partial(save_buffers, stack, set())))
            stack.enter_context(bypass_compiled_code())  # compiled graphs have no double backward
            randomness.set_rng_states(device, self.rng_states)
            torch.clear_autocast_cache()
            parameters.write_to_model(trial)
            parameters.clear_gradients()
            with torch.enable_grad():
                loss = (closure or self.closure)()
            if (gradient := parameters.compute_mean_gradient()) is None or loss is None:
                raise RuntimeError("inverse_hessian needs a closure that calls loss.backward() and returns the loss.")
            total = parameters.reducer.reduce_sums((), [torch.as_tensor(loss, dtype=parameters.dtype).reshape(())])[0]
            return self.sign * total / parameters.reducer.rank_count, self.sign * to_array(gradient)


def save_buffers(stack: contextlib.ExitStack, visited: set[nn.Module], root: nn.Module, inputs: object) -> None:
    """Make `stack` restore the buffers of `root`, such as BatchNorm's statistics."""
    for module in () if root in visited else set(root.modules()) - visited:
        visited.add(module)
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.layout == torch.strided and 0 not in buffer.stride() and not nn.parameter.is_lazy(buffer):
                stack.callback(setattr, module, name, buffer)
                stack.callback(buffer.data.copy_, buffer.detach().clone())
