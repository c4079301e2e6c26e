"""Saves a model's buffers before a call, by value: batch norm changes its own without any sign."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pystate.kernels._pack import Pack, pack_small
from pystate.monitor._live.copies import (
    SMALL_BYTES,
    Budget,
    Copy,
    bytes_to_copy,
    copy_within,
    is_copied,
    write_stamp,
)
from pystate.monitor._live.scope import Scope


@dataclass(eq=False)
class SavedBuffers:
    names: Sequence[str] = ()
    small: Sequence[Pack] = ()
    others: dict[str, Copy | Tensor] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    """Those that did not fit the budget."""

    def copy_of(self, name: str) -> Tensor | None:
        return self._copy_at(self.names.index(name)) if name in self.names else None

    @cached_property
    def by_name(self) -> dict[str, Tensor]:
        copies = zip(self.names, map(self._copy_at, range(len(self.names))), strict=True)
        return {name: copy for name, copy in copies if copy is not None}

    def _copy_at(self, place: int) -> Tensor | None:
        if (other := self.others.get(self.names[place])) is not None:
            return other.values if isinstance(other, Copy) else other
        copies = (pack.copy_of(place) for pack in self.small)
        return next((copy for copy in copies if copy is not None), None)


@dataclass
class _Carried:
    """The one copy of a large buffer, which serves until the buffer changes."""

    stamp: Any = None
    copy: Copy | None = None
    fingerprint: tuple[float, ...] = ()
    is_from_an_earlier_step: bool = False


class BufferSaver:
    """Call its methods under `unobserved`."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._carried: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def save(self, scope: Scope) -> SavedBuffers:
        if not (buffers := scope.buffers()):
            return SavedBuffers()
        packs, left = pack_small(buffers, SMALL_BYTES)
        saved = SavedBuffers(scope.buffer_names, packs)
        self._budget.charge(saved, sum(pack.block.nbytes for pack in packs))
        for place in left:
            name, buffer = scope.buffer_names[place], buffers[place]
            if not is_copied(buffer):
                continue
            if not buffer.is_floating_point() and bytes_to_copy(buffer) > SMALL_BYTES:
                saved.others[name] = buffer  # Such as quantised weights, which cannot go NaN.
            elif (copy := self._copy(buffer)) is not None:
                saved.others[name] = copy
            else:
                saved.left_out.append(name)
        return saved

    def forget(self) -> None:
        self._carried.clear()

    def carried(self) -> list[Tensor]:
        return list(self._carried) if self._carried else []

    def may_be_stale(self, buffer: Tensor | None) -> bool:
        """Whether a write through `.data` before this step could be missing from its copy."""
        own = None if buffer is None else self._carried.get(buffer)
        return own is not None and own.is_from_an_earlier_step and own.stamp == write_stamp(buffer)

    def finish_step(self, buffer: Tensor, fingerprint: tuple[float, ...]) -> None:
        """The step's scan shows a change that the stamp misses. Then the next step copies anew."""
        own = self._carried[buffer]
        # A GPU sums in any order, so the last digits differ.
        same = len(fingerprint) == len(own.fingerprint) and all(
            math.isclose(now, before, rel_tol=1e-13)
            for now, before in zip(fingerprint, own.fingerprint, strict=True)
        )
        own.copy = own.copy if same else None
        own.fingerprint, own.is_from_an_earlier_step = fingerprint, same

    def _copy(self, buffer: Tensor) -> Copy | None:
        own, stamp = self._carried.setdefault(buffer, _Carried()), write_stamp(buffer)
        if own.copy is None or own.stamp != stamp:
            own.copy, own.stamp, own.is_from_an_earlier_step = None, stamp, False
            own.copy = copy_within(self._budget, buffer, bytes_to_copy(buffer))
        copy: Copy | None = own.copy
        return copy
