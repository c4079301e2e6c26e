"""Collects results across batches and ranks, under the names of accelerate and transformers."""

from pystate.gathering._containers import DistributedTensorGatherer, EvalLoopContainer
from pystate.gathering._exchange import DistributedOperationException
from pystate.gathering._gather import (
    distributed_concat,
    gather,
    gather_for_metrics,
    gather_object,
    pad_across_processes,
)
from pystate.gathering._nested import (
    nested_concat,
    nested_detach,
    nested_numpify,
    nested_truncate,
    numpy_pad_and_concatenate,
    torch_pad_and_concatenate,
)
from pystate.gathering._reduce import broadcast, reduce
from pystate.gathering._sampler import SequentialDistributedSampler

__all__ = [
    "DistributedOperationException",
    "DistributedTensorGatherer",
    "EvalLoopContainer",
    "SequentialDistributedSampler",
    "broadcast",
    "distributed_concat",
    "gather",
    "gather_for_metrics",
    "gather_object",
    "nested_concat",
    "nested_detach",
    "nested_numpify",
    "nested_truncate",
    "numpy_pad_and_concatenate",
    "pad_across_processes",
    "reduce",
    "torch_pad_and_concatenate",
]
