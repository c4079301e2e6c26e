"""watch in the real trainers, with accumulation and mixed precision."""

import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from pystate import NonFiniteError, watch
from pystate._common.nested import tensors_in
from tests.helpers import run
from tests.monitor.cases import BY_NAME
from tests.ranks import started

CASE = BY_NAME["log_in_the_other_branch"]
# The fifth of eight is bad: in the third step, and not its last batch.
SAMPLES = [torch.full((4,), 0.0 if number == 4 else 1.0) for number in range(8)]
pytestmark = [pytest.mark.usefixtures("no_state"), pytest.mark.filterwarnings("ignore")]


def with_transformers(folder, precision, device="cpu", **options):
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
        **{"use_cpu": device == "cpu", "bf16": precision, "gradient_accumulation_steps": 2},
        **{"train_sampling_strategy": "sequential", "save_strategy": "no", "disable_tqdm": True},
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # On two GPUs it would double the batch.
    model, callback = Model(), WatchCallback(**options)
    transformers.Trainer(
        model, arguments, None, [{"x": x} for x in SAMPLES], callbacks=[callback]
    ).train()
    return model, callback.watch


def with_lightning(folder, precision, device="cpu", **options):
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
        **{"accelerator": device, "devices": 1, "max_epochs": 1},
        **{"logger": False, "enable_checkpointing": False},
        **{"precision": "bf16-mixed" if precision else None, "accumulate_grad_batches": 2},
        callbacks=[callback],
        default_root_dir=folder,
    ).fit(model, DataLoader(SAMPLES))
    return model, callback.watch


def with_accelerate(folder, precision, device="cpu", **options):
    accelerator = pytest.importorskip("accelerate").Accelerator(
        cpu=device == "cpu",
        mixed_precision="bf16" if precision else "no",
        gradient_accumulation_steps=2,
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
def test_it_raises_or_skips(tmp_path, train, precision, device):
    with pytest.raises(NonFiniteError) as caught:
        train(tmp_path, precision, device.type)
    incident = caught.value.incident
    assert (incident.step, incident.module, incident.line) == (2, "net.block", CASE.line)
    assert incident.path.parent == tmp_path / "incidents"
    model, watching = train(tmp_path, precision, device.type, on_fault="skip")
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


def train_with_peft(folder, is_given_the_trainer):
    pytest.importorskip("peft")
    from pystate.integrations.transformers import WatchCallback
    from tests.command.scripts.trainer_with_peft import make_trainer

    trainer = make_trainer(folder, is_faulty=is_given_the_trainer)
    if not is_given_the_trainer:  # The loss is then not replayed, so the model has to overflow.
        trainer.model.base_model.model.lm_head.weight.data[3] = 3e38
    trainer.add_callback(WatchCallback(trainer if is_given_the_trainer else None))
    trainer.train()


def train_a_lightning_module(folder):
    pytest.importorskip("lightning")
    from pystate.integrations.lightning import WatchCallback
    from tests.command.scripts.lightning_module import fit

    fit(True, callbacks=[WatchCallback()], default_root_dir=folder, precision="bf16-mixed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "factory", "op"),
    [
        (partial(train_with_peft, is_given_the_trainer=True), "trainer_with_peft:build", "div"),
        (partial(train_with_peft, is_given_the_trainer=False), "trainer_with_peft:build", "mm"),
        (train_a_lightning_module, "lightning_module:Regressor", "sqrt"),
    ],
)
def test_an_incident_replays_in_a_new_process_without_a_step_function(tmp_path, train, factory, op):
    with pytest.raises(NonFiniteError, match=rf"aten\.{op}\.") as caught:
        train(tmp_path)
    incident = caught.value.incident
    assert all(len(one) == 2 for one in tensors_in(incident.batch))
    assert len(tensors_in(incident.batch)) >= 1
    command = "replay", incident.path, "--model", f"tests.command.scripts.{factory}"
    again = run(sys.executable, "-m", "pystate", *command).stdout
    assert again.partition("  damaged")[0] == str(incident).partition("  damaged")[0]


@pytest.mark.parametrize("is_automatic", [True, False])
def test_lightnings_loss_is_the_true_one_under_a_growing_scale(tmp_path, device, is_automatic):
    lightning = pytest.importorskip("lightning")
    from pystate.integrations.lightning import WatchCallback

    class Module(lightning.LightningModule):
        def training_step(self, x):
            loss = (self.net(x).float() - 1).square().mean()
            self.last = loss.item()
            if not is_automatic:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-5)

    model, callback = Module(), WatchCallback(out=None)
    model.net, model.automatic_optimization = nn.Linear(4, 1), is_automatic
    scaler = torch.amp.GradScaler(device.type, 256.0, growth_interval=40)
    lightning.Trainer(
        **{"accelerator": device.type, "devices": 1, "max_epochs": 1, "logger": False},
        **{"enable_checkpointing": False, "default_root_dir": tmp_path, "callbacks": [callback]},
        plugins=[lightning.pytorch.plugins.MixedPrecision("16-mixed", device.type, scaler)],
    ).fit(model, DataLoader(torch.randn(60, 256, 4), None))
    assert (scaler.get_scale(), callback.watch.alerts) == (512, [])
    assert callback.watch.metrics()["loss"] == pytest.approx(model.last)


