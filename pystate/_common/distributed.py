"""The process group and DTensors, as every package needs them. Nothing here makes a group."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
CPU = torch.device("cpu")


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int:
    return dist.get_rank() if has_group() else 0


def backends_of(group: Any = None) -> dict[str, str]:
    """By the type of device. `get_backend` says "undefined" if the script has named none."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def uses_nccl() -> bool:
    return "nccl" in backends_of().values()


def is_first_to_say(key: str) -> bool:
    """True on one rank of all that ask with this key. It waits for no other."""
    if not has_group() or dist.get_world_size() == 1:
        return True
    try:
        return bool(dist.distributed_c10d._get_default_store().add(f"pystate/said/{key}", 1) == 1)
    except RuntimeError:  # The rank that holds the store has ended.
        return True


def collective_device(
    tensors: Iterable[Tensor] = (), accelerated: bool = False, group: Any = None
) -> torch.device:
    """The device to send from: the CPU unless `accelerated`, or the group has no backend for it."""
    backends = backends_of(group)
    kinds = [
        kind for kind, name in backends.items() if kind != "cpu" and name not in ("gloo", "mpi")
    ]
    if not kinds or ("cpu" in backends and not accelerated):
        return CPU
    # Their own device first: a script that made the group itself may not have made it current.
    own = next((tensor.device for tensor in tensors if tensor.device.type == kinds[0]), None)
    return own or torch.device(kinds[0], torch.get_device_module(kinds[0]).current_device())


def share_objects(value: T, device: torch.device = CPU, group: Any = None) -> list[T]:
    """Every rank's value. A GPU as `device` is used in the place of the current one."""
    values: list[Any] = [None] * dist.get_world_size(group)
    # gloo's threads cannot write to inference tensors.
    with torch.inference_mode(False), torch.accelerator.device_index(device.index):
        dist.all_gather_object(values, value, group)
    return values


def reduce_number(number: float, op: Any, device: torch.device, group: Any = None) -> float:
    with torch.inference_mode(False):
        values = torch.tensor([number], dtype=torch.float64, device=device)
        dist.all_reduce(values, op, group)
    return values.item()


def is_dtensor(value: object) -> bool:
    # Importing it takes a second, and there can be none before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def has_dtensors(model: torch.nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


def local(tensor: Any) -> Any:
    """This rank's part, outside autograd."""
    return (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()
