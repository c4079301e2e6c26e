"""Barriers, and blocks that some ranks run before the others."""

import itertools
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from pystate._common import torch_internals
from pystate._common.distributed import has_group, share_objects, uses_nccl
from pystate.state._group import poll

Timeout = timedelta | float | None


@dataclass
class _BlockState:
    """One process group's open blocks. All ranks pass the same barriers in the same order."""

    open: list[str] = field(default_factory=list)
    # Once the ranks have shared a failure, they skip the block's remaining barriers.
    failure: str | None = None
    timed_waits: Iterator[int] = field(default_factory=itertools.count)


_block_states: "weakref.WeakKeyDictionary[object, _BlockState]" = weakref.WeakKeyDictionary()


def as_timedelta(timeout: Timeout) -> timedelta | None:
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, (int, float)) or not 0 < seconds < timedelta.max.total_seconds():
        raise ValueError(f"timeout={timeout!r} must be a positive timedelta or number of seconds.")
    return timedelta(seconds=seconds)


def open_block() -> str | None:
    """Return the name of the outermost block such as `main_process_first` that is open, or None."""
    block_state = _block_states.get(dist.group.WORLD)
    return block_state.open[0] if block_state and block_state.open else None


def wait_for_everyone(timeout: timedelta | None) -> None:
    if open_block():
        return  # The other ranks are waiting for this one to leave the block.
    _await_arrivals("wait_for_everyone", timeout)
    on_gpu = uses_nccl()
    dist.barrier(device_ids=[torch.cuda.current_device()] if on_gpu else None)


@contextmanager
def ordered_block(name: str, first: bool, timeout: timedelta | None) -> Iterator[None]:
    """Run the block on the `first` ranks, then on the rest. If it fails on one, all raise."""
    block_state = _block_states.setdefault(dist.group.WORLD, _BlockState())
    if name in block_state.open:
        yield
        return
    outermost = not block_state.open

    def leave() -> None:
        if first:
            _synchronise(block_state, name, timeout)  # This lets the other ranks enter.
        if outermost:
            _synchronise(
                block_state, name, timeout
            )  # This waits for them, and raises if one failed.

    block_state.open.append(name)
    try:
        if not first:
            _synchronise(block_state, name, timeout)
        try:
            yield
        except KeyboardInterrupt:
            raise  # This process is exiting, and must not wait.
        except GeneratorExit:  # The block is in a generator that was closed early.
            leave()
            raise
        except BaseException as error:
            # This rank's exception matters more than a failure to tell the others.
            with suppress(RuntimeError, TimeoutError):
                _synchronise(
                    block_state,
                    name,
                    timeout,
                    "".join(traceback.format_exception_only(error)).strip(),
                )
            raise
        leave()
    finally:
        block_state.open.pop()
        if outermost:
            block_state.failure = None


@contextmanager
def torch_distributed_zero_first(local_rank: int) -> Iterator[None]:
    """Run a `with` block on local rank 0 first, and then on all the other ranks.

    All ranks leave the block together. Collectives must not be called inside it.

    Args:
        local_rank: This process's rank on its machine. With -1, or without a process group, the
            block simply runs.

    Raises:
        RuntimeError: The block raised on another rank. The message includes that rank's error.
    """
    if local_rank == -1 or not has_group():
        yield
        return
    # If the script has not selected a GPU, every rank would run the barrier on GPU 0.
    on_default_gpu = uses_nccl() and torch.cuda.current_device() == 0
    with (
        torch.cuda.device(local_rank % torch.cuda.device_count())
        if on_default_gpu
        else nullcontext(),
        ordered_block("torch_distributed_zero_first", local_rank == 0, None),
    ):
        yield


def _synchronise(
    block_state: _BlockState, name: str, timeout: timedelta | None, failure: str | None = None
) -> None:
    """Wait for all ranks and share any `failure`. Raise a RuntimeError if a rank has failed."""
    if block_state.failure is None:
        try:
            _await_arrivals(name, timeout)
            failures = share_objects(failure and failure[:2000])
        except (RuntimeError, TimeoutError) as error:
            block_state.failure = f"{name}: the ranks could not meet: {error}"
            raise
        for rank, text in enumerate(failures):
            if text is not None:
                block_state.failure = f"{name}: the block failed on rank {rank}, with {text}"
                break
    if block_state.failure is not None:
        raise RuntimeError(block_state.failure)


def _await_arrivals(name: str, timeout: timedelta | None) -> None:
    """Wait up to `timeout` for all ranks to arrive, by polling the store.

    A collective cannot do this: it cannot wait longer than its group's timeout, and the group does
    not survive a collective that times out.
    """
    if timeout is None:
        return
    number = next(_block_states.setdefault(dist.group.WORLD, _BlockState()).timed_waits)
    store = torch_internals.default_store()
    keys = [f"pystate/wait/{number}/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], "")
    if poll(lambda: store.check(keys), timeout):
        return
    absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
    if absent:
        # Otherwise a late rank would pass, and then wait for this one.
        store.delete_key(keys[dist.get_rank()])
        raise TimeoutError(
            f"{name}: rank {dist.get_rank()} waited {timeout.total_seconds():g} s for ranks "
            f"{absent}. If they are only slow, pass a longer timeout=, the same on every rank."
        )
