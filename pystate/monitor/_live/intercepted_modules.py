"""Keeps the calls of a model's modules and wrappers intercepted, as the model changes."""

import weakref

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from pystate._common import torch_internals
from pystate._common.model_index import ModelIndex
from pystate._common.wrappers import running_wrapper_of, unwrapped, wrapped_by
from pystate.monitor._live.calls import Interception, Listener
from pystate.monitor._live.scope import Scope
from pystate.monitor._live.wrapper_search import report_existing_wrappers, report_new_wrappers


class InterceptedModules:
    def __init__(self, model_index: ModelIndex, listener: Listener) -> None:
        self.names: dict[nn.Module, str] = {}
        self.wrappers: set[nn.Module] = set()
        """Those around the model or its parts, once they have been called."""
        self._model_index = model_index
        self._interception = Interception(listener)
        self._scopes: dict[nn.Module, Scope] = {}
        self._adopted: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._new_wrappers: RemovableHandle | None = None
        self._has_searched = True  # No call has been seen since the last search for wrappers.
        self._reasons_to_search = 0
        self._device_slots: dict[torch.device, tuple[nn.Module, str]] = {}

    def attach(self) -> None:
        report_existing_wrappers(self._adopt)
        self._new_wrappers = report_new_wrappers(self._adopt)
        self._rebuild()

    def detach(self) -> None:
        self.stop_awaiting_wrappers()
        for module in self._interception.modules():
            self._interception.remove(module)

    def identify(self, module: nn.Module) -> str | None:
        """The name for an outermost call. A wrapper outside the model has that of what it wraps."""
        self._has_searched = False
        # One that was made in mid-run is not intercepted, but it may still be known by this.
        if (running := running_wrapper_of(module)) is not None:
            self.wrappers.add(running)
        inner: nn.Module | None = module
        while inner is not None and inner not in self.names:
            self.wrappers.add(inner)
            inner = wrapped_by(inner)
        return None if inner is None else self.names[inner]

    def scope_of(self, module: nn.Module) -> Scope:
        if (scope := self._scopes.get(module)) is not None and not scope.is_current():
            self._rebuild()
        if module not in self._scopes:
            self._scopes[module] = Scope(module, self.names)
        return self._scopes[module]

    def look_closely(self) -> None:
        """Find the changes that `scope_of` is too quick to see, such as a whole table replaced."""
        self._model_index.refresh()
        if self._model_index.names is not self.names:
            self._rebuild()

    def search_for_wrappers(self) -> None:
        """An update without any call may mean that the model has been compiled in mid-run."""
        self.stop_awaiting_wrappers()
        if not self._has_searched:
            self._has_searched = True
            self._reasons_to_search += 1
            # The search is slow, and some loops make such an update in every round.
            if self._reasons_to_search.bit_count() == 1:
                report_existing_wrappers(self._adopt)

    def devices(self) -> set[torch.device]:
        """Those of the parameters. One parameter for each shows whether the model has moved."""
        with torch_internals.DisableTorchFunction():
            witnesses = [
                dict(one._parameters.items()).get(key) for one, key in self._device_slots.values()
            ]
            if [getattr(one, "device", None) for one in witnesses] != list(self._device_slots):
                self._find_devices()
        return set(self._device_slots)

    def _find_devices(self) -> None:
        self._device_slots = {
            parameter.device: (module, key)
            for module in self.names
            for key, parameter in module._parameters.items()
            if parameter is not None
        }

    def _rebuild(self) -> None:
        self._model_index.refresh()
        self.names = self._model_index.names
        for module in self._interception.modules():
            if module not in self.names and module not in self._adopted:
                self._interception.remove(module)
        for module in self.names:
            self._interception.add(module)
        self._scopes = {self._model_index.model: Scope(self._model_index.model, self.names)}
        with torch_internals.DisableTorchFunction():
            self._find_devices()

    def add_wrapper(self, wrapper: nn.Module) -> None:
        """For one that is known to be in use, although it may not have been called."""
        if wrapper not in self.names:
            self._adopt(wrapper, wrapper)
            self.wrappers.add(wrapper)

    def _adopt(self, wrapper: nn.Module, inner: nn.Module) -> None:
        core = unwrapped(inner)
        if any(core is module for module in self._model_index.names):  # It may not be hashable.
            self._adopted.add(wrapper)
            self._interception.add(wrapper)

    def stop_awaiting_wrappers(self) -> None:
        """Training begins, and must not pay for that hook."""
        if self._new_wrappers is not None:
            self._new_wrappers.remove()
            self._new_wrappers = None
