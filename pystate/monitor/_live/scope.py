"""What one outermost call involves, as flat lists that are built once."""

from collections.abc import Mapping
from operator import getitem
from typing import Any

from torch import nn

from pystate._common.model_index import qualified
from pystate.kernels._attributes import read_entries
from pystate.monitor._live.calls import Bypass, is_compiled


class Scope:
    """A module and those below it. No method runs Python for each of them.

    So a step that calls the model's parts one by one pays for each part once.
    """

    def __init__(self, root: nn.Module, names: Mapping[nn.Module, str]) -> None:
        self.root, tree = root, list(root.modules())
        self.modules = [module for module in tree if module in names]
        self._attributes = tuple(map(vars, self.modules))
        # A TorchScript module's table has keys, but cannot be iterated over.
        slots = [(one, key) for one in self.modules for key in one._buffers.keys()]  # noqa: SIM118
        self.buffer_names = [qualified(names[module], key) for module, key in slots]
        self._tables, self._keys = [one._buffers for one, _ in slots], [key for _, key in slots]

        # Most tables are empty, and it is quickest to check that they still are.
        children = [one._modules for one in tree if isinstance(one._modules, dict)]
        buffers = [one._buffers for one in self.modules if isinstance(one._buffers, dict)]
        self._empty = [table for table in children + buffers if not table]
        self._children = list(filter(None, children))
        self._children_then = list(map(dict, self._children))
        self._buffers = list(filter(None, buffers))
        self._buffer_counts = list(map(len, self._buffers))

        self.bypass = Bypass(tree[1:])
        # The compiler must meet the same modules in every step, or it would compile them again.
        regions = filter(is_compiled, tree)
        compiled = {one for region in regions for one in region.modules() if one is not region}
        self.bypass_of_compiled = Bypass(compiled)

    def is_current(self) -> bool:
        """Whether no module or buffer has been added or removed."""
        return (
            self.bypass.is_current
            and not any(self._empty)
            and self._children == self._children_then
            and list(map(len, self._buffers)) == self._buffer_counts
        )

    def modes(self) -> list[bool | None]:
        """Whether each module is in training mode. It is None for a TorchScript module."""
        return read_entries(self._attributes, "training")

    def buffers(self) -> list[Any]:
        """They are fetched anew, because a module may assign other tensors, or None."""
        try:
            return list(map(getitem, self._tables, self._keys))
        except KeyError:
            self._buffer_counts = []  # One has been deleted, so this scope is out of date.
            return [
                dict(x.items()).get(key) for x, key in zip(self._tables, self._keys, strict=True)
            ]
