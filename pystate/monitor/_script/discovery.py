"""Watches each optimizer and its model as a script begins to use them, for `pystate run`."""

import os
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pystate._common import torch_internals
from pystate._common.distributed import has_group, own_rank
from pystate._common.heap import instances_of
from pystate._common.model_index import ModelIndex
from pystate._common.text import describe_failure
from pystate._common.tracing import is_replaying
from pystate._common.wrappers import unwrapped
from pystate._instrument.intercept import never_inlined
from pystate._instrument.loss_graph import leaves_behind
from pystate.kernels._backend import norms_of
from pystate.kernels._unwrap import unobserved
from pystate.monitor._attach import DEFAULT_REPLAY_BYTES, watch
from pystate.monitor._blame.raised import frames_of
from pystate.monitor._faults.exits import examine_everywhere
from pystate.monitor._loop import Loop
from pystate.monitor._script.findings import Findings
from pystate.monitor._script.lookout import Lookout
from pystate.monitor._script.roots import (
    ModuleGroup,
    as_one_model,
    copies_of,
    holders_of,
    top_modules,
)
from pystate.monitor._stacks.adapters import (
    adapt_optimizers,
    refuse_unknown_gradients,
    unwrap_optimizers,
)
from pystate.monitor._stacks.by_hand import WITHOUT_GRAD, Changes, UpdatesByHand
from pystate.monitor._stacks.optimizer_steps import optimizer_steps
from pystate.monitor._stacks.optimizers import WatchedOptimizer
from pystate.monitor._stacks.scalers import reporting_scalers
from pystate.monitor._stacks.trainers import steps_made_by_calling_trainer
from pystate.monitor._step.run import Run
from pystate.monitor._tape.boundaries import without_tape
from pystate.monitor._tape.live import LiveTape
from pystate.monitor._watch import Host

# A search of the heap is slow, and a script may make an optimizer in every step. Searches are
# rationed by steps and not by time, so that all ranks do the same.
_INITIAL_SEARCHES = 16
_STEPS_PER_EXTRA_SEARCH = 200
_LONG_SERIES = 4
_BARE_TENSORS = (
    "the script updates tensors by hand and calls no module, so its training is not watched. Give "
    "the loss to pystate.scan."
)


