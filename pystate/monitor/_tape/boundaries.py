"""Takes the tape off inside the calls that a function mode would change.

A mode turns off the fast path of TransformerEncoder, which changes its results. One that writes a
tape would have dynamo compile again at each call. And the operations inside a custom Function do
not show its backward. So each such call is one entry. Loading and clipping are not noted at all.
"""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn.utils import clip_grad

from pystate._common import torch_internals
from pystate._common.patching import replaced
from pystate.monitor._live.calls import (
    intercept_all_modules,
    never_compiled,
    passes_to_the_compiler,
)
from pystate.monitor._tape.recorder import TapeRecorder, this_thread


class CompiledFunction(partial[Any]):
    """Stands for a compiled function on the tape. A replay runs it as plain Python."""


class _SharedPatches:
    """They are made for the first user, and undone after the last."""

    def __init__(self, make: Callable[[ExitStack], None]) -> None:
        self._make, self._undo, self._users = make, ExitStack(), 0

    def __enter__(self) -> None:
        self._users += 1
        if self._users == 1:
            self._make(self._undo)

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            self._undo.close()


@contextmanager
def without_tape() -> Iterator[None]:
    recorder, this_thread.recorder = this_thread.recorder, None
    was_on = recorder is not None and recorder.take_off()
    try:
        yield
    finally:
        this_thread.recorder = recorder
        if recorder is not None and was_on:
            recorder.put_on()


@passes_to_the_compiler
def _as_one_entry(callee: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := this_thread.recorder) is None or not _step_aside(
        recorder, callee, args, kwargs
    ):
        return call(*args, **kwargs)
    try:
        call, entry = recorder.begin_call(callee, call, args, kwargs)
        result = call(*args, **kwargs)
    finally:
        recorder.put_on()
    recorder.end_call(entry, result)
    return result


@never_compiled
def _step_aside(recorder: TapeRecorder, callee: Any, args: Any, kwargs: Any) -> bool:
    return not recorder.opens(callee, (args, kwargs)) and recorder.take_off()


def _untaped(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def untaped(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return function(*args, **kwargs)
        with without_tape():
            return function(*args, **kwargs)

    return untaped


def _patch_eager_calls(undo: ExitStack) -> None:
    # This class lies below Function, so an `apply` that was bound long ago comes here too.
    @passes_to_the_compiler
    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        native = super(torch_internals.SingleLevelFunction, cls).apply
        return _as_one_entry(cls.apply, native, *args, **kwargs)

    swap = torch.utils.swap_tensors

    # Torch refuses to swap a tensor that has a weak reference, as `module.to()` may have to.
    @wraps(swap)
    def forget_and_swap(t1: Any, t2: Any) -> None:
        if (recorder := this_thread.recorder) is not None:
            recorder.forget([t1, t2])
        with without_tape():
            swap(t1, t2)

    undo.enter_context(replaced(torch_internals.SingleLevelFunction, "apply", classmethod(apply)))
    undo.enter_context(replaced(torch.utils, "swap_tensors", forget_and_swap))
    # No loss depends on loading or clipping in a way that a replay could repeat.
    for owner, name in (
        (torch_internals.DataLoaderIterator, "__next__"),
        (clip_grad, "_get_total_norm"),
        (clip_grad, "_clip_grads_with_norm_"),
    ):
        undo.enter_context(replaced(owner, name, _untaped(getattr(owner, name))))
    intercept_all_modules(_as_one_entry)
    undo.callback(intercept_all_modules, None)


def _patch_compiled_functions(undo: ExitStack) -> None:
    """What torch.compile returns holds the function in a closure, and there we go between them."""
    compile_ = torch_internals.DynamoContext.__call__
    (code,) = (x for x in compile_.__code__.co_consts if getattr(x, "co_name", 0) == _WRAPPER)

    def intercept(compiled: Any) -> Any:
        if type(compiled) is FunctionType and compiled.__code__ is code:
            cell = (compiled.__closure__ or ())[code.co_freevars.index("fn")]
            if not isinstance(cell.cell_contents, _Between):
                cell.cell_contents = _Between(cell.cell_contents)
        return compiled

    @wraps(compile_)
    def compile_and_intercept(context: Any, function: Any) -> Any:
        return intercept(compile_(context, function))

    for found in gc.get_referrers(code):
        intercept(found)
    undo.enter_context(replaced(torch_internals.DynamoContext, "__call__", compile_and_intercept))


class _Between:
    """It stays when the tape has stopped, and then passes each call on."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._callee = function, CompiledFunction(function)

    @passes_to_the_compiler
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return self._function(*args, **kwargs)
        return _as_one_entry(self._callee, self._function, *args, **kwargs)


def _stop_in_a_forked_child() -> None:
    """A loader's worker would fill its copy of the tape, and no update would ever empty it."""
    if (recorder := this_thread.recorder) is not None:
        recorder.is_stopped, this_thread.recorder = True, None
        recorder.take_off()


_WRAPPER = "compile_wrapper"
eager_calls = _SharedPatches(_patch_eager_calls)
compiled_functions = _SharedPatches(_patch_compiled_functions)
os.register_at_fork(after_in_child=_stop_in_a_forked_child)
