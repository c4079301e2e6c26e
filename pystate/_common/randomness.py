"""Saves and restores the state of every global random generator, as plain values and tensors."""

import ctypes
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def get_random_state(devices: Iterable[torch.device]) -> dict[str, Any]:
    """Return the state of Python's, NumPy's and torch's CPU generators, and of these devices'."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "devices": [
            torch.get_device_module(device).get_rng_state(device)
            for device in accelerators(devices)
        ],
    }


class RandomStateReader:
    """Does what `get_random_state` does, for a caller that must not change the result.

    Python and NumPy take 30 microseconds to build their states, and most steps draw from neither.
    Each generator holds its state inside its object, so unchanged bytes mean an unchanged state.
    """

    def __init__(self) -> None:
        self._python: Any = random.random.__self__  # type: ignore[attr-defined]
        self._bits: Any = None
        self._memory: list[Any] = []
        self._seen: tuple[Any, dict[str, Any]] = None, {}

    def read(self, gpus: Sequence[torch.device]) -> dict[str, Any]:
        """`gpus` is a result of `accelerators`."""
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if bits is not self._bits:
            numpy = np.random.get_state.__self__  # type: ignore[attr-defined]
            self._memory, self._bits = list(map(_memory_of, (self._python, numpy, bits))), bits
        memory = *map(bytes, self._memory), self._python.gauss_next
        seen, state = self._seen
        if memory != seen:
            state = get_random_state(())
            self._seen = memory, state
        devices = [torch.get_device_module(gpu).get_rng_state(gpu) for gpu in gpus] if gpus else []
        return {**state, "torch": torch.default_generator.get_state(), "devices": devices}


def _memory_of(value: object) -> Any:
    """A view of an object's own fields, without its reference count and its class."""
    header = object.__basicsize__
    return (ctypes.c_char * (type(value).__basicsize__ - header)).from_address(id(value) + header)


read_random_state = RandomStateReader().read


def set_random_state(state: dict[str, Any], devices: Iterable[torch.device]) -> None:
    """Restore a state. Devices are matched by their sorted order, so they need not be the same."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device, device_state in zip(accelerators(devices), state["devices"], strict=False):
        torch.get_device_module(device).set_rng_state(device_state, device)


def seeded_random_state(seed: int, devices: Iterable[torch.device] = ()) -> dict[str, Any]:
    """Return the state that this seed would give, without changing the generators."""
    with keeping_random_state(()):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        state = get_random_state(())
    seeded = [torch.Generator(device).manual_seed(seed) for device in accelerators(devices)]
    return state | {"devices": [generator.get_state() for generator in seeded]}


@contextmanager
def keeping_random_state(devices: Iterable[torch.device]) -> Iterator[None]:
    devices = list(devices)
    state = get_random_state(devices)
    try:
        yield
    finally:
        set_random_state(state, devices)


def accelerators(devices: Iterable[torch.device]) -> list[torch.device]:
    """Return the distinct devices that have their own generator, in a fixed order."""
    return sorted({device for device in devices if device.type not in ("cpu", "meta")}, key=str)
