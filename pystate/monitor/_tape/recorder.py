"""The function mode that records the tape."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from pystate._common import torch_internals
from pystate._common.lines import Line
from pystate._common.nested import tensors_in
from pystate._common.randomness import RandomSnapshot, accelerators
from pystate._common.wrappers import INNER_KEYS, unwrapped
from pystate._instrument.autocast import current_autocast
from pystate._instrument.copies import SMALL_BYTES
from pystate._instrument.intercept import is_capturing, is_traced, never_compiled
from pystate.kernels._tape import new_entry, torch_function
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._tape.entries import EntryOutput, Scalar, Scalars, Tape, TapeEntry
from pystate.monitor._tape.functions import Effect, Kinds, traits_of
from pystate.monitor._tape.registry import TensorRegistry

_MAX_SCALARS = 256
_KINDS = Kinds()
_GPU = partial(torch.device, "cuda")


class _TapeThreadState(threading.local):
    recorder: "TapeRecorder | None" = None


this_thread = _TapeThreadState()


class TapeRecorder(TorchFunctionMode):
    """Makes an entry for each call of a torch function, and runs the call unchanged.

    A call that cannot be recorded leaves a gap in the tape, and raises no error.
    """

    def __init__(self, registry: TensorRegistry) -> None:
        super().__init__()
        self.registry = registry
        self.roots: list[TapeEntry] = []
        """The entries that a replay needs even if nothing depends on them, such as a backward."""
        self.unfinished: weakref.ref[TapeEntry] | None = None
        """The single-entry call that is running, or has raised an exception that still lives."""
        self.losses: list[EntryOutput] = []
        """The losses that a replay must compute even if no backward follows."""
        self.collectors: dict[int, weakref.ref[Scalars]] = {}
        """Each of these lists gets the next floating-point scalars that the tape sees computed."""
        self.last_scalar: tuple[Tensor, Line] | None = None
        """The latest with a graph, detached. It may be a loss that the script has let go of."""
        self.is_stopped = False
        obstacles = (
            torch_internals.count_dispatch_modes,
            torch_internals.are_transforms_active,
            torch_internals.is_jit_tracing,
        )
        asking = torch.is_grad_enabled, torch_internals.is_any_autocast_enabled, current_autocast
        self.parts: tuple[Any, ...] = _KINDS, *asking, is_capturing, _random_state, *obstacles
        """What the extension works with, in the order of its `enum`."""

    __torch_function__ = torch_function

    def stop(self) -> None:
        """Another thread cannot take the mode off this one's stack, so it is made to do nothing."""
        self.is_stopped = True
        self.parts = *self.parts, object
        self.deactivate()

    def record(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs and records a call that needs something done beforehand, or an unusual one."""
        kwargs = kwargs or {}
        if self.is_stopped or is_compiling():
            return func(*args, **kwargs)
        entry, state = self._safely(self._before_function, func, args, kwargs) or (None, None)
        result = func(*args, **kwargs)
        if entry is not None:
            self._safely(self.registry.add_results, entry, result)
        elif state is not None:
            self._safely(self._after_function, func, args, kwargs, result, state)
        return result

    def finish_call(self, func: Any, args: Any, kwargs: Any, result: Any, random: Any) -> None:
        """Records a call that has turned out not to be the most ordinary kind."""
        state = _current_state(args, {}, False) | {"random": random}
        self._safely(self._after_function, func, args, kwargs or {}, result, state)

    @never_compiled
    def deactivate(self) -> bool:
        """Removes this mode from torch's stack of modes, and returns whether it was there.

        It is not there while it handles a call, since torch itself removes it for that time.
        """
        depth = torch_internals.count_function_modes()
        if depth == 1 and torch_internals.function_mode_at(0) is self:
            torch_internals.pop_function_mode()
            return True
        modes = torch_internals.function_modes() if depth else ()
        is_on = id(self) in map(id, modes)
        if is_on:
            _set_modes(modes, [mode for mode in modes if mode is not self])
        return is_on

    @never_compiled
    def activate(self) -> None:
        """Inserts this mode below the user's modes, which may exit first.

        Only the mode of `set_default_device` stays beneath, since torch looks for it at the bottom.
        `with torch.device(...)` makes a mode of the same class, but removes whatever is on top.
        """
        if self.is_stopped:
            return
        if not torch_internals.count_function_modes():
            torch_internals.push_function_mode(self)
        elif id(self) not in map(id, modes := torch_internals.function_modes()):
            index = 1 if _is_default_device(modes[0]) else 0
            _set_modes(modes, [*modes[:index], self, *modes[index:]])

    @never_compiled
    def records_inside(self, callee: Any, args: Any, kwargs: Any) -> bool:
        """Whether to record the calls inside `callee`, and not a single entry for it."""
        return False

    @never_compiled
    def begin_call(self, callee: Any, call: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Records a call as a single entry. Returns the function to call, and the entry."""
        entry = self._safely(self._begin_call, callee, args, kwargs)
        self.unfinished = entry and weakref.ref(entry)
        return call, entry

    @never_compiled
    def end_call(self, entry: TapeEntry | None, result: Any, args: Any) -> None:
        self.unfinished = None
        if entry is not None:
            with suppress(Exception), torch_internals.DisableTorchFunction():
                self.registry.add_results(entry, result)
                if type(result) is Tensor and not result.ndim and result.requires_grad:
                    self.last_scalar = result.detach(), entry.line
                if self.collectors:
                    self.collect(result, entry, args)

    def collect_into(self, scalars: Scalars) -> None:
        self.collectors[id(scalars)] = weakref.ref(scalars)

    def collect(self, result: Any, entry: TapeEntry, args: Any) -> None:
        if type(result) is Tensor and not result.ndim and result.is_floating_point():
            labels = next((x for x in args if type(x) is Tensor and x.dtype is torch.int64), None)
            for reference in list(self.collectors.values()):
                if (scalars := reference()) is not None and len(scalars) < _MAX_SCALARS:
                    scalars.append(Scalar(result.detach(), entry, result.requires_grad, labels))

    def forget(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._safely(self.registry.forget, tensor)

    def add_root(self, entry: TapeEntry) -> None:
        self.roots.append(entry)
        # A loop may run backward forever without an update, so remove the roots that were dropped.
        if len(self.roots) > 2 and self.roots[1].function is None:
            self.roots[1:-1] = [root for root in self.roots[1:-1] if root.function]

    def cut(
        self, returned: Any = None, suspects: Iterable[Any] = (), *, has_raised: bool = False
    ) -> Tape:
        """Returns a tape of the entries that lead to the roots, the losses and the given values.

        With `has_raised`, it also leads to the call that was unfinished when the exception arose.
        """
        with unobserved():
            last = TapeEntry(-1, None)  # This only collects the sources of `returned`.
            kept = None if returned is None else self.registry.keep_other(returned, last)
            results = list(filter(None, map(self.registry.result_for, suspects)))
            unfinished = self.unfinished() if has_raised and self.unfinished else None
            roots = [*self.roots, unfinished, *last.sources]
            roots += [result.entry for result in (*results, *self.losses)]
            tape = Tape.leading_to(root for root in roots if isinstance(root, TapeEntry))
        tape.returned = kept
        tape.suspects = results
        tape.losses = list(self.losses)
        return tape

    def _before_backward(self, outputs: list[Tensor]) -> None:
        """Called with the tensors that a backward is about to start from."""

    def _safely(self, record: Callable[..., Any], *args: Any) -> Any:
        """Calls `record`, hidden from other modes. Returns None if it raises or is being traced."""
        if is_traced():
            return None
        try:
            # `unobserved` may turn autograd off, but an entry must record the user's setting.
            grad_enabled = torch.is_grad_enabled()
            with unobserved():
                if grad_enabled and not torch.is_grad_enabled():
                    torch.set_grad_enabled(True)
                return record(*args)
        except Exception:  # An unknown subclass of Tensor must not end the run.
            return None

    def _before_function(
        self, func: Any, args: Any, kwargs: Any
    ) -> tuple[TapeEntry | None, Any] | None:
        """Does the recording that cannot wait until the function has run.

        Returns `(entry, None)` for an in-place write, whose entry must be made first, and
        `(None, state)` if `_after_function` is to make the entry.
        None means that nothing is left to do.
        """
        effect, is_random = traits_of(func)
        if effect is Effect.RESCALES:
            self.registry.before_write(args[0])
            self.registry.forget(args[0])
            return None
        if effect is Effect.REPLACES:
            for tensor in tensors_in((args, kwargs)):
                if tensor.is_leaf:
                    self.registry.forget(tensor)
            return None
        state = _current_state(args, kwargs, is_random)
        if effect is Effect.DIFFERENTIATES:
            self._before_backward([args[0]] if type(args[0]) is Tensor else tensors_in(args[0]))
            self.add_root(self._new_entry(func, args, kwargs, state))
            return None
        target = kwargs.get("out")
        if effect is Effect.WRITES or kwargs.get("inplace"):
            target = args[0] if args else kwargs.get("tensor")
        if not isinstance(target, Tensor):
            return None, state
        needs_grad = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        if not self.registry.should_record_write(target, needs_grad):
            self.registry.forget(target)
            return None
        if func.__name__ == "__set__":  # The only setter that gets here is that of requires_grad.
            func = Tensor.requires_grad_
        entry = self._new_entry(func, args, kwargs, state)
        self.registry.before_write(target)
        self.registry.after_write(target, entry)
        return entry, None

    def _after_function(self, func: Any, args: Any, kwargs: Any, result: Any, state: Any) -> None:
        """Makes the entry for a call that has run, unless its results count as external values."""
        first = args[0] if args else None
        effect = traits_of(func).effect
        outputs = [result] if isinstance(result, Tensor) else tensors_in(result)
        if not outputs or result is first:
            return
        if not isinstance(first, Tensor):
            if effect is Effect.IMPORTS:
                return
            # A default device may have placed the result, and a replay will not have one.
            if not outputs[0].is_cpu and not tensors_in((args, kwargs)):
                kwargs = {"device": outputs[0].device, **kwargs}
        elif not outputs[0].requires_grad and self._stays_external(effect, first, outputs[0]):
            return
        entry = self._new_entry(func, args, kwargs, state)
        self.registry.add_results(entry, result)
        if self.collectors:
            self.collect(result, entry, args)
        if effect is Effect.ALLOCATES:
            self.registry.hold_content(entry, outputs[0])

    def _stays_external(self, effect: Effect, source: Tensor, output: Tensor) -> bool:
        """Whether the output should be an external value, and not the result of an entry.

        That holds for a view of a parameter, such as `weight.data`, and for a batch that is taken
        from a large data set, which the tape would otherwise have to hold.
        """
        if isinstance(source, nn.Parameter):
            are_plain = has_storage(source) and has_storage(output)
            return are_plain and output.untyped_storage() is source.untyped_storage()
        is_large = source.numel() * source.element_size() > SMALL_BYTES
        return effect is Effect.SELECTS and is_large and self.registry.result_for(source) is None

    def _begin_call(self, callee: Any, args: Any, kwargs: Any) -> TapeEntry | None:
        gpus = callee.device_ids if isinstance(callee, nn.DataParallel) else ()
        state = {
            "grad_enabled": torch.is_grad_enabled(),
            "autocast": current_autocast(),
            "random": _random_state(args, kwargs, gpus),
        }
        if isinstance(callee, nn.Module):
            state["training"] = callee.training
            core = callee if callee._modules.keys().isdisjoint(INNER_KEYS) else unwrapped(callee)
            state["forward"] = vars(core).get("forward")
        return self._new_entry(callee, args, kwargs, state)

    def _new_entry(self, func: Any, args: Any, kwargs: Any, state: dict[str, Any]) -> TapeEntry:
        if "generator" in state:
            kwargs = {name: value for name, value in kwargs.items() if name != "generator"}
        entry: TapeEntry = new_entry(self.registry, func, args, kwargs)
        vars(entry).update(state)
        return entry


def _current_state(args: Any, kwargs: Any, is_random: bool) -> dict[str, Any]:
    """The fields of an entry that hold the grad mode, autocast and random state before its call."""
    state: dict[str, Any] = {
        "grad_enabled": torch.is_grad_enabled(),
        "autocast": current_autocast(),
    }
    if isinstance(generator := kwargs.get("generator"), torch.Generator):
        state["generator"] = generator.device, generator.get_state()
    if is_random:
        state["random"] = _random_state(args, kwargs)
    return state


def _random_state(args: Any, kwargs: Any, more_gpus: Iterable[int] = ()) -> RandomSnapshot | None:
    """The state of the generators that a call may draw from. It cannot be read during a capture."""
    devices = set()
    with torch_internals.DisableTorchFunction():
        for value in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(value, Tensor) and not value.is_cpu:
                devices.add(value.device)
        if torch.cuda.is_initialized():
            if torch.cuda.is_current_stream_capturing():
                return None
            devices.update(map(_GPU, (*more_gpus, torch.cuda.current_device())))
        return RandomSnapshot(accelerators(devices) if devices else ())


def _is_default_device(mode: Any) -> bool:
    # A `with` block puts its mode on the stack without entering it, so it has no `old_device`.
    return isinstance(mode, torch_internals.DeviceContext) and hasattr(mode, "old_device")


def _set_modes(current: Sequence[Any], wanted: list[Any]) -> None:
    for _ in current:
        torch_internals.pop_function_mode()
    for mode in wanted:
        torch_internals.push_function_mode(mode)
