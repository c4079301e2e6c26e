"""The two classes of transformers that collect an evaluation's batches."""

import logging
import os
from typing import Any

import torch
from torch import Tensor

from pystate._common.checks import whole_number
from pystate._common.nested import Path, describe_path, map_leaves
from pystate.gathering._arena import Arena
from pystate.gathering._column import ColumnSettings, keep
from pystate.gathering._leaves import ARRAYS, values_of
from pystate.gathering._memory import prepare_folder
from pystate.gathering._table import Table
from pystate.kernels._copy import RowOrder, Side, pads_left

logger = logging.getLogger("pystate.gathering")


class _Collector:
    def __init__(self, settings: ColumnSettings, root: str) -> None:
        self._table = Table(settings, f"{type(self).__name__}: {root}")

    @property
    def padding_index(self) -> Any:
        return self._table.settings.padding

    @padding_index.setter
    def padding_index(self, value: Any) -> None:
        self._table.settings.padding = value


class EvalLoopContainer(_Collector):
    """Collects nested batches, and returns them as NumPy arrays, concatenated and padded.

    Each batch is copied as it comes, so its memory may be reused.

    Args:
        do_nested_concat: If False, the result is a list with one entry for each batch.
        padding_index: Fills each dimension after the first to the largest size that it has.
        padding_side: Whether the padding comes after the data or, with "left", before it.
        spill_dir: A folder to keep the data in. The results are then memory-mapped.
    """

    def __init__(
        self,
        do_nested_concat: bool = True,
        padding_index: Any = -100,
        *,
        padding_side: Side = "right",
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        left = pads_left(padding_side, "EvalLoopContainer")
        settings = ColumnSettings(padding_index, left, prepare_folder(spill_dir), RowOrder())
        super().__init__(settings, "tensors")
        self.do_nested_concat = do_nested_concat
        self._arena = Arena(settings.folder)
        self._batches: list[Any] = []  # without do_nested_concat
        self._moved = 0
        self._moved_rows: dict[Path, int] = {}

    def add(self, tensors: Any) -> None:
        """Add a batch: tensors or arrays, in any nesting of lists, tuples and mappings."""
        table = self._table
        with table.lock:
            if not self.do_nested_concat:
                self._batches.append(map_leaves(self._keep, tensors))
            elif tensors is not None or self._count:
                table.add(tensors, table.arrays_in(tensors))

    def to_cpu_and_numpy(self) -> None:
        """Move what has been added from its device to the host."""
        with self._table.lock:
            for column in self._table.columns.values():
                column.offload()
            for index in range(self._moved, len(self._batches)):
                self._batches[index] = map_leaves(self._offload, self._batches[index])
            rows = {path: column.rows for path, column in self._table.columns.items()}
            self._moved, self._moved_rows = self._count, rows

    def get_arrays(self) -> Any:
        """All that has been added, or None if nothing has."""
        with self._table.lock:
            self.to_cpu_and_numpy()
            return self._table.result() if self.do_nested_concat else self._batches or None

    @property
    def arrays(self) -> Any:
        """What was added before the last `to_cpu_and_numpy`. Reading this builds the result."""
        if not self.do_nested_concat or self._moved == 0:
            return self._batches[: self._moved] or None
        return self._table.result(lambda path, array: array[: self._moved_rows[path]])

    @property
    def tensors(self) -> Any:
        """What was added since. Reading this builds the result."""
        if not self.do_nested_concat or self._moved == self._count:
            return self._batches[self._moved :] or None

        def restore(path: Path, array: Any) -> Any:
            rows = array[self._moved_rows.get(path, 0) :]
            if (origin := self._table.columns[path].origin) is None:
                return rows
            device, dtype = origin
            exact = torch.from_numpy(rows).to(device, copy=True)
            narrow = exact.to(dtype)
            return narrow if torch.allclose(narrow.to(exact), exact, 0, 0, True) else exact

        return self._table.result(restore)

    @property
    def _count(self) -> int:
        return self._table.batches + len(self._batches)

    def _keep(self, path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, ARRAYS):
            return leaf
        return keep(values_of(leaf, "EvalLoopContainer: tensors", path), self._arena)

    def _offload(self, path: Path, leaf: Any) -> Any:
        return self._arena.copy(leaf) if isinstance(leaf, Tensor) else leaf


class DistributedTensorGatherer(_Collector):
    """Puts the gathered batches of a distributed evaluation back in the dataset's order.

    The first batch reserves the whole result, so that memory runs out early if it must.

    Args:
        world_size: The number of ranks.
        num_samples: The length of the dataset.
        make_multiple_of: The sampler made each rank's share a multiple of this.
        padding_index: Fills each dimension after the first to the largest size that it has.
        interleaved: The ranks took the samples in turn, as with an unshuffled DistributedSampler,
            not one stretch each, as with SequentialDistributedSampler.
        padding_side: Whether the padding comes after the data or, with "left", before it.
        spill_dir: A folder to keep the data in. The results are then memory-mapped.
    """

    def __init__(
        self,
        world_size: int,
        num_samples: int,
        make_multiple_of: int | None = None,
        padding_index: Any = -100,
        *,
        interleaved: bool = False,
        padding_side: Side = "right",
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        name = "DistributedTensorGatherer"
        self.world_size = whole_number(world_size, f"{name}: world_size", 1)
        self.num_samples = whole_number(num_samples, f"{name}: num_samples", 0)
        multiple = 1 if make_multiple_of is None else make_multiple_of
        multiple = whole_number(multiple, f"{name}: make_multiple_of", 1)
        self.process_length = -(-self.num_samples // (self.world_size * multiple)) * multiple
        self.total_samples = self.process_length * self.world_size

        steps = (1, self.world_size) if interleaved else (self.process_length, 1)
        order = RowOrder(self.world_size, *steps)
        left, folder = pads_left(padding_side, name), prepare_folder(spill_dir)
        sizes = self.num_samples, self.process_length
        super().__init__(ColumnSettings(padding_index, left, folder, order, *sizes), "arrays")

    def add_arrays(self, arrays: Any) -> None:
        """Add a gathered batch: every rank's rows, in rank order. None is ignored."""
        if arrays is None:
            return
        with self._table.lock:
            found = self._table.arrays_in(arrays)
            self._check_rows(found)
            self._table.add(arrays, found)

    def finalize(self) -> Any:
        """The first `num_samples` rows as NumPy arrays, or None if nothing has been added."""
        if self._table.columns and self._received < self.total_samples:
            logger.warning("Not all data has been set. Are you sure you passed all values?")
        return self._table.result()

    @property
    def _received(self) -> int:
        return next((one.rows for one in self._table.columns.values()), 0) * self.world_size

    def _check_rows(self, arrays: dict[Path, Any]) -> None:
        counts = {path: len(leaf) if leaf.ndim else 1 for path, leaf in arrays.items()}
        first, count = next(iter(counts.items()), ((), 0))
        for path, other in counts.items():
            if other != count:
                raise ValueError(
                    f"DistributedTensorGatherer: {describe_path('arrays', path)} has {other} "
                    f"rows but {describe_path('arrays', first)} has {count}. Each needs one row "
                    "for each sample."
                )
        if count % self.world_size:
            raise ValueError(
                f"DistributedTensorGatherer: {describe_path('arrays', first)} has {count} rows, "
                f"not a multiple of world_size={self.world_size}. Every rank must give as many."
            )
        if self._received + count > self.total_samples:
            raise ValueError(
                f"DistributedTensorGatherer: too many batches: this one's {count} rows come after "
                f"{self._received} of the {self.total_samples} that were expected. Check that "
                "num_samples and make_multiple_of are those of the sampler."
            )
