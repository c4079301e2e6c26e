"""The small model of the stack tests, in each trainer and under each of its strategies.

The trainers allow FSDP, DeepSpeed and a GradScaler only on a GPU, so those checks are turned off.
"""

import os
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.monitor import stacks

CPU = torch.device("cpu")


def samples(numbers, fault):
    """Both trainers deal them out in turn. The last rank's batch 3 has the fault."""
    size = int(os.environ["WORLD_SIZE"])
    return [
        stacks.batch(number, fault if (number, rank) == (3, size - 1) else None, rank=rank)
        for number in numbers
        for rank in range(size)
    ]


def only(batch):
    return batch[0]


class Net(stacks.Model):
    def forward(self, x, root, divisor):
        return {"loss": super().forward(x.to(self.first.weight.dtype), root, divisor)}


def answer_of(model):
    with torch.no_grad():
        return model(*stacks.batch(99, rank=0))["loss"].item()


def with_transformers(strategy, folder, data, callback=None):
    import accelerate
    import transformers

    options = {"use_cpu": True}
    if strategy.startswith("deepspeed"):
        stacks.import_deepspeed()
        config = stacks.deepspeed_config(int(strategy[-1]), train_micro_batch_size_per_gpu="auto")
        options = {"deepspeed": config, "bf16": True}
    elif strategy.startswith("fsdp"):
        config = {"fsdp_version": int(strategy[-1]), "transformer_layer_cls_to_wrap": ["Linear"]}
        options = {"fsdp": True, "fsdp_config": {**config, "sync_module_states": False}}
    kind = accelerate.DistributedType["MULTI_GPU" if "fsdp" in strategy else "MULTI_CPU"]
    with (
        mock.patch.object(accelerate.PartialState, "_prepare_backend", return_value=("gloo", kind)),
        mock.patch.object(
            accelerate.PartialState, "set_device", lambda x: setattr(x, "device", CPU)
        ),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True),
    ):
        arguments = transformers.TrainingArguments(
            *(folder, 1, 1),
            **{
                "train_sampling_strategy": "sequential",
                "save_strategy": "no",
                "optim": "adamw_torch",
            },
            **{"lr_scheduler_type": "constant", "learning_rate": 0.01, "disable_tqdm": True},
            **{"remove_unused_columns": False, "dataloader_pin_memory": False, **options},
        )
        records = [dict(zip(("x", "root", "divisor"), one, strict=True)) for one in data]
        trainer = transformers.Trainer(Net(), arguments, only, records)
        if strategy == "ddp in fp16":
            accelerator = trainer.accelerator
            accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**10)
            accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
        if callback is not None:
            trainer.add_callback(callback(trainer))
        trainer.train()
    return answer_of(trainer.model_wrapped)


def with_lightning(strategy, folder, data, callback=None):
    import lightning
    from lightning.pytorch import plugins, strategies

    class Module(lightning.LightningModule):
        def forward(self, *batch):
            return self.net(*batch)

        def training_step(self, batch):
            return self(*batch)

        def configure_optimizers(self):
            return stacks.adam(self.trainer.model)

        def configure_model(self):
            if strategy == "fsdp2":
                stacks.fsdp2(model=self.net)

        def on_train_end(self):
            self.answer = answer_of(self.trainer.model)

    class FSDP(strategies.FSDPStrategy):
        def _setup_model(self, model):
            from torch.distributed.fsdp import FullyShardedDataParallel

            return FullyShardedDataParallel(model, device_id=CPU, **self.kwargs)

    class DeepSpeed(strategies.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)
        setup_environment = strategies.DDPStrategy.setup_environment

        def setup_distributed(self):
            self.set_world_ranks()
            stacks.import_deepspeed().init_distributed("gloo")

    options = {"strategy": "ddp"}
    if strategy == "ddp in fp16":
        scaler = torch.amp.GradScaler("cpu", 2.0**10)
        options["plugins"] = [plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    elif strategy == "fsdp1":
        options = {"strategy": FSDP(auto_wrap_policy={nn.Linear})}
    elif strategy == "fsdp2":
        options = {"strategy": strategies.ModelParallelStrategy(2, 1)}
    elif strategy.startswith("deepspeed"):
        stacks.import_deepspeed()
        config = stacks.deepspeed_config(int(strategy[-1]))
        options = {"strategy": DeepSpeed(config=config), "precision": "bf16-true"}
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")  # It must start no processes.
    model = Module()
    model.net = Net()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    lightning.Trainer(
        **{"accelerator": "cpu", "devices": size, "max_epochs": 1, "default_root_dir": folder},
        **{"logger": False, "enable_checkpointing": False, "enable_progress_bar": False},
        **{"use_distributed_sampler": False, "enable_model_summary": False, **options},
        callbacks=[] if callback is None else [callback()],
    ).fit(model, DataLoader(data[rank::size], collate_fn=only))
    return model.answer


TRAINERS = {"transformers": with_transformers, "lightning": with_lightning}
