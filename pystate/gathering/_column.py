"""One leaf's rows, from all batches."""

import math
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pystate.gathering._arena import Arena
from pystate.gathering._leaves import NDArray, has_host_bytes, numpy_dtype, rows_of
from pystate.gathering._memory import HUGE_BYTES, allocate, assign, commit, reserve_addresses
from pystate.gathering._widening import Move, plan_moves
from pystate.kernels._copy import RowOrder, copy_bytes, reorder
from pystate.kernels._padding import padding_bytes, padding_element
from pystate.kernels._promotion import common_numpy_dtype

# The copies are moved to the result in this many steps, and freed after each.
_STEPS = 8
_NONE = sys.maxsize


@dataclass
class ColumnSettings:
    padding: Any
    left: bool
    folder: Path | None
    order: RowOrder
    length: int | None = None  # of the result, if it is known
    share: int = 0  # the rows that each rank then owes


class RowFormat(NamedTuple):
    """What the result's rows must be to hold every batch so far."""

    dtype: np.dtype[Any]
    widest: tuple[int, ...]
    narrowest: tuple[int, ...] | None  # among the batches that have rows

    def joined(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> "RowFormat":
        inner, narrowest = shape[1:], self.narrowest
        if len(inner) != len(self.widest):
            raise ValueError(
                f"it has {len(shape)} dimensions {shape} now but had {len(self.widest) + 1} "
                "before. Batches may differ in size, not in the number of dimensions."
            )
        if shape[0]:
            narrowest = inner if narrowest is None else tuple(map(min, narrowest, inner))
        return RowFormat(
            dtype if dtype == self.dtype else common_numpy_dtype({dtype, self.dtype}),
            tuple(map(max, self.widest, inner)),
            narrowest,
        )

    @property
    def padded(self) -> bool:
        return self.narrowest not in (None, self.widest) and 0 not in self.widest


Kind = tuple[type, Any, tuple[int, ...]]
# The new form, each rank's rows with the new ones, their copy if one was made, its place among
# those that wait, and the kind to recognise the like by.
PreparedBatch = tuple[RowFormat, int, Any, int, Kind | None]


class Column:
    """Each rank's first `_done` rows are in the result; the later ones wait as unpadded copies.

    Where the length is known, batches go straight into the result. A wider batch waits, with all
    that follow it, until they are a sixth of the result's size. The result is then widened
    in its reserved addresses, so even rising widths move a row only a few times. Without such a
    reservation, the first batch that differs turns the result back into a waiting copy.

    Where the length is unknown, the result is built once, when it is asked for: in the copies' own
    memory, if that is reserved.
    """

    def __init__(self, settings: ColumnSettings, arena: Arena, name: str, first: Any) -> None:
        first = rows_of(first, name, ())
        self.rows = 0  # of each rank
        self.origin = (first.device, first.dtype) if isinstance(first, Tensor) else None
        self._settings = settings
        self._arena = arena
        self._name = name
        self._form = RowFormat(numpy_dtype(first), tuple(first.shape[1:]), None)
        self._familiar: dict[Kind, tuple[int, np.dtype[Any], int]] = {}
        self._waiting: list[Any] = []
        self._first_on_device = _NONE  # This is a place among those.
        self._done = 0
        self._result: NDArray | None = None
        self._reservation: NDArray | None = None  # The result lies here while it may be widened.
        self._moves: list[Move] = []  # An interrupt has left these undone.
        if settings.length is not None:
            self._result = self._allocate_with_room_to_widen()
            commit(self._result)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reservation": None}

    def prepare(self, leaf: Any) -> PreparedBatch:
        """Do all that can fail. Until `accept` is called, the batch does not count."""
        if self._reservation is not None and self._waiting and self._is_time_to_widen():
            self._write_waiting_rows()
        # A batch like one that waits already needs no checks, which cost more than a small copy.
        if self._waiting and self._first_on_device == _NONE:
            shape = leaf.shape
            if known := self._familiar.get((type(leaf), leaf.dtype, shape)):
                rows, dtype, size = known
                copy = self._arena.take(shape, dtype, size)
                if not copy_bytes(copy, leaf):
                    assign(copy, rows_of(leaf, self._name, ()))
                return self._form, self.rows + rows, copy, len(self._waiting), None
        values = rows_of(leaf, self._name, ())
        with self._naming():
            form, rows, copy = self._prepare_new(values)
        plain = isinstance(copy, np.ndarray) and leaf.ndim and has_host_bytes(leaf)
        kind = (type(leaf), leaf.dtype, leaf.shape) if plain else None
        return form, self.rows + rows, copy, len(self._waiting), kind

    def accept(self, entry: PreparedBatch) -> None:
        """A second call with the same entry only finishes what an interrupt has left undone."""
        self._form, self.rows, copy, place, kind = entry
        if copy is None:
            self._done = self.rows
            return
        self._waiting[place:] = (copy,)
        if not isinstance(copy, np.ndarray):
            self._first_on_device = min(self._first_on_device, place)
        elif kind is not None and copy.nbytes:
            self._familiar[kind] = len(copy) // self._settings.order.ranks, copy.dtype, copy.nbytes

    def offload(self) -> None:
        """Move what waits on a device to the host."""
        for place in range(min(self._first_on_device, len(self._waiting)), len(self._waiting)):
            if not isinstance(self._waiting[place], np.ndarray):
                self._waiting[place] = self._arena.copy(self._waiting[place])
        self._first_on_device = _NONE

    def result(self) -> NDArray:
        """All rows, in order. Those that have not come yet are padding."""
        result = self._write_waiting_rows()
        self._reservation = None  # Widening would now scramble an array that the caller holds.
        with self._naming():
            self._pad_the_rest(result)
        return result

    def _write_waiting_rows(self) -> NDArray:
        """Returns the result, which then holds every row so far."""
        self.offload()
        with self._naming():
            self._build_in_place()
            self._widen_in_place()
        old = self._result
        if old is None or (old.shape, old.dtype) != (self._shape(), self._form.dtype):
            del old
            self._give_up_result()
            self._result = self._allocate()
        assert self._result is not None
        self._arena.release()
        with self._naming():
            self._drain(self._result)
        return self._result

    def _prepare_new(self, values: Any) -> tuple[RowFormat, int, Any]:
        settings, shape = self._settings, tuple(values.shape)
        form = self._form.joined(shape, numpy_dtype(values))
        if form.padded and form != self._form:
            padding_bytes(settings.padding, form.dtype)
        rows = shape[0] // settings.order.ranks

        if settings.length is not None and self._result is not None:
            result = self._result
            can_widen = self._reservation is not None and form.dtype == result.dtype
            # Padding takes memory, so only a result that can grow in place accepts narrower rows.
            inner = form.widest if can_widen else shape[1:]
            if not self._waiting and (inner, form.dtype) == (result.shape[1:], result.dtype):
                out = torch.from_numpy(result) if isinstance(values, Tensor) else result
                reorder(out, [values], settings.order, self._done, settings.padding, settings.left)
                return form, rows, None
            if can_widen:
                return form, rows, self._arena.copy(values)
            self._give_up_result()
        if not isinstance(values, Tensor) or values.is_cpu:
            self.offload()  # The copies stay in the order of their rows.
        return form, rows, keep(values, self._arena)

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{self._name}: {error}") from None

    def _shape(self) -> tuple[int, ...]:
        length = self._settings.length
        return self.rows if length is None else length, *self._form.widest

    def _allocate(self) -> NDArray:
        return allocate(self._shape(), self._form.dtype, self._settings.folder)

    def _allocate_with_room_to_widen(self) -> NDArray:
        shape, dtype = self._shape(), self._form.dtype
        size = math.prod(shape) * dtype.itemsize
        if size > HUGE_BYTES and self._settings.folder is None and not dtype.hasobject:
            memory = reserve_addresses()
            if memory is not None and size <= len(memory):
                self._reservation = memory
                return np.ndarray(shape, dtype, memory)
        return self._allocate()

    def _is_time_to_widen(self) -> bool:
        """Widening sooner moves more rows, and widening later copies more batches twice."""
        assert self._result is not None
        return self._arena.taken > self._result.nbytes // 6

    def _widen_in_place(self) -> None:
        self._finish_moves()
        memory, narrow, shape = self._reservation, self._result, self._shape()
        if memory is None or narrow is None or narrow.shape == shape:
            return
        if math.prod(shape) * narrow.itemsize > len(memory):
            return
        wide: NDArray = np.ndarray(shape, narrow.dtype, memory)
        commit(memory[narrow.nbytes : wide.nbytes])
        self._result, self._moves = wide, plan_moves(narrow, self._settings.order, self._done)
        self._finish_moves()

    def _finish_moves(self) -> None:
        while self._moves:
            assert self._result is not None
            place, rows = self._moves[-1]
            if np.may_share_memory(rows, self._result[place]):
                self._moves[-1] = place, (rows := rows.copy())
            settings = self._settings
            reorder(self._result, [rows], RowOrder(), place.start, settings.padding, settings.left)
            self._moves.pop()

    def _give_up_result(self) -> None:
        """Turn the rows in the result into a waiting chunk."""
        if self._result is None:
            return
        self._finish_moves()
        self._reservation = None
        self.offload()
        order, done = self._settings.order, self._done
        chunk = self._result[:done]
        if self._settings.length is not None:
            chunk = self._arena.empty((order.ranks * done, *chunk.shape[1:]), chunk.dtype)
            for rank in range(order.ranks):
                rows = self._result[order.rows_of(rank, 0, done)]
                chunk[rank * done :][: len(rows)] = rows
                chunk[rank * done :][len(rows) : done] = np.zeros((), chunk.dtype)
        self._result, self._done, self._waiting = None, 0, [chunk, *self._waiting]

    def _build_in_place(self) -> None:
        """Spread the packed copies out, from the last to the first, so that none is overwritten.

        Rows of equal batches lie where they belong already, and no page is touched twice.
        """
        memory, dtype, waiting = self._arena.reservation, self._form.dtype, self._waiting
        if memory is None or self._result is not None or any(x.dtype != dtype for x in waiting):
            return
        sources = [0, *accumulate(chunk.nbytes for chunk in waiting)]
        rows = [0, *accumulate(map(len, waiting))]
        row_bytes = math.prod(self._form.widest) * dtype.itemsize
        if sources[-1] != self._arena.taken or rows[-1] * row_bytes > len(memory):
            return  # A refused batch has left a gap, or an earlier result is among the chunks.
        result: NDArray = np.ndarray(self._shape(), dtype, memory)
        commit(memory[sources[-1] : result.nbytes])
        self._arena.release()
        settings, stop = self._settings, len(waiting)
        while stop:
            start = min(bisect_left(rows, rows[stop] - HUGE_BYTES // row_bytes), stop - 1)
            part = result[rows[start] : rows[stop]]
            is_unmoved = sources[stop] == rows[stop] * row_bytes
            if not (is_unmoved and np.may_share_memory(waiting[start], memory)):
                # They may lie where they are to be written.
                if sources[stop] > rows[start] * row_bytes:
                    waiting[start:stop] = [chunk.copy() for chunk in waiting[start:stop]]
                reorder(
                    part, waiting[start:stop], settings.order, 0, settings.padding, settings.left
                )
            waiting[start:stop], stop = [part], start  # After an interrupt, nothing is lost.
        self._result, self._done, self._waiting = result, self.rows, []

    def _drain(self, result: NDArray) -> None:
        settings, order = self._settings, self._settings.order
        ends = list(accumulate(chunk.nbytes for chunk in self._waiting))
        stop = 0
        while self._waiting:
            start, stop = stop, bisect_right(ends, ends[stop] + ends[-1] // _STEPS, stop)
            chunks = self._waiting[: stop - start]
            done = self._done + sum(map(len, chunks)) // order.ranks
            if order.row_step == 1:  # Otherwise the ranks' rows share their pages.
                for rank in range(order.ranks):
                    commit(result[order.rows_of(rank, self._done, done)])
            reorder(result, chunks, order, self._done, settings.padding, settings.left)
            self._done, self._waiting = done, self._waiting[stop - start :]

    def _pad_the_rest(self, result: NDArray) -> None:
        order, share = self._settings.order, self._settings.share
        for rank in range(order.ranks):
            if (missing := result[order.rows_of(rank, self._done, share)]).size:
                missing[...] = padding_element(self._settings.padding, result.dtype)[0]


def keep(values: Any, arena: Arena) -> Any:
    """A private copy. It stays on its device, which spares a wait, unless it belongs on disk."""
    if isinstance(values, Tensor) and not values.is_cpu and arena.folder is None:
        return values.clone()
    return arena.copy(values)
