"""Saves copies of a model's buffers before a call.

A reference would not do: batch norm changes its buffers without leaving any sign of a write.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from pystate.kernels._pack import Pack, pack_small
from pystate.monitor._live.copies import SMALL_BYTES, Copier, Copy, bytes_to_copy, is_copied
from pystate.monitor._live.scope import Scope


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


def save_buffers(scope: Scope, copier: Copier) -> SavedBuffers:
    """Copy the scope's buffers, as far as the budget allows. Call this under `unobserved`."""
    if not (buffers := scope.buffers()):
        return SavedBuffers()
    packs, unpacked = pack_small(buffers, SMALL_BYTES)
    saved = SavedBuffers(scope.buffer_names, packs)
    copier.budget.charge(saved, sum(pack.block.nbytes for pack in packs))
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
