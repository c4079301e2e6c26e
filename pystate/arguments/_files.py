"""Reads config files in any Unicode encoding, within limits. Bad content raises a ValueError."""

import json
import os
import re
from collections.abc import Hashable, Iterable
from typing import Any

from pystate.arguments._words import Word

MAX_BYTES = 16 << 20
MAX_LEVELS = 100
TOO_DEEP = f"it is nested more than {MAX_LEVELS} levels deep."


def read_text(path: str | os.PathLike[str]) -> str:
    with open(os.fspath(path), "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError("it is larger than 16 MB, the limit for a config file.")
    encoding = json.detect_encoding(data)  # This uses the byte order mark or the zero bytes.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {encoding.upper()}. Save it as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text).lstrip("\ufeff")


def load_json(text: str) -> Any:
    """Parse JSON, keeping each float as the `Word` that was typed. An empty file gives None."""
    if not text.strip():
        return None
    try:
        value = json.loads(text, parse_float=Word, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        line = text.split("\n")[error.lineno - 1][max(0, error.colno - 40) :][:80].strip()
        raise ValueError(
            f"line {error.lineno}, column {error.colno} is not JSON ({error.msg}): {line!r}. JSON "
            "has straight double quotes, no comments, and no comma before a closing bracket."
        ) from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    _check_depth(value)
    return value


def first_repeat(keys: Iterable[Hashable]) -> int | None:
    """Return the index of the first key that has occurred before, or None."""
    seen = set()
    for index, key in enumerate(keys):
        if key in seen:
            return index
        seen.add(key)
    return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if (index := first_repeat(key for key, _ in pairs)) is not None:
        raise ValueError(f"{pairs[index][0]!r} is given twice. Remove one.")
    return dict(pairs)


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_LEVELS + 1):
        containers = [
            item.values() if type(item) is dict else item
            for item in level
            if type(item) in (list, dict)
        ]
        if not containers:
            return
        level = [child for container in containers for child in container]
    raise ValueError(TOO_DEEP)
