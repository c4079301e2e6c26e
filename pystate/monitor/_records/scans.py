"""Queues the scans of the running step, and collects their results when they are read."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common.text import describe_counts
from pystate._instrument.copies import is_inexact
from pystate.kernels import Scan
from pystate.kernels._backend import new_log
from pystate.kernels._norms import Norms
from pystate.kernels._unwrap import unobserved

OUTPUT, OUTPUT_GRADIENT = "module output", "module gradient"
# Past this many scans the log is read early, so that a loop that never steps stays bounded.
MAX_UNREAD_SCANS = 1 << 17


class Range(NamedTuple):
    """The magnitudes in a module's outputs, or in their gradients, during one step.

    Attributes:
        min_nonzero: The smallest magnitude that is not zero.
        max_finite: The largest finite magnitude.
        nonfinite: The number of NaN and inf elements.
        dtype: The dtype of the tensor that held the largest magnitude.
    """

    min_nonzero: float
    max_finite: float
    nonfinite: int
    dtype: torch.dtype


@dataclass
class StepRanges:
    """The ranges of a model's modules in one step.

    Attributes:
        step: The step that this entry is for.
        outputs: The range of each module's outputs, by module name.
        gradients: The range of the gradients of each module's outputs, by module name.
        sampled_at: The step in which the ranges were scanned: the latest sample up to `step`.
    """

    step: int
    outputs: dict[str, Range] = field(default_factory=dict)
    gradients: dict[str, Range] = field(default_factory=dict)
    sampled_at: int = 0


class FirstNonFiniteModule(NamedTuple):
    """The first module in whose output, or output gradient, the live scans saw a NaN or inf."""

    module: str
    backward: bool
    content: str

    def __str__(self) -> str:
        what = "the gradient of the output" if self.backward else "the output"
        return f"{what} of {self.module or 'the model'} had {self.content}"


@dataclass
class Readings:
    """The results of a step's scans."""

    ranges: StepRanges
    scans: dict[str, dict[Any, Scan]] = field(default_factory=dict)
    """The scans by kind and name. Of several with one name, the first non-finite one is kept."""
    forward: FirstNonFiniteModule | None = None
    backward: FirstNonFiniteModule | None = None

    def of(self, kind: str) -> dict[Any, Scan]:
        return self.scans.get(kind, {})


NO_READINGS = Readings(StepRanges(0))


class StepScans:
    """A log of labelled scans, which needs a device sync only when it is read.

    A label and its scan are appended in one call, so that Ctrl-C cannot separate them.
    """

    def __init__(self) -> None:
        self._log = new_log(shards=True)
        self._unread = 0
        self._lock = threading.RLock()  # Hooks in backward may run in other threads.
        self._readings = NO_READINGS

    def add(self, kind: str, name: Any, tensor: Tensor) -> None:
        with self._lock:
            self._log.append(((kind, name, tensor.dtype), tensor))
            self._unread += 1
            if self._unread > MAX_UNREAD_SCANS:
                self.peek()

    def add_each(self, kind: str, tensors: Iterable[tuple[Any, Any]]) -> None:
        """Scan each floating-point or complex tensor among these (name, value) pairs."""
        for name, tensor in tensors:
            if is_inexact(tensor):
                self.add(kind, name, tensor)

    def peek(self) -> Readings:
        """The readings so far. They stay in place for the next `take`."""
        with self._lock:
            return self._fold(self._log.read())

    def take(
        self, norms_of: tuple[Tensor | None, ...] = (), before_wait: Any = None
    ) -> tuple[Readings, Norms]:
        """Empty the log and measure the tensors in `norms_of`, with one device sync.

        `before_wait` gets the tables of norms before the sync, so that it can queue more work.
        Call this under `unobserved`.
        """
        with self._lock:
            entries, norms = self._log.read_with_norms(norms_of, before_wait)
            readings = self._fold(entries) if entries else self._readings
            self._readings = NO_READINGS
            return readings, norms

    def _fold(self, entries: list[Any]) -> Readings:
        """Merge log entries, in which labels and scans alternate, into the readings."""
        self._unread = 0
        if self._readings is NO_READINGS:
            self._readings = Readings(StepRanges(0))
        ranges = self._readings.ranges
        tables = {OUTPUT: ranges.outputs, OUTPUT_GRADIENT: ranges.gradients}
        for (kind, name, dtype), scan in zip(entries[::2], entries[1::2], strict=True):
            if type(scan) is not Scan:
                continue
            if kind in tables and scan.finite and name not in tables[kind]:
                # A sample has thousands of these, and a named tuple's own constructor is slow.
                fields = scan.min_nonzero, scan.max_finite, 0, dtype
                tables[kind][name] = tuple.__new__(Range, fields)
            else:
                _fold(self._readings, kind, name, dtype, scan)
        return self._readings


def scans_of(tensors: Iterable[tuple[Any, Any]]) -> dict[Any, Scan]:
    """Scan the inexact tensors among these (name, value) pairs now, with one wait."""
    scans = StepScans()
    with unobserved():
        scans.add_each("", tensors)
        return scans.take()[0].of("")


def nonfinite_count(scan: Scan) -> int:
    return scan.nan_count + scan.posinf_count + scan.neginf_count


def _fold(readings: Readings, kind: str, name: Any, dtype: torch.dtype, scan: Scan) -> None:
    """Merge one scan into the readings."""
    if kind is not OUTPUT and kind is not OUTPUT_GRADIENT:
        scans = readings.scans.setdefault(kind, {})
        if name not in scans or scans[name].finite:
            scans[name] = scan
        return
    backward = kind is OUTPUT_GRADIENT
    table = readings.ranges.gradients if backward else readings.ranges.outputs
    low, high = scan.min_nonzero, scan.max_finite
    count = 0
    if not scan.finite:
        count = nonfinite_count(scan)
        if backward and readings.backward is None:
            readings.backward = FirstNonFiniteModule(name, True, describe_scan(scan))
        elif not backward and readings.forward is None and count > scan.neginf_count:
            readings.forward = FirstNonFiniteModule(name, False, describe_scan(scan))
    if (old := table.get(name)) is not None:
        dtype = dtype if high > old.max_finite else old.dtype
        low, high = min(low, old.min_nonzero), max(high, old.max_finite)
        count += old.nonfinite
    table[name] = Range(low, high, count, dtype)


def describe_scan(result: Scan) -> str:
    """Describe the non-finite counts and the range of finite magnitudes in a scan."""
    counts = result.nan_count, result.posinf_count, result.neginf_count
    parts = [] if result.finite else [describe_counts(*counts)]
    if result.numel > sum(counts):
        low = result.min_nonzero if result.nan_count else result.abs_min
        parts.append(f"magnitudes {min(low, result.max_finite):.3g} to {result.max_finite:.3g}")
    return ", ".join(parts) or "empty"
