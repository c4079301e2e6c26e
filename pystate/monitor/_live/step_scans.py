"""The scans of the running step, and what they say once they are read."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate.kernels import Scan
from pystate.kernels._backend import new_log
from pystate.monitor._blame.diagnosis import describe_scan

OUTPUT, OUTPUT_GRADIENT = "module output", "module gradient"
# Past this many scans the log is read early, so that a loop that never steps stays bounded.
MOST_UNREAD = 1 << 17


class Range(NamedTuple):
    """What a module's outputs, or their gradients, held during a step."""

    min_nonzero: float
    max_finite: float
    nonfinite: int
    dtype: torch.dtype


@dataclass
class StepRanges:
    """By the modules' names."""

    step: int
    outputs: dict[str, Range] = field(default_factory=dict)
    gradients: dict[str, Range] = field(default_factory=dict)


class Sighting(NamedTuple):
    """The first module at which the live scans saw something wrong."""

    module: str
    backward: bool
    content: str

    def __str__(self) -> str:
        what = "the gradient of the output" if self.backward else "the output"
        return f"{what} of {self.module or 'the model'} had {self.content}"


@dataclass
class Readings:
    ranges: StepRanges
    scans: dict[str, dict[Any, Scan]] = field(default_factory=dict)
    """By kind and name. Of several under one name, the first that is not finite."""
    forward: Sighting | None = None
    backward: Sighting | None = None

    def of(self, kind: str) -> dict[Any, Scan]:
        return self.scans.get(kind, {})


class Live:
    """Hooks in backward may run in other threads."""

    def __init__(self) -> None:
        self._log = new_log(shards=True)
        self._labels: list[tuple[str, Any, torch.dtype]] = []
        self._lock = threading.RLock()
        self._readings = Readings(StepRanges(0))

    @property
    def would_wait(self) -> bool:
        return self._log.would_wait

    def add(self, kind: str, name: Any, tensors: Sequence[Tensor]) -> bool:
        """Returns whether one of them is already known not to be finite."""
        return self._append(tensors, [(kind, name, tensor.dtype) for tensor in tensors])

    def add_each(self, kind: str, tensors: Mapping[Any, Any] | Iterable[tuple[Any, Any]]) -> bool:
        """Those that are floating-point tensors, each under its own name."""
        pairs = [
            (name, x)
            for name, x in (tensors.items() if isinstance(tensors, Mapping) else tensors)
            if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
        ]
        return self._append([x for _, x in pairs], [(kind, name, x.dtype) for name, x in pairs])

    def peek(self) -> Readings:
        with self._lock:
            labels, self._labels = self._labels, []
            for label, found in zip(labels, self._log.read(), strict=True):
                if type(found) is Scan:
                    _fold(self._readings, *label, found)
            return self._readings

    def take(self) -> Readings:
        with self._lock:
            readings, self._readings = self.peek(), Readings(StepRanges(0))
            return readings

    def _append(self, tensors: Sequence[Tensor], labels: list[Any]) -> bool:
        with self._lock:
            nonfinite = self._log.append(tensors)
            self._labels += labels
            if len(self._labels) > MOST_UNREAD:
                self.peek()
            return nonfinite


def nonfinite_count(found: Scan) -> int:
    return found.nan_count + found.posinf_count + found.neginf_count


def _fold(readings: Readings, kind: str, name: Any, dtype: torch.dtype, found: Scan) -> None:
    if kind is not OUTPUT and kind is not OUTPUT_GRADIENT:
        scans = readings.scans.setdefault(kind, {})
        if name not in scans or scans[name].finite:
            scans[name] = found
        return
    backward = kind is OUTPUT_GRADIENT
    table = readings.ranges.gradients if backward else readings.ranges.outputs
    low, high, count = found.min_nonzero, found.max_finite, 0
    if not found.finite:
        count = nonfinite_count(found)
        if backward and readings.backward is None:
            readings.backward = Sighting(name, True, describe_scan(found))
        elif not backward and readings.forward is None and count > found.neginf_count:
            readings.forward = Sighting(name, False, describe_scan(found))
    if (old := table.get(name)) is not None:
        dtype = dtype if high > old.max_finite else old.dtype
        low, high = min(low, old.min_nonzero), max(high, old.max_finite)
        count += old.nonfinite
    table[name] = Range(low, high, count, dtype)
