"""Looks for signs of non-finite values in an exception's message and its frames' variables."""

import dis
import re
import traceback
from collections.abc import Callable, Iterator
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.lines import is_pystate_file, is_user_code
from pystate._common.nested import describe_path, walk
from pystate._instrument.copies import is_inexact
from pystate.kernels._unwrap import unobserved
from pystate.monitor._records.scans import scans_of

_NONFINITE_WORDS = re.compile(
    r"\b(nans?|infs?|infinit\w+|(non-?|not )finite|invalid (numeric|values)|between 0 and 1)\b",
    re.I,
)
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED", re.I)
# A mistake in the program raises these, whatever a tensor holds.
_PROGRAMMING_ERRORS = LookupError, TypeError, AttributeError, NameError, OSError, ImportError
_MAX_FRAMES = 6
_MAX_VALUES_PER_VARIABLE = 16


def is_worth_examining(error: BaseException) -> bool:
    """Whether to examine an exception. Ctrl-C is left alone, and a replay would worsen an OOM."""
    is_failure = isinstance(error, (Exception, SystemExit)) and not isinstance(error, StopIteration)
    return is_failure and not is_out_of_memory(error)


def is_out_of_memory(error: BaseException) -> bool:
    is_known_class = isinstance(error, (MemoryError, torch.OutOfMemoryError))
    return is_known_class or bool(_OUT_OF_MEMORY.search(text_of(error)))


def mentions_nan_or_inf(error: BaseException) -> bool:
    """Whether the exception's message suggests a NaN or an inf."""
    return not is_programming_error(error) and bool(_NONFINITE_WORDS.search(text_of(error)))


def is_programming_error(error: BaseException) -> bool:
    """Whether the exception is a programming error, which no tensor's values explain."""
    return isinstance(error, _PROGRAMMING_ERRORS)


def chain_of(error: BaseException) -> list[BaseException]:
    """The exception, followed by its causes or contexts."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def text_of(error: BaseException) -> str:
    """The exception's class and message, on one line."""
    lines = traceback.format_exception_only(type(error), error)
    return " ".join(lines[0].split())


def frames_of(error: BaseException) -> list[FrameType]:
    """The traceback's frames, innermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]


def variables_in(frames: list[FrameType]) -> Iterator[tuple[FrameType, dict[str, Tensor]]]:
    """Yield the innermost frames, each with its floating-point tensors by names like "x in f()"."""
    outside = (frame for frame in frames if not is_pystate_file(frame.f_code.co_filename))
    for frame in islice(outside, _MAX_FRAMES):
        function = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
        place = "" if function == "<module>" else f" in {function}()"
        with unobserved():
            tensors = {
                describe_path(name, path) + place: value
                for name, variable in list(frame.f_locals.items())
                for path, value, _ in islice(walk(variable, _items), _MAX_VALUES_PER_VARIABLE)
                if is_inexact(value) and not isinstance(value, nn.Parameter)
            }
        yield frame, tensors


def nonfinite_variables(
    error: BaseException, frames: list[FrameType], is_computed: Callable[[Tensor], bool]
) -> dict[str, Tensor]:
    """The non-finite tensors that the step has computed, in the innermost frame that has any.

    Healthy runs hold masks of inf, and NaN for missing data. So unless its message mentions such
    values, the exception must be an exit or come from a `raise` or an `assert`. Then only a loss
    counts, or a NaN in the frame that raised.
    """
    mentions_nonfinite = mentions_nan_or_inf(error)
    is_exit = isinstance(error, SystemExit)
    if is_programming_error(error) or not (mentions_nonfinite or is_exit or is_from_a_check(error)):
        return {}
    for frame, variables in variables_in(frames):
        is_innermost = frame is frames[0]
        # If a library rejects a value, the value counts even if the step did not compute it.
        is_rejected = (
            mentions_nonfinite and is_innermost and not is_user_code(frame.f_code.co_filename)
        )
        with unobserved():
            candidates = {
                name: tensor
                for name, tensor in variables.items()
                if is_rejected or is_computed(tensor)
            }
            nonfinite = {}
            for name, scan in scans_of(candidates.items()).items():
                is_loss = scan.numel == 1 and (is_exit or candidates[name].requires_grad)
                is_relevant_frame = mentions_nonfinite or (is_innermost and not is_exit)
                is_suspicious = scan.nan_count or (mentions_nonfinite and scan.posinf_count)
                if (is_loss and not scan.finite) or (is_relevant_frame and is_suspicious):
                    nonfinite[name] = candidates[name]
        if nonfinite:
            return nonfinite
    return {}


def is_from_a_check(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` raised the exception, rather than an operation."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    code = None if trace is None else trace.tb_frame.f_code.co_code[trace.tb_lasti]
    return code == dis.opmap["RAISE_VARARGS"]


def _items(value: Any) -> Any:
    """The first items of a built-in container, or None. Other containers would run user code."""
    if type(value) in (list, tuple):
        return list(enumerate(value[:_MAX_VALUES_PER_VARIABLE]))
    return list(islice(value.items(), _MAX_VALUES_PER_VARIABLE)) if type(value) is dict else None
