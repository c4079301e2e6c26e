"""Reads or replaces one attribute in the `__dict__`s of many objects, without a Python loop."""

from collections.abc import Callable
from typing import Any

from pystate.kernels._extension import native

read_entries = native.read_entries
"""`read_entries(dicts, key)` returns each dict's value for the key, or None if it has none."""
swap_entries = native.swap_entries
"""`swap_entries(dicts, key, values)` stores one value in each dict, and returns the old values."""
are_unchanged = native.are_unchanged
"""`are_unchanged(dicts, sizes, values)` compares each dict's size, and the first dicts' values."""


class MethodWhileOn:
    """A class attribute that is `function` as a method while `is_on()`, and otherwise None.

    Reading it runs no Python, provided that `is_on` is built in.
    """

    __get__ = native.method_while_on

    def __init__(self, function: Callable[..., Any], is_on: Callable[[], object]) -> None:
        self.function, self.is_on = function, is_on
