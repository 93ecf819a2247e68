"""What is read from a graph, against residuals written by hand and a Jacobian taken row by row."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from secant.jacobian.builder import JacobianBuilder
from secant.jacobian.cost_model import Strategy
from secant.jacobian.intercept import InterceptBackward
from secant.jacobian.terms import UnsupportedLossError
from secant.linalg.parameters import concatenate_flat


@pytest.fixture(autouse=True)
def use_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def build_jacobian(params, closure, strategy=None, max_passes=math.inf, memory_budget=2**30):
    """Return the builder of `closure`. With a `strategy`, no other is allowed."""
    builder = JacobianBuilder(params, torch.Generator(), memory_budget, max_passes)
    if strategy == "layers":
        list_all = builder.estimator.list_strategies
        builder.estimator.list_strategies = lambda *args: [each for each in list_all(*args) if each.name == "layers"][
            :2
        ]
    elif strategy:
        builder.estimator.list_strategies = lambda *_: [Strategy(strategy, 0, 0, 0)]
    with InterceptBackward(params, builder.add_loss) as intercept:
        closure()
    if intercept.refusal:
        raise UnsupportedLossError(intercept.refusal)
    return builder


def assert_matches_dense_jacobian(params, loss, residuals, strategy="layers", closure=None, tolerance=1e-10):
    """Compare JᵀJ, the gradient and each product with those of a Jacobian that is taken row by row."""
    params = [param for param in params if param.requires_grad]
    builder = build_jacobian(params, closure or (lambda: loss().backward()), strategy)

    def gradient(scalar):
        return concatenate_flat(torch.autograd.grad(scalar, params, retain_graph=True, materialize_grads=True)).double()

    expected, expected_gradient = (
        torch.stack([gradient(entry) for entry in concatenate_flat(residuals())]),
        gradient(loss()),
    )
    for param in params:  # as a trial does
        param.detach().add_(1)
    jacobian, values = builder.get_jacobian(), torch.cat(builder.values) * torch.cat(builder.sqrt_weights)
    dense, basis = jacobian.to_dense(expected), torch.randn(5, jacobian.parameter_count, dtype=torch.float64)
    jacobian.add_sketch(
        sketch := basis.new_zeros(jacobian.residual_count, jacobian.parameter_count, dtype=jacobian.dtype),
        torch.Generator(),
    )
    if [len((block.factors or jacobian).blocks) for block in jacobian.operators] in ([0], [1]):
        assert sketch.norm().item() == pytest.approx(dense.norm().item(), rel=1e-4)  # each row has its own bucket
    for actual, reference in (
        (dense.T @ dense + builder.curvature.diag(), expected.T @ expected),
        (2 * (jacobian.compute_vjp(values) + builder.slope), expected_gradient),
        (jacobian.compute_jvps(basis), dense @ basis.T),
        (jacobian.compute_jvp(basis[0]), dense @ basis[0]),
    ):
        assert (actual - reference).norm() <= tolerance * reference.norm()
    for param in params:
        param.detach().sub_(1)
    return builder


def build_mlp(*sizes):
    layers = [layer for pair in zip(sizes, sizes[1:], strict=False) for layer in (nn.Linear(*pair), nn.Tanh())]  # noqa: RUF007
    return nn.Sequential(*layers[:-1])


def compute_partials(output, points):
    return torch.autograd.grad(output.sum(), points, create_graph=True)[0].unbind(1)


def sum_in_buffer(r, w):
    terms = torch.zeros(2)
    terms[0], terms[1] = r[:, 0].square().sum(), r[:, 1].square().sum()
    terms *= torch.tensor([2.0, 3.0])
    return terms.sum()


# From residuals of shape (12, 2) and weights of shape (12, 1): the loss, and the weight of each square in it.
FORMS = {
    "mse_loss": (lambda r, w: F.mse_loss(r + 1, torch.ones_like(r)), lambda r, w: 1 / 24),
    "mse_loss, swapped": (lambda r, w: F.mse_loss(torch.ones_like(r), r + 1, reduction="sum"), lambda r, w: 1),
    "mse_loss, per sample": (
        lambda r, w: (w * F.mse_loss(r, 0 * w + 0 * r.detach(), reduction="none")).sum(),
        lambda r, w: w,
    ),
    "mse_loss, two graphs": (lambda r, w: F.mse_loss(2 * r, r), lambda r, w: 1 / 24),
    "power": (lambda r, w: ((1 - (r + 1)) ** 2).mean(0).sum() / 3 - 7, lambda r, w: 1 / 36),
    "product": (lambda r, w: (r * r).sum(), lambda r, w: 1),
    "weighted product": (
        lambda r, w: (w * r * r).sum() + (r * (r * w)).sum() + (0.5 * r * r).sum(),
        lambda r, w: 2 * w + 0.5,
    ),
    "product of twins": (lambda r, w: ((r - 0 * w) * (r - 0 * w)).sum(), lambda r, w: 1),
    "dot": (lambda r, w: (flat := r.flatten()) @ flat, lambda r, w: 1),
    "norm": (lambda r, w: r.norm() ** 2 + torch.linalg.norm(r) ** 2, lambda r, w: 2),
    "norm of rows": (lambda r, w: (w[:, 0] * r.norm(dim=-1).square()).sum(), lambda r, w: w),
    "dist": (lambda r, w: torch.dist(r + w, w) ** 2, lambda r, w: 1),
    "matrix product": (lambda r, w: (r.view(-1, 1).T @ r.view(-1, 1)).sum(), lambda r, w: 1),
    "einsum": (lambda r, w: torch.einsum("ij,ij", r, r) + torch.einsum("ij,ij->i", r, r) @ w[:, 0], lambda r, w: 1 + w),
    "abs": (lambda r, w: r.abs().pow(2).sum(), lambda r, w: 1),
    "stack": (lambda r, w: torch.stack([c.square().sum() for c in r.T]) @ w[:2, 0], lambda r, w: w[:2, 0]),
    "dict": (lambda r, w: sum({"a": r[:5].square().sum(), "b": r[5:].square().sum()}.values()), lambda r, w: 1),
    "cat": (lambda r, w: torch.cat(r.unbind(1)).square().sum(), lambda r, w: 1),
    "buffer": (sum_in_buffer, lambda r, w: torch.tensor([2.0, 3.0])),
    "mask": (lambda r, w: r.square()[w[:, 0] > 0.5].sum(), lambda r, w: (w > 0.5) * 1.0),
    "weights with a graph": (lambda r, w: (w.clone().requires_grad_().exp() * r**2).sum(), lambda r, w: w.exp()),
    "vecdot": (
        lambda r, w: torch.linalg.vecdot(r, r).sum() + torch.vdot(r[:, 0], r[:, 0]),
        lambda r, w: torch.tensor([2.0, 1]),
    ),
    "tensor exponent": (lambda r, w: (r ** torch.tensor(2.0)).sum(), lambda r, w: 1),
    "index_add": (lambda r, w: torch.zeros(3, 2).index_add(0, torch.arange(12) % 3, r**2).sum(), lambda r, w: 1),
    "take": (lambda r, w: r.square().take(torch.arange(0, 24, 2)).sum(), lambda r, w: torch.tensor([1.0, 0])),
    "tril": (lambda r, w: r.square().tril().sum(), lambda r, w: torch.ones(12, 2).tril()),
    "lerp": (lambda r, w: torch.lerp(r**2, 3 * r**2, w).sum(), lambda r, w: 1 + 2 * w),
    "nan_to_num": (lambda r, w: r.square().nan_to_num().sum(), lambda r, w: 1),
    "builtin sum": (lambda r, w: sum(r.flatten() ** 2), lambda r, w: 1),
    "root": (lambda r, w: r.square().sum().sqrt() + r.norm(), lambda r, w: 1 / r.norm()),
    "log": (lambda r, w: r.square().sum().log(), lambda r, w: r.norm() ** -2),
}


@pytest.mark.parametrize(("loss", "weights"), FORMS.values(), ids=FORMS)
def test_sum_of_squares_is_recognized(loss, weights):
    model, x, w = build_mlp(3, 5, 2), torch.randn(12, 3), torch.rand(12, 1)
    root = weights(model(x).detach(), w) ** 0.5
    assert_matches_dense_jacobian(model.parameters(), lambda: loss(model(x), w), lambda: [root * model(x)])


def compute_burgers_residual(model, x):
    u = model(x)
    u_x, u_t = compute_partials(u[:, 0], x)
    return u_t + u[:, 0] * u_x - 0.1 * compute_partials(u_x, x)[0]


def compute_third_order_residuals(model, x):
    u, v = model(x).unbind(1)
    return [
        compute_partials(compute_partials(compute_partials(u, x)[0], x)[0], x)[1] + v,
        compute_partials(v, x)[0] * u,
    ]


def compute_sliced_residuals(model, x):
    return [compute_burgers_residual(model, x)[9:], model(x)[:4] - 1, compute_partials(model(x)[:, 1], x)[0][4:9]]


def compute_periodic_residuals(model, x):
    u = model(x)
    u_x = compute_partials(u[:, 0], x)[0]
    return [u[:12] - u[12:], u_x[:12] - u_x[12:]]


RESIDUALS = {
    "second derivatives": lambda model, x: [compute_burgers_residual(model, x)],
    "third derivatives": compute_third_order_residuals,
    "slices of one batch": compute_sliced_residuals,
    "periodic": compute_periodic_residuals,
    "shuffled": lambda model, x: [model(x)[torch.arange(24) * 7 % 24][:20]],
    "two batches": lambda model, x: [model(x) - model(-x)],
    "leading dimensions": lambda model, x: [model(x.view(2, 3, 4, 2))],
    "strided leading dimensions": lambda model, x: [model(x.view(6, 4, 2).transpose(0, 1))],
    "mean over a sequence": lambda model, x: [model(x.view(12, 2, 2)).mean(1)],
    "weights on the left": lambda model, x: [(model[2].weight @ (model[0].weight @ x.T).tanh()).T[:, :2]],
    "by hand": lambda model, x: [((x @ model[0].weight.T + model[0].bias).sin() * model[2].bias) @ model[4].weight[0]],
    "tied": lambda model, x: [model[4](model[2](model[:4](x)).tanh())],
}


@pytest.mark.parametrize("residuals", RESIDUALS.values(), ids=RESIDUALS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_linear_layers_are_factored(residuals, dtype):
    model, x = build_mlp(2, 12, 12, 2).to(dtype), torch.randn(24, 2, dtype=dtype, requires_grad=True)
    assert_matches_dense_jacobian(
        model.parameters(),
        lambda: sum(r.square().sum() for r in residuals(model, x)),
        lambda: residuals(model, x),
        tolerance=1e3 * torch.finfo(dtype).eps,
    )


def build_partly_frozen_mlp():
    model = build_mlp(3, 5, 5, 2)
    model[2].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Conv1d(2, 3, 3, stride=2, padding=2, dilation=2), (2, 9)),
        (lambda: nn.Conv2d(2, 3, (2, 3), stride=(1, 2), padding=(1, 0)), (2, 4, 5)),
        (lambda: nn.Conv2d(1, 2, 3, padding=1, padding_mode="circular", bias=False), (1, 4, 4)),
        (lambda: nn.Conv2d(4, 9, 3), (4, 3, 4)),
        (lambda: nn.Conv3d(1, 2, 2), (1, 3, 3, 3)),
        (lambda: nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6)), (2, 3)),
        (build_partly_frozen_mlp, (3,)),
    ],
)
def test_convolutions_and_normalization_are_factored(build, shape):
    layer, x = build(), torch.randn(20, *shape)
    model = nn.Sequential(layer, nn.Tanh(), nn.Flatten(), nn.Linear(layer(x)[0].numel(), 2))
    assert_matches_dense_jacobian(model.parameters(), lambda: model(x).square().sum(), lambda: [model(x)])


def test_weight_decay_takes_no_rows_and_no_passes():
    model, x, target = build_mlp(3, 5, 1), torch.randn(30, 3), torch.randn(26)
    params = list(model.parameters())
    nn.init.zeros_(params[1])

    def loss():
        decay = sum(p.square().sum() + 3 * p.norm() ** 2 for p in params)
        return model(x).square().sum() + decay + (nn.utils.parameters_to_vector(params) - target).square().sum()

    assert_matches_dense_jacobian(
        params, loss, lambda: [model(x), 2 * concatenate_flat(params), concatenate_flat(params) - target]
    )
    assert build_jacobian(params, lambda: loss().backward()).get_jacobian().residual_count == 30


def test_parameters_outside_the_layers_get_their_columns():
    model, x = build_mlp(2, 8, 2), torch.randn(30, 2, requires_grad=True)
    rates, factor, unused = (torch.randn(size, requires_grad=True) for size in (3, (), 2))

    def residuals():
        return [factor * compute_burgers_residual(model, x) + (rates[0] * x[:, 0]).sin() * rates[1:].prod()]

    assert_matches_dense_jacobian(
        [rates, *model.parameters(), factor, unused], lambda: residuals()[0].square().sum(), residuals
    )


def test_chunks_and_every_way_to_call_backward_add_up():
    model, x = build_mlp(3, 5, 1), torch.randn(30, 3)

    def closure():
        first, second, third = (model(chunk).square() for chunk in x.split([7, 11, 12]))
        first.sum().backward(inputs=list(model.parameters()))
        second.backward(torch.ones_like(second))
        torch.autograd.backward([third.sum() / 4, third.sum()], [None, torch.tensor(0.75)])

    assert_matches_dense_jacobian(
        model.parameters(), lambda: model(x).square().sum(), lambda: [model(x)], closure=closure
    )


def simulate_states(rates, steps):
    state, states = torch.ones(2), []
    for _ in range(steps):
        states.append(state := state + 0.1 * rates[:2] * state.flip(0).sin() + 0.1 * rates[2])
    return states


@pytest.mark.parametrize(
    "loss", [lambda states: torch.stack(states).square().sum(), lambda states: sum(s.square().sum() for s in states)]
)
def test_a_simulation_with_few_parameters_takes_one_pass_for_each(loss):
    rates = torch.randn(3, requires_grad=True)
    assert_matches_dense_jacobian(
        [rates], lambda: loss(simulate_states(rates, 20)), lambda: simulate_states(rates, 20), "columns"
    )
    assert len(build_jacobian([rates], lambda: loss(simulate_states(rates, 20)).backward()).get_jacobian().blocks) == 1


def test_a_square_that_is_used_many_times_is_read_once():
    model, x = build_mlp(3, 5, 2), torch.randn(12, 3)

    def loss():
        squares = model(x).square()
        for _ in range(60):
            squares = (squares + squares.flip(0)) / 2
        return squares[:, 0].sum() + squares[:, 1].sum()

    assert_matches_dense_jacobian(model.parameters(), loss, lambda: [model(x)])
    assert build_jacobian(list(model.parameters()), lambda: loss().backward()).get_jacobian().residual_count == 24


class OnceDifferentiable(torch.autograd.Function):
    """Its backward pass has no graph, so columns by a second pass would lack it, silently."""

    @staticmethod
    def forward(ctx, value):
        return 2 * value

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient.detach()


MIXING = {
    "batch norm": lambda model, x: F.batch_norm(model(x), None, None, training=True) + model(x),
    "stencil": lambda model, x: model(x)[:, 0].diff(n=2),
    "outer product": lambda model, x: model(x[:5]) @ model(x[5:14]).T,
    "custom function": lambda model, x: (
        x[:, :1] * OnceDifferentiable.apply(model[0].weight.flatten().cumsum(0)[-1] * x[:, 1:])
        + x[:, :1] * model[0].weight.sum()
    ),
    "complex": lambda model, x: torch.fft.rfft(model(x), dim=0),
}


@pytest.mark.parametrize("strategy", [None, "rows", "columns", "operator"])
@pytest.mark.parametrize("name", MIXING)
def test_residuals_that_mix_samples_are_read_by_products(name, strategy):
    model, x, residual = build_mlp(2, 5, 2), torch.randn(40, 2), MIXING[name]
    arguments = model.parameters(), lambda: residual(model, x).abs().square().sum(), lambda: [residual(model, x)]
    if name == "custom function" and strategy in ("columns", "operator"):
        with pytest.raises(UnsupportedLossError, match="no second derivative"):
            assert_matches_dense_jacobian(*arguments, strategy)
    else:
        assert_matches_dense_jacobian(*arguments, strategy)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [({"max_passes": 4}, r"parameter 3 of shape \(2,\).*backward passes"), ({"memory_budget": 1000}, "memory_budget")],
)
def test_a_jacobian_beyond_a_limit_is_refused(limit, cause):
    model, x = build_mlp(2, 5, 2), torch.randn(400, 2)
    with pytest.raises(UnsupportedLossError, match=cause):
        build_jacobian(list(model.parameters()), lambda: model(x)[:, 0].diff().square().sum().backward(), **limit)


class Apply(nn.Module):
    """Computes `function(x, *parameters)`, with random parameters of the given shapes."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function, self.values = function, nn.ParameterList(torch.randn(shape) / 3 for shape in shapes)

    def forward(self, x):
        return self.function(x, *self.values)


