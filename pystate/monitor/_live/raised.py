"""What an exception shows of non-finite values: in its words, and in its frames' variables."""

import dis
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
    r"\b(nans?|infs?|infinit\w+|(non-?|not )finite|invalid (numeric|values)|between 0 and 1)\b",
    re.I,
)
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED", re.I)
# A mistake in the program raises these, whatever a tensor holds.
_NOT_ABOUT_VALUES = LookupError, TypeError, AttributeError, NameError, OSError, ImportError
_MOST_FRAMES, _MOST_VALUES_OF_A_VARIABLE = 6, 16


def is_worth_a_look(error: BaseException) -> bool:
    """Not Ctrl-C, and not a lack of memory, which a replay would only make worse."""
    if isinstance(error, (MemoryError, torch.OutOfMemoryError, StopIteration)):
        return False
    return isinstance(error, (Exception, SystemExit)) and not _OUT_OF_MEMORY.search(text_of(error))


def speaks_of_nonfinite(error: BaseException) -> bool:
    return not is_a_slip(error) and bool(_WORDS.search(text_of(error)))


def is_a_slip(error: BaseException) -> bool:
    return isinstance(error, _NOT_ABOUT_VALUES)


def chain_of(error: BaseException) -> list[BaseException]:
    """It, and those that it was raised in the place of."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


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
    values, it has to come from a check, and only a loss or a NaN beside the check counts.
    """
    is_about_them, is_exit = speaks_of_nonfinite(error), isinstance(error, SystemExit)
    if is_a_slip(error) or not (is_about_them or is_exit or _is_from_a_check(error)):
        return {}
    for frame, variables in variables_in(frames):
        is_innermost, scans = frame is frames[0], StepScans()
        # A library that refuses a value has been given it, whoever has computed it.
        is_refused = is_about_them and is_innermost and not is_users_own(frame.f_code.co_filename)
        with unobserved():
            own = {name: x for name, x in variables.items() if is_refused or is_computed(x)}
            scans.add_each("variable", own.items())
            found = {}
            for name, one in scans.take()[0].of("variable").items():
                is_loss = one.numel == 1 and (is_exit or own[name].requires_grad)
                is_beside = is_about_them or (is_innermost and not is_exit)
                is_odd = one.nan_count or (is_about_them and one.posinf_count)
                if (is_loss and not one.finite) or (is_beside and is_odd):
                    found[name] = own[name]
        if found:
            return found
    return {}


def _is_from_a_check(error: BaseException) -> bool:
    """From a `raise` or an `assert`, and not from inside an operation."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    code = None if trace is None else trace.tb_frame.f_code.co_code[trace.tb_lasti]
    return code == dis.opmap["RAISE_VARARGS"]


def _items(value: Any) -> Any:
    """Only the built-in containers are opened, since any other would run the user's code."""
    if type(value) in (list, tuple):
        return list(enumerate(value[:_MOST_VALUES_OF_A_VARIABLE]))
    return list(islice(value.items(), _MOST_VALUES_OF_A_VARIABLE)) if type(value) is dict else None
