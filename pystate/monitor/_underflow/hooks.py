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
    """Is told when a hooked module's forward begins and ends."""

    def _module_entered(self, module_hooks: "ModuleHooks", module: nn.Module) -> None: ...

    def _module_left(
        self, module_hooks: "ModuleHooks", module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None: ...


class ModuleHooks:
    """The hooks of one module. A replica or a deep copy of the module calls this same object."""

    def __init__(self, listener: Listener | None = None) -> None:
        self.listener = listener
        self.name = ""
        self.ignored = False
        self.path_count = 1  # A shared module can be reached from the root by several paths.
        self._handles: list[RemovableHandle] = []

    def attach(self, module: nn.Module) -> None:
        _drop_copied_hooks(module, self.listener)
        hook = module.register_forward_hook(self.leave, with_kwargs=True, always_call=True)
        self._handles = [hook]

    def add_pre_hook(self, module: nn.Module) -> None:
        """Report the start of forward too. Only a module that calls others needs this hook."""
        if len(self._handles) == 1:
            self._handles.append(module.register_forward_pre_hook(self.enter, prepend=True))

    def detach(self) -> None:
        self.listener = None  # This silences the hooks on copies, which cannot be removed.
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
        return ModuleHooks, ()  # A pickled model loads with hooks that do nothing.


class ModelHooks:
    """The `ModuleHooks` of every module in a model."""

    def __init__(self, model: nn.Module, listener: Listener, ignore: Sequence[Pattern]) -> None:
        self.by_module: dict[nn.Module, ModuleHooks] = {}
        self._model = model
        self._model_index = ModelIndex(model)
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
            if not any(
                _matches(pattern, hooks.name, module) for module, hooks in self.by_module.items()
            )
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
        path_counts = Counter(_walk_all_paths(self._model))
        for module, name in names.items():
            if module not in self.by_module:
                self.by_module[module] = ModuleHooks(self._listener)
                self.by_module[module].attach(module)
            module_hooks = self.by_module[module]
            if module._modules or module is self._model:
                module_hooks.add_pre_hook(module)
            module_hooks.name = name
            module_hooks.path_count = path_counts[module]
            module_hooks.ignored = any(_matches(pattern, name, module) for pattern in self._ignore)


def _walk_all_paths(
    module: nn.Module, ancestors: tuple[nn.Module, ...] = ()
) -> Iterator[nn.Module]:
    """Yield each module once for every path that leads to it, without following cycles."""
    yield module
    for child in module.children():
        if child is not module and child not in ancestors:
            yield from _walk_all_paths(child, (*ancestors, module))


def _matches(pattern: Pattern, name: str, module: nn.Module) -> bool:
    candidates = name, type(module).__name__
    if isinstance(pattern, str):
        return any(fnmatchcase(candidate, pattern) for candidate in candidates)
    return any(pattern.search(candidate) for candidate in candidates)


def _drop_copied_hooks(module: nn.Module, listener: Listener | None) -> None:
    """Remove the hooks that a deep copy inherits, which would report under the original's name."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            owner = getattr(hook, "__self__", None)
            if isinstance(owner, ModuleHooks) and owner.listener in (listener, None):
                del hooks[key]
                module._forward_hooks_with_kwargs.pop(key, None)
                module._forward_hooks_always_called.pop(key, None)


@torch_internals.get("disable_dynamo", default=torch.compiler.disable)  # type: ignore[untyped-decorator]
def _outside_graph(hook: Any, *args: Any) -> None:
    hook(*args)
