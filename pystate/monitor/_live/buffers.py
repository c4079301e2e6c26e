"""Saves a model's buffers before a call, by value: batch norm changes its own without any sign."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pystate.kernels._unwrap import has_memory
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

_PACKED_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64}
_DESCRIPTION = attrgetter("shape", "dtype", "device")


@dataclass
class _Pack:
    """Small buffers of one dtype and device, which one operation copies into one tensor."""

    places: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    shapes: list[torch.Size] = field(default_factory=list)


@dataclass
class _Packing:
    """How a scope's buffers are copied, for as long as they fit `description`."""

    description: Any
    packs: list[_Pack]
    others: list[int]


@dataclass(eq=False)
class SavedBuffers:
    packed: list[tuple[_Pack, Tensor]] = field(default_factory=list)
    others: dict[str, Copy | Tensor] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    """Those that did not fit the budget."""

    @cached_property
    def by_name(self) -> dict[str, Tensor]:
        found = {n: x.values if isinstance(x, Copy) else x for n, x in self.others.items()}
        for pack, flat in self.packed:
            parts = flat.split([shape.numel() for shape in pack.shapes])
            found |= zip(pack.names, map(Tensor.view, parts, pack.shapes), strict=True)
        return found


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
        self._packings: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._carried: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def save(self, scope: Scope) -> SavedBuffers:
        saved, buffers = SavedBuffers(), scope.buffers()
        if not buffers:
            return saved
        packing = self._packing_for(scope, buffers)
        for pack in packing.packs:
            flat = torch._utils._flatten_dense_tensors(list(map(buffers.__getitem__, pack.places)))
            # For a single tensor, that function returns a view.
            saved.packed.append((pack, flat.clone() if len(pack.places) == 1 else flat))
        self._budget.charge(saved, sum(flat.nbytes for _, flat in saved.packed))
        for place in packing.others:
            name, buffer = scope.buffer_names[place], buffers[place]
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
        return list(self._carried)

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
            own.copy = copy_within(self._budget, buffer)
        copy: Copy | None = own.copy
        return copy

    def _packing_for(self, scope: Scope, buffers: list[Any]) -> _Packing:
        plain = list(map(has_memory, buffers))
        description = (
            plain,
            list(map(type, buffers)),
            list(map(_DESCRIPTION, compress(buffers, plain))),
        )
        packing: _Packing | None = self._packings.get(scope)
        if packing is not None and packing.description == description:
            return packing
        packs: dict[Any, _Pack] = defaultdict(_Pack)
        others = []
        for place, buffer in enumerate(buffers):
            if plain[place] and buffer.dtype in _PACKED_DTYPES and buffer.nbytes <= SMALL_BYTES:
                pack = packs[buffer.dtype, buffer.device]
                pack.places.append(place)
                pack.names.append(scope.buffer_names[place])
                pack.shapes.append(buffer.shape)
            elif is_copied(buffer) and buffer.dtype != torch.bool:  # One of bool is a mask.
                others.append(place)
        packing = self._packings[scope] = _Packing(description, list(packs.values()), others)
        return packing
