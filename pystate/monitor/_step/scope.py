"""The modules and buffers that one outermost call involves, as flat lists that are built once."""

from collections.abc import Mapping
from functools import partial
from operator import getitem
from typing import Any

from torch import nn

from pystate._common.model_index import qualified
from pystate._instrument.intercept import Bypass, is_compiled
from pystate.kernels._attributes import are_unchanged, read_entries


class Scope:
    """A module and its descendants. Once it is built, no method runs Python for each module.

    A step that calls the model's parts one by one pays for each part only once. `row_module` stays
    intercepted in every step.
    """

    def __init__(self, root: nn.Module, names: Mapping[nn.Module, str], row_module: Any) -> None:
        self.root = root
        tree = list(root.modules())
        self.has_ddp = any(isinstance(one, nn.parallel.DistributedDataParallel) for one in tree)
        self.modules = [module for module in tree if module in names]
        self.modes = partial(read_entries, tuple(map(vars, self.modules)), "training")
        """Returns whether each module is in training mode, or None for a TorchScript module."""

        # A TorchScript module's `_buffers` has keys, but cannot be iterated over.
        slots = [
            (module, key)
            for module in self.modules
            for key in module._buffers.keys()  # noqa: SIM118
        ]
        self.buffer_names = [qualified(names[module], key) for module, key in slots]
        self._tables = [module._buffers for module, _ in slots]
        self._keys = [key for _, key in slots]

        children = [module._modules for module in tree if isinstance(module._modules, dict)]
        buffers = [module._buffers for module in self.modules if isinstance(module._buffers, dict)]
        tables: tuple[Any, ...] = *children, *buffers
        values = tuple(child for table in children for child in table.values())
        self.is_unchanged = partial(are_unchanged, tables, tuple(map(len, tables)), values)
        """Returns whether no module or buffer has been added or removed."""

        self.bypass = Bypass(module for module in tree[1:] if module is not row_module)
        # Modules inside a compiled region are bypassed even in a sampled step. The compiler must
        # see them the same way in every step, or it would recompile.
        regions = filter(is_compiled, tree)
        compiled = {part for region in regions for part in region.modules() if part is not region}
        self.bypass_of_compiled = Bypass(compiled)

    def buffers(self) -> list[Any]:
        """The current buffers. They are fetched each time, since a module may reassign them."""
        try:
            return list(map(getitem, self._tables, self._keys))
        except KeyError:
            self.is_unchanged = partial(bool)  # A buffer has been replaced by another.
            return [
                dict(table.items()).get(key)
                for table, key in zip(self._tables, self._keys, strict=True)
            ]