def test_lightning_logs_nothing_twice_and_an_exception_is_explained(tmp_path):
    lightning = pytest.importorskip("lightning")
    from pystate.integrations.lightning import WatchCallback

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
            return self.net(batch)

        def on_before_optimizer_step(self, _):
            nn.utils.clip_grad_norm_(self.parameters(), 1, error_if_nonfinite=True)

        def on_train_epoch_end(self):
            counts.append(self.trainer.callback_metrics["batches"].item())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(samples, **hooks):
        model, callback = type("Module", (Module,), hooks)(), WatchCallback(on_fault="skip")
        model.net = CASE.build()
        options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(
            max_epochs=1, callbacks=[callback], default_root_dir=tmp_path, **options
        )
        with suppress(RuntimeError):
            trainer.fit(model, DataLoader(samples))
        assert "training_step" not in vars(trainer.strategy)
        return [(one.line, "exception" in one.details) for one in callback.watch.incidents]

    counts = []
    assert fit(SAMPLES) == [(CASE.line, True)]
    assert fit(SAMPLES, on_before_optimizer_step=lambda *_: None) == [(CASE.line, False)]
    assert counts == [len(SAMPLES)]


@pytest.mark.parametrize("is_given_the_trainer", [False, True])
def test_transformers_loggers_get_the_levels(tmp_path, is_given_the_trainer):
    transformers = pytest.importorskip("transformers")
    from pystate.integrations.transformers import WatchCallback

    logged = []

    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logged.append(dict(logs))

    class Model(nn.Linear):
        def forward(self, x):
            return {"loss": (super().forward(x) - 9).square().mean()}

    arguments = transformers.TrainingArguments(
        *(tmp_path, 1, 1),
        **{"use_cpu": True, "gradient_accumulation_steps": 2, "logging_steps": 1},
        **{"save_strategy": "no", "disable_tqdm": True},
    )
    samples = [{"x": torch.randn(4)} for _ in range(8)]
    trainer = transformers.Trainer(Model(4, 1), arguments, None, samples, callbacks=[Logger()])
    trainer.add_callback(WatchCallback(trainer if is_given_the_trainer else None))
    trainer.train()
    assert len(logged) == 5
    for logs, entry in zip(logged[:4], trainer.state.log_history, strict=False):
        theirs = [logs[key] for key in ("loss", "grad_norm", "learning_rate")]
        ours = [logs[f"watch/{key}"] for key in ("loss", "grad_norm", "lr")]
        assert (ours, entry["watch/loss"]) == (pytest.approx(theirs, rel=1e-3), ours[0])
    assert "on_log" not in vars(trainer.callback_handler)


def test_lightnings_loggers_get_the_levels_in_the_steps_of_its_own(tmp_path):
    lightning = pytest.importorskip("lightning")
    from pystate.integrations.lightning import WatchCallback

    logged = defaultdict(dict)

    class Logger(lightning.pytorch.loggers.CSVLogger):
        def log_metrics(self, metrics, step):
            logged[step].update(metrics)

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            self.log("own", loss := (self.net(batch) - 9).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    model = Module()
    model.net = nn.Linear(4, 1)
    lightning.Trainer(
        **{"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False},
        **{"logger": Logger(tmp_path), "log_every_n_steps": 2, "accumulate_grad_batches": 2},
        **{"callbacks": [WatchCallback()], "gradient_clip_val": 0.1, "default_root_dir": tmp_path},
    ).fit(model, DataLoader(torch.ones(12, 4)))
    assert list(logged) == [1, 3, 5]
    for logs in logged.values():
        assert (logs["watch/loss"], logs["watch/lr"]) == (pytest.approx(logs["own"]), 0.01)
        assert logs["watch/grad_norm"] == pytest.approx(2 * (5 * logs["own"]) ** 0.5, rel=1e-4)


def test_a_resumed_trainer_gives_its_step_to_an_optimizer_without_one(tmp_path):
    transformers = pytest.importorskip("transformers")
    from pystate.integrations.transformers import WatchCallback

    class Model(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    for steps, resume in ((4, False), (6, True)):
        options = {"optim": "sgd", "save_steps": 4, "use_cpu": True, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, max_steps=steps, **options)
        callback, data = WatchCallback(), [{"x": x} for x in SAMPLES]
        transformers.Trainer(Model(4, 1), arguments, None, data, callbacks=[callback]).train(resume)
    assert callback.watch.step == 6


def test_transformers_validation_loss_outside_the_model_is_checked(tmp_path):
    transformers = pytest.importorskip("transformers")
    from pystate.integrations.transformers import WatchCallback

    class Model(nn.Linear):
        def forward(self, x, labels=None):
            return {"logits": super().forward(x)}

    good, bad = ([{"x": torch.ones(4), "labels": torch.tensor([y])}] for y in (1.0, torch.nan))
    options = {"eval_strategy": "epoch", "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, **options)
    trainer = transformers.Trainer(
        Model(4, 1), arguments, None, good, bad, compute_loss_func=root_loss
    )
    trainer.add_callback(callback := WatchCallback(trainer))
    trainer.train()
    assert [(alert.kind, alert.step) for alert in callback.watch.alerts] == [("validation", 1)]


@pytest.mark.parametrize(
    ("way", "kinds"),
    [
        ("val_loss", ["validation"]),
        ("returned", ["validation"]),
        ("gloss_recall", []),
        ("best_loss", []),
    ],
)
def test_lightnings_validation_loss_is_checked(tmp_path, way, kinds):
    lightning = pytest.importorskip("lightning")
    from pystate.integrations.lightning import WatchCallback

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(batch).sum()

        def validation_step(self, batch):
            assert "log" not in vars(self)  # That would keep the module from being pickled.
            value = self.net(batch).sum() * torch.nan
            return value if way == "returned" else self.log(way, value)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model, callback = Module(), WatchCallback(out=None)
    model.net = nn.Linear(4, 1)
    options = {"logger": False, "enable_checkpointing": False, "default_root_dir": tmp_path}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **options)
    trainer.fit(model, DataLoader(SAMPLES), DataLoader(SAMPLES))
    assert [alert.kind for alert in callback.watch.alerts] == kinds
    assert way == "returned" or way in trainer.callback_metrics
