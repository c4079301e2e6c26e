"""A dispatch mode that sees each torch operation, with the module and the line it came from."""

import os
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from pystate._common import torch_internals
from pystate._common.lines import NO_LINE, Line, is_outside_torch_and_pystate, is_user_code
from pystate._common.nested import tensors_in
from pystate._common.patches import patched
from pystate._common.wrappers import identity_of

_CHECKPOINT = os.path.join(os.path.dirname(torch.__file__), "utils", "checkpoint.py")
_TAG = "pystate.site"
TorchDispatchMode: Any = torch_internals.get("TorchDispatchMode", default=object)


class OpLocation(NamedTuple):
    """Where an operation came from. In backward, the fields describe the forward operation."""

    op: str
    module: str | None
    line: Line
    backward: bool = False
    tag: Any = None
    """The value that `Tracer.run` stored in `Tracer.tag` during the forward operation."""
    own_line: Line = NO_LINE
    """The innermost line outside all libraries. Only a replay looks for it."""
    is_custom: bool = False
    """Whether a custom backward or a hook called `op` directly, so it is not a derivative."""


def named_arguments(target: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return every argument of an aten operation by name, with the defaults filled in."""
    return {
        argument.name: args[index]
        if index < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(target._schema.arguments)
    }


def written_arguments(target: Any, args: Any, kwargs: Any, also: Container[str] = ()) -> list[Any]:
    """Return the arguments that an aten operation modifies in place, plus those named in `also`."""
    given = named_arguments(target, args, kwargs)
    return [
        given[argument.name]
        for argument in target._schema.arguments
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or argument.name in also
    ]


@cache
def log_sum_outputs(target: Any) -> list[int]:
    """Return the positions of the logsumexp among the outputs of a fused attention kernel.

    A kernel pads it with +inf, and marks a masked row so. Any real fault shows in the output too.
    """
    is_attention = target.namespace == "aten" and "attention" in target._schema.name
    names = [result.name for result in target._schema.returns] if is_attention else []
    return [slot for slot, name in enumerate(names) if name.endswith("sumexp")]


class Tracer(TorchDispatchMode):  # type: ignore[misc]
    """Calls `run`, which subclasses implement, for each operation, with the operation's location.

    `names` maps the model's modules to their names. Other modules are not tracked.
    """

    is_replay = False

    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self.tag: Any = None
        self._names = {identity_of(module): name for module, name in names.items()}
        self._owners = {
            id(parameter): name
            for module, name in reversed(list(names.items()))
            for parameter in module._parameters.values()
        }
        self._modules: list[str] = []
        self._caller: Line = NO_LINE
        self.own_caller: Line = NO_LINE
        """The `own_line` to report if the function given to `call` runs none of the user's code."""
        self._untagged: tuple[OpLocation, list[Tensor]] | None = None
        self._forward_lines: dict[tuple[str, str | None], Line] = {}
        self._hooks = ExitStack()

    def run(
        self, site: OpLocation, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run one operation, `func(*args, **kwargs)`, and return its result."""
        raise NotImplementedError

    def call(self, caller: Line, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function as if from the line `caller`. Stack searches stop at this frame."""
        self._caller = caller
        return function(*args, **kwargs)

    @contextmanager
    def inside(self, module: str | None) -> Iterator[None]:
        """Attribute the block's operations to this module, although it is not being called."""
        depth = len(self._modules)
        if module is not None:
            self._modules.append(module)
        try:
            yield
        finally:
            del self._modules[depth:]

    def position(self) -> tuple[str | None, Line, Line]:
        """Return the module, the line and the `own_line` of the forward code that is running."""
        module = self._modules[-1] if self._modules else None
        return module, self._find_line(False)[0] or self._caller, self._find_own_line()

    def is_active_here(self) -> bool:
        """Return whether this mode is active on the current thread.

        Module hooks are global, but a mode belongs to one thread and the backward that it starts.
        """
        return self in torch_internals.dispatch_modes()

    def start(self, *, below_others: bool = False) -> None:
        """Install the hooks and the mode.

        With `below_others`, the mode goes to the bottom of the stack, so that the modes that are
        already active may exit before it does.
        """
        self._hooks.enter_context(register_module_forward_pre_hook(self._enter_module))
        self._hooks.enter_context(
            register_module_forward_hook(self._leave_module, always_call=True)
        )
        self._hooks.enter_context(patched("torch:ctc_loss", _taking_cpu_lengths))
        others = torch_internals.dispatch_modes()
        _set_modes([self, *others] if below_others else [*others, self])

    def stop(self) -> None:
        _set_modes([mode for mode in torch_internals.dispatch_modes() if mode is not self])
        self._hooks.close()
        self._tag_outputs()

    def before_replicas(self, batches: list[Any]) -> None:
        """Called with the arguments of each replica that DataParallel is about to run."""

    def __enter__(self) -> "Tracer":
        self.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.stop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            # A subclass such as DTensor then dispatches again, on plain tensors.
            return NotImplemented
        self._tag_outputs()
        site = self._locate(str(func))
        self.tag = None
        result = self.run(site, func, args, kwargs or {})
        self._untagged = site._replace(tag=self.tag), tensors_in(result)
        return result

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        if identity_of(module) in self._names and self.is_active_here():
            self._modules.append(self._names[identity_of(module)])

    def _leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if identity_of(module) in self._names and self._modules and self.is_active_here():
            self._modules.pop()

    def _tag_outputs(self) -> None:
        """Store the previous operation's location on the autograd nodes of its outputs.

        This runs late because autograd gives an output its node only after the mode has returned.
        """
        if self._untagged is None:
            return
        (site, outputs), self._untagged = self._untagged, None
        for output in outputs:
            # An in-place operation on a view puts its node on the base.
            for tensor in (output, output._base):
                with suppress(RuntimeError):
                    if (node := getattr(tensor, "grad_fn", None)) is not None:
                        node.metadata.setdefault(_TAG, site)

    def _locate(self, op: str) -> OpLocation:
        module = self._modules[-1] if self._modules else None
        node: Any = torch_internals.current_autograd_node()
        line, recomputing = self._find_line(node is not None)
        own_line = self._find_own_line() if self.is_replay else NO_LINE
        if node is None:
            self._forward_lines[op, module] = line = line or self._caller
            return OpLocation(op, module, line, own_line=own_line)
        if recomputing:
            line = line or self._forward_lines.get((op, module), self._caller)
            return OpLocation(op, module, line, own_line=own_line)
        forward = node.metadata.get(_TAG)
        if forward is not None and line is None:
            return OpLocation(
                forward.op, forward.module, forward.line, True, forward.tag, forward.own_line
            )
        # This is a user's own backward or hook, or the accumulation of a parameter's gradient.
        module = forward.module if forward else self._owners.get(id(getattr(node, "variable", 0)))
        is_custom = line is not None
        line = line or self._find_line(False)[0] or self._caller
        return OpLocation(op, module, line, True, own_line=own_line, is_custom=is_custom)

    def _find_line(self, in_backward: bool) -> tuple[Line | None, bool]:
        """Return the user's innermost line, and whether a checkpoint is being recomputed."""
        line, recomputing = None, False
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and (code := frame.f_code) is not Tracer.call.__code__:
            if in_backward and code.co_name == "_engine_run_backward":
                break
            if line is None and is_outside_torch_and_pystate(code.co_filename):
                line = code.co_filename, frame.f_lineno
                if not in_backward:
                    break
            recomputing |= code.co_filename == _CHECKPOINT
            frame = frame.f_back
        return line, recomputing

    def _find_own_line(self) -> Line:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (code := frame.f_code) is not Tracer.call.__code__:
            if is_user_code(code.co_filename):
                return code.co_filename, frame.f_lineno
            frame = frame.f_back
        return self.own_caller


def active_tracers() -> list[Tracer]:
    return [mode for mode in torch_internals.dispatch_modes() if isinstance(mode, Tracer)]


def is_replaying() -> bool:
    """Return whether this thread is replaying a step."""
    return any(tracer.is_replay for tracer in active_tracers())


@contextmanager
def in_this_thread(tracers: list[Tracer]) -> Iterator[None]:
    """Trace a new thread too, while the one that has started these tracers waits for it."""
    _set_modes(tracers)
    try:
        yield
    finally:
        _set_modes([])


@contextmanager
def without_tracers() -> Iterator[None]:
    """Take every `Tracer` off the dispatch mode stack for the block."""
    before = torch_internals.dispatch_modes()
    _set_modes([mode for mode in before if not isinstance(mode, Tracer)])
    try:
        yield
    finally:
        _set_modes(before)


def _set_modes(modes: list[Any]) -> None:
    """Replace the stack of dispatch modes.

    The base class's methods keep torch's own flags right, without resetting a subclass's state.
    """
    if (current := torch_internals.dispatch_modes()) != modes:
        for mode in reversed(current):
            TorchDispatchMode.__exit__(mode, None, None, None)
        for mode in modes:
            TorchDispatchMode.__enter__(mode)


def _taking_cpu_lengths(ctc_loss: Any) -> Any:
    def placed(log_probs: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not log_probs.is_cpu and active_tracers():
            args = tuple(x.to(log_probs.device) if isinstance(x, Tensor) else x for x in args)
        return ctc_loss(log_probs, *args, **kwargs)

    return placed
