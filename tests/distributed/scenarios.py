"""Scenarios that `test_ranks.py` runs on each rank with torchrun. A scenario raises if it fails."""

import contextlib
import copy
import io
import math
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import secant
from tests.helpers import BY_NAME, Task, compute_log_cosh, is_stochastic

REPRESENTATIVE_METHODS = [
    secant.QuasiNewton,
    secant.LSR1N,
    secant.LMoSR1,
    secant.LBFGS,
    secant.OLSR1N,
    secant.OLMoSR1,
    secant.OnlineQuasiNewton,
]


class Job:
    """A model in one of five modes, with an optional extra parameter. The layers' 67 and 1 rows split unevenly."""

    def __init__(self, mode, extra_params=False, uneven=False):
        torch.manual_seed(0)
        self.mode, self.call_count = mode, 0
        self.model = nn.Sequential(nn.Linear(2, 67), nn.Tanh(), nn.Linear(67, 1)).double()
        self.x = self.all_x = 2 * torch.rand(60, 2, dtype=torch.float64) - 1
        self.extra_params = [torch.ones((), dtype=torch.float64, requires_grad=True)] * extra_params
        self.options = {"process_group": False}
        if mode != "single":
            shards = self.x.tensor_split([7]) if uneven else self.x.chunk(dist.get_world_size())
            self.x = shards[dist.get_rank()]
            self.options = {"process_group": dist.group.WORLD, "shard_memory": mode == "sharded ddp"}
        if mode in ("fsdp", "hsdp"):
            shape = (dist.get_world_size(),) if mode == "fsdp" else (dist.get_world_size(), 1)
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replica", "shard")[-len(shape) :])
            fully_shard(self.model[0], mesh=mesh)
            fully_shard(self.model, mesh=mesh)
            self.options = {}
        elif mode != "single":
            self.model = DistributedDataParallel(self.model)
        self.params = [*self.model.parameters(), *self.extra_params]

    def compute_loss(self, x=None):
        x = self.x if x is None else x
        return (math.prod(self.extra_params) * self.model(x)[:, 0] - torch.sin(2 * x[:, 0]) * x[:, 1]).square().mean()

    def closure(self):
        self.call_count += 1
        (loss := self.compute_loss()).backward()
        return loss

    def create_optimizer(self, method, **options):
        self.optimizer = method(self.params, **{"history_size": 4} | self.options | options)
        return self

    def train(self, steps, closure=None):
        return [self.optimizer.step(closure or self.closure).item() for _ in range(steps)]

    def train_until(self, condition, max_steps):
        """Step until `condition(optimizer)` holds, and return the losses. Fail if that takes over `max_steps`."""
        losses = self.train(1)
        while not condition(self.optimizer):
            assert len(losses) < max_steps, self.optimizer.report
            losses += self.train(1)
        return losses

    def fit(self, *loader, **options):
        options = {"progress": False, "extra_params": self.extra_params, "history_size": 4} | options
        inferred = self.options if self.mode in ("single", "sharded ddp") else {}
        return secant.fit(self.model, self.compute_loss, *loader, **options | inferred)

    def get_position(self):
        return torch.cat([(p.full_tensor() if isinstance(p, DTensor) else p).detach().flatten() for p in self.params])


def assert_same_on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    assert all(other == value for other in values), values


def check_trajectory_matches_single_process(output_directory):
    for mode, methods, extra_params in [
        ("ddp", [method for name, method in BY_NAME.items() if name != "GaussNewton"], False),
        ("ddp", REPRESENTATIVE_METHODS[:1], True),
        ("sharded ddp", REPRESENTATIVE_METHODS, True),
        ("fsdp", REPRESENTATIVE_METHODS, False),
        ("fsdp", REPRESENTATIVE_METHODS[:1], True),
        ("hsdp", REPRESENTATIVE_METHODS[:1], True),
    ]:
        for method in methods:
            single, job = (
                Job("single", extra_params).create_optimizer(method),
                Job(mode, extra_params).create_optimizer(method),
            )
            for step in range(10):
                assert job.train(1) == pytest.approx(single.train(1), rel=1e-6), (mode, method, step)
                with torch.no_grad():
                    job.compute_loss()  # as in validation, which leaves FSDP's weights gathered
                    for run in (single, job):
                        run.params[0].mul_(0.9 if step == 5 else 1)
            torch.testing.assert_close(job.get_position(), single.get_position(), atol=1e-6, rtol=0)
            assert_same_on_all_ranks((job.get_position().tolist(), job.optimizer.report))


