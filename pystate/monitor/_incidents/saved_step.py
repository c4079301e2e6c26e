"""Loads the step that is saved in an incident's folder, and replays it on the user's model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from pystate._common.archive import Unsaved, read_archive
from pystate._common.model_index import ModelIndex
from pystate._common.nested import leaves
from pystate.monitor._incidents.index import read_index
from pystate.monitor._incidents.stored_names import from_stored
from pystate.monitor._incidents.weights import load_weights, with_saved_weights
from pystate.monitor._records.damage import Damage
from pystate.monitor._records.recording import RecordedCall, renamed
from pystate.monitor._records.relocation import Relocation
from pystate.monitor._replay.cuda_autocast import cuda_autocast_on_cpu
from pystate.monitor._replay.explain import Explanation, SpikeFacts, explain
from pystate.monitor._replay.optimizer import Update, replay_update
from pystate.monitor._replay.result import ReplayResult
from pystate.monitor._replay.step import replay_step
from pystate.monitor._tape.portable import from_data

_NO_CALL = "the incident holds no call of the model."


class SavedReplay(NamedTuple):
    """The result of replaying a saved step, with notes for the report."""

    result: ReplayResult
    notes: list[str]
    other_weights: str | None = None
    """A warning for the report, if the model's weights are not known to be the incident's."""
    other_device: str | None = None
    """A phrase such as "on cpu, but the step ran on cuda", if the kind of device differs."""


def read_step(folder: Path, relocation: Relocation | None = None) -> dict[str, Any]:
    place = None if relocation is None else relocation.device
    saved: dict[str, Any] = read_archive(folder, "step", read_index(folder)["checksums"], place)
    if "batch" not in saved:  # Format 1 does not say in which call the fault arose.
        calls = [(call["args"], call["kwargs"]) for call in saved["recordings"]]
        saved["batch"] = calls[-1] if calls else None
    return saved


def replay_saved(
    folder: Path,
    damage: list[Damage],
    model: nn.Module,
    step: Callable[..., Any] | None,
    optimizer: Optimizer | None,
) -> SavedReplay:
    model_index = ModelIndex(model, hides_parallel=True)
    relocation = Relocation(read_index(folder).get("devices"), model_index)
    saved = read_step(folder, relocation)
    if saved["update"] is not None:
        if optimizer is None:
            raise ValueError(
                "This fault arose in the optimizer. Pass one of its class: optimizer=."
            )
        update = from_stored(Update, relocation.from_cpu(saved["update"]))
        result = replay_update(model_index, optimizer, update)
        return SavedReplay(result, [], None, relocation.describe_change())

    wrapped_names = _wrapped_names(model_index)
    recordings = _recordings_in(saved["recordings"], model_index, step, relocation)
    notes = []
    if step is not None and all(call.function is not step for call in recordings):
        notes.append("step was not used: the incident holds no call of a step function.")
    if not recordings:
        return SavedReplay(ReplayResult(failure=_NO_CALL), notes)
    damage = [entry for entry in damage if entry.target != "buffer"]
    damage += [Damage("buffer", wrapped_names.get(name, name)) for name in saved["poisoned"]]
    groups = optimizer.param_groups if optimizer else ()
    parameters = [parameter for group in groups for parameter in group["params"]]
    with _as_saved(model_index, folder, relocation) as other_weights:
        result = replay_step(model_index, recordings, damage, parameters)
    return SavedReplay(result, notes, other_weights, relocation.describe_change())


def explain_saved(
    folder: Path, model: nn.Module, healthy_row: float | None
) -> tuple[Explanation, str | None, str | None]:
    """Rerun a saved spike or capture. The other results are as the last two of `SavedReplay`."""
    model_index = ModelIndex(model, hides_parallel=True)
    relocation = Relocation(read_index(folder).get("devices"), model_index)
    saved = read_step(folder, relocation)
    calls = _recordings_in(saved["recordings"], model_index, None, relocation)
    previous = _recordings_in(saved.get("previous", ()), model_index, None, relocation)
    facts = from_stored(SpikeFacts, saved["spike"]) if saved.get("spike") else SpikeFacts()
    with _as_saved(model_index, folder, relocation) as other_weights:
        if other_weights or relocation.changed_types:
            facts.is_repeatable = False
        explanation = explain(model_index, calls, previous, facts, healthy_row=healthy_row)
    return explanation, other_weights, relocation.describe_change()


def load_saved_state(folder: Path, model: nn.Module) -> None:
    """Give the model the weights, and the buffers that the step's first call began with."""
    model_index = ModelIndex(model, hides_parallel=True)
    calls = read_step(folder)["recordings"]
    load_weights(model_index, folder, read_index(folder)["checksums"])
    saved = from_stored(RecordedCall, calls[0]).buffers if calls else {}
    for name, buffer in model_index.buffers().items():
        values = saved.get(model_index.plain_name(name))
        if isinstance(values, Tensor) and values.shape == buffer.shape:
            buffer.data.copy_(values)


@contextmanager
def _as_saved(
    model_index: ModelIndex, folder: Path, relocation: Relocation
) -> Iterator[str | None]:
    """Do what `with_saved_weights` does, and keep CUDA's autocast if the step has left CUDA."""
    has_left_cuda = ("cuda", "cpu") in relocation.changed_types
    with (
        with_saved_weights(model_index, folder, read_index(folder)["checksums"]) as other_weights,
        cuda_autocast_on_cpu() if has_left_cuda else nullcontext(),
    ):
        yield other_weights


def _wrapped_names(model_index: ModelIndex) -> dict[str, str]:
    """Map the names that an incident stores, which lack wrapper prefixes, to this model's names."""
    names = [*model_index.names.values(), *model_index.buffers()]
    return {model_index.plain_name(name): name for name in reversed(names)}


def _recordings_in(
    stored_calls: Iterable[Any],
    model_index: ModelIndex,
    step: Callable[..., Any] | None,
    relocation: Relocation,
) -> list[RecordedCall]:
    wrapped_names = _wrapped_names(model_index)
    recordings = []
    for fields in stored_calls:
        recording = renamed(
            from_stored(RecordedCall, fields), lambda name: wrapped_names.get(name, name)
        )
        recording.autocast = relocation.autocast(recording.autocast)
        if recording.devices is not None:
            recording.random, recording.devices = relocation.random(
                recording.random, recording.devices
            )
        recordings.append(_bind_call(recording, model_index, step, relocation))
    return recordings


def _bind_call(
    recording: RecordedCall,
    model_index: ModelIndex,
    step: Callable[..., Any] | None,
    relocation: Relocation,
) -> RecordedCall:
    """Give a saved call its function (a saved tape, `step` or a module) and its devices."""
    takes_step = recording.module is None and not recording.is_whole_step
    if isinstance(recording.tape, dict) and not (takes_step and step is not None):
        return replace(recording, function=from_data(recording.tape, model_index, relocation))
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
    args, kwargs = relocation.from_cpu((recording.args, recording.kwargs))
    return replace(recording, function=function, args=args, kwargs=kwargs)
