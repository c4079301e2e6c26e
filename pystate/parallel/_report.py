"""A plan in words."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from pystate._common.text import table
from pystate.parallel._layouts import cuts, pieces
from pystate.parallel._record import PlanData
from pystate.parallel._settings import SearchSettings


def parameter_bytes(record: PlanData) -> int:
    return sum(
        math.prod(shape) * itemsize // pieces(layout, record.mesh)
        for shape, itemsize, layout in record.parameters.values()
    )


def describe(record: PlanData) -> str:
    mesh, defaults = record.mesh, asdict(SearchSettings())
    changed = [f"{k}={v}" for k, v in asdict(record.settings).items() if v != defaults[k]]
    unknown = [f"{name} ({count})" for name, count in record.unknown_operations.items()]
    time, baseline = _duration(record.seconds), _duration(record.data_parallel_seconds)
    memory, weights = _size(record.memory_bytes), _size(parameter_bytes(record))
    summary = [
        ("modelled time", f"{time} a step (data parallel: {baseline})"),
        ("modelled memory", f"{memory} a device (parameters: {weights})"),
        *(
            (f"with {name}", f"{_duration(seconds)} a step, {_size(size)} a device (modelled)")
            for name, (seconds, size) in record.baselines.items()
        ),
        ("search", "exact" if record.exact else "not exact: a cheaper plan may exist"),
        ("settings", ", ".join(changed) or "defaults"),
        ("run whole", ", ".join(unknown) or "no unknown operations"),
    ]
    title = f"{record.model} on {math.prod(mesh)} devices (mesh {'x'.join(map(str, mesh))})"
    tables = table(summary), table(_parameter_rows(record)), table(_collective_rows(record))
    return "\n\n".join([title, *tables])


def _parameter_rows(record: PlanData) -> list[tuple[str, ...]]:
    """Numbered layers that are cut alike share a row."""
    alike: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, (shape, _, layout) in record.parameters.items():
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
        alike[pattern, str(shape), str(cuts(layout, len(shape), record.mesh))].append(name)
    rows = [
        (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", *rest)
        for (pattern, *rest), names in alike.items()
    ]
    return [("parameter", "shape", "cuts"), *rows] if rows else [("no parameters",)]


def _collective_rows(record: PlanData) -> list[tuple[str, ...]]:
    counts = Counter(one[:3] for one in record.collectives)
    sizes: Counter[tuple[str, str, int]] = Counter()
    for one in record.collectives:
        sizes[one[:3]] += one.bytes
    rows = [(*map(str, key), str(count), _size(sizes[key])) for key, count in counts.items()]
    heading = "phase", "collective", "devices", "count", "bytes"
    return [heading, *rows] if rows else [("no collectives",)]


def _duration(seconds: float) -> str:
    return _scaled(seconds, ((1, "s"), (1e-3, "ms"), (1e-6, "us")))


def _size(count: float) -> str:
    return _scaled(count, ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B")))


def _scaled(value: float, units: Sequence[tuple[float, str]]) -> str:
    scale, unit = next((one for one in units if value >= one[0]), units[-1])
    return f"{value / scale:.4g} {unit}"
