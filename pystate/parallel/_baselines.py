"""What torch's own DDP and FSDP2 would cost, under the model that a plan is chosen by."""

import math
from typing import NamedTuple

from torch import Tensor, nn

from pystate.parallel._cluster import Cluster
from pystate.parallel._costs import (
    COPIES_OF_A_TRAINED_WEIGHT,
    PASSES_WITH_BACKWARD,
    is_kept,
    work_seconds,
)
from pystate.parallel._graph import Op, OpGraph

_BUCKET_BYTES = 25 << 20  # DDP's default


class BaselineCost(NamedTuple):
    seconds: float
    memory_bytes: int


class _Unit(NamedTuple):
    """The bytes of the parameters that FSDP2 gathers at once, and of the trained among them."""

    held: int
    trained: int


def baselines_of(
    model: nn.Module, graph: OpGraph, devices: int, cluster: Cluster
) -> dict[str, BaselineCost]:
    """Both give each device a share of the batch. FSDP2 is applied to each layer, and the root."""
    work, kept = _share_of_batch(graph, devices, cluster)
    is_training = any(op.has_gradient for op in graph.ops)
    root, *layers = units = [_unit_of(one, is_training) for one in _grouped_parameters(model)]
    trained = sum(unit.trained for unit in units)
    state = sum(unit.held for unit in units) + (COPIES_OF_A_TRAINED_WEIGHT - 1) * trained
    backward = work * (PASSES_WITH_BACKWARD - 1) / PASSES_WITH_BACKWARD

    def exchange(size: float, passes: float = cluster.gather_slowdown) -> float:
        """Both copy the tensors into one buffer, and out of it again."""
        sending = cluster.latency + passes * size * (1 - 1 / devices) / cluster.bandwidth
        return sending + 4 * size / cluster.memory_bandwidth if size and devices > 1 else 0

    def with_overlap(exposed: float, hideable: float, behind: float) -> float:
        return work + exposed + hideable - cluster.overlap * min(hideable, behind)

    buckets = max(1, math.ceil(trained / _BUCKET_BYTES))
    bucket = exchange(trained / buckets, passes=2)
    # A layer's weights are gathered again for backward, and the root's stay.
    gathers = 2 if is_training else 1
    by_layers = sum(gathers * exchange(one.held) + exchange(one.trained) for one in layers)
    # The next layer is gathered while one runs, whose whole gradient is there too.
    largest = max((2 * one.held + one.trained for one in layers), default=0)
    return {
        "DDP": BaselineCost(
            with_overlap(bucket, (buckets - 1) * bucket, backward),
            math.ceil(kept + state + trained),
        ),
        "FSDP2": BaselineCost(
            with_overlap(exchange(root.held) + exchange(root.trained), by_layers, work),
            math.ceil(kept + state / devices + sum(root) + largest),
        ),
    }


def _share_of_batch(graph: OpGraph, devices: int, cluster: Cluster) -> tuple[float, float]:
    """The seconds of the busiest device, and the bytes that it keeps beside the weights."""
    batch = next((op.shape[0] for op in graph.ops if op.role == "input" and op.shape), 1) or 1
    share = math.ceil(batch / devices) / batch
    shares: dict[Op, float] = {}
    seconds = kept = 0.0
    for op in graph.ops:
        shares[op] = share if op.role == "input" else min((shares[x] for x in op.inputs), default=1)
        if op.role == "call":
            seconds += work_seconds(op, shares[op], [shares[x] for x in (*op.inputs, op)], cluster)
        if op.role != "parameter" and is_kept(op):
            kept += op.bytes * shares[op]
    return seconds, kept


def _grouped_parameters(model: nn.Module) -> list[list[Tensor]]:
    """The root's first. Those that two layers share belong to the root."""
    layers = _layers_of(model)
    owners: dict[Tensor, int] = {}
    for number, layer in enumerate(layers, 1):
        for parameter in layer.parameters():
            owners[parameter] = 0 if parameter in owners else number
    groups: list[list[Tensor]] = [[] for _ in range(1 + len(layers))]
    for parameter in model.parameters():
        groups[owners.get(parameter, 0)].append(parameter)
    return groups


def _layers_of(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, (nn.ModuleList, nn.Sequential)):
        return list(module.children())
    return [layer for child in module.children() for layer in _layers_of(child)]


def _unit_of(parameters: list[Tensor], is_training: bool) -> _Unit:
    trained = [one for one in parameters if is_training and one.requires_grad]
    return _Unit(*(sum(x.numel() * x.element_size() for x in own) for own in (parameters, trained)))
