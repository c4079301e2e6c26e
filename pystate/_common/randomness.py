"""The state of every global random generator, as plain values and tensors."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def get_random_state(devices: Iterable[torch.device]) -> dict[str, Any]:
    """That of Python, NumPy, torch's CPU generator, and the generators of these devices."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "devices": [torch.get_device_module(one).get_rng_state(one) for one in _drawing(devices)],
    }


def set_random_state(state: dict[str, Any], devices: Iterable[torch.device]) -> None:
    """The devices are matched by their order, so they need not be the same ones."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device, own in zip(_drawing(devices), state["devices"], strict=False):
        torch.get_device_module(device).set_rng_state(own, device)


def seeded_random_state(seed: int, devices: Iterable[torch.device] = ()) -> dict[str, Any]:
    """The state that this seed would give. The generators stay as they are."""
    with keeping_random_state(()):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        state = get_random_state(())
    seeded = [torch.Generator(device).manual_seed(seed) for device in _drawing(devices)]
    return state | {"devices": [generator.get_state() for generator in seeded]}


@contextmanager
def keeping_random_state(devices: Iterable[torch.device]) -> Iterator[None]:
    devices = list(devices)
    state = get_random_state(devices)
    try:
        yield
    finally:
        set_random_state(state, devices)


def _drawing(devices: Iterable[torch.device]) -> list[torch.device]:
    return sorted({device for device in devices if device.type not in ("cpu", "meta")}, key=str)
