import math

import pytest
import torch
from matplotlib import pyplot
from torch import nn

import secant
from tests.helpers import create_network_task, create_quadratic_task


def fit(task, loss_fn=None, **options):
    return secant.fit(getattr(task, "model", task.params), loss_fn or task.loss, **{"progress": False} | options)


def test_default_options_train_until_convergence(capsys):
    task = create_quadratic_task()
    result = secant.fit(task.params, task.loss)
    assert (result.status, type(result.optimizer)) == ("converged", secant.Auto)
    assert result.loss == task.compute_value() < 1e-25
    assert result.history["iteration"] == list(range(result.iterations + 1))
    assert "loss" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "status", "predicate"),
    [
        ({"max_iter": 7}, "max_iter", lambda r: r.iterations == 7),
        ({"max_iter": 7, "adam_steps": 20}, "max_iter", lambda r: r.iterations == 7),
        ({"max_seconds": 0}, "max_seconds", lambda r: r.iterations == 0),
        ({"target_loss": 1e-3}, "target_loss", lambda r: r.history["loss"][-2] > 1e-3 >= r.loss),
        ({"tolerance_grad": 1e-3}, "converged", lambda r: r.gradient_norm < 6e-3),
        ({"tolerance_change": 1e-4}, "stalled", lambda r: r.history["loss"][-2] - r.loss < 1e-4),
        ({"callback": lambda row: row["iteration"] == 4}, "callback", lambda r: r.iterations == 4),
        ({"callback": lambda row: torch.tensor(row["iteration"]) == 4}, "callback", lambda r: r.iterations == 4),
        ({"callback": lambda row: torch.ones(3), "max_iter": 3}, "max_iter", lambda r: r.iterations == 3),
    ],
)
def test_termination_status(options, status, predicate):
    task = create_network_task()
    result = fit(task, **options)
    assert (result.status, result.loss) == (status, task.compute_value())
    assert predicate(result)


@pytest.mark.parametrize("optimizer", ["QuasiNewton", secant.LSR1N, secant.LNAQ.as_published])
@pytest.mark.parametrize("budget", [1, 2, 5, 6, 7, 30])
def test_max_eval_includes_warm_up(optimizer, budget):
    task, calls = create_network_task(), []
    result = fit(task, lambda: (calls.append(1), task.loss())[1], optimizer=optimizer, max_eval=budget, adam_steps=4)
    assert len(calls) == result.evaluations == budget
    assert (result.status, result.loss) == ("max_eval", task.compute_value())


def test_warm_up_matches_torch_adam():
    task, reference = create_network_task(), create_network_task()
    adam = torch.optim.Adam(reference.params, lr=0.01)
    for _ in range(10):
        adam.zero_grad()
        adam.step(reference)
    result = fit(task, adam_steps=10, adam_lr=0.01, max_iter=60)
    assert result.history["loss"][10] == pytest.approx(
        reference.compute_value(), rel=1e-12
    )  # the operations differ in order
    assert reference.compute_value() > 30 * result.loss


def test_non_finite_loss_ends_warm_up():
    w = torch.tensor([0.3], requires_grad=True)
    secant.fit(w, lambda: (100 * w - w.log()).sum(), adam_steps=50, adam_lr=0.2, progress=False)
    assert w.item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("form", [lambda t: t, lambda t: t | {"loss": sum(t.values())}, lambda t: (sum(t.values()), t)])
@pytest.mark.parametrize("optimizer", ["QuasiNewton", "LSR1N"])
def test_terms_belong_to_accepted_point(form, optimizer):
    task = create_network_task()

    def compute_terms():
        return {"data": task.loss(), "decay": task.params[0].square().sum() / 1e4}

    def check_row(row):
        assert {name: row[name] for name in compute_terms()} == {
            name: term.item() for name, term in compute_terms().items()
        }
        assert row["loss"] == pytest.approx(row["data"] + row["decay"])

    result = fit(
        task, lambda: form(compute_terms()), optimizer=optimizer, callback=check_row, max_iter=40, adam_steps=3
    )
    assert result.terms["data"] == result.history["data"][-1] == task.compute_value()


def test_extra_params_are_trained():
    model, rate = nn.Linear(1, 1).double(), torch.tensor(0.0, dtype=torch.float64, requires_grad=True)
    t = torch.linspace(0, 1, 20, dtype=torch.float64)[:, None]
    secant.fit(
        model,
        lambda: (model((rate * t + t).exp()) - (3 * t).exp()).square().mean(),
        extra_params=[rate],
    )
    assert rate.item() == pytest.approx(2)


def test_early_stopping_restores_best_weights_and_buffers():
    task = create_network_task(extra=lambda: nn.BatchNorm1d(8))
    validation_losses, states = iter([5, 4, 1, 2, math.nan, 3]), []

    def validation():
        assert not task.model.training
        states.append({name: value.clone() for name, value in task.model.state_dict().items()})
        return next(validation_losses)

    result = fit(task, optimizer="QuasiNewton", validation=validation, validate_every=2, patience=3)
    assert (result.status, result.iterations, result.best_iteration) == ("early_stopping", 10, 4)
    assert result.loss == result.history["loss"][4]
    assert task.model.training
    torch.testing.assert_close(task.model.state_dict(), states[2], atol=0, rtol=0)


def test_last_weights_are_validated():
    task = create_network_task()
    assert fit(task, optimizer="QuasiNewton", validation=task.loss, max_iter=13).best_iteration == 13


