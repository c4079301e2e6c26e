"""Times the devices and the links that a run really has."""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from pystate._common.distributed import carrier, has_group, reduce_number
from pystate.state import PartialState

_ROUNDS = 7
_SMALL_CALLS = 50


def measure_speeds(dtype: torch.dtype) -> dict[str, float]:
    """The fields of a Cluster. All ranks work at once, as they do in a step."""
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"Cluster.measure: dtype is {dtype!r}, but must be a floating-point dtype.")
    device = carrier(accelerated=True) if has_group() else PartialState().device
    # A GPU needs more work to reach its speed.
    side, elements = (768, 1 << 22) if device.type == "cpu" else (8192, 1 << 26)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        matrix = torch.ones(side, side, dtype=dtype, device=device)
        block = torch.zeros(elements, device=device)
        tiny = torch.zeros(1, device=device, requires_grad=True)

        def small_operations() -> None:
            value = tiny
            for _ in range(_SMALL_CALLS):
                value = value * tiny
            torch.autograd.grad(value, tiny)

        speeds = {
            "compute": 2 * side**3 / _seconds(lambda: matrix @ matrix, device),
            "memory_bandwidth": 2 * block.nbytes / _seconds(block.neg, device),
            "overhead": _seconds(small_operations, device) / (3 * _SMALL_CALLS),
        }
        if has_group() and dist.get_world_size() > 1:
            return speeds | _link_speeds(block, lambda: matrix @ matrix)
    warnings.warn(
        "Cluster.measure: this run has one rank, so bandwidth, latency and overlap are the "
        "defaults, and not measured. Start it with torchrun to time the links too.",
        stacklevel=3,
    )
    return speeds


def _link_speeds(block: torch.Tensor, arithmetic: Callable[[], Any]) -> dict[str, float]:
    device, size = block.device, dist.get_world_size()

    def small_sums() -> None:
        for _ in range(_SMALL_CALLS):
            dist.all_reduce(block[:size])

    def both() -> None:
        work: Any = dist.all_reduce(block, async_op=True)
        arithmetic()
        work.wait()

    summing = _seconds(lambda: dist.all_reduce(block), device)
    computing = _seconds(arithmetic, device)
    hidden = summing + computing - _seconds(both, device)
    return {
        "latency": _seconds(small_sums, device) / _SMALL_CALLS,
        "bandwidth": 2 * block.nbytes * (1 - 1 / size) / summing,
        "overlap": min(max(hidden / min(summing, computing), 0), 1),
    }


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    """The median, over the rounds after the first, of the slowest rank's time."""
    times = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize(device)
        own = time.perf_counter() - start
        # This also starts the ranks' next round together.
        times.append(reduce_number(own, dist.ReduceOp.MAX, device) if has_group() else own)
    return statistics.median(times[1:])
