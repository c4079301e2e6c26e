"""Computes the largest magnitude and the sum of squares of many tensors, in one pass over each."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from operator import add
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pystate._common import torch_internals
from pystate._common.pieces import pieces_of
from pystate.kernels._extension import native
from pystate.kernels._flat import NATIVE_DTYPES
from pystate.kernels._reference import stored_values
from pystate.kernels._unwrap import NoValues, unwrap

_PIECE_ELEMENTS = 1 << 20  # In plain torch, a piece takes two temporaries in float64.
_ROW_BYTES = 16

norms_on_cpu = native.norms_on_cpu
"""Returns the table for `Norms`, or None unless all the tensors are plain ones on the CPU."""
summarize_norms = native.summarize_norms
"""`summarize_norms(table, count, tolerances)` returns the largest magnitude, the sum of squares and
the number of zero rows among the first `count`, and whether each further row is within its
tolerance. A tolerance of 0 admits only finite values, 1 also inf, and 2 also NaN."""


class Norms:
    """The largest magnitude and the sum of squares of each tensor in a list.

    Both are 0 for None, for an integer tensor, and for a tensor that holds no values.
    """

    def __init__(self, table: bytes) -> None:
        self.table = table
        """Two float64 for each tensor."""

    @property
    def _rows(self) -> NDArray[np.float64]:
        return np.frombuffer(self.table).reshape(-1, 2)

    @property
    def overall_largest(self) -> float:
        """The largest magnitude in all the tensors; NaN if any element is NaN."""
        return summarize_norms(self.table, len(self.table) // _ROW_BYTES, b"")[0]

    @property
    def largest(self) -> NDArray[np.float64]:
        """Each tensor's largest magnitude, or NaN if it holds one. Complex counts as two reals."""
        return self._rows[:, 0]

    @property
    def sum_squares(self) -> NDArray[np.float64]:
        """Each tensor's sum of squares, in float64 so that narrower floats cannot overflow."""
        return self._rows[:, 1]

    def nonfinite(self) -> list[int]:
        """Return the indices of the tensors that hold a NaN or an inf."""
        if self.overall_largest < math.inf:
            return []
        return np.flatnonzero(~np.isfinite(self.largest)).tolist()

    def split(self, *counts: int) -> list["Norms"]:
        """Split into consecutive groups of these lengths, plus a last group with the remainder."""
        return [
            Norms(self.table[start * _ROW_BYTES : stop * _ROW_BYTES])
            for start, stop in pairwise([0, *accumulate(counts), len(self.table)])
        ]


def start_norms(
    tensors: tuple[Tensor | None, ...], use_kernels: Callable[[torch.device], bool]
) -> list[Tensor]:
    """Queue the computation of the norms without waiting for it. Call this under `unobserved`.

    Returns one table for each device. Every table has a row for every tensor, which is 0 if the
    tensor lies on another device.
    """
    tables: dict[torch.device, Tensor] = {}

    def run_kernels(device: torch.device, items: tuple[Tensor | None, ...]) -> list[int]:
        """Fill the device's table, and return the indices that the kernels could not handle."""
        if device not in tables:
            dtype = torch.float32 if device.type == "mps" else torch.float64
            tables[device] = torch.zeros(len(items), 2, dtype=dtype, device=device)
        if use_kernels(device):
            return native.norms(items, tables[device])
        return _indices_of_tensors(items)

    # Usually all tensors are plain and on one device, and then no Python runs for each tensor.
    first = next(filter(native.has_storage, tensors), None)
    unhandled = (
        _indices_of_tensors(tensors) if first is None else run_kernels(first.device, tensors)
    )

    if not unhandled:
        return list(tables.values())

    by_device: dict[torch.device, list[Tensor | None]] = defaultdict(lambda: [None] * len(tensors))
    for index in unhandled:
        if (values := _real_values(tensors[index])) is not None:
            by_device[values.device][index] = values
    for device, items in by_device.items():
        indices = run_kernels(device, tuple(items))
        with torch.no_grad():
            _fill_in_plain_torch(tables[device], {index: items[index] for index in indices})
    return list(tables.values())


def finish_norms(tables: Sequence[Tensor], count: int) -> Norms:
    """Merge the tables, which must be on the host. A tensor's row is 0 in all tables but one."""
    rows = reduce(add, map(Tensor.numpy, tables)) if tables else np.zeros((count, 2))
    return Norms(rows.astype(np.float64, copy=False).tobytes())


def reference_norm(values: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Compute one row of a norm table in plain torch."""
    widened = (piece.to(dtype) for piece in pieces_of(values, _PIECE_ELEMENTS))
    rows = torch.stack([torch.stack([wide.abs().amax(), wide.square().sum()]) for wide in widened])
    return torch.stack([rows[:, 0].amax(), rows[:, 1].sum()])


def _indices_of_tensors(items: Sequence[Tensor | None]) -> list[int]:
    return [index for index, item in enumerate(items) if item is not None]


def _real_values(tensor: Tensor | None) -> Tensor | None:
    """Return the floats that this rank stores (no implicit sparse zeros), or None if none."""
    if tensor is None or not issubclass(type(tensor), Tensor):
        return None
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    if native.has_storage(tensor) and tensor.is_floating_point():
        return tensor if tensor.numel() else None
    try:
        values = stored_values(unwrap(tensor, shards=True).detach())[0]
    except NoValues:
        return None
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values if values.numel() else None


def _fill_in_plain_torch(table: Tensor, tensors: dict[int, Any]) -> None:
    """Fill the rows of these tensors, with a few operations for each dtype where that can be."""
    by_dtype: dict[torch.dtype, list[int]] = defaultdict(list)
    for index, values in tensors.items():
        # CUDA's foreach kernels convert as they read. Any other makes a wide copy first.
        is_fused = values.is_cuda and _is_dense(values)
        is_plain = native.has_storage(values) and values.dtype in NATIVE_DTYPES
        if is_plain and (is_fused or values.numel() <= _PIECE_ELEMENTS):
            by_dtype[values.dtype].append(index)
            continue
        try:
            table[index] = reference_norm(values, table.dtype)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except (RuntimeError, TypeError):
            pass  # A subclass or a packed dtype may lack these operations. Its norm then stays 0.
    for indices in by_dtype.values():
        # One tensor with gaps would send the whole list down the slow path.
        group = [x if _is_dense(x := tensors[index]) else x.contiguous() for index in indices]
        largest, length = (
            torch.stack(torch_internals.foreach_norm(group, order, table.dtype))
            for order in (math.inf, 2)
        )
        rows = torch.tensor(indices, device="cpu").to(table.device, non_blocking=table.is_cuda)
        table.index_copy_(0, rows, torch.stack([largest, length.square()], 1))


def _is_dense(values: Tensor) -> bool:
    """Whether the tensor fills its memory without a gap or an overlap, in any order."""
    order = () if values.is_contiguous() else sorted(range(values.ndim), key=values.stride)
    return not order or values.permute(order[::-1]).is_contiguous()
