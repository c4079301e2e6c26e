"""Replays the step that an incident's folder holds."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pystate._common.anatomy import Anatomy
from pystate._common.archive import Unsaved, read_archive
from pystate._common.nested import leaves
from pystate.monitor._incidents.index import read_index
from pystate.monitor._live.copies import copy_batch
from pystate.monitor._live.damage import Damage
from pystate.monitor._live.recording import Recording, renamed
from pystate.monitor._replay.optimizer import Update, replay_update
from pystate.monitor._replay.step import Finding, replay_step


def replay_saved(
    folder: Path,
    damage: list[Damage],
    model: nn.Module,
    step: Callable[..., Any] | None,
    optimizer: Optimizer | None,
) -> tuple[Finding, list[str]]:
    """What the replay finds, and notes on how it differed from the step that was saved."""
    checksums = read_index(folder)["checksums"]
    saved, anatomy = read_archive(folder, "step", checksums), Anatomy(model)
    device = min(anatomy.devices(), key=str, default=torch.device("cpu"))

    if saved["update"] is not None:
        if optimizer is None:
            raise ValueError(
                "This fault arose in the optimizer. Pass one of its class: optimizer=."
            )
        update = Update(**copy_batch(saved["update"], device))
        return replay_update(anatomy, optimizer, update), []

    names = [*anatomy.names.values(), *anatomy.buffers()]
    own_name = {anatomy.plain_name(name): name for name in reversed(names)}
    recordings = [
        _revive(renamed(Recording(**one), lambda n: own_name.get(n, n)), model, step, device)
        for one in saved["recordings"]
    ]
    notes = []
    if step is not None and all(one.module is not None for one in recordings):
        notes.append("step was not used: without run(), only the model's call is kept.")
    if "weights.json" in checksums:
        _load_weights(anatomy, read_archive(folder, "weights", checksums))
    else:
        notes.append("The weights were not saved, so the model's own were used.")
    damage = [one for one in damage if one.target != "buffer"]
    damage += [Damage("buffer", own_name.get(name, name)) for name in saved["poisoned"]]
    extra = [p for group in (optimizer.param_groups if optimizer else ()) for p in group["params"]]
    return replay_step(anatomy, recordings, damage, extra), notes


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
