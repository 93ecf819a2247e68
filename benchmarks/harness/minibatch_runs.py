"""Mini-batch training runs of Secant and of the baselines, as curves of test error over CPU time."""

import json
import math
import time
from itertools import chain, repeat

import numpy as np
import torch

import secant


def create_adamw(params, lr):
    return torch.optim.AdamW(params, lr, weight_decay=0, fused=True)


def create_soap(params, lr):
    from pytorch_optimizer import SOAP

    return SOAP(params, lr, weight_decay=0)


def create_muon(params, lr):
    from pytorch_optimizer import Muon

    matrices, others = ([p for p in params if (p.ndim > 1) == is_matrix] for is_matrix in (True, False))
    groups = [{"params": matrices, "use_muon": True}, {"params": others, "use_muon": False}]
    return Muon(groups, lr, weight_decay=0, adamw_lr=3e-3)


def generate_curve(build_task, seed, build_optimizer, cosine_decay=False, sample_count=1):
    """Yield (CPU seconds, test error) `sample_count` times, at equal intervals. Generators may be interleaved."""
    torch.manual_seed(seed)
    task, seconds, start_time = build_task(), 0.0, time.process_time()
    optimizer, step_count = build_optimizer(list(task.model.parameters())), task.epochs * len(task)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count) if cosine_decay else None
    sample_steps = set(np.linspace(0, step_count, sample_count + 1).round())

    def closure():
        optimizer.zero_grad()
        loss = task.compute_loss(batch)
        loss.backward()
        return loss

    for step, batch in enumerate(chain.from_iterable(repeat(task, task.epochs)), 1):  # noqa: B007
        if isinstance(optimizer, secant.SecantOptimizer):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
        if scheduler:
            scheduler.step()
        if step in sample_steps:
            seconds += time.process_time() - start_time
            error, rng_state = task.compute_test_error(), torch.get_rng_state()
            yield seconds, math.inf if math.isnan(error) else error
            torch.set_rng_state(rng_state)
            start_time = time.process_time()


def compute_final_error(*arguments, **options):
    return list(generate_curve(*arguments, **options))[-1][1]


def load_or_compute(path, compute):
    """Cache the result as JSON, so that an interrupted benchmark resumes and baselines are tuned only once."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())
