"""Reads or replaces one attribute in the `__dict__`s of many objects, without a Python loop."""

from pystate.kernels._extension import native

read_entries = native.read_entries
"""`read_entries(dicts, key)` returns each dict's value for the key, or None if it has none."""
swap_entries = native.swap_entries
"""`swap_entries(dicts, key, values)` stores one value in each dict, and returns the old values."""
are_unchanged = native.are_unchanged
"""`are_unchanged(dicts, sizes, values)` compares each dict's size, and the first dicts' values."""
