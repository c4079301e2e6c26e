"""A recorded call, in the form that a replay takes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pystate._common.lines import NO_LINE, Line
from pystate._common.model_index import ModelIndex
from pystate._common.randomness import get_random_state


@dataclass
class RecordedCall:
    """A call of the user's step function, or an outermost call of a module."""

    function: Any
    """The function or module to call, or a tape."""
    module: str | None  # None for a step function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: Line
    random: dict[str, Any]
    buffers: dict[str, Tensor]
    in_eval: list[str]
    autocast: dict[str, torch.dtype]
    grad_enabled: bool
    output_grads: dict[int, Tensor | float] = field(default_factory=dict)
    """Each output's gradient, or only its largest magnitude if it was too large to keep."""
    saw_backward: bool = False
    own_caller: Line = NO_LINE
    """The innermost calling line outside all libraries. `caller` skips only torch and pystate."""
    is_whole_step: bool = False
    """Whether `function` is the live tape, which no function of the user's can replace."""
    tape: dict[str, Any] | str | None = None
    """In a saved call: the function's calls as plain data, or why they could not be saved."""
    excerpt: Tensor | None = None
    """A few elements of the live call's output, to compare a replay with."""
    devices: list[torch.device] | None = None
    """The devices whose generators `random` covers. None stands for those of the weights."""


def recording_of_now(model_index: ModelIndex, function: Any) -> RecordedCall:
    """A recording of a call without arguments, on the model as it is now."""
    in_eval = [name for module, name in model_index.names.items() if not module.training]
    random = get_random_state(model_index.devices())
    return RecordedCall(
        function, None, (), {}, NO_LINE, random, model_index.buffers(), in_eval, {}, True
    )


def renamed(recording: RecordedCall, rename: Callable[[str], str]) -> RecordedCall:
    """A copy of a recording, with `rename` applied to the names of its modules and buffers."""
    return replace(
        recording,
        module=recording.module and rename(recording.module),
        buffers={rename(name): buffer for name, buffer in recording.buffers.items()},
        in_eval=list(map(rename, recording.in_eval)),
    )
