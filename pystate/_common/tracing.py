"""Sees each operation that torch runs, and knows the module and the line that it belongs to."""

import os
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from pystate._common import torch_internals
from pystate._common.lines import NO_LINE, Line, is_users, is_users_own
from pystate._common.nested import tensors_in

_CHECKPOINT = os.path.join(os.path.dirname(torch.__file__), "utils", "checkpoint.py")
_TAG = "pystate.site"
TorchDispatchMode: Any = torch_internals.get("TorchDispatchMode", default=object)


class OpLocation(NamedTuple):
    """In backward, `op`, `module` and `line` are those of the forward operation."""

    op: str
    module: str | None
    line: Line
    backward: bool = False
    tag: Any = None
    """What `run` has left in the tracer's `tag` for the forward operation."""
    own_line: Line = NO_LINE
    """The innermost line outside all libraries. Only a replay looks for it."""
    is_custom: bool = False
    """A custom backward or a hook has called `op` itself, so it is no derivative that failed."""


def named_arguments(target: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of an aten operation by its name, with the defaults filled in."""
    return {
        one.name: args[i] if i < len(args) else kwargs.get(one.name, one.default_value)
        for i, one in enumerate(target._schema.arguments)
    }


def written_arguments(target: Any, args: Any, kwargs: Any, also: Container[str] = ()) -> list[Any]:
    """Those that an aten operation says it changes in place, and those that are named in `also`."""
    given = named_arguments(target, args, kwargs)
    return [
        given[one.name]
        for one in target._schema.arguments
        if (one.alias_info is not None and one.alias_info.is_write) or one.name in also
    ]


class Tracer(TorchDispatchMode):  # type: ignore[misc]
    """Subclasses implement `run`. `names` holds the modules that count as the model."""

    is_replay = False

    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self.tag: Any = None
        # By id, because the hooks see every module in the process, and some cannot be hashed.
        self._names = {id(module): name for module, name in names.items()}
        self._owners = {
            id(parameter): name
            for module, name in reversed(list(names.items()))
            for parameter in module._parameters.values()
        }
        self._modules: list[str] = []
        self._caller: Line = NO_LINE
        self.own_caller: Line = NO_LINE
        """The user's own line for the function that is given to `call`."""
        self._untagged: tuple[OpLocation, list[Tensor]] | None = None
        self._forward_lines: dict[tuple[str, str | None], Line] = {}
        self._hooks = ExitStack()

    def run(
        self, site: OpLocation, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        raise NotImplementedError

    def call(self, caller: Line, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function as if from that line: the search for a line ends here."""
        self._caller = caller
        return function(*args, **kwargs)

    @contextmanager
    def inside(self, module: str | None) -> Iterator[None]:
        """Count the operations as that module's, although it is not being called."""
        depth = len(self._modules)
        self._modules += [] if module is None else [module]
        try:
            yield
        finally:
            del self._modules[depth:]

    def position(self) -> tuple[str | None, Line, Line]:
        """The module, the line and the user's own line of the forward code that is running."""
        module = self._modules[-1] if self._modules else None
        return module, self._find_line(False)[0] or self._caller, self._find_own_line()

    def is_active_here(self) -> bool:
        """Hooks are global, but a mode belongs to one thread and to the backward that it starts."""
        return self in torch_internals.dispatch_modes()

    def start(self, *, below_others: bool = False) -> None:
        """With `below_others`, the `with` blocks of the modes that are open may end before it."""
        self._hooks.enter_context(register_module_forward_pre_hook(self._enter_module))
        self._hooks.enter_context(
            register_module_forward_hook(self._leave_module, always_call=True)
        )
        others = torch_internals.dispatch_modes()
        _set_modes([self, *others] if below_others else [*others, self])

    def stop(self) -> None:
        _set_modes([mode for mode in torch_internals.dispatch_modes() if mode is not self])
        self._hooks.close()
        self._tag_outputs()

    def __enter__(self) -> "Tracer":
        self.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.stop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass such as DTensor comes back with plain tensors
        self._tag_outputs()
        site, self.tag = self._locate(str(func)), None
        result = self.run(site, func, args, kwargs or {})
        self._untagged = site._replace(tag=self.tag), tensors_in(result)
        return result

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._names and self.is_active_here():
            self._modules.append(self._names[id(module)])

    def _leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if id(module) in self._names and self._modules and self.is_active_here():
            self._modules.pop()

    def _tag_outputs(self) -> None:
        """Autograd gives an output its node only after we have returned it."""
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
        own = self._find_own_line() if self.is_replay else NO_LINE
        if node is None:
            self._forward_lines[op, module] = line = line or self._caller
            return OpLocation(op, module, line, own_line=own)
        if recomputing:
            line = line or self._forward_lines.get((op, module), self._caller)
            return OpLocation(op, module, line, own_line=own)
        forward = node.metadata.get(_TAG)
        if forward is not None and line is None:
            return OpLocation(
                forward.op, forward.module, forward.line, True, forward.tag, forward.own_line
            )
        # A user's own backward or hook, or the adding up of a parameter's gradient.
        module = forward.module if forward else self._owners.get(id(getattr(node, "variable", 0)))
        is_custom, line = line is not None, line or self._find_line(False)[0] or self._caller
        return OpLocation(op, module, line, True, own_line=own, is_custom=is_custom)

    def _find_line(self, in_backward: bool) -> tuple[Line | None, bool]:
        """The user's innermost line, and whether a checkpoint is being recomputed."""
        line, recomputing = None, False
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and (code := frame.f_code) is not Tracer.call.__code__:
            if in_backward and code.co_name == "_engine_run_backward":
                break
            if line is None and is_users(code.co_filename):
                line = code.co_filename, frame.f_lineno
                if not in_backward:
                    break
            recomputing |= code.co_filename == _CHECKPOINT
            frame = frame.f_back
        return line, recomputing

    def _find_own_line(self) -> Line:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (code := frame.f_code) is not Tracer.call.__code__:
            if is_users_own(code.co_filename):
                return code.co_filename, frame.f_lineno
            frame = frame.f_back
        return self.own_caller


def is_replaying() -> bool:
    """Whether this thread is running a step for the second time."""
    return any(isinstance(x, Tracer) and x.is_replay for x in torch_internals.dispatch_modes())


@contextmanager
def without_tracers() -> Iterator[None]:
    before = torch_internals.dispatch_modes()
    _set_modes([mode for mode in before if not isinstance(mode, Tracer)])
    try:
        yield
    finally:
        _set_modes(before)


def _set_modes(modes: list[Any]) -> None:
    """The base class's methods keep torch's own flags right, and reset nothing in a subclass."""
    if (current := torch_internals.dispatch_modes()) != modes:
        for mode in reversed(current):
            TorchDispatchMode.__exit__(mode, None, None, None)
        for mode in modes:
            TorchDispatchMode.__enter__(mode)
