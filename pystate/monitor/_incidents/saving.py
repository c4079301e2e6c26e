"""Incidents on disk. docs/watch.md describes the format."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pystate._common.anatomy import Anatomy
from pystate._common.archive import Unsaved, read_archive, verify, write_archive
from pystate._common.files import new_folder, write_text
from pystate._common.formats import parsing, read_versioned
from pystate._common.nested import leaves
from pystate._common.text import dtype_name
from pystate._common.version import __version__
from pystate.monitor._incidents.incident import Incident, with_finding, with_note
from pystate.monitor._incidents.report import REPORT, render
from pystate.monitor._live.damage import Damage
from pystate.monitor._live.recording import Recording, copy_batch
from pystate.monitor._live.step_scans import Range, StepRanges
from pystate.monitor._replay.optimizer import Update, replay_update
from pystate.monitor._replay.step import replay_step

FORMAT_VERSION = 1
_INDEX = "incident.json"
_NONE = type(None)
_TYPES: dict[str, Any] = {
    **dict.fromkeys(["step", "rank"], int),
    **dict.fromkeys(["phase", "verdict"], str),
    **dict.fromkeys(["module", "op", "file", "kind"], (str, _NONE)),
    **{"line": (int, _NONE), "rows": (list, _NONE), "damage": list, "details": dict},
}


@dataclass
class Evidence:
    recordings: Sequence[Recording] = ()
    update: Update | None = None
    weights: dict[str, Tensor] | None = None
    history: Iterable[StepRanges] = ()


def save_incident(incident: Incident, evidence: Evidence, anatomy: Anatomy, out: Path) -> Incident:
    plain = anatomy.plain_name
    content = {
        "step": {
            "recordings": [
                _renamed(replace(one, function=None), plain) for one in evidence.recordings
            ],
            "update": evidence.update,
            "poisoned": [plain(name) for target, name in incident.damage if target == "buffer"],
        },
        "history": [
            {"step": one.step, "outputs": _rows(one.outputs), "gradients": _rows(one.gradients)}
            for one in evidence.history
        ],
    }
    if evidence.weights is not None:
        content["weights"] = {plain(name): one.detach() for name, one in evidence.weights.items()}
    with new_folder(out, f"step-{incident.step:06d}-rank-{incident.rank}") as folder:
        checksums: dict[str, int] = {}
        for name, value in content.items():
            checksums |= write_archive(folder.path, name, value)
        index = {
            "format_version": FORMAT_VERSION,
            "written_by": {"pystate": __version__, "torch": torch.__version__},
            **{name: getattr(incident, name) for name in _TYPES},
            "checksums": checksums,
        }
        (folder.path / _INDEX).write_text(json.dumps(index, indent=1) + "\n")
        (folder.path / REPORT).write_text(render(incident, list(evidence.history)), "utf-8")
    return replace(incident, path=folder.path)


def rebuild_report(path: str | os.PathLike[str]) -> Path:
    incident = load_incident(path)
    assert incident.path is not None
    history = [
        StepRanges(one["step"], _ranges(one["outputs"]), _ranges(one["gradients"]))
        for one in read_archive(incident.path, "history", _read_index(incident.path)["checksums"])
    ]
    write_text(incident.path / REPORT, render(incident, history))
    return incident.path / REPORT


def load_incident(path: str | os.PathLike[str]) -> Incident:
    """Read the folder of an incident. Nothing in it can run code."""
    folder = Path(path).absolute()
    folder = folder.parent if folder.name == _INDEX else folder
    index = _read_index(folder)
    verify(folder, index["checksums"])
    incident = Incident(**{name: index[name] for name in _TYPES})
    return replace(incident, damage=list(map(Damage._make, incident.damage)), path=folder)


def replay_saved(
    incident: Incident,
    model: nn.Module,
    step: Callable[..., Any] | None,
    optimizer: Optimizer | None,
) -> Incident:
    if incident.path is None:
        raise ValueError("This incident was not saved, so there is nothing to replay it from.")
    checksums = _read_index(incident.path)["checksums"]
    saved, anatomy = read_archive(incident.path, "step", checksums), Anatomy(model)
    device = min(anatomy.devices(), key=str, default=torch.device("cpu"))
    details = {k: v for k, v in incident.details.items() if k in ("live", "parameter", "ranks")}
    blank = replace(incident, op=None, file=None, line=None, kind=None, rows=None, details=details)

    if saved["update"] is not None:
        if optimizer is None:
            raise ValueError(
                "This fault arose in the optimizer. Pass one of its class: optimizer=."
            )
        update = Update(**copy_batch(saved["update"], device))
        return with_finding(blank, replay_update(anatomy, optimizer, update))

    names = [*anatomy.names.values(), *anatomy.buffers()]
    own_name = {anatomy.plain_name(name): name for name in reversed(names)}
    recordings = [
        _revive(_renamed(Recording(**one), lambda n: own_name.get(n, n)), model, step, device)
        for one in saved["recordings"]
    ]
    if step is not None and all(one.module is not None for one in recordings):
        blank = with_note(blank, "step was not used: without run(), only the model's call is kept.")
    if "weights.json" in checksums:
        _load_weights(anatomy, read_archive(incident.path, "weights", checksums))
    else:
        blank = with_note(blank, "The weights were not saved, so the model's own were used.")
    damage = [one for one in incident.damage if one.target != "buffer"]
    damage += [Damage("buffer", own_name.get(name, name)) for name in saved["poisoned"]]
    extra = [p for group in (optimizer.param_groups if optimizer else ()) for p in group["params"]]
    finding = replay_step(anatomy, recordings, damage, extra)
    if finding.origin is None and incident.phase == "input":
        blank = replace(blank, details=incident.details)
    return with_finding(blank, finding)


def _read_index(folder: Path) -> dict[str, Any]:
    file = folder / _INDEX
    if not file.is_file():
        raise FileNotFoundError(
            f"{folder} is no incident: it has no {_INDEX}. Name one step-* folder."
        )
    with parsing(file):
        index = read_versioned(file, FORMAT_VERSION)
        for name, kind in (_TYPES | {"checksums": dict}).items():
            if not isinstance(index[name], kind):
                raise TypeError(f"{name} is {index[name]!r:.40}")
        list(map(Damage._make, index["damage"]))
    return index


def _rows(ranges: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: [*one[:3], dtype_name(one.dtype)] for name, one in ranges.items()}


def _ranges(rows: dict[str, list[Any]]) -> dict[str, Range]:
    return {name: Range._make([*row[:3], getattr(torch, row[3])]) for name, row in rows.items()}


def _renamed(recording: Recording, rename: Callable[[str], str]) -> Recording:
    return replace(
        recording,
        module=recording.module and rename(recording.module),
        buffers={rename(name): buffer for name, buffer in recording.buffers.items()},
        in_eval=list(map(rename, recording.in_eval)),
    )


def _revive(
    recording: Recording, model: nn.Module, step: Callable[..., Any] | None, device: torch.device
) -> Recording:
    for _, leaf in leaves((recording.args, recording.kwargs)):
        if isinstance(leaf, Unsaved):
            raise ValueError(
                f"The batch held a {leaf.type_name}, which could not be saved without pickle. To "
                "be replayed later, a batch must consist of tensors, arrays, numbers and text."
            )
    if recording.module is None and step is None:
        raise ValueError("This fault arose under run(). Pass the same step function: step=.")
    try:
        function = step if recording.module is None else model.get_submodule(recording.module)
    except AttributeError:
        raise ValueError(
            f"This model has no module {recording.module!r}, as the saved one had."
        ) from None
    args, kwargs = copy_batch((recording.args, recording.kwargs), device)
    return replace(recording, function=function, args=args, kwargs=kwargs)


def _load_weights(anatomy: Anatomy, weights: dict[str, Tensor]) -> None:
    own = {anatomy.plain_name(name): one for name, one in anatomy.parameters().items()}
    for name in {*own, *weights}:
        ours, theirs = (
            f"{one[name].dtype} {list(one[name].shape)}" if name in one else "absent"
            for one in (own, weights)
        )
        if ours != theirs:
            raise ValueError(f"{name} is {ours} in this model, but {theirs} in the incident's.")
    with torch.no_grad():
        for name, parameter in own.items():
            parameter.copy_(weights[name])
