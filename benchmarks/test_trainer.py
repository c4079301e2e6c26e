"""The loop's own cost, on steps so small that it shows."""

import logging

import pytest
import torch
from torch import nn

from pystate.trainer import Proxy

STEPS = 1000


def parts():
    torch.manual_seed(0)
    model = nn.Linear(16, 4)
    batches = [(torch.randn(8, 16), torch.randn(8, 4)) for _ in range(STEPS)]
    return model, torch.optim.SGD(model.parameters(), 0.01), nn.MSELoss(), batches


def bare():
    model, optimizer, loss, batches = parts()

    def train():
        for x, y in batches:
            loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    return model, train


def with_pystate():
    model, optimizer, loss, batches = parts()
    proxy = Proxy(model).build(loss, optimizer=optimizer)
    return model, lambda: proxy.train(batches)


def with_ignite():
    model, optimizer, loss, batches = parts()
    engine = pytest.importorskip("ignite.engine").create_supervised_trainer(model, optimizer, loss)
    return model, lambda: engine.run(batches, max_epochs=1)


def with_lightning():
    lightning = pytest.importorskip("lightning")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    model, optimizer, loss, batches = parts()

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    data = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=tuple)
    return model, lambda: lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(
        module, data
    )


@pytest.mark.filterwarnings("ignore")
def test_small_steps(race):
    makers = {"bare loop": bare, "Ignite": with_ignite, "Lightning": with_lightning}
    made = {name: make() for name, make in {**makers, "ours": with_pystate}.items()}
    for model, train in made.values():
        train()
        assert torch.equal(model.weight, made["bare loop"][0].weight)
    result = race(
        made["ours"][1],
        {name: made[name][1] for name in makers},
        41,
        slow=["Lightning"],
        seconds=30,
    )
    work = f"trainer, {STEPS:,} steps of a small Linear"
    result.takes(work, "bare loop", at_most=1.2)
    result.adds(work, "bare loop", result.fastest("Ignite", "Lightning"))
    result.draw(f"{STEPS:,} steps of a tiny model")
