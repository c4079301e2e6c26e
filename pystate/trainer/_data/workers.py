"""Keeps a loader's workers alive after SIGTERM, until the checkpoint is saved.

torchrun and Slurm send SIGTERM to every process of the job, and torch raises as soon as a worker
dies.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch.utils.data import DataLoader


@contextmanager
def shielding_workers(loader: Any) -> Iterator[None]:
    """Make the workers that start within the block ignore SIGTERM, unless this process sends it.

    The exception is needed because torch itself ends its workers with SIGTERM.
    """
    if not (isinstance(loader, DataLoader) and hasattr(signal, "sigwaitinfo")):
        yield
        return
    user_init = loader.worker_init_fn
    loader.worker_init_fn = partial(_start_worker, os.getpid(), user_init)
    # A worker can have other threads before `_start_worker` runs, so it must inherit the block.
    # A fork server would pass that on to all its later children, so its workers go without.
    context = loader.multiprocessing_context or multiprocessing
    can_inherit = loader.num_workers > 0 and context.get_start_method() != "forkserver"
    try:
        with _blocking_sigterm() if can_inherit else nullcontext():
            yield
    finally:
        loader.worker_init_fn = user_init


@contextmanager
def _blocking_sigterm() -> Iterator[None]:
    """A SIGTERM that arrives meanwhile is delivered afterwards."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _start_worker(parent_pid: int, user_init: Any, worker_id: int) -> None:
    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent_pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
    if user_init is not None:
        user_init(worker_id)
