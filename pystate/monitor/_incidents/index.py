"""Reads and validates an incident's index file, incident.json. docs/formats.md has the format."""

from pathlib import Path
from typing import Any, TypedDict

from pystate._common.fields import read_fields
from pystate._common.formats import parsing, read_versioned
from pystate.monitor._records.damage import Damage
from pystate.monitor._replay.optimizer import without_values

FORMAT_VERSION = 2
INDEX = "incident.json"


class _Details(TypedDict, total=False):
    """The details whose types are validated. Further keys are allowed, with values of any type."""

    code: str
    model_class: str
    message: str
    summary: str
    stacks: str
    facts: list[str]
    exception: str
    own_line: list[str]
    operands: list[str]
    live: list[str]
    divergence: list[str]
    notes: list[str]
    trail: list[str]
    result: str | None
    other_weights: str | None
    source: str | None
    healthy_row: float | None
    cannot_skip: str | None
    cannot_go_on: bool
    first_rank: int | None
    versions: dict[str, Any]


class _IncidentFields(TypedDict):
    """The fields of `Incident` that are stored."""

    step: int
    rank: int
    phase: str
    verdict: str
    module: str | None
    op: str | None
    file: str | None
    kind: str | None
    line: int | None
    rows: list[int] | None
    damage: list[Damage]
    details: _Details


class _IncidentIndex(_IncidentFields):
    """The content of the index file."""

    written_by: dict[str, str]
    checksums: dict[str, int]


INCIDENT_FIELDS = tuple(_IncidentFields.__annotations__)


def read_index(folder: Path) -> dict[str, Any]:
    file = folder / INDEX
    if not file.is_file():
        raise FileNotFoundError(
            f"{folder} is no incident: it has no {INDEX}. Name one of the *-rank-* folders."
        )
    with parsing(file):
        index: dict[str, Any] = dict(
            read_fields(_IncidentIndex, read_versioned(file, FORMAT_VERSION))
        )
        if index["format_version"] == 1:
            _upgrade_format_1(index)
    return index


def _upgrade_format_1(index: dict[str, Any]) -> None:
    details = index["details"]
    details["versions"] = index["written_by"]
    if index["phase"] == "optimizer":  # Format 1 stored scratch values, not measured ones.
        details |= {"operands": [], "result": without_values(details.get("result"))}
