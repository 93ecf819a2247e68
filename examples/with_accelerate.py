"""Secant under accelerate. With `accelerate launch`, each rank takes a subset of the points."""

import torch
from accelerate import Accelerator

import secant


def train(steps=100, **settings):
    accelerator = Accelerator(**settings)
    torch.manual_seed(0)
    points = torch.linspace(-1, 1, 128, device=accelerator.device)
    x = points[accelerator.process_index :: accelerator.num_processes, None]
    model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    optimizer = secant.QuasiNewton(model.parameters(), process_group=torch.distributed.group.WORLD)
    model, prepared = accelerator.prepare(model, optimizer)

    def closure():
        loss = (model(x) - torch.sin(3 * x)).square().mean()
        accelerator.backward(loss)
        return loss

    for _ in range(steps):
        prepared.step(closure)  # returns None, so the loss comes from the report
    return optimizer.report.loss


if __name__ == "__main__":
    print("loss:", train())