def check_preconditioner_is_replicated_or_disabled(output_directory):
    jobs = single, replicated, sharded = [
        Job(mode).create_optimizer(secant.Auto) for mode in ("single", "ddp", "sharded ddp")
    ]
    for job in jobs:
        job.compute_loss = lambda job=job: compute_log_cosh(job.model(job.x)[:, 0] - job.x.prod(1))
    single.train(20)
    replicated.model.module.load_state_dict(single.model.state_dict())
    replicated.optimizer.load_state_dict(single.optimizer.state_dict())
    assert replicated.train(12) == pytest.approx(losses := single.train(12), rel=1e-4)
    assert replicated.optimizer.driver.solver.quasi_newton.memory.preconditioner
    sharded.model.module.load_state_dict(single.model.state_dict())
    sharded.optimizer.load_state_dict(single.optimizer.state_dict())
    assert sharded.train(100)[-1] < losses[-1] / 2


def check_gauss_newton_with_distributed_residuals(output_directory):
    """Several ranks use a different linear solver from one process, so the steps agree only approximately."""
    single, job = (
        Job("single", True).create_optimizer(secant.GaussNewton),
        Job("ddp", True).create_optimizer(secant.GaussNewton),
    )
    assert job.train(3) == pytest.approx(single.train(3), rel=0.02)
    for method, max_steps in ((secant.GaussNewton, 30), (secant.Auto, 150)):
        job = Job("ddp", True, uneven=True).create_optimizer(method)
        job.train_until(lambda optimizer: optimizer.report.loss < 1e-10, max_steps)
        assert_same_on_all_ranks((job.get_position().tolist(), job.optimizer.report))
    assert job.optimizer.surcharge

    def evaluate_non_least_squares_on_one_rank():
        loss = job.model(job.x).sin().mean() if dist.get_rank() else job.compute_loss()
        loss.backward()
        return loss

    for mode, closure, cause in (
        ("ddp", evaluate_non_least_squares_on_one_rank, "rank|squares"),
        ("fsdp", None, "sharded"),
    ):
        job = Job(mode).create_optimizer(secant.GaussNewton)
        with pytest.raises(ValueError, match=cause):
            job.train(1, closure)
        losses = job.create_optimizer(secant.Auto).train(5, closure)
        assert losses[-1] < losses[0]


def check_unequal_shards(output_directory):
    """All ranks issue the same collectives and reach the same state, whatever rows and dtypes they have."""
    rank = dist.get_rank()
    for method in (secant.GaussNewton, secant.Auto):
        for row_count, memory_budget in ((1, 2**30), (7, 10**6), (29, 2**30)):
            job = Job("ddp", extra_params=True).create_optimizer(method, memory_budget=memory_budget)
            job.x = job.all_x.tensor_split([row_count])[rank]
            mask = torch.arange(67) % 2 == 0
            initial_weight = (weight := job.params[2]).detach().clone()
            job.model.module[2].register_forward_pre_hook(lambda _, inputs, mask=mask: inputs[0] * mask)
            if method is secant.Auto:
                losses = job.train_until(lambda optimizer: optimizer.step_counts["Gauss-Newton"] >= 5, 130)
            else:
                losses = job.train(12)
            assert losses[-1] < losses[0] / 10, (method, row_count)
            assert torch.equal(weight[:, ~mask], initial_weight[:, ~mask]), (method, row_count)
            surcharge = job.optimizer.surcharge if method is secant.Auto else None
            assert surcharge != 0, row_count
            assert_same_on_all_ranks((job.get_position().tolist(), job.optimizer.report, surcharge))

        times = torch.linspace(0, 3, 20, dtype=torch.float64).tensor_split([1])[rank]
        curve = torch.ones(2, dtype=torch.float64, requires_grad=True)

        def compute_curve_loss(times=times, curve=curve):
            return (curve[0] * (-curve[1] * times).exp() - 3 * (-times / 2).exp()).square().sum()

        options = {"optimizer": method.__name__, "process_group": dist.group.WORLD, "progress": False}
        result = secant.fit([curve], compute_curve_loss, **options)
        assert (result.status, curve.tolist()) == ("converged", pytest.approx([3, 0.5])), method
        assert_same_on_all_ranks((curve.tolist(), result.evaluations))

    job = Job("ddp", uneven=True).create_optimizer(secant.GaussNewton, memory_budget=10**6)  # too small for JᵀJ
    job.compute_loss = lambda: (
        (job.model(job.x)[:, 0] - job.x.prod(1)).to([torch.float32, torch.float64][rank]).square().mean()
    )
    losses = job.train(5)
    assert losses[-1] < losses[0] / 10
    assert_same_on_all_ranks((job.get_position().tolist(), job.optimizer.report))


