"""Writes an incident's folder, and reads it back."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from pystate._common.archive import read_archive, verify, write_archive
from pystate._common.files import new_folder, write_text
from pystate._common.model_index import ModelIndex
from pystate._common.text import dtype_name
from pystate._common.version import __version__
from pystate.monitor._incidents.incident import Incident
from pystate.monitor._incidents.index import FORMAT_VERSION, INCIDENT_FIELDS, INDEX, read_index
from pystate.monitor._incidents.report import REPORT, render
from pystate.monitor._incidents.weights import Weights, write_weights
from pystate.monitor._live.curves import Curves
from pystate.monitor._live.recording import RecordedCall, renamed, to_stored_fields
from pystate.monitor._live.relocation import as_placed_by, weights_by_device
from pystate.monitor._live.step_scans import Range, StepRanges
from pystate.monitor._replay.lockstep import Lockstep
from pystate.monitor._replay.optimizer import Update
from pystate.monitor._stacks.layout import StackLayout


@dataclass
class IncidentData:
    """What is saved beside an incident's fields, and what the ranks need in order to save it."""

    recordings: Sequence[RecordedCall] = ()
    batch: tuple[Any, Any] | None = None
    update: Update | None = None
    weights: Weights | None = None
    history: Iterable[StepRanges] = ()
    curves: Curves = field(default_factory=Curves)
    was_sampled: bool = True
    layout: StackLayout = field(default_factory=lambda: StackLayout([], None))
    lockstep: Lockstep | None = None


def save_incident(
    incident: Incident, incident_data: IncidentData, model_index: ModelIndex, out: Path
) -> Incident:
    """Write a new folder inside `out` atomically, and return the incident with its `path` set."""
    plain_name = model_index.plain_name
    curves = incident_data.curves.as_data()
    content = {
        "step": {
            "recordings": [
                to_stored_fields(renamed(_without_function(call), plain_name))
                for call in incident_data.recordings
            ],
            "batch": incident_data.batch,
            "update": incident_data.update,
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
    prefix = incident.kind if incident.is_finite else "step"
    with new_folder(out, f"{prefix}-{incident.step:06d}-rank-{incident.rank}") as folder:
        checksums: dict[str, int] = {}
        frozen_digest = None
        if incident_data.weights is not None:
            checksums, frozen_digest = write_weights(incident_data.weights, folder.path)
        for name, value in content.items():
            checksums |= write_archive(
                folder.path, name, value, keeps_sparse=True, keeps_devices=True
            )
        index = {
            "format_version": FORMAT_VERSION,
            "written_by": {"pystate": __version__, "torch": torch.__version__},
            **{name: getattr(incident, name) for name in INCIDENT_FIELDS},
            "devices": weights_by_device(model_index),
            "checksums": checksums,
            "frozen_digest": frozen_digest,
        }
        (folder.path / INDEX).write_text(json.dumps(index, indent=1) + "\n")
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
        >>> incident.replay(torch.nn.Linear(2, 1)).headline  # This loads the saved weights.
        'Step 0: overflow in aten.addmm.default, in the model.'
    """
    folder = Path(path).absolute()
    folder = folder.parent if folder.name == INDEX else folder
    index = read_index(folder)
    verify(folder, index["checksums"])
    return Incident(**{name: index[name] for name in INCIDENT_FIELDS}, path=folder)


def _ranges_to_rows(ranges: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: [*span[:3], dtype_name(span.dtype)] for name, span in ranges.items()}


def _rows_to_ranges(rows: dict[str, list[Any]]) -> dict[str, Range]:
    return {name: Range._make([*row[:3], getattr(torch, row[3])]) for name, row in rows.items()}


def _without_function(call: RecordedCall) -> RecordedCall:
    args, kwargs = as_placed_by(call.function, (call.args, call.kwargs))
    return replace(call, function=None, args=args, kwargs=kwargs)
