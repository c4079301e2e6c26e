"""The two containers that collect an evaluation's batches, under transformers' names."""

import logging
import os
from typing import Any

import torch
from torch import Tensor

from pystate._common.checks import whole_number
from pystate._common.nested import Path, describe_path, map_leaves
from pystate.gathering._arena import Arena, private_copy
from pystate.gathering._layout import ColumnSettings
from pystate.gathering._leaves import ARRAYS, NDArray, values_of
from pystate.gathering._memory import allocate, prepare_folder
from pystate.gathering._order import layout_of, order_of, refuse_unstated_order, sizes_of
from pystate.gathering._table import Table
from pystate.kernels._copy import RowOrder, Side, pads_left

logger = logging.getLogger("pystate.gathering")


class _Collector:
    """The base of both containers. `root` is what error messages call a batch."""

    def __init__(self, settings: ColumnSettings, root: str) -> None:
        self._table = Table(settings, f"{type(self).__name__}: {root}")

    @property
    def padding_index(self) -> Any:
        """The value that pads each dimension after the first.

        If you reassign it after the first batch, rows that are padded already keep the old value.
        """
        return self._table.settings.padding

    @padding_index.setter
    def padding_index(self, value: Any) -> None:
        self._table.settings.padding = value


class EvalLoopContainer(_Collector):
    """Collects nested batches, and returns them as concatenated and padded NumPy arrays.

    Each batch is copied when it is added, so the caller may reuse its memory. The time taken is
    linear in the data. bf16 and fp8 become float32, because NumPy lacks them.

    Args:
        do_nested_concat: If False, nothing is concatenated, and the result is a list with one entry
            for each batch.
        padding_index: The value that pads each dimension after the first to its largest size.
        padding_side: "right" puts the padding after the data, and "left" before it.
        spill_dir: A folder in which to keep the data, so that the results are memory-mapped. None
            keeps the data in memory.

    Raises:
        OSError: `spill_dir` cannot be written to.

    Example:
        >>> import torch
        >>> from pystate import EvalLoopContainer
        >>> container = EvalLoopContainer(padding_index=-100)
        >>> container.add({"labels": torch.tensor([[1, 2, 3]])})
        >>> container.add({"labels": torch.tensor([[4]])})
        >>> container.get_arrays()["labels"].tolist()
        [[1, 2, 3], [4, -100, -100]]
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
        self._batches: list[Any] = []  # This is used only without do_nested_concat.
        # These count the batches, and each leaf's rows, at the last `to_cpu_and_numpy`.
        self._moved = 0
        self._moved_rows: dict[Path, int] = {}

    def add(self, tensors: Any) -> None:
        """Add a copy of one batch. A batch that raises an error is not added, not even in part.

        Args:
            tensors: A tensor or an array, or any nesting of them in lists, tuples and mappings. A
                batch on a GPU stays there until `to_cpu_and_numpy`, unless there is a `spill_dir`.

        Raises:
            TypeError: The batch holds values but no tensor or array, or a leaf has no common dtype
                with the earlier batches.
            ValueError: The batch differs from the first in its structure, a number of dimensions or
                a leaf that is not an array, or the dtype cannot hold the padding that it needs.
            OSError: The disk of `spill_dir` is full.
        """
        table = self._table
        with table.lock:
            if not self.do_nested_concat:
                self._batches.append(map_leaves(self._copy_leaf, tensors))
            elif tensors is not None or self._count:
                table.add(tensors, table.arrays_in(tensors))

    def to_cpu_and_numpy(self) -> None:
        """Move the batches that have been added so far from their device to host memory."""
        with self._table.lock:
            for column in self._table.columns.values():
                column.offload()
            for index in range(self._moved, len(self._batches)):
                self._batches[index] = map_leaves(self._offload_leaf, self._batches[index])
            rows = {path: column.rows for path, column in self._table.columns.items()}
            self._moved, self._moved_rows = self._count, rows

    def get_arrays(self) -> Any:
        """Return everything that has been added, as NumPy arrays.

        Adding more batches leaves the arrays as they are. But the next result is built from them,
        so copy them before you change them.

        Returns:
            The structure of one batch, with each leaf concatenated over all batches, or without
            `do_nested_concat` a list of the batches. None if nothing has been added.
        """
        with self._table.lock:
            self.to_cpu_and_numpy()
            return self._table.result() if self.do_nested_concat else self._batches[:] or None

    @property
    def arrays(self) -> Any:
        """The data added before the last `to_cpu_and_numpy`, as NumPy arrays, or None.

        Reading this builds the concatenated result, so avoid it inside the loop.
        """
        if not self.do_nested_concat or self._moved == 0:
            return self._batches[: self._moved] or None
        return self._table.result(lambda path, array: array[: self._moved_rows[path]])

    @property
    def tensors(self) -> Any:
        """The data added since the last `to_cpu_and_numpy`, on its original device, or None.

        Reading this builds the concatenated result, so avoid it inside the loop.
        """
        if not self.do_nested_concat or self._moved == self._count:
            return self._batches[self._moved :] or None

        def restore(path: Path, array: Any) -> Any:
            rows = array[self._moved_rows.get(path, 0) :]
            if (origin := self._table.columns[path].origin) is None:
                return rows
            device, dtype = origin
            exact = torch.from_numpy(rows).to(device, copy=True)
            # The first batch's dtype is restored only if that changes no value.
            narrow = exact.to(dtype)
            is_lossless = torch.allclose(narrow.to(exact), exact, rtol=0, atol=0, equal_nan=True)
            return narrow if is_lossless else exact

        return self._table.result(restore)

    @property
    def _count(self) -> int:
        return self._table.batches + len(self._batches)

    def _copy_leaf(self, path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, ARRAYS):
            return leaf
        return private_copy(values_of(leaf, "EvalLoopContainer: tensors", path), self._arena)

    def _offload_leaf(self, path: Path, leaf: Any) -> Any:
        return self._arena.copy(leaf) if isinstance(leaf, Tensor) else leaf


class DistributedTensorGatherer(_Collector):
    """Puts the gathered batches of a distributed evaluation back in the dataset's order.

    It also drops the duplicates that the sampler added to even out the ranks. It does not
    communicate: pass it batches that `gather` has already joined. The first batch allocates the
    whole result, so a lack of memory shows early.

    Args:
        world_size: The number of ranks. It is not needed with `sampler`.
        num_samples: The length of the dataset. It is not needed with `sampler`.
        make_multiple_of: The number that the sampler rounded each rank's share up to a multiple of,
            usually the batch size. None means 1.
        padding_index: The value that pads each dimension after the first to its largest size.
        sampler: This rank's `DistributedSampler`, shuffled or not, or its
            `SequentialDistributedSampler`. Its order is read when the first batch is added.
        interleaved: The order, if there is no `sampler`. True if the samples were dealt to the
            ranks round-robin, and False if each rank got one contiguous range. None is like False,
            but is an error if this process seems to use a `DistributedSampler` for the dataset.
        padding_side: "right" puts the padding after the data, and "left" before it.
        spill_dir: A folder in which to keep the data, so that the results are memory-mapped. None
            keeps the data in memory.

    Attributes:
        process_length: The number of rows that each rank contributes, including duplicates.
        total_samples: The number of rows that all ranks contribute, including duplicates.

    Raises:
        TypeError: `sampler` does not share a dataset out among ranks.
        ValueError: `sampler` drops samples, or contradicts another argument.
        OSError: `spill_dir` cannot be written to.

    Example:
        >>> import torch
        >>> from pystate import DistributedTensorGatherer
        >>> gatherer = DistributedTensorGatherer(world_size=2, num_samples=3)
        >>> gatherer.add_arrays(torch.tensor([10, 12]))  # the first sample of each rank
        >>> gatherer.add_arrays(torch.tensor([11, 10]))  # Rank 1 has wrapped around.
        >>> gatherer.finalize().tolist()
        [10, 11, 12]
    """

    def __init__(
        self,
        world_size: int | None = None,
        num_samples: int | None = None,
        make_multiple_of: int | None = None,
        padding_index: Any = -100,
        *,
        sampler: Any = None,
        interleaved: bool | None = None,
        padding_side: Side = "right",
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        name = "DistributedTensorGatherer"
        if sampler is not None:
            world_size, num_samples = sizes_of(sampler, world_size, num_samples, interleaved)
        self.world_size = whole_number(world_size, f"{name}: world_size", 1)
        self.num_samples = whole_number(num_samples, f"{name}: num_samples", 0)
        multiple = 1 if make_multiple_of is None else make_multiple_of
        multiple = whole_number(multiple, f"{name}: make_multiple_of", 1)
        self.process_length = -(-self.num_samples // (self.world_size * multiple)) * multiple
        self.process_length = self.process_length if sampler is None else len(sampler)
        self.total_samples = self.process_length * self.world_size

        self._sampler, self._is_order_known = sampler, interleaved is not None
        self._places: NDArray | None = None  # With a shuffle, this has each sample's row.
        order = order_of(self.world_size, self.process_length, bool(interleaved))
        left = pads_left(padding_side, name)
        folder = prepare_folder(spill_dir)
        settings = ColumnSettings(
            padding_index, left, folder, order, length=self.num_samples, share=self.process_length
        )
        super().__init__(settings, "arrays")

    def add_arrays(self, arrays: Any) -> None:
        """Add a copy of one gathered batch. A batch that raises an error is not added.

        Args:
            arrays: A tensor or an array, or any nesting of them. Each holds the same number of rows
                from every rank, in rank order. None is ignored.

        Raises:
            TypeError: The batch holds values but no tensor or array, or a leaf has no common dtype
                with the earlier batches.
            ValueError: The leaves differ in their number of rows, that number is not a multiple of
                `world_size`, the rows exceed `total_samples`, or the batch does not match the first
                in the way that `EvalLoopContainer.add` requires. Or the order of a
                `DistributedSampler` seems to be in use, but was not given.
            OSError: The disk of `spill_dir` is full.
        """
        if arrays is None:
            return
        with self._table.lock:
            if not self._is_order_known:
                self._find_order()
            leaves = self._table.arrays_in(arrays)
            self._check_rows(leaves)
            self._table.add(arrays, leaves)

    def finalize(self) -> Any:
        """Return the `num_samples` rows in the dataset's order.

        If some batches are missing, this logs a warning and fills their rows with padding.
        Adding those batches later leaves the arrays as they are.

        Returns:
            The structure of one batch with NumPy arrays as leaves, or None if nothing has been
            added.
        """
        if self._table.columns and self._received < self.total_samples:
            logger.warning("Not all data has been set. Are you sure you passed all values?")
        return self._table.result() if self._places is None else self._table.result(self._unshuffle)

    def _find_order(self) -> None:
        """This waits for the first batch, which comes after the sampler's `set_epoch`."""
        settings = self._table.settings
        if self._sampler is None:
            refuse_unstated_order(self.world_size, self.num_samples)
        else:
            settings.order, self._places = layout_of(self._sampler)
            settings.length = self.num_samples if self._places is None else self.total_samples
        self._sampler, self._is_order_known = None, True

    def _unshuffle(self, path: Path, rows: NDArray) -> NDArray:
        shape = self.num_samples, *rows.shape[1:]
        result = allocate(shape, rows.dtype, self._table.settings.folder)
        assert self._places is not None
        # The default mode would write to a buffer first.
        rows.take(self._places, 0, result, "clip")
        return result

    @property
    def _received(self) -> int:
        return next((column.rows for column in self._table.columns.values()), 0) * self.world_size

    def _check_rows(self, arrays: dict[Path, Any]) -> None:
        counts = {path: len(leaf) if leaf.ndim else 1 for path, leaf in arrays.items()}
        first_path, count = next(iter(counts.items()), ((), 0))
        for path, other_count in counts.items():
            if other_count != count:
                raise ValueError(
                    f"DistributedTensorGatherer: {describe_path('arrays', path)} has {other_count} "
                    f"rows but {describe_path('arrays', first_path)} has {count}. Each needs "
                    "one row for each sample."
                )
        if count % self.world_size:
            raise ValueError(
                f"DistributedTensorGatherer: {describe_path('arrays', first_path)} has {count} "
                f"rows, not a multiple of world_size={self.world_size}. Every rank must give the "
                "same number of rows."
            )
        if self._received + count > self.total_samples:
            raise ValueError(
                f"DistributedTensorGatherer: too many batches: this one's {count} rows come after "
                f"{self._received} of the {self.total_samples} that were expected. Check that "
                "num_samples and make_multiple_of are those of the sampler."
            )
