"""All that a plan knows, and its form on disk."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pystate._common.files import write_text
from pystate._common.formats import parsing, read_versioned
from pystate.parallel._baselines import Baseline
from pystate.parallel._cluster import Cluster
from pystate.parallel._costs import Collective
from pystate.parallel._layouts import PARTIAL, WHOLE, Layout, Mesh, Shape, cuts
from pystate.parallel._settings import Settings
from pystate.parallel._strategies import Choice

FORMAT_VERSION = 2


class Stored(NamedTuple):
    shape: Shape
    itemsize: int
    layout: Layout


@dataclass(frozen=True)
class Record:
    model: str
    mesh: Mesh
    cluster: Cluster
    settings: Settings
    seconds: float
    data_parallel_seconds: float
    memory_bytes: int
    memory_price: float
    exact: bool
    parameters: dict[str, Stored]
    collectives: tuple[Collective, ...]
    unknown_operations: dict[str, int]
    fingerprint: str  # of the graph that `choices` is for
    choices: dict[str, Choice]  # of the operations that are cut
    baselines: dict[str, Baseline]  # Format 1 has none.


def write_record(record: Record, path: str | os.PathLike[str]) -> None:
    items = {"format_version": FORMAT_VERSION, **asdict(record)}.items()
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in items)
    write_text(path, f"{{\n{lines}\n}}\n")


def read_record(path: str | os.PathLike[str]) -> Record:
    with parsing(Path(path), "Make the plan again."):
        return _checked(_parse(read_versioned(Path(path), FORMAT_VERSION)))


def _parse(data: dict[str, Any]) -> Record:
    return Record(
        model=str(data["model"]),
        mesh=_integers(data["mesh"], 1),
        cluster=Cluster(**data["cluster"]),
        settings=Settings(**data["settings"]),
        seconds=float(data["seconds"]),
        data_parallel_seconds=float(data["data_parallel_seconds"]),
        memory_bytes=int(data["memory_bytes"]),
        memory_price=float(data["memory_price"]),
        exact=bool(data["exact"]),
        parameters={
            name: Stored(_integers(shape, 0), int(itemsize), _integers(layout, WHOLE))
            for name, (shape, itemsize, layout) in data["parameters"].items()
        },
        collectives=tuple(Collective(*one) for one in data["collectives"]),
        unknown_operations=dict(data["unknown_operations"]),
        fingerprint=str(data["fingerprint"]),
        choices={name: _integers(choice, PARTIAL) for name, choice in data["choices"].items()},
        baselines={
            name: Baseline(float(seconds), int(size))
            for name, (seconds, size) in data.get("baselines", {}).items()
        },
    )


def _integers(values: list[Any], least: int) -> tuple[int, ...]:
    if any(type(value) is not int or value < least for value in values):
        raise ValueError(f"{values} should be integers of {least} or more")
    return tuple(values)


def _checked(record: Record) -> Record:
    mesh = record.mesh
    for name, (shape, _, layout) in record.parameters.items():
        if len(layout) != len(mesh) or max(layout) >= len(shape):
            raise ValueError(f"{name} has the layout {layout} on the mesh {mesh}")
        if any(n % cut for n, cut in zip(shape, cuts(layout, len(shape), mesh), strict=True)):
            raise ValueError(f"{name} is not cut evenly")
    return record
