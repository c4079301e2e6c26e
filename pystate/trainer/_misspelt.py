"""A Proxy's unset names read as NOTHING, so calling a wrong method would do nothing at all."""

import difflib
from functools import lru_cache
from typing import Any, NoReturn

from pystate.trainer._torch_lib.base import NOTHING, Nothing

_IN_OTHER_TRAINERS = {"fit": "train", "compile": "build"}
_IN_OTHER_TRAINERS |= dict.fromkeys(["test", "validate", "evaluate"], "eval")


class NoMethod(Nothing):
    """It is like NOTHING until it is called."""

    __slots__ = ("_message",)

    def __new__(cls, message: str) -> "NoMethod":
        made = object.__new__(cls)
        object.__setattr__(made, "_message", message)
        return made

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AttributeError(self._message)


@lru_cache(maxsize=1024)
def value_of_unset(kind: type, name: str) -> Any:
    methods = [one for one in dir(kind) if one[0] != "_" and callable(getattr(kind, one))]
    swapped = [one for one in methods if sorted(one) == sorted(name)]
    near = swapped or difflib.get_close_matches(name.lower(), methods, 1, cutoff=0.8)
    meant = _IN_OTHER_TRAINERS.get(name.lower(), near[0] if near else None)
    if meant is None:
        return NOTHING
    return NoMethod(f"{kind.__name__} has no method {name!r}. Call {meant!r}.")
