"""Notes how much memory is in use now and then, and how far autograd had got by then."""

from bisect import bisect
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from pystate._common import torch_internals
from pystate._common.distributed import CPU
from pystate._common.epochs import epochs
from pystate._common.processes import free_host_bytes, own_host_bytes

_READINGS_KEPT, _CALLS_KEPT = 64, 256


class MemoryReading(NamedTuple):
    updates: int
    step: int
    node_number: int
    """The sequence number that autograd gives to its next node."""
    epochs: int
    used: dict[torch.device, int]
    mapped: int
    """The host's bytes, with those that have been allocated and not yet touched."""


class MemoryLog:
    def __init__(self) -> None:
        self.readings: deque[MemoryReading] = deque(maxlen=_READINGS_KEPT)
        self.call_marks: deque[int] = deque(maxlen=_CALLS_KEPT)
        """The sequence number at each of the model's latest calls with gradients."""

    def read(self, updates: int, step: int, gpus: Sequence[torch.device]) -> MemoryReading:
        if self.readings and updates <= self.readings[-1].updates:  # The optimizer is a new one.
            self.readings.clear()
        resident, mapped = own_host_bytes()
        used = {gpu: used_bytes(gpu) for gpu in gpus if gpu.type == "cuda"} | {CPU: resident}
        number = torch_internals.next_autograd_sequence_nr()
        finished = epochs.count_finished(0)
        self.readings.append(MemoryReading(updates, step, number, finished, used, mapped))
        return self.readings[-1]


def periods_of(node_numbers: Iterable[int], marks: Sequence[int]) -> set[int]:
    """For each node, how many of the marks had been made before it."""
    return {bisect(marks, number) for number in node_numbers}


def used_bytes(device: torch.device) -> int:
    return own_host_bytes()[0] if device == CPU else torch.cuda.memory_allocated(device)


def free_bytes(device: torch.device) -> int:
    if device == CPU:
        return free_host_bytes()
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    return int(min(free + torch.cuda.memory_reserved(device), allowed)) - used_bytes(device)
