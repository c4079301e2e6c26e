"""Attributes the values that a kernel writes without the dispatcher, as Triton's kernels do.

Such a kernel usually runs inside a custom Function, or in a CUDA graph. Either counts as one opaque
operation: it inherits the origin of a non-finite input, or else it is the culprit.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pystate._common.tracing import OpLocation
from pystate.kernels import scan
from pystate.monitor._blame import advice, diagnosis
from pystate.monitor._blame.shadow import (
    Origin,
    OriginKind,
    OriginMasks,
    ShadowMemory,
    by_priority,
)
from pystate.monitor._blame.values import Mask, indices_over, split, where

RAW_KERNEL = "a kernel outside torch"
# `torch.empty` may return memory that holds a NaN already. That is replaced with a NaN that no
# arithmetic makes, so that it can be told from one that a kernel writes there.
_UNWRITTEN = {
    torch.float16: (torch.int16, 0x7F5A),
    torch.bfloat16: (torch.int16, 0x7FDA),
    torch.float32: (torch.int32, 0x7FC05A5A),
    torch.float64: (torch.int64, 0x7FF800005A5A5A5A),
}


@dataclass(eq=False)
class OpaqueCall:
    """A call whose kernels cannot be seen. `inherited` has the origins of its non-finite inputs."""

    site: OpLocation
    inherited: list[Origin]
    operands: list[str] = field(default_factory=list)
    first_origin: int = 0
    """The number of origins that there were when the call began."""
    culprit: Origin | None = None


@dataclass
class _Made:
    """What is known of a storage that the replay has made."""

    writer: OpaqueCall | None = None
    """The call that would have written to it unseen. None if no such write is to be expected."""
    uninitialised_at: OpLocation | None = None
    uninitialised: Origin | None = None


class UnseenWrites:
    """Remembers the storages that the replay has made, and the opaque calls that are running."""

    def __init__(self, shadow: ShadowMemory) -> None:
        self.running: list[OpaqueCall] = []
        self.last_graph: OpaqueCall | None = None
        self._shadow = shadow
        self._made: weakref.WeakKeyDictionary[Any, _Made] = weakref.WeakKeyDictionary()
        self._latest: dict[OriginKind, tuple[Origin, weakref.ref[Any]]] = {}

    def saw(self, origin: Origin, values: Tensor) -> None:
        self._latest[origin.origin_kind] = origin, weakref.ref(values.untyped_storage())

    def spreading(self) -> list[Origin]:
        """Return the latest origin of each kind that was written, if its tensor still lives."""
        return [origin for origin, storage in self._latest.values() if storage() is not None]

    def add_result(self, values: Tensor) -> None:
        """Record a tensor that an operation has computed."""
        self._made[values.untyped_storage()] = _Made(self.running[-1] if self.running else None)

    def adopt(self, values: Tensor) -> None:
        """Record a result of the running call. It may lie in memory from before the replay."""
        self._made.setdefault(values.untyped_storage(), _Made(self.running[-1]))

    def add_allocation(
        self, values: Tensor, site: OpLocation, is_empty: bool, model_origins: Iterable[Origin]
    ) -> None:
        """Record a tensor that a kernel may be about to fill.

        `model_origins` are those in the tensor that gave it its shape: the kernel's likely input.
        """
        if self.running:
            writer = self.running[-1]
        else:
            writer = OpaqueCall(site._replace(op=RAW_KERNEL), [*model_origins] or self.spreading())
        made = self._made[values.untyped_storage()] = _Made(writer)
        if is_empty and values.dtype in _UNWRITTEN and not scan(values).finite:
            made.uninitialised_at = site
            bits, unwritten = _UNWRITTEN[values.dtype]
            for index in indices_over(values):
                values[index].view(bits).masked_fill_(~values[index].isfinite(), unwritten)

    def explain(self, tensor: Tensor, values: Tensor, mask: Mask) -> OriginMasks:
        """Give origins to elements that no operation was seen to write.

        The result is empty if they may have been there before the replay.
        """
        made = self._made.get(tensor.untyped_storage())
        if made is None:
            call = self.last_graph
            return [] if call is None else [(self.origin_of(call, values), mask)]
        masks: OriginMasks = []
        if made.uninitialised_at is not None and values.dtype in _UNWRITTEN:
            bits, unwritten = _UNWRITTEN[values.dtype]
            is_unwritten = where(lambda piece: piece.view(bits) == unwritten, values)
            uninitialised, mask = split(values, mask, is_unwritten)
            if uninitialised is not False:
                made.uninitialised = made.uninitialised or self._new_fault(
                    made.uninitialised_at, diagnosis.UNINITIALISED, values
                )
                masks.append((made.uninitialised, uninitialised))
        if mask is False:
            return masks
        if (call := self.running[-1] if self.running else made.writer) is not None:
            return [*masks, (self.origin_of(call, values), mask)]
        origin = _inherited(self.spreading(), values) or self._shadow.new_origin(OriginKind.OUTSIDE)
        return [*masks, (origin, mask)]

    def origin_of(self, call: OpaqueCall, values: Tensor) -> Origin:
        """Return the origin of the non-finite elements that the call has written to `values`."""
        if call in self.running:  # A visible operation inside the call may have fed its kernel.
            call.inherited += [
                origin for origin in self.spreading() if origin.number >= call.first_origin
            ]
        if (origin := _inherited(call.inherited, values)) is not None:
            return origin
        if call.culprit is None:
            call.culprit = self._new_fault(call.site, diagnosis.UNKNOWN, values)
            call.culprit.operands = call.operands
            if call.site.op == RAW_KERNEL:
                call.culprit.advice = advice.RAW_WRITE
            elif not call.inherited:
                call.culprit.advice = advice.OPAQUE
        return call.culprit

    def _new_fault(self, site: OpLocation, kind: str, values: Tensor) -> Origin:
        result = diagnosis.describe_tensor(values)
        return self._shadow.new_origin(OriginKind.FAULT, site=site, kind=kind, result=result)


def _inherited(origins: list[Origin], values: Tensor) -> Origin | None:
    """Choose the origin that explains `values`. A mask's inf explains an inf, but not a NaN."""
    origins = [origin for origin in origins if origin.kind != diagnosis.UNINITIALISED]
    origin = min(origins, key=by_priority, default=None)
    is_mask = origin is not None and origin.origin_kind is OriginKind.INTENDED_INF
    return None if is_mask and scan(values).nan_count else origin
