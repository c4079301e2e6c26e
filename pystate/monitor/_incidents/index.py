"""An incident's index file, as plain data. docs/watch.md describes the format."""

from pathlib import Path
from typing import Any

from pystate._common.formats import parsing, read_versioned
from pystate.monitor._live.damage import Damage
from pystate.monitor._replay.optimizer import without_values

FORMAT_VERSION = 2
INDEX = "incident.json"
_NONE = type(None)
FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys(["step", "rank"], int),
    **dict.fromkeys(["phase", "verdict"], str),
    **dict.fromkeys(["module", "op", "file", "kind"], (str, _NONE)),
    **{"line": (int, _NONE), "rows": (list, _NONE), "damage": list, "details": dict},
}


def read_index(folder: Path) -> dict[str, Any]:
    file = folder / INDEX
    if not file.is_file():
        raise FileNotFoundError(
            f"{folder} is no incident: it has no {INDEX}. Name one step-* or spike-* folder."
        )
    with parsing(file):
        index = read_versioned(file, FORMAT_VERSION)
        for name, kind in (FIELD_TYPES | {"checksums": dict}).items():
            if not isinstance(index[name], kind):
                raise TypeError(f"{name} is {index[name]!r:.40}")
        list(map(Damage._make, index["damage"]))
        if index["format_version"] == 1:
            _upgrade(index)
    return index


def _upgrade(index: dict[str, Any]) -> None:
    details = index["details"]
    details["versions"] = index.get("written_by", {})
    if index["phase"] == "optimizer":  # Its operands were the replay's stand-ins.
        details |= {"operands": [], "result": without_values(details.get("result"))}
