"""Manages the checkpoints in a directory: their names, their indexes, and their integrity."""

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
    value: str  # The float is stored as text, since JSON has no NaN.


class _CheckpointIndex(TypedDict):
    step: int
    ranks: int
    sharded: bool
    score: _Score | None
    checksums: dict[str, int]


class _Start(TypedDict):
    callbacks: dict[str, dict[str, int]]


def list_checkpoints(directory: Path) -> list[Path]:
    """The checkpoints, oldest first.

    They are sorted by serial number, since a new run in the same directory starts again at step 0.
    """
    folders = [path for path in directory.glob("*-step-*") if _NAME.fullmatch(path.name)]
    return sorted(folders, key=_number)


def remove(checkpoint: Path) -> None:
    """Delete a checkpoint. It is renamed first, so that a half-deleted one is never listed."""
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
            return {"frozen_digest": None, **index}  # Format 1 has no frozen_digest.
    except FileNotFoundError:
        raise ValueError(f"{file} is missing. Copy the whole folder.") from None


def newest_intact(source: Path) -> Path | None:
    """The newest undamaged checkpoint in a directory; None if it holds no checkpoint at all.

    `source` may also be a single checkpoint. If every candidate is damaged, this raises.
    """
    if source.is_file():
        raise ValueError(f"{source} is a file. Name a Checkpoint's directory, or a folder in it.")
    is_checkpoint = (source / _INDEX).exists() or _NAME.fullmatch(source.name)
    candidates = [source] if is_checkpoint else list_checkpoints(source)
    for folder in reversed(candidates):
        try:
            verify(folder, read_index(folder)["checksums"])
            return folder
        except NewerFormat:
            raise  # Using an older checkpoint would discard the newer run's steps.
        except ValueError as error:
            if folder == candidates[0]:
                raise ValueError(f"No checkpoint in {source} is intact. {error}") from None
            warnings.warn(f"Going back to an older checkpoint. {error}", stacklevel=2)
    return None


class VerifiedFiles:
    """Remembers which files passed their checksum, so that each is read once until it changes."""

    def __init__(self) -> None:
        self._files: set[tuple[int, ...]] = set()

    def add(self, folder: Path, checksums: Mapping[str, int]) -> None:
        self._files |= {_identity(folder, *item) for item in checksums.items()}

    def is_intact(self, folder: Path, checksums: Mapping[str, int] | None = None) -> bool:
        """Whether the files in `checksums` are undamaged. None checks the full checkpoint."""
        try:
            listed = read_index(folder)["checksums"] if checksums is None else checksums
            unverified = {
                name: checksum
                for name, checksum in listed.items()
                if _identity(folder, name, checksum) not in self._files
            }
            verify(folder, unverified)
        except NewerFormat:
            raise  # Otherwise this checkpoint would be pruned as damaged.
        except (ValueError, FileNotFoundError):
            return False
        self.add(folder, unverified)
        return True


def write_start(directory: Path, callbacks: dict[str, Any] | None) -> None:
    """Store the callbacks' initial states, for a resume that comes before the first checkpoint.

    With no states, the file is deleted.
    """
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
    """The folder name for the next checkpoint. Also deletes leftovers of interrupted work."""
    for leftover in directory.glob(".*-step-*.tmp"):
        shutil.rmtree(leftover, ignore_errors=True)
    number = 1 + max(map(_number, list_checkpoints(directory)), default=0)
    return f"{number:06d}-step-{steps}"


def _identity(folder: Path, name: str, checksum: int) -> tuple[int, ...]:
    """A key that changes when the file does. Hard links to one file share it."""
    status = file_in(folder, name).stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, checksum


def _number(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[0])
