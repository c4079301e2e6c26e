"""DDP around the user's model, for as long as it trains."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pystate._common.distributed import has_dtensors, is_dtensor
from pystate.trainer._core.context import Context
from pystate.trainer._core.fsdp1 import outermost_units


class _Transparent(DistributedDataParallel):
    """Callbacks that were written for one process find the model's attributes and keys."""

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
    """Gives the wrapper, if one is needed."""
    model = ctx.model
    if ctx._run_state.ranks.shares == 1 or _is_parallel(model):
        yield None
        return
    # This also keeps DDP from reordering its buckets after the first step, which would change the
    # order of the sums, and so make a resumed run differ.
    wrapper = ctx.model = _Transparent(model, find_unused_parameters=True)
    wrapper.training = model.training
    own = set(model.parameters())
    for group in ctx.run.optimizer.param_groups:
        for parameter in group["params"]:
            if parameter not in own:
                dist.broadcast(parameter.detach(), 0)
    try:
        yield wrapper
        # DDP does this before each forward, so the last batch's statistics are still each rank's.
        if wrapper.modules_buffers:
            wrapper._sync_buffers()
    finally:
        ctx.model = model
        wrapper._remove_autograd_hooks()


def reshard(model: nn.Module) -> None:
    """After a forward with no backward, FSDP2 leaves the root's weights gathered."""
    for module in _fsdp2_units(model):
        module.reshard()


def ranks_on_one_batch(model: nn.Module, size: int) -> Literal["none", "some", "all"]:
    """Under tensor parallelism, several ranks work on one batch."""
    shards: list[Any] = list(filter(is_dtensor, model.parameters())) if size > 1 else []
    if not shards:
        return "none"
    if not _fsdp2_units(model):
        return "all" if all(one.device_mesh.size() == size for one in shards) else "some"
    cuts = (sum(not placement.is_replicate() for placement in x.placements) for x in shards)
    return "some" if max(cuts) > 1 else "none"  # FSDP2 makes one cut of each weight.


def _fsdp2_units(model: nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [module for module in model.modules() if isinstance(module, kind)] if kind else []


def _is_parallel(model: nn.Module) -> bool:
    has_ddp = any(isinstance(one, DistributedDataParallel) for one in model.modules())
    return has_ddp or has_dtensors(model) or bool(outermost_units(model))
