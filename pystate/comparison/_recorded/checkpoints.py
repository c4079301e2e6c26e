"""Compares two checkpoints, tensor by tensor."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pystate._common.checkpoint_files import files_in, is_safetensors, load_pickled
from pystate._common.nested import leaves
from pystate.comparison._naming import Names, renamer
from pystate.comparison._plot import Point
from pystate.comparison._recorded.distance import distance_between, have_same_bits
from pystate.comparison._recorded.result import Diff, DiffEntry
from pystate.debugger._stored import StoredTensor, index_safetensors
from pystate.kernels._unwrap import dense_values


def diff_checkpoints(first_path: Path, second_path: Path, names: Names, is_exact: bool) -> Diff:
    """Lists each entry that differs by more than a cast, or with `is_exact` in any bit."""
    first, second = _entries_of(first_path), _entries_of(second_path)
    rename = renamer(names, first, second)
    if not any(rename(name) in second for name in first):
        starts = " and ".join(next(iter(entries), "nothing") for entries in (first, second))
        raise ValueError(
            f"{first_path} and {second_path} have no name in common: they begin with {starts}. Map "
            "their prefixes with --names OLD=NEW."
        )
    diff = Diff()
    unpaired = dict(second)
    for name, value in first.items():
        if (second_name := rename(name)) in unpaired:
            _compare_entry(name, value, unpaired.pop(second_name), is_exact, diff)
        else:
            _report_unpaired(name, first, first_path, diff, lambda tied: rename(tied) in second)
    for name in unpaired:
        _report_unpaired(name, second, second_path, diff, lambda tied: tied not in unpaired)
    return diff


def _compare_entry(name: str, first: Any, second: Any, is_exact: bool, diff: Diff) -> None:
    if all(isinstance(value, (StoredTensor, Tensor)) for value in (first, second)):
        distance = distance_between(first, second)
        differs = not have_same_bits(first, second) if is_exact else distance.is_beyond_a_cast
        diff.compared += 1
        diff.points.append(Point(name, "weight", distance.relative() / distance.eps, differs))
        if differs:
            diff.differences.append(DiffEntry.of("weight", name, name, distance))
    elif repr(first) != repr(second):
        message = f"{name} is {first!r:.60} in the first, and {second!r:.60} in the second."
        diff.differences.append(DiffEntry("value", name, message))


def _report_unpaired(
    name: str, entries: dict[str, Any], path: Path, diff: Diff, is_in_both: Callable[[str], bool]
) -> None:
    """Reports an entry that only one checkpoint has, unless it is tied to one that both have.

    save_pretrained stores a tied weight once, and torch.save under each of its names.
    """
    value = entries[name]
    if isinstance(value, Tensor):
        for other_name, other in entries.items():
            if isinstance(other, Tensor) and value.is_set_to(other) and is_in_both(other_name):
                diff.notes.append(f"{name} is only in {path}, where it is tied to {other_name}.")
                return
    diff.differences.append(DiffEntry("weight", name, f"{name} is only in {path}."))


def _entries_of(path: Path) -> dict[str, Any]:
    """All values in a checkpoint, by name.

    If it has several files, a name begins with that of its file, except for the model's weights.
    """
    entries: dict[str, Any] = {}
    files = list(dict.fromkeys(files_in(path)))
    for file in files:
        try:
            in_file = dict(_entries_in(file))
        except Exception as error:  # torch.load raises whatever its unpickler meets.
            raise ValueError(
                f"{file} cannot be read: {' '.join(str(error).split())[:500]}"
            ) from None
        is_model = "model" in file.stem or "-of-" in file.stem
        if len(files) == 1 or (is_model and entries.keys().isdisjoint(in_file)):
            prefix = ""
        else:
            prefix = f"{file.relative_to(file.parent if path.is_file() else path)}/"
        entries |= {f"{prefix}{name}": value for name, value in in_file.items()}
    return entries


def _entries_in(file: Path) -> Iterator[tuple[str, Any]]:
    if is_safetensors(file):
        yield from index_safetensors(file).items()
        return
    for path, leaf in leaves(load_pickled(file)):
        if isinstance(leaf, np.ndarray):
            leaf = torch.tensor(leaf)
        name = ".".join(map(str, path)) or "(the tensor)"
        yield name, dense_values(leaf) if isinstance(leaf, Tensor) else leaf
