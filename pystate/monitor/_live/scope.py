"""The modules and buffers that one outermost call involves, as flat lists that are built once."""

from collections.abc import Mapping
from operator import getitem
from typing import Any

from torch import nn

from pystate._common.model_index import qualified
from pystate.kernels._attributes import read_entries
from pystate.monitor._live.calls import Bypass, is_compiled


class Scope:
    """A module and its descendants. Once it is built, no method runs Python for each module.

    A step that calls the model's parts one by one pays for each part only once.
    """

    def __init__(self, root: nn.Module, names: Mapping[nn.Module, str]) -> None:
        self.root = root
        tree = list(root.modules())
        self.modules = [module for module in tree if module in names]
        self._attributes = tuple(map(vars, self.modules))
        # A TorchScript module's `_buffers` has keys, but cannot be iterated over.
        slots = [
            (module, key)
            for module in self.modules
            for key in module._buffers.keys()  # noqa: SIM118
        ]
        self.buffer_names = [qualified(names[module], key) for module, key in slots]
        self._tables = [module._buffers for module, _ in slots]
        self._keys = [key for _, key in slots]

        # Most `_modules` and `_buffers` dicts are empty, and checking that they still are is quick.
        children = [module._modules for module in tree if isinstance(module._modules, dict)]
        buffers = [module._buffers for module in self.modules if isinstance(module._buffers, dict)]
        self._empty = [table for table in children + buffers if not table]
        self._children = list(filter(None, children))
        self._children_snapshot = list(map(dict, self._children))
        self._buffers = list(filter(None, buffers))
        self._buffer_counts = list(map(len, self._buffers))

        self.bypass = Bypass(tree[1:])
        # Modules inside a compiled region are bypassed even in a sampled step. The compiler must
        # see them the same way in every step, or it would recompile.
        regions = filter(is_compiled, tree)
        compiled = {part for region in regions for part in region.modules() if part is not region}
        self.bypass_of_compiled = Bypass(compiled)

    def is_current(self) -> bool:
        """Whether no module or buffer has been added or removed."""
        return (
            self.bypass.is_current
            and not any(self._empty)
            and self._children == self._children_snapshot
            and list(map(len, self._buffers)) == self._buffer_counts
        )

    def modes(self) -> list[bool | None]:
        """Whether each module is in training mode. It is None for a TorchScript module."""
        return read_entries(self._attributes, "training")

    def buffers(self) -> list[Any]:
        """The current buffers. They are fetched each time, since a module may reassign them."""
        try:
            return list(map(getitem, self._tables, self._keys))
        except KeyError:
            self._buffer_counts = []  # A buffer has been deleted, so mark the scope as stale.
            return [
                dict(table.items()).get(key)
                for table, key in zip(self._tables, self._keys, strict=True)
            ]
