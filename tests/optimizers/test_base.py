"""The optimizers as `torch.optim.Optimizer`s: options, kinds of parameters and checkpoints."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import secant
from secant.linalg.rows import get_available_memory
from tests.helpers import (
    BY_NAME,
    Task,
    assert_resumes,
    create_network_task,
    create_quadratic_task,
    save_and_load,
    with_every_full_batch_method,
    with_representative_methods,
)


@with_every_full_batch_method
def test_arguments_of_torch_lbfgs_are_accepted(method):
    task = create_network_task(torch.float32)
    optimizer = method(task.params, 0.01, 20, 25, 1e-7, 1e-9, 50, "strong_wolfe")
    losses = [optimizer.step(lambda: (optimizer.zero_grad(), task())[1]).item() for _ in range(8)]
    assert losses[-1] < 1e-3
    assert 8 * 5 < optimizer.report.iterations <= 8 * 20


@with_every_full_batch_method
def test_lr_is_the_size_of_the_first_trial(method):
    task = create_quadratic_task()
    method(task.params, lr=0.25).step(task)
    assert (task.visited[1] - task.visited[0]).norm() == pytest.approx(0.25)


@with_representative_methods
def test_tolerances_end_the_step(method):
    task = create_quadratic_task()
    optimizer = method(task.params, max_iter=1000, tolerance_change=1e-3)
    coarse = optimizer.step(task).item()
    assert (optimizer.report.status, "tolerance_change" in optimizer.report.reason) == ("stalled", True)
    assert optimizer.step(task).item() < coarse
    optimizer.param_groups[0].update(tolerance_change=0, tolerance_grad=1e-6)
    optimizer.step(task)
    assert optimizer.report.status == "converged"
    assert "tolerance_grad" in optimizer.report.reason
    assert task.params[0].grad.abs().max() <= 1e-6


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": float("nan")},
        {"max_iter": 0},
        {"max_eval": 2.5},
        {"history_size": 0},
        {"tolerance_grad": "small"},
        {"line_search_fn": "wolfe"},
        {"momentum": 1},
        {"max_momentum": 2},
        {"damping": -1},
        {"initial_curvature": 0},
        {"memory": "disk"},
        {"memory": "pairs"},
        {"update": "dfp"},
        {"memory_budget": 0},
        {"retry": "no"},
        {"betas": (0.9, 0.99)},
    ],
    ids=str,
)
def test_invalid_option_raises_with_its_name(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        secant.QuasiNewton(create_quadratic_task().params, **options)


def test_unsupported_configuration_raises_at_construction():
    first, second = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match="QuasiNewton lets you choose"):
        secant.LSR1([first], update="bfgs")
    with pytest.raises(ValueError, match="history_size must be the same"):
        secant.LSR1([{"params": [first]}, {"params": [second], "history_size": 3}])
    with pytest.raises(ValueError, match="float32 or float64"):
        secant.LSR1(nn.Linear(2, 2).half().parameters())
    with pytest.raises(ValueError, match="Nothing to train"):
        secant.LSR1([torch.ones(2)])
    large = [torch.zeros(2_000_000, requires_grad=True)]
    with pytest.raises(MemoryError, match=r"dense matrix .* limited-memory"):
        secant.BFGS(large)
    with pytest.raises(MemoryError, match="history_size"):
        secant.LBFGS(large, history_size=10**6)


@pytest.mark.parametrize("method", [method for method in BY_NAME.values() if hasattr(method, "as_published")])
def test_published_checkpoint_resumes_bit_for_bit(method):
    assert_resumes(method.as_published, 17)


def test_incompatible_checkpoint_raises_and_changes_nothing():
    task = create_network_task()
    optimizer = secant.LSR1(task.params)
    assert optimizer.state
    task.train(optimizer, 5)
    newer_checkpoint, report = optimizer.state_dict(), optimizer.report
    newer_checkpoint["state"][0]["format_version"] += 1
    for checkpoint, message in [
        (secant.LSR1N(task.params).state_dict(), "from LSR1N"),
        (secant.LSR1(create_network_task(width=9).params).state_dict(), "another model"),
        (torch.optim.Adam(task.params).state_dict(), "not from a Secant optimizer"),
        (task.model.state_dict(), "not an optimizer's checkpoint"),
        (newer_checkpoint, "Upgrade"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(checkpoint)
    assert optimizer.report == report


@pytest.mark.parametrize("frozen", [1, 4])
def test_saving_while_layers_are_temporarily_frozen_changes_nothing(frozen):
    task, task_copy = create_network_task(), create_network_task()
    optimizer = secant.QuasiNewton(task.params)
    losses = task.train(optimizer, 10)
    for flag in (False, True):
        for param in task.params[:frozen]:
            param.requires_grad_(flag)
        optimizer.state_dict()
    assert losses + task.train(optimizer, 10) == task_copy.train(secant.QuasiNewton(task_copy.params), 20)


@pytest.mark.parametrize("key", [{"momentum": 0.9}, {"betas": (0.9, 0.99)}, {"memory": "dense"}, {"nesterov": True}])
def test_unused_group_option_raises(key):
    with pytest.raises(ValueError, match=next(iter(key))):
        secant.LSR1N([{"params": create_quadratic_task().params} | key])
    secant.LSR1N(
        [
            {
                "params": create_quadratic_task().params,
                "name": "body",
                "initial_lr": 1.0,
                "weight_decay": 0,
                "maximize": False,
            }
        ]
    )


@pytest.mark.parametrize(
    "options", [{"momentum": 0.5}, {"max_momentum": 0.5}, {"step_control": "cg", "damping": "powell"}]
)
def test_unused_method_option_raises(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        secant.QuasiNewton(create_quadratic_task().params, **options)


@with_every_full_batch_method
def test_group_is_paused_while_its_lr_is_zero(method):
    task = create_network_task()
    optimizer, start = (
        method([{"params": task.params[:2], "lr": 0.0}, {"params": task.params[2:]}]),
        task.get_position(),
    )
    task.train(optimizer, 10)
    assert (task.get_position() != start).tolist() == [False] * 24 + [True] * 9
    optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"], middle = 1.0, 0.0, task.get_position()
    task.train(optimizer, 10)
    assert (task.get_position() != middle).tolist() == [True] * 24 + [False] * 9
    optimizer.param_groups[0]["lr"], end = 0.0, task.get_position()
    assert optimizer.step(task).item() == task.compute_value()
    assert torch.equal(task.get_position(), end)


@with_representative_methods
def test_group_lr_scales_its_part_of_the_first_trial(method):
    first, second = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    task = Task([first, second], lambda: ((first - 9) ** 2 + (second - 9) ** 2).sum())
    method([{"params": [first], "lr": 0.25}, {"params": [second]}]).step(task)
    assert task.visited[1].tolist() == pytest.approx([0.25 * 0.5**0.5, 0.5**0.5])


@pytest.mark.parametrize("method", [secant.QuasiNewton, secant.OLSR1N])
def test_maximize_equals_minimising_the_negated_loss(method):
    task, negated = create_network_task(), create_network_task()
    negated.weight = -1.0
    optimizer = method([{"params": negated.params, "maximize": True}])
    losses = negated.train(optimizer, 6)
    assert losses == [-loss for loss in task.train(method(task.params), 6)]
    assert losses[0] < losses[-1] == optimizer.report.loss == negated.compute_value()
    torch.testing.assert_close(negated.params[0].grad, torch.autograd.grad(negated.loss(), negated.params)[0])
    with pytest.raises(ValueError, match="maximize must be the same"):
        method([{"params": task.params[:1], "maximize": True}, {"params": task.params[1:]}]).step(task)


def test_parameters_may_share_a_buffer_but_not_their_entries():
    buffer = torch.zeros(4, 4)
    secant.QuasiNewton([nn.Parameter(buffer[:, :2]), nn.Parameter(buffer[:, 2:])])
    with pytest.raises(ValueError, match="share their memory"):
        secant.QuasiNewton([nn.Parameter(buffer), nn.Parameter(buffer.t())])
    with pytest.raises(ValueError, match="sparse"):
        secant.QuasiNewton([nn.Parameter(buffer.to_sparse())])


def test_hooks_receive_the_full_state_before_loading_and_the_new_driver_after():
    task, observed = create_network_task(), []
    optimizer, resumed = secant.QuasiNewton(task.params), secant.QuasiNewton(task.params)
    task.train(optimizer, 3)
    optimizer.register_state_dict_post_hook(lambda _, saved: observed.append(saved["state"][1]["memory"].shape))
    resumed.register_load_state_dict_pre_hook(lambda _, saved: observed.append(len(saved["state"])))
    resumed.register_load_state_dict_post_hook(lambda loaded: observed.append(loaded.report.iterations))
    resumed.load_state_dict(optimizer.state_dict())
    assert observed == [(35, 8), 4, 3]


def test_checkpoint_stacks_are_contiguous_and_share_a_storage():
    task = create_network_task()
    optimizer = secant.QuasiNewton(task.params)
    task.train(optimizer, 3)
    for name in ("vectors", "memory"):
        stacks = [state[name] for state in optimizer.state_dict()["state"].values()]
        assert all(stack.is_contiguous() and stack[0].any() and not stack[-1].any() for stack in stacks)
        assert len({stack.untyped_storage().data_ptr() for stack in stacks}) == 1
        assert stacks[0].untyped_storage().nbytes() == sum(stack.nbytes for stack in stacks)


@pytest.mark.parametrize("method", [secant.QuasiNewton, secant.Auto, secant.LBFGS])
def test_loading_frees_the_checkpoint_and_the_old_memory_without_gc(method, request):
    task = create_network_task()
    optimizer = method(task.params)
    task.train(optimizer, 3)
    request.addfinalizer(gc.enable)
    gc.disable()
    saved = optimizer.state_dict()
    references = [weakref.ref(saved["state"][0]["memory"]), weakref.ref(optimizer.driver.parameters)]
    optimizer.load_state_dict(saved)
    del saved
    assert [each() is None for each in references] == [True, True]


@pytest.mark.parametrize("option", ["full_state_dict", "flatten_optimizer_state_dict"])
def test_torch_may_gather_or_flatten_the_state(option):
    task, task_copy, options = create_network_task(), create_network_task(), StateDictOptions(**{option: True})
    optimizer, resumed = secant.QuasiNewton(task.params), secant.QuasiNewton(task_copy.params)
    task.train(optimizer, 5)
    saved = save_and_load(get_optimizer_state_dict(task.model, optimizer, options=options))
    set_optimizer_state_dict(task_copy.model, resumed, saved, options=options)
    task_copy.model.load_state_dict(task.model.state_dict())
    assert task_copy.train(resumed, 5) == task.train(optimizer, 5)


def test_available_memory_respects_the_cgroup_limit(tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    unlimited = get_available_memory(tmp_path)
    (tmp_path / "memory.max").write_text(f"{2**20}\n")
    assert get_available_memory(tmp_path) < 2**20 < unlimited
