"""Temporarily replaces an attribute."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_MISSING = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the block. If it was inherited before, it is inherited again after."""
    original = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is not _MISSING:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)


class SharedPatches:
    """A context that applies patches when its first user enters, and undoes them after the last."""

    def __init__(self, patch: Callable[[ExitStack], None]) -> None:
        self._patch = patch
        self._undo = ExitStack()
        self._users = 0

    def __enter__(self) -> None:
        self._users += 1
        if self._users == 1:
            self._patch(self._undo)

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            self._undo.close()
