"""Collectives that concatenate the ranks' data, or pad it to a common size."""

import warnings
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from torch import Tensor

from pystate._common.checks import whole_number
from pystate._common.nested import (
    Flat,
    IsLeaf,
    Path,
    describe_path,
    flatten,
    map_leaves,
    rebuilder,
)
from pystate.gathering._contents import ROOT, Contents, split_contents
from pystate.gathering._exchange import (
    DistributedOperationException,
    Message,
    describe_ranks,
    exchange,
    has_ranks,
)
from pystate.gathering._leaves import ARRAYS, require_arrays, rows_of
from pystate.gathering._nested import nested_truncate
from pystate.gathering._order import refuse_unstated_duplicates
from pystate.gathering._samples import (
    Records,
    are_samples,
    as_samples,
    digests_of_lists,
    is_array_or_none,
    is_samples,
    is_undecided,
    may_be_samples,
    outline_of_records,
)
from pystate.kernels._copy import RowOrder, Side, concat, empty_like, pads_left, reorder
from pystate.kernels._padding import padding_element
from pystate.state import GradientState


def gather(tensor: Any, padding_index: Any = None, *, padding_side: Side = "right") -> Any:
    """Concatenate each tensor and array of a nested structure over the ranks, in rank order.

    Every rank must call this, with data of the same structure and dtypes. The first dimension may
    differ between the ranks.

    Args:
        tensor: A tensor or an array, or any nesting of them in lists, tuples and mappings. A
            0-dimensional tensor counts as one row. Any other leaf keeps this rank's value.
        padding_index: The value that pads each dimension after the first to its largest size. With
            None, those dimensions must be equal on all ranks.
        padding_side: "right" puts the padding after the data, and "left" before it.

    Returns:
        The same structure, with each tensor detached and on its original device. Without a process
        group, the argument itself.

    Raises:
        DistributedOperationException: The ranks disagree on the call, the structure, a dtype or a
            shape, or the data holds values but no tensor or array. Every rank raises it.

    Example:
        >>> import torch
        >>> from pystate import gather
        >>> gather({"ids": torch.tensor([1, 2])})  # Under torchrun, it has every rank's ids.
        {'ids': tensor([1, 2])}
    """
    return _Gathering("gather", tensor, padding_index, padding_side).run()


def distributed_concat(tensor: Any, num_total_examples: int | None = None) -> Any:
    """Gather tensors over the ranks as `gather` does, and keep only the first rows.

    Args:
        tensor: A tensor or an array, or any nesting of them. A 0-dimensional tensor counts as one
            row, even without a process group.
        num_total_examples: The number of rows to keep. None keeps all.

    Returns:
        The same structure, with each leaf concatenated in rank order and truncated.

    Raises:
        DistributedOperationException: The ranks' arguments do not match, as for `gather`.
    """
    if has_ranks("distributed_concat"):
        return _Gathering("distributed_concat", tensor, limit=num_total_examples).run()
    with_rows = map_leaves(
        lambda path, leaf: rows_of(leaf, ROOT, path) if isinstance(leaf, ARRAYS) else leaf, tensor
    )
    return nested_truncate(with_rows, num_total_examples)


