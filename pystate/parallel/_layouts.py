"""How a tensor lies on a mesh of devices, and the steps from one way to another."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

Shape = tuple[int, ...]
Mesh = tuple[int, ...]
Layout = tuple[int, ...]
"""For each axis of the mesh: the dimension that it cuts, WHOLE or PARTIAL.

Where several axes cut one dimension, the first makes the coarsest cut, as in DTensor.
"""

WHOLE = -1
PARTIAL = -2  # the tensor is the sum of what the devices along the axis hold

COLLECTIVES = "all_gather", "all_reduce", "reduce_scatter"


class Port(NamedTuple):
    """The layouts of a tensor and of its gradient, where it enters or leaves an operation."""

    value: Layout
    gradient: Layout


class Step(NamedTuple):
    """One of COLLECTIVES; or, with no traffic, "slice" or "keep_once" (WHOLE to PARTIAL)."""

    kind: str
    axes: tuple[int, ...]
    dim: int
    share: float  # of the whole tensor: the larger of what a device holds before and after


def axes_of(layout: Layout, entry: int) -> tuple[int, ...]:
    return tuple(axis for axis, one in enumerate(layout) if one == entry)


def devices_along(axes: Iterable[int], mesh: Mesh) -> int:
    return math.prod(mesh[axis] for axis in axes)


def pieces(layout: Layout, mesh: Mesh) -> int:
    return math.prod(size for size, entry in zip(mesh, layout, strict=True) if entry >= 0)


def cuts(layout: Layout, ndim: int, mesh: Mesh) -> Shape:
    return tuple(devices_along(axes_of(layout, dim), mesh) for dim in range(ndim))


def local_shape(shape: Shape, layout: Layout, mesh: Mesh) -> Shape:
    return tuple(n // cut for n, cut in zip(shape, cuts(layout, len(shape), mesh), strict=True))


@lru_cache(maxsize=1 << 17)
def route(source: Layout, target: Layout, mesh: Mesh) -> tuple[Step, ...]:
    """Both the cost model and the ranks follow this, so what is predicted is what runs."""
    if source == target:
        return ()
    gathers, scatters = [], []
    for dim in sorted({entry for entry in source + target if entry >= 0}):
        had, wanted = axes_of(source, dim), axes_of(target, dim)
        while had and wanted and had[0] == wanted[0]:
            had, wanted = had[1:], wanted[1:]
        if had:
            gathers.append(("all_gather", had, dim))
        runs: list[tuple[str, tuple[int, ...], int]] = []
        for axis in wanted:
            kind = "reduce_scatter" if source[axis] == PARTIAL else "slice"
            before = runs.pop()[1] if runs and runs[-1][0] == kind else ()
            runs.append((kind, (*before, axis), dim))
        scatters += runs
    moves = gathers + scatters
    if summed := tuple(axis for axis in axes_of(source, PARTIAL) if target[axis] == WHOLE):
        # At whichever end the tensor is smaller.
        early = pieces(source, mesh) > pieces(target, mesh)
        moves.insert(0 if early else len(moves), ("all_reduce", summed, 0))
    if spread := tuple(axis for axis in axes_of(target, PARTIAL) if source[axis] != PARTIAL):
        moves.append(("keep_once", spread, 0))

    steps, share = [], 1 / pieces(source, mesh)
    for kind, axes, dim in moves:
        if kind == "all_gather":
            share *= devices_along(axes, mesh)
        steps.append(Step(kind, axes, dim, share))
        if kind in ("slice", "reduce_scatter"):
            share /= devices_along(axes, mesh)
    return tuple(steps)


@lru_cache(maxsize=1 << 17)
def traffic(source: Layout, target: Layout, mesh: Mesh) -> tuple[int, float, float, float]:
    """The route's collectives, and three shares of the tensor.

    They are what a device sends in all-reduces, what it sends otherwise, and what it touches.
    """
    count, summed, gathered, touched = 0, 0.0, 0.0, 0.0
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
