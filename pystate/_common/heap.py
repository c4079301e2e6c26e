"""Searches Python's heap, for objects that nothing known refers to."""

import gc
from itertools import compress, repeat
from typing import TypeVar

T = TypeVar("T")


def instances_of(kind: type[T]) -> list[T]:
    """Every live instance of `kind`. It tests `type(obj)`, as `isinstance` can run user code."""
    objects = gc.get_objects()
    # A profiler would record each call that a loop in Python made, for millions of objects.
    return list(compress(objects, map(issubclass, map(type, objects), repeat(kind))))
