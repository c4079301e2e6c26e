"""Looks up a model's modules, parameters and buffers by name, and follows changes to the model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.wrappers import is_parallel_wrapper, wrapped_by

_CHILDREN = attrgetter("_modules")


class ModelIndex:
    """The qualified name of each module in a model, with access to their parameters and buffers.

    With `hides_parallel`, a module has the same name as the DDP or FSDP wrapper around it.
    """

    def __init__(self, model: nn.Module, *, hides_parallel: bool = False) -> None:
        self.model = model
        self._hides_parallel = hides_parallel
        self.names: dict[nn.Module, str] = {}
        self._children: list[Any] | None = None
        self.refresh()

    def refresh(self) -> bool:
        """Rebuild the names if a module was added or removed, and return whether one was.

        For an unchanged model, no Python code runs for each module.
        """
        if list(map(_CHILDREN, self.names)) == self._children:
            return False
        self.names = {module: name for name, module in self.model.named_modules()}
        if self._hides_parallel and any(map(is_parallel_wrapper, self.names)):
            self.names = {
                module: self._without(is_parallel_wrapper, name)
                for module, name in self.names.items()
            }
        # A TorchScript module's `_modules` is not a dict, and never changes.
        self._children = [
            dict(table) if isinstance(table, dict) else table
            for table in map(_CHILDREN, self.names)
        ]
        return True

    def parameters(self) -> dict[str, Tensor]:
        """Return the parameters by name. A tied parameter appears once, under its first name."""
        first_names: dict[Tensor, str] = {}
        for name, _, _, parameter in self._slots("_parameters"):
            first_names.setdefault(parameter, name)
        return {name: parameter for parameter, name in first_names.items()}

    def buffers(self) -> dict[str, Tensor]:
        """Return the buffers by name, except bool buffers, which are masks."""
        return {name: buffer for name, _, _, buffer in self.buffer_slots()}

    def buffer_slots(self) -> list[tuple[str, nn.Module, str, Tensor]]:
        """Return (qualified name, module, key, buffer) for each buffer that is not bool."""
        return [slot for slot in self._slots("_buffers") if slot[3].dtype != torch.bool]

    def devices(self) -> set[torch.device]:
        return {parameter.device for _, _, _, parameter in self._slots("_parameters")}

    def plain_name(self, name: str) -> str:
        """Return the name as it would be without any wrapper around the model or its parts."""
        return self._without(lambda _: True, name)

    def _without(self, is_hidden: Callable[[nn.Module], bool], name: str) -> str:
        """Drop the parts of a name that the wrappers chosen by `is_hidden` add, if it has them."""
        module, kept = self.model, []
        for part in name.split(".") if name else ():
            while part not in module._modules and is_parallel_wrapper(module):
                module = wrapped_by(module) or module
            # A TorchScript module's `_modules` has no `get`.
            child = module._modules[part] if part in module._modules else None  # noqa: SIM401
            if child is None or child is not wrapped_by(module) or not is_hidden(module):
                kept.append(part)
            module = module if child is None else child
        return ".".join(kept)

    def _slots(self, attribute: str) -> Iterator[tuple[str, nn.Module, str, Any]]:
        for module, prefix in self.names.items():
            for key, tensor in getattr(module, attribute).items():
                if tensor is not None and not nn.parameter.is_lazy(tensor):
                    yield qualified(prefix, key), module, key, tensor


@contextmanager
def keeping_modes(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Restore each module's training or eval mode when the block ends."""
    modes = [(module, module.training) for module in modules]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def qualified(owner: str, key: str) -> str:
    return f"{owner}.{key}" if owner else key


def owner_of(name: str) -> str:
    return name.rpartition(".")[0]
