"""Reads the JSON index that every stored format has, and checks its version, which starts at 1."""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from pystate._common.fields import WrongField, read_fields

MALFORMED = (
    AttributeError,
    EOFError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)
"""The exceptions that parsing malformed content can raise."""


class NewerFormat(ValueError, NotImplementedError):
    """The file was written by a later version of pystate."""


class _Versioned(TypedDict):
    format_version: int


def read_versioned(file: Path, newest: int) -> dict[str, Any]:
    """Load an index whose version is at most `newest`. Call this under `parsing`."""
    index: dict[str, Any] = json.loads(file.read_bytes())
    version = read_fields(_Versioned, index)["format_version"]
    if version > newest:
        raise NewerFormat(
            f"{file} has the format version {version}, but this pystate reads up to {newest}. "
            "Upgrade pystate to read it."
        )
    if version not in range(1, newest + 1):
        raise WrongField(f"format_version is {version}, but must be 1 or more")
    return index


@contextmanager
def parsing(file: Path, advice: str = "") -> Iterator[None]:
    """Turn any error from malformed content into a ValueError that names the file."""
    try:
        yield
    except NewerFormat:
        raise
    except MALFORMED as error:
        raise ValueError(f"{describe_damaged(file, error)} {advice}".strip()) from None


def describe_damaged(file: Path, error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"{file} is damaged: it is nested too deeply to be read."
    if isinstance(error, WrongField):
        return f"{file} is damaged: {error}."
    return f"{file} is damaged, or not what its name says: {error!r}."
