"""A method other than `forward` fires no hook, so its module is told by the line."""

import inspect

from torch import nn

from pystate._common.lines import Line
from pystate._common.model_index import ModelIndex


def module_at(line: Line, model_index: ModelIndex, others: list[nn.Module]) -> str | None:
    """The module whose method holds this line, if the step has only one of that class."""
    names: dict[type, list[str | None]] = {}
    for module, name in (*model_index.names.items(), *((one, None) for one in others)):
        for kind in type(module).__mro__:
            names.setdefault(kind, []).append(name)
    return next(
        (own[0] for kind, own in names.items() if len(own) == 1 and _holds(kind, line)), None
    )


def _holds(kind: type, line: Line) -> bool:
    methods = map(inspect.unwrap, filter(inspect.isfunction, vars(kind).values()))
    return any(
        (method.__code__.co_filename, number) == line
        for method in filter(inspect.isfunction, methods)
        for _, _, number in method.__code__.co_lines()
    )
