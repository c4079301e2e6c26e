"""What stays the same between steps: the modules, their wrappers, the devices and the ranks."""

import weakref
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from pystate._common import torch_internals
from pystate._common.distributed import CPU, has_group
from pystate._common.model_index import ModelIndex
from pystate._common.randomness import accelerators
from pystate._common.wrappers import running_wrapper_of, unwrapped, wrapped_by
from pystate._instrument.intercept import Interception, Listener, is_compiled
from pystate.monitor._stacks.adapters import adapt_optimizers
from pystate.monitor._stacks.layout import StackLayout, find_layout
from pystate.monitor._step.rows import RowSource
from pystate.monitor._step.scope import Scope
from pystate.monitor._step.wrapper_search import report_existing_wrappers, report_new_wrappers


class Inventory:
    """Passes the calls of a model's modules, and of wrappers such as DDP, to one listener.

    `scope_of` notices when the model has changed, and then rebuilds everything.
    """

    def __init__(self, model: nn.Module, optimizers: list[Any], group: Any) -> None:
        self.model_index = ModelIndex(model, hides_parallel=True)
        self.names = self.model_index.names
        self.optimizers = adapt_optimizers(optimizers, self.model_index)
        self.wrappers: set[nn.Module] = set()
        """The wrappers around the model or its parts, once they have been called."""
        self.saw_compiled_caller = False
        self.row_source: RowSource | None = None
        """Where a backward pass shows the batch's rows, once a sampled step has found that out."""

        self._group = group
        self._interception: Interception | None = None
        self._scopes: dict[nn.Module, Scope] = {}
        self._known_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._new_wrapper_hook: RemovableHandle | None = None
        self._has_searched = True  # No call has been seen since the last search for wrappers.
        self._search_requests = 0
        self._device_slots: list[tuple[Any, str]] = []
        self._devices: list[Any] = []
        self._gpus: list[torch.device] = []
        self._is_offloaded = self._has_replicas = False

    @cached_property
    def layout(self) -> StackLayout:
        return find_layout(self.model_index, self.wrappers, self._group)

    @property
    def has_compiled_module(self) -> bool:
        return any(map(is_compiled, (*self.wrappers, *self.names)))

    @property
    def runs_compiled(self) -> bool:
        """Whether compiled code runs. It rounds and draws random numbers unlike an eager replay."""
        return self.saw_compiled_caller or self.has_compiled_module

    def parameters(self) -> list[Tensor]:
        """The optimizers' parameters. Some may lie outside the model."""
        return [parameter for watched in self.optimizers for parameter in watched.parameters()]

    def attach(self, listener: Listener) -> None:
        self._interception = Interception(listener)
        report_existing_wrappers(self._intercept_wrapper)
        self._new_wrapper_hook = report_new_wrappers(self._intercept_wrapper)
        self._rebuild()

    def detach(self) -> None:
        self.stop_awaiting_wrappers()
        interception, self._interception = self._interception, None
        for module in interception.modules() if interception else ():
            interception.remove(module)  # type: ignore[union-attr]

    def identify(self, module: nn.Module) -> str | None:
        """The module name for an outermost call, or None if the module is not part of the model.

        A wrapper outside the model gets the name of the module that it wraps.
        """
        self._has_searched = False
        # A DDP that was created in mid-run is not intercepted, but it shows while it is running.
        if DistributedDataParallel._active_ddp_module and (running := running_wrapper_of(module)):
            self._note_wrapper(running)
        inner: nn.Module | None = module
        while inner is not None and inner not in self.names:
            self._note_wrapper(inner)
            inner = wrapped_by(inner)
        return None if inner is None else self.names[inner]

    def scope_of(self, module: nn.Module) -> Scope:
        scope = self._scopes.get(module)
        if scope is not None and scope.bypass.is_current() and scope.is_unchanged():
            return scope
        if scope is not None:
            self._rebuild()
        row_module = self.row_source and self.row_source.module
        return self._scopes.setdefault(module, Scope(module, self.names, row_module))

    def refresh(self) -> None:
        """Find what `scope_of` misses: a replaced `_modules`, new shards or a process group."""
        self.model_index.refresh()
        if self.model_index.names is not self.names:
            self._rebuild()
        if has_group():
            vars(self).pop("layout", None)

    def use_row_source(self, source: "RowSource") -> None:
        self.row_source = source
        if source.module is not None:
            self._scopes = {}
            self.scope_of(self.model_index.model)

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

    def gpus(self) -> list[torch.device]:
        """The accelerators on which a call may draw random numbers. Call it under `unobserved`."""
        for (table, key), device in zip(self._device_slots, self._devices, strict=True):
            if key not in table or getattr(table[key], "device", None) != device:
                self._find_devices()  # The model has moved.
                break
        if self._is_offloaded and torch.cuda.is_initialized():  # Such weights move to the GPU.
            return accelerators([*self._gpus, torch.device("cuda", torch.cuda.current_device())])
        return self._gpus

    def add_wrapper(self, wrapper: nn.Module) -> None:
        """Intercept a wrapper that is known to be in use, even if it has not been called yet."""
        if wrapper not in self.names:
            self._intercept_wrapper(wrapper, wrapper)
            self._note_wrapper(wrapper)

    def note_bypassed_wrappers(self) -> None:
        """A DDP that the script never calls still shows which ranks train the model."""
        for wrapper in list(self._known_wrappers):
            if isinstance(wrapper, DistributedDataParallel):
                self._note_wrapper(wrapper)

    def stop_awaiting_wrappers(self) -> None:
        """Remove the global hook that reports new wrappers, which would slow training."""
        if self._new_wrapper_hook is not None:
            self._new_wrapper_hook.remove()
            self._new_wrapper_hook = None

    def _note_wrapper(self, wrapper: nn.Module) -> None:
        if wrapper not in self.wrappers:
            self.wrappers.add(wrapper)
            vars(self).pop("layout", None)

    def _find_devices(self) -> None:
        slots = {
            parameter.device: (module._parameters, key)
            for module in self.names
            for key, parameter in module._parameters.items()
            if parameter is not None
        }
        self._devices, self._device_slots = list(slots), list(slots.values())
        replicas = range(torch.cuda.device_count() if self._has_replicas else 0)
        self._gpus = accelerators([*slots, *(torch.device("cuda", gpu) for gpu in replicas)])
        self._is_offloaded = CPU in slots

    def _rebuild(self) -> None:
        if self.model_index.refresh() or self.model_index.names is not self.names:
            self.names, self.row_source = self.model_index.names, None
        vars(self).pop("layout", None)
        for module in self._interception.modules() if self._interception else ():
            if module not in self.names and module not in self._known_wrappers:
                self._interception.remove(module)  # type: ignore[union-attr]
        for module in self.names:
            self._intercept(module)
        self._scopes = {}
        self.scope_of(self.model_index.model)
        with torch_internals.DisableTorchFunction():
            self._find_devices()

    def _intercept_wrapper(self, wrapper: nn.Module, inner: nn.Module) -> None:
        """Intercept `wrapper` if `inner`, once unwrapped, is one of the model's modules."""
        core = unwrapped(inner)
        # The module may not be hashable, so it is compared by identity.
        if any(core is module for module in self.model_index.names):
            self._known_wrappers.add(wrapper)
            self._intercept(wrapper)

    def _intercept(self, module: nn.Module) -> None:
        if self._interception is not None:
            self._interception.add(module)
        if isinstance(module, nn.DataParallel):
            self._has_replicas = torch.cuda.is_initialized()
            self._devices = [None] * len(self._devices)
