"""Compares two checkpoints, tensor by tensor."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pystate._common.nested import leaves
from pystate.comparison._naming import Names, renamer
from pystate.comparison._plot import Point
from pystate.comparison._recorded.gaps import gap_between, have_same_bits
from pystate.comparison._recorded.result import Diff, Parting
from pystate.debugger._checkpoints import files_in, is_safetensors, load_pickled
from pystate.debugger._stored import StoredTensor, index_safetensors
from pystate.kernels._unwrap import dense_values

_ABSENT = object()


def diff_checkpoints(first: Path, second: Path, names: Names, is_exact: bool) -> Diff:
    ours, theirs, diff = _entries_of(first), _entries_of(second), Diff()
    rename: Callable[[str], str] = renamer(names, ours, theirs)
    if not any(rename(name) in theirs for name in ours):
        starts = " and ".join(next(iter(one), "nothing") for one in (ours, theirs))
        raise ValueError(
            f"{first} and {second} have no name in common: they begin with {starts}. Map their "
            "prefixes with --names OLD=NEW."
        )
    all_theirs = dict(theirs)
    for name, one in ours.items():
        if (other := theirs.pop(rename(name), _ABSENT)) is _ABSENT:
            _note_lonely(name, ours, first, diff, lambda twin: rename(twin) in all_theirs)
        elif all(isinstance(x, (StoredTensor, Tensor)) for x in (one, other)):
            gap = gap_between(one, other)
            differs = not have_same_bits(one, other) if is_exact else gap.is_beyond_a_cast
            diff.compared += 1
            diff.points.append(Point(name, "weight", gap.relative() / gap.eps, differs))
            diff.partings += [Parting.of("weight", name, name, gap)] if differs else []
        elif (texts := (repr(one), repr(other)))[0] != texts[1]:
            message = "{} is {:.60} in the one, and {:.60} in the other.".format(name, *texts)
            diff.partings.append(Parting("value", name, message))
    for name in theirs:
        _note_lonely(name, all_theirs, second, diff, lambda twin: twin not in theirs)
    return diff


def _note_lonely(
    name: str, entries: dict[str, Any], path: Path, diff: Diff, is_in_both: Callable[[str], bool]
) -> None:
    """save_pretrained keeps a tied weight once, and torch.save under each of its names."""
    own = entries[name]
    others = entries.items() if isinstance(own, Tensor) else ()
    twins = [n for n, x in others if isinstance(x, Tensor) and own.is_set_to(x) and is_in_both(n)]
    if twins:
        diff.notes.append(f"{name} is only in {path}, where it is tied to {twins[0]}.")
    else:
        diff.partings.append(Parting("weight", name, f"{name} is only in {path}."))


def _entries_of(path: Path) -> dict[str, Any]:
    """In a folder, a name begins with its file's, unless that is a model's weights or a shard."""
    entries: dict[str, Any] = {}
    files = list(dict.fromkeys(files_in(path)))
    for file in files:
        try:
            own = dict(_entries_in(file))
        except Exception as error:  # torch.load raises whatever its unpickler meets.
            raise ValueError(
                f"{file} cannot be read: {' '.join(str(error).split())[:500]}"
            ) from None
        is_model = "model" in file.stem or "-of-" in file.stem
        is_plain = len(files) == 1 or (is_model and entries.keys().isdisjoint(own))
        prefix = "" if is_plain else f"{file.relative_to(file.parent if path.is_file() else path)}/"
        entries |= {f"{prefix}{name}": one for name, one in own.items()}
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
