"""A frame is one module call: which values it records, and how it is printed.

The printed text is that of transformers, character for character, since people parse and diff it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from pystate._common.nested import Path, describe_path, leaves
from pystate.kernels import Scan, scan

INDENT = " " * 17
COLUMNS = "abs min  abs max  metadata"


class Frame(NamedTuple):
    """`outline` is that of `(parameters, args, kwargs, output)`, as `ScanLog.append_tree` gives it.

    Most frames are never looked at, so their values are named only then.
    """

    module_name: str
    class_name: str
    outline: Any
    results: list[Any]  # a Scan or an Unreadable for each tensor
    starts_batch: int | None


class _FrameValue(NamedTuple):
    name: str
    result: object  # that of a tensor, or the text for what was none
    quiet: bool = False
    """transformers does not look at it. So it is printed only when at fault, and -inf is a mask."""


def complaints(frame: Frame) -> list[str]:
    """One line for each fault in a frame."""
    return [line for value in _values(frame) for line in _complain(*value)]


def format_frame(frame: Frame) -> str:
    return "\n".join(_lines(frame))


def _lines(frame: Frame) -> Iterator[str]:
    if frame.starts_batch is not None:
        yield f"\n\n{INDENT} *** Starting batch number={frame.starts_batch} ***"
        yield COLUMNS
    yield f"{INDENT} {frame.module_name} {frame.class_name}"
    for value in _values(frame):
        if not value.quiet or _complain(*value):
            yield _line(value.result, value.name)


def _values(frame: Frame) -> Iterator[_FrameValue]:
    def shown(root: str, path: Path, part: Any) -> Iterator[_FrameValue]:
        if isinstance(part, int):
            yield _FrameValue(describe_path(root, path), frame.results[part])
        else:
            yield _FrameValue(describe_path(root, path), "None" if part is None else "not a tensor")
            yield from quiet(root, path, part)

    def quiet(root: str, path: Path, part: Any) -> Iterator[_FrameValue]:
        for own, place in leaves(part, path):
            if isinstance(place, int):
                yield _FrameValue(describe_path(root, own), frame.results[place], True)

    parameters, args, kwargs, output = frame.outline
    first_names = {place: name for name, place in reversed(parameters.items())}
    for name, place in parameters.items():
        if place is not None and first_names[place] == name:
            yield from shown(name, (), place)
    for index, part in enumerate(args):
        yield from shown("input", (index,), part)
    yield from quiet("kwargs", (), kwargs)
    if not isinstance(output, tuple):
        yield from shown("output", (), output)
        return
    for index, part in enumerate(output):
        if isinstance(part, tuple):
            for inner_index, inner in enumerate(part):
                yield from shown("output", (index, inner_index), inner)
        else:
            yield from shown("output", (index,), part)


def _line(result: object, context: str) -> str:
    if isinstance(result, Scan):
        return f"{result.abs_min:8.2e} {result.abs_max:8.2e} {context}"
    return f"{result if isinstance(result, str) else 'unreadable':>17} {context}"


def _complain(name: str, result: object, quiet: bool = False) -> list[str]:
    if not isinstance(result, Scan):
        return []
    infs = result.posinf_count or (result.neginf_count and not quiet)
    return [
        f"{name} has {what}" for what, has in (("nans", result.nan_count), ("infs", infs)) if has
    ]


def get_abs_min_max(var: Tensor, ctx: str) -> str:
    """Return a line of the trace: the smallest and largest magnitude in `var`, then `ctx`."""
    return _line(scan(var), ctx)


def detect_overflow(var: Tensor, ctx: str) -> bool:
    """Return whether `var` holds a NaN or an inf. If so, print which, under the name `ctx`."""
    result = scan(var)
    if result.finite:
        return False
    print(*_complain(ctx, result), sep="\n")
    return True