def compute_chebyshev_layer(x, coefficients):
    basis = torch.cos(x.tanh().acos()[..., None] * torch.arange(coefficients.shape[2]))
    return torch.einsum("bid,iod->bo", basis, coefficients)


def apply_to_images(layer, *shape):
    return nn.Sequential(nn.Unflatten(1, shape), layer, nn.Flatten(), nn.Tanh(), nn.LazyLinear(20))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, sign, x, scale):
        ctx.save_for_backward(x, scale)
        ctx.sign = sign
        return sign * x * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return None, ctx.sign * gradient * scale, ctx.sign * (gradient * x).sum(0)


# Each maps 20 features to 20.
HIDDEN_LAYERS = {
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(20, 20)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(20, 20)).eval(),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(20, 20), orthogonal_map="cayley"),
    "pruned": lambda: prune.random_unstructured(nn.Linear(20, 20), "weight", 0.5),
    "factorized": lambda: Apply(lambda x, scale, weight: F.linear(x, scale.exp() * weight), (20, 1), (20, 20)),
    "low rank sum": lambda: Apply(lambda x, w, a, b: x @ (w + a @ b) + x @ w, (20, 20), (20, 2), (2, 20)),
    "flat vector": lambda: Apply(lambda x, flat: x @ flat[:400].view(20, 20) + flat[400:], (420,)),
    "slopes": lambda: Apply(lambda x, slope, shift: (10 * slope * x - shift).sin() / (2 + slope), (20,), (1, 20)),
    "gate": lambda: Apply(lambda x, gate: gate * x.sin() + (1 - gate) * x + torch.lerp(x, x**2, gate), (1,)),
    "einsum": lambda: Apply(partial(torch.einsum, "bi,oi->bo"), (20, 20)),
    "block diagonal": lambda: Apply(
        lambda x, w: torch.einsum("bgi,gio->bgo", x.view(-1, 4, 5), w).flatten(1), (4, 5, 5)
    ),
    "chebyshev": lambda: Apply(compute_chebyshev_layer, (20, 20, 3)),
    "layer_norm": lambda: nn.LayerNorm(20),
    "rms_norm": lambda: nn.RMSNorm(20),
    "group_norm": lambda: apply_to_images(nn.GroupNorm(2, 4), 4, 5),
    "batch_norm": lambda: nn.BatchNorm1d(20).eval(),
    "custom function": lambda: Apply(partial(Scale.apply, -1), (20,)),
    "prelu": lambda: nn.PReLU(20),
    "convolution": lambda: apply_to_images(nn.Conv1d(2, 3, 3, stride=2), 2, 10),
    "wide convolution": lambda: apply_to_images(nn.Conv1d(5, 12, 3), 5, 4),
    "grouped": lambda: apply_to_images(nn.Conv1d(4, 6, 2, groups=2, padding=1), 4, 5),
    "transposed": lambda: apply_to_images(nn.ConvTranspose2d(2, 4, 2, 2, 1, output_padding=1, groups=2), 2, 2, 5),
}


