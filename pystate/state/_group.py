"""Creates the default process group, and shuts it down at exit."""

import atexit
import itertools
import json
import os
import socket
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from pystate._common.distributed import backends_of, has_group
from pystate.state._environment import TORCHRUN, Launch, read_address

# Tells a child process, such as a spawned DataLoader worker, that its variables are its parent's.
_HOLDER = "PYSTATE_RANK_HOLDER"

# Kept open, so that no rank finds the server gone when a group is destroyed and made again.
_stores: dict[tuple[str, int, int], tuple[dist.Store, Iterator[int]]] = {}


def held_by_parent(launch: Launch) -> bool:
    holder, _, place = os.environ.get(_HOLDER, "").partition(" ")
    return place == _describe_place(launch) and holder != str(os.getpid())


def create_group(launch: Launch, backend: str, options: dict[str, Any]) -> Launch:
    """Meet the other ranks. Returns `launch` with its local rank and size filled in."""
    if not dist.is_available() or not dist.is_backend_available(backend):
        raise ValueError(f"This build of torch has no backend {backend!r}. Pass backend='gloo'.")
    options = {**options, "rank": launch.rank, "world_size": launch.size}
    exports = {}
    if backend != "mpi" and not {"init_method", "store"} & options.keys():
        host, port = read_address(os.environ, launch)
        exports = {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
        # torchrun has counted its ranks already, and keeps the store itself.
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            timeout = options.get("timeout") or dist.constants.default_pg_timeout
            with _explaining(launch, host, port):
                options["store"] = _open_store(launch, host, port, timeout)
                launch = _call_roll(options["store"], launch, timeout)
    dist.init_process_group(backend, **options)
    atexit.register(_shut_down, weakref.ref(dist.group.WORLD), os.getpid())

    if launch.local_rank is None:
        launch = replace(launch, local_rank=launch.rank)
    # Libraries that know only torchrun's variables, accelerate among them, then agree with us.
    place = launch.rank, launch.size, launch.local_rank, launch.local_size
    exports |= {name: str(n) for name, n in zip(TORCHRUN, place, strict=True) if n is not None}
    os.environ.update(exports)
    os.environ[_HOLDER] = f"{os.getpid()} {_describe_place(launch)}"
    return launch


def destroy_group(group: dist.ProcessGroup | None = None) -> None:
    if has_group():
        dist.destroy_process_group(group)
    if not has_group():
        os.environ.pop(_HOLDER, None)


def poll(done: Callable[[], bool], timeout: timedelta) -> bool:
    """Whether `done` came true in time. Unlike a store's own wait, Ctrl-C can end this."""
    deadline, pause = time.monotonic() + timeout.total_seconds(), 0.001
    while not done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return True


def _describe_place(launch: Launch) -> str:
    return f"{launch.rank}/{launch.size}@{os.getenv('MASTER_ADDR')}:{os.getenv('MASTER_PORT')}"


def _open_store(launch: Launch, host: str, port: int, timeout: timedelta) -> dist.Store:
    key = host, port, os.getpid()
    if key not in _stores:
        store = dist.TCPStore(
            *(host, port, None, launch.rank == 0, timeout),
            wait_for_workers=False,
            multi_tenant=True,
        )
        _stores[key] = store, itertools.count()
    shared, attempts = _stores[key]
    return dist.PrefixStore(f"pystate/{next(attempts)}", shared)


def _call_roll(store: dist.Store, launch: Launch, timeout: timedelta) -> Launch:
    """Compare every process's variables. On a contradiction torch would wait out its timeout."""
    answer = json.dumps([launch.rank, launch.size, socket.gethostname()])
    store.append("roll", answer + "\n")  # type: ignore[attr-defined]
    roll: list[tuple[int, int, str]] = []

    def settled() -> bool:
        roll[:] = map(json.loads, store.get("roll").splitlines())
        return len(roll) >= launch.size or _contradiction(roll, launch) is not None

    complete = poll(settled, timeout)
    if contradiction := _contradiction(roll, launch):
        # The store goes with rank 0, so it stays until the others have read why they stop.
        store.add("stopped", 1)
        if launch.rank == 0:
            poll(lambda: store.add("stopped", 0) >= launch.size, timedelta(seconds=3))
        raise ValueError(contradiction)
    if not complete:
        absent = sorted(set(range(launch.size)) - {rank for rank, _, _ in roll})
        raise TimeoutError(
            f"Ranks {absent} had not started after {timeout.total_seconds():g} s. This process has "
            f"{launch}. Start that many, with the same MASTER_ADDR and MASTER_PORT."
        )
    if launch.local_rank is None:
        neighbours = sorted(rank for rank, _, host in roll if host == socket.gethostname())
        return replace(launch, local_rank=neighbours.index(launch.rank), local_size=len(neighbours))
    return launch


def _contradiction(roll: list[tuple[int, int, str]], launch: Launch) -> str | None:
    names = launch.variables or TORCHRUN
    for rank, size, host in roll:
        if size != launch.size:
            return (
                f"This process has {launch}, but rank {rank} on {host} has {names.size}={size}. "
                f"Give every process the same {names.size}, and each job its own MASTER_PORT."
            )
    rank, count = Counter(rank for rank, _, _ in roll).most_common(1)[0]
    if count > 1:
        return (
            f"{count} processes have {names.rank}={rank}. "
            f"Give each process its own {names.rank}, and each job its own MASTER_PORT."
        )
    return None


@contextmanager
def _explaining(launch: Launch, host: str, port: int) -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        advice = (
            "Check that no other process has that rank or uses that port"
            if launch.rank == 0
            else "Check that rank 0 is running, and can be reached there"
        )
        cause = str(error).partition("\n")[0]
        raise RuntimeError(
            f"This process ({launch}) could not meet the others at MASTER_ADDR={host}, "
            f"MASTER_PORT={port}: {cause}. {advice}."
        ) from error


def _shut_down(group: Callable[[], object], pid: int) -> None:
    if pid != os.getpid() or not has_group() or dist.group.WORLD is not group():
        return
    # After an uncaught exception, NCCL would wait for collectives that can never finish.
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if not crashed or set(backends_of().values()) == {"gloo"}:
        with suppress(RuntimeError):
            destroy_group()
