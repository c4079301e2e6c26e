"""Counts the memory that is held for a replay."""

import gc
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from pystate.kernels._unwrap import has_memory

_MOST_OBJECTS = 10_000
_PLAIN = int, float, bool, str, type(None)


class Budget:
    """Bytes are charged to a holder, and are given back when it dies."""

    def __init__(self, limit: float, free_something: Callable[[], bool]) -> None:
        self.limit = limit
        self._free_something = free_something
        self._charges: dict[weakref.ref[Any], int] = {}
        self._freed: deque[weakref.ref[Any]] = deque()
        self._used = 0

    @property
    def used(self) -> int:
        while self._freed:
            self._used -= self._charges.pop(self._freed.pop())
        return self._used

    def make_room(self, nbytes: int) -> bool:
        """Free what it takes for so many more bytes. Returns whether they fit."""
        while nbytes <= self.limit < self.used + nbytes and self._free_something():
            pass
        return self.used + nbytes <= self.limit

    def charge(self, holder: object, nbytes: int) -> None:
        reference = weakref.ref(holder, self._freed.append)
        self._charges[reference] = self._charges.get(reference, 0) + nbytes
        self._used += nbytes

    def refund(self, holder: object) -> None:
        """It lives on, but holds nothing any more."""
        self._used -= self._charges.pop(weakref.ref(holder), 0)


class Uncopied:
    """Holds an object that cannot be copied. The kept calls and the tape share one such holder, so
    that neither takes the other's reference for the user's."""

    _by_id: ClassVar["weakref.WeakValueDictionary[int, Uncopied]"] = weakref.WeakValueDictionary()

    def __init__(self, value: Any) -> None:
        self.restored = value

    @classmethod
    def holding(cls, value: Any) -> Any:
        """A plain value and a parameter cost nothing to keep, and stand for themselves."""
        if type(value) in _PLAIN or issubclass(type(value), nn.Parameter):
            return value
        return cls._by_id.setdefault(id(value), cls(value))


def exclusive_bytes(objects: list[Any]) -> int:
    """The bytes of the tensors and arrays that would be freed with the holder of these objects.

    The list must name an object once for each reference that its holder has to it. What the user
    still refers to, such as a data set, costs nothing to keep.
    """
    total, waiting = 0, _unshared(objects)
    for _ in range(_MOST_OBJECTS):
        if not waiting:
            break
        value = waiting.pop()
        if has_memory(value) or type(value) is np.ndarray:
            total += value.nbytes
        elif issubclass(type(value), Tensor):  # Such as a jagged tensor, which wraps plain ones.
            total += sum(one.nbytes for one in vars(value).values() if has_memory(one))
        else:
            children = gc.get_referents(value)
            waiting += _unshared(children)
    return total


def _unshared(objects: list[Any]) -> list[Any]:
    # A new object that is held in the same ways shows how many references the counting adds.
    holder = [object()]
    objects += holder
    *counts, baseline = map(sys.getrefcount, objects)
    objects.pop()
    repeats = Counter(map(id, objects))
    # Each repeat adds two references: the holder's and the list's.
    unshared = {
        id(one): one
        for one, count in zip(objects, counts, strict=True)
        if count == baseline + 2 * (repeats[id(one)] - 1)
    }
    return list(unshared.values())
