"""`Summary`: the statistics that `record(values="summary")` keeps of a tensor."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pystate.kernels import _sketch
from pystate.kernels._backend import sketch_of


@dataclass(frozen=True, eq=False)
class Summary:
    """A few statistics of a recorded tensor, as `DebuggerTensor.summary` returns them.

    Attributes:
        dtype: The tensor's dtype.
        shape: The tensor's shape.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    _row: Tensor = field(repr=False)

    @classmethod
    def _of(cls, values: Tensor) -> "Summary":
        return cls(values.dtype, tuple(values.shape), sketch_of(values).cpu())

    @property
    def norm(self) -> float:
        """The L2 norm, leaving out NaN, inf, and mask values at the limit of the dtype's range."""
        return math.sqrt(self._row[_sketch.SQUARES])

    @property
    def largest(self) -> float:
        """The largest magnitude, without the elements that `norm` leaves out."""
        return float(self._row[_sketch.LARGEST])

    @property
    def nonfinite_count(self) -> int:
        """The number of elements that are NaN or inf."""
        return int(self._row[_sketch.NONFINITE])

    @property
    def checksum(self) -> int:
        """A hash of the elements' bits and positions. It is the same on every device."""
        return int(self._row.view(torch.int64)[_sketch.CHECKSUM])
