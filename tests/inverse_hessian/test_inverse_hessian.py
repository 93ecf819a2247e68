"""The inverse Hessian is correct or raises, from exact products, from finite differences and through SciPy."""

import math
import pickle
import sys
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy.optimize import minimize, rosen, rosen_der, rosen_hess
from torch import nn
from torch.autograd.function import once_differentiable
from torch.autograd.functional import hessian
from torch.utils.checkpoint import checkpoint

import secant
from tests.helpers import Task, create_function_task, create_network_task

DOUBLE = torch.float64
parametrize_source = pytest.mark.parametrize("source", ["autograd", "differences"])


def build_inverse(compute_loss, position, source="autograd", **options):
    weights = position.detach().clone().requires_grad_()

    def closure():
        loss = compute_loss(weights)
        if source == "autograd":
            loss.backward()
        else:
            (weights.grad,) = torch.autograd.grad(loss, weights)
        return loss

    return secant.QuasiNewton([weights], **options).inverse_hessian(closure)


def assert_matches(actual, expected, tolerance):
    """Compare in units of the standard errors."""
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected).double()
    scale = expected.diag().sqrt().where(expected.diag() > 0, 1)
    torch.testing.assert_close(
        actual / scale / scale[:, None], expected / scale / scale[:, None], atol=tolerance, rtol=0
    )


def compute_coupled_loss(weights):
    return weights.cosh().sum() + (weights[:-1] * weights[1:]).sum() / 3 + weights.sum().exp() / 5


def create_position(dtype=DOUBLE):
    return torch.rand(4, dtype=dtype) - 0.5


