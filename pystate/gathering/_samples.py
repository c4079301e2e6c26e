"""Decides whether a list holds one object for each sample, or is a container of batched arrays."""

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
    """Describes a list of tensor-only records. A rank sends this first, instead of the list."""

    length: int
    is_ragged: bool  # A tensor's first dimension differs between the records.


def is_samples(value: Any) -> bool:
    """Whether this is a list with one object for each sample, not a container of batched arrays."""
    if type(value) not in (list, tuple):
        return False
    contents = [leaf for _, leaf in leaves(value)]
    if type(value) is tuple:
        # A DataLoader collates strings into a tuple, but (predictions, references) is two columns.
        are_columns = all(member is None or type(member) is list for member in value)
        if are_columns or any(isinstance(leaf, ARRAYS) for leaf in contents):
            return False
        return any(leaf is not None for leaf in contents)
    if not any(isinstance(leaf, Tensor) for leaf in contents):
        return True  # This includes a list of NumPy arrays, which accelerate treats as objects.
    # Records that mix tensors with other values are samples: {"id": "a", "score": tensor(0.5)}.
    are_records = not any(map(is_array_or_none, value))
    return are_records and not all(leaf is None or isinstance(leaf, Tensor) for leaf in contents)


def is_array_or_none(value: Any) -> bool:
    return value is None or isinstance(value, ARRAYS)


def as_samples(value: Any) -> Any:
    """Return a value as a sequence of samples. A string, a mapping or a scalar is one sample."""
    if isinstance(value, Tensor) and value.ndim:
        return value  # In a list, each row would be pickled with the tensor's whole storage.
    is_one_sample = isinstance(value, (str, bytes, Mapping)) or getattr(value, "ndim", None) == 0
    return list(value) if isinstance(value, Iterable) and not is_one_sample else [value]


def is_undecided(value: Any) -> bool:
    """Return whether this is a list of tensor-only records, which may be samples or layers."""
    are_records = type(value) is list and all(items_of(member) is not None for member in value)
    return are_records and not is_samples(value)


def may_be_samples(value: Any) -> bool:
    return is_samples(value) or is_undecided(value)


def outline_of_records(records: list[Any]) -> Records:
    first_dims: dict[Path, set[Any]] = {}
    for record in records:
        for path, tensor in tensor_leaves(record):
            first_dims.setdefault(path, set()).add(tensor.shape[:1])
    return Records(len(records), any(len(sizes) > 1 for sizes in first_dims.values()))


def are_samples(parts: Sequence[Any], name: str) -> bool:
    """Decide whether an undecided list holds samples, and warn if it is taken for structure.

    `parts` has each rank's `Records`, or the list itself from a rank that knows it holds samples.
    """
    if (
        any(not isinstance(part, Records) or part.is_ragged for part in parts)
        or len(set(parts)) > 1
    ):
        return True
    package = os.path.dirname(__file__)
    callers = (
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())
    )
    caller = next((file, line) for file, line in callers if not file.startswith(package))
    _warn_of_records(name, caller)
    return False


def digests_of_lists(data: Any) -> dict[Path, bytes]:
    """Hash the text and numbers in each list of samples, for comparison between the ranks."""
    digests = {}
    for path, value in flatten(data, is_samples).leaves.items():
        if is_samples(value):
            plain = [
                leaf for _, leaf in leaves(value) if isinstance(leaf, (str, bytes, int, float))
            ]
            digests[path] = hashlib.sha256(repr(plain).encode()).digest()
    return digests


@cache
def _warn_of_records(name: str, caller: tuple[str, int]) -> None:
    """Warn once for each calling line, which the cache ensures."""
    warnings.warn(
        f"gather_for_metrics at {caller[0]}:{caller[1]}: {name} is a list of records that hold "
        "only tensors, of the same length on all ranks. It is taken as structure, such as one "
        "record for each layer, so each tensor is joined over the ranks. If each record is a "
        "sample, pass use_gather_object=True; if not, pass them as a tuple.",
        stacklevel=2,
    )
