"""watch in the real trainers, with accumulation and mixed precision."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from pystate import NonFiniteError, watch
from tests.monitor.cases import BY_NAME
from tests.ranks import started

CASE = BY_NAME["log_in_the_other_branch"]
# The fifth of eight is bad: in the third step, and not its last batch.
SAMPLES = [torch.full((4,), 0.0 if number == 4 else 1.0) for number in range(8)]
pytestmark = [pytest.mark.usefixtures("no_state"), pytest.mark.filterwarnings("ignore")]


def with_transformers(folder, precision, **options):
    transformers = pytest.importorskip("transformers")
    from pystate.integrations.transformers import WatchCallback

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = CASE.build()

        def forward(self, x):
            return {"loss": self.net(x)}

    arguments = transformers.TrainingArguments(
        *(folder, 1, 1),
        **{"use_cpu": True, "bf16": precision, "gradient_accumulation_steps": 2},
        **{"train_sampling_strategy": "sequential", "save_strategy": "no", "disable_tqdm": True},
    )
    model, callback = Model(), WatchCallback(**options)
    transformers.Trainer(
        model, arguments, None, [{"x": x} for x in SAMPLES], callbacks=[callback]
    ).train()
    return model, callback.watch


def with_lightning(folder, precision, **options):
    lightning = pytest.importorskip("lightning")
    from pystate.integrations.lightning import WatchCallback

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model, callback = Module(), WatchCallback(**options)
    model.net = CASE.build()
    lightning.Trainer(
        **{"accelerator": "cpu", "max_epochs": 1, "logger": False, "enable_checkpointing": False},
        **{"precision": "bf16-mixed" if precision else None, "accumulate_grad_batches": 2},
        callbacks=[callback],
        default_root_dir=folder,
    ).fit(model, DataLoader(SAMPLES))
    return model, callback.watch


def with_accelerate(folder, precision, **options):
    accelerator = pytest.importorskip("accelerate").Accelerator(
        cpu=True, mixed_precision="bf16" if precision else "no", gradient_accumulation_steps=2
    )
    model = nn.Sequential()
    model.net = CASE.build()
    model, optimizer, data = accelerator.prepare(
        model, torch.optim.Adam(model.parameters()), DataLoader(SAMPLES)
    )
    with watch(model, optimizer, out=folder / "incidents", **options) as watching:
        for batch in data:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                optimizer.step()
                optimizer.zero_grad()
    return model, watching


@pytest.mark.parametrize("precision", [False, True])
@pytest.mark.parametrize("train", [with_transformers, with_lightning, with_accelerate])
def test_it_raises_or_skips(tmp_path, train, precision):
    with pytest.raises(NonFiniteError) as caught:
        train(tmp_path, precision)
    incident = caught.value.incident
    assert (incident.step, incident.module, incident.line) == (2, "net.block", CASE.line)
    assert incident.path.parent == tmp_path / "incidents"
    model, watching = train(tmp_path, precision, on_fault="skip")
    assert (watching.step, watching.faults) == (4, 1)
    assert model.net.block.fc.weight.isfinite().all()


def root_loss(outputs, labels, num_items_in_batch):
    return (outputs["logits"] * labels).abs().sqrt().sum()


def with_a_loss_of_the_trainers(folder, size=1):
    """The third step's loss has no finite derivative, on the last rank."""
    import transformers

    from pystate.integrations.transformers import WatchCallback

    class Model(nn.Linear):
        def forward(self, x):
            return {"logits": super().forward(x)}

    samples = [
        {"x": torch.ones(3, 4), "labels": torch.full((3, 2), float(number != 3 * size - 1))}
        for number in range(4 * size)
    ]
    arguments = transformers.TrainingArguments(
        *(folder, 1, 1),
        **{"use_cpu": True, "remove_unused_columns": False, "dataloader_pin_memory": False},
        **{"train_sampling_strategy": "sequential", "save_strategy": "no", "disable_tqdm": True},
    )
    trainer = transformers.Trainer(
        Model(4, 2), arguments, None, samples, compute_loss_func=root_loss
    )
    trainer.add_callback(WatchCallback(trainer))
    with pytest.raises(NonFiniteError) as caught:
        trainer.train()
    incident = caught.value.incident
    return incident.step, incident.rank, incident.op, incident.details["code"][:15]


def test_given_the_trainer_it_blames_a_loss_outside_the_model(tmp_path):
    assert with_a_loss_of_the_trainers(tmp_path) == (2, 0, "aten.sqrt.default", "return (outputs")


def test_the_same_on_two_ranks(tmp_path):
    def train():
        warnings.simplefilter("ignore")
        return with_a_loss_of_the_trainers(tmp_path, 2)

    with started(2) as ranks:
        assert ranks.run(train, seconds=200) == [(2, 1, "aten.sqrt.default", "return (outputs")] * 2
