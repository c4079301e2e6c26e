"""Writes an incident's folder, and reads it back."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from pystate._common.archive import read_archive, verify, write_archive
from pystate._common.files import write_text
from pystate._common.model_index import ModelIndex
from pystate._common.text import dtype_name
from pystate._common.version import __version__
from pystate.monitor._incidents.folders import new_private_folder
from pystate.monitor._incidents.incident import Incident
from pystate.monitor._incidents.index import FORMAT_VERSION, INCIDENT_FIELDS, INDEX, read_index
from pystate.monitor._incidents.report import REPORT, render
from pystate.monitor._incidents.stored_names import to_stored
from pystate.monitor._incidents.weights import Weights, write_weights
from pystate.monitor._records.recording import RecordedCall, renamed
from pystate.monitor._records.relocation import as_placed_by, weights_by_device
from pystate.monitor._records.scans import Range, StepRanges
from pystate.monitor._replay.explain import SpikeFacts
from pystate.monitor._replay.optimizer import Update

# The file holds these fields of an incident among its details.
_IN_DETAILS = "cannot_skip", "cannot_go_on", "first_rank"


@dataclass
class IncidentData:
    """What is saved beside an incident's fields."""

    recordings: Sequence[RecordedCall] = ()
    batch: tuple[Any, Any] | None = None
    update: Update | None = None
    previous: Sequence[RecordedCall] = ()
    """For a spike, the calls of the step before it."""
    spike: SpikeFacts | None = None
    weights: Weights | None = None
    history: Sequence[StepRanges] = ()
    curves: dict[str, Any] | None = None

    @classmethod
    def of(cls, recordings: Sequence[RecordedCall]) -> "IncidentData":
        """The batch is that of the last call, until a replay knows better."""
        return cls(recordings, (recordings[-1].args, recordings[-1].kwargs) if recordings else None)


def save_incident(
    incident: Incident, incident_data: IncidentData, model_index: ModelIndex, out: Path
) -> Incident:
    """Write a new folder inside `out` atomically, and return the incident with its `path` set."""
    plain_name = model_index.plain_name
    curves = incident_data.curves

    def stored(calls: Sequence[RecordedCall]) -> list[Any]:
        return [to_stored(renamed(_without_function(call), plain_name)) for call in calls]

    content = {
        "step": {
            "recordings": stored(incident_data.recordings),
            "previous": stored(incident_data.previous),
            "spike": to_stored(incident_data.spike),
            "batch": incident_data.batch,
            "update": to_stored(incident_data.update),
            "poisoned": [
                plain_name(name) for target, name in incident.damage if target == "buffer"
            ],
        },
        "history": [
            {
                "step": sample.step,
                "outputs": _ranges_to_rows(sample.outputs),
                "gradients": _ranges_to_rows(sample.gradients),
            }
            for sample in incident_data.history
        ],
        "curves": curves,
    }
    prefix = incident.kind if incident.is_finite else incident.details.get("occasion", "step")
    with new_private_folder(out, f"{prefix}-{incident.step:06d}-rank-{incident.rank}") as folder:
        checksums: dict[str, int] = {}
        frozen_digest = None
        if incident_data.weights is not None:
            checksums, frozen_digest = write_weights(incident_data.weights, folder.path)
        for name, value in content.items():
            checksums |= write_archive(folder.path, name, value, keeps_devices=True)
        index = {
            "format_version": FORMAT_VERSION,
            "written_by": {"pystate": __version__, "torch": torch.__version__},
            **{name: getattr(incident, name) for name in INCIDENT_FIELDS},
            "details": incident.details | {name: getattr(incident, name) for name in _IN_DETAILS},
            "devices": weights_by_device(model_index),
            "checksums": checksums,
            "frozen_digest": frozen_digest,
        }
        (folder.path / INDEX).write_text(json.dumps(index, indent=1) + "\n")
        if stacks := incident.details.get("stacks"):
            (folder.path / "stacks.txt").write_text(stacks, "utf-8", "backslashreplace")
        page = render(incident, list(incident_data.history), curves)
        (folder.path / REPORT).write_text(page, "utf-8")
    return replace(incident, path=folder.path)


def rebuild_report(path: str | os.PathLike[str]) -> Path:
    """Write the HTML page of a saved incident again, and return the page's path."""
    incident = load_incident(path)
    assert incident.path is not None
    checksums = read_index(incident.path)["checksums"]
    history = [
        StepRanges(
            sample["step"], _rows_to_ranges(sample["outputs"]), _rows_to_ranges(sample["gradients"])
        )
        for sample in read_archive(incident.path, "history", checksums)
    ]
    has_curves = "curves.json" in checksums  # Format 1 has none.
    curves = read_archive(incident.path, "curves", checksums) if has_curves else None
    write_text(incident.path / REPORT, render(incident, history, curves))
    return incident.path / REPORT


def load_incident(path: str | os.PathLike[str]) -> Incident:
    """Load an incident, a spike or a capture that `watch` has saved.

    The folder holds no pickles, so loading it cannot run code. The batch and the weights are loaded
    later, by `Incident.batch` and `Incident.replay`.

    Args:
        path: The incident's folder, such as "incidents/step-000007-rank-0", or the incident.json
            in it.

    Returns:
        The `Incident`.

    Raises:
        FileNotFoundError: The folder has no incident.json.
        ValueError: A file is damaged, or has a newer format than this release can read.

    Example:
        >>> import torch
        >>> import pystate
        >>> model = torch.nn.Linear(2, 1)
        >>> _ = torch.nn.init.constant_(model.weight, 1e30)
        >>> try:
        ...     with pystate.watch(model, out="incidents"):
        ...         output = model(torch.full((1, 2), 1e30))
        ... except pystate.NonFiniteError:
        ...     pass
        >>> incident = pystate.load_incident("incidents/step-000000-rank-0")
        >>> incident.batch
        tensor([[1.0000e+30, 1.0000e+30]])
        >>> incident.replay(torch.nn.Linear(2, 1)).headline  # This runs on the saved weights.
        'Step 0: overflow in aten.addmm.default, in the model.'
    """
    folder = Path(path).expanduser().absolute()
    folder = folder.parent if folder.name == INDEX else folder
    index = read_index(folder)
    verify(folder, index["checksums"])
    fields = {name: index[name] for name in INCIDENT_FIELDS}
    fields |= {name: index["details"].pop(name) for name in _IN_DETAILS if name in index["details"]}
    return Incident(**fields, path=folder)


def _ranges_to_rows(ranges: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: [*span[:3], dtype_name(span.dtype)] for name, span in ranges.items()}


def _rows_to_ranges(rows: dict[str, list[Any]]) -> dict[str, Range]:
    return {name: Range._make([*row[:3], getattr(torch, row[3])]) for name, row in rows.items()}


def _without_function(call: RecordedCall) -> RecordedCall:
    args, kwargs = as_placed_by(call.function, (call.args, call.kwargs))
    return replace(call, function=None, args=args, kwargs=kwargs)
