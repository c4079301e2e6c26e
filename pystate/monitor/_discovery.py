"""Watches each optimizer and its model as a script begins to use them, for `pystate run`."""

import os
import sys
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pystate._common import torch_internals
from pystate._common.distributed import has_group, own_rank
from pystate._common.model_index import ModelIndex
from pystate._common.tracing import is_replaying
from pystate._common.wrappers import unwrapped
from pystate.monitor._attach import DEFAULT_REPLAY_BYTES, watch
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._replay.result import describe_failure
from pystate.monitor._roots import ModuleGroup, as_one_model, holders_of, instances_of, top_modules
from pystate.monitor._stacks.adapters import (
    adapt_optimizers,
    refuse_unknown_gradients,
    unwrap_optimizers,
)
from pystate.monitor._steps import StepMonitor
from pystate.monitor._tape.boundaries import without_tape
from pystate.monitor._tape.live import LiveTape

# A search of the heap is slow, and a script may make an optimizer in every step. Searches are
# rationed by steps and not by time, so that all ranks do the same.
_FIRST_SEARCHES, _STEPS_FOR_A_SEARCH = 16, 200


class Discovery:
    """`options` are those of `watch`. `is_a_rank` says that a launcher has started this process."""

    optimizer_count = 0  # As a user of the tape, it only waits for the model's first call.

    def __init__(self, options: dict[str, Any], is_a_rank: bool) -> None:
        torch_internals.require(torch_internals.WATCH)
        torch_internals.require(torch_internals.TAPE)
        self.has_found = False
        self._options, self._is_a_rank, self._process = options, is_a_rank, os.getpid()
        self._new: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._replaced: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._monitors: weakref.WeakKeyDictionary[StepMonitor, bool] = weakref.WeakKeyDictionary()
        """With each, whether it is ours. The others are the script's own."""
        self._tape: LiveTape | None = None
        self._said: set[str] = set()
        self._searches = self._steps = 0
        self._is_attaching = self._has_given_up = False
        register_optimizer_step_pre_hook(torch_internals.disable_dynamo(partial(self._before_step)))
        self._follow_scalers()
        StepMonitor.on_creation.append(self._after_watch)

    def after_new_optimizer(self, optimizer: Optimizer) -> None:
        """The script may still wrap or move the model, so the search waits until it is used."""
        if self._is_active() and self._may_search():
            self._new.add(optimizer)
            if self._tape is None:
                budget = self._options.get("max_replay_bytes", DEFAULT_REPLAY_BYTES) / 2
                self._tape = LiveTape.join(self, budget)
                self._tape.before_call = self._before_call

    def finish(self) -> None:
        """The script has ended, and no `close` has said what only the end of a run shows."""
        for monitor in self._ours() if self._is_active() else ():
            monitor.reviewer.finish()

    def before_backward(self, losses: list[Tensor]) -> None:
        pass

    def _is_active(self) -> bool:
        return not (self._has_given_up or os.getpid() != self._process or is_replaying())

    def _may_search(self) -> bool:
        return self._searches < _FIRST_SEARCHES + self._steps // _STEPS_FOR_A_SEARCH

    def _before_call(self, callee: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        is_module = isinstance(callee, nn.Module)
        self._attach_new(unwrapped(callee) if is_module else None)
        # This call is already past the place where a new watch intercepts it.
        is_watched = is_module and "_compiled_call_impl" in vars(callee)
        is_unseen = is_watched and getattr(call, "__self__", None) is callee
        is_compiled = is_watched and vars(callee)["_compiled_call_impl"]
        return callee._wrapped_call_impl if is_unseen or is_compiled else call

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._is_active():
            return
        self._steps += 1
        if optimizer not in self._seen:  # It was unpickled, or had to wait for a search.
            if self._may_search():
                self._new.add(optimizer)
            else:
                self._say("the script keeps making optimizers, so some of them are not watched.")
        self._attach_new(None)

    def _follow_scalers(self) -> None:
        step = torch.amp.GradScaler.step

        @wraps(step)
        def step_with_watch(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_active() and scaler.is_enabled() and isinstance(optimizer, Optimizer):
                self._attach_new(None)
                (inner,), _ = unwrap_optimizers(optimizer, None)
                for monitor, is_ours in self._monitors.items():
                    if is_ours and inner in _parts_of(monitor.watched):
                        monitor.use_scaler(scaler)
            return step(scaler, optimizer, *args, **kwargs)

        torch.amp.GradScaler.step = step_with_watch  # type: ignore[method-assign,assignment]

    def _after_watch(self, monitor: StepMonitor) -> None:
        """A watch of the script's own keeps its options, and gets the tape."""
        self._monitors[monitor] = self._is_attaching
        if self._is_attaching or not self._is_active():
            return
        self.has_found = True
        if self._options["tape"]:
            monitor.start_tape()
        for other, is_ours in list(self._monitors.items()):
            if is_ours and _parts_of(other.watched) & _parts_of(monitor.watched):
                other.detach()
                self._seen -= _parts_of(other.watched)
        self._seen |= _parts_of(monitor.watched)
        self._say("the script has a watch of its own, whose options count for what it covers.")

    def _attach_new(self, called: nn.Module | None) -> None:
        if self._is_attaching:  # The tape has heard a call that the new watch itself has made.
            return
        if not self._is_a_rank and has_group() and dist.get_world_size() > 1:
            self._give_up()
        new, tape = [one for one in self._new if one not in self._seen], self._tape
        self._new.clear()
        self._seen |= set(new)
        try:
            if new and self._is_active():
                self._searches, self._is_attaching = self._searches + 1, True
                with torch.inference_mode(False):
                    self._attach(new, called)
        except Exception as error:  # The script has not asked for a watch, so it must go on.
            self._say(f"an optimizer could not be watched: {describe_failure(error)}")
        finally:
            self._is_attaching, self._tape = False, None
            if tape is not None:
                tape.before_call = None
                tape.leave(self)

    def _attach(self, new: list[Optimizer], called: nn.Module | None) -> None:
        models: dict[tuple[int, ...], tuple[list[nn.Module], list[WatchedOptimizer]]] = {}
        with without_tape():
            tops = top_modules()
            if called is not None:
                refuse_unknown_gradients(called)
            adapters = adapt_optimizers(unwrap_optimizers(new, None)[0], ModelIndex(nn.Module()))
            for optimizer in sorted(adapters, key=_order_of):
                holders = holders_of(optimizer.parameters(), tops, called)
                models.setdefault(tuple(map(id, holders)), (holders, []))[1].append(optimizer)
        monitors = [self._watch(holders, optimizers) for holders, optimizers in models.values()]
        self.has_found = True
        has_scaler = any(one.is_enabled() for one in instances_of(torch.amp.GradScaler))
        out = self._options.get("out", "incidents")
        self._say(
            f"watching {'; '.join(map(_describe, monitors))}"
            f"{', and a GradScaler' if has_scaler else ''}. Incidents go to {out}."
        )

    def _watch(self, holders: list[nn.Module], optimizers: list[WatchedOptimizer]) -> StepMonitor:
        """A model that gets a further optimizer is watched anew, with all that it still uses."""
        earlier = next((one for one in self._ours() if _holders_in(one) == holders), None)
        if earlier is not None:
            taken = {id(x) for one in optimizers for x in one.parameters()}
            is_back = not self._replaced.isdisjoint(_parts_of(optimizers))
            for old in earlier.watched:
                if is_back or taken.isdisjoint(map(id, old.parameters())):
                    optimizers.append(old)
                else:  # We must not keep its state alive. If it steps again, it is taken back.
                    self._seen -= _parts_of([old])
                    self._replaced |= _parts_of([old])
        given = [one.optimizer for one in optimizers]
        monitor = watch(as_one_model(holders), given, **self._options)._monitor
        if earlier is not None:
            monitor.reviewer.step = earlier.reviewer.step
            monitor.investigator.faults = earlier.investigator.faults
            earlier.detach()
        return monitor

    def _ours(self) -> list[StepMonitor]:
        return [one for one, is_ours in self._monitors.items() if is_ours and not one.is_closed]

    def _give_up(self) -> None:
        """The other ranks run without pystate, so a watch's collectives would never be met."""
        self._has_given_up = self.has_found = True
        for monitor in self._ours():
            monitor.detach()
        self._say(
            "nothing is watched, because the script has started its other ranks itself. Start them "
            "all with: torchrun ... -m pystate run SCRIPT"
        )

    def _say(self, text: str) -> None:
        if text not in self._said and own_rank() == 0:
            self._said.add(text)
            print(f"pystate: {text}", file=sys.stderr)


def _parts_of(optimizers: list[WatchedOptimizer]) -> set[Any]:
    return {part for one in optimizers for part in one.parts()}


def _order_of(watched: WatchedOptimizer) -> tuple[int, str]:
    """A set's order differs from run to run, and from rank to rank."""
    return -len(watched.parameters()), type(watched.optimizer).__name__


def _holders_in(monitor: StepMonitor) -> list[nn.Module]:
    model = monitor.investigator.model_index.model
    return list(model.values()) if type(model) is ModuleGroup else [model]


def _describe(monitor: StepMonitor) -> str:
    models = " and ".join(type(one).__name__ for one in _holders_in(monitor))
    optimizers = " and ".join(type(one.optimizer).__name__ for one in monitor.watched)
    return f"{models or 'tensors outside any module'} with {optimizers}"
