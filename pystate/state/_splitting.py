"""Computes one rank's share of the inputs. Nothing here needs a process group."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pystate._common.nested import Path, builder_like, describe_path


def share(
    inputs: Any, rank: int, size: int, pad: bool = False, device: torch.device | None = None
) -> Any:
    """Return one rank's share. With `pad`, tensors also move to `device`, ready to be gathered."""
    length = len(inputs) if type(inputs) is list else _common_length(inputs)
    if pad:
        # The first ranks get full shares, so all repeats come last and truncation removes them.
        per_rank = -(-length // size)
        start, stop = min(rank * per_rank, length), min((rank + 1) * per_rank, length)
        return _slice(inputs, start, stop, per_rank - (stop - start), device)
    per_rank, remainder = divmod(length, size)
    start = rank * per_rank + min(rank, remainder)
    count = per_rank + 1 if rank < remainder else per_rank
    return _slice(inputs, start, start + count, 0, None)


def _common_length(inputs: Any) -> int:
    lengths: list[tuple[Path, int]] = []
    _collect_lengths(inputs, (), lengths)
    first_path, first = lengths[0] if lengths else ((), 0)
    for path, length in lengths:
        if length != first:
            raise ValueError(
                f"split_between_processes: {describe_path('inputs', path)} has {length} items but "
                f"{describe_path('inputs', first_path)} has {first}. All values of a mapping must "
                "have the same length."
            )
    return first


def _collect_lengths(value: Any, path: Path, lengths: list[tuple[Path, int]]) -> None:
    # dict comes first because a test against an abstract class is slow.
    if isinstance(value, (dict, Mapping)):
        for key, child in value.items():
            if type(child) is list:
                lengths.append(((*path, key), len(child)))
            else:
                _collect_lengths(child, (*path, key), lengths)
    elif isinstance(value, (torch.Tensor, np.ndarray)):
        if value.ndim == 0:
            raise _unsplittable(path, f"0-dimensional {type(value).__name__}")
        lengths.append((path, value.shape[0]))
    elif isinstance(value, (str, bytes)) or not (isinstance(value, Sequence) or _is_dataset(value)):
        raise _unsplittable(path, type(value).__name__)
    else:
        lengths.append((path, len(value)))


def _unsplittable(path: Path, kind: str) -> TypeError:
    return TypeError(
        f"split_between_processes: {describe_path('inputs', path)} is a {kind}, which cannot be "
        "split. Pass a list, tuple, range, tensor, array or datasets.Dataset, or a mapping of them."
    )


def _slice(value: Any, start: int, stop: int, repeats: int, device: torch.device | None) -> Any:
    """Return the items from `start` to `stop`, then `repeats` copies of the very last item."""
    if type(value) in (list, tuple):
        return value[start:stop] + value[-1:] * repeats if repeats else value[start:stop]
    if isinstance(value, (dict, Mapping)):
        parts = {key: _slice(child, start, stop, repeats, device) for key, child in value.items()}
        return parts if type(value) is dict else builder_like(value)(parts)
    if isinstance(value, torch.Tensor):
        part = (
            torch.cat([value[start:stop], *[value[-1:]] * repeats])
            if repeats
            else value[start:stop]
        )
        return part if device is None else part.to(device)
    if isinstance(value, (np.ndarray, range)) and not repeats:
        return value[start:stop]
    rows = [*range(start, stop), *[len(value) - 1] * repeats]
    if isinstance(value, np.ndarray):
        return value[rows]
    if _is_dataset(value):
        return value.select(rows)
    items = [value[row] for row in rows]
    if isinstance(value, tuple):
        return tuple(items)  # A slice of a named tuple is a plain tuple.
    return builder_like(value)(items)


def _is_dataset(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))
