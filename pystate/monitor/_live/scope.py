"""What one outermost call involves, as flat lists that are built once."""

from collections.abc import Mapping
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.anatomy import Anatomy, qualified
from pystate.monitor._live.calls import Bypass, is_compiled

_TRAINING, _BUFFERS, _DEVICE = map(attrgetter, ("training", "_buffers", "device"))


class Scope:
    """A module and those below it. No method runs Python for each of them.

    So a step that calls the model's parts one by one pays for each part once.
    """

    def __init__(self, root: nn.Module, names: Mapping[nn.Module, str]) -> None:
        self._tree = Anatomy(root)
        self.modules = [module for module in self._tree.names if module in names]
        self._buffer_counts = self._count_buffers()
        # A TorchScript module's table has keys, but cannot be iterated over.
        slots = [(one, key) for one in self.modules for key in one._buffers.keys()]  # noqa: SIM118
        self.buffer_names = [qualified(names[module], key) for module, key in slots]
        self._owners, self._keys = [one for one, _ in slots], [key for _, key in slots]

        inner = list(self._tree.names)[1:]
        self.bypass = Bypass(inner)
        # The compiler must meet the same modules in every step, or it would compile them again.
        regions = filter(is_compiled, self._tree.names)
        compiled = {one for region in regions for one in region.modules() if one is not region}
        self.bypass_when_sampled = Bypass(compiled)

    def is_current(self) -> bool:
        return (
            self.bypass.is_current
            and not self._tree.refresh()
            and self._count_buffers() == self._buffer_counts
        )

    def modes(self) -> list[bool]:
        """Whether each module is in training mode."""
        return list(map(_TRAINING, self.modules))

    def buffers(self) -> list[Any]:
        """They are fetched anew, because a module may assign other tensors, or None."""
        tables = list(map(_BUFFERS, self._owners))
        try:
            return list(map(getitem, tables, self._keys))
        except KeyError:
            self._buffer_counts = []  # One has been deleted, so this scope is out of date.
            return [x[key] if key in x else None for x, key in zip(tables, self._keys, strict=True)]  # noqa: SIM401

    def distinct_buffers(self) -> dict[str, Any]:
        """By name. A tensor that several modules share stands once."""
        buffers = self.buffers()
        names, tensors = (
            dict(zip(map(id, buffers), x, strict=True)) for x in (self.buffer_names, buffers)
        )
        return dict(zip(names.values(), tensors.values(), strict=True))

    def _count_buffers(self) -> list[int]:
        return list(map(len, map(_BUFFERS, self.modules)))


class Devices:
    """The devices of a model's parameters, read off one parameter for each."""

    def __init__(self, anatomy: Anatomy) -> None:
        by_device = {one.device: one for one in anatomy.model.parameters()}
        self._parameters: list[Tensor] = list(by_device.values())

    def current(self) -> set[torch.device]:
        return set(map(_DEVICE, self._parameters))
