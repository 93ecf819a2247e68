"""The examples, against the real packages."""

import os
import pickle

import numpy as np
import pytest
import torch

import secant
from tests.helpers import Task

os.environ["DDE_BACKEND"] = "pytorch"
# The frameworks warn of their own deprecations, of idle cores and of absent GPUs.
pytestmark = pytest.mark.filterwarnings("ignore")


def run_plain_loop(optimizer, steps):
    torch.manual_seed(0)
    x = torch.linspace(-1, 1, 128)[:, None]
    model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    task = Task(model.parameters(), lambda: (model(x) - torch.sin(3 * x)).square().mean())
    task.train(optimizer(task.params), steps)
    return task.compute_value()


@pytest.fixture
def lightning():
    from examples import with_lightning

    return lambda *args, **options: with_lightning.train(*args, enable_progress_bar=False, **options)


@pytest.mark.parametrize("optimizer", [secant.QuasiNewton, secant.LSR1N, secant.OnlineQuasiNewton, secant.OLNAQ])
def test_lightning_matches_plain_loop_after_resume(lightning, optimizer, tmp_path):
    lightning(optimizer, epochs=15)[0].save_checkpoint(tmp_path / "run.ckpt")
    assert lightning(optimizer, epochs=30, checkpoint=tmp_path / "run.ckpt")[1] == run_plain_loop(optimizer, 30)


def test_lightning_trains_on_batches_and_in_bf16(lightning):
    assert lightning(secant.OnlineQuasiNewton, batch_size=32, epochs=60)[1] < 2e-3
    assert lightning(epochs=60, precision="bf16-mixed")[1] < 2e-3


@pytest.mark.parametrize("optimizer", [secant.QuasiNewton, secant.Auto, secant.OLSR1N])
def test_lightning_logs_one_evaluation_per_step(lightning, optimizer, monkeypatch):
    from examples.with_lightning import Regression

    compute_loss, step_losses, rows = Regression.training_step, [], []

    def run_training_step(module, batch):
        loss = compute_loss(module, batch)
        if module.trainer.training:
            step_losses.append(loss.item())
            module.log("loss", logged := loss.clone(), on_step=True, on_epoch=True)
            logged += 1
        return loss

    def record_metrics(module):
        metrics, report = module.trainer.callback_metrics, module.trainer.optimizers[0].report
        expected = step_losses[0] if optimizer is secant.OLSR1N else report.loss
        rows.append((metrics["loss_step"].item(), metrics["loss_epoch"].item(), expected))
        step_losses.clear()

    monkeypatch.setattr(Regression, "training_step", run_training_step)
    monkeypatch.setattr(Regression, "on_train_epoch_end", record_metrics)
    trainer, _ = lightning(optimizer, epochs=40)
    step_values, epoch_values, expected = np.array(rows).T
    np.testing.assert_allclose(step_values, expected, rtol=1e-5)
    np.testing.assert_allclose(epoch_values, expected, rtol=1e-5)
    assert "log" not in vars(trainer.lightning_module)


