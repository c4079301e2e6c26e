"""What an exception shows of non-finite values: in its words, and in its frames' variables."""

import re
import traceback
from collections.abc import Callable, Iterator
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.lines import is_pystates, is_users_own
from pystate._common.nested import describe_path, walk
from pystate.kernels._unwrap import unobserved
from pystate.monitor._live.outputs import is_inexact
from pystate.monitor._live.step_scans import StepScans

_WORDS = re.compile(
    r"\b(nans?|infs?|infinit\w+|(non-?|not )finite|invalid (numeric|values))\b", re.I
)
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED", re.I)
# A mistake in the program raises these, whatever a tensor holds.
_NOT_ABOUT_VALUES = KeyError, TypeError, AttributeError, NameError, OSError, ImportError
_MOST_FRAMES, _MOST_VALUES_OF_A_VARIABLE = 6, 16


def is_worth_a_look(error: BaseException) -> bool:
    """Not Ctrl-C, and not a lack of memory, which a replay would only make worse."""
    if isinstance(error, (MemoryError, torch.OutOfMemoryError, StopIteration)):
        return False
    return isinstance(error, (Exception, SystemExit)) and not _OUT_OF_MEMORY.search(text_of(error))


def speaks_of_nonfinite(error: BaseException) -> bool:
    return not isinstance(error, _NOT_ABOUT_VALUES) and bool(_WORDS.search(text_of(error)))


def text_of(error: BaseException) -> str:
    """Its class and its message, on one line."""
    lines = traceback.format_exception_only(type(error), error)
    return " ".join(lines[0].split())


def frames_of(error: BaseException) -> list[FrameType]:
    """From the one that raised outwards."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]


def variables_in(frames: list[FrameType]) -> Iterator[tuple[FrameType, dict[str, Tensor]]]:
    """The floating-point tensors in the innermost frames, each by a name such as "x in f"."""
    outside = (frame for frame in frames if not is_pystates(frame.f_code.co_filename))
    for frame in islice(outside, _MOST_FRAMES):
        function = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
        place = "" if function == "<module>" else f" in {function}()"
        with unobserved():
            found = {
                describe_path(name, path) + place: value
                for name, variable in list(frame.f_locals.items())
                for path, value, _ in islice(walk(variable, _items), _MOST_VALUES_OF_A_VARIABLE)
                if is_inexact(value) and not isinstance(value, nn.Parameter)
            }
        yield frame, found


def nonfinite_variables(
    error: BaseException, frames: list[FrameType], is_computed: Callable[[Tensor], bool]
) -> dict[str, Tensor]:
    """Those that the step has computed, in the innermost frame that has any.

    Healthy runs hold masks of inf, and NaN for missing data. So unless the exception speaks of such
    values, only a NaN counts, and only in the frame that raised.
    """
    if isinstance(error, _NOT_ABOUT_VALUES):
        return {}
    is_about_them, is_exit = speaks_of_nonfinite(error), isinstance(error, SystemExit)
    for frame, variables in islice(variables_in(frames), None if is_about_them or is_exit else 1):
        # A library that refuses a value has been given it, whoever has computed it.
        is_library = frame is frames[0] and not is_users_own(frame.f_code.co_filename)
        is_refused, scans = is_library and is_about_them, StepScans()
        with unobserved():
            own = {name: x for name, x in variables.items() if is_refused or is_computed(x)}
            scans.add_each("variable", own.items())
            found = {
                name: own[name]
                for name, one in scans.take()[0].of("variable").items()
                if _counts(one, is_about_them, is_exit)
            }
        if found:
            return found
    return {}


def _counts(found: Any, is_about_them: bool, is_exit: bool) -> bool:
    if is_exit and not is_about_them:  # A script's own guard tests the loss.
        return bool(found.numel == 1 and not found.finite)
    return bool(found.nan_count or (is_about_them and found.posinf_count))


def _items(value: Any) -> Any:
    """Only the built-in containers are opened, since any other would run the user's code."""
    if type(value) in (list, tuple):
        return list(enumerate(value[:_MOST_VALUES_OF_A_VARIABLE]))
    return list(islice(value.items(), _MOST_VALUES_OF_A_VARIABLE)) if type(value) is dict else None
