"""Follows what any DataLoader hands over: how long that takes, and on a GPU the latest batches.

A device-side assert leaves the GPU unreadable, and the script has usually let go of the host's
batch by then. This module takes no names from one that imports torch, as `journal` explains.
"""

import time
from collections import UserDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

import torch

from pystate._common import torch_internals
from pystate._common.patches import patched

_BATCHES_HELD = 3  # An assert may show only in the next batch, and a trainer may draw one ahead.
_MAX_BYTES_PER_BATCH = 32 << 20
_MAX_DEPTH, _MAX_ITEMS = 2, 32


class Deliveries:
    def __init__(self) -> None:
        self.seconds = 0.0
        """The time that this process has spent waiting for batches."""
        self.on_host: deque[Any] = deque(maxlen=_BATCHES_HELD)
        """The latest batches, oldest first, with None for all but their tensors on the host."""
        self._users = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._users += 1
        try:
            with patched("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", self._noting):
                yield
        finally:
            self._users -= 1
            if not self._users:
                self.on_host.clear()

    def _noting(self, get_batch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @wraps(get_batch)
        def get_and_note(iterator: Any) -> Any:
            if torch.compiler.is_compiling():
                return get_batch(iterator)
            start = time.perf_counter()
            batch = get_batch(iterator)
            self.seconds += time.perf_counter() - start
            if self._users and torch.cuda.is_initialized():
                with suppress(Exception), torch_internals.DisableTorchFunction():
                    self.on_host.append(_host_part(batch, [_MAX_BYTES_PER_BATCH], 0))
            return batch

        return get_and_note


deliveries = Deliveries()


def _host_part(value: Any, room: list[int], depth: int) -> Any:
    """New containers are made, since a script may put the device's tensors into its own."""
    if isinstance(value, torch.Tensor):
        if not value.is_cpu or value.requires_grad or value.layout != torch.strided:
            return None
        if value.nbytes > room[0]:
            return None
        room[0] -= value.nbytes
        return value
    value = value.data if isinstance(value, UserDict) else value  # A tokenizer's result is one.
    if depth > _MAX_DEPTH or not isinstance(value, (dict, list, tuple)) or len(value) > _MAX_ITEMS:
        return None
    if isinstance(value, dict):
        return {key: _host_part(item, room, depth + 1) for key, item in dict.items(value)}
    return [_host_part(item, room, depth + 1) for item in value]
