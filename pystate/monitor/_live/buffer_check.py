"""Finds the buffers that a step has made non-finite."""

from typing import Any

from pystate.kernels._norms import Norms
from pystate.monitor._live.buffers import SavedBuffers
from pystate.monitor._live.damage import Damage, KnownNonFinite
from pystate.monitor._live.scope import Scope
from pystate.monitor._live.step_scans import Readings, StepScans


class BufferCheck:
    """One step's check, in two halves around the step's one wait for the device.

    Most buffers are finite, and go through the same pass as the gradients. In those that are known
    not to be, such as masks, the non-finite values are counted.
    """

    def __init__(
        self, scope: Scope, at_start: SavedBuffers | None, baseline: KnownNonFinite
    ) -> None:
        self._names, self._buffers = scope.buffer_names, scope.buffers()
        self._at_start, self._baseline = at_start, baseline
        if at_start is None or at_start.others or at_start.left_out:
            # A large buffer that several modules share is read once.
            distinct = dict(zip(map(id, self._buffers), range(len(self._names)), strict=True))
            self._names = list(map(self._names.__getitem__, distinct.values()))
            self._buffers = list(map(self._buffers.__getitem__, distinct.values()))

    def start(self, scans: StepScans) -> list[Any]:
        """Returns the buffers to take the norms of, with None in the places of the others."""
        if not self._baseline.buffers:
            return self._buffers
        unknown = list(self._buffers)
        for place, name in enumerate(self._names):
            if name in self._baseline.buffers:
                self._count(scans, place)
                unknown[place] = None
        return unknown

    def finish(self, readings: Readings, norms: Norms, scans: StepScans) -> list[Damage]:
        """`scans` is an empty log, for a second look at those that are newly non-finite."""
        now, earlier = readings.of("buffer"), readings.of("earlier buffer")
        if places := norms.nonfinite():
            for place in places:
                self._count(scans, place)
            closer = scans.take()[0]
            now, earlier = now | closer.of("buffer"), earlier | closer.of("earlier buffer")
        return self._baseline.judge_buffers(now, earlier) if now else []

    def _count(self, scans: StepScans, place: int) -> None:
        name = self._names[place]
        scans.add_each("buffer", [(name, self._buffers[place])])
        if self._at_start is not None:
            scans.add_each("earlier buffer", [(name, self._at_start.copy_of(name))])
