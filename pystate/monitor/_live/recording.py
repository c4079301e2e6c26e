"""All that it takes to run one piece of a step again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pystate._common.anatomy import Anatomy, keeping_modes, owner_of
from pystate._common.randomness import set_random_state
from pystate._common.tracing import Line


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


@contextmanager
def as_recorded(
    anatomy: Anatomy, recording: Recording, stand_ins: dict[tuple[int, int], Tensor]
) -> Iterator[None]:
    """The model as it was then, with stand-ins for its buffers. Random state is not put back.

    Pass the same `stand_ins` for all calls of a step. Where several share one saved copy of a
    buffer, each then finds the buffer as the one before it has left it.
    """
    originals = {module: dict(module._buffers.items()) for module in anatomy.names}
    sources: dict[Tensor, Tensor] = {}
    devices, in_eval = anatomy.devices(), set(recording.in_eval)
    with ExitStack() as stack:
        stack.enter_context(keeping_modes(anatomy.names))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(recording.grad_enabled))
        stack.enter_context(autocast_as({"cpu", *(d.type for d in devices)}, recording.autocast))
        try:
            for name, module, key, buffer in anatomy.buffer_slots():
                # A buffer that stands under several names gets one stand-in.
                saved = sources.setdefault(buffer, recording.buffers.get(name, buffer))
                if (id(buffer), id(saved)) not in stand_ins:
                    stand_in = saved.detach().to(buffer.device, copy=True)
                    stand_ins[id(buffer), id(saved)] = stand_in
                module._buffers[key] = stand_ins[id(buffer), id(saved)]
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


def restore_buffers(anatomy: Anatomy, before: Mapping[str, Tensor], poisoned: list[str]) -> None:
    """With the others of their modules: beside an inf variance stands a mean that is no better."""
    owners = set(map(owner_of, poisoned))
    for name, module, key, buffer in anatomy.buffer_slots():
        if owner_of(name) in owners and (saved := before.get(name)) is not None:
            if saved.shape == buffer.shape and buffer.is_leaf and not buffer.is_inference():
                buffer.data.copy_(saved)
            else:
                module._buffers[key] = saved.clone()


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
