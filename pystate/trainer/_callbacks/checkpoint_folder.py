"""The checkpoints in a directory: their names, their indexes, and which of them are whole."""

import json
import re
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from pystate._common.archive import file_in, verify
from pystate._common.fields import WrongField, read_fields
from pystate._common.files import write_text
from pystate._common.formats import NewerFormat, parsing, read_versioned

FORMAT_VERSION = 2
_INDEX = "checkpoint.json"
_START = ".start.json"
_NAME = re.compile(r"(\d+)-step-\d+")


class _Score(TypedDict):
    name: str
    value: str  # JSON has no NaN.


class _CheckpointIndex(TypedDict):
    step: int
    ranks: int
    sharded: bool
    score: _Score | None
    checksums: dict[str, int]


class _Start(TypedDict):
    callbacks: dict[str, dict[str, int]]


def list_checkpoints(directory: Path) -> list[Path]:
    """Oldest first. They are numbered, as a new run in the same directory starts at step 0."""
    found = [one for one in directory.glob("*-step-*") if _NAME.fullmatch(one.name)]
    return sorted(found, key=_number)


def remove(checkpoint: Path) -> None:
    """Out of sight first, so that half of one is never found."""
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.tmp")))


def set_score(checkpoint: Path, score: dict[str, Any]) -> None:
    write_index(checkpoint, read_index(checkpoint) | {"score": score})


def write_index(checkpoint: Path, facts: dict[str, Any]) -> None:
    index = {"format_version": FORMAT_VERSION, **facts}
    write_text(checkpoint / _INDEX, json.dumps(index, indent=1) + "\n")


def read_index(checkpoint: Path) -> dict[str, Any]:
    file = checkpoint / _INDEX
    try:
        with parsing(file):
            index = read_fields(_CheckpointIndex, read_versioned(file, FORMAT_VERSION))
            if index["ranks"] < 1:
                raise WrongField(f"ranks is {index['ranks']}, but must be 1 or more")
            return {"frozen_digest": None, **index}  # Format 1 has none.
    except FileNotFoundError:
        raise ValueError(f"{file} is missing. Copy the whole folder.") from None


def newest_whole(source: Path) -> Path | None:
    if source.is_file():
        raise ValueError(f"{source} is a file. Name a Checkpoint's directory, or a folder in it.")
    named = (source / _INDEX).exists() or _NAME.fullmatch(source.name)
    candidates = [source] if named else list_checkpoints(source)
    for folder in reversed(candidates):
        try:
            verify(folder, read_index(folder)["checksums"])
            return folder
        except NewerFormat:
            raise  # going back would throw the newer run's steps away
        except ValueError as error:
            if folder == candidates[0]:
                raise ValueError(f"No checkpoint in {source} is whole. {error}") from None
            warnings.warn(f"Going back to an older checkpoint. {error}", stacklevel=2)
    return None


class Verified:
    """Remembers which files were found whole, so that each is read once until it changes."""

    def __init__(self) -> None:
        self._files: set[tuple[int, ...]] = set()

    def add(self, folder: Path, checksums: Mapping[str, int]) -> None:
        self._files |= {_identity(folder, *item) for item in checksums.items()}

    def has_whole(self, folder: Path, checksums: Mapping[str, int] | None = None) -> bool:
        """These files of a checkpoint, or by default all."""
        try:
            listed = read_index(folder)["checksums"] if checksums is None else checksums
            new = {n: x for n, x in listed.items() if _identity(folder, n, x) not in self._files}
            verify(folder, new)
        except NewerFormat:
            raise  # Otherwise it would be pruned.
        except (ValueError, FileNotFoundError):
            return False
        self.add(folder, new)
        return True


def write_start(directory: Path, callbacks: dict[str, Any] | None) -> None:
    """Until the first checkpoint, keep the state from which these callbacks have started."""
    if callbacks:
        start = {"format_version": FORMAT_VERSION, "callbacks": callbacks}
        write_text(directory / _START, json.dumps(start))
    else:
        (directory / _START).unlink(missing_ok=True)


def read_start(directory: Path) -> dict[str, Any]:
    if not (file := directory / _START).exists():
        return {}
    with parsing(file, "Delete it."):
        return read_fields(_Start, read_versioned(file, FORMAT_VERSION))["callbacks"]


def next_name(directory: Path, steps: int) -> str:
    """Also clears away what an interrupted save or removal has left."""
    for leftover in directory.glob(".*-step-*.tmp"):
        shutil.rmtree(leftover, ignore_errors=True)
    number = 1 + max(map(_number, list_checkpoints(directory)), default=0)
    return f"{number:06d}-step-{steps}"


def _identity(folder: Path, name: str, checksum: int) -> tuple[int, ...]:
    """Hard links to one file have the same."""
    status = file_in(folder, name).stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, checksum


def _number(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[0])
