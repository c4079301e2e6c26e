"""Waiting for the other ranks, and letting some go first."""

import itertools
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from pystate._common.distributed import has_group, share_objects, uses_nccl
from pystate.state._group import poll

Timeout = timedelta | float | None


@dataclass
class _Turns:
    """One process group's open blocks. All its ranks pass the same meetings in the same order."""

    open: list[str] = field(default_factory=list)
    failure: str | None = None  # once the ranks have shared one, they meet no more in this block
    timed_waits: Iterator[int] = field(default_factory=itertools.count)


_turns: "weakref.WeakKeyDictionary[object, _Turns]" = weakref.WeakKeyDictionary()


def as_timedelta(timeout: Timeout) -> timedelta | None:
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, (int, float)) or not 0 < seconds < timedelta.max.total_seconds():
        raise ValueError(f"timeout={timeout!r} must be a positive timedelta or number of seconds.")
    return timedelta(seconds=seconds)


def open_block() -> str | None:
    """The name of the block that this rank is in, where the ranks do not run side by side."""
    turns = _turns.get(dist.group.WORLD)
    return turns.open[0] if turns and turns.open else None


def wait_for_everyone(timeout: timedelta | None) -> None:
    if open_block():
        return  # the others are waiting for this rank to leave it
    _await_arrivals("wait_for_everyone", timeout)
    on_gpu = uses_nccl()
    dist.barrier(device_ids=[torch.cuda.current_device()] if on_gpu else None)


@contextmanager
def going_first(name: str, first: bool, timeout: timedelta | None) -> Iterator[None]:
    """Run the block on the `first` ranks, then on the rest. If it fails on one, all raise."""
    turns = _turns.setdefault(dist.group.WORLD, _Turns())
    if name in turns.open:
        yield
        return
    outermost = not turns.open

    def leave() -> None:
        if first:
            _meet(turns, name, timeout)  # lets the others in
        if outermost:
            _meet(turns, name, timeout)  # learns how they fared

    turns.open.append(name)
    try:
        if not first:
            _meet(turns, name, timeout)
        try:
            yield
        except KeyboardInterrupt:
            raise  # this process is on its way out, and must not wait
        except GeneratorExit:  # a loop over a generator that holds the block has ended early
            leave()
            raise
        except BaseException as error:
            # Its own exception matters more than any trouble in telling the others.
            with suppress(RuntimeError, TimeoutError):
                _meet(turns, name, timeout, "".join(traceback.format_exception_only(error)).strip())
            raise
        leave()
    finally:
        turns.open.pop()
        if outermost:
            turns.failure = None


@contextmanager
def torch_distributed_zero_first(local_rank: int) -> Iterator[None]:
    """Let local rank 0 run the block before the others. With -1 or no group, just run it."""
    if local_rank == -1 or not has_group():
        yield
        return
    # A script that never chose its GPU would have every rank meet on the first.
    unchosen = uses_nccl() and torch.cuda.current_device() == 0
    with (
        torch.cuda.device(local_rank % torch.cuda.device_count()) if unchosen else nullcontext(),
        going_first("torch_distributed_zero_first", local_rank == 0, None),
    ):
        yield


def _meet(turns: _Turns, name: str, timeout: timedelta | None, failure: str | None = None) -> None:
    if turns.failure is None:
        try:
            _await_arrivals(name, timeout)
            failures = share_objects(failure and failure[:2000])
        except (RuntimeError, TimeoutError) as error:
            turns.failure = f"{name}: the ranks could not meet: {error}"
            raise
        for rank, text in enumerate(failures):
            if text is not None:
                turns.failure = f"{name}: the block failed on rank {rank}, with {text}"
                break
    if turns.failure is not None:
        raise RuntimeError(turns.failure)


def _await_arrivals(name: str, timeout: timedelta | None) -> None:
    """Wait in the store: a collective cannot outlast its group's timeout, nor survive its own."""
    if timeout is None:
        return
    number = next(_turns.setdefault(dist.group.WORLD, _Turns()).timed_waits)
    store = dist.distributed_c10d._get_default_store()
    keys = [f"pystate/wait/{number}/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], "")
    if poll(lambda: store.check(keys), timeout):
        return
    absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
    if absent:
        store.delete_key(keys[dist.get_rank()])  # or a late rank would go on to wait for us
        raise TimeoutError(
            f"{name}: rank {dist.get_rank()} waited {timeout.total_seconds():g} s for ranks "
            f"{absent}. If they are only slow, pass a longer timeout=, the same on every rank."
        )