@pytest.mark.parametrize("order", [0, 2])
@pytest.mark.parametrize("build", HIDDEN_LAYERS.values(), ids=HIDDEN_LAYERS)
def test_any_weight_and_layer_is_factored_under_derivatives(build, order):
    model = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), build(), nn.Tanh(), nn.Linear(20, 1))
    model(x := torch.randn(23, 2, requires_grad=True))

    def compute_residuals():
        return [compute_burgers_residual(model, x) if order else model(x)]

    assert_matches_dense_jacobian(model.parameters(), lambda: compute_residuals()[0].square().sum(), compute_residuals)


@pytest.mark.parametrize(
    "look_up",
    [F.embedding, partial(F.embedding, padding_idx=1), lambda i, table: table[i], lambda i, table: table[i, :]],
)
def test_rows_of_a_table_are_factored(look_up):
    table, model, indices = torch.randn(9, 5, requires_grad=True), build_mlp(10, 4, 1), torch.randint(9, (20, 2))

    def compute_residuals():
        return [model(look_up(indices, table).flatten(1))]

    assert_matches_dense_jacobian(
        [table, *model.parameters()], lambda: compute_residuals()[0].square().sum(), compute_residuals
    )


def compute_nested_jvp(model, x):
    direction = torch.eye(2)[0].expand_as(x)
    return jvp(lambda z: jvp(model, (z,), (direction,))[1], (x,), (direction,))[1]


