"""Keeps a loader's workers alive until the checkpoint that a SIGTERM asks for is saved.

torchrun and Slurm send it to every process of the job, and torch raises as soon as a worker dies.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader


@contextmanager
def sparing_workers(loader: Any) -> Iterator[None]:
    """Those that start in here obey only this process's SIGTERM, by which torch ends them."""
    if not (isinstance(loader, DataLoader) and hasattr(signal, "sigwaitinfo")):
        yield
        return
    own = loader.worker_init_fn
    loader.worker_init_fn = partial(_start_worker, os.getpid(), own)
    try:
        yield
    finally:
        loader.worker_init_fn = own


def _start_worker(owner: int, own: Any, number: int) -> None:
    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != owner:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
    if own is not None:
        own(number)
