"""One small model under each stack, behind one interface. All of it runs on the ranks."""

import logging
import os
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pystate import NonFiniteError, PartialState, watch

FAULTS = {
    "gradient": ("backward", "aten.sqrt.default"),
    "loss": ("forward", "aten.div.Tensor"),
}


class Model(nn.Module):
    """`root` of 0 spoils the gradients alone, and `divisor` of 0 the loss alone."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.up, self.down = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, root, divisor):
        y = self.down(self.up(self.first(x)).tanh()).float()
        slope = (y.abs() * root.float()).sqrt().mean()  # gradient
        offset = torch.ones(()) / divisor.float()  # loss
        return slope + offset


def batch(number, fault=None, dtype=torch.float32, rank=None):
    rank = dist.get_rank() if rank is None else rank
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * number + rank))
    switches = [torch.tensor(float(fault != name)) for name in FAULTS]
    return tuple(tensor.to(here()) for tensor in (x.to(dtype), *switches))


def here():
    return PartialState().device


@dataclass
class Setup:
    model: nn.Module
    optimizer: object
    forward: object
    backward: object = torch.Tensor.backward
    update: object = None
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    data_rank: int | None = None
    context: object = nullcontext

    def step(self, inputs):
        loss = self.forward(*inputs)
        self.backward(loss)
        return loss

    def finish(self):
        if self.update is not None:
            return self.update()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def fingerprint(self):
        """The model's answer to one fixed batch, which every sharding can give."""
        with torch.no_grad():
            return self.forward(*batch(99, dtype=self.dtype, rank=0)).item()


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), 0.01, **options)


def ddp():
    model = DistributedDataParallel(Model().to(here()))
    return Setup(model, adam(model), model)


def ddp_under_join():
    from torch.distributed.algorithms.join import Join

    setup = ddp()
    setup.context = partial(Join, [setup.model])
    return setup


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(Model().to(here()))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    return Setup(model, optimizer, model)


def own_all_reduce():
    model = Model().to(here())

    def backward(loss):
        loss.backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)

    return Setup(model, adam(model), model, backward, options={"group": dist.group.WORLD})


def fsdp1(use_orig_params, watches_wrapper, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model, policy = Model(), ModuleWrapPolicy({nn.Linear})
    options |= {"device_id": here(), "use_orig_params": use_orig_params}
    wrapper = FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)
    return Setup(wrapper if watches_wrapper else model, adam(wrapper), wrapper)


def fsdp1_hybrid():
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    options = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh}
    wrapper = FullyShardedDataParallel(Model(), device_id=torch.device("cpu"), **options)
    return Setup(wrapper, adam(wrapper), wrapper)


def fsdp2(mesh=None, model=None, **options):
    from torch.distributed.fsdp import fully_shard

    model = model or Model()
    for part in (model.first, model.up, model.down, model):
        fully_shard(part, mesh=mesh, **options)
    return Setup(model, adam(model, foreach=False), model)


def fsdp1_offloaded():
    from torch.distributed.fsdp import CPUOffload

    return fsdp1(use_orig_params=False, watches_wrapper=True, cpu_offload=CPUOffload(True))


def fsdp2_offloaded():
    from torch.distributed.fsdp import CPUOffloadPolicy

    return fsdp2(offload_policy=CPUOffloadPolicy())


def fsdp2_with_tensor_parallel():
    """Its first parameter is not tensor-parallel."""
    from torch.distributed.tensor import parallel

    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    setup = fsdp2(mesh["dp"], parallel.parallelize_module(Model(), mesh["tp"], plan))
    setup.data_rank = mesh["dp"].get_local_rank()
    return setup


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled now.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch can, though slowly.
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    return deepspeed


def deepspeed_config(stage, precision="bf16", **more):
    sizes = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, **dict.fromkeys(sizes, 100)}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": zero | more.pop("zero", {}),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "gradient_clipping": 1.0,
        **({precision: {"enabled": True}} if precision else {}),
        **more,
    }


def deepspeed(stage, precision="bf16", **more):
    model = Model()
    groups = [{"params": [x for x in model.parameters() if x.ndim == n]} for n in (1, 2)]
    engine, optimizer, _, _ = import_deepspeed().initialize(
        model=model,
        optimizer=torch.optim.AdamW(groups, 0.01),
        config=deepspeed_config(stage, precision, **more),
    )
    dtype = next(model.parameters()).dtype
    return Setup(
        model, optimizer, engine, lambda x: engine.backward(x), lambda: engine.step(), dtype=dtype
    )


OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
STACKS = {
    "ddp": ddp,
    "ddp under join": ddp_under_join,
    "zero redundancy": zero_redundancy,
    "own all-reduce": own_all_reduce,
    "fsdp1": partial(fsdp1, use_orig_params=False, watches_wrapper=True),
    "fsdp1, original parameters": partial(fsdp1, use_orig_params=True, watches_wrapper=False),
    "fsdp1, offloaded from a GPU": fsdp1_offloaded,
    "fsdp2": fsdp2,
    "fsdp2, offloaded from a GPU": fsdp2_offloaded,
    "fsdp2 with tensor parallel": fsdp2_with_tensor_parallel,
    "deepspeed without zero": partial(deepspeed, 0, None),
    "deepspeed without zero, bf16": partial(deepspeed, 0),
    "deepspeed zero 1": partial(deepspeed, 1),
    "deepspeed zero 1, fp32 gradients": partial(
        deepspeed, 1, data_types={"grad_accum_dtype": "fp32"}
    ),
    "deepspeed zero 2": partial(deepspeed, 2),
    "deepspeed zero 2, offloaded": partial(deepspeed, 2, zero=OFFLOAD),
    "deepspeed zero 3": partial(deepspeed, 3),
    "deepspeed zero 3, offloaded": partial(deepspeed, 3, zero=OFFLOAD),
}


@dataclass
class Outcome:
    fingerprint: float | None
    incidents: list
    warnings: list[str]
    raised_at: int | None = None
    steps: int | None = None


def train(make, numbers, fault=None, how="plain", **options):
    """The last rank's batch 3 has the fault. `how` is "bare", "plain", "run" or "tape"."""
    PartialState()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        setup, watching, number = make(), None, None
        if how != "bare":
            options = {"out": None, "tape": how == "tape", **setup.options, **options}
            watching = watch(setup.model, setup.optimizer, **options)
        last = dist.get_world_size() - 1 if setup.data_rank is None else 1
        is_last = (dist.get_rank() if setup.data_rank is None else setup.data_rank) == last
        try:
            with watching or nullcontext(), setup.context():
                for number in numbers:
                    own_fault = fault if number == 3 and is_last else None
                    inputs = batch(number, own_fault, setup.dtype, setup.data_rank)
                    watching.run(setup.step, inputs) if how == "run" else setup.step(inputs)
                    setup.finish()
        except NonFiniteError as error:
            return Outcome(None, [error.incident], [], number)
        outcome = Outcome(setup.fingerprint(), watching.incidents if watching else [], [])
    outcome.warnings = [str(one.message) for one in caught if one.category is RuntimeWarning]
    outcome.steps = watching and watching.step
    return outcome
