"""Keeps forward hooks on every module of a model, as the model changes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from pystate._common import torch_internals
from pystate._common.model_index import ModelIndex

Pattern = str | re.Pattern[str]


class Listener(Protocol):
    def _module_entered(self, site: "ModuleHooks", module: nn.Module) -> None: ...

    def _module_left(
        self, site: "ModuleHooks", module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None: ...


class ModuleHooks:
    """One module's hooks. A replica or a deep copy of the module calls the same site."""

    def __init__(self, listener: Listener | None = None) -> None:
        self.listener = listener
        self.name = ""
        self.ignored = False
        self.routes = 1  # how many ways lead to the module from the root
        self._handles: list[RemovableHandle] = []

    def attach(self, module: nn.Module) -> None:
        _drop_copied_hooks(module, self.listener)
        hook = module.register_forward_hook(self.leave, with_kwargs=True, always_call=True)
        self._handles = [hook]

    def announce_entry(self, module: nn.Module) -> None:
        """Only where other calls can end before this one does: most modules save a hook."""
        if len(self._handles) == 1:
            self._handles.append(module.register_forward_pre_hook(self.enter, prepend=True))

    def detach(self) -> None:
        self.listener = None  # silences the copies, which we cannot reach
        for handle in self._handles:
            handle.remove()

    def enter(self, module: nn.Module, args: Any) -> None:
        if is_dynamo_compiling():
            _outside_graph(self.enter, module, args)
        elif self.listener is not None:
            self.listener._module_entered(self, module)

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if is_dynamo_compiling():
            _outside_graph(self.leave, module, args, kwargs, output)
        elif self.listener is not None:
            self.listener._module_left(self, module, args, kwargs, output)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleHooks":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleHooks, ()  # a pickled model loads with hooks that do nothing


Site = ModuleHooks  # Models that earlier releases have pickled use this name.


class ModelHooks:
    def __init__(self, model: nn.Module, listener: Listener, ignore: Sequence[Pattern]) -> None:
        self.by_module: dict[nn.Module, ModuleHooks] = {}
        self._model, self._model_index = model, ModelIndex(model)
        self._listener = listener
        self._ignore = ignore
        self._attach()
        self.root = self.by_module[model]

    def follow_changes(self) -> None:
        """Hook the modules that were added since the last call. Cheap when there are none."""
        if self._model_index.refresh():
            self._attach()

    def detach(self) -> None:
        while self.by_module:
            self.by_module.popitem()[1].detach()

    def unused_patterns(self) -> list[Pattern]:
        return [
            pattern
            for pattern in self._ignore
            if not any(_matches(pattern, s.name, module) for module, s in self.by_module.items())
        ]

    def _attach(self) -> None:
        names = {
            module: name
            for module, name in self._model_index.names.items()
            # TorchScript allows no hooks; its parent's frame still covers what it returns.
            if module is self._model or not isinstance(module, torch.jit.ScriptModule)
        }
        for module in self.by_module.keys() - names.keys():
            self.by_module.pop(module).detach()
        routes = Counter(_visits(self._model))
        for module, name in names.items():
            if module not in self.by_module:
                self.by_module[module] = ModuleHooks(self._listener)
                self.by_module[module].attach(module)
            site = self.by_module[module]
            if module._modules or module is self._model:
                site.announce_entry(module)
            site.name, site.routes = name, routes[module]
            site.ignored = any(_matches(pattern, name, module) for pattern in self._ignore)


def _visits(module: nn.Module, above: tuple[nn.Module, ...] = ()) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if child is not module and child not in above:
            yield from _visits(child, (*above, module))


def _matches(pattern: Pattern, name: str, module: nn.Module) -> bool:
    candidates = name, type(module).__name__
    if isinstance(pattern, str):
        return any(fnmatchcase(candidate, pattern) for candidate in candidates)
    return any(pattern.search(candidate) for candidate in candidates)


def _drop_copied_hooks(module: nn.Module, listener: Listener | None) -> None:
    """A deep copy arrives with the hooks of its original, and would report under that name."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            site = getattr(hook, "__self__", None)
            if isinstance(site, ModuleHooks) and site.listener in (listener, None):
                del hooks[key]
                module._forward_hooks_with_kwargs.pop(key, None)
                module._forward_hooks_always_called.pop(key, None)


@torch_internals.get("disable_dynamo", default=torch.compiler.disable)  # type: ignore[untyped-decorator]
def _outside_graph(hook: Any, *args: Any) -> None:
    hook(*args)
