"""Tells lists with one object for each sample from containers of batched arrays."""

import hashlib
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from pystate._common.nested import Path, flatten, items_of, leaves, tensor_leaves
from pystate.gathering._leaves import ARRAYS


class Records(NamedTuple):
    """What a rank tells of a list of records that hold only tensors, in the place of the list."""

    length: int
    is_ragged: bool


def is_samples(value: Any) -> bool:
    """Whether this is a list with one object for each sample, not a container of batched arrays."""
    if type(value) not in (list, tuple):
        return False
    held = [leaf for _, leaf in leaves(value)]
    if type(value) is tuple:
        # A DataLoader collates strings into a tuple, but (predictions, references) is two columns.
        columns = all(member is None or type(member) is list for member in value)
        if columns or any(isinstance(leaf, ARRAYS) for leaf in held):
            return False
        return any(leaf is not None for leaf in held)
    if not any(isinstance(leaf, Tensor) for leaf in held):
        return True  # even of NumPy arrays, which to accelerate are objects
    # One record for each sample, such as {"id": "a", "score": tensor(0.5)}.
    records = not any(map(is_array_or_none, value))
    return records and not all(leaf is None or isinstance(leaf, Tensor) for leaf in held)


def is_array_or_none(value: Any) -> bool:
    return value is None or isinstance(value, ARRAYS)


def as_samples(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim:
        return value  # each of its rows would be pickled with the whole storage
    whole = isinstance(value, (str, bytes, Mapping)) or getattr(value, "ndim", None) == 0
    return list(value) if isinstance(value, Iterable) and not whole else [value]


def is_undecided(value: Any) -> bool:
    """Records that hold only tensors: one for each sample, or one for each layer."""
    are_records = type(value) is list and all(items_of(member) is not None for member in value)
    return are_records and not is_samples(value)


def may_be_samples(value: Any) -> bool:
    return is_samples(value) or is_undecided(value)


def outline_of_records(records: list[Any]) -> Records:
    rows: dict[Path, set[Any]] = {}
    for record in records:
        for path, tensor in tensor_leaves(record):
            rows.setdefault(path, set()).add(tensor.shape[:1])
    return Records(len(records), any(len(found) > 1 for found in rows.values()))


def are_samples(parts: Sequence[Any], name: str) -> bool:
    """From each rank's `Records`, or its list where that is known to be samples."""
    if any(not isinstance(one, Records) or one.is_ragged for one in parts) or len(set(parts)) > 1:
        return True
    package = os.path.dirname(__file__)
    callers = (
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())
    )
    _warn_of_records(name, next(one for one in callers if not one[0].startswith(package)))
    return False


def digests_of_lists(data: Any) -> dict[Path, bytes]:
    """For each list of samples, a digest of its text and numbers."""
    lists = {path: x for path, x in flatten(data, is_samples).leaves.items() if is_samples(x)}
    plain = str, bytes, int, float
    values = {p: [x for _, x in leaves(own) if isinstance(x, plain)] for p, own in lists.items()}
    return {path: hashlib.sha256(repr(own).encode()).digest() for path, own in values.items()}


@cache
def _warn_of_records(name: str, caller: tuple[str, int]) -> None:
    """It warns once for each place in the user's code."""
    warnings.warn(
        f"gather_for_metrics at {caller[0]}:{caller[1]}: {name} is a list of records that hold "
        "only tensors, of the same length on all ranks. It is taken as structure, such as one "
        "record for each layer, so each tensor is joined over the ranks. If each record is a "
        "sample, pass use_gather_object=True; if not, pass them as a tuple.",
        stacklevel=2,
    )
