"""A closure observes under Gauss-Newton steps what it would observe under torch's optimizers."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils._python_dispatch import TorchDispatchMode

import secant
from secant.jacobian import nodes
from secant.torch_internals import bypass_compiled_code

INPUTS = torch.linspace(-1, 1, 40, dtype=torch.float64)[:, None]
TARGETS = (3 * INPUTS).sin()


def build_model():
    return nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1)).double()


def run_gauss_newton(model, closure, step_count=8):
    optimizer = secant.GaussNewton(model.parameters())
    losses = [optimizer.step(closure).item() for _ in range(step_count)]
    assert losses[-1] < 0.1 * losses[0]
    return optimizer


def compute_output_gradient(outputs):
    return (2 * (outputs - TARGETS) / len(TARGETS)).detach()


@pytest.mark.parametrize("period", [1, 3, 7])
def test_gradients_are_true_in_any_call_that_reads_them(period):
    model, sample_weights, call_count = build_model(), torch.ones_like(TARGETS, requires_grad=True), 0

    def closure():
        nonlocal call_count
        sample_weights.grad, outputs, call_count = None, model(INPUTS), call_count + 1
        losses = [
            (sample_weights * (outputs - TARGETS) ** 2)[rows].sum() / len(TARGETS) for rows in (slice(9), slice(9, 40))
        ]
        for loss in losses:
            loss.backward(retain_graph=True)
        if call_count % period == 0:
            torch.testing.assert_close(model[2].bias.grad, compute_output_gradient(outputs).sum(0))
            torch.testing.assert_close(sample_weights.grad, (outputs - TARGETS) ** 2 / len(TARGETS))
        return sum(losses)

    run_gauss_newton(model, closure)


def test_backward_is_skipped_in_trials_that_cannot_observe_it(monkeypatch):
    model, pass_counts = build_model(), []
    original = torch.autograd._engine_run_backward

    def count_pass(*args, **kwargs):
        pass_counts[-1] += 1
        return original(*args, **kwargs)

    def closure():
        pass_counts.append(0)
        (loss := mse_loss(model(INPUTS), TARGETS)).backward()
        assert f"{loss.item():.3g} {loss.detach().cpu():.3g}"
        return loss

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", count_pass)
    run_gauss_newton(model, closure)
    assert pass_counts.count(0) >= 8


@pytest.mark.parametrize("observer", ["retain_grad", "tensor hook", "node hook", "module hook", "parameter hook"])
def test_each_observer_sees_one_true_gradient_per_call(observer):
    model, observed = build_model(), []
    if observer == "module hook":
        model[2].register_full_backward_hook(lambda module, inputs, outputs: observed.append(outputs[0].sum()))
    elif observer == "parameter hook":
        model[2].bias.register_hook(lambda gradient: observed.append(gradient.sum()))

    def closure():
        observed.clear()
        outputs = model(INPUTS)
        if observer == "retain_grad":
            outputs.retain_grad()
        elif observer == "tensor hook":
            outputs.register_hook(lambda gradient: observed.append(gradient.sum()))
        elif observer == "node hook":
            outputs.grad_fn.register_prehook(lambda gradients: observed.append(gradients[0].sum()))
        (loss := mse_loss(outputs, TARGETS)).backward()
        assert len(observed) == (observer != "retain_grad")
        torch.testing.assert_close(observed or [outputs.grad.sum()], [compute_output_gradient(outputs).sum()])
        return loss

    run_gauss_newton(model, closure)


def test_a_hook_that_changes_the_gradient_is_refused():
    model = build_model()

    def closure():
        (outputs := model(INPUTS)).register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        (loss := mse_loss(outputs, TARGETS)).backward()
        return loss

    with pytest.raises(ValueError, match="edits the gradient"):
        secant.GaussNewton(model.parameters()).step(closure)


class FreeingTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.derivatives = [1 - value.tanh() ** 2]
        return value.tanh()

    @staticmethod
    def backward(ctx, gradient):
        derivative = ctx.derivatives.pop()
        del ctx.derivatives
        return gradient * derivative


class OverwritingTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(1 - value.tanh() ** 2)
        return value.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].mul_(gradient)


@pytest.mark.parametrize(("function", "is_readable"), [(FreeingTanh, True), (OverwritingTanh, False)])
def test_a_custom_function_may_destroy_its_context(function, is_readable):
    model, losses, activations = build_model(), [], []

    def closure():
        hidden = function.apply(model[0](INPUTS))
        activations.append(weakref.ref(hidden.untyped_storage()))
        losses.append(mse_loss(model[2](hidden), TARGETS))
        losses[-1].backward()
        torch.testing.assert_close(
            model[0].bias.grad, torch.autograd.grad(mse_loss(model(INPUTS), TARGETS), model[0].bias)[0]
        )
        return losses[-1]

    optimizer = secant.Auto(model.parameters())
    for _ in range(150):
        optimizer.step(closure)
    assert (optimizer.surcharge > 0) == is_readable
    assert optimizer.report.loss < 1e-4
    gc.collect()
    assert not any(reference() is not None for reference in activations)  # the stored losses hold no saved tensor


def test_overlapping_threads_restore_the_compiler_stance():
    from torch._dynamo import eval_frame

    entered, released = threading.Event(), threading.Event()

    def hold_context():
        with bypass_compiled_code():
            entered.set()
            released.wait(10)

    with bypass_compiled_code():
        (thread := threading.Thread(target=hold_context)).start()
        entered.wait(10)
    assert eval_frame._stance.stance == "force_eager"
    released.set()
    thread.join()
    assert eval_frame._stance.stance == "default"


class EntryCounter(TorchDispatchMode):
    """Counts the operations and the entries of their tensor inputs."""

    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.total += 1 + sum(len(argument) for argument in args if isinstance(argument, list))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda residuals: sum(residuals**2),
        lambda residuals: sum(residual * residual for residual in residuals),
        lambda residuals: sum(
            residual.square() * residuals[0].detach().requires_grad_().exp() for residual in residuals
        ),
    ],
    ids=["one square", "many squares", "weights with a graph"],
)
def test_the_cost_of_a_step_is_linear_in_the_size_of_the_graph(compute_loss, monkeypatch):
    def measure_cost(size):
        times, params = torch.linspace(0, 1, size, dtype=torch.float64), torch.tensor([0.9, 1.1], dtype=torch.float64)
        optimizer, counter = secant.GaussNewton([params.requires_grad_()]), EntryCounter()

        def count_lookup(node_type):
            counter.total += 1
            return parse_operation(node_type)

        def closure():
            (loss := compute_loss(params[0] * (-params[1] * times).exp() - (-times).exp())).backward()
            return loss

        monkeypatch.setattr(nodes, "_parse_operation", count_lookup)
        with counter:
            optimizer.step(closure)
        return counter.total / optimizer.report.evaluations

    parse_operation = nodes._parse_operation
    assert measure_cost(80) < 5 * measure_cost(20)


def test_a_nonlinear_backward_function_is_refused_after_a_few_passes():
    class Rounding(torch.autograd.Function):
        """Stands for an adjoint solver, whose gradient has the error of its tolerance."""

        call_count = 0

        @staticmethod
        def forward(ctx, value):
            return value.clone()

        @staticmethod
        def backward(ctx, gradient):
            Rounding.call_count += 1
            return gradient.detach().half().double()

    params = torch.ones(2, dtype=torch.float64, requires_grad=True)

    def closure():
        (loss := (Rounding.apply(params[0] * (params[1] * INPUTS).sin()) - TARGETS).square().sum()).backward()
        return loss

    with pytest.raises(ValueError, match=r"custom autograd\.Function is not linear"):
        secant.GaussNewton([params]).step(closure)
    assert Rounding.call_count <= 6


@pytest.mark.parametrize(
    "activation", [nn.AdaptiveMaxPool1d(2), nn.RReLU(), nn.Softshrink(), nn.Hardshrink(), nn.ReLU6()]
)
def test_nonsmooth_activations_are_recognized(activation):
    graph = nodes.traverse_postorder([activation(torch.randn(3, 4, requires_grad=True)).grad_fn])
    assert nodes.NONSMOOTH & {nodes.get_operation(node) for node, _ in graph}


@pytest.mark.parametrize("context", ["transform", "inference_mode"])
def test_a_deferred_backward_pass_runs_outside_the_closure_s_context(context):
    model, call_count = build_model(), 0

    def closure():
        nonlocal call_count
        model.zero_grad()
        loss, call_count = mse_loss(model(INPUTS), TARGETS), call_count + 1
        loss.backward()
        if call_count % 3 == 0:
            if context == "transform":
                torch.func.grad(lambda inputs: model(inputs).sum())(INPUTS)
            else:
                with torch.inference_mode():
                    model(INPUTS)
            model[0].weight.grad.mul_(1)
        return loss

    run_gauss_newton(model, closure)


def test_a_hook_on_an_input_runs_once_per_call():
    model, inputs, hook_calls, losses = build_model(), INPUTS.clone().requires_grad_(), [], []
    inputs.register_hook(hook_calls.append)

    def closure():
        model.zero_grad()
        losses.append(mse_loss(model(inputs), TARGETS))
        losses[-1].backward()
        return losses[-1]

    run_gauss_newton(model, closure)
    assert len(hook_calls) == len(losses)


def test_a_penalty_may_have_its_own_backward_call():
    model = build_model()

    def closure():
        model.zero_grad()
        terms = mse_loss(model(INPUTS), TARGETS), 1e-6 * model[0].weight.abs().sum()
        for term in terms:
            term.backward()
        return sum(terms)

    run_gauss_newton(model, closure)
