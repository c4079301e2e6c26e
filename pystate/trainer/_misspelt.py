"""Turns a call of a misspelt Proxy method into an error.

An unset attribute of a Proxy reads as NOTHING, so such a call would otherwise do nothing.
"""

import difflib
from functools import lru_cache
from typing import Any, NoReturn

from pystate.trainer._torch_lib.base import NOTHING, Nothing

_IN_OTHER_TRAINERS = {"fit": "train", "compile": "build"}
_IN_OTHER_TRAINERS |= dict.fromkeys(["test", "validate", "evaluate"], "eval")


class MisspeltMethod(Nothing):
    """Behaves like NOTHING, except that calling it raises an AttributeError."""

    __slots__ = ("_message",)

    def __new__(cls, message: str) -> "MisspeltMethod":
        instance = object.__new__(cls)
        object.__setattr__(instance, "_message", message)
        return instance

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AttributeError(self._message)


@lru_cache(maxsize=1024)
def value_of_unset(kind: type, name: str) -> Any:
    """What an unset attribute reads as: NOTHING, unless its name resembles that of a method."""
    methods = [
        method for method in dir(kind) if method[0] != "_" and callable(getattr(kind, method))
    ]
    anagrams = [method for method in methods if sorted(method) == sorted(name)]
    similar = anagrams or difflib.get_close_matches(name.lower(), methods, 1, cutoff=0.8)
    intended = _IN_OTHER_TRAINERS.get(name.lower(), similar[0] if similar else None)
    if intended is None:
        return NOTHING
    return MisspeltMethod(f"{kind.__name__} has no method {name!r}. Call {intended!r}.")
