"""Lets the ranks of one watch leave notes for each other in the process group's store.

Nothing here is a collective, so no rank depends on another to get as far.
"""

import pickle
import time
import zlib
from collections import Counter
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from pystate._common import torch_internals
from pystate._common.distributed import own_rank
from pystate.monitor._stacks.ranks import RankGroup, count_collectives

_boards_by_key: Counter[str] = Counter()


class Board:
    """The notes of the watches that all ranks have opened under one name, at one point.

    If the rank that holds the store has ended, nothing can be posted and nothing is found.
    """

    def __init__(self, ranks: RankGroup, name: str) -> None:
        self._members = ranks.members
        point = count_collectives(ranks.groups[0])
        key = f"pystate/watch/{zlib.crc32(repr((ranks.members, name)).encode())}/{point}"
        _boards_by_key[key] += 1
        self._store = dist.PrefixStore(
            f"{key}/{_boards_by_key[key]}", torch_internals.default_store()
        )

    def post(self, topic: str, value: object) -> None:
        with suppress(RuntimeError):
            self._store.compare_set(topic, "", pickle.dumps(value))  # type: ignore[arg-type]

    def read(self, topic: str) -> Any:
        """The first value that was posted on this topic, or None."""
        with suppress(RuntimeError):
            return pickle.loads(self._store.get(topic)) if self._store.check([topic]) else None
        return None

    def remove(self, topic: str) -> None:
        with suppress(RuntimeError):
            self._store.delete_key(topic)

    def count(self, topic: str, more: int = 0) -> int:
        with suppress(RuntimeError):
            return int(self._store.add(topic, more))
        return 0

    def pool(self, topic: str, value: object) -> list[Any] | None:
        """Add this rank's value. The last rank to do so takes them all, and the others get None."""
        self.post(f"{topic}/{own_rank()}", value)
        if self.count(topic, 1) != len(self._members):
            return None
        keys = [f"{topic}/{rank}" for rank in self._members]
        with suppress(RuntimeError):
            values = list(map(pickle.loads, self._store.multi_get(keys)))
            for key in (topic, *keys):
                self.remove(key)
            return values
        return None

    def sign(self, topic: str) -> None:
        if self.count(f"{topic}/signatures", 1) == len(self._members):
            self.post(topic, True)

    def have_all_signed(self, topic: str, patience: float) -> bool:
        """Whether every rank has signed within `patience` seconds. All who ask get one answer."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and self.read(topic) is None:
            time.sleep(0.002)
        self.post(topic, False)
        return bool(self.read(topic))
