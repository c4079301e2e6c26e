"""Saves and restores the state of every global random generator, as plain values and tensors."""

import random
from collections.abc import Iterable, Iterator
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
