"""Finds the module that a source line belongs to, since only `forward` fires a module's hooks."""

import inspect

from torch import nn

from pystate._common.lines import Line
from pystate._common.model_index import ModelIndex


def module_at(line: Line, model_index: ModelIndex, others: list[nn.Module]) -> str | None:
    """The name of the module whose method contains this line, if it is the only one of its class.

    `others` are the modules outside the model that the step has called. They have no names.
    """
    names_by_class: dict[type, list[str | None]] = {}
    for module, name in (*model_index.names.items(), *((other, None) for other in others)):
        for cls in type(module).__mro__:
            names_by_class.setdefault(cls, []).append(name)
    for cls, names in names_by_class.items():
        if len(names) == 1 and _defines_line(cls, line):
            return names[0]
    return None


def _defines_line(cls: type, line: Line) -> bool:
    methods = map(inspect.unwrap, filter(inspect.isfunction, vars(cls).values()))
    return any(
        (method.__code__.co_filename, number) == line
        for method in filter(inspect.isfunction, methods)
        for _, _, number in method.__code__.co_lines()
    )
