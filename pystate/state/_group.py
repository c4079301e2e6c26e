"""Creates the default process group, and shuts it down at exit."""

import atexit
import itertools
import json
import os
import socket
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
from pystate.state._ending import follow_ending, has_ended_well
from pystate.state._environment import TORCHRUN, Launch, read_address

# This variable tells a child process, such as a spawned DataLoader worker, that the rank in its
# environment belongs to its parent.
_HOLDER = "PYSTATE_RANK_HOLDER"

# Stores stay open, so that no rank finds the server gone when a group is destroyed and recreated.
_stores: dict[tuple[str, int, int], tuple[dist.Store, Iterator[int]]] = {}


def held_by_parent(launch: Launch) -> bool:
    """Return whether another process, this one's ancestor, has already joined as this rank."""
    holder_pid, _, held_rank = os.environ.get(_HOLDER, "").partition(" ")
    return held_rank == _describe_rank(launch) and holder_pid != str(os.getpid())


def create_group(launch: Launch, backend: str, options: dict[str, Any]) -> Launch:
    """Create the default process group. Return `launch` with its local rank and size filled in."""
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
            with _explaining_store_errors(launch, host, port):
                options["store"] = _open_store(launch, host, port, timeout)
                launch = _register_ranks(options["store"], launch, timeout)
    dist.init_process_group(backend, **options)
    follow_ending()
    atexit.register(_shut_down, weakref.ref(dist.group.WORLD), os.getpid())

    if launch.local_rank is None:
        launch = replace(launch, local_rank=launch.rank)
    # Export torchrun's variables, so that libraries such as accelerate see the same ranks.
    values = launch.rank, launch.size, launch.local_rank, launch.local_size
    exports |= {
        name: str(value) for name, value in zip(TORCHRUN, values, strict=True) if value is not None
    }
    os.environ.update(exports)
    os.environ[_HOLDER] = f"{os.getpid()} {_describe_rank(launch)}"
    return launch


def destroy_group(group: dist.ProcessGroup | None = None) -> None:
    if has_group():
        dist.destroy_process_group(group)
    if not has_group():
        os.environ.pop(_HOLDER, None)


def poll(done: Callable[[], bool], timeout: timedelta) -> bool:
    """Wait until `done()` is true, and return False on a timeout.

    Unlike a store's own wait, this can be interrupted with Ctrl-C.
    """
    deadline = time.monotonic() + timeout.total_seconds()
    pause = 0.001
    while not done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return True


def _describe_rank(launch: Launch) -> str:
    return f"{launch.rank}/{launch.size}@{os.getenv('MASTER_ADDR')}:{os.getenv('MASTER_PORT')}"


def _open_store(launch: Launch, host: str, port: int, timeout: timedelta) -> dist.Store:
    """Connect to rank 0's store, with a new key prefix for each attempt to create a group."""
    key = host, port, os.getpid()
    if key not in _stores:
        store = dist.TCPStore(
            host,
            port,
            world_size=None,
            is_master=launch.rank == 0,
            timeout=timeout,
            wait_for_workers=False,
            multi_tenant=True,
        )
        _stores[key] = store, itertools.count()
    shared, attempts = _stores[key]
    return dist.PrefixStore(f"pystate/{next(attempts)}", shared)


def _register_ranks(store: dist.Store, launch: Launch, timeout: timedelta) -> Launch:
    """Register in the store, wait for all ranks, and raise if their variables contradict.

    On a contradiction, torch itself would hang until its timeout. If the launcher gave no local
    rank, the returned `Launch` has one that is derived from the host names.
    """
    entry = json.dumps([launch.rank, launch.size, socket.gethostname()])
    store.append("roll", entry + "\n")  # type: ignore[attr-defined]
    registered: list[tuple[int, int, str]] = []

    def is_decided() -> bool:
        registered[:] = map(json.loads, store.get("roll").splitlines())
        return len(registered) >= launch.size or _find_contradiction(registered, launch) is not None

    complete = poll(is_decided, timeout)
    if contradiction := _find_contradiction(registered, launch):
        # The store ends with rank 0, so rank 0 waits until the others have seen the contradiction.
        store.add("stopped", 1)
        if launch.rank == 0:
            poll(lambda: store.add("stopped", 0) >= launch.size, timedelta(seconds=3))
        raise ValueError(contradiction)
    if not complete:
        absent = sorted(set(range(launch.size)) - {rank for rank, _, _ in registered})
        raise TimeoutError(
            f"Ranks {absent} had not started after {timeout.total_seconds():g} s. This process has "
            f"{launch}. Start that many, with the same MASTER_ADDR and MASTER_PORT."
        )
    if launch.local_rank is None:
        neighbours = sorted(rank for rank, _, host in registered if host == socket.gethostname())
        return replace(launch, local_rank=neighbours.index(launch.rank), local_size=len(neighbours))
    return launch


def _find_contradiction(registered: list[tuple[int, int, str]], launch: Launch) -> str | None:
    names = launch.variables or TORCHRUN
    for rank, size, host in registered:
        if size != launch.size:
            return (
                f"This process has {launch}, but rank {rank} on {host} has {names.size}={size}. "
                f"Give every process the same {names.size}, and each job its own MASTER_PORT."
            )
    rank, count = Counter(rank for rank, _, _ in registered).most_common(1)[0]
    if count > 1:
        return (
            f"{count} processes have {names.rank}={rank}. "
            f"Give each process its own {names.rank}, and each job its own MASTER_PORT."
        )
    return None


@contextmanager
def _explaining_store_errors(launch: Launch, host: str, port: int) -> Iterator[None]:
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
    """Destroy the group at exit, unless this is a forked child or the group has been replaced."""
    if pid != os.getpid() or not has_group() or dist.group.WORLD is not group():
        return
    # After a failure, NCCL would wait for ranks that are in a collective, or for its own.
    if has_ended_well() or set(backends_of().values()) == {"gloo"}:
        with suppress(RuntimeError):
            destroy_group()
