"""Finds tensors or graphs that pile up from step to step, and the variable that keeps them."""

import sys
import traceback
import weakref
from collections.abc import Iterator
from itertools import pairwise
from typing import ClassVar

import torch

from pystate._common.alert_kinds import MEMORY_GROWTH
from pystate._common.distributed import CPU
from pystate._common.epochs import epochs
from pystate._common.lines import at_line
from pystate._common.text import counted, size_in_words
from pystate._instrument.holders import Holder, find_holders
from pystate.kernels._unwrap import unobserved
from pystate.monitor._checks.check import Check, Event, View
from pystate.monitor._records.alert import Alert
from pystate.monitor._records.measures import Limits
from pystate.monitor._records.options import Options
from pystate.monitor._step.inventory import Inventory
from pystate.monitor._step.memory import MemoryReading, free_bytes, periods_of
from pystate.monitor._step.sampling import USUAL_PERIOD, is_on_schedule

_GROWTH_FOR_A_SEARCH = 16 << 20
_FIRST_SEARCH, _UPDATES_WITH_GRAPHS = 64, 32
# Growth is urgent from this share of the memory that was free. Slow growth needs less, but longer.
_URGENT_SHARE, _SLOW_SHARE, _SLOW_UPDATES = 0.2, 0.02, 100
_SLOW_BYTES = range(64 << 20, 256 << 20)
_READINGS_WITHOUT_A_HOLDER = 4