def check_ranks_agree_despite_local_faults(output_directory):
    rank = dist.get_rank()
    for mode in ("ddp", "fsdp"):
        for method in REPRESENTATIVE_METHODS:
            job = Job(mode, uneven=True).create_optimizer(method)

            def closure(job=job):
                loss = job.closure()
                if rank == 1 and job.call_count in (10, 11, 14):
                    torch.rand(())
                return loss * {4: math.nan, 7: 100}.get(job.call_count if rank == 1 else 0, 1)

            losses = job.train(12, closure)
            if rank == 0:
                job.optimizer.refresh()
            losses += job.train(8)
            assert all(map(math.isfinite, losses)), (mode, method)
            assert is_stochastic(method) or losses[-1] < losses[0] / 3, (mode, method)
            assert_same_on_all_ranks((losses, job.get_position().tolist()))

    job = Job("fsdp").create_optimizer(secant.QuasiNewton)
    previous_loss = job.train(5)[-1]
    job.params[-1].to_local().data += 10  # only rank 0 holds this bias
    losses = job.train(20)
    assert losses[-1] < losses[0] > 2 * previous_loss


def check_process_group_validation(output_directory):
    weights = torch.full((2,), float(dist.get_rank()), requires_grad=True)

    def closure():
        (loss := (weights - 3 * dist.get_rank()).square().sum()).backward()
        return loss

    with pytest.raises(ValueError, match="process_group=False"):
        secant.QuasiNewton([weights])
    with pytest.raises(RuntimeError, match="different weights"):
        secant.QuasiNewton([weights], process_group=dist.group.WORLD).step(closure)
    assert weights.tolist() == [dist.get_rank()] * 2
    singleton_group = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
    for group in (False, singleton_group):
        weights.data -= 1
        optimizer = secant.QuasiNewton([weights], max_iter=10 + dist.get_rank(), process_group=group)
        optimizer.step(closure)
        assert weights.tolist() == pytest.approx([3 * dist.get_rank()] * 2, abs=1e-5)
    job = Job("ddp").create_optimizer(secant.QuasiNewton)
    assert copy.deepcopy(job.optimizer).process_group is dist.group.WORLD
    with pytest.raises(ValueError, match="same on all ranks"):
        job.fit(max_iter=1 + dist.get_rank())
    with pytest.raises(ValueError, match="DDP averages"):
        job.fit(process_group=False)


