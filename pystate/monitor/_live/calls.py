"""Tells each watch of every module call in the process.

The hooks are torch's global ones. Hooks on the modules would be copied and pickled with the model,
would turn off TransformerEncoderLayer's fast path, and would make compiled blocks differ.
"""

import warnings
import weakref
from functools import partial
from typing import Any, Protocol

from torch import nn
from torch._C._dynamo import eval_frame
from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from pystate._common.hooks import UncopiedHook


class Listener(Protocol):
    def module_entered(self, module: nn.Module, args: Any) -> None: ...

    def module_left(self, module: nn.Module, kwargs: Any, output: Any) -> None: ...

    def module_failed(self, module: nn.Module) -> None: ...


_listeners: list["weakref.ref[Listener]"] = []
_handles: list[RemovableHandle] = []
_FAILED = object()


class Subscription:
    """Lasts until `remove`, or as long as the model, which is all that keeps the listener alive."""

    def __init__(self, model: nn.Module, listener: Listener) -> None:
        self._reference = weakref.ref(listener)
        self._keeper = model.register_load_state_dict_post_hook(
            UncopiedHook(partial(_hold, listener))
        )
        _listeners.append(self._reference)
        if not _handles:
            if not nn.modules.module._has_any_global_hook():  # then it could only be about ours
                warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are")
            _handles.append(register_module_forward_pre_hook(_entered))
            _handles.append(register_module_forward_hook(_left, with_kwargs=True, always_call=True))

    def remove(self) -> None:
        self._keeper.remove()
        _forget(self._reference)


def _hold(listener: Listener, *_: object) -> None:
    """A hook that is there only for its reference to the listener."""


def _forget(gone: object) -> None:
    _listeners[:] = [one for one in _listeners if one is not gone and one() is not None]
    while _handles and not _listeners:
        handle = _handles.pop()
        handle.remove()
        nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)  # torch does not


def _entered(module: nn.Module, args: Any) -> None:
    if is_compiling():
        return
    for reference in tuple(_listeners):
        if (listener := reference()) is None:
            _forget(reference)
        else:
            listener.module_entered(module, args)


def _left(module: nn.Module, args: Any, kwargs: Any, output: Any = _FAILED) -> None:
    """After an exception, torch calls this without the keyword arguments."""
    if is_compiling():
        return
    for reference in tuple(_listeners):
        if (listener := reference()) is None:
            continue
        if output is _FAILED:
            listener.module_failed(module)
        else:
            listener.module_left(module, kwargs, output)


# Inside a graph the hooks vanish. Around one, as after `model.compile()`, they must run as usual.
_SKIP = eval_frame._FrameAction.SKIP
for _hook in (_entered, _left):
    eval_frame.set_code_exec_strategy(_hook.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
