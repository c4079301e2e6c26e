"""Describes the hardware that the cost model assumes."""

import math
from dataclasses import dataclass, fields
from numbers import Real

import torch

from pystate.parallel._measuring import measure_speeds


@dataclass(frozen=True)
class Cluster:
    """The speeds of the devices and of the links between them, for the cost model of `plan`.

    All devices count as equally fast, and so do all links. The defaults are round figures for one
    server of GPUs. `Cluster.measure` times the hardware of the current run instead.

    Attributes:
        compute: Floating-point operations per second, on one device.
        bandwidth: Bytes per second that one device can send to the others.
        latency: Seconds that a collective takes, however small it is.
        memory_bandwidth: Bytes per second between a device and its own memory.
        overhead: Seconds that any operation takes, however small it is.
        overlap: The fraction of a collective's time that can overlap with computation, from 0
            to 1. Only the DDP and FSDP2 baselines use it, since a plan overlaps nothing.
        gather_slowdown: How many times longer an all-gather or a reduce-scatter takes than
            `bandwidth` predicts. Under gloo each is about as slow as an all-reduce.

    Raises:
        TypeError: A value is not a number.
        ValueError: A value is negative or non-finite, `overlap` is above 1, or a value other than
            `latency`, `overhead` and `overlap` is 0.

    Example:
        >>> from pystate.parallel import Cluster
        >>> Cluster(bandwidth=25e9 / 8, latency=5e-5).bandwidth  # 25 Gbit/s Ethernet
        3125000000.0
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
        """Time the devices and links of the current run, which takes a few seconds.

        Every rank must call this. With a single rank it warns, and keeps the defaults for the
        links.

        Args:
            dtype: The floating-point dtype in which to time a matrix product, for `compute`.

        Returns:
            The same Cluster on every rank. Its `latency` includes the wait for the slowest rank.

        Raises:
            TypeError: `dtype` is not a floating-point dtype.
        """
        return cls(**measure_speeds(dtype))

    def __post_init__(self) -> None:
        for field in fields(self):
            name = field.name
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"Cluster: {name} is {value!r}, but must be a number.")
            number = float(value)
            may_be_zero = name in ("latency", "overhead", "overlap")
            if not math.isfinite(number) or number < 0 or (number == 0 and not may_be_zero):
                bound = "0 or more" if may_be_zero else "above 0"
                raise ValueError(f"Cluster: {name} is {value}, but must be finite and {bound}.")
            object.__setattr__(self, name, number)
        if self.overlap > 1:
            raise ValueError(f"Cluster: overlap is {self.overlap}, but must be from 0 to 1.")
