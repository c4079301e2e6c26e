"""A frame is one module call: which values it records, and how it is printed.

The printed text is that of transformers, character for character, since people parse and diff it.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from pystate._common.nested import Path, describe_path, tensor_leaves
from pystate.kernels import Scan, scan

INDENT = " " * 17
COLUMNS = "abs min  abs max  metadata"

# A value's name, the path below that, and whether it is *quiet*. Values that transformers does not
# look at are: they are printed only when at fault, and a -inf in them is a mask.
Label = tuple[str, Path, bool]

_CONTAINERS = (tuple, list, Mapping)
_OUTPUT: Label = ("output", (), False)


class Frame(NamedTuple):
    module_name: str
    class_name: str
    labels: list[Label]
    results: list[Any]  # a Scan, an Unreadable, or the text for what was no tensor
    starts_batch: int | None


def collect(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> tuple[list[Label], list[object]]:
    """The labels of a call's values, and for each a tensor or the text that stands for it."""
    labels: list[Label] = []
    items: list[object] = []
    for name, parameter in module._parameters.items():
        if parameter is not None and not (items and id(parameter) in map(id, items)):
            labels.append((name, (), False))
            items.append(parameter)
    for index, value in enumerate(args):
        _add("input", (index,), value, labels, items)
    for key, value in kwargs.items():
        if value is not None:
            _add_quietly("kwargs", (key,), value, labels, items)
    if isinstance(output, Tensor):
        labels.append(_OUTPUT)
        items.append(output)
    elif isinstance(output, tuple):
        for index, value in enumerate(output):
            if isinstance(value, tuple):
                for inner_index, inner in enumerate(value):
                    _add("output", (index, inner_index), inner, labels, items)
            else:
                _add("output", (index,), value, labels, items)
    else:
        _add("output", (), output, labels, items)
    return labels, items


def _add(name: str, path: Path, value: Any, labels: list[Label], items: list[object]) -> None:
    labels.append((name, path, False))
    if isinstance(value, Tensor):
        items.append(value)
    elif value is None:
        items.append("None")
    else:
        items.append("not a tensor")
        _add_quietly(name, path, value, labels, items)


def _add_quietly(
    name: str, path: Path, value: Any, labels: list[Label], items: list[object]
) -> None:
    if isinstance(value, Tensor):
        if value.dtype.is_floating_point or value.dtype.is_complex:
            labels.append((name, path, True))
            items.append(value)
    elif isinstance(value, _CONTAINERS):
        for leaf_path, leaf in tensor_leaves(value, path):
            _add_quietly(name, leaf_path, leaf, labels, items)


def complaints(frame: Frame) -> list[str]:
    """One line for each fault in a frame."""
    return [
        line
        for (name, path, quiet), result in zip(frame.labels, frame.results, strict=True)
        if _at_fault(result, quiet)
        for line in _complain(result, describe_path(name, path), quiet)
    ]


def format_frame(frame: Frame) -> str:
    return "\n".join(_lines(frame))


def _lines(frame: Frame) -> Iterator[str]:
    if frame.starts_batch is not None:
        yield f"\n\n{INDENT} *** Starting batch number={frame.starts_batch} ***"
        yield COLUMNS
    yield f"{INDENT} {frame.module_name} {frame.class_name}"
    for (name, path, quiet), result in zip(frame.labels, frame.results, strict=True):
        if not quiet or _at_fault(result, quiet):
            yield _line(result, describe_path(name, path))


def _line(result: object, context: str) -> str:
    if isinstance(result, Scan):
        return f"{result.abs_min:8.2e} {result.abs_max:8.2e} {context}"
    return f"{result if isinstance(result, str) else 'unreadable':>17} {context}"


def _at_fault(result: object, quiet: bool) -> bool:
    if not isinstance(result, Scan) or result.finite:
        return False
    return not quiet or result.nan_count > 0 or result.posinf_count > 0


def _complain(result: Scan, context: str, quiet: bool) -> Iterator[str]:
    if result.nan_count:
        yield f"{context} has nans"
    if result.posinf_count or (result.neginf_count and not quiet):
        yield f"{context} has infs"


def get_abs_min_max(var: Tensor, ctx: str) -> str:
    """Return a line of the trace: the smallest and largest magnitude in `var`, then `ctx`."""
    return _line(scan(var), ctx)


def detect_overflow(var: Tensor, ctx: str) -> bool:
    """Return whether `var` holds a NaN or an inf. If so, print which, under the name `ctx`."""
    result = scan(var)
    if result.finite:
        return False
    print(*_complain(result, ctx, quiet=False), sep="\n")
    return True
