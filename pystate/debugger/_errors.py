"""The debugger's exceptions and argument checks.

The exceptions have mindinsight's names, but subclass the matching built-in exceptions.
"""

import numbers
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")


class DebuggerParamTypeError(TypeError):
    """An argument of a debugger function has the wrong type."""

    def __str__(self) -> str:
        return f"[DebuggerParamTypeError] code: 5054B080, msg: TypeError. {self.args[0]}"


class DebuggerParamValueError(ValueError):
    """An argument of a debugger function has an invalid value."""

    def __str__(self) -> str:
        return f"[DebuggerParamValueError] code: 5054B081, msg: ValueError. {self.args[0]}"


class RankDirNotFound(FileNotFoundError):
    """The folder has no `rank_N` subfolder that holds a dump."""


class DumpError(ValueError):
    """A dump cannot be read or checked, as when a file is damaged or its format is too new.

    If one file is at fault, the message names it.
    """


class DebuggerJsonFileParseError(DumpError):
    """A MindSpore dump's `data_dump.json` is missing, malformed or incomplete."""


def of_type(name: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise DebuggerParamTypeError(f"{name} is {value!r:.60}, but must be a {kind.__name__}.")
    return value


def list_of(name: str, values: Any, kind: type[T]) -> list[T]:
    if not isinstance(values, Iterable) or isinstance(values, (str, bytes)):
        raise DebuggerParamTypeError(f"{name} is {values!r:.60}, but must be an iterable.")
    return [of_type(f"An item of {name}", value, kind) for value in values]


def integers(name: str, value: Any, *, single: bool = True) -> list[int] | None:
    """Check an iterable of integers, or with `single` also a lone one. None passes through."""
    if value is None:
        return None
    values = [value] if single and isinstance(value, numbers.Integral) else value
    return [int(item) for item in list_of(name, values, numbers.Integral)]  # type: ignore[type-abstract]
