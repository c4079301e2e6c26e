"""Reads the emulator's counters, from a script that runs under `cudasim`."""

import ctypes
from contextlib import contextmanager

COUNTERS = "syncs", "ops", "launches", "bytes_to_host", "bytes_to_device", "races"
"""`ops` are torch's operations that launch something, and `launches` are pystate's kernels."""

_runtime = ctypes.CDLL(None)
_runtime.cudasim_counter.restype = ctypes.c_long


def counters():
    """The counts since the process began, over all its threads and devices."""
    return {name: _runtime.cudasim_counter(index) for index, name in enumerate(COUNTERS)}


@contextmanager
def counting():
    """Yields a dict, which afterwards holds what the block has added to each counter."""
    added, before = {}, counters()
    try:
        yield added
    finally:
        added.update({name: count - before[name] for name, count in counters().items()})


def device_assert():
    """Acts as if a kernel had just failed an assert, which leaves the context unusable."""
    _runtime.cudasim_device_assert()
