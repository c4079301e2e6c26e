"""Tracks which entry produced each live tensor, and holds external values within a budget."""

import sys
import weakref
from collections import deque
from itertools import compress, count, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._instrument.budget import Budget, Uncopied, exclusive_bytes
from pystate._instrument.containers import PLAIN_VALUES, Outline
from pystate._instrument.copies import SMALL_BYTES, bytes_to_copy, is_copied
from pystate.kernels._frames import FILE_OWNERS
from pystate.kernels._tape import add_result, keep_known, link, slot_releaser, stand_in_of
from pystate.kernels._unwrap import has_storage
from pystate.monitor._tape.entries import (
    EntryOutput,
    ExternalValue,
    Scalar,
    TapeEntry,
    results_in,
)

_PLAIN = {*PLAIN_VALUES, torch.dtype, torch.device, torch.Size, slice, type(...)}
_FUNCTION, _RANDOM = attrgetter("function"), attrgetter("random")
_BYTES_OF_AN_ENTRY = 1 << 10
_BYTES_OF_A_RANDOM_STATE = 8 << 10
_MIN_ENTRIES_BETWEEN_TIDYING = 32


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
        self.budget = Budget(max_bytes, self._drop_oldest, lambda: self._entry_bytes)
        self.tidy_at = 0
        """The extension calls `tidy` once `_entries` is longer than this."""
        self._numbers = count()
        self._entries: list[weakref.ref[TapeEntry]] = []
        """The entries, oldest first. Those that have died since the last tidying are still here."""
        self._entry_bytes = self._first_kept = 0
        self._step_starts: deque[int] = deque()
        """The entry number at which each of the latest steps began."""
        self._slots: dict[int, _Slot] = {}
        """The slot of each known tensor or object, by its id."""
        self._known_objects: weakref.WeakSet[Uncopied] = weakref.WeakSet()
        self._uncharged: deque[weakref.ref[Uncopied]] = deque()
        # These three have a weak reference to a storage as their key, which removes itself.
        self._writes: dict[Any, TapeEntry] = {}
        """The entry that last wrote to each storage."""
        self._holders: dict[Any, list[weakref.ref[ExternalValue]]] = {}
        """The external values that were held without a copy of their storage."""
        self._allocations: dict[Any, weakref.ref[TapeEntry]] = {}
        """The entry that holds each storage as its `content`."""
        self._release = slot_releaser(self._slots)
        tables = self._slots, self._writes, self._entries, self._numbers, self._release
        self.parts = *tables, TapeEntry, EntryOutput, _Slot, _PLAIN, FILE_OWNERS
        """What the extension works on, in the order of its `enum`."""

    def keep_other(self, value: Any, entry: TapeEntry) -> Any:
        """Returns the form in which `entry` stores an argument that the tape does not know."""
        if isinstance(value, Tensor):
            return self._keep_leaf(value, entry)
        return Outline(value, lambda leaf: self._keep_leaf(leaf, entry))

    def add_results(self, entry: TapeEntry, result: Any) -> None:
        for path, value in [((), result)] if type(result) is Tensor else results_in(result):
            if type(value) is Tensor or not isinstance(value, nn.Parameter):
                add_result(self, value, entry, path)

    def tidy(self) -> None:
        """Counts the living entries, and drops the oldest while they are over the budget.

        Most entries die young, and counting each one's birth and death would cost more than this.
        """
        living = list(filter(None, map(weakref.ref.__call__, self._entries)))
        living = list(compress(living, map(is_not, map(_FUNCTION, living), repeat(None))))
        random_count = sum(map(bool, map(_RANDOM, living)))
        self._entries[:] = map(weakref.ref, living)
        self._entry_bytes = (
            len(living) * _BYTES_OF_AN_ENTRY + random_count * _BYTES_OF_A_RANDOM_STATE
        )
        self._first_kept = 0
        self.budget.make_room(0)
        self.tidy_at = len(living) + max(_MIN_ENTRIES_BETWEEN_TIDYING, len(living) // 8)

    def hold_content(self, entry: TapeEntry, allocated: Tensor) -> None:
        """Keeps an allocation alive until torch writes to it, if the budget has room to spare."""
        if has_storage(allocated) and not (allocated.requires_grad or allocated.is_inference()):
            nbytes = bytes_to_copy(allocated)
            if self.budget.used + nbytes <= self.budget.limit / 2:
                entry.content = ExternalValue(allocated)
                self.budget.charge(entry.content, nbytes)
                self._allocations[_key_in(self._allocations, allocated)] = weakref.ref(entry)

    def result_for(self, value: Any) -> EntryOutput | None:
        """The entry's output that this value is, or None if the tape has not seen it computed."""
        stand_in = stand_in_of(self, value)
        return stand_in if isinstance(stand_in, EntryOutput) else None

    def live_scalars(self) -> list[Scalar]:
        """The step's scalars with a graph that the script still holds, oldest first."""
        scalars = [
            Scalar(value.detach(), slot.stand_in.entry, True, None)
            for slot in list(self._slots.values())
            if type(slot.stand_in) is EntryOutput and type(value := slot()) is Tensor
            if value.requires_grad and not value.ndim
        ]
        return sorted(scalars, key=lambda scalar: scalar.entry.number)

    def forget(self, tensor: Tensor) -> None:
        """Makes the tensor count as an external value from now on."""
        self._slots.pop(id(tensor), None)
        if self._writes and has_storage(tensor):
            self._writes.pop(weakref.ref(tensor.untyped_storage()), None)

    def should_record_write(self, target: Tensor, needs_grad: bool) -> bool:
        """Whether an in-place write to `target` is worth an entry.

        Replaying a write to external memory takes a copy, which costs too much for an EMA's update.
        """
        if isinstance(target, nn.Parameter) or not is_copied(target):
            return False
        is_held = bool(self._holders_of(target))
        if self.result_for(target) is not None and not is_held:
            return True
        is_small = bytes_to_copy(target) <= SMALL_BYTES
        return is_small or (torch.is_grad_enabled() and (is_held or needs_grad))

    def before_write(self, target: Tensor) -> None:
        """Copies the external values that share the target's memory, before that changes."""
        for external in self._holders_of(target):
            self._copy_if_it_fits(external)

    def after_write(self, target: Tensor, entry: TapeEntry) -> None:
        if has_storage(target):
            self._writes[_key_in(self._writes, target)] = entry
            allocation = self._allocations.pop(
                weakref.ref(target.untyped_storage()), lambda: None
            )()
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
        first = self._step_starts[0] if len(self._step_starts) > steps_kept else 0
        kept = []
        for entry in list(filter(None, map(weakref.ref.__call__, self._entries))):
            if entry.number < first:
                entry.drop()
            else:
                kept.append(weakref.ref(entry))
        self._entries[:] = kept
        self._first_kept = 0
        self._entry_bytes = min(self._entry_bytes, len(kept) * _BYTES_OF_A_RANDOM_STATE)
        for key, slot in list(self._slots.items()):
            is_result = (
                type(slot.stand_in) is EntryOutput and slot.stand_in.entry.function is not None
            )
            if not (is_result and getattr(slot(), "requires_grad", False)):
                self._slots.pop(key, None)
        for table in (self._writes, self._holders, self._allocations):
            table.clear()

    def _holders_of(self, tensor: Tensor) -> list[ExternalValue]:
        if not (self._holders and has_storage(tensor)):
            return []
        holders = self._holders.get(weakref.ref(tensor.untyped_storage()), ())
        return list(filter(None, map(weakref.ref.__call__, holders)))

    def _keep_leaf(self, value: Any, entry: TapeEntry) -> Any:
        if (stand_in := keep_known(self, value, entry.sources)) is not None:
            return stand_in
        if not (has_storage(value) and type(value) is Tensor) and not is_copied(value):
            return self._keep_object(value, entry)
        entry.sources.append(external := self._hold(value))
        return external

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
                self.budget.make_room(0)
        return kept

    def _hold(self, value: Any) -> ExternalValue:
        """Makes an external value. It is copied now only if a write to it could be missed."""
        external = ExternalValue(value)
        # A storage that cannot be resized may be NumPy's, whose writes do not change the version.
        is_plain = type(value) is Tensor and has_storage(value)
        if is_plain and value.untyped_storage().resizable():
            holders = self._holders.setdefault(_key_in(self._holders, value), [])
            holders[:] = *filter(weakref.ref.__call__, holders), weakref.ref(external)
        elif is_plain and value.nbytes <= _BYTES_OF_AN_ENTRY // 2:  # Its entry's charge covers it.
            external.values, external.is_copy = external.values.clone(), True
        elif is_plain or type(value) is not Tensor:
            self._copy_if_it_fits(external)
        if isinstance(value, Tensor):
            link(self, value, external, self._release if external.is_copy else self._on_release)
        return external

    def _copy_if_it_fits(self, external: ExternalValue) -> None:
        nbytes = bytes_to_copy(external.values)
        if not (external.is_copy or external.is_stale) and self.budget.make_room(nbytes):
            external.make_copy()
            self.budget.charge(external, nbytes)

    def _on_release(self, slot: _Slot) -> None:
        """Removes a dead tensor's slot. Memory that only the tape still holds is charged now."""
        if self._is_exiting():
            return
        self._release(slot)
        if isinstance(external := slot.stand_in, ExternalValue) and not external.is_copy:
            with torch_internals.DisableTorchFunction():
                nbytes = bytes_to_copy(external.values)
            self.budget.charge(external, nbytes)
            self.tidy_at = 0 if nbytes > SMALL_BYTES else self.tidy_at

    def _drop_oldest(self) -> bool:
        """Drops the oldest entry, and returns whether there was one."""
        while self._first_kept < len(self._entries):
            self._first_kept += 1
            if (entry := self._entries[self._first_kept - 1]()) and entry.function is not None:
                nbytes = _BYTES_OF_AN_ENTRY + (_BYTES_OF_A_RANDOM_STATE if entry.random else 0)
                self._entry_bytes = max(0, self._entry_bytes - nbytes)
                entry.drop()
                return True
        return False


def _key_in(table: dict[Any, Any], tensor: Tensor) -> Any:
    return weakref.ref(tensor.untyped_storage(), lambda key: table.pop(key, None))
