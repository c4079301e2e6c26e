"""Holds the data of a plan, and reads and writes it as JSON."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from pystate._common.fields import WrongField, read_fields
from pystate._common.files import write_text
from pystate._common.formats import parsing, read_versioned
from pystate.parallel._baselines import BaselineCost
from pystate.parallel._cluster import Cluster
from pystate.parallel._costs import Collective
from pystate.parallel._layouts import REPLICATED, Layout, Mesh, Shape, shard_counts
from pystate.parallel._settings import SearchSettings
from pystate.parallel._strategies import Choice

FORMAT_VERSION = 2


class ParameterLayout(NamedTuple):
    """A parameter's full shape, its bytes per element, and its placement on the mesh."""

    shape: Shape
    itemsize: int
    layout: Layout


@dataclass(frozen=True)
class PlanData:
    """Everything that a plan knows. The field names are the keys of the plan file."""

    model: str
    mesh: Mesh
    cluster: Cluster
    settings: SearchSettings
    seconds: float
    data_parallel_seconds: float
    memory_bytes: int
    memory_price: float  # the seconds that the search charged for each byte of memory
    exact: bool
    parameters: dict[str, ParameterLayout]
    collectives: tuple[Collective, ...]
    unknown_operations: dict[str, int]
    fingerprint: str  # identifies the graph that `choices` applies to
    choices: dict[str, Choice]  # by operation name; replicated operations are left out
    baselines: dict[str, BaselineCost] = field(default_factory=dict)  # Format 1 has none.


def write_plan(plan: PlanData, path: str | os.PathLike[str]) -> None:
    items = {"format_version": FORMAT_VERSION, **asdict(plan)}.items()
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in items)
    write_text(path, f"{{\n{lines}\n}}\n")


def read_plan(path: str | os.PathLike[str]) -> PlanData:
    with parsing(Path(path), "Make the plan again."):
        return _checked(read_fields(PlanData, read_versioned(Path(path), FORMAT_VERSION)))


def _checked(plan: PlanData) -> PlanData:
    mesh = plan.mesh
    if min(mesh, default=0) < 1:
        raise WrongField(f"mesh is {list(mesh)}, but must hold sizes of 1 or more")
    for name, (shape, _, layout) in plan.parameters.items():
        if len(layout) != len(mesh) or not all(REPLICATED <= dim < len(shape) for dim in layout):
            raise WrongField(f"{name} has the layout {layout} on the mesh {mesh}")
        counts = shard_counts(layout, len(shape), mesh)
        if any(size < 0 or size % count for size, count in zip(shape, counts, strict=True)):
            raise WrongField(f"{name} is not sharded evenly")
    return plan