def gather_for_metrics(
    input_data: Any,
    use_gather_object: bool = False,
    *,
    num_samples: int | None = None,
    interleaved: bool | None = None,
    padding_index: Any = None,
    padding_side: Side = "right",
) -> Any:
    """Gather over the ranks, and drop the duplicates that a sampler added to even them out.

    Tensors and arrays are concatenated as by `gather`. Lists with one object for each sample, such
    as lists of strings, are concatenated too, at any depth. They are pickled, so the other ranks
    must be trusted.

    Args:
        input_data: Tensors, arrays and lists of samples, in any nesting.
        use_gather_object: Treat `input_data` as one list of samples, whatever it holds.
        num_samples: How many of the gathered rows are real. None keeps all rows, except at the last
            batch of a dataloader that accelerate has prepared, where `GradientState` knows the
            number.
        interleaved: True if the samples were dealt to the ranks round-robin, as by
            `DistributedSampler`. The rows are then put back in that order, which brings the
            duplicates to the end. Every rank must have the same number of rows. None is like
            False, except for the error below.
        padding_index: The value that pads each dimension after the first to its largest size. With
            None, those dimensions must be equal on all ranks.
        padding_side: "right" puts the padding after the data, and "left" before it.

    Returns:
        The same structure, with each leaf concatenated over the ranks and truncated. Without a
        process group, the data is only truncated.

    Raises:
        DistributedOperationException: The ranks' arguments do not match, as for `gather`.
        ValueError: `interleaved` is None, and `num_samples` would drop real samples of what seems
            to be a `DistributedSampler`.

    Example:
        >>> import torch
        >>> from pystate import gather_for_metrics
        >>> batch = {"label": torch.tensor([7, 8, 7]), "text": ["a", "b", "a"]}
        >>> gather_for_metrics(batch, num_samples=2)
        {'label': tensor([7, 8]), 'text': ['a', 'b']}
    """
    limit = num_samples
    state = GradientState()
    if limit is None and state.end_of_dataloader and state.remainder > 0:
        limit = state.remainder
    picks_samples = _everything if use_gather_object else may_be_samples
    return _Gathering(
        "gather_for_metrics",
        input_data,
        padding_index,
        padding_side,
        limit,
        False if num_samples is None and interleaved is None else interleaved,
        picks_samples,
    ).run()


def gather_object(object: Any) -> Any:
    """Concatenate the ranks' lists of Python objects, in rank order.

    The objects are pickled, so the other ranks must be trusted.

    Args:
        object: This rank's list, or another iterable. A string, a mapping or an object that is not
            iterable counts as a list of one.

    Returns:
        One list with the items of all ranks. Without a process group, the argument itself.

    Raises:
        DistributedOperationException: A rank could not pickle its objects, or made another call.
    """
    if not has_ranks("gather_object"):
        return object
    messages = exchange("gather_object", lambda: Message({}, as_samples(object)))
    return [sample for message in messages for sample in message.metadata]


def pad_across_processes(
    tensor: Any, dim: int = 0, pad_index: Any = 0, pad_first: bool = False
) -> Any:
    """Pad each tensor and array along one dimension to its largest size on any rank.

    Args:
        tensor: A tensor or an array, or any nesting of them.
        dim: The dimension to pad. A leaf that lacks this dimension is left as it is.
        pad_index: The value to pad with.
        pad_first: Put the padding before the data instead of after it.

    Returns:
        The same structure. A leaf that needs no padding is not copied. Without a process group, the
        argument itself.

    Raises:
        DistributedOperationException: The ranks disagree on the call, the structure, a dtype or a
            number of dimensions, or a dtype cannot hold the padding that it needs.
    """
    if not has_ranks("pad_across_processes"):
        return tensor
    sizes: dict[Path, int] = {}

    def prepare() -> Message:
        contents = split_contents(flatten(tensor), lambda shape: f"of {len(shape)} dimensions")
        sizes.update(
            (path, array.shape[dim])
            for path, array in contents.arrays.items()
            if -array.ndim <= dim < array.ndim
        )
        options = {"dim": str(dim), "pad_index": repr(pad_index), "pad_first": str(bool(pad_first))}
        return Message(options | contents.must_match, list(sizes.values()))

    sizes_by_rank = [message.metadata for message in exchange("pad_across_processes", prepare)]
    sizes_by_path = dict(zip(sizes, zip(*sizes_by_rank, strict=True), strict=True))
    leaves = flatten(tensor).leaves
    for path, rank_sizes in sizes_by_path.items():
        if len(set(rank_sizes)) > 1:  # The ranks that need no padding must raise too.
            _check_padding("pad_across_processes", path, pad_index, leaves[path].dtype)

    def pad(path: Path, leaf: Any) -> Any:
        if path not in sizes or sizes[path] == max(sizes_by_path[path]):
            return leaf
        shape = list(leaf.shape)
        shape[dim] = max(sizes_by_path[path])
        # A part with no rows still counts towards the largest size.
        empty_part = empty_like(leaf, [0, *shape])
        return concat((leaf[None], empty_part), pad_index, pad_first, "pad_across_processes", str)[
            0
        ]

    return map_leaves(pad, tensor)


