"""Argument checks that several packages share."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import nn


def whole_number(value: Any, name: str, least: int) -> int:
    """Return `value` as an int, or raise if it is not an integer of at least `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be an integer.") from None
    if number < least:
        raise ValueError(f"{name} is {number}, but must be {least} or more.")
    return number


def one_of(value: object, name: str, choices: Sequence[object]) -> None:
    """Raise a ValueError that lists the choices, unless `value` is among them."""
    if value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"{name} is {value!r}, but must be {', '.join(others)} or {last}.")


def check_model(model: object, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model is a {type(model).__name__}, not a torch.nn.Module.")
