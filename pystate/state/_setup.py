"""Works out this process's place and device on first use, joining the others if there are any."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from pystate._common.distributed import backends_of, has_group
from pystate.state._environment import TORCHRUN, Launch, read_flag, read_launch, read_number
from pystate.state._group import create_group, held_by_parent
from pystate.state._peer import accelerate_state
from pystate.state._types import DistributedType


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def select_device(device: torch.device) -> None:
    if device.type not in ("cpu", "meta", "mps") and device.index is not None:
        torch.get_device_module(device).set_device(device)


def set_up(cpu: bool, options: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a new PartialState. `options` are those of `init_process_group`."""
    env = os.environ
    debug = read_flag(env, "ACCELERATE_DEBUG_MODE")
    fork_launched = read_flag(env, "FORK_LAUNCHED")
    cpu = read_flag(env, "ACCELERATE_USE_CPU") or cpu
    peer = accelerate_state("PartialState")
    chosen = torch.device("cpu") if cpu else peer.device if peer else _device_from_environment()
    device = chosen or default_device()

    adopted = has_group()
    launch = _adopted_launch(device) if adopted else _launch(options)
    if launch.size > 1 and device.type == "mps":
        device = torch.device("cpu")  # which has collectives
    # `torchrun --nproc-per-node 1` gets a group where accelerate makes one: DDP needs it.
    alone_in_a_group = launch.variables == TORCHRUN and {"LOCAL_RANK", "MASTER_ADDR"} <= env.keys()
    grouped = adopted or launch.size > 1 or (alone_in_a_group and (cpu or device.type == "cuda"))

    backend, applied = None, {} if adopted else options
    if adopted:
        backend = str(dist.get_backend())
        if backend == "undefined":  # The script has left the choice to torch.
            backend = backends_of().get(device.type) or dist.get_backend_config()
    elif grouped:
        options = dict(options)
        backend = options.pop("backend", None) or dist.get_default_backend_for_device(device)
        if not held_by_parent(launch):
            launch = create_group(launch, backend, options)
            _share_cores(launch, device)
    if grouped and device.type != "cpu" and device.index is None:
        count = torch.get_device_module(device).device_count()
        device = torch.device(device.type, (launch.local_rank or 0) % count)
    select_device(device)

    kind = "NO" if backend is None else f"MULTI_{device.type.upper()}"
    return {
        "backend": backend,
        "debug": debug,
        "device": device,
        "distributed_type": DistributedType.__members__.get(kind, DistributedType.MULTI_GPU),
        "fork_launched": fork_launched,
        "local_process_index": launch.local_rank or 0,
        "num_processes": launch.size,
        "process_index": launch.rank,
        # As text, because a store cannot be pickled and scripts pickle their state.
        "_options": {name: repr(value) for name, value in applied.items()},
    }


def _device_from_environment() -> torch.device | None:
    name = os.environ.get("ACCELERATE_TORCH_DEVICE")
    try:
        return torch.device(name) if name else None
    except RuntimeError:
        raise ValueError(
            f"ACCELERATE_TORCH_DEVICE={name!r} is no device. Use one like 'cpu' or 'cuda:0'."
        ) from None


def _launch(options: dict[str, Any]) -> Launch:
    """From the environment, in which `rank=` and `world_size=` replace their variables."""
    given = {TORCHRUN.rank: options.get("rank", -1), TORCHRUN.size: options.get("world_size", -1)}
    return read_launch({**os.environ, **{name: str(n) for name, n in given.items() if n != -1}})


def _adopted_launch(device: torch.device) -> Launch:
    """No collective can help here: the other ranks may never make a state."""
    launch = Launch(dist.get_rank(), dist.get_world_size(), read_number(os.environ, "LOCAL_RANK"))
    if launch.local_rank is None:
        with suppress(ValueError):  # the group exists, whatever the variables say
            told = read_launch(os.environ)
            if (told.rank, told.size) == (launch.rank, launch.size):
                launch = told
    if launch.local_rank is None:
        on_cpu = device.type in ("cpu", "mps", "meta")
        per_machine = launch.size if on_cpu else torch.get_device_module(device).device_count()
        launch = replace(launch, local_rank=launch.rank % per_machine)
    return launch


def _share_cores(launch: Launch, device: torch.device) -> None:
    """Ranks that each start a thread for every core slow one another down many times over."""
    if device.type == "cpu" and launch.local_size and not os.environ.get("OMP_NUM_THREADS"):
        fair = max(1, (os.cpu_count() or 1) // launch.local_size)
        torch.set_num_threads(min(fair, torch.get_num_threads()))
