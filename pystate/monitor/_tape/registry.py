"""Tracks which entry produced each live tensor, and holds external values within a budget."""

import sys
import weakref
from collections import deque
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._instrument.budget import Budget, Uncopied, exclusive_bytes
from pystate._instrument.containers import Outline
from pystate._instrument.copies import SMALL_BYTES, bytes_to_copy, is_copied
from pystate.kernels._unwrap import has_storage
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
    """Links a tensor to its stand-in. The link is weak, so that no activation is kept alive."""

    __slots__ = "key", "stand_in", "version"
    key: int
    stand_in: EntryOutput | ExternalValue
    version: int | None


class TensorRegistry:
    """Creates entries, with an `EntryOutput` or an `ExternalValue` standing in for each tensor.

    Call its methods under `unobserved`.
    """

    # This is bound here because the module's globals may be gone when the interpreter exits.
    _is_exiting = staticmethod(sys.is_finalizing)

    def __init__(self, max_bytes: float) -> None:
        self.budget = Budget(max_bytes, self._drop_oldest)
        self._numbers = count()
        self._entries: weakref.WeakValueDictionary[int, TapeEntry] = weakref.WeakValueDictionary()
        self._oldest = 0
        """All entries with a lower number have been dropped."""
        self._step_starts: deque[int] = deque()
        """The entry number at which each of the latest steps began."""
        self._slots: dict[int, _Slot] = {}
        """The slot of each known tensor or object, by its id."""
        self._known_objects: weakref.WeakSet[Uncopied] = weakref.WeakSet()
        self._uncharged: deque[weakref.ref[Uncopied]] = deque()
        self._forget_storages()

    def new_entry(self, function: Any, args: Any, kwargs: Any, **fields: Any) -> TapeEntry:
        entry = TapeEntry(next(self._numbers), function, **fields)
        entry.args = tuple([self.keep(value, entry) for value in args])
        entry.kwargs = {name: self.keep(value, entry) for name, value in kwargs.items()}
        self._entries[entry.number] = entry
        random_bytes = _BYTES_OF_A_RANDOM_STATE if entry.random else 0
        self.budget.charge(entry, _BYTES_OF_AN_ENTRY + random_bytes)
        self.budget.make_room(0)
        return entry

    def keep(self, value: Any, entry: TapeEntry) -> Any:
        """Returns the form in which `entry` stores this argument, and adds to `entry.sources`."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            return self._keep_leaf(value, entry)
        return Outline(value, lambda leaf: self._keep_leaf(leaf, entry))

    def add_result(self, value: Any, entry: TapeEntry, path: ResultPath) -> None:
        if not isinstance(value, nn.Parameter):
            self._register(value, EntryOutput(entry, path))

    def hold_content(self, entry: TapeEntry, allocated: Tensor) -> None:
        """Keeps an allocation alive until torch writes to it, if the budget has room to spare."""
        if has_storage(allocated) and not (allocated.requires_grad or allocated.is_inference()):
            nbytes = bytes_to_copy(allocated)
            if self.budget.used + nbytes <= self.budget.limit / 2:
                entry.content = ExternalValue(allocated)
                self.budget.charge(entry.content, nbytes)
                self._allocations[allocated.untyped_storage()] = weakref.ref(entry)

    def result_for(self, value: Any) -> EntryOutput | None:
        """The entry's output that this value is, or None if the tape has not seen it computed."""
        stand_in = self._stand_in(value)
        return stand_in if isinstance(stand_in, EntryOutput) else None

    def forget(self, tensor: Tensor) -> None:
        """Makes the tensor count as an external value from now on."""
        self._slots.pop(id(tensor), None)
        if self._writes and has_storage(tensor):
            self._writes.pop(tensor.untyped_storage(), None)

    def should_record_write(self, target: Tensor, needs_grad: bool) -> bool:
        """Whether an in-place write to `target` is worth an entry.

        Replaying a write to external memory takes a copy, which costs too much for an EMA's update.
        """
        if isinstance(target, nn.Parameter) or not is_copied(target):
            return False
        is_held = has_storage(target) and bool(self._holders.get(target.untyped_storage()))
        if self.result_for(target) is not None and not is_held:
            return True
        is_small = bytes_to_copy(target) <= SMALL_BYTES
        return is_small or (torch.is_grad_enabled() and (is_held or needs_grad))

    def before_write(self, target: Tensor) -> None:
        """Copies the external values that share the target's memory, before that changes."""
        if has_storage(target):
            for external in list(self._holders.get(target.untyped_storage(), ())):
                self._copy_if_it_fits(external)

    def after_write(self, target: Tensor, entry: TapeEntry) -> None:
        if has_storage(target):
            self._writes[target.untyped_storage()] = entry
            allocation = self._allocations.pop(target.untyped_storage(), lambda: None)()
            if allocation is not None:
                allocation.content = None

    def end_step(self, steps_kept: int) -> None:
        """Drops the entries of all but the last `steps_kept` steps.

        A GAN needs an earlier step: its generator's forward may come before the discriminator's
        update, and the generator's loss after it.
        """
        self._step_starts.append(next(self._numbers))
        while len(self._step_starts) > steps_kept + 1:
            self._step_starts.popleft()
        if len(self._step_starts) > steps_kept:
            first = self._step_starts[0]
            for entry in [old for old in self._entries.values() if old.number < first]:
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
        """Maps a storage to the entry that last wrote to it."""
        self._holders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """Maps a storage to the external values that were held without a copy of it."""
        self._allocations: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """Maps a storage to a weak reference to the entry that holds it as its `content`."""

    def _keep_leaf(self, value: Any, entry: TapeEntry) -> Any:
        stand_in = self._stand_in(value)
        if stand_in is None and not is_copied(value):
            return self._keep_object(value, entry)
        if stand_in is None:
            stand_in = self._hold(value)
        elif (write := self._latest_write(value)) is not None:
            entry.sources.append(write)
        entry.sources.append(stand_in.entry if isinstance(stand_in, EntryOutput) else stand_in)
        return stand_in

    def _keep_object(self, value: Any, entry: TapeEntry) -> Any:
        """Holds an object that cannot be copied.

        It costs memory only once the user has released it, so it is charged two objects later. By
        then, a loop has released it.
        """
        kept = value if type(value) in _PLAIN else Uncopied.holding(value)
        if kept is not value and kept not in self._known_objects:
            self._known_objects.add(kept)
            self._uncharged.append(weakref.ref(kept))
            if len(self._uncharged) > 2 and (earlier := self._uncharged.popleft()()) is not None:
                self.budget.charge(earlier, exclusive_bytes([earlier.restored]))
        return kept

    def _hold(self, value: Any) -> ExternalValue:
        """Makes an external value. It is copied now only if a write to it could be missed."""
        external = ExternalValue(value)
        # A storage that cannot be resized may be NumPy's, whose writes do not change the version.
        if type(value) is Tensor and has_storage(value) and value.untyped_storage().resizable():
            self._holders.setdefault(value.untyped_storage(), weakref.WeakSet()).add(external)
        elif type(value) is not Tensor or has_storage(value):
            self._copy_if_it_fits(external)
        if isinstance(value, Tensor):
            self._register(value, external)
        return external

    def _copy_if_it_fits(self, external: ExternalValue) -> None:
        nbytes = bytes_to_copy(external.values)
        if not (external.is_copy or external.is_stale) and self.budget.make_room(nbytes):
            external.make_copy()
            self.budget.charge(external, nbytes)

    def _stand_in(self, value: Any) -> EntryOutput | ExternalValue | None:
        """The value's stand-in. None if it has none, or that was dropped or is out of date."""
        slot = self._slots.get(id(value))
        if slot is None or slot() is not value:
            return None
        write = self._latest_write(value)
        producer = write or getattr(slot.stand_in, "entry", None)
        if producer is not None and producer.function is None:
            return None
        return slot.stand_in if write or slot.version == version_of(value) else None

    def _latest_write(self, value: Any) -> TapeEntry | None:
        if self._writes and has_storage(value):
            return self._writes.get(value.untyped_storage())
        return None

    def _register(self, value: Any, stand_in: EntryOutput | ExternalValue) -> None:
        slot = self._slots[id(value)] = _Slot(value, self._on_release)
        slot.key = id(value)
        slot.stand_in = stand_in
        slot.version = version_of(value)

    def _on_release(self, slot: _Slot) -> None:
        """Removes a dead tensor's slot. Memory that only the tape still holds is charged now."""
        if self._is_exiting():
            return
        if self._slots.get(slot.key) is slot:
            del self._slots[slot.key]
        if isinstance(external := slot.stand_in, ExternalValue) and not external.is_copy:
            with torch_internals.DisableTorchFunction():
                self.budget.charge(external, bytes_to_copy(external.values))

    def _drop_oldest(self) -> bool:
        """Drops the oldest entry, and returns whether there was one."""
        for number in range(self._oldest, next(self._numbers)):
            if (entry := self._entries.pop(number, None)) is not None:
                self._oldest = number + 1
                entry.drop()
                self.budget.refund(entry)
                return True
        return False