@parametrize_source
@pytest.mark.parametrize("loss_scale", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize(
    ("offsets", "units"),
    [([0, 0, 0, 0], [1, 1, 1, 1]), ([0, 2.46e6, 1.7e9, 0], [1, 0.03, 10, 1]), ([0, 0, 0, 0], [1e-19, 1e12, 1, 1e-6])],
)
def test_result_is_invariant_to_scales_and_offsets(source, loss_scale, offsets, units):
    offsets, units = torch.tensor([offsets, units], dtype=DOUBLE)
    position = offsets + units * create_position()
    expected = hessian(compute_coupled_loss, (position - offsets) / units).inverse() * units * units[:, None]
    inverse = build_inverse(lambda w: loss_scale * compute_coupled_loss((w - offsets) / units), position, source)
    assert_matches(inverse.to_dense(), expected / loss_scale, 1e-12 if source == "autograd" else 1e-5)


@parametrize_source
@pytest.mark.parametrize(("dtype", "centre", "width"), [(torch.float32, 6563, 1), (DOUBLE, 2_459_000.5, 0.03)])
def test_narrow_peak_is_not_mistaken_for_its_prior(source, dtype, centre, width):
    times = centre + width * torch.linspace(-5, 5, 41, dtype=dtype)
    position = torch.tensor([3, centre, width], dtype=dtype)

    def predict(p):
        return p[0] * torch.exp(-(((times - p[1]) / p[2]) ** 2))

    def compute_loss(p):
        return (predict(p) - observed).square().sum() + (p - position).square().sum()

    observed = predict(position) + 0.02 * torch.randn(41, dtype=dtype)
    expected = hessian(compute_loss, position).double().inverse()
    tolerance = 1e-5 if source == "autograd" else 1e-2
    assert_matches(build_inverse(compute_loss, position, source).to_dense(), expected, tolerance)


@pytest.mark.parametrize("width", [2, 3, 5, 10])
def test_exact_products_resolve_a_peak_that_spans_few_float32_values(width):
    times, position = 2_459_000 + torch.arange(-30.0, 30), torch.tensor([3, 2_459_000, width])

    def compute_loss(p):
        peak = p[0] * torch.exp(-(((times - p[1]) / p[2]) ** 2))
        return (peak - 3 * torch.exp(-(((times - 2_459_000) / width) ** 2))).square().sum() + (
            p - position
        ).square().sum()

    position = position.float()
    assert_matches(build_inverse(compute_loss, position).to_dense(), hessian(compute_loss, position).inverse(), 1e-5)


@parametrize_source
@pytest.mark.parametrize("position", [[0, 0, 0], [1e-17, -1e-15, 1e-16], [1e-15, 1e-14, 3]])
def test_near_zero_loss_resolves_every_term(source, position):
    position, design = torch.tensor(position, dtype=DOUBLE), torch.randn(7, 3, dtype=DOUBLE) / 3

    def compute_loss(w):
        return ((design @ w).exp() - (design @ position).exp()).square().sum() + (w - position).square().sum()

    expected = hessian(compute_loss, position).inverse()
    assert_matches(build_inverse(compute_loss, position, source).to_dense(), expected, 1e-6)


@parametrize_source
@pytest.mark.parametrize("size", [120, 520])
def test_product_accepts_parameters_of_mixed_scales(source, size):
    units = torch.logspace(-6, 6, size, dtype=DOUBLE)
    design = (torch.eye(size) + torch.randn(size, size) / size**0.5 / 10).double() / units
    position, vectors = units * torch.randn(size), torch.randn(size, 2) / units[:, None]
    inverse = build_inverse(lambda w: (design @ w).square().sum() / 2, position, source)
    expected = torch.linalg.solve((design * units).T @ (design * units), vectors * units[:, None])
    torch.testing.assert_close(inverse @ vectors / units[:, None], expected, atol=1e-6, rtol=0)


def test_product_works_beyond_the_dense_limit():
    curvatures = torch.logspace(-8, 8, 2001, dtype=DOUBLE)
    inverse = build_inverse(lambda w: curvatures @ w.cosh(), torch.zeros_like(curvatures))
    torch.testing.assert_close(inverse @ curvatures, torch.ones_like(curvatures))
    with pytest.raises(ValueError, match="Apply it to vectors"):
        inverse.to_dense()


@parametrize_source
def test_evaluations_stay_within_bounds_and_active_entries_are_zero(source):
    low, high = torch.tensor([[0, -math.inf, -1e-9, -1], [1, math.inf, 1, 1e-14]], dtype=DOUBLE)

    def compute_loss(w):
        if ((w < low) | (w > high)).any():
            pytest.fail(f"{w} is outside the bounds")
        return compute_coupled_loss(w)

    position, expected = torch.zeros(4, dtype=DOUBLE), torch.zeros(4, 4, dtype=DOUBLE)
    expected[1:, 1:] = hessian(compute_loss, position)[1:, 1:].inverse()
    assert_matches(build_inverse(compute_loss, position, source, bounds=(low, high)).to_dense(), expected, 1e-6)


@parametrize_source
@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize(
    ("compute_loss", "cause"),
    [
        (lambda w: w[0] * w[1] + w[2] ** 2, "no minimum"),
        (lambda w: (0.3 * w[0] + 0.7 * w[1] - 1).cosh() + w[2] ** 2, r"singular.*redundant.*\[0 1\]"),
        (lambda w: (w[:2] - 1).square().sum(), r"singular.*redundant.*\[2\]"),
        (lambda w: (w - 1).log().sum(), "not finite"),
    ],
)
def test_error_names_the_cause(source, dtype, compute_loss, cause):
    with pytest.raises(ValueError, match=cause):
        build_inverse(compute_loss, torch.tensor([0.3, 0.1, 0.7], dtype=dtype), source).to_dense()


def test_kink_and_non_conservative_gradient_raise():
    with pytest.raises(ValueError, match="discontinuous"):
        build_inverse(lambda w: (w.abs() + w**2).sum(), torch.zeros(2, dtype=DOUBLE), "differences").to_dense()
    with pytest.raises(ValueError, match="not that of a loss"):
        build_inverse(lambda w: w @ w + w[0] * w[1].detach(), create_position()).to_dense()


@parametrize_source
def test_curvature_beyond_a_flat_region_is_ignored(source):
    with pytest.raises(ValueError, match=r"singular.*\[0\]"):
        build_inverse(
            lambda w: 1 + (w[0] - 0.2).relu() ** 2 + w[1] ** 2, torch.tensor([0.1, 0.0]).double(), source
        ).to_dense()


def test_curvature_that_is_only_rounding_error_raises():
    inputs, targets = torch.randn(2, 200, dtype=DOUBLE)

    def compute_loss(bias):
        outputs = inputs + bias
        return ((outputs - outputs.mean(0)) / outputs.std(0) - targets).square().mean()

    with pytest.raises(ValueError, match=r"no effect|redundant"):
        build_inverse(lambda w: compute_loss(w[0]) + compute_coupled_loss(w[1:]), create_position()).to_dense()


def test_private_random_generator_is_reported():
    generator = torch.Generator()
    with pytest.raises(ValueError, match="not repeatable"):
        build_inverse(lambda w: w @ w * torch.rand((), generator=generator), create_position()).to_dense()


class NumpyCosh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.derivative = torch.from_numpy(np.sinh(values.detach().numpy()))
        return values.cosh()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.derivative


class OnceCosh(NumpyCosh):
    backward = staticmethod(once_differentiable(NumpyCosh.backward))


def linearize_cosh(values):
    constant = values.detach()
    return constant.cosh() + constant.sinh() * (values - constant)


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize(
    "cosh",
    [
        NumpyCosh.apply,
        OnceCosh.apply,
        linearize_cosh,
        lambda w: checkpoint(torch.cosh, w, use_reentrant=True),
        lambda w: checkpoint(torch.cosh, w, use_reentrant=False),
        lambda w: w.cosh() + 0 * torch.cdist(w[None], w[None] + 1, p=3).sum(),
    ],
)
def test_missing_second_derivative_is_never_omitted(cosh, dtype):
    position = create_position(dtype)
    expected = hessian(lambda w: w.cosh().square().sum() + compute_coupled_loss(w), position).inverse()
    inverse = build_inverse(lambda w: cosh(w).square().sum() + compute_coupled_loss(w), position)
    assert_matches(inverse.to_dense(), expected, 1e-7 if dtype == DOUBLE else 1e-2)


def test_squared_norm_of_a_zero_residual_keeps_its_curvature():
    position = create_position()
    inverse = build_inverse(lambda w: (w - position).norm() ** 2 + w @ w, position)
    assert_matches(inverse.to_dense(), torch.eye(4) / 4, 1e-7)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_loss_has_exact_products():
    position, compiled = create_position(torch.float32), torch.compile(compute_coupled_loss, backend="aot_eager")
    compiled(position.clone().requires_grad_()).backward()
    assert_matches(
        build_inverse(compiled, position).to_dense(), hessian(compute_coupled_loss, position).inverse(), 2e-6
    )


def test_chunks_and_a_manual_gradient_are_summed():
    weights = create_position().requires_grad_()

    def closure(decay):
        losses = [compute_coupled_loss(weights * factor) for factor in (1, 0.5)]
        losses[0].backward()
        torch.autograd.backward(losses[1])
        weights.grad += decay * weights.detach()
        return sum(losses) + decay * weights @ weights / 2

    exact = hessian(lambda w: compute_coupled_loss(w) + compute_coupled_loss(w / 2), weights.detach())
    optimizer = secant.Auto([weights])
    assert_matches(optimizer.inverse_hessian(lambda: closure(0)).to_dense(), exact.inverse(), 1e-13)
    assert_matches(optimizer.inverse_hessian(lambda: closure(2)).to_dense(), (exact + 2 * torch.eye(4)).inverse(), 1e-7)


@pytest.mark.parametrize("masking", ["hook", "post_accumulate_hook", "closure"])
def test_masked_entries_are_fixed(masking):
    weights, mask = create_position().requires_grad_(), torch.tensor([0, 1, 1, 1.0], dtype=DOUBLE)
    expected = torch.zeros(4, 4, dtype=DOUBLE)
    expected[1:, 1:] = hessian(compute_coupled_loss, weights.detach())[1:, 1:].inverse()

    def apply_mask(tensor):
        tensor.grad.mul_(mask)

    if masking == "hook":
        weights.register_hook(lambda gradient: gradient * mask)
    elif masking == "post_accumulate_hook":
        weights.register_post_accumulate_grad_hook(apply_mask)

    def closure():
        (loss := compute_coupled_loss(weights)).backward()
        if masking == "closure":
            apply_mask(weights)
        return loss

    assert_matches(secant.Auto([weights]).inverse_hessian(closure).to_dense(), expected, 1e-13)


def test_maximize_inverts_the_hessian_of_the_negated_objective():
    task = create_function_task(lambda w: -compute_coupled_loss(w), [0.1, 0.2, 0.3])
    inverse = secant.Auto([{"params": task.params, "maximize": True}]).inverse_hessian(task)
    assert_matches(inverse.to_dense(), hessian(compute_coupled_loss, task.get_position()).inverse(), 1e-13)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_mixed_and_complex_dtypes_keep_the_order_of_the_optimizer(dtype):
    params = [torch.tensor(0.1), torch.tensor([0.2 - 0.3j], dtype=dtype), torch.tensor([0.4], dtype=DOUBLE)]
    first, second, third = (tensor.requires_grad_() for tensor in params)
    task = Task(params, lambda: compute_coupled_loss(torch.cat([first[None], second.real, second.imag, third])))
    expected = hessian(compute_coupled_loss, torch.tensor([0.1, 0.2, -0.3, 0.4], dtype=DOUBLE)).inverse()
    assert_matches(secant.QuasiNewton([*params, torch.ones(2)]).inverse_hessian(task).to_dense(), expected, 2e-6)


def test_measurement_replays_random_numbers_and_has_no_side_effects():
    task = create_network_task(width=3, extra=lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()))
    task.loss = lambda: task.error() + 100 * sum(p.square().sum() for p in task.params)
    optimizer = secant.QuasiNewton(task.params)
    task.train(optimizer, 3)

    def get_state():
        gradients = [p.grad for p in task.params]
        return [value.clone() for value in (*task.model.state_dict().values(), *gradients, torch.get_rng_state())]

    initial_state, report = get_state(), optimizer.report
    actual = optimizer.inverse_hessian(task).to_dense()
    torch.testing.assert_close(get_state(), initial_state, atol=0, rtol=0)
    assert optimizer.report == report
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(task.loss(), task.params, create_graph=True)])
    rows = [torch.autograd.grad(entry, task.params, retain_graph=True) for entry in gradient]
    assert_matches(actual, torch.stack([torch.cat([p.flatten() for p in row]) for row in rows]).inverse(), 1e-12)


