"""Writes files and folders atomically, so that no reader or crash finds one half written."""

import itertools
import os
import platform
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

_HOST = f"{zlib.crc32(platform.node().encode()):x}"
_SECONDS_UNTIL_STALE = 3600


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds."""
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield draft
        _flush(draft)
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        if error.filename == str(draft):
            error.filename = os.fspath(path)
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def new_folder(parent: Path, name: str, mode: int = 0o777) -> Iterator["FolderDraft"]:
    """Yield a temporary folder, which `publish_folder` renames if the block succeeds."""
    parent.mkdir(parents=True, exist_ok=True)
    draft = FolderDraft(parent / f".{name}.{_HOST}-{os.getpid()}.{uuid.uuid4().hex[:8]}.tmp")
    draft.path.mkdir(mode)
    unfinished = draft.path
    try:
        yield draft
        draft.path = publish_folder(unfinished, name)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def is_abandoned(draft: Path) -> bool:
    """Whether the process that was writing this folder has died. It may run on another host."""
    if writer := re.search(rf"\.{_HOST}-(\d{{1,9}})\.", draft.name):
        try:
            os.getpgid(int(writer[1]))
        except ProcessLookupError:
            return True
    written = max(path.stat().st_mtime for path in (draft, *draft.iterdir()))
    return time.time() - written > _SECONDS_UNTIL_STALE


def publish_folder(draft: Path, name: str) -> Path:
    """Flush a folder to disk, rename it to `name` (or `name-2`, ... if taken), and return it."""
    for path in (*draft.rglob("*"), draft):
        _flush(path)
    for number in itertools.count(1):
        target = draft.with_name(name if number == 1 else f"{name}-{number}")
        try:
            if not target.exists():
                draft.rename(target)
                break
        except OSError:
            if not target.exists():  # Otherwise another process has just taken it.
                raise
    _flush(draft.parent)
    return target


@dataclass
class FolderDraft:
    path: Path
    """The temporary folder inside the `new_folder` block, and the final folder after it."""


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # Some file systems cannot sync a directory.
        with suppress(OSError) if path.is_dir() else nullcontext():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