def check_fit_stops_on_all_ranks(output_directory):
    rank = dist.get_rank()
    for mode in ("ddp", "sharded ddp", "fsdp"):
        job, single = Job(mode, extra_params=True), Job("single", extra_params=True)
        actual, expected = (
            run.fit(max_iter=12, adam_steps=3, validation=run.compute_loss, validate_every=5) for run in (job, single)
        )
        for column in ("loss", "validation"):
            assert actual.history[column] == pytest.approx(expected.history[column], rel=1e-6, nan_ok=True), mode
        torch.testing.assert_close(job.compute_loss(job.all_x), single.compute_loss())

        result = Job(mode).fit(max_seconds=0.2 if rank else 60, callback=None if rank else lambda row: time.sleep(0.02))
        assert result.status == "max_seconds"
        assert_same_on_all_ranks(result.iterations)
        assert Job(mode).fit(callback=lambda row: rank == 1 and row["iteration"] == 3).iterations == 3

        job = Job(mode, extra_params=True)
        batches = job.all_x[: 40 + 13 * rank].split(10)  # one rank has more, and a short last one
        assert job.fit(batches, epochs=2, overlap=0.25).iterations == 8
        assert job.fit(job.x.chunk(3), optimizer="QuasiNewton", max_iter=3).iterations == 3
        assert_same_on_all_ranks(job.get_position().tolist())
    normalized_model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))

    def compute_loss():
        return (normalized_model(torch.eye(2)) - 1).square().mean()

    options = {"validate_every": 1, "max_iter": 2, "progress": False}
    assert (
        secant.fit(
            normalized_model, compute_loss, validation=lambda: sum(compute_loss() for _ in range(1 + rank)), **options
        ).iterations
        == 2
    )
    with contextlib.redirect_stderr(stderr := io.StringIO()):
        Job("ddp").fit(max_iter=2, progress=True)
    assert bool(stderr.getvalue()) == (rank == 0)


def check_fit_weights_terms_by_sample_count(output_directory):
    rank = dist.get_rank()
    targets = torch.full((10, 1), 5.0) if rank else torch.zeros(90, 1)

    def fit_bias(loader, **options):
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Linear(1, 1))

        def compute_terms(y=targets):
            terms = {"error": (model(0 * y) - y).square().mean(), "one": torch.ones(())}
            return dict(reversed(terms.items())) | {"extra": torch.tensor(4.0)} if rank else terms

        result = secant.fit(model, compute_terms, loader, **{"optimizer": "QuasiNewton", "progress": False} | options)
        assert (result.terms["one"], result.terms["extra"]) == pytest.approx((1, 0.4))
        return model.module.bias.item()

    for loader in ([targets], targets.split(40), torch.utils.data.DataLoader(targets, 40)):
        assert fit_bias(loader) == pytest.approx(0.5, abs=1e-3)
    assert fit_bias(None, count_samples=lambda: len(targets)) == pytest.approx(0.5, abs=1e-3)
    assert fit_bias([targets], optimizer="OLBFGS", epochs=30) == pytest.approx(0.5, abs=0.1)


def check_bounds_match_single_process(output_directory):
    def train(mode, path):
        job = Job(mode, extra_params=True)
        bounds = {job.params[0]: (torch.tensor([-0.3, -0.5]), 0.4), job.params[2]: (-0.05, None), job.params[4]: (1, 1)}
        for budget in (4, 8):
            result = job.fit(bounds=bounds, max_iter=budget, optimizer="QuasiNewton", checkpoint=path)
        return result.history["loss"], job.get_position()

    losses, position = train("single", output_directory / f"bounds {dist.get_rank()}.pt")
    assert (position[:134].max(), position[-1]) == (0.4, 1)
    for mode in ("ddp", "sharded ddp", "fsdp"):
        actual = train(mode, output_directory / f"bounds {mode}.pt")
        assert actual[0] == pytest.approx(losses, rel=1e-6), mode
        torch.testing.assert_close(actual[1], position, atol=1e-6, rtol=0)


def check_full_and_flattened_state_dicts(output_directory):
    expected = Job("single").create_optimizer(secant.QuasiNewton).train(7)[4:]
    for options in (
        StateDictOptions(full_state_dict=True),
        StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, cpu_offload=True),
        StateDictOptions(flatten_optimizer_state_dict=True),
    ):
        job, resumed = (Job("fsdp").create_optimizer(secant.QuasiNewton) for _ in range(2))
        job.train(4)
        model, optimizer = get_state_dict(job.model, job.optimizer, options=options)
        set_model_state_dict(resumed.model, model, options=options)
        set_optimizer_state_dict(resumed.model, resumed.optimizer, optimizer, options=options)
        assert resumed.train(3) == pytest.approx(expected, rel=1e-6), options


