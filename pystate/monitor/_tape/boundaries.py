"""Turns the tape's function mode off inside modules, compiled functions and custom Functions.

Any function mode disables the fast path of TransformerEncoder, which changes its results. A mode
that records a tape would make dynamo recompile at each call. And the operations inside a custom
Function do not include its backward. So each such call is recorded as a single entry. Data loading
and gradient clipping are not recorded at all.
"""

import gc
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_compiling

from pystate._common.patches import patched
from pystate._instrument.intercept import (
    intercepting_all_modules,
    passes_to_the_compiler,
)
from pystate.monitor._tape.recorder import this_thread

_WRAPPER_NAME = "compile_wrapper"  # This is the name of the function that torch.compile returns.
_UNTAPED = (
    "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__",
    "torch.nn.utils:clip_grad_norm_",
    "torch.nn.utils.clip_grad:_get_total_norm",
    "torch.nn.utils.clip_grad:_clip_grads_with_norm_",
    "torch.optim:Optimizer.zero_grad",
    "torch.distributions:Distribution.__init__",
    "torch.distributions:Distribution._validate_sample",
)


class CompiledFunction(partial[Any]):
    """Stands for a compiled function on the tape. A replay runs it as plain Python."""


@contextmanager
def without_tape() -> Iterator[None]:
    """Suspends this thread's tape, if it has one."""
    recorder = this_thread.recorder
    this_thread.recorder = None
    was_on = recorder is not None and recorder.deactivate()
    try:
        yield
    finally:
        this_thread.recorder = recorder
        if recorder is not None and was_on:
            recorder.activate()


@passes_to_the_compiler
def _as_one_entry(callee: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `call` with the mode off, and records it as a single entry for `callee`."""
    recorder = this_thread.recorder
    if (
        recorder is None
        or recorder.records_inside(callee, args, kwargs)
        or not recorder.deactivate()
    ):
        return call(*args, **kwargs)
    try:
        call, entry = recorder.begin_call(callee, call, args, kwargs)
        result = call(*args, **kwargs)
        recorder.end_call(entry, result, args)
    finally:
        recorder.activate()
    return result


def is_inside_an_entry() -> bool:
    return any(frame.f_code is _as_one_entry.__code__ for frame, _ in traceback.walk_stack(None))


def _untaped(function: Callable[..., Any]) -> Callable[..., Any]:
    """These run in every step, where `without_tape` would cost several more Python frames."""

    @wraps(function)
    def untaped(*args: Any, **kwargs: Any) -> Any:
        if (
            is_compiling()
            or (recorder := this_thread.recorder) is None
            or not recorder.deactivate()
        ):
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            recorder.activate()

    return untaped


def intercepting_eager_calls() -> ExitStack:
    """Intercepts modules and custom Functions, and hides loading and clipping from the tape."""
    # Up to torch 2.13, `Function.apply` is Python that calls its base class. Patching that class
    # also catches an `apply` that was bound earlier. From 2.14 on it is native, and calls nothing.
    is_python = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
    apply = (
        "torch.autograd.function:_SingleLevelFunction" if is_python else "torch.autograd:Function"
    )
    undo = ExitStack()
    undo.enter_context(patched(f"{apply}.apply", _applying_as_one_entry))
    undo.enter_context(patched("torch.utils:swap_tensors", _forgetting_first))
    for target in _UNTAPED:
        undo.enter_context(patched(target, _untaped))
    undo.enter_context(intercepting_all_modules(_as_one_entry))
    return undo


def _forgetting_first(swap: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(swap)
    def forget_and_swap(t1: Any, t2: Any) -> None:
        if (recorder := this_thread.recorder) is not None:
            recorder.forget([t1, t2])
        with without_tape():
            swap(t1, t2)

    return forget_and_swap


def _applying_as_one_entry(native_apply: Any) -> Any:
    @passes_to_the_compiler
    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _as_one_entry(cls.apply, native_apply.__get__(None, cls), *args, **kwargs)

    return classmethod(apply)


def intercepting_compiled_functions() -> AbstractContextManager[None]:
    return patched("torch._dynamo.eval_frame:_TorchDynamoContext.__call__", _intercepting_compiled)


def _intercepting_compiled(compile_: Any) -> Any:
    """Intercepts all compiled functions, both those that exist and those that are made later.

    The wrapper that torch.compile returns holds the user's function in a closure cell. An
    interceptor takes the function's place in that cell.
    """
    (code,) = (
        const
        for const in compile_.__code__.co_consts
        if getattr(const, "co_name", None) == _WRAPPER_NAME
    )

    def intercept(compiled: Any) -> Any:
        if type(compiled) is FunctionType and compiled.__code__ is code:
            cell = (compiled.__closure__ or ())[code.co_freevars.index("fn")]
            if not isinstance(cell.cell_contents, _CompiledCallInterceptor):
                cell.cell_contents = _CompiledCallInterceptor(cell.cell_contents)
        return compiled

    @wraps(compile_)
    def compile_and_intercept(context: Any, function: Any) -> Any:
        return intercept(compile_(context, function))

    for referrer in gc.get_referrers(code):
        intercept(referrer)
    return compile_and_intercept


class _CompiledCallInterceptor:
    """Records each call of a compiled function as one entry.

    It stays in place after the tape has stopped, and then only passes the calls on.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._callee = CompiledFunction(function)

    @passes_to_the_compiler
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return self._function(*args, **kwargs)
        return _as_one_entry(self._callee, self._function, *args, **kwargs)


def _stop_in_a_forked_child() -> None:
    """A DataLoader's worker would fill its copy of the tape, and no update would ever empty it."""
    if (recorder := this_thread.recorder) is not None:
        this_thread.recorder = None
        recorder.stop()


os.register_at_fork(after_in_child=_stop_in_a_forked_child)
