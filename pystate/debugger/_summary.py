"""What `record(values="summary")` keeps of a tensor."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pystate.kernels import _sketch
from pystate.kernels._backend import sketch_of


@dataclass(frozen=True, eq=False)
class Summary:
    """A few numbers in the place of a tensor's values."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    _row: Tensor = field(repr=False)

    @classmethod
    def _of(cls, values: Tensor) -> "Summary":
        return cls(values.dtype, tuple(values.shape), sketch_of(values).cpu())

    @property
    def norm(self) -> float:
        """The L2 norm. Like `largest`, it leaves out NaN, inf, and masks at the dtype's limit."""
        return math.sqrt(self._row[_sketch.SQUARES])

    @property
    def largest(self) -> float:
        """The largest magnitude."""
        return float(self._row[_sketch.LARGEST])

    @property
    def nonfinite_count(self) -> int:
        return int(self._row[_sketch.NONFINITE])

    @property
    def checksum(self) -> int:
        """Of the elements' bits and places. It is the same on every device."""
        return int(self._row.view(torch.int64)[_sketch.CHECKSUM])
