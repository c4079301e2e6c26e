"""Decides whether an exception is a crash in a step, and turns it into an incident."""

import re
import textwrap
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pystate._common.distributed import CPU, has_group, own_rank
from pystate._common.lines import is_outside_torch_and_pystate
from pystate._common.tracing import is_replaying
from pystate._instrument.containers import Outline
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._blame.raised import chain_of, is_from_a_check, is_out_of_memory
from pystate.monitor._crashes.device_assert import (
    DEVICE_ASSERT,
    diagnose_device_assert,
    has_asserted,
)
from pystate.monitor._crashes.differences import CRASH, diagnose_form
from pystate.monitor._crashes.indices import diagnose_index
from pystate.monitor._crashes.out_of_memory import OUT_OF_MEMORY, diagnose_memory
from pystate.monitor._crashes.scene import Diagnosis, Scene, describe_tensor
from pystate.monitor._faults.exceptions import is_explained, show_beside
from pystate.monitor._faults.snapshots import save
from pystate.monitor._incidents.incident import Incident, as_batch, source_line, with_note
from pystate.monitor._incidents.provenance import provenance_of
from pystate.monitor._incidents.saving import IncidentData
from pystate.monitor._records.alert import SpikeError
from pystate.monitor._step.run import Run
from pystate.monitor._step.step import Step

# Another rank, a file or a loader's worker is behind these, and not this step's batch.
_FROM_ELSEWHERE = re.compile(r"gloo/|NCCL|DataLoader|DistNetworkError|DistStoreError")
_OUTSIDE_A_STEP = re.compile(r"torch/(serialization\.py|utils/data/|distributed/checkpoint/)")
_TORCHS_WORDS = re.compile(
    r"(for|for tensor of) dimension|Dimension out|(-d|-dim|element|indexed) tensor|\bTensor\b"
    r"|out of range in self|Target -?\d+ is out|tensors used as ind"
)


def explain_crash(
    run: Run, step: Step, error: BaseException, last_call: int, *, is_printed: bool
) -> Incident | None:
    """Put the diagnosis beside an exception that ends the watch or the program. It never raises."""
    if run.is_paused or not isinstance(error, Exception) or isinstance(error, SpikeError):
        return None
    with suppress(Exception), torch.inference_mode(False):
        if is_explained(error) or is_replaying():
            return None
        for cause in chain_of(error):
            with run.paused(), unobserved():
                scene = Scene(run, step, cause, last_call)
                diagnosis = _diagnose(scene)
                incident = None if diagnosis is None else _incident_of(scene, diagnosis)
            if incident is not None:
                run.tally.crashes[incident.kind or CRASH] += 1
                show_beside(error, incident, is_printed)
                return incident
    return None


def _diagnose(scene: Scene) -> Diagnosis | None:
    if has_asserted(scene):
        return diagnose_device_assert(scene)
    if is_out_of_memory(scene.error):
        return diagnose_memory(scene)
    if not _is_from_torch(scene):
        return None
    found = diagnose_index(scene) or diagnose_form(scene)
    # An evaluation is remembered until the next training call, however late that comes.
    has_step = scene.step.scope is not None or scene.module is not None
    return found if has_step or (scene.calls and found.kind != CRASH) else None


def _is_from_torch(scene: Scene) -> bool:
    """torch's native code has no frame, so its errors seem to come from the line that called it."""
    files = [frame.f_code.co_filename for frame in scene.frames]
    if not files or _FROM_ELSEWHERE.search(scene.text) or any(map(_OUTSIDE_A_STEP.search, files)):
        return False
    error = scene.error
    if not is_outside_torch_and_pystate(files[0]):
        return isinstance(error, (RuntimeError, IndexError, ValueError, TypeError, AssertionError))
    is_torchs = isinstance(error, RuntimeError) or (
        isinstance(error, (IndexError, ValueError, TypeError)) and _TORCHS_WORDS.search(scene.text)
    )
    return bool(is_torchs) and not is_from_a_check(error)


def _incident_of(scene: Scene, diagnosis: Diagnosis) -> Incident:
    run, is_assert = scene.run, diagnosis.kind == DEVICE_ASSERT
    is_device_usable = diagnosis.kind not in (DEVICE_ASSERT, OUT_OF_MEMORY)
    line, own_line = (None, None) if is_assert else (scene.line_of(False), scene.line_of(True))
    file, number = line or (None, None)
    details = provenance_of(run.inventory.model_index.model) | {
        "occasion": CRASH,
        "summary": diagnosis.summary,
        "facts": diagnosis.facts,
        "advice": diagnosis.advice,
        "code": source_line(file, number),
        "exception": textwrap.shorten(scene.text[:400], 170),
    }
    if is_device_usable:
        details["operands"] = [f"{x}: {describe_tensor(y)}" for x, y in scene.operands.items()][:4]
    if own_line not in (None, line):
        details["own_line"] = [f"{own_line[0]}:{own_line[1]}", source_line(*own_line)[:160]]
    if has_group() and dist.get_world_size() > 1:
        details["ranks"] = dist.get_world_size()
    module = None if is_assert else scene.module
    incident = Incident(run.step_number, own_rank(), scene.phase, module, None, file, number)
    incident = replace(
        incident, verdict="skipped", kind=diagnosis.kind, rows=diagnosis.rows, details=details
    )

    data = IncidentData(batch=diagnosis.batch)
    if scene.calls and not is_assert:
        data.batch = _on_host(data.batch or (scene.calls[0].args, scene.calls[0].kwargs))
        data.recordings = [x for x in scene.calls if x.module is not None and is_device_usable]
    if data.batch is None:
        incident = with_note(incident, "The batch could not be saved: no copy of it was left.")
    if run.options.out is not None and run.options.max_incidents:
        return save(run, incident, data, None, with_weights=is_device_usable)
    vars(incident)["batch"] = as_batch(data.batch)
    return incident


def _on_host(batch: Any) -> Any:
    return Outline(batch, _download).rebuild(lambda leaf: leaf)


def _download(leaf: Any) -> Any:
    """`cpu()` would first make a strided tensor contiguous, on the device."""
    if not isinstance(leaf, Tensor) or not has_storage(leaf):
        return leaf
    if leaf.is_cpu or not leaf.numel():
        return leaf.detach().to(CPU)
    span = 1 + sum((size - 1) * step for size, step in zip(leaf.shape, leaf.stride(), strict=True))
    return leaf.detach().as_strided([span], [1]).to(CPU).as_strided(leaf.shape, leaf.stride())
