"""Formats a plan as the text that `print(plan)` shows."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from pystate._common.text import table
from pystate.parallel._layouts import shard_counts, total_shards
from pystate.parallel._plan_data import PlanData
from pystate.parallel._settings import SearchSettings


def parameter_bytes(plan: PlanData) -> int:
    return sum(
        math.prod(shape) * itemsize // total_shards(layout, plan.mesh)
        for shape, itemsize, layout in plan.parameters.values()
    )


def describe(plan: PlanData) -> str:
    defaults = asdict(SearchSettings())
    settings = asdict(plan.settings)
    changed = [f"{key}={value}" for key, value in settings.items() if value != defaults[key]]
    unknown = [f"{name} ({count})" for name, count in plan.unknown_operations.items()]
    time, baseline = _duration(plan.seconds), _duration(plan.data_parallel_seconds)
    memory, weights = _size(plan.memory_bytes), _size(parameter_bytes(plan))
    summary = [
        ("modelled time", f"{time} a step (data parallel: {baseline})"),
        ("modelled memory", f"{memory} a device (parameters: {weights})"),
        *(
            (f"with {name}", f"{_duration(seconds)} a step, {_size(size)} a device (modelled)")
            for name, (seconds, size) in plan.baselines.items()
        ),
        ("search", "exact" if plan.exact else "not exact: a cheaper plan may exist"),
        ("settings", ", ".join(changed) or "defaults"),
        ("without a rule", f"{', '.join(unknown)} (replicated)" if unknown else "no operation"),
    ]
    mesh = "x".join(map(str, plan.mesh))
    title = f"{plan.model} on {math.prod(plan.mesh)} devices (mesh {mesh})"
    tables = table(summary), table(_parameter_rows(plan)), table(_collective_rows(plan))
    return "\n\n".join([title, *tables])


def _parameter_rows(plan: PlanData) -> list[tuple[str, ...]]:
    """One row for each parameter. Numbered layers that are sharded alike share a row."""
    alike: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, (shape, _, layout) in plan.parameters.items():
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
        counts = shard_counts(layout, len(shape), plan.mesh)
        alike[pattern, str(shape), str(counts)].append(name)
    rows = [
        (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", *rest)
        for (pattern, *rest), names in alike.items()
    ]
    return [("parameter", "shape", "shard counts"), *rows] if rows else [("no parameters",)]


def _collective_rows(plan: PlanData) -> list[tuple[str, ...]]:
    counts: Counter[tuple[str, str, int]] = Counter()
    sizes: Counter[tuple[str, str, int]] = Counter()
    for collective in plan.collectives:
        key = collective.phase, collective.kind, collective.devices
        counts[key] += 1
        sizes[key] += collective.bytes
    rows = [(*map(str, key), str(count), _size(sizes[key])) for key, count in counts.items()]
    heading = "phase", "collective", "devices", "count", "bytes"
    return [heading, *rows] if rows else [("no collectives",)]


def _duration(seconds: float) -> str:
    return _scaled(seconds, ((1, "s"), (1e-3, "ms"), (1e-6, "us")))


def _size(count: float) -> str:
    return _scaled(count, ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B")))


def _scaled(value: float, units: Sequence[tuple[float, str]]) -> str:
    scale, unit = next(((scale, unit) for scale, unit in units if value >= scale), units[-1])
    return f"{value / scale:.4g} {unit}"
