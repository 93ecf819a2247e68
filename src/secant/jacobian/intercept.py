"""Access to the graph of an unchanged closure before `backward` frees it, without a trace that the closure can see."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from secant import torch_internals
from secant.jacobian import nodes
from secant.jacobian.graph import count_real_entries
from secant.jacobian.terms import LossDecomposition, UnsupportedLossError

_GET_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
# What a closure can do with its loss after `backward` without observing the backward pass.
_SCALAR_FUNCTIONS = nodes.parse_names(
    "item detach clone cpu to double float tolist numpy isfinite isnan add sub mul div neg sqrt log10 lt le gt ge dim "
    "numel __float__ __bool__ __format__ __rsub__ __rdiv__"
)


class InterceptBackward(TorchFunctionMode):
    """Within this context, `backward` also passes the loss's decomposition to `add_loss`.

    `loss_scale` multiplies the loss, where ranks average theirs. A refusal is stored and not raised, so that the
    closure ends as usual on every rank. With `defer`, `add_loss` must run no backward pass, and the closure's own
    pass runs only if the closure could observe it.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        add_loss: Callable[[LossDecomposition], None],
        loss_scale: float = 1.0,
        defer: bool = False,
    ) -> None:
        super().__init__()
        self._params, self._add_loss, self._loss_scale, self._defer = params, add_loss, loss_scale, defer
        self._trained = {param: index for index, param in enumerate(params)}
        self._parameter_count = sum(map(count_real_entries, params))
        self._hook_tables = [table for param in params for table in torch_internals.get_hook_tables(param)]
        self._retained: list[Tensor] = []
        self._pending: Callable[[], None] | None = None
        self._was_called, self._has_residuals, self._refusal = False, False, ""
        self.is_backward_observed = False  # whether `defer` would not save the backward pass

    @property
    def refusal(self) -> str:
        return self._refusal if self._was_called else "the closure does not call loss.backward()"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._was_called and not (self.is_backward_observed or _is_scalar_function(func, args)):
            self.is_backward_observed = True
            if self._pending:
                with torch_internals.suspend_function_transforms(), torch.inference_mode(False):
                    self._pending()
                self._pending = None
        # A pass that creates a graph takes a derivative within the loss.
        if (func is Tensor.backward or func is torch.autograd.backward) and not kwargs["create_graph"]:
            return self._run_backward(func, args, kwargs)
        result = func(*args, **kwargs) if kwargs else func(*args)
        if func is Tensor.register_hook:
            self._hook_tables.append(result.hooks_dict_ref())
        elif func is Tensor.retain_grad:
            self._retained.append(args[0])
        elif func == _GET_GRAD_FN and result is not None:  # module hooks are registered on a node
            self._hook_tables += map(_get_hook_table, (result.register_hook, result.register_prehook))
        return result

    def _run_backward(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        losses = [args[0]] if func is Tensor.backward else args[0]
        given = kwargs["gradient" if func is Tensor.backward else "grad_tensors"]
        cotangents = [given] if isinstance(given, Tensor) else given or [None] * len(losses)
        self._was_called = True
        contexts = [] if self._defer else self._inspect_graph(losses)
        self.is_backward_observed |= any(self._hook_tables) or bool(self._retained)
        if contexts:
            # A custom backward function may modify its state, so the closure's own pass goes first.
            with contextlib.ExitStack() as stack:
                stack.callback(self._free_graph, losses, kwargs["retain_graph"])
                for context in contexts:
                    stack.enter_context(_preserve_context(context))
                func(*args, **kwargs | {"retain_graph": True})
                self._decompose_losses(losses, cotangents)
            return
        self._decompose_losses(losses, cotangents)
        if self._defer and not self.is_backward_observed:
            self._pending = partial(func, *args, **kwargs)
        else:
            func(*args, **kwargs)

    def _inspect_graph(self, losses: Sequence[Tensor]) -> list[nodes.Node]:
        """Record the hooks of leaves that are not trained. Return the nodes of custom functions."""
        contexts = []
        for node, inputs in nodes.traverse_postorder(nodes.get_edge(loss)[0] for loss in losses):
            if nodes.get_operation(node) == nodes.CUSTOM_FUNCTION:
                contexts.append(node)
            elif not inputs and (leaf := nodes.get_leaf(node)) is not None and leaf not in self._trained:
                self._hook_tables += torch_internals.get_hook_tables(leaf)
        return contexts

    def _decompose_losses(self, losses: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> None:
        if self._refusal:
            return
        try:
            with self._hide_passes(), torch.autocast(self._params[0].device.type, enabled=False):
                for loss, given in zip(losses, cotangents, strict=True):
                    cotangent = torch.full_like(loss, self._loss_scale) if given is None else self._loss_scale * given
                    decomposition = LossDecomposition(loss, cotangent, self._trained, self._parameter_count)
                    if not self._has_residuals:  # a penalty may follow in its own call of `backward`
                        decomposition.require_residuals()
                    self._has_residuals |= decomposition.has_residuals
                    self._add_loss(decomposition)
        except UnsupportedLossError as refusal:
            self._refusal = str(refusal)
        except Exception as error:  # any graph may come here, and Auto must still train on it
            self._refusal = f"reading its graph failed ({type(error).__name__}: {error})"

    def _free_graph(self, losses: Sequence[Tensor], retain: bool | None) -> None:
        """Release the saved tensors, as the closure's pass would have. The closure may keep its losses in a list."""
        if not retain:
            for node, _ in nodes.traverse_postorder(nodes.get_edge(loss)[0] for loss in losses):
                nodes.release_saved_tensors(node)

    @contextlib.contextmanager
    def _hide_passes(self) -> Iterator[None]:
        """Keep the user's hooks, retained gradients and tensor subclasses out of the passes within this context."""
        tables = [(table, table.copy()) for table in self._hook_tables]
        gradients = [tensor.grad for tensor in self._retained]
        try:
            for table, _ in tables:
                table.clear()
            with torch.no_grad(), torch_internals.disable_tensor_subclasses():
                yield
        finally:
            for table, hooks in tables:
                table.update(hooks)
            for tensor, gradient in zip(self._retained, gradients, strict=True):
                tensor.grad = gradient


def _is_scalar_function(func: Any, args: Sequence[Any]) -> bool:
    is_metadata = func.__name__ == "__get__" and func.__self__.__name__ in ("shape", "dtype", "device", "is_cpu")
    return is_metadata or (
        func.__name__ in _SCALAR_FUNCTIONS and all(each.numel() == 1 for each in args if isinstance(each, Tensor))
    )


def _get_hook_table(register: Callable[..., Any]) -> Any:
    """Return the dict in which a node keeps the hooks of `register`."""
    with register(lambda *_: None) as handle:
        return handle.hooks_dict_ref()


@contextlib.contextmanager
def _preserve_context(context: nodes.Node) -> Iterator[None]:
    """Give each call of a custom function's `backward` the attributes that its `forward` has set."""
    attributes = dict(vars(context))

    def restore_attributes(_: object) -> None:
        for name, value in attributes.items():
            setattr(context, name, copy.copy(value) if type(value) in (list, dict) else value)

    with context.register_prehook(restore_attributes):
        yield
    attributes.clear()
