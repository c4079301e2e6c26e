"""The scans of the running step, and what they say once they are read."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common.distributed import has_group
from pystate.kernels import Scan
from pystate.kernels._backend import new_log
from pystate.kernels._norms import Norms
from pystate.kernels._unwrap import unobserved
from pystate.monitor._blame.diagnosis import describe_scan
from pystate.monitor._live.outputs import ReturnedLoss, is_inexact

OUTPUT, OUTPUT_GRADIENT = "module output", "module gradient"
# Past this many scans the log is read early, so that a loop that never steps stays bounded.
MOST_UNREAD = 1 << 17
_MOST_LOSSES = 256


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
    sampled_at: int = -1
    """The step in which these ranges were scanned: the latest sample up to `step`."""

    def __post_init__(self) -> None:
        if self.sampled_at < 0:
            self.sampled_at = self.step


class FirstNonFiniteModule(NamedTuple):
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
    forward: FirstNonFiniteModule | None = None
    backward: FirstNonFiniteModule | None = None

    def of(self, kind: str) -> dict[Any, Scan]:
        return self.scans.get(kind, {})

    def losses(self) -> list[Scan]:
        """Without the scalars that the model returned and backward left out."""
        scans = self.of("loss").items()
        return [one for key, one in scans if not isinstance(key, ReturnedLoss) or key.counts]


class StepScans:
    """Each scan follows its label in the log itself, so that Ctrl-C cannot part the two."""

    def __init__(self) -> None:
        self._log = new_log(shards=True)
        self._unread = 0
        self._losses: list[Tensor] = []
        self._lock = threading.RLock()  # Hooks in backward may run in other threads.
        self._readings = Readings(StepRanges(0))

    def add(self, kind: str, name: Any, tensor: Tensor) -> None:
        with self._lock:
            self._log.append(((kind, name, tensor.dtype), tensor))
            self._unread += 1
            if kind == "loss" and has_group() and len(self._losses) <= _MOST_LOSSES:
                with unobserved():
                    self._losses.append(tensor.detach().clone())
            if self._unread > MOST_UNREAD:
                self.peek()

    def add_each(self, kind: str, tensors: Iterable[tuple[Any, Any]]) -> None:
        """Those that are floating-point tensors, each under its own name."""
        for name, tensor in tensors:
            if is_inexact(tensor):
                self.add(kind, name, tensor)

    def peek(self) -> Readings:
        with self._lock:
            return self._fold(self._log.read())

    def forget(self, kind: str) -> None:
        self.peek().scans.pop(kind, None)

    def take_losses(self) -> list[Tensor] | None:
        """Copies of them, if there are other ranks to poll. None if there were too many."""
        losses, self._losses = self._losses, []
        return losses if len(losses) <= _MOST_LOSSES else None

    def take(
        self, norms_of: tuple[Tensor | None, ...] = (), before_wait: Any = None
    ) -> tuple[Readings, Norms]:
        """Empty the log, and measure some more tensors, with one wait for the device."""
        with self._lock:
            entries, norms = self._log.read_with_norms(norms_of, before_wait)
            readings, self._readings = self._fold(entries), Readings(StepRanges(0))
            return readings, norms

    def _fold(self, entries: list[Any]) -> Readings:
        self._unread = 0
        ranges = self._readings.ranges
        tables = {OUTPUT: ranges.outputs, OUTPUT_GRADIENT: ranges.gradients}
        for (kind, name, dtype), found in zip(entries[::2], entries[1::2], strict=True):
            if type(found) is not Scan:
                continue
            if kind in tables and found.finite and name not in tables[kind]:
                # A sample has thousands of these, and a named tuple's own constructor is slow.
                fields = found.min_nonzero, found.max_finite, 0, dtype
                tables[kind][name] = tuple.__new__(Range, fields)
            else:
                _fold(self._readings, kind, name, dtype, found)
        return self._readings


def nonfinite_count(found: Scan) -> int:
    return found.nan_count + found.posinf_count + found.neginf_count


def _fold(readings: Readings, kind: str, name: Any, dtype: torch.dtype, found: Scan) -> None:
    if kind is not OUTPUT and kind is not OUTPUT_GRADIENT:
        if isinstance(name, ReturnedLoss) and found.finite:
            name = "" if name.is_first else "further"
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
            readings.backward = FirstNonFiniteModule(name, True, describe_scan(found))
        elif not backward and readings.forward is None and count > found.neginf_count:
            readings.forward = FirstNonFiniteModule(name, False, describe_scan(found))
    if (old := table.get(name)) is not None:
        dtype = dtype if high > old.max_finite else old.dtype
        low, high = min(low, old.min_nonzero), max(high, old.max_finite)
        count += old.nonfinite
    table[name] = Range(low, high, count, dtype)
