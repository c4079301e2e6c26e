"""FullyShardedDataParallel, whose shards are plain tensors that only it can put together."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from pystate._common.wrappers import loaded_class


def outermost_units(model: nn.Module) -> list[Any]:
    kind = loaded_class("FullyShardedDataParallel")
    if not kind or isinstance(model, kind):
        return [model] if kind else []
    return [unit for child in model.children() for unit in outermost_units(child)]


@contextmanager
def whole_state_dicts(model: nn.Module) -> Iterator[Any]:
    """Inside, every rank gets and gives whole tensors. It yields FSDP's class."""
    from torch.distributed import fsdp

    kind = fsdp.FullyShardedDataParallel
    # Offloading from the CPU makes no copy, and torch would then give all moments one buffer.
    offloads = outermost_units(model)[0].compute_device.type != "cpu"
    config = fsdp.FullOptimStateDictConfig(offload_to_cpu=offloads)
    with warnings.catch_warnings():
        # The successor that torch recommends steps an optimizer that has no state yet.
        warnings.simplefilter("ignore", FutureWarning)
        with kind.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, None, config):
            yield kind


def whole_optimizer_state(model: nn.Module, optimizer: Any) -> dict[str, Any]:
    """Every rank calls this. Under FSDP, parameters stand in it by name and not by number."""
    if not outermost_units(model):
        return optimizer.state_dict()  # type: ignore[no-any-return]
    with whole_state_dicts(model) as kind:
        return kind.optim_state_dict(model, optimizer)  # type: ignore[no-any-return]