class Discovery:
    """Attaches a watch to each new optimizer, and to the model that holds its parameters.

    `options` are keyword arguments for `watch`. `is_a_rank` says that a launcher such as torchrun
    started this process.
    """

    # The tape asks each of its users for this count. Discovery has no optimizer of its own: it uses
    # the tape only to learn of the model's first call.
    optimizer_count = 0

    def __init__(self, options: dict[str, Any], is_a_rank: bool) -> None:
        torch_internals.require(torch_internals.WATCH)
        torch_internals.require(torch_internals.TAPE)
        self.has_found = False
        self.blind_spots: list[str] = []
        self._options = options
        self._is_a_rank = is_a_rank
        self._process = os.getpid()
        self._new: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._monitors: weakref.WeakKeyDictionary[Loop, bool] = weakref.WeakKeyDictionary()
        """Each monitor maps to True if it was attached here, and to False if by the script."""
        self._tape: LiveTape | None = None
        self._lookout: Lookout | None = None
        self._printed: set[str] = set()
        self._searches = self._steps = self._lone_backwards = self._lone_since = 0
        self._least_lone_backwards = 1
        self._changes = Changes()
        self._by_hand: UpdatesByHand | None = None
        self._findings = Findings(looks_for_alerts=options.get("max_alerts") != 0)
        self._rank, self._has_met = int(os.environ.get("RANK") or 0), False
        self._is_attaching = self._has_given_up = False
        self._hooks = ExitStack()
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
        # A watch that begins inside that hook must not add one while torch goes through them.
        self._hooks.enter_context(optimizer_steps.reporting(self._before_unwatched_step))
        self._hooks.enter_context(reporting_scalers(self._before_scaler_step))
        Loop.on_creation.append(self._after_watch)

    def after_new_optimizer(self, optimizer: Optimizer) -> None:
        """Queue the optimizer. The search waits, as the script may yet wrap or move the model."""
        self._least_lone_backwards = max(self._least_lone_backwards, _LONG_SERIES)
        if self._is_active() and self._may_search():
            self._new.add(optimizer)
            if self._lookout is None and not self.has_found:
                self._lookout = Lookout(self._options)
                self._findings.tallies.append(self._lookout.run.tally)
            if self._tape is None:
                budget = self._options.get("max_replay_bytes", DEFAULT_REPLAY_BYTES) / 2
                self._tape = LiveTape.join(self, budget)
                self._tape.before_call = self._before_call

    def before_any_backward(self, roots: Any, fills_grad: bool) -> None:
        """Look for updates by hand, in a series of backward passes that no optimizer follows.

        Once there is an optimizer, only a long series counts, and only the weights of no watch.
        """
        if self._by_hand is not None and self._by_hand in self._new:  # No module has been called.
            self.has_found = True
            self._report_blind_spot("updates by hand", _BARE_TENSORS)
        if self._lone_since != self._steps:
            self._lone_since, self._lone_backwards = self._steps, 0
        count = self._lone_backwards = self._lone_backwards + 1
        is_due = count.bit_count() == 1 and count >= self._least_lone_backwards
        if not (is_due or self._changes.count) or not self._is_active():
            return
        with without_tape():
            weights = leaves_behind(roots)
            if self._seen or self._new:
                known = self._covered_weights() | _weights_in([*self._seen, *self._new])
                weights = [w for w in weights if isinstance(w, nn.Parameter) and id(w) not in known]
                self._least_lone_backwards = max(self._least_lone_backwards, count + (not weights))
            self._changes.look(weights)
        if self._changes.count and fills_grad:
            self._changes = Changes()
            self._by_hand = UpdatesByHand(weights, count)  # It is queued, like any new optimizer.
        elif self._changes.count:
            self._changes.count, self.has_found = 0, True
            self._findings.note_trained_by_hand(weights)
            self._report_blind_spot("updates by hand", WITHOUT_GRAD[0].lower() + WITHOUT_GRAD[1:])

    def finish(self, has_succeeded: bool) -> list[str]:
        """Make the last checks, as the script never closes our watches. Return the faults."""
        if not self._is_active():
            return []
        for monitor in [monitor for monitor in self._monitors if not monitor.run.is_closed]:
            self._findings.finish_watch(monitor, has_succeeded)
        if has_succeeded and self.has_found:
            models = [loop.run.inventory.model_index.model for loop in self._our_monitors()]
            with without_tape(), unobserved():
                self._findings.check_unwatched_models(models, self._covered_weights())
        return self._findings.faults

    def stand_down(self) -> None:
        """Ignore all that the script's objects do from now on, and tell no other rank."""
        self._has_given_up = True
        for monitor in self._monitors:
            monitor.run.is_paused = monitor.run.is_closed = True

    def _covered_weights(self) -> set[int]:
        weights: list[Any] = []
        with unobserved():
            for loop in self._monitors:
                weights += *loop.run.inventory.parameters(), *loop.run.resting.all().values()
        return set(map(id, weights))

    def closing_line(self) -> str | None:
        return self._findings.closing_line(self._rank, self._has_met)

    def examine(self, error: SystemExit) -> None:
        examine_everywhere(error, frames_of(error))

    def before_backward(self, losses: list[Tensor]) -> None:
        """The tape calls this on each of its users. Discovery has no use for the losses."""

    def _is_active(self) -> bool:
        return not (self._has_given_up or os.getpid() != self._process or is_replaying())

    def _may_search(self) -> bool:
        return self._searches < _INITIAL_SEARCHES + self._steps // _STEPS_PER_EXTRA_SEARCH

    def _before_call(self, callee: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        """Attach to the queued optimizers, and return the callable to run in place of `call`."""
        is_module = isinstance(callee, nn.Module)
        self._attach_new(unwrapped(callee) if is_module else None)
        # This call has already passed the point where the new watch intercepts it, so it is
        # dispatched again from the start.
        is_watched = is_module and "_compiled_call_impl" in vars(callee)
        is_unseen = is_watched and getattr(call, "__self__", None) is callee
        is_compiled = is_watched and vars(callee)["_compiled_call_impl"]
        return callee._wrapped_call_impl if is_unseen or is_compiled else call

    @never_inlined
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._steps += 1
        if (
            self._tape is None and optimizer in self._seen and not has_group()
        ) or not self._is_active():
            return
        # An optimizer is unknown here if it was unpickled, or was made while no search was allowed.
        if optimizer not in self._seen and self._may_search():
            self._new.add(optimizer)
        if has_group():
            self._rank = own_rank()
            self._has_met = self._has_met or any(loop.run.meeting for loop in self._monitors)
        self._attach_new(None)

    def _before_unwatched_step(self, optimizer: Optimizer) -> None:
        """A watch of the same weights takes this optimizer over, without any search."""
        if not self._is_active() or optimizer in self._seen:
            return
        weights = {
            id(one) for loop in self._our_monitors() for one in loop.run.inventory.parameters()
        }
        if weights.isdisjoint(_weights_in([optimizer])):
            for tape in filter(None, {loop.run.tape for loop in self._monitors}):
                tape.end_unwatched_step()
            text = "the script keeps making optimizers for new weights, so some are not watched."
            self._report_blind_spot("optimizer", text)

    def _before_scaler_step(self, scaler: Any, optimizer: Optimizer) -> None:
        """The scaler may skip the step, whose hook would have attached the watch."""
        if self._is_active():
            self._attach_new(None)

    def _after_watch(self, monitor: Loop) -> None:
        """Register a new monitor. One that the script made gets the tape, and displaces ours."""
        self._monitors[monitor] = self._is_attaching
        self._findings.tallies.append(monitor.run.tally)
        if self._lookout is not None:
            self._lookout.close()
        if self._is_attaching or not self._is_active():
            return
        self.has_found = True
        if self._options["tape"]:
            monitor.start_tape()
        for other, is_ours in list(self._monitors.items()):
            if is_ours and _parts_of(other.run.inventory.optimizers) & _parts_of(
                monitor.run.inventory.optimizers
            ):
                other.detach()
                self._seen -= _parts_of(other.run.inventory.optimizers)
        self._seen |= _parts_of(monitor.run.inventory.optimizers)
        self._print_once(
            "the script has a watch of its own, whose options apply to what it covers."
        )

    def _attach_new(self, called: nn.Module | None) -> None:
        """Watch the queued optimizers. `called` is the module that is about to run, if any."""
        if self._is_attaching:  # The new watch itself has made a call, which the tape reports.
            return
        if not self._is_a_rank and has_group() and dist.get_world_size() > 1:
            self._give_up()
        new = [optimizer for optimizer in self._new if optimizer not in self._seen]
        tape = self._tape
        self._new.clear()
        self._seen |= set(new)
        try:
            if new and self._is_active():
                self._searches += 1
                self._is_attaching = True
                with torch.inference_mode(False):
                    self._attach(new, called)
        except torch.OutOfMemoryError:  # The script may be searching for its batch size.
            self._seen -= set(new)
            self._searches -= 1
        except Exception as error:  # The script did not ask for a watch, so it must keep running.
            self.has_found = True
            reason = f"an optimizer could not be watched: {describe_failure(error)}"
            self._report_blind_spot("optimizer", reason)
        finally:
            self._is_attaching = False
            self._tape = None
            if self._lookout is not None:
                self._lookout.close()
            if tape is not None:
                tape.before_call = None
                tape.leave(self)

    def _attach(self, new: list[Optimizer], called: nn.Module | None) -> None:
        """Group the optimizers by the modules that hold their parameters, and watch each group."""
        models: dict[tuple[int, ...], tuple[list[nn.Module], list[WatchedOptimizer]]] = {}
        with without_tape():
            tops = top_modules()
            if called is not None:
                refuse_unknown_gradients(called)
            adapters = adapt_optimizers(unwrap_optimizers(new, None)[0], ModelIndex(nn.Module()))
            for optimizer in sorted(adapters, key=_sort_key):
                holders = holders_of(optimizer.parameters(), tops, called)
                _, optimizers = models.setdefault(tuple(map(id, holders)), (holders, []))
                optimizers.append(optimizer)
        monitors = [self._watch(holders, optimizers) for holders, optimizers in models.values()]
        with without_tape(), unobserved():
            self._add_copies(tops)
        self.has_found = True
        has_scaler = any(scaler.is_enabled() for scaler in instances_of(torch.amp.GradScaler))
        out = self._options.get("out", "incidents")
        self._print_once(
            f"watching {'; '.join(map(describe_watch, monitors))}"
            f"{', and a GradScaler' if has_scaler else ''}."
            + (f" Incidents go to {out}." if out else "")
        )

    def _watch(self, holders: list[nn.Module], optimizers: list[WatchedOptimizer]) -> Loop:
        given = [watched.optimizer for watched in optimizers]
        for earlier in self._our_monitors():
            if _holders_in(earlier) == holders:
                earlier.updaters.adopt(given)
                return earlier
        monitor = Host(watch(as_one_model(holders), given, **self._options)).loop
        monitor.run.step_number = max(monitor.run.step_number, steps_made_by_calling_trainer())
        monitor.before_deletion = self._check_freed_model
        return monitor

    def _check_freed_model(self, run: Run) -> None:
        if self._is_active():
            self._findings.check_freed_model(run)

    def _add_copies(self, tops: list[nn.Module]) -> None:
        """Have each watch scan the untrained copies of its model. An early one may be blank yet."""
        trained = {id(one) for loop in self._monitors for one in loop.run.inventory.parameters()}
        for monitor in self._our_monitors():
            for copy in copies_of(monitor.run.inventory.model_index.model, tops, trained):
                if monitor.run.tape is not None:
                    monitor.run.tape.users_by_class[type(copy)] = monitor.validations
                if not norms_of(tuple(copy.parameters())).nonfinite():
                    monitor.run.resting.copies[id(copy)] = copy
                    trained |= set(map(id, copy.parameters()))

    def _report_blind_spot(self, kind: str, text: str) -> None:
        if text not in self._printed:
            self._findings.tallies[0].blind_spots[kind] += 1
            self.blind_spots.append(text)
        self._print_once(text)

    def _our_monitors(self) -> list[Loop]:
        return [
            monitor
            for monitor, is_ours in self._monitors.items()
            if is_ours and not monitor.run.is_closed
        ]

    def _give_up(self) -> None:
        """Stop watching: the other ranks run without pystate, so our collectives would hang."""
        self._has_given_up = self.has_found = True
        for monitor in self._our_monitors():
            monitor.detach()
        self._report_blind_spot(
            "ranks",
            "nothing is watched, because the script has started its other ranks itself. Start them "
            "all with: torchrun ... -m pystate run SCRIPT",
        )

    def _print_once(self, text: str) -> None:
        if text not in self._printed and own_rank() == 0:
            print(f"pystate: {text}", file=sys.stderr)
        self._printed.add(text)


def _weights_in(optimizers: list[Optimizer]) -> set[int]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(weight) for group in groups for weight in group["params"]}


def _parts_of(optimizers: list[WatchedOptimizer]) -> set[Any]:
    """The optimizer objects behind these adapters, including those that they wrap."""
    return {part for watched in optimizers for part in watched.parts()}


def _sort_key(watched: WatchedOptimizer) -> tuple[int, str]:
    """Order optimizers reproducibly. A set's order differs between runs and between ranks."""
    return -len(watched.parameters()), type(watched.optimizer).__name__


def _holders_in(monitor: Loop) -> list[nn.Module]:
    model = monitor.run.inventory.model_index.model
    return list(model.values()) if type(model) is ModuleGroup else [model]


def describe_watch(monitor: Loop) -> str:
    models = " and ".join(type(holder).__name__ for holder in _holders_in(monitor))
    optimizers = " and ".join(
        type(watched.optimizer).__name__ for watched in monitor.run.inventory.optimizers
    )
    return f"{models or 'tensors outside any module'} with {optimizers}"
