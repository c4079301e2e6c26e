"""Collectives that join or align the ranks' data."""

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
from pystate.gathering._exchange import (
    DistributedOperationException,
    Message,
    describe_ranks,
    exchange,
    has_ranks,
)
from pystate.gathering._leaves import ARRAYS, require_arrays, rows_of
from pystate.gathering._nested import nested_truncate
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
from pystate.gathering._terms import ROOT, Contents, take_apart
from pystate.kernels._copy import RowOrder, Side, concat, empty_like, pads_left, reorder
from pystate.kernels._padding import padding_element
from pystate.state import GradientState


def gather(tensor: Any, padding_index: Any = None, *, padding_side: Side = "right") -> Any:
    """Concatenate each tensor and array of a nested structure over the ranks, in rank order.

    First dimensions may differ between ranks. The others may if there is a `padding_index` to fill
    them with. Any other leaf stays this rank's own. A lone process gets its argument back.
    """
    return _Gathering("gather", tensor, padding_index, padding_side).run()


def distributed_concat(tensor: Any, num_total_examples: int | None = None) -> Any:
    """`gather`, keeping the first `num_total_examples` rows."""
    if has_ranks("distributed_concat"):
        return _Gathering("distributed_concat", tensor, limit=num_total_examples).run()
    with_rows = map_leaves(lambda p, x: rows_of(x, ROOT, p) if isinstance(x, ARRAYS) else x, tensor)
    return nested_truncate(with_rows, num_total_examples)


def gather_for_metrics(
    input_data: Any,
    use_gather_object: bool = False,
    *,
    num_samples: int | None = None,
    interleaved: bool = False,
    padding_index: Any = None,
    padding_side: Side = "right",
) -> Any:
    """`gather`, without the duplicates that a sampler added to even out the ranks.

    Lists of samples, such as strings, are joined too, wherever they stand in the structure.

    Args:
        use_gather_object: Treat `input_data` as one list of samples, whatever it holds.
        num_samples: How many of the gathered rows are real. By default GradientState knows, at
            the last batch of a loader that accelerate has prepared.
        interleaved: The ranks took the samples in turn, as with DistributedSampler. The rows are
            put back in that order, which brings the duplicates to the end.
    """
    limit, state = num_samples, GradientState()
    if limit is None and state.end_of_dataloader and state.remainder > 0:
        limit = state.remainder
    picks_samples = _everything if use_gather_object else may_be_samples
    options = padding_index, padding_side, limit, interleaved, picks_samples
    return _Gathering("gather_for_metrics", input_data, *options).run()


def gather_object(object: Any) -> Any:
    """Join the ranks' lists into one. Anything else gives a list with one entry for each rank.

    A lone process gets its argument back. Objects are pickled, so trust the other ranks.
    """
    if not has_ranks("gather_object"):
        return object
    deliveries = exchange("gather_object", lambda: Message({}, as_samples(object)))
    return [sample for delivery in deliveries for sample in delivery.metadata]


def pad_across_processes(
    tensor: Any, dim: int = 0, pad_index: Any = 0, pad_first: bool = False
) -> Any:
    """Pad each tensor along `dim` to its largest size on any rank; with `pad_first`, in front."""
    if not has_ranks("pad_across_processes"):
        return tensor
    sizes: dict[Path, int] = {}

    def prepare() -> Message:
        contents = take_apart(flatten(tensor), lambda shape: f"of {len(shape)} dimensions")
        sizes.update(
            (p, x.shape[dim]) for p, x in contents.arrays.items() if -x.ndim <= dim < x.ndim
        )
        options = {"dim": str(dim), "pad_index": repr(pad_index), "pad_first": str(bool(pad_first))}
        return Message(options | contents.must_match, list(sizes.values()))

    notes = [delivery.metadata for delivery in exchange("pad_across_processes", prepare)]
    everywhere = dict(zip(sizes, zip(*notes, strict=True), strict=True))
    own = flatten(tensor).leaves
    for path, found in everywhere.items():
        if len(set(found)) > 1:  # the ranks that need no padding must raise as well
            _check_padding("pad_across_processes", path, pad_index, own[path].dtype)

    def pad(path: Path, leaf: Any) -> Any:
        if path not in sizes or sizes[path] == max(everywhere[path]):
            return leaf
        shape = list(leaf.shape)
        shape[dim] = max(everywhere[path])
        # A part with no rows still counts towards the largest size.
        frame = empty_like(leaf, [0, *shape])
        return concat((leaf[None], frame), pad_index, pad_first, "pad_across_processes", str)[0]

    return map_leaves(pad, tensor)