def test_lightning_clipping_accumulation_and_loss_scaling_raise(lightning):
    from lightning.pytorch.plugins import MixedPrecision

    for settings, remedy in [
        ({"gradient_clip_val": 1.0}, "Remove the clipping"),
        ({"accumulate_grad_batches": 2, "batch_size": 32}, "accumulate_grad_batches=1"),
        ({"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 8.0))}, "use bf16"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            lightning(**settings)


def test_skorch_searches_a_grid_and_pickles():
    from examples import with_skorch

    grid_search, (x, y) = with_skorch.run_grid_search(), with_skorch.generate_data()
    assert (grid_search.best_params_["neuralnetregressor__module__width"], grid_search.best_score_ > 0.998) == (
        16,
        True,
    )
    nets = [grid_search.best_estimator_[-1], pickle.loads(pickle.dumps(grid_search.best_estimator_[-1]))]
    scaled = grid_search.best_estimator_[0].transform(x)
    original, copy = (net.partial_fit(scaled, y, epochs=10).history[-1, "train_loss"] for net in nets)
    assert original == copy < nets[0].history[-11, "train_loss"]


@pytest.mark.parametrize("optimizer", [secant.QuasiNewton, secant.LSR1N, secant.OnlineQuasiNewton, secant.OLSR1N])
def test_skorch_default_lr_trains_like_secant_default(optimizer):
    from examples import with_skorch

    x, y = with_skorch.generate_data()
    errors = []
    for settings in ({}, {"lr": 1.0}):
        torch.manual_seed(0)
        net = with_skorch.build_regressor(optimizer=optimizer, **settings).fit(x / 50 - 1, y)
        errors.append(((net.predict(x / 50 - 1) - y) ** 2).mean())
    assert errors[0] < 10 * errors[1]


@pytest.mark.parametrize("optimizer", [secant.QuasiNewton, secant.LSR1N, secant.Auto])
@pytest.mark.parametrize("max_iter", [1, 3])
def test_skorch_records_the_accepted_loss_and_predictions(optimizer, max_iter):
    from skorch.callbacks import EpochScoring

    from examples import with_skorch

    x, y = with_skorch.generate_data()
    callbacks = [
        EpochScoring("neg_mean_squared_error", on_train=True, name="score"),
        EpochScoring(lambda net, *_: net.optimizer_.report.loss, on_train=True, name="accepted"),
    ]
    net = with_skorch.build_regressor(
        optimizer=optimizer, optimizer__max_iter=max_iter, iterator_train__shuffle=True, callbacks=callbacks
    )
    losses, scores, expected = np.array(net.fit(x / 50 - 1, y).history[:, ["train_loss", "score", "accepted"]]).T
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
    np.testing.assert_allclose(-scores, expected, rtol=1e-3)


def test_skorch_clipping_raises():
    from skorch.callbacks import GradientNormClipping

    from examples import with_skorch

    with pytest.raises(ValueError, match="Remove the clipping"):
        with_skorch.build_regressor(callbacks=[GradientNormClipping(1.0)]).fit(*with_skorch.generate_data())


@pytest.fixture
def accelerate():
    from accelerate.state import AcceleratorState, GradientState

    from examples import with_accelerate

    yield with_accelerate
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_accelerate_matches_plain_loop(accelerate):
    assert accelerate.train(30, cpu=True) == run_plain_loop(secant.QuasiNewton, 30)


def test_accelerate_accumulation_raises(accelerate):
    with pytest.raises(ValueError, match="gradient_accumulation_steps=1"):
        accelerate.train(cpu=True, gradient_accumulation_steps=2)


def test_accelerate_loss_scaling_raises(accelerate):
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1)
    accelerator.scaler = torch.amp.GradScaler("cpu")  # as mixed_precision="fp16" sets on a GPU
    optimizer = accelerator.prepare(secant.QuasiNewton(model.parameters()))

    def closure():
        accelerator.backward(loss := model(torch.ones(1)).square().sum())
        return loss

    closure()
    with pytest.raises(ValueError, match="use bf16"):
        optimizer.step(closure)


@pytest.fixture
def deepxde():
    from examples import with_deepxde

    return with_deepxde


def test_fit_deepxde_trains_external_variables_and_resamples(deepxde, tmp_path):
    (model, coefficient), log = deepxde.build(), tmp_path / "values.txt"
    initial_points, callbacks = model.data.train_x, [deepxde.dde.callbacks.VariableValue(coefficient, 5, log)]
    result = secant.fit_deepxde(model, target_loss=1e-5, callbacks=callbacks, display_every=20, progress=False)
    callbacks[0].file.close()
    assert (result.status, coefficient.item()) == ("target_loss", pytest.approx(2, abs=0.02))
    assert (model.data.train_x != initial_points).any()
    assert model.losshistory.steps == [0, *range(20, result.iterations + 1, 20), result.iterations]
    assert sum(model.train_state.loss_train) == pytest.approx(result.loss, rel=1e-2)
    assert float(log.read_text().split()[-1].strip("[]")) == pytest.approx(2, abs=0.02)


def test_fit_deepxde_keeps_points_and_frozen_layers(deepxde):
    model, _ = deepxde.build()
    initial_points, frozen = model.data.train_x, model.net.linears[0].weight.requires_grad_(False)
    initial_weight = frozen.clone()
    secant.fit_deepxde(model, resample=False, max_iter=5, display_every=2, progress=False)
    assert model.data.train_x is initial_points
    assert torch.equal(frozen, initial_weight)
    with pytest.raises(ValueError, match=r"model\.compile"):
        secant.fit_deepxde(deepxde.dde.Model(model.data, model.net))


def test_fit_deepxde_keeps_anchors_and_frozen_variable(deepxde):
    model, coefficient = deepxde.build()
    coefficient.requires_grad_(False)
    secant.fit_deepxde(model, optimizer="OnlineQuasiNewton", max_iter=2, progress=False)
    model.data.replace_with_anchors(model.data.train_x_all[:9])
    anchor_points, extra = model.data.train_x, torch.ones(2, requires_grad=True)
    result = secant.fit_deepxde(model, extra_params=extra, callbacks=None, max_iter=2, progress=False)
    assert model.data.train_x is anchor_points
    assert (coefficient.item(), result.optimizer.get_parameters()[-1] is extra) == (1, True)
    with pytest.raises(ValueError, match="a function goes to callback"):
        secant.fit_deepxde(model, callbacks=[print])


def test_deepxde_counts_each_step_of_a_resumed_run_once(deepxde, tmp_path):
    class Rows(list):
        __call__ = list.append

    (model, _), (new_model, _), rows = deepxde.build(), deepxde.build(), Rows()
    for each, steps in [(model, 3), (model, 5), (new_model, 8)]:
        secant.fit_deepxde(each, max_iter=steps, callback=rows, checkpoint=tmp_path / "run.pt", progress=False)
        assert each.train_state.step == steps == len(rows)
    secant.fit_deepxde(new_model, max_iter=2, progress=False)
    assert new_model.train_state.step == 10


def test_deepxde_train_fits_variables_stops_and_restores(deepxde, tmp_path):
    def build():
        return deepxde.build(lambda net: secant.QuasiNewton(net.parameters(), tolerance_grad=1e-3))

    (model, coefficient), (restored, _) = build(), build()
    _, state = model.train(iterations=5000, verbose=0)
    assert (state.step < 3000, coefficient.item()) == (True, pytest.approx(2, abs=0.05))
    assert state.metrics_test[0] < 0.03
    restored.restore(model.save(str(tmp_path / "model")))
    assert restored.opt.report == model.opt.report
    steps, resampler = state.step, deepxde.dde.callbacks.PDEPointResampler(period=50)
    assert model.train(iterations=60, callbacks=[resampler], verbose=0)[1].step == steps + 60


def compile_deepxde_model(dde, data, optimizer=lambda net: "L-BFGS", regularization=None, **options):
    model = dde.Model(data, dde.nn.FNN([1, 10, 1], "tanh", "Glorot normal", regularization=regularization))
    model.compile(optimizer(model.net), verbose=0, **options)
    return model


@pytest.mark.parametrize("optimizer", [secant.QuasiNewton, secant.Auto, secant.GaussNewton])
def test_deepxde_train_minimizes_the_l2_regularized_loss(deepxde, optimizer):
    dde, decay = deepxde.dde, 0.02
    data = dde.data.Function(dde.geometry.Interval(0, 2), np.sin, 20, 20)
    model = compile_deepxde_model(dde, data, lambda net: "adam", ["l2", decay], lr=1e-3)
    model.compile(optimizer(model.net.parameters()), verbose=0)
    model.train(150, verbose=0)
    weights = list(model.net.parameters())
    loss = model.outputs_losses_train(data.train_x, data.train_y, None)[1].sum()
    gradient, position = map(torch.nn.utils.parameters_to_vector, (torch.autograd.grad(loss, weights), weights))
    assert (gradient + decay * position).norm() < 0.1 * decay * position.norm()


@pytest.mark.parametrize("monitor", ["loss_train", "loss_test"])
def test_deepxde_early_stopping_waits_for_the_loss_to_stagnate(deepxde, monitor):
    def train(**options):
        early_stopping = deepxde.dde.callbacks.EarlyStopping(patience=30, monitor=monitor, **options)
        return secant.fit_deepxde(deepxde.build()[0], callbacks=early_stopping, target_loss=1e-4, progress=False)

    assert (train().status, train(min_delta=1e6).status) == ("target_loss", "callback")


def test_deepxde_callbacks_read_the_current_losses(deepxde, tmp_path):
    dde, (model, _), losses = deepxde.dde, deepxde.build(), []

    class Recorder(dde.callbacks.Callback):
        def on_epoch_end(self):
            losses.append(sum(self.model.train_state.loss_train))

    model_checkpoint = dde.callbacks.ModelCheckpoint(str(tmp_path / "model"), save_better_only=True, period=10)
    options = {"optimizer": "QuasiNewton", "resample": False, "max_iter": 20, "progress": False}
    result = secant.fit_deepxde(model, callbacks=[Recorder(), model_checkpoint], **options)
    assert losses == pytest.approx(result.history["loss"][1:], rel=1e-4)
    assert (model_checkpoint.best, model.losshistory.steps) == (pytest.approx(result.loss, rel=1e-4), [0, 20])


@pytest.mark.parametrize(
    ("source", "is_resampled"),
    [
        ("function", True),
        ("auxiliary_function", True),
        ("table", False),
        ("small_table", False),
        ("auxiliary_table", False),
        ("trainable_table", False),
    ],
)
def test_deepxde_resamples_only_if_no_data_are_tabulated_on_the_points(deepxde, source, is_resampled):
    dde, geometry = deepxde.dde, deepxde.dde.geometry.Interval(0, 1)
    table = torch.linspace(1, 2, 34)[:, None]  # 2 rows for the boundary condition, and 32 for the PDE
    field = torch.ones(34, 1, requires_grad=True)

    def compute_residual(x, u, auxiliary):
        terms = {"function": x.exp(), "table": table, "small_table": 1 + table / 100, "trainable_table": field}
        return dde.grad.hessian(u, x) + terms.get(source, auxiliary)

    def get_auxiliary(x):
        return table.numpy() if source == "auxiliary_table" else np.exp(x)

    boundary = dde.icbc.DirichletBC(geometry, lambda x: 0, lambda x, on_boundary: on_boundary)
    data = dde.data.PDE(geometry, compute_residual, boundary, 30, 2, auxiliary_var_function=get_auxiliary)
    model = compile_deepxde_model(dde, data, external_trainable_variables=field, loss_weights=[1, 100])
    for max_iter in (100, 1):  # the second call starts from a trained network
        points = data.train_x
        secant.fit_deepxde(model, max_iter=max_iter, progress=False)
        assert (data.train_x is not points) == is_resampled


def test_deepxde_stops_resampling_once_a_callback_tabulates_data(deepxde):
    dde, table, tabulated_points = deepxde.dde, torch.ones(30, 1), []
    data = dde.data.PDE(dde.geometry.Interval(0, 1), lambda x, u: u - table, [], 30)

    def fill_table(row):
        if row["iteration"] == 1:
            tabulated_points.append(data.train_x)
            table.copy_(torch.tensor(np.exp(data.train_x)))

    secant.fit_deepxde(compile_deepxde_model(dde, data), callback=fill_table, max_iter=80, progress=False)
    assert data.train_x is tabulated_points[0]
