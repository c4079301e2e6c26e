"""Describes how a tensor is placed on a device mesh, and the steps between two such layouts."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

Shape = tuple[int, ...]
Mesh = tuple[int, ...]
Layout = tuple[int, ...]
"""A placement for each mesh axis: the tensor dimension that it shards, REPLICATED or PARTIAL.

Where several axes shard one dimension, the first is the outermost, as in DTensor.
"""

REPLICATED = -1
PARTIAL = -2  # The tensor is the sum of what the devices along the axis hold.

COLLECTIVES = "all_gather", "all_reduce", "reduce_scatter"


class Port(NamedTuple):
    """The layouts of a tensor and of its gradient, where it enters or leaves an operation."""

    value: Layout
    gradient: Layout


class RouteStep(NamedTuple):
    """One step of a conversion between layouts, over the mesh axes `axes`.

    Its `kind` is one of COLLECTIVES, or one of two that need no communication. "slice" takes the
    local shard. "keep_once" turns REPLICATED into PARTIAL by zeroing all replicas but the first.
    """

    kind: str
    axes: tuple[int, ...]
    dim: int
    share: float  # the larger fraction of the tensor that a device holds, before or after


def axes_of(layout: Layout, placement: int) -> tuple[int, ...]:
    """The mesh axes on which `layout` has this placement."""
    return tuple(axis for axis, entry in enumerate(layout) if entry == placement)


def devices_along(axes: Iterable[int], mesh: Mesh) -> int:
    return math.prod(mesh[axis] for axis in axes)


def total_shards(layout: Layout, mesh: Mesh) -> int:
    """The number of distinct shards that the tensor is split into."""
    return math.prod(size for size, placement in zip(mesh, layout, strict=True) if placement >= 0)


def shard_counts(layout: Layout, ndim: int, mesh: Mesh) -> Shape:
    """The number of shards along each dimension of the tensor."""
    return tuple(devices_along(axes_of(layout, dim), mesh) for dim in range(ndim))


def local_shape(shape: Shape, layout: Layout, mesh: Mesh) -> Shape:
    counts = shard_counts(layout, len(shape), mesh)
    return tuple(size // count for size, count in zip(shape, counts, strict=True))


@lru_cache(maxsize=1 << 17)
def route(source: Layout, target: Layout, mesh: Mesh) -> tuple[RouteStep, ...]:
    """The steps that convert a tensor from the layout `source` to `target`.

    The cost model and the ranks both follow this route, so what is predicted is what runs.
    """
    if source == target:
        return ()
    gathers, scatters = [], []
    for dim in sorted({placement for placement in source + target if placement >= 0}):
        old_axes, new_axes = axes_of(source, dim), axes_of(target, dim)
        # The outer axes on which both layouts agree need no step.
        while old_axes and new_axes and old_axes[0] == new_axes[0]:
            old_axes, new_axes = old_axes[1:], new_axes[1:]
        if old_axes:
            gathers.append(("all_gather", old_axes, dim))
        # Consecutive axes that need the same kind of step share one step.
        runs: list[tuple[str, tuple[int, ...], int]] = []
        for axis in new_axes:
            kind = "reduce_scatter" if source[axis] == PARTIAL else "slice"
            earlier_axes = runs.pop()[1] if runs and runs[-1][0] == kind else ()
            runs.append((kind, (*earlier_axes, axis), dim))
        scatters += runs
    moves = gathers + scatters
    if reduced_axes := tuple(
        axis for axis in axes_of(source, PARTIAL) if target[axis] == REPLICATED
    ):
        # All-reduce first or last, whenever the local tensor is smaller.
        early = total_shards(source, mesh) > total_shards(target, mesh)
        moves.insert(0 if early else len(moves), ("all_reduce", reduced_axes, 0))
    if partial_axes := tuple(axis for axis in axes_of(target, PARTIAL) if source[axis] != PARTIAL):
        moves.append(("keep_once", partial_axes, 0))

    steps = []
    share = 1 / total_shards(source, mesh)
    for kind, axes, dim in moves:
        if kind == "all_gather":
            share *= devices_along(axes, mesh)
        steps.append(RouteStep(kind, axes, dim, share))
        if kind in ("slice", "reduce_scatter"):
            share /= devices_along(axes, mesh)
    return tuple(steps)


@lru_cache(maxsize=1 << 17)
def traffic(source: Layout, target: Layout, mesh: Mesh) -> tuple[int, float, float, float]:
    """The number of collectives on the route, and three amounts as fractions of the tensor.

    The amounts are what one device sends in all-reduces, what it sends in other collectives, and
    what it reads and writes in its own memory.
    """
    count = 0
    summed = gathered = touched = 0.0
    for step in route(source, target, mesh):
        devices = devices_along(step.axes, mesh)
        # Each step makes a copy, which reads and writes.
        touched += 2 * step.share / (devices if step.kind == "slice" else 1)
        if step.kind in COLLECTIVES:
            count += 1
            if step.kind == "all_reduce":
                summed += 2 * step.share * (1 - 1 / devices)
            else:
                gathered += step.share * (1 - 1 / devices)
    return count, summed, gathered, touched
