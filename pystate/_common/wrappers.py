"""The modules that other libraries put around a model, and that are no part of it."""

import sys

from torch import nn
from torch.nn.parallel import DistributedDataParallel

COMPILED_KEY = "_orig_mod"
INNER_KEYS = "module", "_fsdp_wrapped_module", COMPILED_KEY
"""A wrapper has its module under one of these."""
# Importing these is slow, and there can be no such wrapper before someone has.
_HOMES = {
    "FullyShardedDataParallel": "torch.distributed.fsdp.fully_sharded_data_parallel",
    "DeepSpeedEngine": "deepspeed.runtime.engine",
    "OptimizedModule": "torch._dynamo.eval_frame",
}


def loaded_class(name: str) -> tuple[type, ...]:
    """It is empty if the class has not been imported, so that `isinstance` takes it as it is."""
    found = getattr(sys.modules.get(_HOMES[name]), name, None)
    return () if found is None else (found,)


def wrapper_classes() -> tuple[type, ...]:
    return DistributedDataParallel, nn.DataParallel, *(x for n in _HOMES for x in loaded_class(n))


def wrapped_by(module: nn.Module) -> nn.Module | None:
    children = module._modules
    if "module" in children and isinstance(module, wrapper_classes()):
        return children["module"]
    return next((children[key] for key in INNER_KEYS[1:] if key in children), None)


def unwrapped(model: nn.Module) -> nn.Module:
    inner = wrapped_by(model)
    return model if inner is None else unwrapped(inner)


def spreads_over_devices(module: nn.Module) -> bool:
    """Whether it is any wrapper but the compiler's."""
    return COMPILED_KEY not in module._modules and wrapped_by(module) is not None


def is_redirection(forward: object) -> bool:
    """To pass through DDP, Lightning makes the user's step the `forward` of one call."""
    return getattr(forward, "__qualname__", "").startswith("_ForwardRedirection.")


def running_wrapper_of(module: nn.Module) -> nn.Module | None:
    """The DDP whose forward is calling it now."""
    ddp = DistributedDataParallel._active_ddp_module
    return ddp if ddp is not None and ddp._modules.get("module") is module else None
