"""Helpers for process groups and DTensors. Nothing here creates a group."""

import atexit
import sys
import time
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pystate._common import torch_internals

T = TypeVar("T")
CPU = torch.device("cpu")
_last_rank = 0


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int:
    """The last known one once the group is destroyed, since a run's last checks come after that."""
    global _last_rank
    if has_group():
        _last_rank = dist.get_rank()
    return _last_rank


def backends_of(group: Any = None) -> dict[str, str]:
    """Return the group's backend for each device type.

    `dist.get_backend` is no substitute: it says "undefined" if the script named no backend.
    """
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def uses_nccl() -> bool:
    return "nccl" in backends_of().values()


@cache
def yield_to_gloo_at_exit() -> None:
    """Give gloo's threads a turn before Python ends.

    After a collective has returned, its thread needs the GIL to free the tensors, and aborts the
    process if Python ends first. The threads cannot be joined: they live as long as any reference
    to the group, and torch keeps some in default arguments, even after the group is destroyed.
    """
    atexit.register(time.sleep, 0.05)


def is_first_rank_to_ask(key: str) -> bool:
    """Return True on only the first rank that asks with this key, without waiting for others."""
    if not has_group() or dist.get_world_size() == 1:
        return True
    try:
        return bool(torch_internals.default_store().add(f"pystate/said/{key}", 1) == 1)
    except RuntimeError:  # The rank that holds the store has ended.
        return True


def collective_device(
    tensors: Iterable[Tensor] = (), accelerated: bool = False, group: Any = None
) -> torch.device:
    """Return the device on which a collective's tensors should lie.

    That is the CPU, unless the group has an accelerator's backend and either `accelerated` is set
    or the group has no CPU backend.
    """
    backends = backends_of(group)
    device_types = [
        device_type
        for device_type, name in backends.items()
        if device_type != "cpu" and name not in ("gloo", "mpi")
    ]
    if not device_types or ("cpu" in backends and not accelerated):
        return CPU
    # The tensors' device comes first, because a script that created the group itself may not have
    # set the current device.
    tensor_device = next(
        (tensor.device for tensor in tensors if tensor.device.type == device_types[0]), None
    )
    return tensor_device or torch.device(
        device_types[0], torch.get_device_module(device_types[0]).current_device()
    )


def share_objects(value: T, device: torch.device = CPU, group: Any = None) -> list[T]:
    """All-gather a picklable value. If `device` is a GPU, it is used instead of the current GPU."""
    values: list[Any] = [None] * dist.get_world_size(group)
    # gloo's threads cannot write to inference tensors.
    with torch.inference_mode(False), torch.accelerator.device_index(device.index):
        dist.all_gather_object(values, value, group)
    return values


def reduce_number(number: float, op: Any, device: torch.device, group: Any = None) -> float:
    """All-reduce one number in float64."""
    with torch.inference_mode(False):
        values = torch.tensor([number], dtype=torch.float64, device=device)
        dist.all_reduce(values, op, group)
    return values.item()


def is_dtensor(value: object) -> bool:
    # Importing DTensor takes a second, and no instance can exist before it has been imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def has_dtensors(model: torch.nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


def local(tensor: Any) -> Any:
    """Return a DTensor's local shard, or any other tensor itself, detached."""
    return (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()
