"""A recorded call, and the means to put a model back into the state that the call started from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.archive import AttrDict
from pystate._common.lines import NO_LINE, Line
from pystate._common.model_index import ModelIndex, keeping_modes, owner_of
from pystate._common.randomness import get_random_state, set_random_state
from pystate.kernels._unwrap import has_storage, unobserved

_MUST_MATCH = "shape", "dtype", "device"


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


# Saved incidents use other names for these fields. All other fields keep their names.
_STORED_NAMES = {"output_grads": "seeds", "excerpt": "glimpse"}


def to_stored_fields(call: RecordedCall) -> AttrDict:
    return AttrDict({_STORED_NAMES.get(name, name): value for name, value in vars(call).items()})


def from_stored_fields(stored: Mapping[str, Any]) -> RecordedCall:
    field_names = {stored_name: name for name, stored_name in _STORED_NAMES.items()}
    return RecordedCall(**{field_names.get(name, name): value for name, value in stored.items()})


def recording_of_now(model_index: ModelIndex, function: Any) -> RecordedCall:
    """A recording of a call without arguments, on the model as it is now."""
    in_eval = [name for module, name in model_index.names.items() if not module.training]
    random = get_random_state(model_index.devices())
    return RecordedCall(
        function, None, (), {}, NO_LINE, random, model_index.buffers(), in_eval, {}, True
    )


class RecordedModel:
    """Puts a model into the recorded state of each call, with stand-in copies of its buffers.

    The first call sets up the whole model, and a later call only the part that it runs. Calls that
    share one saved copy of a buffer share its stand-in, so each sees the previous call's writes.
    """

    def __init__(self, model_index: ModelIndex) -> None:
        self._model_index = model_index
        self._devices = model_index.devices()
        self._slots: dict[nn.Module, list[tuple[str, str, Tensor]]] = defaultdict(list)
        for name, module, key, buffer in model_index.buffer_slots():
            self._slots[module].append((name, key, buffer))
        self._stand_ins: dict[tuple[int, int], Tensor] = {}
        self._is_set_up = False

    @contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        """A context around `as_recorded` that restores buffers and modes, but not random state."""
        originals = [(module, dict(module._buffers.items())) for module in self._model_index.names]
        try:
            with keeping_modes(self._model_index.names):
                yield
        finally:
            for module, buffers in originals:
                for key in set(module._buffers.keys()) - buffers.keys():
                    del module._buffers[key]
                for key, original in buffers.items():
                    module._buffers[key] = original

    @contextmanager
    def as_recorded(self, recording: RecordedCall) -> Iterator[dict[str, Tensor]]:
        """Apply a recording's modes, buffers and random state. Yields the stand-ins by name."""
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(recording.grad_enabled),
            autocast_as(recording.autocast),
        ):
            stand_ins = self._set_modules(recording)
            devices = self._devices if recording.devices is None else recording.devices
            set_random_state(recording.random, devices)
            yield stand_ins

    def _set_modules(self, recording: RecordedCall) -> dict[str, Tensor]:
        names = self._model_index.names
        in_eval = set(recording.in_eval)
        modules: Iterable[nn.Module] = names
        if self._is_set_up and isinstance(recording.function, nn.Module) and recording.module:
            modules = [module for module in recording.function.modules() if module in names]
        self._is_set_up = True
        sources: dict[Tensor, Tensor] = {}
        placed = {}
        for module in modules:
            module.training = names[module] not in in_eval
            for name, key, buffer in self._slots.get(module, ()):
                # A buffer that is registered under several names gets one stand-in.
                saved = sources.setdefault(buffer, recording.buffers.get(name, buffer))
                if (id(buffer), id(saved)) not in self._stand_ins:
                    stand_in = saved.detach().to(buffer.device, copy=True)
                    self._stand_ins[id(buffer), id(saved)] = stand_in
                module._buffers[key] = placed[name] = self._stand_ins[id(buffer), id(saved)]
        return placed


def restore_buffers(
    model_index: ModelIndex, before: Mapping[str, Tensor], nonfinite: list[str]
) -> None:
    """Restore every buffer of each module that has a non-finite one.

    The finite buffers are suspect too: the mean that goes with an infinite variance is no better.
    """
    owners = set(map(owner_of, nonfinite))
    for name, module, key, buffer in model_index.buffer_slots():
        if owner_of(name) in owners and (saved := before.get(name)) is not None:
            _restore(module, key, buffer, saved)


def rewind_buffers(model_index: ModelIndex, before: Mapping[str, Tensor]) -> None:
    """Undo a step's changes to the persistent buffers.

    A non-persistent buffer stays as it is, because it may be a cache that Python attributes
    describe.
    """
    with unobserved():
        for name, module, key, buffer in model_index.buffer_slots():
            saved = before.get(name)
            if (
                saved is None
                or key in module._non_persistent_buffers_set
                or not has_storage(buffer)
            ):
                continue
            is_alike = all(getattr(saved, attr) == getattr(buffer, attr) for attr in _MUST_MATCH)
            if is_alike and not torch.equal(saved, buffer):
                _restore(module, key, buffer, saved)


def _restore(module: nn.Module, key: str, buffer: Tensor, saved: Tensor) -> None:
    if saved.shape == buffer.shape and buffer.is_leaf and not buffer.is_inference():
        buffer.data.copy_(saved)
    else:
        module._buffers[key] = saved.clone()


def current_autocast() -> dict[str, torch.dtype]:
    """The autocast dtype of each device type for which autocast is enabled."""
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


@contextmanager
def autocast_as(dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    """Enable autocast for the device types in `dtypes`, and disable it for all others.

    The cache starts empty, because a replay would not see a cast that came from the cache.
    """
    with ExitStack() as stack:
        for kind in {*dtypes, *current_autocast()}:
            stack.enter_context(torch.autocast(kind, dtypes.get(kind), enabled=kind in dtypes))
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        yield


def renamed(recording: RecordedCall, rename: Callable[[str], str]) -> RecordedCall:
    """A copy of a recording, with `rename` applied to the names of its modules and buffers."""
    return replace(
        recording,
        module=recording.module and rename(recording.module),
        buffers={rename(name): buffer for name, buffer in recording.buffers.items()},
        in_eval=list(map(rename, recording.in_eval)),
    )
