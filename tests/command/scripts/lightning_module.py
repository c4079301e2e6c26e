"""A root-mean-square loss. With `faulty`, one batch is fitted exactly."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 1, bias=False))

    def training_step(self, batch):
        x, y = batch
        loss = (self.net(x) - y).square().mean().sqrt()  # culprit
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(is_faulty, **options):
    torch.manual_seed(0)
    rows = torch.randn(16, 5)
    rows[10:12] *= not is_faulty
    loader, model = DataLoader([(row[:4], row[4:]) for row in rows], 2), Regressor()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        enable_model_summary=False,
        **quiet | options,
    )
    trainer.fit(model, loader, loader)
    return model


if __name__ == "__main__":
    print([one.tolist() for one in fit("faulty" in sys.argv).parameters()])
