"""Collects the rows of one leaf of a nested batch, over all batches.

Ctrl-C may arrive between any two statements, and must lose no row. So the order of the statements
matters, and attributes that must change together are set in one tuple assignment.
"""

import math
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pystate.gathering._arena import Arena, private_copy
from pystate.gathering._layout import ColumnSettings, RowFormat
from pystate.gathering._leaves import NDArray, has_host_bytes, numpy_dtype, rows_of
from pystate.gathering._memory import HUGE_BYTES, allocate, assign, commit, reserve_addresses
from pystate.gathering._widening import Move, plan_moves
from pystate.kernels._copy import RowOrder, copy_bytes, reorder
from pystate.kernels._padding import holds_exactly, padding_bytes, padding_element

# Waiting copies move to the result in this many steps, and each step frees its copies.
_DRAIN_STEPS = 8
_NO_INDEX = sys.maxsize

Signature = tuple[type, Any, tuple[int, ...]]  # a batch's type, dtype and shape
# This holds the new row format, the new row count of each rank, the batch's copy (None if it went
# straight into the result), the copy's index in `_waiting`, and the signature to cache, if any.
PreparedBatch = tuple[RowFormat, int, Any, int, Signature | None]


class Column:
    """Each rank's first `_done` rows are in the result, and later rows wait as unpadded copies.

    If the length is known, batches go straight into the result. A wider batch and all later ones
    wait until they reach a sixth of the result's size. The result is then widened within its
    reserved addresses, so even rising widths move a row only a few times. Without a reservation,
    the first batch that differs turns the result back into a waiting copy.

    If the length is unknown, the result is built on request, in the arena's reservation if any.
    """

    def __init__(self, settings: ColumnSettings, arena: Arena, name: str, first: Any) -> None:
        first = rows_of(first, name, ())
        self.rows = 0  # This counts the rows of one rank.
        self.origin = (first.device, first.dtype) if isinstance(first, Tensor) else None
        self._settings = settings
        self._arena = arena
        self._name = name
        self._form = RowFormat(numpy_dtype(first), tuple(first.shape[1:]), None)
        # For each signature that has passed the checks: its rows per rank, NumPy dtype and bytes.
        self._familiar: dict[Signature, tuple[int, np.dtype[Any], int]] = {}
        self._waiting: list[Any] = []
        self._first_on_device = _NO_INDEX  # This is an index into `_waiting`.
        self._done = 0
        self._result: NDArray | None = None
        self._reservation: NDArray | None = None  # The result lies here while it may be widened.
        self._is_handed_out = False  # The caller may hold the result, so no batch is written there.
        self._moves: list[Move] = []  # A widening has yet to make these moves.
        if settings.length is not None:
            self._result = self._allocate_with_room_to_widen()
            commit(self._result)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reservation": None}

    def prepare(self, leaf: Any) -> PreparedBatch:
        """Do every step that can fail. The batch does not count until `accept` is called."""
        if self._reservation is not None and self._waiting and self._is_time_to_widen():
            self._write_waiting_rows()
        # A familiar signature skips the checks, which cost more than a small copy.
        if self._waiting and self._first_on_device == _NO_INDEX:
            shape = leaf.shape
            if known := self._familiar.get((type(leaf), leaf.dtype, shape)):
                rows, dtype, size = known
                copy = self._arena.take(shape, dtype, size)
                if not copy_bytes(copy, leaf):
                    assign(copy, rows_of(leaf, self._name, ()))
                return self._form, self.rows + rows, copy, len(self._waiting), None
        values = rows_of(leaf, self._name, ())
        with self._naming_errors():
            form, rows, copy = self._validate_and_store(values)
        is_plain = isinstance(copy, np.ndarray) and leaf.ndim and has_host_bytes(leaf)
        signature = (type(leaf), leaf.dtype, leaf.shape) if is_plain else None
        return form, self.rows + rows, copy, len(self._waiting), signature

    def accept(self, entry: PreparedBatch) -> None:
        """Commit a prepared batch. Calling this again after an interrupt is safe."""
        self._form, self.rows, copy, index, signature = entry
        if copy is None:
            self._done = self.rows
            return
        self._waiting[index:] = (copy,)
        if not isinstance(copy, np.ndarray):
            self._first_on_device = min(self._first_on_device, index)
        elif signature is not None and copy.nbytes:
            rows_per_rank = len(copy) // self._settings.order.ranks
            self._familiar[signature] = rows_per_rank, copy.dtype, copy.nbytes

    def offload(self) -> None:
        """Move the waiting copies that are on a device to the host."""
        for index in range(min(self._first_on_device, len(self._waiting)), len(self._waiting)):
            if not isinstance(self._waiting[index], np.ndarray):
                self._waiting[index] = self._arena.copy(self._waiting[index])
        self._first_on_device = _NO_INDEX

    def result(self) -> NDArray:
        """Return all rows in order. Rows that have not arrived yet are filled with padding."""
        result = self._write_waiting_rows()
        self._reservation, self._is_handed_out = None, True
        with self._naming_errors():
            self._pad_missing_rows(result)
        return result

    def _write_waiting_rows(self) -> NDArray:
        """Write every waiting copy into the result, and return the result."""
        self.offload()
        with self._naming_errors():
            self._build_in_place()
            self._widen_in_place()
        old = self._result
        if old is None or (old.shape, old.dtype) != (self._shape(), self._form.dtype):
            del old
            self._turn_result_into_chunk()
            self._result = self._allocate()
        assert self._result is not None
        self._arena.release()
        with self._naming_errors():
            self._drain(self._result)
        return self._result

    def _validate_and_store(self, values: Any) -> tuple[RowFormat, int, Any]:
        """Store a batch. Return the new format, its rows per rank, and its copy if one was made."""
        settings, shape = self._settings, tuple(values.shape)
        form = self._form.joined(shape, numpy_dtype(values))
        if form.padded and form != self._form:
            padding_bytes(settings.padding, form.dtype)  # This raises if the value does not fit.
        rows = shape[0] // settings.order.ranks

        if settings.length is not None and self._result is not None:
            result = self._result
            can_widen = self._reservation is not None and form.dtype == result.dtype
            # Padding takes memory, so only a result that can grow in place accepts narrower rows.
            row_shape = form.widest if can_widen else shape[1:]
            fits = (row_shape, form.dtype) == (result.shape[1:], result.dtype)
            if fits and not (self._waiting or self._is_handed_out):
                out = torch.from_numpy(result) if isinstance(values, Tensor) else result
                reorder(out, [values], settings.order, self._done, settings.padding, settings.left)
                return form, rows, None
            if can_widen:
                return form, rows, self._arena.copy(values)
            self._turn_result_into_chunk()
        if not isinstance(values, Tensor) or values.is_cpu:
            self.offload()  # The copies stay in the order of their rows.
        return form, rows, private_copy(values, self._arena)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            error_type = TypeError if isinstance(error, TypeError) else ValueError
            raise error_type(f"{self._name}: {error}") from None

    def _shape(self) -> tuple[int, ...]:
        length = self._settings.length
        return self.rows if length is None else length, *self._form.widest

    def _allocate(self) -> NDArray:
        return allocate(self._shape(), self._form.dtype, self._settings.folder)

    def _allocate_with_room_to_widen(self) -> NDArray:
        shape, dtype = self._shape(), self._form.dtype
        size = math.prod(shape) * dtype.itemsize
        is_large = size > HUGE_BYTES and self._settings.folder is None and not dtype.hasobject
        # Such a result is padded as batches arrive, and a later batch may still promote its dtype.
        if is_large and holds_exactly(self._settings.padding, dtype):
            memory = reserve_addresses()
            if memory is not None and size <= len(memory):
                self._reservation = memory
                return np.ndarray(shape, dtype, memory)
        return self._allocate()

    def _is_time_to_widen(self) -> bool:
        """Balance two costs: widening sooner moves more rows, and later copies more data twice."""
        assert self._result is not None
        return self._arena.taken > self._result.nbytes // 6

    def _widen_in_place(self) -> None:
        """Give the result its wider row shape within its reservation, if it has one that fits."""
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
        """Make the planned moves, last first. After an interrupt, the next call resumes them."""
        while self._moves:
            assert self._result is not None
            place, rows = self._moves[-1]
            if np.may_share_memory(rows, self._result[place]):
                rows = rows.copy()
                self._moves[-1] = place, rows  # A retry must not read the overwritten original.
            settings = self._settings
            reorder(self._result, [rows], RowOrder(), place.start, settings.padding, settings.left)
            self._moves.pop()

    def _turn_result_into_chunk(self) -> None:
        """Drop the result, and put its rows at the front of the waiting copies."""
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
        """Spread the packed copies out into the result, last first so that none is overwritten.

        Batches of one shape already lie where they belong, and no page is touched twice.
        """
        memory, dtype, waiting = self._arena.reservation, self._form.dtype, self._waiting
        if memory is None or self._result is not None or any(x.dtype != dtype for x in waiting):
            return
        offsets = [0, *accumulate(chunk.nbytes for chunk in waiting)]
        rows = [0, *accumulate(map(len, waiting))]
        row_bytes = math.prod(self._form.widest) * dtype.itemsize
        if offsets[-1] != self._arena.taken or rows[-1] * row_bytes > len(memory):
            return  # A refused batch has left a gap, or an earlier result is among the chunks.
        result: NDArray = np.ndarray(self._shape(), dtype, memory)
        commit(memory[offsets[-1] : result.nbytes])
        self._arena.release()
        settings, stop = self._settings, len(waiting)
        while stop:
            start = min(bisect_left(rows, rows[stop] - HUGE_BYTES // row_bytes), stop - 1)
            part = result[rows[start] : rows[stop]]
            is_unmoved = offsets[stop] == rows[stop] * row_bytes
            if not (is_unmoved and np.may_share_memory(waiting[start], memory)):
                # The copies may overlap their destination.
                if offsets[stop] > rows[start] * row_bytes:
                    waiting[start:stop] = [chunk.copy() for chunk in waiting[start:stop]]
                reorder(
                    part, waiting[start:stop], settings.order, 0, settings.padding, settings.left
                )
            # `part` replaces its copies in the list, so an interrupt loses no row.
            waiting[start:stop], stop = [part], start
        self._result, self._done, self._waiting = result, self.rows, []

    def _drain(self, result: NDArray) -> None:
        """Move the waiting copies into the result in steps, so that their memory is freed early."""
        settings, order = self._settings, self._settings.order
        ends = list(accumulate(chunk.nbytes for chunk in self._waiting))
        stop = 0
        while self._waiting:
            start, stop = stop, bisect_right(ends, ends[stop] + ends[-1] // _DRAIN_STEPS, stop)
            chunks = self._waiting[: stop - start]
            done = self._done + sum(map(len, chunks)) // order.ranks
            if order.row_step == 1:  # Otherwise the ranks' rows share their pages.
                for rank in range(order.ranks):
                    commit(result[order.rows_of(rank, self._done, done)])
            reorder(result, chunks, order, self._done, settings.padding, settings.left)
            self._done, self._waiting = done, self._waiting[stop - start :]

    def _pad_missing_rows(self, result: NDArray) -> None:
        order, share = self._settings.order, self._settings.share
        for rank in range(order.ranks):
            if (missing := result[order.rows_of(rank, self._done, share)]).size:
                missing[...] = padding_element(self._settings.padding, result.dtype)[0]
