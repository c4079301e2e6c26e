"""All that it takes to run one piece of a step again."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pystate._common.anatomy import Anatomy, keeping_modes, owner_of
from pystate._common.nested import builder_like
from pystate._common.randomness import get_random_state, set_random_state
from pystate._common.tracing import Line, calling_line


@dataclass
class Recording:
    """A call of the user's step function, or an outermost call of a module."""

    function: Callable[..., Any] | None
    module: str | None  # None for a step function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: Line
    random: dict[str, Any]
    buffers: dict[str, Tensor]
    in_eval: list[str]
    autocast: dict[str, torch.dtype]
    grad_enabled: bool
    seeds: dict[int, Tensor | float] = field(default_factory=dict)
    """The gradient that each output of a module got; of a large one, the largest magnitude."""
    saw_backward: bool = False


def record(anatomy: Anatomy, function: Callable[..., Any], args: Any, kwargs: Any) -> Recording:
    devices = anatomy.devices()
    kinds = filter(torch.amp.is_autocast_available, {"cpu", *(device.type for device in devices)})
    name = anatomy.names.get(function, "") if isinstance(function, nn.Module) else None
    return Recording(
        function=function,
        module=name,
        args=copy_batch(args),
        kwargs=copy_batch(kwargs),
        caller=calling_line(),
        random=get_random_state(devices),
        # By value: batch norm changes its statistics without any sign of it.
        buffers={name: buffer.detach().clone() for name, buffer in anatomy.buffers().items()},
        in_eval=[name for module, name in anatomy.names.items() if not module.training],
        autocast={k: torch.get_autocast_dtype(k) for k in kinds if torch.is_autocast_enabled(k)},
        grad_enabled=torch.is_grad_enabled(),
    )


def copy_batch(value: Any, device: torch.device | None = None, _copies: Any = None) -> Any:
    """Copy its tensors and arrays, which a loader may reuse and a step may write to."""
    # One copy of a tensor that stands twice: attention takes another path if query is key.
    copies = {} if _copies is None else _copies
    if id(value) in copies:
        return copies[id(value)][1]
    copies[id(value)] = value, value  # which also ends a cycle
    result = value
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        result = value.detach().clone() if device is None else value.detach().to(device, copy=True)
        result.requires_grad_(value.requires_grad)
    elif isinstance(value, np.ndarray):
        result = value.copy()
    elif isinstance(value, Mapping):
        result = builder_like(value)({k: copy_batch(v, device, copies) for k, v in value.items()})
    elif isinstance(value, (list, tuple)):
        result = builder_like(value)([copy_batch(item, device, copies) for item in value])
    elif dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not callable(value):
        result = copy.copy(value)
        vars(result).update(copy_batch(vars(value), device, copies))
    copies[id(value)] = value, result
    return result


@contextmanager
def as_recorded(anatomy: Anatomy, recording: Recording) -> Iterator[None]:
    """The model as it was then, with stand-ins for its buffers. Random state is not put back."""
    originals = {module: dict(module._buffers.items()) for module in anatomy.names}
    stand_ins: dict[Tensor, Tensor] = {}
    devices, in_eval = anatomy.devices(), set(recording.in_eval)
    with ExitStack() as stack:
        stack.enter_context(keeping_modes(anatomy.names))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(recording.grad_enabled))
        stack.enter_context(autocast_as({"cpu", *(d.type for d in devices)}, recording.autocast))
        try:
            for name, module, key, buffer in anatomy.buffer_slots():
                if buffer not in stand_ins:
                    value = recording.buffers.get(name, buffer.detach())
                    stand_ins[buffer] = value.to(buffer.device, copy=True)
                module._buffers[key] = stand_ins[buffer]
            for module, name in anatomy.names.items():
                module.training = name not in in_eval
            set_random_state(recording.random, devices)
            yield
        finally:
            for module, own in originals.items():
                for key in set(module._buffers.keys()) - own.keys():
                    del module._buffers[key]
                for key, original in own.items():
                    module._buffers[key] = original


def restore_buffers(anatomy: Anatomy, recording: Recording, poisoned: list[str]) -> None:
    """With the others of their modules: beside an inf variance stands a mean that is no better."""
    owners = set(map(owner_of, poisoned))
    for name, module, key, buffer in anatomy.buffer_slots():
        if owner_of(name) in owners and (saved := recording.buffers.get(name)) is not None:
            if saved.shape == buffer.shape and buffer.is_leaf and not buffer.is_inference():
                buffer.data.copy_(saved)
            else:
                module._buffers[key] = saved


@contextmanager
def autocast_as(kinds: set[str], dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    """A cast that came from autocast's cache would be invisible, so the cache starts empty."""
    with ExitStack() as stack:
        for kind in filter(torch.amp.is_autocast_available, kinds):
            stack.enter_context(torch.autocast(kind, dtypes.get(kind), enabled=kind in dtypes))
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        yield


def renamed(recording: Recording, rename: Callable[[str], str]) -> Recording:
    return replace(
        recording,
        module=recording.module and rename(recording.module),
        buffers={rename(name): buffer for name, buffer in recording.buffers.items()},
        in_eval=list(map(rename, recording.in_eval)),
    )
