"""Replays the step that an incident's folder holds."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from pystate._common.archive import Unsaved, read_archive
from pystate._common.model_index import ModelIndex
from pystate._common.nested import leaves
from pystate.monitor._incidents.index import read_index
from pystate.monitor._incidents.weights import with_saved_weights
from pystate.monitor._live.copies import copy_batch
from pystate.monitor._live.damage import Damage
from pystate.monitor._live.recording import RecordedCall, from_stored_fields, renamed
from pystate.monitor._replay.optimizer import Update, replay_update
from pystate.monitor._replay.rerun import Rerun, rerun
from pystate.monitor._replay.result import ReplayResult
from pystate.monitor._replay.step import replay_step
from pystate.monitor._tape.portable import from_data

_NO_CALL = "the incident holds no call of the model."


class SavedReplay(NamedTuple):
    finding: ReplayResult
    notes: list[str]
    other_weights: str | None = None
    """A sentence, if the weights are not known to be the incident's."""


def read_step(folder: Path) -> dict[str, Any]:
    saved: dict[str, Any] = read_archive(folder, "step", read_index(folder)["checksums"])
    if "batch" not in saved:  # Format 1 does not say in which call the fault arose.
        calls = [(one["args"], one["kwargs"]) for one in saved["recordings"]]
        saved["batch"] = calls[-1] if calls else None
    return saved


def replay_saved(
    folder: Path,
    damage: list[Damage],
    model: nn.Module,
    step: Callable[..., Any] | None,
    optimizer: Optimizer | None,
) -> SavedReplay:
    saved, model_index = read_step(folder), ModelIndex(model, hides_parallel=True)
    if saved["update"] is not None:
        if optimizer is None:
            raise ValueError(
                "This fault arose in the optimizer. Pass one of its class: optimizer=."
            )
        update = Update(**copy_batch(saved["update"], _device_of(model_index)))
        return SavedReplay(replay_update(model_index, optimizer, update), [])

    own_name, recordings = _own_names(model_index), _recordings_in(saved, model_index, step)
    notes = []
    if step is not None and all(one.function is not step for one in recordings):
        notes.append("step was not used: the incident holds no call of a step function.")
    if not recordings:
        return SavedReplay(ReplayResult(failure=_NO_CALL), notes)
    damage = [one for one in damage if one.target != "buffer"]
    damage += [Damage("buffer", own_name.get(name, name)) for name in saved["poisoned"]]
    extra = [p for group in (optimizer.param_groups if optimizer else ()) for p in group["params"]]
    with with_saved_weights(model_index, folder, read_index(folder)["checksums"]) as other_weights:
        return SavedReplay(
            replay_step(model_index, recordings, damage, extra), notes, other_weights
        )


def rerun_saved(folder: Path, model: nn.Module) -> tuple[Rerun, str | None]:
    """For a step in which all is finite. The sentence is that of `SavedReplay.other_weights`."""
    model_index = ModelIndex(model, hides_parallel=True)
    recordings = _recordings_in(read_step(folder), model_index, None)
    with with_saved_weights(model_index, folder, read_index(folder)["checksums"]) as other_weights:
        return rerun(model_index, recordings) if recordings else Rerun(_NO_CALL), other_weights


def _device_of(model_index: ModelIndex) -> torch.device:
    return min(model_index.devices(), key=str, default=torch.device("cpu"))


def _own_names(model_index: ModelIndex) -> dict[str, str]:
    """By the names without any wrapper's, which are those that an incident holds."""
    names = [*model_index.names.values(), *model_index.buffers()]
    return {model_index.plain_name(name): name for name in reversed(names)}


def _recordings_in(
    saved: dict[str, Any], model_index: ModelIndex, step: Callable[..., Any] | None
) -> list[RecordedCall]:
    own_name, device = _own_names(model_index), _device_of(model_index)
    return [
        _revive(
            renamed(from_stored_fields(one), lambda n: own_name.get(n, n)),
            model_index,
            step,
            device,
        )
        for one in saved["recordings"]
    ]


def _revive(
    recording: RecordedCall,
    model_index: ModelIndex,
    step: Callable[..., Any] | None,
    device: torch.device,
) -> RecordedCall:
    takes_step = recording.module is None and not recording.is_whole_step
    if isinstance(recording.tape, dict) and not (takes_step and step is not None):
        return replace(recording, function=from_data(recording.tape, model_index, device))
    for _, leaf in leaves((recording.args, recording.kwargs)):
        if isinstance(leaf, Unsaved):
            raise ValueError(
                f"The batch held a {leaf.type_name}, which could not be saved without pickle. To "
                "be replayed later, a batch must consist of tensors, arrays, numbers and text."
            )
    if recording.module is None and step is None:
        why = f" It could not be saved, because it {recording.tape}." if recording.tape else ""
        raise ValueError(f"This fault arose under run().{why} Pass the same step function: step=.")
    modules = {name: module for module, name in reversed(model_index.names.items())}
    if recording.module is not None and recording.module not in modules:
        raise ValueError(f"This model has no module {recording.module!r}, as the saved one had.")
    function = step if recording.module is None else modules[recording.module]
    args, kwargs = copy_batch((recording.args, recording.kwargs), device)
    return replace(recording, function=function, args=args, kwargs=kwargs)
