"""Intercepts the calls of chosen modules, and of no others.

`Module.__call__` hands the call to the module's `_compiled_call_impl` if that is set, which is how
`module.compile()` works. An interceptor stands there. Forward hooks would not do: global ones slow
every module in the process, and a module's own are copied with it, turn off the fast path of
TransformerEncoderLayer, and do not run after Ctrl-C.
"""

import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from pystate._common import torch_internals
from pystate.kernels._attributes import swap_entries

F = TypeVar("F", bound=Callable[..., Any])
Listener = Callable[..., Any]
"""Gets the module, the function that makes the call, and the call's arguments."""

_SLOT = "_compiled_call_impl"


def never_compiled(function: F) -> F:
    """When torch.compile is active around it, it and all that it calls still run as Python."""
    return _skip_compiling(function, also_callees=True)


def passes_to_the_compiler(function: F) -> F:
    """It runs as Python, but torch.compile may compile what it calls."""
    return _skip_compiling(function, also_callees=False)


def _skip_compiling(function: F, *, also_callees: bool) -> F:
    # Decorators run at import, which must not fail. watch and compare report what is missing.
    with suppress(torch_internals.MissingTorchInternal):
        skip = torch_internals.SKIP_FRAME
        callees = skip if also_callees else torch_internals.DEFAULT_FRAME
        strategy = torch_internals.FrameExecStrategy(skip, callees)
        torch_internals.set_code_exec_strategy(function.__code__, strategy)
    return function


@cache
def _hide_from_torchscript() -> None:
    """`torch.jit.script` would fail on the annotation that nn.Module has for the slot."""
    torch_internals.unscripted_attributes.append(_SLOT)


class _Interceptor:
    """One for each module, however many listeners it has."""

    changes = 0  # This counts every listener that was added or removed, in the whole process.
    around: Listener | None = None  # It gets the calls of all modules, before their own listeners.

    def __init__(self, module: nn.Module, inner: Callable[..., Any] | None) -> None:
        self.module, self.inner = module, inner
        self.listeners: tuple[Listener, ...] = ()

    @passes_to_the_compiler
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.inner or self.module._call_impl
        if is_compiling():
            return call(*args, **kwargs)
        # DataParallel's replicas share the attributes of their original, this one included.
        caller = sys._getframe(1)
        is_module_call = caller.f_code is torch_internals.module_call_code
        module = caller.f_locals["self"] if is_module_call else self.module
        if module is not self.module:
            return (self.inner or module._call_impl)(*args, **kwargs)
        for listener in self.listeners:
            call = partial(listener, module, call)
        if (around := _Interceptor.around) is not None:
            return around(module, call, *args, **kwargs)
        return call(*args, **kwargs)

    def __bool__(self) -> bool:
        return self.inner is not None  # PEFT takes a true value here for a compiled module.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy or a pickle of the module is not intercepted.


@passes_to_the_compiler
def _intercept_any_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or (around := _Interceptor.around) is None:
        return module._call_impl(*args, **kwargs)
    return around(module, module._call_impl, *args, **kwargs)


def intercept_all_modules(listener: Listener | None) -> None:
    """Have one listener get the calls of every module in the process, unless it is bypassed."""
    _hide_from_torchscript()
    _Interceptor.around = listener
    setattr(nn.Module, _SLOT, listener and _intercept_any_module)


class Interception:
    """One listener's share in the interceptors. The modules keep it alive, not the reverse."""

    _is_exiting = staticmethod(sys.is_finalizing)  # By then, this file's globals may be gone.

    def __init__(self, listener: Listener) -> None:
        _hide_from_torchscript()
        self._listener = listener
        self._guards: WeakIdKeyDictionary = WeakIdKeyDictionary()  # A module's hash may change.

    def modules(self) -> list[nn.Module]:
        return list(self._guards)

    def add(self, module: nn.Module) -> None:
        found = vars(module).get(_SLOT)
        if type(found) is not _Interceptor or found.module is not module:
            found = vars(module)[_SLOT] = _Interceptor(module, found)
        if self._listener not in found.listeners:
            found.listeners += (self._listener,)
            _Interceptor.changes += 1
            # A later `module.compile()` overwrites the interceptor. Its death tells us so.
            self._guards[module] = weakref.ref(found, partial(self._renew, weakref.ref(module)))

    def remove(self, module: nn.Module) -> None:
        del self._guards[module]
        _Interceptor.changes += 1
        found = vars(module).get(_SLOT)
        if type(found) is _Interceptor:
            found.listeners = tuple(one for one in found.listeners if one != self._listener)
            if not found.listeners:
                del vars(module)[_SLOT]
                vars(module).update({} if found.inner is None else {_SLOT: found.inner})

    @never_compiled
    def _renew(self, reference: "weakref.ref[nn.Module]", _: object) -> None:
        if (
            not self._is_exiting()
            and (module := reference()) is not None
            and module in self._guards
        ):
            self.add(module)


class Bypass:
    """Takes the interceptors off some modules during a call, so that these cost nothing."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # Where there is a second listener, it may want to see the calls.
        found = [vars(module).get(_SLOT) for module in modules]
        own = [one for one in found if type(one) is _Interceptor and len(one.listeners) == 1]
        self._attributes = tuple(vars(one.module) for one in own)
        self._inner = [one.inner for one in own]
        self._changes = _Interceptor.changes

    @property
    def is_current(self) -> bool:
        return self._changes == _Interceptor.changes

    @never_compiled
    def begin(self) -> list[Any]:
        """Returns what `end` needs. If that is lost, the interceptors are renewed as they die."""
        return swap_entries(self._attributes, _SLOT, self._inner)

    @never_compiled
    def end(self, interceptors: list[Any]) -> None:
        # If the call has compiled a module or closed the watch, the old ones must not come back.
        if (
            self.is_current
            and (found := swap_entries(self._attributes, _SLOT, interceptors)) != self._inner
        ):
            swap_entries(self._attributes, _SLOT, found)
        interceptors.clear()


def compiled_call_of(module: nn.Module) -> Callable[..., Any] | None:
    """What `module.compile()` has made."""
    own = vars(module).get(_SLOT)
    return own.inner if type(own) is _Interceptor else own


def is_compiled(module: nn.Module) -> bool:
    return compiled_call_of(module) is not None or "_orig_mod" in module._modules


def uncompile(module: nn.Module) -> None:
    """Only the module's own attributes are changed, and the caller has to put them back."""
    if (inner := module._modules.get("_orig_mod")) is not None:
        vars(module)["forward"] = inner.__call__
    else:
        vars(module)[_SLOT] = module._call_impl
