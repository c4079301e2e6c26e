"""Saves copies of a model's buffers before a call, and restores them when its step is dropped.

A reference would not do: batch norm changes its buffers without leaving any sign of a write.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from pystate._common.model_index import ModelIndex, owner_of
from pystate._instrument.copies import SMALL_BYTES, Copier, Copy, bytes_to_copy, is_copied
from pystate.kernels._pack import Pack, pack_small
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._step.scope import Scope

_MUST_MATCH = "shape", "dtype", "device"


@dataclass(eq=False)
class SavedBuffers:
    """The values of a scope's buffers at one moment."""

    names: Sequence[str] = ()
    small: Sequence[Pack] = ()
    """The copies of the small buffers, packed into blocks."""
    others: dict[str, Copy | Tensor] = field(default_factory=dict)
    """A copy of each remaining buffer, or the buffer itself if it is large and cannot hold NaN."""
    left_out: list[str] = field(default_factory=list)
    """The names of the buffers that did not fit the budget."""
    packed_bytes: int = 0

    def copy_of(self, name: str) -> Tensor | None:
        return self._copy_at(self.names.index(name)) if name in self.names else None

    @cached_property
    def by_name(self) -> dict[str, Tensor]:
        copies = zip(self.names, map(self._copy_at, range(len(self.names))), strict=True)
        return {name: copy for name, copy in copies if copy is not None}

    def _copy_at(self, index: int) -> Tensor | None:
        if (other := self.others.get(self.names[index])) is not None:
            return other.values if isinstance(other, Copy) else other
        copies = (pack.copy_of(index) for pack in self.small)
        return next((copy for copy in copies if copy is not None), None)


NO_BUFFERS = SavedBuffers()


def save_buffers(scope: Scope, get_copier: Callable[[], Copier]) -> SavedBuffers:
    """Copy the scope's buffers, as far as the budget allows. Call this under `unobserved`."""
    buffers = scope.buffers()
    packs, unpacked = pack_small(buffers, SMALL_BYTES)
    saved = SavedBuffers(scope.buffer_names, packs)
    for pack in packs:
        saved.packed_bytes += len(pack.block)
    if not unpacked:
        return saved

    copier = get_copier()
    # Half of the budget is left for batches, without which there is no replay at all.
    room = copier.budget.limit / 2
    copies: dict[int, Copy | None] = {}
    for index in unpacked:
        name, buffer = scope.buffer_names[index], buffers[index]
        if not is_copied(buffer):
            continue
        nbytes = bytes_to_copy(buffer)
        if nbytes > SMALL_BYTES and not buffer.is_floating_point():
            saved.others[name] = buffer  # Quantised weights, for example, cannot become NaN.
            continue
        if id(buffer) not in copies and nbytes <= max(room, SMALL_BYTES):
            copies[id(buffer)] = copier.copy(buffer, compare=False)
            room -= nbytes
        if (copy := copies.get(id(buffer))) is None:
            saved.left_out.append(name)
        else:
            saved.others[name] = copy
    return saved


def restore_buffers(
    model_index: ModelIndex, before: Mapping[str, Tensor], nonfinite: list[str]
) -> None:
    """Restore every buffer of each module that has a non-finite one.

    The finite buffers are suspect too: the mean that goes with an infinite variance is no better.
    """
    owners = set(map(owner_of, nonfinite))
    for name, module, key, buffer in model_index.buffer_slots():
        if owner_of(name) in owners and (saved := before.get(name)) is not None:
            _restore(module, key, buffer, saved)


def rewind_buffers(model_index: ModelIndex, before: Mapping[str, Tensor]) -> None:
    """Undo a step's changes to the persistent buffers.

    A non-persistent buffer stays as it is, because it may be a cache that Python attributes
    describe.
    """
    with unobserved():
        for name, module, key, buffer in model_index.buffer_slots():
            saved = before.get(name)
            if (
                saved is None
                or key in module._non_persistent_buffers_set
                or not has_storage(buffer)
            ):
                continue
            is_alike = all(getattr(saved, attr) == getattr(buffer, attr) for attr in _MUST_MATCH)
            if is_alike and not torch.equal(saved, buffer):
                _restore(module, key, buffer, saved)


def _restore(module: nn.Module, key: str, buffer: Tensor, saved: Tensor) -> None:
    if saved.shape == buffer.shape and buffer.is_leaf and not buffer.is_inference():
        buffer.data.copy_(saved)
    else:
        module._buffers[key] = saved.clone()
