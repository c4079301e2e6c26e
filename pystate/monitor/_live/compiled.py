"""Hooks see nothing inside a compiled region, so its modules' ranges come from an eager probe."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.parallel import DistributedDataParallel

from pystate._common.anatomy import Anatomy
from pystate._common.randomness import keeping_random_state
from pystate._common.tracing import warn_user
from pystate.monitor._live.outputs import float_outputs
from pystate.monitor._live.recording import Recording, as_recorded, copy_batch
from pystate.monitor._live.step_scans import OUTPUT, Live

PROBED = "Module ranges inside compiled regions come from an eager probe, every {} steps."
UNPROBED = "Modules inside compiled regions are not scanned. Pass probe_every= for their ranges."
CLEAN_EAGER_REPLAY = (
    "The model is compiled, and the replay ran eagerly. That points at the compiler only if the "
    "step draws no random numbers, as for dropout: compiled code draws other ones."
)


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def eagerly() -> AbstractContextManager[Any]:
    # Importing the compiler is slow, and nothing is compiled before someone has.
    stance: Any = "torch._dynamo" in sys.modules and torch.compiler.set_stance("force_eager")
    return stance or nullcontext()


def probe(anatomy: Anatomy, call: Recording, live: Live) -> None:
    """Run a recorded call of a module again, and scan each module's output."""

    def scan(module: nn.Module, _: object, output: object) -> None:
        if module in anatomy.names:
            live.add(OUTPUT, anatomy.names[module], float_outputs(output))

    function = call.function
    function = function.module if isinstance(function, DistributedDataParallel) else function
    assert function is not None
    with (
        keeping_random_state(anatomy.devices()),
        as_recorded(anatomy, call),
        torch.no_grad(),
        eagerly(),
        register_module_forward_hook(scan),
    ):
        try:
            function(*copy_batch(call.args), **copy_batch(call.kwargs))
        except Exception as error:  # a look at the ranges must not end the run
            warn_user(f"watch's eager probe failed: {error!r}")