def test_second_fit_continues_after_resampling_callback():
    task = create_network_task()

    def resample(row):
        if row["iteration"] % 10 == 0:
            task.x = 2 * torch.rand(200, 2, dtype=torch.float64) - 1

    first = fit(task, optimizer="QuasiNewton", callback=resample, max_iter=100, history_size=20)
    second = fit(task, optimizer=first.optimizer, max_iter=20)
    assert second.loss == task.compute_value() < second.history["loss"][0] < 1e-3
    assert first.optimizer.report.iterations == 120


def test_convergence_is_rechecked_after_callback():
    w, target = torch.zeros(1, dtype=torch.float64, requires_grad=True), [1.0]

    def move_target(row):
        target[0] = min(target[0] + 0.5, 5)

    result = secant.fit(w, lambda: (w - target[0]).square().sum(), callback=move_target, progress=False)
    assert (result.status, w.item()) == ("converged", pytest.approx(5))


def test_warm_up_ignores_cleared_gradients_and_early_stopping():
    task, reference = create_network_task(), create_network_task()
    options = {"adam_steps": 30, "adam_lr": 1.0, "max_iter": 33}
    cleared = fit(task, callback=lambda row: task.model.zero_grad(set_to_none=False), **options)
    validated = fit(reference, validation=lambda: 1.0, validate_every=1, patience=3, **options)
    assert cleared.history["loss"] == validated.history["loss"]
    assert "weights of iteration 0" in validated.reason


def test_backward_in_loss_fn_and_non_finite_parameter_raise():
    task = create_network_task()
    with pytest.raises(ValueError, match="Remove that call"):
        fit(task, task)
    task.params[1].data[0] = -math.inf
    with pytest.raises(ValueError, match="parameter is not finite"):
        fit(task)


def test_interrupt_leaves_last_accepted_weights():
    task, losses = create_network_task(), []

    def loss_fn():
        if len(losses) >= 9:
            raise KeyboardInterrupt
        return task.loss()

    with pytest.raises(KeyboardInterrupt):
        fit(task, loss_fn, callback=lambda row: losses.append(row["loss"]))
    assert task.compute_value() == losses[-1]


def test_history_plot(tmp_path):
    task = create_network_task()
    result = fit(task, lambda: {"data": task.loss()}, optimizer="QuasiNewton", validation=task.loss, max_iter=25)
    axes = result.plot(tmp_path / "history.png", x="seconds")
    assert {line.get_label(): len(line.get_xdata()) for line in axes.lines} == {"loss": 26, "data": 26, "validation": 4}
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")
    pyplot.close("all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_iter": -1}, "max_iter"),
        ({"max_seconds": "1"}, "max_seconds"),
        ({"optimizer": "Adam"}, "one of QuasiNewton"),
        ({"optimizer": torch.optim.LBFGS}, "one of Secant's"),
        ({"epochs": 3}, "epochs"),
        ({"data": []}, "own arguments are model, loss_fn, loader"),
        ({"extra_params": [torch.ones(1)]}, "requires_grad=True"),
        ({"loss_fn": lambda: torch.ones(3)}, r"shape \(3,\)"),
        ({"loss_fn": lambda: torch.ones(())}, "does not depend"),
        ({"loss_fn": lambda: {"seconds": torch.ones(())}}, "another name"),
        ({"loss_fn": lambda: (torch.ones(()), {"prediction": torch.ones(3)})}, "'prediction' must be one number"),
        ({"validation": lambda: None}, "one number"),
        ({"validation": lambda: math.nan}, "starting weights"),
    ],
)
def test_invalid_argument_raises_before_training(options, message):
    task = create_network_task()
    start = task.get_position()
    with pytest.raises((ValueError, TypeError), match=message):
        fit(task, **options)
    assert torch.equal(task.get_position(), start)


def test_layers_can_be_frozen_and_unfrozen_during_warm_up():
    task, observed = create_network_task(), []

    def callback(row):
        task.params[0].requires_grad_(not 3 <= row["iteration"] < 6)
        observed.append(task.params[0].detach().clone())

    fit(task, adam_steps=10, max_iter=12, callback=callback)
    assert [torch.equal(*observed[index : index + 2]) for index in range(1, 7)] == [
        False,
        True,
        True,
        True,
        False,
        False,
    ]


def test_optimizer_of_another_model_raises():
    with pytest.raises(ValueError, match="another model"):
        fit(create_network_task(), optimizer=secant.QuasiNewton(create_network_task().params))


def test_gauss_newton_step_spans_iterations_equal_to_its_cost():
    task, observed, validated = create_network_task(), [], []
    result = fit(
        task,
        max_iter=400,
        callback=lambda row: observed.append(row["iteration"]),
        validation=lambda: validated.append(task.compute_value()) or validated[-1],
    )
    steps, surcharge = result.optimizer.report.iterations, result.optimizer.surcharge
    assert observed == list(range(1, 401))
    assert steps < 390 < 400 <= steps + surcharge + 1 < 500
    assert len(set(validated)) >= len(validated) - 2  # the last weights may be validated twice
    assert fit(create_network_task(), max_eval=400).loss == result.loss


def test_gauss_newton_with_compile_raises():
    with pytest.raises(ValueError, match="requires compile=False"):
        fit(create_network_task(), optimizer="GaussNewton", compile=True)