@dataclass
class _Gathering:
    """One call of `gather`, `distributed_concat` or `gather_for_metrics`."""

    operation: str
    data: Any
    padding: Any = None
    side: str = "right"
    limit: int | None = None
    interleaved: bool | None = False
    is_samples: IsLeaf = None  # This picks the containers that are joined as lists of samples.

    def run(self) -> Any:
        if not has_ranks(self.operation):
            self._check_options()
            return self.data if self.limit is None else self._truncate_locally()
        messages = exchange(self.operation, self._prepare)

        values = dict(self._flat.leaves)
        tensors = zip(*(message.tensors for message in messages), strict=True)
        arrays = zip(*(message.metadata[0] for message in messages), strict=True)
        for path, local in self._contents.arrays.items():
            parts = next(tensors if isinstance(local, Tensor) else arrays)
            joined = self._join_arrays(path, parts)
            values[path] = joined.to(local.device) if isinstance(local, Tensor) else joined
        lists = zip(*(message.metadata[1] for message in messages), strict=True)
        for path, parts in zip(self._sample_paths, lists, strict=True):
            if any(isinstance(part, Records) for part in parts):
                values[path] = self._gather_records(path, parts)
            else:
                values[path] = self._join_samples(path, parts)
        self._warn_of_ungathered_lists([message.metadata[2] for message in messages])
        return rebuilder(self.data, self.is_samples)(values)

    def _check_options(self) -> None:
        pads_left(self.side, self.operation)
        if self.limit is not None:
            whole_number(self.limit, f"{self.operation}: the number of samples", 0)

    def _prepare(self) -> Message:
        """Build this rank's message.

        Its metadata holds the NumPy arrays, the lists of samples, and the digests of the lists that
        are not gathered.
        """
        self._check_options()
        self._flat = flatten(self.data, self.is_samples)
        samples = {
            path: outline_of_records(leaf) if self._is_undecided(leaf) else as_samples(leaf)
            for path, leaf in self._flat.leaves.items()
            if self.is_samples and (self.is_samples(leaf) or not (path or is_array_or_none(leaf)))
        }
        if not samples:
            require_arrays(self._flat)
        rest = {path: leaf for path, leaf in self._flat.leaves.items() if path not in samples}
        split = split_contents(
            Flat(rest, self._flat.containers), lambda shape: f"of {len(shape) or 1} dimensions"
        )
        arrays = {
            path: array if array.ndim else array[None] for path, array in split.arrays.items()
        }
        self._contents = contents = Contents(split.must_match, arrays)
        self._sample_paths = sorted(samples, key=repr)
        must_match = {
            "padding_index": repr(self.padding),
            "padding_side": self.side,
            "the number of samples to keep": str(self.limit),
            "interleaved": str(bool(self.interleaved)),
            **contents.must_match,
            **{describe_path(ROOT, path): "a list of samples" for path in samples},
        }
        has_ungathered_leaves = self.is_samples is None and len(rest) > len(arrays)
        digests = digests_of_lists(self.data) if has_ungathered_leaves else {}
        metadata = contents.numpy_arrays, [samples[path] for path in self._sample_paths], digests
        return Message(must_match, metadata, contents.tensors)

    def _is_undecided(self, value: Any) -> bool:
        return self.is_samples is may_be_samples and is_undecided(value)

    def _gather_records(self, path: Path, parts: tuple[Any, ...]) -> Any:
        """Decide from the ranks' `Records` whether a list holds samples, and then gather it."""
        records = nested = self._flat.leaves[path]
        for key in reversed(path):  # Errors then show the list's full path.
            nested = {key: nested}
        holds_samples = are_samples(parts, describe_path(ROOT, path))
        picks_samples = (lambda value: value is records) if holds_samples else is_samples
        joined = replace(self, data=nested, is_samples=picks_samples).run()
        for key in path:
            joined = joined[key]
        return joined

    def _warn_of_ungathered_lists(self, digests: list[dict[Path, bytes]]) -> None:
        for path in digests[0]:
            if len({rank_digests.get(path) for rank_digests in digests}) > 1:
                warnings.warn(
                    f"{self.operation}: {describe_path(ROOT, path)} is a list that differs between "
                    "the ranks, and each keeps its own, since only tensors and arrays are joined. "
                    "gather_for_metrics joins such lists too.",
                    stacklevel=4,
                )

    def _join_arrays(self, path: Path, parts: tuple[Any, ...]) -> Any:
        if self.padding is None and len({part.shape[1:] for part in parts}) > 1:
            shapes = describe_ranks([str(tuple(part.shape)) for part in parts])
            raise DistributedOperationException(
                f"{self.operation}: {describe_path(ROOT, path)} has the shape {shapes}. Only the "
                "first dimension may differ: pad the others with pad_across_processes or "
                "padding_index=."
            )
        caller = f"{self.operation}: {describe_path(ROOT, path)}"
        try:
            joined = concat(parts, self.padding, self.side == "left", caller, "rank {}".format)
        except ValueError as error:
            raise DistributedOperationException(str(error)) from None
        self._check_order(parts)
        if not self.interleaved:
            return joined if self.limit is None else joined[: self.limit]
        self._check_equal_lengths(path, parts)
        rows = len(joined) if self.limit is None else min(self.limit, len(joined))
        ordered = empty_like(joined, [rows, *joined.shape[1:]])
        reorder(ordered, [joined], RowOrder(len(parts), 1, len(parts)), 0, None)
        return ordered

    def _join_samples(self, path: Path, parts: tuple[list[Any], ...]) -> list[Any]:
        self._check_order(parts)
        if self.interleaved:
            self._check_equal_lengths(path, parts)
        groups = zip(*parts, strict=True) if self.interleaved else parts
        return list(chain.from_iterable(groups))[: self.limit]

    def _check_order(self, parts: tuple[Any, ...]) -> None:
        """A single duplicate is the last row in either order, and so are those of single rows."""
        if self.interleaved is None and self.limit is not None:
            dropped = sum(map(len, parts)) - self.limit
            if 1 < dropped < len(parts) and len(parts[0]) > 1:
                refuse_unstated_duplicates(len(parts), dropped)

    def _check_equal_lengths(self, path: Path, parts: tuple[Any, ...]) -> None:
        if len(set(map(len, parts))) > 1:
            raise DistributedOperationException(
                f"{self.operation}: interleaved=True needs equally many rows from each rank, but "
                f"{describe_path(ROOT, path)} has {describe_ranks([str(len(p)) for p in parts])}."
            )

    def _truncate_locally(self) -> Any:
        """Apply the row limit where there is no process group."""

        def trim(path: Path, leaf: Any) -> Any:
            if self._is_undecided(leaf):
                name = describe_path(ROOT, path)
                if not are_samples([outline_of_records(leaf)], name):
                    return replace(self, data=leaf, is_samples=is_samples)._truncate_locally()
            has_rows = leaf.ndim if isinstance(leaf, ARRAYS) else isinstance(leaf, (list, tuple))
            return leaf[: self.limit] if has_rows else leaf

        leaves = flatten(self.data, self.is_samples).leaves
        return rebuilder(self.data, self.is_samples)(
            {leaf_path: trim(leaf_path, leaf) for leaf_path, leaf in leaves.items()}
        )


def _everything(value: Any) -> bool:
    return True


def _check_padding(operation: str, path: Path, value: Any, dtype: Any) -> None:
    try:
        padding_element(value, dtype)
    except ValueError as error:
        name = describe_path(ROOT, path)
        raise DistributedOperationException(f"{operation}: {name}: {error}") from None
