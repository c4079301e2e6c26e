"""The function mode that writes the tape."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from pystate._common import torch_internals
from pystate._common.lines import calling_line, own_calling_line
from pystate._common.nested import tensors_in
from pystate._common.randomness import get_random_state
from pystate._common.wrappers import unwrapped
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._live.calls import never_compiled
from pystate.monitor._live.copies import SMALL_BYTES
from pystate.monitor._live.observer import is_traced
from pystate.monitor._live.recording import current_autocast
from pystate.monitor._tape.entries import EntryOutput, Tape, TapeEntry, results_in
from pystate.monitor._tape.functions import Effect, traits_of
from pystate.monitor._tape.registry import TensorRegistry


class _TapeThreadState(threading.local):
    recorder: "TapeRecorder | None" = None


this_thread = _TapeThreadState()


class TapeRecorder(TorchFunctionMode):
    """Each function runs just as it was called. A call that cannot be noted leaves a gap."""

    def __init__(self, registry: TensorRegistry) -> None:
        super().__init__()
        self.registry = registry
        self.roots: list[TapeEntry] = []
        """The entries that count by themselves, such as each backward."""
        self.unfinished: TapeEntry | None = None
        """The call that is running, or that an exception has left."""
        self.losses: list[EntryOutput] = []
        """Those that count although no backward may follow."""
        self.is_stopped = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or self.is_stopped or traits_of(func).effect is Effect.NONE:
            return func(*args, **kwargs)
        entry, state = self._noting(self._before, func, args, kwargs) or (None, None)
        result = func(*args, **kwargs)
        if entry is not None:
            self._noting(self._add_results, entry, result)
        elif state is not None:
            self._noting(self._after, func, args, kwargs, result, state)
        return result

    @never_compiled
    def take_off(self) -> bool:
        """Returns whether it was on. Torch itself takes it off while it handles a call."""
        modes = torch_internals.function_modes()
        is_on = any(mode is self for mode in modes)
        if is_on:
            _set_modes(modes, [mode for mode in modes if mode is not self])
        return is_on

    @never_compiled
    def put_on(self) -> None:
        """It goes below the user's modes, which may end first. A default device stays lowest."""
        modes = torch_internals.function_modes()
        if not self.is_stopped and not any(mode is self for mode in modes):
            place = 1 if modes and isinstance(modes[0], torch_internals.DeviceContext) else 0
            _set_modes(modes, [*modes[:place], self, *modes[place:]])

    def opens(self, callee: Any, arguments: Any) -> bool:
        """Whether the calls inside this one are to be noted in its place."""
        return False

    @never_compiled
    def begin_call(self, callee: Any, call: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Note a call that is one entry. Returns the function that is to make it, and the entry."""
        self.unfinished = self._noting(self._begin_call, callee, args, kwargs)
        return call, self.unfinished

    @never_compiled
    def end_call(self, entry: TapeEntry | None, result: Any) -> None:
        self.unfinished = None
        if entry is not None:
            self._noting(self._add_results, entry, result)

    def forget(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._noting(self.registry.forget, tensor)

    def add_root(self, entry: TapeEntry) -> None:
        self.roots.append(entry)
        # A loop may run backward for ever without an update. The budget has dropped those entries.
        if len(self.roots) > 2 and self.roots[1].function is None:
            self.roots[:-1] = [self.roots[0], *(x for x in self.roots[1:-1] if x.function)]

    def cut(
        self, returned: Any = None, suspects: Iterable[Any] = (), *, has_raised: bool = False
    ) -> Tape:
        """The entries that lead to the roots, to these values, and to a call that has raised."""
        with unobserved():
            last = TapeEntry(-1, None)
            kept = self.registry.keep(returned, last)
            results = list(filter(None, map(self.registry.result_for, suspects)))
            roots = [*self.roots, self.unfinished if has_raised else None, *last.sources]
            roots += [one.entry for one in (*results, *self.losses)]
            tape = Tape.leading_to(one for one in roots if isinstance(one, TapeEntry))
        tape.returned, tape.suspects, tape.losses = kept, results, list(self.losses)
        return tape

    def _position(self) -> dict[str, Any]:
        return {"line": calling_line(), "own_line": own_calling_line()}

    def _before_backward(self, outputs: list[Tensor]) -> None:
        pass

    def _noting(self, note: Callable[..., Any], *args: Any) -> Any:
        if is_traced():
            return None
        try:
            # `unobserved` may turn autograd off, but an entry has to note how it was.
            grad_enabled = torch.is_grad_enabled()
            with unobserved():
                torch.set_grad_enabled(grad_enabled)
                return note(*args)
        except Exception:  # A tensor of a class that we do not know must not end the run.
            return None

    def _before(self, func: Any, args: Any, kwargs: Any) -> tuple[TapeEntry | None, Any] | None:
        """Returns the entry if it has to be made now, or else the state that `_after` needs."""
        effect, draws = traits_of(func)
        if effect is Effect.REPLACES:
            for tensor in tensors_in((args, kwargs)):
                if tensor.is_leaf:
                    self.registry.forget(tensor)
            return None
        state = _state_now(args, kwargs, draws)
        if effect is Effect.DIFFERENTIATES:
            self._before_backward(tensors_in(args[0]))
            self.add_root(self._new_entry(func, args, kwargs, state))
            return None
        target = kwargs.get("out")
        if effect is Effect.WRITES or kwargs.get("inplace"):
            target = args[0] if args else kwargs.get("tensor")
        if not isinstance(target, Tensor):
            return None, state
        needs_grad = any(isinstance(one, Tensor) and one.requires_grad for one in args)
        if not self.registry.is_worth_writing(target, needs_grad):
            self.registry.forget(target)
            return None
        func = Tensor.requires_grad_ if func.__name__ == "__set__" else func
        entry = self._new_entry(func, args, kwargs, state)
        self.registry.before_write(target)
        self.registry.after_write(target, entry)
        return entry, None

    def _after(self, func: Any, args: Any, kwargs: Any, result: Any, state: Any) -> None:
        first, effect = args[0] if args else None, traits_of(func).effect
        outputs = [result] if isinstance(result, Tensor) else tensors_in(result)
        if not outputs or result is first:
            return
        if not isinstance(first, Tensor):
            if effect is Effect.IMPORTS:
                return
            # A replay lacks the default device that may have placed it.
            if not outputs[0].is_cpu and not tensors_in((args, kwargs)):
                kwargs = {"device": outputs[0].device, **kwargs}
        elif not outputs[0].requires_grad and self._stays_outside(effect, first, outputs[0]):
            return
        self._add_results(self._new_entry(func, args, kwargs, state), result)

    def _stays_outside(self, effect: Effect, source: Tensor, output: Tensor) -> bool:
        """A batch stands for the data set that it was taken from, and `weight.data` for itself."""
        if isinstance(source, nn.Parameter):
            are_plain = has_memory(source) and has_memory(output)
            return are_plain and output.untyped_storage() is source.untyped_storage()
        is_large = source.numel() * source.element_size() > SMALL_BYTES
        return effect is Effect.SELECTS and is_large and self.registry.result_for(source) is None

    def _begin_call(self, callee: Any, args: Any, kwargs: Any) -> TapeEntry | None:
        state = _state_now(args, kwargs, draws=True)
        if isinstance(callee, nn.Module):
            state |= {"training": callee.training}
            state |= {"forward": vars(unwrapped(callee)).get("forward")}
        return self._new_entry(callee, args, kwargs, state)

    def _new_entry(self, func: Any, args: Any, kwargs: Any, state: dict[str, Any]) -> TapeEntry:
        if "generator" in state:
            kwargs = {name: value for name, value in kwargs.items() if name != "generator"}
        return self.registry.new_entry(func, args, kwargs, **state, **self._position())

    def _add_results(self, entry: TapeEntry, result: Any) -> None:
        for path, value in [((), result)] if isinstance(result, Tensor) else results_in(result):
            self.registry.add_result(value, entry, path)


def _state_now(args: Any, kwargs: Any, draws: bool) -> dict[str, Any]:
    state: dict[str, Any] = {
        "grad_enabled": torch.is_grad_enabled(),
        "autocast": current_autocast(),
    }
    if isinstance(generator := kwargs.get("generator"), torch.Generator):
        state["generator"] = generator.device, generator.get_state()
    if draws:
        devices = {one.device for one in (*args, *kwargs.values()) if isinstance(one, Tensor)}
        if torch.cuda.is_initialized():
            devices.add(torch.device("cuda", torch.cuda.current_device()))
        state |= {"devices": list(devices), "random": get_random_state(devices)}
    return state


def _set_modes(now: list[Any], wanted: list[Any]) -> None:
    for _ in now:
        torch_internals.pop_function_mode()
    for mode in wanted:
        torch_internals.push_function_mode(mode)
