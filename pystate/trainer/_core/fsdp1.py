"""Support for FullyShardedDataParallel (FSDP1).

Its shards are plain tensors, so only FSDP itself can gather them into full ones.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from pystate._common.wrappers import loaded_class


def outermost_units(model: nn.Module) -> list[Any]:
    """The FSDP1 wrappers in a model that no other wrapper encloses."""
    fsdp_class = loaded_class("FullyShardedDataParallel")
    if not fsdp_class:
        return []
    if isinstance(model, fsdp_class):
        return [model]
    return [unit for child in model.children() for unit in outermost_units(child)]


@contextmanager
def full_state_dicts(model: nn.Module) -> Iterator[Any]:
    """Within the block, every rank saves and loads full tensors. Yields the FSDP class."""
    from torch.distributed import fsdp

    fsdp_class = fsdp.FullyShardedDataParallel
    # On the CPU, offloading makes no copy, so all the optimizer's moments would share one buffer.
    offloads = outermost_units(model)[0].compute_device.type != "cpu"
    config = fsdp.FullOptimStateDictConfig(offload_to_cpu=offloads)
    with warnings.catch_warnings():
        # This API is deprecated, but its successor steps an optimizer that has no state yet.
        warnings.simplefilter("ignore", FutureWarning)
        with fsdp_class.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, None, config):
            yield fsdp_class


def full_optimizer_state(model: nn.Module, optimizer: Any) -> dict[str, Any]:
    """The optimizer's state dict, gathered if the model is under FSDP1. Every rank must call this.

    Under FSDP1 the parameters are keyed by name, not by index.
    """
    if not outermost_units(model):
        return optimizer.state_dict()  # type: ignore[no-any-return]
    with full_state_dicts(model) as fsdp_class:
        return fsdp_class.optim_state_dict(model, optimizer)  # type: ignore[no-any-return]
