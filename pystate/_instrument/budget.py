"""Counts the memory that is held for a replay."""

import gc
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from pystate.kernels._unwrap import has_storage

_MAX_OBJECTS_VISITED = 10_000
_PLAIN_TYPES = int, float, bool, str, type(None)


class Budget:
    """A limit on bytes. Bytes are charged to a holder, and refunded when the holder is freed.

    `free_something` releases some charged memory, and returns False if it has nothing to release.
    `counted_elsewhere` returns the bytes that the owner adds up itself, which is cheaper.
    """

    def __init__(
        self,
        limit: float,
        free_something: Callable[[], bool],
        counted_elsewhere: Callable[[], int] = int,
    ) -> None:
        self.limit = limit
        self._counted_elsewhere = counted_elsewhere
        self._free_something = free_something
        self._charges: dict[weakref.ref[Any], int] = {}
        self._freed: deque[weakref.ref[Any]] = deque()
        self._used = 0

    @property
    def used(self) -> int:
        while self._freed:
            self._used -= self._charges.pop(self._freed.pop())
        return self._used + self._counted_elsewhere()

    def make_room(self, nbytes: int) -> bool:
        """Free memory until `nbytes` more would fit, and return whether they do."""
        while nbytes <= self.limit < self.used + nbytes and self._free_something():
            pass
        return self.used + nbytes <= self.limit

    def charge(self, holder: object, nbytes: int) -> None:
        reference = weakref.ref(holder, self._freed.append)
        self._charges[reference] = self._charges.get(reference, 0) + nbytes
        self._used += nbytes


class Uncopied:
    """Holds an object that cannot be copied.

    The kept calls and the tape share one holder for each object. Otherwise `exclusive_bytes` would
    mistake the other holder's reference for one of the user's.
    """

    _by_id: ClassVar["weakref.WeakValueDictionary[int, Uncopied]"] = weakref.WeakValueDictionary()

    def __init__(self, value: Any) -> None:
        self.restored = value

    @classmethod
    def holding(cls, value: Any) -> Any:
        """The shared holder of `value`, or `value` itself if it is a scalar, string or parameter.

        Those cost nothing to keep, so they need no holder.
        """
        if type(value) in _PLAIN_TYPES or issubclass(type(value), nn.Parameter):
            return value
        return cls._by_id.setdefault(id(value), cls(value))


def exclusive_bytes(objects: list[Any]) -> int:
    """The bytes of the tensors and arrays that would be freed with the holder of these objects.

    The list must contain an object once for each reference that the holder has to it. An object
    that the user still refers to, such as a dataset, costs nothing to keep.
    """
    total = 0
    pending = _unshared(objects)
    for _ in range(_MAX_OBJECTS_VISITED):
        if not pending:
            break
        value = pending.pop()
        if has_storage(value) or type(value) is np.ndarray:
            total += value.nbytes
        elif issubclass(type(value), Tensor):
            # A subclass, such as a jagged tensor, wraps plain tensors.
            total += sum(part.nbytes for part in vars(value).values() if has_storage(part))
        else:
            children = gc.get_referents(value)
            pending += _unshared(children)
    return total


def _unshared(objects: list[Any]) -> list[Any]:
    """The objects that nothing refers to except their holder and this list."""
    # A new object, held in the same ways, gives the reference count of an unshared object.
    holder = [object()]
    objects += holder
    *counts, baseline = map(sys.getrefcount, objects)
    objects.pop()
    repeats = Counter(map(id, objects))
    # Each repeat adds two references: the holder's and the list's.
    unshared = {
        id(value): value
        for value, count in zip(objects, counts, strict=True)
        if count == baseline + 2 * (repeats[id(value)] - 1)
    }
    return list(unshared.values())
