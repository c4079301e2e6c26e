"""Follows what any DataLoader hands over: how long that takes, and on a GPU the latest batches.

A device-side assert leaves the GPU unreadable, and the script has usually let go of the host's
batch by then. This module takes no names from one that imports torch, as `journal` explains.
"""

import time
from collections import UserDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from functools import wraps
from typing import Any, NamedTuple

import torch

from pystate._common import nested, torch_internals
from pystate._common.epochs import epochs
from pystate._common.patches import patched

# An assert may show only in the next batch, and a trainer may draw a whole update's batches ahead.
_WHOLE_BATCHES, _OLDER_BATCHES = 3, 128
_BYTES_OF_A_WHOLE_BATCH, _BYTES_OF_AN_OLDER_BATCH = 32 << 20, 256 << 10
_MAX_DEPTH, _MAX_ITEMS = 2, 32
_FIRST_LEARNT, _LEARNING_PERIOD, _MAX_VALUES, _MAX_PATHS = 16, 64, 4096, 64


class Delivery(NamedTuple):
    steps: int
    """Those of all optimizers by then."""
    batch: Any
    """Dicts and lists of the host's tensors, with None for anything else."""


class Deliveries:
    def __init__(self) -> None:
        self.seconds = 0.0
        """The time that this process has spent waiting for batches."""
        self.passed: dict[Any, set[int]] = {}
        """Some of the integers that earlier batches have held without harm, by their path."""
        self._whole: deque[Delivery] = deque()
        self._older: deque[Delivery] = deque(maxlen=_OLDER_BATCHES)
        self._users = self._passed_count = 0

    @property
    def on_host(self) -> list[Any]:
        """The batches that may be behind an assert, newest first."""
        return [one.batch for one in (*self._older, *self._whole)][::-1]

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._users += 1
        try:
            with patched("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", self._noting):
                yield
        finally:
            self._users -= 1
            if not self._users:
                self._whole, self.passed, self._passed_count = deque(), {}, 0
                self._older.clear()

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
                    self._hold(batch)
            return batch

        return get_and_note

    def _hold(self, batch: Any) -> None:
        """Older batches keep copies of their integers. A worker's tensor holds a file open."""
        steps = epochs.steps
        self._whole.append(Delivery(steps, _host_part(batch, [_BYTES_OF_A_WHOLE_BATCH], False)))
        if len(self._whole) > _WHOLE_BATCHES:
            drawn_at, older = self._whole.popleft()
            if drawn_at >= steps - 1:
                older = _host_part(older, [_BYTES_OF_AN_OLDER_BATCH], True)
            self._older.append(Delivery(drawn_at, older))
        while self._older and self._older[0].steps < steps - 1:
            self._learn(self._older.popleft().batch)

    def _learn(self, batch: Any) -> None:
        self._passed_count += 1
        if self._passed_count <= _FIRST_LEARNT or not self._passed_count % _LEARNING_PERIOD:
            for path, tensor in nested.tensor_leaves(batch):
                has_room = path in self.passed or len(self.passed) < _MAX_PATHS
                if has_room and not tensor.is_floating_point():
                    values = self.passed.setdefault(path, set())
                    if len(values) < _MAX_VALUES:
                        values.update(tensor.flatten()[:_MAX_VALUES].tolist())


deliveries = Deliveries()


def _host_part(value: Any, room: list[int], copies_integers: bool, depth: int = 0) -> Any:
    """New containers are made, since a script may put the device's tensors into its own."""
    if isinstance(value, torch.Tensor):
        is_plain = value.is_cpu and value.layout == torch.strided and not value.requires_grad
        if (
            not is_plain
            or value.nbytes > room[0]
            or (copies_integers and value.is_floating_point())
        ):
            return None
        room[0] -= value.nbytes
        return value.clone() if copies_integers else value
    if isinstance(value, UserDict):  # A tokenizer's result is one.
        value = value.data
    elif is_dataclass(value) and not isinstance(value, dict):
        value = dict(nested.items_or_fields_of(value) or ())
    if depth > _MAX_DEPTH or not isinstance(value, (dict, list, tuple)) or len(value) > _MAX_ITEMS:
        return None
    items = dict.values(value) if isinstance(value, dict) else value
    parts = [_host_part(item, room, copies_integers, depth + 1) for item in items]
    return dict(zip(dict.keys(value), parts, strict=True)) if isinstance(value, dict) else parts