class Labelled(torch.Tensor):
    pass


DERIVATIVES = {
    "nested jvp": compute_nested_jvp,
    "jacfwd": lambda model, x: vmap(jacfwd(model))(x)[:, 0],
    "hessian": lambda model, x: vmap(hessian(model))(x)[:, 0].diagonal(dim1=1, dim2=2).sum(1),
    "jacfwd of grad": lambda model, x: vmap(jacfwd(grad(lambda z: model(z)[0])))(x)[:, 0, 1],
    "jacrev of jacrev": lambda model, x: vmap(jacrev(jacrev(model)))(x)[:, 0, 0, 0],
    "jacfwd of jacfwd": lambda model, x: vmap(jacfwd(jacfwd(model)))(x)[:, 0, 0, 0],
    "tensor subclass": lambda model, x: compute_burgers_residual(model, x.as_subclass(Labelled).requires_grad_()),
    "shared sample": lambda model, x: model(x) - model(x[:1] + 1),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is not supported")  # from torch's jvp decompositions
@pytest.mark.parametrize("differentiate", DERIVATIVES.values(), ids=DERIVATIVES)
def test_derivatives_in_any_mode_are_factored(differentiate):
    model, x = build_mlp(2, 20, 20, 1), torch.randn(23, 2)
    assert_matches_dense_jacobian(
        model.parameters(), lambda: differentiate(model, x).square().sum(), lambda: [differentiate(model, x)]
    )


def test_networks_stacked_under_vmap_are_read():
    model, x = build_mlp(2, 6, 6, 1), torch.randn(70, 2)
    weights = torch.func.stack_module_state([build_mlp(2, 6, 6, 1) for _ in range(4)])[0]
    predict = partial(vmap(lambda own: functional_call(model, own, x)), weights)
    assert_matches_dense_jacobian(
        weights.values(), lambda: predict().square().sum(), lambda: [predict()], strategy=None
    )


def compute_huber_weights(r):
    return 0.5 * (0.1 / r.abs()).clamp(max=1)


# The loss, and ρ′(r)/2r.
ROBUST_LOSSES = {
    "huber": (lambda r: F.huber_loss(r, 0 * r.detach(), "sum", delta=0.1), compute_huber_weights),
    "smooth_l1": (lambda r: 0.1 * 40 * F.smooth_l1_loss(r + 1, torch.ones_like(r), beta=0.1), compute_huber_weights),
    "huber by where": (lambda r: torch.where(r.abs() < 0.1, r**2 / 2, 0.1 * r.abs()).sum(), compute_huber_weights),
    "log-cosh": (lambda r: r.cosh().log().sum(), lambda r: r.tanh() / (2 * r)),
    "log-cosh by softplus": (lambda r: (r + F.softplus(-2 * r)).sum(), lambda r: r.tanh() / (2 * r)),
    "log-cosh by abs": (lambda r: (r.abs() + (-2 * r.abs()).exp().log1p()).sum(), lambda r: r.tanh() / (2 * r)),
    "log-cosh by logaddexp": (lambda r: torch.logaddexp(r, -r).sum(), lambda r: r.tanh() / (2 * r)),
    "pseudo-huber by hypot": (lambda r: r.hypot(torch.ones_like(r)).sum(), lambda r: (1 + r**2).rsqrt() / 2),
    "cauchy": (lambda r: (r**2).log1p().sum(), lambda r: 1 / (1 + r**2)),
    "welsch": (lambda r: (1 - (-(r**2)).exp()).sum(), lambda r: (-(r**2)).exp()),
    "geman-mcclure": (lambda r: (r**2 / (1 + r**2)).sum(), lambda r: (1 + r**2) ** -2),
    "fourth power": (lambda r: r.pow(4).sum(), lambda r: 2 * r**2),
}


@pytest.mark.parametrize(("loss", "compute_weights"), ROBUST_LOSSES.values(), ids=ROBUST_LOSSES)
def test_a_robust_loss_reweights_its_residuals(loss, compute_weights):
    model, x = build_mlp(3, 12, 1), torch.randn(40, 3)
    target = model(x).detach() + torch.linspace(-0.3, 0.3, 40)[:, None]
    sqrt_weights = compute_weights(model(x).detach() - target).sqrt()
    assert_matches_dense_jacobian(
        model.parameters(), lambda: loss(model(x) - target), lambda: [sqrt_weights * (model(x) - target)]
    )


@pytest.mark.parametrize(
    "compute_other_term",
    [
        lambda model, r: (torch.linspace(-1, 1, 40) * r[:, 0]).sum(),
        lambda model, r: sum(param.abs().sum() for param in model.parameters()),
        lambda model, r: F.cross_entropy(r, torch.zeros(40, dtype=torch.long)),
    ],
    ids=["multipliers", "l1 penalty", "cross-entropy"],
)
def test_other_terms_add_their_gradient_only(compute_other_term):
    model, x = build_mlp(3, 12, 2), torch.randn(40, 3)

    def compute_loss():
        return (r := model(x)).square().sum() + compute_other_term(model, r)

    assert assert_matches_dense_jacobian(
        model.parameters(), compute_loss, lambda: [model(x)]
    ).estimator.summary.is_inexact


def test_sample_indices_exceed_the_precision_of_float32():
    model, x = build_mlp(1, 3, 1).float(), torch.randn(20_000, 1, dtype=torch.float32)
    order, params = torch.randperm(len(x)), list(model.parameters())
    shuffled, plain = (
        build_jacobian(params, lambda f=f: f().square().sum().backward(), "layers").get_jacobian().to_dense(x)
        for f in (lambda: model(x)[order], lambda: model(x[order]))
    )
    torch.testing.assert_close(shuffled, plain)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda r: F.cross_entropy(r, torch.zeros(12, dtype=torch.long)), "NllLoss"),
        (lambda r: r.square().sum() + r.abs().sum(), "Abs"),
        (lambda r: r.pow(4).sum(), "Pow"),
        (lambda r: (r[:, 0] * r[:, 1]).sum(), "Mul"),
        (lambda r: r[0].square().sum() - r[1].square().sum(), "negative"),
        (lambda r: r.square().sum() / r[0].square().sum(), "Div"),
        (lambda r: (r - r.detach()).sqrt().square().add(r).square().sum(), "not finite"),
    ],
)
def test_any_other_loss_of_few_parameters_is_refused_with_the_cause(loss, cause):
    model, x = build_mlp(3, 5, 2), torch.randn(12, 3)
    with pytest.raises(UnsupportedLossError, match=cause):
        build_jacobian(list(model.parameters()), lambda: loss(model(x)).backward())
