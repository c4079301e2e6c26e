"""One attribute of many objects, given their `__dict__`s, with no Python for each."""

from pystate.kernels._extension import native

read_entries = native.read_entries
"""(dicts, key): the value in each dict, or None."""
swap_entries = native.swap_entries
"""(dicts, key, values): stores one value in each dict, and returns those that were there."""
