"""Works out this process's rank and device on first use, and joins the other ranks if any exist."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from pystate._common.distributed import backends_of, has_group, yield_to_gloo_at_exit
from pystate.state._environment import (
    TORCHRUN,
    Launch,
    is_from_lightning,
    read_flag,
    read_launch,
    read_number,
)
from pystate.state._group import create_group, held_by_parent
from pystate.state._peer import accelerate_state
from pystate.state._types import DistributedType

_ALONE = "PYSTATE_BEGAN_ALONE"


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def select_device(device: torch.device) -> None:
    if device.type not in ("cpu", "meta", "mps") and device.index is not None:
        torch.get_device_module(device).set_device(device)


def set_up(cpu: bool, options: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of a new PartialState. `options` are for `init_process_group`."""
    env = os.environ
    debug = read_flag(env, "ACCELERATE_DEBUG_MODE")
    fork_launched = read_flag(env, "FORK_LAUNCHED")
    cpu = read_flag(env, "ACCELERATE_USE_CPU") or cpu
    peer = accelerate_state("PartialState")
    if cpu:
        device = torch.device("cpu")
    else:
        device = (peer.device if peer else _device_from_environment()) or default_device()

    adopted = has_group()
    launch = _adopted_launch(device) if adopted else _launch(options)
    if launch.size > 1 and device.type == "mps":
        device = torch.device("cpu")  # MPS has no collectives.
    # `torchrun --nproc-per-node 1` gets a group where accelerate makes one: DDP needs it.
    alone_in_a_group = launch.variables == TORCHRUN and {"LOCAL_RANK", "MASTER_ADDR"} <= env.keys()
    uses_group = adopted or launch.size > 1 or (alone_in_a_group and (cpu or device.type == "cuda"))

    # Lightning starts its other ranks by running the script again. If rank 0 made its state before
    # that, it acts alone, and no other rank may wait for it.
    if not uses_group:
        env[_ALONE] = "1"
    is_left_alone = not adopted and is_from_lightning(env) and _ALONE in env

    backend = None
    applied_options = {} if adopted else options
    if adopted:
        backend = str(dist.get_backend())
        if backend == "undefined":  # The script has left the choice to torch.
            backend = backends_of().get(device.type) or dist.get_backend_config()
    elif uses_group and not is_left_alone:
        options = dict(options)
        backend = options.pop("backend", None) or dist.get_default_backend_for_device(device)
        if not held_by_parent(launch):
            launch = create_group(launch, backend, options)
            _share_cores(launch, device)
    if backend is not None:
        yield_to_gloo_at_exit()
    if uses_group and device.type != "cpu" and device.index is None:
        count = torch.get_device_module(device).device_count()
        device = torch.device(device.type, (launch.local_rank or 0) % count)
    select_device(device)

    type_name = "NO" if backend is None else f"MULTI_{device.type.upper()}"
    return {
        "backend": backend,
        "debug": debug,
        "device": device,
        "distributed_type": DistributedType.__members__.get(type_name, DistributedType.MULTI_GPU),
        "fork_launched": fork_launched,
        "local_process_index": launch.local_rank or 0,
        "num_processes": launch.size,
        "process_index": launch.rank,
        # The options are kept as text, because scripts pickle their state and a store cannot be
        # pickled.
        "_options": {name: repr(value) for name, value in applied_options.items()},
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
    """Read the launcher's variables. The options `rank` and `world_size` override them."""
    given = {TORCHRUN.rank: options.get("rank", -1), TORCHRUN.size: options.get("world_size", -1)}
    return read_launch(
        {**os.environ, **{name: str(value) for name, value in given.items() if value != -1}}
    )


def _adopted_launch(device: torch.device) -> Launch:
    """Read the ranks from an existing process group, and work out the local rank.

    This cannot use a collective, because the other ranks may never create a state.
    """
    launch = Launch(dist.get_rank(), dist.get_world_size(), read_number(os.environ, "LOCAL_RANK"))
    if launch.local_rank is None:
        with suppress(ValueError):  # The group exists, so invalid variables do not matter.
            from_environment = read_launch(os.environ)
            if (from_environment.rank, from_environment.size) == (launch.rank, launch.size):
                launch = from_environment
    if launch.local_rank is None:
        on_cpu = device.type in ("cpu", "mps", "meta")
        per_machine = launch.size if on_cpu else torch.get_device_module(device).device_count()
        launch = replace(launch, local_rank=launch.rank % per_machine)
    return launch


def _share_cores(launch: Launch, device: torch.device) -> None:
    """Divide a machine's cores among its CPU ranks, which are much slower if oversubscribed."""
    if device.type == "cpu" and launch.local_size and not os.environ.get("OMP_NUM_THREADS"):
        cores_per_rank = max(1, (os.cpu_count() or 1) // launch.local_size)
        torch.set_num_threads(min(cores_per_rank, torch.get_num_threads()))
