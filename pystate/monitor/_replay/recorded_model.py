"""Puts a model back into the state that a recorded call started from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from pystate._common.model_index import ModelIndex
from pystate._common.randomness import set_random_state
from pystate._instrument.autocast import autocast_as
from pystate.monitor._records.recording import RecordedCall


class RecordedModel:
    """Puts a model into the recorded state of each call, with stand-in copies of its buffers.

    The first call sets up the whole model, and a later call only the part that it runs. Calls that
    share one saved copy of a buffer share its stand-in, so each sees the previous call's writes.
    Use it inside a sandbox.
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
