"""Times the devices and links of the current run, for `Cluster.measure`."""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from pystate._common.distributed import collective_device, has_group, reduce_number
from pystate.state import PartialState

_ROUNDS = 7
_SMALL_CALLS = 50
_WAITS = 60


def measure_speeds(dtype: torch.dtype) -> dict[str, float]:
    """Measure the fields of a Cluster. All ranks work at once, as they do in a step."""
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"Cluster.measure: dtype is {dtype!r}, but must be a floating-point dtype.")
    device = collective_device(accelerated=True) if has_group() else PartialState().device
    # A GPU needs larger tensors to reach its peak speed.
    side, elements = (768, 1 << 22) if device.type == "cpu" else (8192, 1 << 26)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        matrix = torch.ones(side, side, dtype=dtype, device=device)
        block = torch.zeros(elements, device=device)
        destination = block.clone()  # Allocating each result would time the allocator.
        tiny = torch.zeros(1, device=device, requires_grad=True)

        def small_operations() -> None:
            value = tiny
            for _ in range(_SMALL_CALLS):
                value = value * tiny
            torch.autograd.grad(value, tiny)

        matmul_seconds = _seconds(lambda: matrix @ matrix, device)
        copy_seconds = _seconds(lambda: torch.neg(block, out=destination), device)
        speeds = {
            "compute": 2 * side**3 / matmul_seconds,
            "memory_bandwidth": 2 * block.nbytes / copy_seconds,
            "overhead": _seconds(small_operations, device) / (3 * _SMALL_CALLS),
        }
        if has_group() and dist.get_world_size() > 1:
            return speeds | _link_speeds(block, lambda: matrix @ matrix)
    warnings.warn(
        "Cluster.measure: this run has one rank, so the figures of the links are the "
        "defaults, and not measured. Start it with torchrun to time the links too.",
        stacklevel=3,
    )
    return speeds


def _link_speeds(block: torch.Tensor, arithmetic: Callable[[], Any]) -> dict[str, float]:
    device = block.device
    world_size = dist.get_world_size()
    synchronize = torch.get_device_module(device).synchronize

    def wait_after_arithmetic() -> float:
        """The mean time of a tiny all-reduce that follows some computation.

        In a step, a collective also waits for the slowest rank. Back-to-back ones would not.
        """
        waited = 0.0
        for _ in range(_WAITS):
            arithmetic()
            synchronize(device)
            start = time.perf_counter()
            dist.all_reduce(block[:world_size])
            synchronize(device)
            waited += time.perf_counter() - start
        return reduce_number(waited, dist.ReduceOp.SUM, device) / (_WAITS * world_size)

    def overlapped() -> None:
        work: Any = dist.all_reduce(block, async_op=True)
        arithmetic()
        work.wait()

    def gather_and_scatter() -> None:
        dist.all_gather(shards, shard)
        dist.reduce_scatter(shard, shards)

    shard = block[: len(block) // world_size].clone()
    shards = list(block[: len(shard) * world_size].chunk(world_size))
    reduce_seconds = _seconds(lambda: dist.all_reduce(block), device)
    compute_seconds = _seconds(arithmetic, device)
    hidden_seconds = reduce_seconds + compute_seconds - _seconds(overlapped, device)
    return {
        "latency": wait_after_arithmetic(),
        "bandwidth": 2 * block.nbytes * (1 - 1 / world_size) / reduce_seconds,
        "overlap": min(max(hidden_seconds / min(reduce_seconds, compute_seconds), 0), 1),
        # In a ring, an all-gather and a reduce-scatter together send as much as one all-reduce.
        "gather_slowdown": _seconds(gather_and_scatter, device) / reduce_seconds,
    }


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    """The median of the slowest rank's time for `work`, after one warm-up round."""
    times = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize(device)
        elapsed = time.perf_counter() - start
        # The all-reduce also makes the ranks start the next round together.
        times.append(reduce_number(elapsed, dist.ReduceOp.MAX, device) if has_group() else elapsed)
    return statistics.median(times[1:])
