"""Secant under Lightning: return it from `configure_optimizers`, with no other change."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

import secant


class Regression(lightning.LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        self.optimizer = optimizer

    def training_step(self, batch):
        x, y = batch
        return (self.net(x) - y).square().mean()

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def train(optimizer=secant.QuasiNewton, batch_size=128, epochs=100, checkpoint=None, **settings):
    torch.manual_seed(0)
    x = torch.linspace(-1, 1, 128)[:, None]
    data, model = TensorDataset(x, torch.sin(3 * x)), Regression(optimizer)
    trainer = lightning.Trainer(
        max_epochs=epochs, accelerator="cpu", logger=False, enable_checkpointing=False, **settings
    )
    trainer.fit(model, DataLoader(data, batch_size, shuffle=batch_size < len(data)), ckpt_path=checkpoint)
    return trainer, model.training_step(data.tensors).item()


if __name__ == "__main__":
    print("full batch:", train()[1])
    print("mini-batches:", train(secant.OnlineQuasiNewton, batch_size=32)[1])
