"""Time per evaluation and optimizer memory per rank. Start it with torchrun, once for each number of ranks."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import secant
from benchmarks.harness.tables import print_table
from benchmarks.problems.supervised import mlp

POINT_COUNT, ITERATIONS = 8192, 10


def measure_mode(mode):
    torch.manual_seed(0)
    model, x = mlp(8, 384, 384, 384, 1), torch.randn(POINT_COUNT, 8).chunk(dist.get_world_size())[dist.get_rank()]
    if mode == "FSDP":
        model, options = fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),))), {}
    else:
        model, options = DistributedDataParallel(model), {"shard_memory": mode != "DDP"}
    y = x.prod(1, keepdim=True).tanh()
    result = secant.fit(model, lambda: (model(x) - y).square().mean(), max_iter=ITERATIONS, progress=False, **options)
    seconds, evaluations = (result.history[key][-1] - result.history[key][1] for key in ("seconds", "evaluations"))
    stacks = [
        state[name] for state in result.optimizer.state_dict()["state"].values() for name in ("memory", "vectors")
    ]
    byte_count = sum((stack.to_local() if mode != "DDP" else stack).nbytes for stack in stacks)
    return (
        mode,
        dist.get_world_size(),
        f"{1000 * seconds / evaluations:.1f}",
        f"{byte_count / 2**20:.1f}",
        f"{result.loss:.5f}",
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rows = [measure_mode(mode) for mode in ("DDP", "DDP, shard_memory", "FSDP")]
    if dist.get_rank() == 0:
        print_table(("mode", "ranks", "ms per evaluation", "MiB of parameter-sized vectors per rank", "loss"), rows)
    dist.destroy_process_group()