@dataclass
class _Gathering:
    operation: str
    data: Any
    padding: Any = None
    side: str = "right"
    limit: int | None = None
    interleaved: bool = False
    is_samples: IsLeaf = None  # picks the containers that are joined as lists

    def run(self) -> Any:
        if not has_ranks(self.operation):
            self._check_options()
            return self.data if self.limit is None else self._trim_own()
        deliveries = exchange(self.operation, self._prepare)

        values = dict(self._flat.leaves)
        tensors = zip(*(delivery.tensors for delivery in deliveries), strict=True)
        others = zip(*(delivery.metadata[0] for delivery in deliveries), strict=True)
        for path, own in self._contents.arrays.items():
            parts = next(tensors if isinstance(own, Tensor) else others)
            joined = self._join_arrays(path, parts)
            values[path] = joined.to(own.device) if isinstance(own, Tensor) else joined
        lists = zip(*(delivery.metadata[1] for delivery in deliveries), strict=True)
        for path, parts in zip(self._sample_paths, lists, strict=True):
            if any(isinstance(part, Records) for part in parts):
                values[path] = self._gather_records(path, parts)
            else:
                values[path] = self._join_samples(path, parts)
        self._warn_of_lists_left_behind([delivery.metadata[2] for delivery in deliveries])
        return rebuilder(self.data, self.is_samples)(values)

    def _check_options(self) -> None:
        pads_left(self.side, self.operation)
        if self.limit is not None:
            whole_number(self.limit, f"{self.operation}: the number of samples", 0)

    def _prepare(self) -> Message:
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
        found = take_apart(
            Flat(rest, self._flat.containers), lambda s: f"of {len(s) or 1} dimensions"
        )
        arrays = {path: x if x.ndim else x[None] for path, x in found.arrays.items()}
        self._contents = contents = Contents(found.must_match, arrays)
        self._sample_paths = sorted(samples, key=repr)
        must_match = {
            "padding_index": repr(self.padding),
            "padding_side": self.side,
            "the number of samples to keep": str(self.limit),
            "interleaved": str(bool(self.interleaved)),
            **contents.must_match,
            **{describe_path(ROOT, path): "a list of samples" for path in samples},
        }
        leaves_some_behind = self.is_samples is None and len(rest) > len(arrays)
        digests = digests_of_lists(self.data) if leaves_some_behind else {}
        metadata = contents.others, [samples[path] for path in self._sample_paths], digests
        return Message(must_match, metadata, contents.tensors)

    def _is_undecided(self, value: Any) -> bool:
        return self.is_samples is may_be_samples and is_undecided(value)

    def _gather_records(self, path: Path, parts: tuple[Any, ...]) -> Any:
        """The ranks now know enough to agree on what they are, and send them as that."""
        records = nested = self._flat.leaves[path]
        for key in reversed(path):  # Errors then name them as they stand in the data.
            nested = {key: nested}
        whole = are_samples(parts, describe_path(ROOT, path))
        picks = (lambda value: value is records) if whole else is_samples
        joined = replace(self, data=nested, is_samples=picks).run()
        for key in path:
            joined = joined[key]
        return joined

    def _warn_of_lists_left_behind(self, digests: list[dict[Path, bytes]]) -> None:
        for path in digests[0]:
            if len({own.get(path) for own in digests}) > 1:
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
        if not self.interleaved:
            return joined if self.limit is None else joined[: self.limit]
        self._check_even(path, parts)
        rows = len(joined) if self.limit is None else min(self.limit, len(joined))
        ordered = empty_like(joined, [rows, *joined.shape[1:]])
        reorder(ordered, [joined], RowOrder(len(parts), 1, len(parts)), 0, None)
        return ordered

    def _join_samples(self, path: Path, parts: tuple[list[Any], ...]) -> list[Any]:
        if self.interleaved:
            self._check_even(path, parts)
        groups = zip(*parts, strict=True) if self.interleaved else parts
        return list(chain.from_iterable(groups))[: self.limit]

    def _check_even(self, path: Path, parts: tuple[Any, ...]) -> None:
        if len(set(map(len, parts))) > 1:
            raise DistributedOperationException(
                f"{self.operation}: interleaved=True needs equally many rows from each rank, but "
                f"{describe_path(ROOT, path)} has {describe_ranks([str(len(p)) for p in parts])}."
            )

    def _trim_own(self) -> Any:
        def trim(path: Path, leaf: Any) -> Any:
            if self._is_undecided(leaf):
                name = describe_path(ROOT, path)
                if not are_samples([outline_of_records(leaf)], name):
                    return replace(self, data=leaf, is_samples=is_samples)._trim_own()
            has_rows = leaf.ndim if isinstance(leaf, ARRAYS) else isinstance(leaf, (list, tuple))
            return leaf[: self.limit] if has_rows else leaf

        own = flatten(self.data, self.is_samples).leaves
        return rebuilder(self.data, self.is_samples)({p: trim(p, leaf) for p, leaf in own.items()})


def _everything(value: Any) -> bool:
    return True


def _check_padding(operation: str, path: Path, value: Any, dtype: Any) -> None:
    try:
        padding_element(value, dtype)
    except ValueError as error:
        name = describe_path(ROOT, path)
        raise DistributedOperationException(f"{operation}: {name}: {error}") from None
