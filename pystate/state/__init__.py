"""The process's rank and device, coordination between ranks, and seeding, as in accelerate."""

from pystate.state._accelerator import AcceleratorState
from pystate.state._barriers import torch_distributed_zero_first
from pystate.state._gradient import GradientAccumulationPlugin, GradientState
from pystate.state._partial import PartialState
from pystate.state._seeding import enable_full_determinism, set_seed
from pystate.state._types import DistributedType

__all__ = [
    "AcceleratorState",
    "DistributedType",
    "GradientAccumulationPlugin",
    "GradientState",
    "PartialState",
    "enable_full_determinism",
    "set_seed",
    "torch_distributed_zero_first",
]