def check_rank(rank, store_path):
    torch.set_num_threads(1)
    store = dist.FileStore(store_path, 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    torch.manual_seed(0)
    shards = torch.randn(100, 3, dtype=DOUBLE).split([49, 51])
    for cosh, find_unused in [(torch.cosh, False), (torch.cosh, True), ([torch.cosh, OnceCosh.apply][rank], False)]:
        model = nn.Linear(3, 1, bias=False).double()
        wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=find_unused)
        task = Task(model.parameters(), lambda: cosh(wrapped(shards[rank])).mean())  # noqa: B023
        optimizer = secant.QuasiNewton(task.params, process_group=dist.group.WORLD)
        expected = hessian(lambda w: sum((shard @ w).cosh().mean() for shard in shards) / 2, task.get_position())
        assert_matches(optimizer.inverse_hessian(task).to_dense(), expected.inverse(), 1e-8)
        assert task.train(optimizer, 30)[-1] == pytest.approx(1)
    dist.destroy_process_group()


def test_ranks_with_unequal_shards_agree(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(check_rank, (str(tmp_path / "store"),), nprocs=2)


@pytest.mark.parametrize("has_gradient", [True, False])
@pytest.mark.parametrize("noise", [0, 1e-14, 0.1])
def test_hess_inv_of_a_polynomial_fit_is_correct_after_pickling(has_gradient, noise):
    design = np.vander(np.linspace(0, 2, 9), 3)
    targets = design @ [3, 0, 0] + noise * torch.randn(9).numpy()
    jac = (lambda p: 2 * design.T @ (design @ p - targets)) if has_gradient else None
    result = minimize(lambda p: np.sum((design @ p - targets) ** 2), np.ones(3), jac=jac, method=secant.scipy_method())
    expected = np.linalg.inv(2 * design.T @ design)
    assert_matches(pickle.loads(pickle.dumps(result)).hess_inv.todense(), expected, 1e-2)
    assert_matches(result.hess_inv.todense(), expected, 1e-4)


@pytest.mark.parametrize("has_gradient", [True, False])
def test_hess_inv_reports_redundant_variables_also_after_pickling(has_gradient):
    design = np.stack([np.ones(41), np.ones(41), np.linspace(-1, 1, 41)], 1)
    targets = design @ [1, 0, 3] + 0.1 * torch.randn(41).numpy()
    jac = (lambda p: 2 * design.T @ (design @ p - targets)) if has_gradient else None
    result = minimize(lambda p: np.sum((design @ p - targets) ** 2), [1, 2, 0.5], jac=jac, method=secant.scipy_method())
    for copy in (result, pickle.loads(pickle.dumps(result))):
        with pytest.raises(ValueError, match=r"redundant.*\[0 1\]"):
            copy.hess_inv.todense()


@pytest.mark.parametrize("shape", [(2,), (2, 2), (3, 2), (4, 3, 2)])
def test_hess_inv_accepts_batches(shape):
    result = minimize(rosen, [0.0, 0.0], jac=rosen_der, method=secant.scipy_method())
    rows, expected = torch.randn(shape).numpy(), np.linalg.inv(rosen_hess(result.x))
    columns = np.atleast_2d(rows).swapaxes(-1, -2)
    np.testing.assert_allclose(result.hess_inv.matmat(columns), expected @ columns, atol=1e-5)
    np.testing.assert_allclose(result.hess_inv.matvec(rows), rows @ expected, atol=1e-5)
    np.testing.assert_allclose(result.hess_inv.rmatvec(rows), rows @ expected, atol=1e-5)


def test_hess_inv_resolves_a_variable_that_is_a_rounded_zero():
    result = minimize(lambda x: 1 + x @ x, [1e-13], method=secant.scipy_method(), tol=1e-3)
    assert result.hess_inv[0, 0] == pytest.approx(0.5)


def test_hess_inv_loads_the_pickled_state_of_version_0_4():
    hess_inv = minimize(rosen, [0.0, 0.0], jac=rosen_der, method=secant.scipy_method()).hess_inv
    renamed = ("_objective", "_fallback", "_error_message", "_matrix")
    state = {name: value for name, value in hess_inv.__getstate__().items() if name not in renamed}
    loaded = object.__new__(type(hess_inv))
    loaded.__setstate__(state | {"_function": None, "_spare": np.eye(2)})
    np.testing.assert_array_equal(loaded.todense(), np.eye(2))
