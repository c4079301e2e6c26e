"""The hardware that the cost model assumes."""

import math
from dataclasses import dataclass, fields
from numbers import Real

import torch

from pystate.parallel._measuring import measure_speeds


@dataclass(frozen=True)
class Cluster:
    """Equal devices with equal links. The defaults are round figures for one server of GPUs.

    Attributes:
        compute: floating-point operations a second, on one device.
        bandwidth: bytes a second that one device can send to the others.
        latency: seconds that a collective takes, however small it is.
        memory_bandwidth: bytes a second between a device and its own memory.
        overhead: seconds that any operation takes, however small it is.
        overlap: the share of a collective's time that can pass during arithmetic, from 0 to 1.
            DDP and FSDP2 make use of that, and a plan does not.
        gather_slowdown: how many times longer than `bandwidth` says an all-gather or a
            reduce-scatter takes. Under gloo they are about as slow as an all-reduce.
    """

    compute: float = 1e14
    bandwidth: float = 1e11
    latency: float = 1e-5
    memory_bandwidth: float = 2e12
    overhead: float = 0.0
    overlap: float = 1.0
    gather_slowdown: float = 1.0

    @classmethod
    def measure(cls, dtype: torch.dtype = torch.float32) -> "Cluster":
        """Times this run's devices and links, for a few seconds. Every rank calls this.

        All get the same figures. The arithmetic is timed in `dtype`.
        """
        return cls(**measure_speeds(dtype))

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"Cluster: {name} is {value!r}, but must be a number.")
            number, may_be_zero = float(value), name in ("latency", "overhead", "overlap")
            if not math.isfinite(number) or number < 0 or (number == 0 and not may_be_zero):
                least = "0 or more" if may_be_zero else "above 0"
                raise ValueError(f"Cluster: {name} is {value}, but must be finite and {least}.")
            object.__setattr__(self, name, number)
        if self.overlap > 1:
            raise ValueError(f"Cluster: overlap is {self.overlap}, but must be from 0 to 1.")
