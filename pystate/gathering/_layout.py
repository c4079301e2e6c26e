"""Describes a column's result: the order and padding of its rows, and their dtype and shape."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pystate.kernels._copy import RowOrder
from pystate.kernels._promotion import common_numpy_dtype


@dataclass
class ColumnSettings:
    """The options that all columns of one container share."""

    padding: Any
    left: bool  # The padding comes before the data.
    folder: Path | None  # This is the `spill_dir`.
    order: RowOrder
    # This is the number of rows in the result, if it is known in advance.
    length: int | None = None
    share: int = 0  # With a known length, each rank must contribute this many rows.


class RowFormat(NamedTuple):
    """The dtype and the row shape that the result needs in order to hold every batch so far."""

    dtype: np.dtype[Any]
    widest: tuple[int, ...]
    narrowest: tuple[int, ...] | None  # This ignores batches that have no rows.

    def joined(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> "RowFormat":
        """Return the format that also holds a batch of this shape and dtype."""
        row_shape = shape[1:]
        narrowest = self.narrowest
        if len(row_shape) != len(self.widest):
            raise ValueError(
                f"it has {len(shape)} dimensions {shape} now but had {len(self.widest) + 1} "
                "before. Batches may differ in size, not in the number of dimensions."
            )
        if shape[0]:
            narrowest = row_shape if narrowest is None else tuple(map(min, narrowest, row_shape))
        return RowFormat(
            dtype if dtype == self.dtype else common_numpy_dtype({dtype, self.dtype}),
            tuple(map(max, self.widest, row_shape)),
            narrowest,
        )

    @property
    def padded(self) -> bool:
        """Whether any row needs padding."""
        return self.narrowest not in (None, self.widest) and 0 not in self.widest
