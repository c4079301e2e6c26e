"""Runs compiled code eagerly.

Hooks see nothing inside a compiled region, so the ranges of its modules come from a probe: an
extra, eager run of a recorded call.
"""

import sys
import threading
import warnings
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.hooks import RemovableHandle

from pystate._common.lines import warn_user
from pystate._common.model_index import ModelIndex
from pystate._common.randomness import keeping_random_state
from pystate._common.wrappers import is_parallel_wrapper, wrapped_by
from pystate.monitor._live.copies import copy_batch
from pystate.monitor._live.outputs import float_outputs
from pystate.monitor._live.recording import RecordedCall, RecordedModel
from pystate.monitor._live.step_scans import OUTPUT, StepScans

PROBED = "Module ranges inside compiled regions come from an eager probe, every {} steps."
UNPROBED = "Modules inside compiled regions are not scanned. Pass probe_every= for their ranges."
CLEAN_EAGER_REPLAY = (
    "The model is compiled, and the replay ran eagerly. That points at the compiler only if the "
    "step draws no random numbers, as for dropout: compiled code draws other ones."
)


def eagerly() -> AbstractContextManager[Any]:
    """A context in which compiled code runs as plain Python, and nothing new is compiled."""
    # Importing dynamo is slow, and nothing can have been compiled until it has been imported.
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    stack = ExitStack()
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    # A warning about global hooks could only be about the ones that we are about to add.
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are")
    return stack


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
    recorded = RecordedModel(model_index)
    with (
        keeping_random_state(model_index.devices()),
        recorded.restored_afterwards(),
        recorded.as_recorded(call),
        torch.no_grad(),
        eagerly(),
        scanning_outputs(model_index, scans),
    ):
        try:
            args, kwargs = copy_batch((call.args, call.kwargs))
            function(*args, **kwargs)
        except Exception as error:  # A failed probe must not end the run.
            warn_user(f"watch's eager probe failed: {error!r}")