class MemoryGrowth(Check):
    """A list that is emptied in time is healthy, so tensors count only once they are many."""

    kinds = (MEMORY_GROWTH,)
    events = Event.UPDATE, Event.CLOSE
    _reported: ClassVar[weakref.WeakKeyDictionary[Check, set[str]]] = weakref.WeakKeyDictionary()
    """The watches of one script would each find the same variable."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._searched: MemoryReading | None = None
        self._next_search = _FIRST_SEARCH
        self._doubted: set[str] = set()
        self._growing: dict[str, tuple[MemoryReading, Holder, Holder]] = {}
        """Since when each holder has grown, as it was then, and as it was last seen."""

    def applies(self, inventory: Inventory) -> bool:
        return bool(inventory.optimizers)

    def limits(self, view: View) -> Limits:
        if view.watched is None or view.watched is not view.inventory.optimizers[0]:
            return Limits()
        number = view.measures.number
        early = 1 << number.bit_length()
        return Limits(
            early if early <= _FIRST_SEARCH else (number // USUAL_PERIOD + 1) * USUAL_PERIOD
        )

    def look(self, view: View) -> Iterator[Alert]:
        if view.event is Event.CLOSE:
            self._reported.pop(self, None)
        if view.watched is None or view.watched is not view.inventory.optimizers[0]:
            return
        if not is_on_schedule(number := view.measures.number, number, None):
            return
        with unobserved():
            now = view.memory.read(number, view.step_number, view.inventory.gpus())
            if not self._is_search_due(now):
                return
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            holders = find_holders(frames, view.inventory.model_index.names)
        self._follow(holders, now)
        known = set().union(*self._reported.values())
        alerts = [
            x for one in holders for x in (self._of_graphs(view, one), self._of_tensors(view, one))
        ]
        found = list(filter(None, alerts)) or ([] if known else list(self._unexplained(view)))
        if alert := next((one for one in found if "".join(one.names) not in known), None):
            self._reported.setdefault(self, set()).update("".join(one.names) for one in found)
            yield alert

    def _is_search_due(self, now: MemoryReading) -> bool:
        """A search takes milliseconds, so without growth it comes ever more rarely."""
        if self._searched is None or now.updates <= 2:
            self._searched = now
        growth = max(used - self._searched.used.get(x, used) for x, used in now.used.items())
        if growth < _GROWTH_FOR_A_SEARCH and now.updates < self._next_search:
            return False
        self._searched = now
        self._next_search = (
            4 * now.updates if now.updates >= self._next_search else self._next_search
        )
        return True

    def _follow(self, holders: list[Holder], now: MemoryReading) -> None:
        earlier, self._growing = self._growing, {}
        for holder in holders:
            since, first, last = earlier.get(holder.name, (now, holder, holder))
            has_lost_its_oldest = holder.node_numbers[:1] != last.node_numbers[:1]
            if (holder.length or 0) <= (last.length or 0) or has_lost_its_oldest:
                since, first = now, holder
            self._growing[holder.name] = since, first, holder

    def _of_graphs(self, view: View, holder: Holder) -> Alert | None:
        """A list may be a window of the latest losses, so it must have been seen to grow."""
        alert, (_, first, _) = _describe_graphs(view, holder), self._growing[holder.name]
        if alert is not None and holder.length is not None and holder is first:
            is_new = holder.name not in self._doubted
            self._doubted.add(holder.name)
            self._next_search = 0 if is_new else self._next_search
            return None
        return alert

    def _of_tensors(self, view: View, holder: Holder) -> Alert | None:
        since, first, _ = self._growing[holder.name]
        now = view.memory.readings[-1]
        for device, used in now.used.items():
            grown = holder.nbytes[device] - first.nbytes[device]
            is_measured = 2 * (used - since.used.get(device, used)) >= grown
            if grown > 0 and is_measured and (outlook := _outlook(view, since, device, grown)):
                message = (
                    f"`{holder.name}` has grown from {first.length:,} to "
                    f"{counted(holder.length or 0, 'item')} since step {since.step:,}"
                    f"{at_line(holder.line).replace(' at', ', at', 1)}. They hold about "
                    f"{size_in_words(holder.nbytes[device])} on {_name_of(device)}. {outlook} Keep "
                    "only what you need, as numbers, or empty it in time."
                )
                return _alert(view, holder, message)
        return None

    def _unexplained(self, view: View) -> Iterator[Alert]:
        readings = [x for x in view.memory.readings if x.updates >= 2][-_READINGS_WITHOUT_A_HOLDER:]
        for device in readings[-1].used if len(readings) == _READINGS_WITHOUT_A_HOLDER else ():
            rates = [
                (later.used.get(device, 0) - one.used.get(device, 0))
                / (later.updates - one.updates)
                for one, later in pairwise(readings)
            ]
            grown = readings[-1].used[device] - readings[0].used.get(device, 0)
            # The host's allocator and caches grow for a while in any run.
            is_settled = device != CPU or readings[0].updates >= USUAL_PERIOD
            is_settled &= device != CPU or readings[0].epochs > 0 or not epochs.of_training(0)
            # An array that was allocated beforehand takes its pages only as it is filled.
            is_settled &= device != CPU or 2 * (readings[-1].mapped - readings[0].mapped) > grown
            is_held = any(2 * x.nbytes[device] > grown for *_, x in self._growing.values())
            if min(rates) <= max(rates) / 2 or not is_settled or is_held:
                continue
            if outlook := _outlook(view, readings[0], device, grown):
                message = (
                    f"The memory in use on {_name_of(device)} has grown steadily, by "
                    f"{size_in_words(grown)} since step {readings[0].step:,}. {outlook} No "
                    "variable of the script and no attribute of the model was found to hold it."
                )
                yield Alert(MEMORY_GROWTH, view.step_number, [], message)


def _describe_graphs(view: View, holder: Holder) -> Alert | None:
    """One old node is a constant. Nodes from three periods show a graph that keeps growing."""
    readings = list(view.memory.readings)
    periods = periods_of(holder.node_numbers, [one.node_number for one in readings])
    if len(periods) < 3 or max(periods) < len(readings) - 1:
        return None
    since, now = readings[max(min(periods), min(2, len(readings) - 1))], readings[-1]
    device = max(now.used, key=lambda x: now.used[x] - since.used.get(x, now.used[x]))
    grown = now.used[device] - since.used.get(device, now.used[device])
    outlook = _outlook(view, since, device, grown)
    if now.updates - since.updates < _UPDATES_WITH_GRAPHS and not outlook:
        return None
    growth = f"The memory in use on {_name_of(device)} has grown by {size_in_words(grown)} since."
    message = (
        f"`{holder.name}` keeps the graph of every step since step {since.step:,} or earlier"
        f"{at_line(holder.line).replace(' at', ', at', 1)}.",
        growth if grown > 0 else "",
        outlook,
        "Give it loss.item() or tensor.detach(), and not the tensor itself.",
    )
    return _alert(view, holder, " ".join(filter(None, message)))


def _outlook(view: View, since: MemoryReading, device: torch.device, grown: int) -> str | None:
    """When the memory will be full, or None if this growth need not worry anyone yet."""
    now = view.memory.readings[-1]
    updates, free = now.updates - since.updates, max(0, free_bytes(device))
    if grown < _GROWTH_FOR_A_SEARCH or updates < 4 or (device == CPU and not free):
        return None
    updates_left = int(free / grown * updates)
    enough = min(max(_SLOW_SHARE * (free + grown), _SLOW_BYTES.start), _SLOW_BYTES.stop)
    is_slow = updates >= _SLOW_UPDATES and grown >= enough and not view.is_acting
    if grown < _URGENT_SHARE * (free + grown) and not is_slow:
        return None
    # What is gathered for one epoch is usually let go at its end.
    epoch = next(reversed(epochs.of_training(0)), None)
    if epoch and epoch.samples and epoch.batch_size and not epoch.has_ended:
        per_update = epoch.batches / max(1, epoch.last_step - epoch.first_step)
        batches_left = epoch.samples / epoch.batch_size - epoch.batches
        is_within_epoch = epoch.batches >= per_update * (updates - 1) or now.epochs == since.epochs
        if is_within_epoch and batches_left < per_update * updates_left:
            return None
    rest = size_in_words(free)
    return f"At this rate, the free {rest} will last for {counted(updates_left, 'update')}."


def _name_of(device: torch.device) -> str:
    return "the host" if device == CPU else str(device)


def _alert(view: View, holder: Holder, message: str) -> Alert:
    file, line = holder.line
    return Alert(MEMORY_GROWTH, view.step_number, [holder.name], message, file=file, line=line)
