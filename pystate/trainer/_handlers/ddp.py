"""Wraps the model in DDP while it trains, and detects parallelism that the user has applied."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pystate._common.distributed import has_dtensors, is_dtensor
from pystate._common.wrappers import loaded_class
from pystate.trainer._core.context import Context
from pystate.trainer._core.fsdp1 import outermost_units


class _TransparentDDP(DistributedDataParallel):
    """DDP that exposes the model's attributes and state dict keys, as callbacks expect them."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "module" not in vars(self).get("_modules", ()):
                raise
            return getattr(self.module, name)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)


@contextmanager
def data_parallel(ctx: Context) -> Iterator[DistributedDataParallel | None]:
    """Wrap `ctx.model` in DDP within the block. Yields the wrapper, or None if none is needed."""
    model = ctx.model
    if ctx._run_state.ranks.shares == 1 or _is_parallel(model):
        yield None
        return
    # find_unused_parameters also keeps DDP from rebuilding its buckets after the first step. That
    # would change the order of the sums, and so make a resumed run differ.
    wrapper = ctx.model = _TransparentDDP(model, find_unused_parameters=True)
    wrapper.training = model.training
    in_model = set(model.parameters())
    for group in ctx.run.optimizer.param_groups:
        for parameter in group["params"]:
            if parameter not in in_model:
                dist.broadcast(parameter.detach(), 0)
    try:
        yield wrapper
        # DDP syncs buffers before each forward, so after the last batch they differ by rank.
        if wrapper.modules_buffers:
            wrapper._sync_buffers()
    finally:
        ctx.model = model
        wrapper._remove_autograd_hooks()


def compute_device_of(model: nn.Module) -> torch.device | None:
    """The device on which a sharded model runs, wherever its shards lie. None for another model."""
    if units := outermost_units(model):
        return torch.device(units[0].compute_device)
    shard: Any = next(filter(is_dtensor, model.parameters()), None)
    if shard is None:
        return None
    kind = shard.device_mesh.device_type
    return torch.device(shard.device if shard.device.type == kind else kind)


def reshard(model: nn.Module) -> None:
    """Reshard FSDP2 modules. A forward with no backward leaves the root's weights gathered."""
    for module in _fsdp2_units(model):
        module.reshard()


def ranks_on_one_batch(model: nn.Module, size: int) -> Literal["none", "some", "all"]:
    """How many of the ranks work on the same batch, as they do under tensor parallelism."""
    shards: list[Any] = list(filter(is_dtensor, model.parameters())) if size > 1 else []
    if not shards:
        return "none"
    if not _fsdp2_units(model):
        return "all" if all(shard.device_mesh.size() == size for shard in shards) else "some"
    sharded_dims = (
        sum(not placement.is_replicate() for placement in weight.placements) for weight in shards
    )
    # FSDP2 shards a weight over one mesh dimension, so a second one means tensor parallelism.
    return "some" if max(sharded_dims) > 1 else "none"


def _fsdp2_units(model: nn.Module) -> list[Any]:
    kind = loaded_class("FSDPModule")
    return [module for module in model.modules() if isinstance(module, kind)] if kind else []


def _is_parallel(model: nn.Module) -> bool:
    has_ddp = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    return has_ddp or has_dtensors(model) or bool(outermost_units(model))
