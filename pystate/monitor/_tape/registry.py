"""Knows which entry made each live tensor, and holds the others within a budget."""

import sys
import weakref
from collections import deque
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common import torch_internals
from pystate.kernels._unwrap import has_memory
from pystate.monitor._live.budget import Budget, Uncopied, exclusive_bytes
from pystate.monitor._live.containers import Outline
from pystate.monitor._live.copies import SMALL_BYTES, bytes_to_copy, is_copied
from pystate.monitor._tape.entries import (
    EntryOutput,
    ExternalValue,
    ResultPath,
    TapeEntry,
    version_of,
)

_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.Size, slice}
_BYTES_OF_AN_ENTRY = 1 << 10
_BYTES_OF_A_RANDOM_STATE = 36 << 10


class _Slot(weakref.ref):  # type: ignore[type-arg]
    """It refers to a tensor weakly, so that no activation is kept alive."""

    __slots__ = "key", "stand_in", "version"
    key: int
    stand_in: EntryOutput | ExternalValue
    version: int | None


class TensorRegistry:
    """Call its methods under `unobserved`."""

    _is_exiting = staticmethod(sys.is_finalizing)  # By then, this file's globals may be gone.

    def __init__(self, max_bytes: float) -> None:
        self.budget = Budget(max_bytes, self._drop_oldest)
        self._numbers = count()
        self._entries: weakref.WeakValueDictionary[int, TapeEntry] = weakref.WeakValueDictionary()
        self._oldest = self._first_of_step = 0
        self._earlier_steps: deque[int] = deque()
        self._slots: dict[int, _Slot] = {}
        self._known_objects: weakref.WeakSet[Uncopied] = weakref.WeakSet()
        self._uncharged: deque[weakref.ref[Uncopied]] = deque()
        self._forget_storages()

    def new_entry(self, function: Any, args: Any, kwargs: Any, **facts: Any) -> TapeEntry:
        entry = TapeEntry(next(self._numbers), function, **facts)
        entry.args = tuple([self.keep(value, entry) for value in args])
        entry.kwargs = {name: self.keep(value, entry) for name, value in kwargs.items()}
        self._entries[entry.number] = entry
        random_bytes = _BYTES_OF_A_RANDOM_STATE if entry.random else 0
        self.budget.charge(entry, _BYTES_OF_AN_ENTRY + random_bytes)
        self.budget.make_room(0)
        return entry

    def keep(self, value: Any, entry: TapeEntry) -> Any:
        """What stands for one of the entry's arguments."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            return self._keep_leaf(value, entry)
        return Outline(value, lambda leaf: self._keep_leaf(leaf, entry))

    def add_result(self, value: Any, entry: TapeEntry, path: ResultPath) -> None:
        if not isinstance(value, nn.Parameter):
            self._set(value, EntryOutput(entry, path))

    def result_for(self, value: Any) -> EntryOutput | None:
        found = self._stand_in(value)
        return found if isinstance(found, EntryOutput) else None

    def forget(self, tensor: Tensor) -> None:
        """From now on it counts as having come from outside."""
        self._slots.pop(id(tensor), None)
        if self._writes and has_memory(tensor):
            self._writes.pop(tensor.untyped_storage(), None)

    def is_worth_writing(self, target: Tensor, needs_grad: bool) -> bool:
        """To replay a write to memory from outside takes a copy. That is too dear for an EMA."""
        if isinstance(target, nn.Parameter) or not is_copied(target):
            return False
        is_held = has_memory(target) and bool(self._holders.get(target.untyped_storage()))
        if self.result_for(target) is not None and not is_held:
            return True
        is_small = bytes_to_copy(target) <= SMALL_BYTES
        return is_small or (torch.is_grad_enabled() and (is_held or needs_grad))

    def before_write(self, target: Tensor) -> None:
        """What is held of its memory has to be copied now."""
        if has_memory(target):
            for held in list(self._holders.get(target.untyped_storage(), ())):
                self._copy(held)

    def after_write(self, target: Tensor, entry: TapeEntry) -> None:
        if has_memory(target):
            self._writes[target.untyped_storage()] = entry

    def end_step(self, steps_kept: int) -> None:
        """A generator's forward may come before the discriminator's update, and its loss after."""
        self._first_of_step = next(self._numbers)
        self._earlier_steps.append(self._first_of_step)
        while len(self._earlier_steps) > steps_kept + 1:
            self._earlier_steps.popleft()
        if len(self._earlier_steps) > steps_kept:
            first = self._earlier_steps[0]
            for entry in [one for one in self._entries.values() if one.number < first]:
                entry.drop()
            self._oldest = max(self._oldest, first)
        self._slots = {
            key: slot
            for key, slot in list(self._slots.items())
            if isinstance(slot.stand_in, EntryOutput)
            and slot.stand_in.entry.function is not None
            and getattr(slot(), "requires_grad", False)
        }
        self._forget_storages()

    def _forget_storages(self) -> None:
        self._writes: weakref.WeakKeyDictionary[Any, TapeEntry] = weakref.WeakKeyDictionary()
        self._holders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def _keep_leaf(self, value: Any, entry: TapeEntry) -> Any:
        found = self._stand_in(value)
        if found is None and not is_copied(value):
            return self._keep_object(value, entry)
        if found is None:
            found = self._hold(value)
        elif (write := self._latest_write(value)) is not None:
            entry.sources.append(write)
        entry.sources.append(found.entry if isinstance(found, EntryOutput) else found)
        return found

    def _keep_object(self, value: Any, entry: TapeEntry) -> Any:
        """It costs memory once the user has let go of it. A loop has, after a few more like it."""
        kept = value if type(value) in _PLAIN else Uncopied.holding(value)
        if kept is not value and kept not in self._known_objects:
            self._known_objects.add(kept)
            self._uncharged.append(weakref.ref(kept))
            if len(self._uncharged) > 2 and (earlier := self._uncharged.popleft()()) is not None:
                self.budget.charge(earlier, exclusive_bytes([earlier.restored]))
        return kept

    def _hold(self, value: Any) -> ExternalValue:
        held = ExternalValue(value)
        # NumPy's memory cannot be resized, and a write to it would leave no sign.
        if type(value) is Tensor and has_memory(value) and value.untyped_storage().resizable():
            self._holders.setdefault(value.untyped_storage(), weakref.WeakSet()).add(held)
        elif type(value) is not Tensor or has_memory(value):
            self._copy(held)
        if isinstance(value, Tensor):
            self._set(value, held)
        return held

    def _copy(self, held: ExternalValue) -> None:
        nbytes = bytes_to_copy(held.values)
        if not (held.is_copy or held.is_stale) and self.budget.make_room(nbytes):
            held.make_copy()
            self.budget.charge(held, nbytes)

    def _stand_in(self, value: Any) -> EntryOutput | ExternalValue | None:
        slot = self._slots.get(id(value))
        if slot is None or slot() is not value:
            return None
        write = self._latest_write(value)
        maker = write or getattr(slot.stand_in, "entry", None)
        if maker is not None and maker.function is None:
            return None
        return slot.stand_in if write or slot.version == version_of(value) else None

    def _latest_write(self, value: Any) -> TapeEntry | None:
        if self._writes and has_memory(value):
            return self._writes.get(value.untyped_storage())
        return None

    def _set(self, value: Any, stand_in: EntryOutput | ExternalValue) -> None:
        slot = self._slots[id(value)] = _Slot(value, self._after_death)
        slot.key, slot.stand_in, slot.version = id(value), stand_in, version_of(value)

    def _after_death(self, slot: _Slot) -> None:
        """What is held without a copy costs memory only once the user has let go of it."""
        if self._is_exiting():
            return
        if self._slots.get(slot.key) is slot:
            del self._slots[slot.key]
        if isinstance(held := slot.stand_in, ExternalValue) and not held.is_copy:
            with torch_internals.DisableTorchFunction():
                self.budget.charge(held, bytes_to_copy(held.values))

    def _drop_oldest(self) -> bool:
        for number in range(self._oldest, next(self._numbers)):
            if (entry := self._entries.pop(number, None)) is not None:
                self._oldest = number + 1
                entry.drop()
                self.budget.refund(entry)
                return True
        return False
