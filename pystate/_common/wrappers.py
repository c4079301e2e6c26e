"""Recognises the wrappers around a model: DDP, DataParallel, FSDP, DeepSpeed and torch.compile."""

import sys

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

COMPILED_KEY = "_orig_mod"
INNER_KEYS = "module", "_fsdp_wrapped_module", COMPILED_KEY
"""A wrapper holds the module that it wraps under one of these keys."""
# Importing these modules is slow, and no such wrapper can exist before they have been imported.
_DEFINING_MODULES = {
    "FullyShardedDataParallel": "torch.distributed.fsdp.fully_sharded_data_parallel",
    "FSDPModule": "torch.distributed.fsdp",
    "DeepSpeedEngine": "deepspeed.runtime.engine",
    "OptimizedModule": "torch._dynamo.eval_frame",
}
_WRAPPERS = "FullyShardedDataParallel", "DeepSpeedEngine", "OptimizedModule"


def loaded_class(name: str) -> tuple[type, ...]:
    """Return a wrapper class in a tuple for `isinstance`, which is empty if it is not imported."""
    wrapper_class = getattr(sys.modules.get(_DEFINING_MODULES[name]), name, None)
    return () if wrapper_class is None else (wrapper_class,)


def wrapper_classes() -> tuple[type, ...]:
    return (
        DistributedDataParallel,
        nn.DataParallel,
        *(kind for name in _WRAPPERS for kind in loaded_class(name)),
    )


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """Return the module that this wrapper holds, or None if it is not a wrapper."""
    children = module._modules
    if "module" in children and isinstance(module, wrapper_classes()):
        return children["module"]
    return next((children[key] for key in INNER_KEYS[1:] if key in children), None)


def unwrapped(model: nn.Module) -> nn.Module:
    inner = wrapped_by(model)
    return model if inner is None else unwrapped(inner)


def is_parallel_wrapper(module: nn.Module) -> bool:
    """Return whether a module is a parallel wrapper: any wrapper except torch.compile's."""
    return COMPILED_KEY not in module._modules and wrapped_by(module) is not None


def input_device_of(callee: object) -> torch.device | None:
    """Return the GPU to which a parallel module moves its inputs, or None if it moves none."""
    if not torch.cuda.is_initialized():
        return None
    if isinstance(callee, (DistributedDataParallel, nn.DataParallel)) and callee.device_ids:
        return torch.device("cuda", callee.device_ids[0])
    if isinstance(callee, loaded_class("FullyShardedDataParallel") + loaded_class("FSDPModule")):
        return torch.device("cuda", torch.cuda.current_device())
    return None


def is_redirection(forward: object) -> bool:
    """Return whether Lightning has swapped this `forward` in to run the user's step under DDP."""
    return getattr(forward, "__qualname__", "").startswith("_ForwardRedirection.")


def running_wrapper_of(module: nn.Module) -> nn.Module | None:
    """Return the DDP wrapper whose forward is currently calling this module, or None."""
    ddp = DistributedDataParallel._active_ddp_module
    return ddp if ddp is not None and ddp._modules.get("module") is module else None


def identity_of(module: nn.Module) -> int:
    """Return a key for a module, which may be unhashable. DataParallel's replicas share it."""
    return id(module._forward_hooks)
