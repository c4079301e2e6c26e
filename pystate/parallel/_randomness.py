"""Keeps random numbers equal across replicas of a tensor, and different across its shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


def draws_full_masks(device: torch.device) -> bool:
    """Whether each rank draws the full dropout mask, and then takes its shard.

    On a CPU this reproduces the masks of a single process. On a GPU it would rule out the fused
    kernels.
    """
    return device.type == "cpu"


@contextmanager
def drawing_as_rank_zero(device: torch.device) -> Iterator[None]:
    """Give every rank the generator state of rank 0.

    A rank whose state was different gets its own state back afterwards.
    """
    generator = _generator(device)
    own_state = generator.get_state()
    shared_state = own_state.to(device, copy=True)
    dist.broadcast(shared_state, 0)
    shared_state = shared_state.cpu()
    generator.set_state(shared_state)
    try:
        yield
    finally:
        if not torch.equal(own_state, shared_state):
            generator.set_state(own_state)


@contextmanager
def drawing_for_shard(device: torch.device, shard: int) -> Iterator[None]:
    """Seed the generator differently for each shard, then restore the ranks' shared state."""
    generator = _generator(device)
    seed = int(torch.randint(1 << 62, (), device=device))
    shared_state = generator.get_state()
    generator.manual_seed(seed + shard)
    try:
        yield
    finally:
        generator.set_state(shared_state)


def _generator(device: torch.device) -> Any:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]
