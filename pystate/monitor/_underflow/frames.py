"""Names and prints the values of a frame, which is the record of one module call.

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
    """The record of one module call.

    `outline` mirrors `(parameters, args, kwargs, output)`, as `ScanLog.append_tree` returns it:
    each tensor is replaced by its index in `results`. Most frames are never printed, so their
    values get names only on demand.
    """

    module_name: str
    class_name: str
    outline: Any
    results: list[Any]  # Each tensor has a Scan or an Unreadable.
    starts_batch: int | None  # This is the batch's number on its first frame, and otherwise None.


class _FrameValue(NamedTuple):
    """One value of a frame, which prints as one line."""

    name: str
    result: object  # This is a tensor's scan, or the text to print for any other value.
    quiet: bool = False
    """Whether transformers ignores this value. If so, it is printed only when it is at fault, and
    a -inf in it is taken for a mask."""


def fault_lines(frame: Frame) -> list[str]:
    """A line such as "output has nans" for each fault in the frame."""
    return [line for value in _values(frame) for line in _value_faults(*value)]


def format_frame(frame: Frame) -> str:
    return "\n".join(_lines(frame))


def _lines(frame: Frame) -> Iterator[str]:
    if frame.starts_batch is not None:
        yield f"\n\n{INDENT} *** Starting batch number={frame.starts_batch} ***"
        yield COLUMNS
    yield f"{INDENT} {frame.module_name} {frame.class_name}"
    for value in _values(frame):
        if not value.quiet or _value_faults(*value):
            yield _line(value.result, value.name)


def _values(frame: Frame) -> Iterator[_FrameValue]:
    """The frame's values with their names, in the order in which transformers prints them."""

    def shown(root: str, path: Path, part: Any) -> Iterator[_FrameValue]:
        if isinstance(part, int):
            yield _FrameValue(describe_path(root, path), frame.results[part])
        else:
            yield _FrameValue(describe_path(root, path), "None" if part is None else "not a tensor")
            yield from quiet(root, path, part)

    def quiet(root: str, path: Path, part: Any) -> Iterator[_FrameValue]:
        for leaf_path, result_index in leaves(part, path):
            if isinstance(result_index, int):
                yield _FrameValue(describe_path(root, leaf_path), frame.results[result_index], True)

    parameters, args, kwargs, output = frame.outline
    first_names = {result_index: name for name, result_index in reversed(parameters.items())}
    for name, result_index in parameters.items():
        if result_index is not None and first_names[result_index] == name:
            yield from shown(name, (), result_index)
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


def _value_faults(name: str, result: object, quiet: bool = False) -> list[str]:
    if not isinstance(result, Scan):
        return []
    lines = []
    if result.nan_count:
        lines.append(f"{name} has nans")
    if result.posinf_count or (result.neginf_count and not quiet):
        lines.append(f"{name} has infs")
    return lines


def get_abs_min_max(var: Tensor, ctx: str) -> str:
    """Format a tensor's smallest and largest magnitude as DebugUnderflowOverflow prints them.

    Args:
        var: The tensor to measure.
        ctx: A label, which ends the line.

    Returns:
        A line such as "5.00e-01 2.00e+00 weight".
    """
    return _line(scan(var), ctx)


def detect_overflow(var: Tensor, ctx: str) -> bool:
    """Check a tensor for NaN and inf, and print a line such as "logits has nans" for each.

    Args:
        var: The tensor to check.
        ctx: The tensor's name in the printed lines.

    Returns:
        Whether the tensor holds a NaN or an inf.
    """
    result = scan(var)
    if result.finite:
        return False
    print(*_value_faults(ctx, result), sep="\n")
    return True
