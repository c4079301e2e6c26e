"""Gets the ranges inside a compiled region, which no hook sees, from an extra, eager run."""

import threading

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.hooks import RemovableHandle

from pystate._common.lines import warn_user
from pystate._common.model_index import ModelIndex
from pystate._common.wrappers import is_parallel_wrapper, wrapped_by
from pystate._instrument.copies import copy_batch, copy_object
from pystate._instrument.sandbox import sandbox
from pystate.monitor._records.outputs import float_outputs
from pystate.monitor._records.recording import RecordedCall
from pystate.monitor._records.scans import OUTPUT, StepScans
from pystate.monitor._replay.recorded_model import RecordedModel

PROBED = "Module ranges inside compiled regions come from an eager probe, every {} steps."
UNPROBED = "Modules inside compiled regions are not scanned. Pass probe_every= for their ranges."
CLEAN_EAGER_REPLAY = (
    "The model is compiled, and the replay ran eagerly. That points at the compiler only if the "
    "step draws no random numbers, as for dropout: compiled code draws other ones."
)


def scanning_outputs(model_index: ModelIndex, scans: StepScans) -> RemovableHandle:
    """Scan each module's output in this thread, until the returned handle is removed."""
    names = {id(module): name for module, name in model_index.names.items()}
    thread = threading.get_ident()

    def scan(module: nn.Module, _: object, output: object) -> None:
        if id(module) in names and threading.get_ident() == thread:
            for tensor in float_outputs(output):
                scans.add(OUTPUT, names[id(module)], tensor)

    return register_module_forward_hook(scan)


def probe(model_index: ModelIndex, call: RecordedCall, scans: StepScans) -> None:
    """Run a recorded call of a module again, and scan each module's output."""
    function = call.function
    function = wrapped_by(function) if is_parallel_wrapper(function) else function
    assert function is not None
    with (
        sandbox(model_index.names),
        RecordedModel(model_index).as_recorded(call),
        torch.no_grad(),
        scanning_outputs(model_index, scans),
    ):
        try:
            args, kwargs = copy_batch((call.args, call.kwargs), other=copy_object)
            function(*args, **kwargs)
        except Exception as error:  # A failed probe must not end the run.
            warn_user(f"watch's eager probe failed: {error!r}")
