"""Estimates the cost of torch's DDP and FSDP2, with the cost model that chooses a plan."""

import math
from typing import NamedTuple

from torch import Tensor, nn

from pystate.parallel._cluster import Cluster
from pystate.parallel._costs import (
    COPIES_OF_A_TRAINED_WEIGHT,
    PASSES_WITH_BACKWARD,
    is_saved_for_backward,
    work_seconds,
)
from pystate.parallel._graph import Op, OpGraph

_BUCKET_BYTES = 25 << 20  # DDP's default


class BaselineCost(NamedTuple):
    """The modelled time of one step, and the modelled memory of one device."""

    seconds: float
    memory_bytes: int


class _FsdpUnit(NamedTuple):
    """The parameters that FSDP2 all-gathers together."""

    total_bytes: int
    trained_bytes: int


def baselines_of(
    model: nn.Module, graph: OpGraph, devices: int, cluster: Cluster
) -> dict[str, BaselineCost]:
    """The costs of "DDP" and "FSDP2", which both split the batch among the devices.

    FSDP2 is assumed to be applied to each layer and to the root module.
    """
    work, activation_bytes = _cost_of_local_batch(graph, devices, cluster)
    is_training = any(op.has_gradient for op in graph.ops)
    units = [_unit_of(group, is_training) for group in _grouped_parameters(model)]
    root, *layers = units
    trained_bytes = sum(unit.trained_bytes for unit in units)
    weight_bytes = sum(unit.total_bytes for unit in units)
    state_bytes = weight_bytes + (COPIES_OF_A_TRAINED_WEIGHT - 1) * trained_bytes
    backward_work = work * (PASSES_WITH_BACKWARD - 1) / PASSES_WITH_BACKWARD

    def collective_seconds(size: float, passes: float = cluster.gather_slowdown) -> float:
        if not size or devices == 1:
            return 0
        sending = cluster.latency + passes * size * (1 - 1 / devices) / cluster.bandwidth
        # DDP and FSDP2 both copy the tensors into one buffer, and out of it again.
        return sending + 4 * size / cluster.memory_bandwidth

    def step_seconds(exposed: float, hideable: float, concurrent_work: float) -> float:
        """The `hideable` seconds of communication can overlap with `concurrent_work`."""
        return work + exposed + hideable - cluster.overlap * min(hideable, concurrent_work)

    buckets = max(1, math.ceil(trained_bytes / _BUCKET_BYTES))
    bucket_seconds = collective_seconds(trained_bytes / buckets, passes=2)
    ddp = BaselineCost(
        step_seconds(bucket_seconds, (buckets - 1) * bucket_seconds, backward_work),
        math.ceil(activation_bytes + state_bytes + trained_bytes),
    )

    # A layer's weights are all-gathered again for backward. The root's weights stay gathered.
    gathers = 2 if is_training else 1
    layer_seconds = sum(
        gathers * collective_seconds(layer.total_bytes) + collective_seconds(layer.trained_bytes)
        for layer in layers
    )
    root_seconds = collective_seconds(root.total_bytes) + collective_seconds(root.trained_bytes)
    # At the peak a device holds the running layer, its full gradient, and the prefetched layer.
    layer_peak = max((2 * layer.total_bytes + layer.trained_bytes for layer in layers), default=0)
    root_peak = root.total_bytes + root.trained_bytes
    fsdp = BaselineCost(
        step_seconds(root_seconds, layer_seconds, work),
        math.ceil(activation_bytes + state_bytes / devices + root_peak + layer_peak),
    )
    return {"DDP": ddp, "FSDP2": fsdp}


def _cost_of_local_batch(graph: OpGraph, devices: int, cluster: Cluster) -> tuple[float, float]:
    """The busiest device's compute time, and the bytes that it holds besides the weights."""
    batch = next((op.shape[0] for op in graph.ops if op.role == "input" and op.shape), 1) or 1
    shares: dict[Op, float] = {}  # the fraction of each tensor that the device holds
    seconds = saved_bytes = 0.0
    for op in graph.ops:
        input_shares = [shares[source] for source in op.inputs]
        if op.role == "input":
            shares[op] = math.ceil(batch / devices) / batch
        else:
            shares[op] = min(input_shares, default=1)
        if op.role == "call":
            seconds += work_seconds(op, shares[op], [*input_shares, shares[op]], cluster)
        if op.role != "parameter" and is_saved_for_backward(op):
            saved_bytes += op.bytes * shares[op]
    return seconds, saved_bytes


def _grouped_parameters(model: nn.Module) -> list[list[Tensor]]:
    """The root's parameters, then each layer's. Those shared by layers belong to the root."""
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
    """The children of the outermost ModuleLists and Sequentials."""
    if isinstance(module, (nn.ModuleList, nn.Sequential)):
        return list(module.children())
    return [layer for child in module.children() for layer in _layers_of(child)]


def _unit_of(parameters: list[Tensor], is_training: bool) -> _FsdpUnit:
    total_bytes = trained_bytes = 0
    for parameter in parameters:
        size = parameter.numel() * parameter.element_size()
        total_bytes += size
        if is_training and parameter.requires_grad:
            trained_bytes += size
    return _FsdpUnit(total_bytes, trained_bytes)