def check_sharded_memory_and_message_sizes(output_directory):
    for method in (secant.QuasiNewton, secant.LSR1N, secant.LMoSR1, secant.LBFGS, secant.OnlineQuasiNewton):
        full_memory = (
            Job("single").create_optimizer(method, history_size=10).optimizer.state_dict()["state"][0]["memory"]
        )
        for mode in ("sharded ddp", "fsdp"):
            job = Job(mode).create_optimizer(method, history_size=10)
            local_memory = job.optimizer.state_dict()["state"][0]["memory"].to_local()
            assert local_memory.numel() / full_memory.numel() == pytest.approx(0.5, abs=0.01)
        job.train(20)
        step_count = 60 if is_stochastic(method) else 30
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            job.train(step_count)
        sizes = sorted(call.args[0].numel() for call in all_reduce.call_args_list)
        assert step_count <= len(sizes) <= 3 * step_count, (method, len(sizes))
        assert sizes[-1 - 7 * is_stochastic(method)] < 100  # except for the refreshes of Kronecker factors


CHECKPOINT_CASES = [
    ("fsdp", secant.QuasiNewton),
    ("fsdp", secant.OnlineQuasiNewton),
    ("sharded ddp", secant.LNAQ),
    ("ddp", secant.LSR1N),
]


def save_checkpoints(output_directory):
    for index, (mode, method) in enumerate(CHECKPOINT_CASES):
        job = Job(mode).create_optimizer(method)
        job.train(7)
        model, optimizer = get_state_dict(job.model, job.optimizer)
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=output_directory / str(index))
    for method in ("Auto", "QuasiNewton"):
        Job("fsdp").fit(
            optimizer=method, max_iter=7, checkpoint=output_directory / f"{method}.pt", validation=lambda: 1.0
        )


def resume_checkpoints(output_directory, modes=None):
    for index, (mode, method) in enumerate(CHECKPOINT_CASES):
        job = Job(modes or mode).create_optimizer(method)
        model, optimizer = get_state_dict(job.model, job.optimizer)
        dcp.load(state := {"model": model, "optimizer": optimizer}, checkpoint_id=output_directory / str(index))
        set_state_dict(job.model, job.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert job.train(5) == pytest.approx(Job("single").create_optimizer(method).train(12)[7:], rel=1e-6), (
            mode,
            method,
        )
    # Without sharding, Auto enables its preconditioner, so its trajectory would differ.
    options = {"optimizer": (method := "QuasiNewton" if modes else "Auto"), "max_iter": 12}
    result = Job(modes or "fsdp").fit(checkpoint=output_directory / f"{method}.pt", validation=lambda: 1.0, **options)
    assert result.history["loss"] == pytest.approx(Job("single").fit(**options).history["loss"], rel=1e-6)


def check_running_statistics_and_clamps(output_directory):
    torch.manual_seed(0)
    features = torch.randn(100, 2, dtype=torch.float64) + 5
    shard = features.split([30, 70])[dist.get_rank()]
    for method in (secant.Auto, secant.OnlineQuasiNewton):
        model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1)).double()
        wrapped, optimizer = DistributedDataParallel(model), method(model.parameters(), process_group=dist.group.WORLD)
        task = Task(model.parameters(), lambda wrapped=wrapped: (wrapped(shard) - shard[:, :1]).square().mean())
        for _ in range(20):
            model[3].bias.data.clamp_(max=0.1)
            optimizer.step(task)
        assert_same_on_all_ranks(task.get_position().tolist())
        assert model[1].num_batches_tracked <= 20
        if not is_stochastic(method):
            torch.testing.assert_close(model[1].running_mean, model[0](features).mean(0))
            assert_same_on_all_ranks(model[1].running_var.tolist())


def fail_on_one_rank(fail):
    job = Job("ddp").create_optimizer(secant.QuasiNewton)
    job.train(100, lambda: fail() if dist.get_rank() == 1 and job.call_count == 5 else job.closure())


def raise_on_one_rank(output_directory):
    fail_on_one_rank(lambda: torch.linalg.cholesky(-torch.ones(1, 1)))


def exit_on_one_rank(output_directory):
    fail_on_one_rank(lambda: os._exit(7))


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    output_directory, *names = sys.argv[1:]
    for name in names:
        globals()[name](Path(output_directory))
        os.write(1, f"passed {name}\n".encode())  # one write, so that the ranks' lines do not interleave
    dist.barrier()
    dist.destroy_process_group()
