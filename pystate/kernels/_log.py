"""A log that queues scans without waiting for the GPU, and returns their results later."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pystate.kernels._extension import native
from pystate.kernels._norms import Norms, finish_norms, start_norms
from pystate.kernels._reference import PendingScan, start_scan
from pystate.kernels._result import Scan
from pystate.kernels._unwrap import NoValues, plain_torch, unwrap

PAGE_ROWS = 4096

Stream = torch.cuda.Stream | None


@dataclass(frozen=True)
class Unreadable:
    """The log's entry for a tensor that could not be scanned."""

    reason: str  # The reason continues a sentence that begins with the tensor's name.
    error_type: type[Exception]


class ScanLog:
    """Scans tensors with their current values, and returns the results on `read`.

    CPU tensors are scanned at once. On a GPU, the kernels write into a page of zeroed records that
    belongs to the tensor's device and current stream. So no stream waits for another, and only
    `read` synchronises, once for each stream that was used. The log keeps no tensor alive, and is
    not thread-safe.

    `use_kernels` says on which devices the kernels are trusted. `shards` is passed to `unwrap`.
    `pages_on_cpu` treats the CPU like a GPU, so that the deferred path can run on any machine.
    """

    def __init__(
        self,
        use_kernels: Callable[[torch.device], bool],
        *,
        shards: bool = False,
        pages_on_cpu: bool = False,
    ) -> None:
        self._native = native.ScanLog(pages_on_cpu)
        self._shards = shards
        self._pages_on_cpu = pages_on_cpu
        self._use_kernels = use_kernels
        self._pending: dict[tuple[torch.device, Stream], list[PendingScan]] = {}

    def append(self, items: Sequence[object]) -> bool:
        """Scan the tensors among `items`. `read` returns any other item unchanged.

        Returns whether one of the tensors is already known to be non-finite.
        """
        nonfinite = self._native.append(items)
        if nonfinite is None:
            with plain_torch():
                items = [self._prepare(item, len(items)) for item in items]
            nonfinite = self._native.append(items)
            assert nonfinite is not None
            nonfinite |= any(isinstance(item, Scan) and not item.finite for item in items)
        return nonfinite

    def append_tree(self, tree: object) -> tuple[Any, int, bool]:
        """Scan each distinct tensor in nested tuples, lists and mappings.

        Returns the tree's outline, the number of tensors, and the result of `append`. The outline
        has the tree's structure in plain containers. Each tensor is replaced by its index among the
        scanned tensors, and any other leaf except None by `...`.
        """
        outline, count, outcome = self._native.append_tree(tree)
        return outline, count, outcome if isinstance(outcome, bool) else self.append(outcome)

    @property
    def would_wait(self) -> bool:
        """Whether `read` would synchronise with a device."""
        return bool(self._pending or self._native.unread())

    def read(self, dispensable: int = 0) -> list[Any]:
        """Empty the log, and return for each item its `Scan`, an `Unreadable`, or the item itself.

        If all tensors are finite, the first `dispensable` results may be None, which is faster.
        """
        if not self.would_wait:
            return self._native.read([], dispensable)
        with plain_torch():
            spans, numbers, _ = self._fetch([])
        return self._finish(spans, numbers, dispensable)

    def read_with_norms(
        self,
        tensors: tuple[Tensor | None, ...],
        before_wait: Callable[[list[Tensor]], None] | None = None,
    ) -> tuple[list[Any], Norms]:
        """Read the log, and compute the norms of `tensors` within the same synchronisation.

        `before_wait` may queue more work on the norm tables while they are still on their devices.
        Call this under `unobserved`.
        """
        is_plain = not (before_wait or self._pending or self._pages_on_cpu or self._native.unread())
        if is_plain and (table := native.norms_on_cpu(tensors)) is not None:
            return self._native.read([], 0), Norms(table)
        tables = start_norms(tensors, self._takes_norms_on)
        if before_wait is not None:
            before_wait(tables)
        spans, numbers, tables = self._fetch(tables)
        norms = finish_norms(tables, len(tensors))
        return self._finish(spans, numbers, 0), norms

    def _takes_norms_on(self, device: torch.device) -> bool:
        _current_stream(device)  # This raises if the stream is being captured in a CUDA graph.
        if device.type == "cpu" and not self._pages_on_cpu:
            return True
        return device.type in ("cpu", "cuda") and self._use_kernels(device)

    def _finish(self, spans: list[Tensor], numbers: list[Any], dispensable: int) -> list[Any]:
        """Decode the fetched records, and replace each `PendingScan` with its result."""
        results = self._native.read(spans, dispensable)
        if not self._pending:
            return results
        finished = {
            id(pending): pending.finish(row)
            for group, rows in zip(self._pending.values(), numbers, strict=True)
            for pending, row in zip(group, rows, strict=True)
        }
        self._pending.clear()
        return [finished.get(id(result), result) for result in results]

    def _fetch(self, tables: list[Tensor]) -> tuple[list[Tensor], list[Any], list[Tensor]]:
        """Copy the unread records, the pending scans' numbers and the norm tables to the host."""
        spans, numbers = [], []
        streams = {_current_stream(table.device) for table in tables}
        tables = [table.to("cpu", non_blocking=table.is_cuda) for table in tables]
        for records, stream, start, stop in self._native.unread():
            with _on(stream):
                spans.append(records[start:stop].to("cpu", non_blocking=stream is not None))
            streams.add(stream)
        for (_, stream), group in self._pending.items():
            with _on(stream):
                rows = torch.stack([pending.numbers for pending in group])
                numbers.append(rows.to("cpu", non_blocking=stream is not None))
            streams.add(stream)
        for stream in streams:
            if stream is not None:
                stream.synchronize()
        return spans, [rows.tolist() for rows in numbers], tables

    def _prepare(self, item: object, rows: int) -> object:
        """Convert an item to one that the native log accepts, adding a GPU page if needed."""
        if not isinstance(item, Tensor):
            return item
        try:
            tensor = unwrap(item, shards=self._shards)
        except NoValues as error:
            return Unreadable(str(error), ValueError)
        device = tensor.device
        if device.type == "cpu" and not self._pages_on_cpu:
            if native.can_scan(tensor):
                return tensor
            scan = _start_in_plain_torch(tensor)
            return scan.finish(scan.numbers.tolist()) if isinstance(scan, PendingScan) else scan

        stream = _current_stream(device)
        if native.can_scan(tensor) and self._use_kernels(device):
            if self._native.room_for(tensor) < rows:
                shape = max(rows, PAGE_ROWS), native.tally_words
                self._native.add_page(torch.zeros(shape, dtype=torch.int64, device=device), stream)
            return tensor
        scan = _start_in_plain_torch(tensor)
        if isinstance(scan, PendingScan):
            self._pending.setdefault((scan.numbers.device, stream), []).append(scan)
        return scan


def _start_in_plain_torch(tensor: Tensor) -> PendingScan | Unreadable:
    try:
        scan = start_scan(tensor)
        if type(scan.numbers) is not Tensor:  # Operations on a subclass return that subclass.
            scan = replace(scan, numbers=torch.tensor([int(n) for n in scan.numbers]))
        return scan
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0][:200]
        return Unreadable(
            f"is a {type(tensor).__name__} of {tensor.dtype} whose values torch cannot reduce "
            f"({cause}). Convert it to a plain tensor of a common dtype first.",
            TypeError,
        )


def _current_stream(device: torch.device) -> Stream:
    if device.type != "cuda":
        return None
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(native.capture_refused)
        return torch.cuda.current_stream()


@contextmanager
def _on(stream: Stream) -> Iterator[None]:
    if stream is None:
        yield
        return
    # By itself, leaving the stream would create a context on the caller's device, used or not.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
