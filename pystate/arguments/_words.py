"""Reads unquoted text as a bool, an integer or a float."""

import math
import re
from decimal import Decimal, InvalidOperation
from typing import Any

NULLS = ("none", "null")
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
_DIGITS = {"1": True, "0": False}
_LETTERS = {"t": True, "f": False, "y": True, "n": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9])*|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)")
_REAL = re.compile(
    r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.(inf|nan))", re.I
)


class Word(str):
    """A command-line word or an unquoted scalar in a file. Its field's type decides what it means.

    YAML's own guess would turn the name `1.10` into 1.1, `no` into False, and `1e-4` into text.
    """

    __slots__ = ()


def read_bool(text: str, *, letters: bool = True) -> bool:
    """Read true/false, yes/no, on/off or 1/0, and with `letters` also t/f and y/n."""
    truth = (_TRUTHS | _DIGITS | (_LETTERS if letters else {})).get(text.strip().lower())
    if truth is None:
        raise ValueError
    return truth


def read_int(text: str, *, exact: bool = False) -> int:
    """Read an integer literal, or unless `exact`, any spelling of a whole number, such as 1e6."""
    if _INTEGER.fullmatch(text.strip()):
        return int(text, 0)
    # 1.000 is one in some countries and a thousand in others.
    if exact or re.fullmatch(r"[-+]?[1-9][0-9]{0,2}\.000", text.strip()):
        raise ValueError
    try:
        number = Decimal(text)
    except InvalidOperation:
        raise ValueError from None
    if not number.is_finite() or number.adjusted() > 100 or number != number.to_integral_value():
        raise ValueError
    return int(number)


def read_float(text: str) -> float:
    """Read a float, including YAML's `.inf` and `.nan`. A number that overflows is an error."""
    number = float(re.sub(r"\.(?=inf|nan)", "", text, flags=re.I))
    if math.isinf(number) and "inf" not in text.lower():
        raise ValueError
    return number


def guess(value: Any) -> Any:
    """Convert each `Word` in the value to the type that it looks like, where none is declared."""
    if type(value) is list:
        return [guess(item) for item in value]
    if type(value) is dict:
        return {guess(key): guess(item) for key, item in value.items()}
    if not isinstance(value, Word):
        return value
    if value.lower() in _TRUTHS:
        return _TRUTHS[value.lower()]
    if _INTEGER.fullmatch(value):
        return int(value, 0)
    return read_float(value) if _REAL.fullmatch(value) else str(value)
