"""The largest magnitude and the sum of squares of many tensors, in one pass over each."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from operator import add

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pystate.kernels._extension import native
from pystate.kernels._reference import stored_values
from pystate.kernels._unwrap import NoValues, unwrap


class Norms:
    """One entry for each tensor. It is 0 for None, for integers, and for what holds no values."""

    def __init__(self, rows: NDArray[np.float64]) -> None:
        self._rows = rows
        self.overall_largest = float(rows[rows[:, 0].argmax(), 0]) if len(rows) else 0.0
        """NaN if any element of any tensor is."""

    @property
    def largest(self) -> NDArray[np.float64]:
        """The largest magnitude; NaN if any element is. Complex numbers count as two reals."""
        return self._rows[:, 0]

    @property
    def sum_squares(self) -> NDArray[np.float64]:
        """Summed in float64, so the squares of narrower floats cannot overflow."""
        return self._rows[:, 1]

    def nonfinite(self) -> list[int]:
        """The places of the tensors that hold a NaN or an inf."""
        if self.overall_largest < math.inf:
            return []
        return np.flatnonzero(~np.isfinite(self.largest)).tolist()

    def split(self, *counts: int) -> list["Norms"]:
        """Parts of these lengths, and then the rest."""
        return [Norms(self._rows[a:b]) for a, b in pairwise([0, *accumulate(counts), None])]


def start_norms(
    tensors: tuple[Tensor | None, ...], use_kernels: Callable[[torch.device], bool]
) -> list[Tensor]:
    """Queue the work without waiting for it. Call it under `unobserved`.

    Returns one table for each device, with a row for every tensor. Rows of other devices are 0.
    """
    tables: dict[torch.device, Tensor] = {}

    def run_kernels(device: torch.device, items: tuple[Tensor | None, ...]) -> list[int]:
        if device not in tables:
            dtype = torch.float32 if device.type == "mps" else torch.float64
            tables[device] = torch.zeros(len(items), 2, dtype=dtype, device=device)
        if device.type in ("cpu", "cuda") and use_kernels(device):
            return native.norms(items, tables[device])
        return _places_of_tensors(items)

    # As a rule all are plain and on one device, and then Python never looks at each of them.
    first = next(filter(native.has_memory, tensors), None)
    left = _places_of_tensors(tensors) if first is None else run_kernels(first.device, tensors)

    if not left:
        return list(tables.values())

    by_device: dict[torch.device, list[Tensor | None]] = defaultdict(lambda: [None] * len(tensors))
    for place in left:
        if (values := _real_values(tensors[place])) is not None:
            by_device[values.device][place] = values
    for device, items in by_device.items():
        for place in run_kernels(device, tuple(items)):
            _fill_in_plain_torch(tables[device][place], items[place])
    return list(tables.values())


def finish_norms(tables: Sequence[Tensor], count: int) -> Norms:
    """The tables must have reached the host. A tensor's row is 0 in all of them but one."""
    rows = reduce(add, map(Tensor.numpy, tables)) if tables else np.zeros((count, 2))
    return Norms(rows)


def reference_norm(values: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """One row of a table, in plain torch."""
    wide = values.to(dtype)
    return torch.stack([wide.abs().amax(), wide.square().sum()])


def _places_of_tensors(items: Sequence[Tensor | None]) -> list[int]:
    return [place for place, item in enumerate(items) if item is not None]


def _real_values(tensor: Tensor | None) -> Tensor | None:
    """The floating-point elements of this rank's part, without a sparse tensor's implicit zeros."""
    if tensor is None or not issubclass(type(tensor), Tensor):
        return None
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    try:
        values = stored_values(unwrap(tensor, shards=True).detach())[0]
    except NoValues:
        return None
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values if values.numel() else None


def _fill_in_plain_torch(row: Tensor, values: Tensor | None) -> None:
    assert values is not None
    try:
        row.copy_(reference_norm(values, row.dtype))
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (RuntimeError, TypeError):
        pass  # A subclass or a packed dtype may lack these operations. A monitor passes it over.
