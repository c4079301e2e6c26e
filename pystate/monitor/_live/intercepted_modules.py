"""Keeps the calls of a model's modules and wrappers intercepted, as the model changes."""

import weakref

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from pystate._common import torch_internals
from pystate._common.distributed import CPU
from pystate._common.model_index import ModelIndex
from pystate._common.wrappers import running_wrapper_of, unwrapped, wrapped_by
from pystate.monitor._live.calls import Interception, Listener
from pystate.monitor._live.scope import Scope
from pystate.monitor._live.wrapper_search import report_existing_wrappers, report_new_wrappers


class InterceptedModules:
    """Passes the calls of a model's modules, and of wrappers such as DDP, to one listener."""

    def __init__(self, model_index: ModelIndex, listener: Listener) -> None:
        self.names: dict[nn.Module, str] = {}
        self.wrappers: set[nn.Module] = set()
        """The wrappers around the model or its parts, once they have been called."""
        self._model_index = model_index
        self._interception = Interception(listener)
        self._scopes: dict[nn.Module, Scope] = {}
        self._known_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._new_wrapper_hook: RemovableHandle | None = None
        self._has_searched = True  # No call has been seen since the last search for wrappers.
        self._search_requests = 0
        self._device_slots: dict[torch.device, tuple[nn.Module, str]] = {}
        self._has_replicas = False

    def attach(self) -> None:
        report_existing_wrappers(self._intercept_wrapper)
        self._new_wrapper_hook = report_new_wrappers(self._intercept_wrapper)
        self._rebuild()

    def detach(self) -> None:
        self.stop_awaiting_wrappers()
        for module in self._interception.modules():
            self._interception.remove(module)

    def identify(self, module: nn.Module) -> str | None:
        """The module name for an outermost call, or None if the module is not part of the model.

        A wrapper outside the model gets the name of the module that it wraps.
        """
        self._has_searched = False
        # A DDP that was created in mid-run is not intercepted, but it shows while it is running.
        if (running := running_wrapper_of(module)) is not None:
            self.wrappers.add(running)
        inner: nn.Module | None = module
        while inner is not None and inner not in self.names:
            self.wrappers.add(inner)
            inner = wrapped_by(inner)
        return None if inner is None else self.names[inner]

    def scope_of(self, module: nn.Module) -> Scope:
        """The cached scope of a module, rebuilt if the model's structure has changed."""
        if (scope := self._scopes.get(module)) is not None and not scope.is_current():
            self._rebuild()
        if module not in self._scopes:
            self._scopes[module] = Scope(module, self.names)
        return self._scopes[module]

    def refresh_thoroughly(self) -> None:
        """Find the changes that `scope_of`'s quick check misses, such as a replaced `_modules`."""
        self._model_index.refresh()
        if self._model_index.names is not self.names:
            self._rebuild()

    def search_for_wrappers(self) -> None:
        """Search for new wrappers after an update for which no call was seen.

        Such an update may mean that the model has been compiled in mid-run.
        """
        self.stop_awaiting_wrappers()
        if not self._has_searched:
            self._has_searched = True
            self._search_requests += 1
            # The search is slow, and some loops make such an update in every iteration. So it runs
            # only on requests 1, 2, 4, 8 and so on.
            if self._search_requests.bit_count() == 1:
                report_existing_wrappers(self._intercept_wrapper)

    def devices(self) -> set[torch.device]:
        """The devices on which a call may draw random numbers.

        One parameter per device is checked, to notice a moved model.
        """
        with torch_internals.DisableTorchFunction():
            parameters = [
                dict(module._parameters.items()).get(key)
                for module, key in self._device_slots.values()
            ]
            if [getattr(param, "device", None) for param in parameters] != list(self._device_slots):
                self._find_devices()
        devices = set(self._device_slots)
        if self._has_replicas:
            devices.update(torch.device("cuda", gpu) for gpu in range(torch.cuda.device_count()))
        if CPU in devices and torch.cuda.is_initialized():  # Offloaded weights move to the GPU.
            devices.add(torch.device("cuda", torch.cuda.current_device()))
        return devices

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
            if module not in self.names and module not in self._known_wrappers:
                self._interception.remove(module)
        for module in self.names:
            self._intercept(module)
        self._scopes = {self._model_index.model: Scope(self._model_index.model, self.names)}
        with torch_internals.DisableTorchFunction():
            self._find_devices()

    def add_wrapper(self, wrapper: nn.Module) -> None:
        """Intercept a wrapper that is known to be in use, even if it has not been called yet."""
        if wrapper not in self.names:
            self._intercept_wrapper(wrapper, wrapper)
            self.wrappers.add(wrapper)

    def _intercept_wrapper(self, wrapper: nn.Module, inner: nn.Module) -> None:
        """Intercept `wrapper` if `inner`, once unwrapped, is one of the model's modules."""
        core = unwrapped(inner)
        # The module may not be hashable, so it is compared by identity.
        if any(core is module for module in self._model_index.names):
            self._known_wrappers.add(wrapper)
            self._intercept(wrapper)

    def _intercept(self, module: nn.Module) -> None:
        self._interception.add(module)
        if isinstance(module, nn.DataParallel):
            self._has_replicas = torch.cuda.is_initialized()

    def stop_awaiting_wrappers(self) -> None:
        """Remove the global hook that reports new wrappers, which would slow training."""
        if self._new_wrapper_hook is not None:
            self._new_wrapper_hook.remove()
            self._new_wrapper_hook = None
