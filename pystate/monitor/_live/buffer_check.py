"""Finds the buffers that a step has made non-finite."""

from typing import Any

from pystate.kernels._norms import Norms
from pystate.monitor._live.buffers import SavedBuffers
from pystate.monitor._live.damage import Damage, KnownNonFinite
from pystate.monitor._live.scope import Scope
from pystate.monitor._live.step_scans import Readings, StepScans


class BufferCheck:
    """Checks the buffers in one step: `start` before the device sync, and `finish` after it.

    Most buffers are finite, and share the pass that takes the gradients' norms. Buffers that are
    known to be non-finite, such as masks, get a full scan that counts their non-finite values.
    """

    def __init__(
        self, scope: Scope, at_start: SavedBuffers | None, baseline: KnownNonFinite
    ) -> None:
        self._names = scope.buffer_names
        self._buffers = scope.buffers()
        self._at_start = at_start
        self._baseline = baseline
        if at_start is None or at_start.others or at_start.left_out:
            # A large buffer that several modules share is read once.
            distinct = dict(zip(map(id, self._buffers), range(len(self._names)), strict=True))
            self._names = list(map(self._names.__getitem__, distinct.values()))
            self._buffers = list(map(self._buffers.__getitem__, distinct.values()))

    def start(self, scans: StepScans) -> list[Any]:
        """Queue scans of the buffers that are known to be non-finite.

        Returns the buffers whose norms are needed, with None in place of each queued buffer.
        """
        if not self._baseline.buffers:
            return self._buffers
        for_norms = list(self._buffers)
        for index, name in enumerate(self._names):
            if name in self._baseline.buffers:
                self._queue_scan(scans, index)
                for_norms[index] = None
        return for_norms

    def finish(self, readings: Readings, norms: Norms, scans: StepScans) -> list[Damage]:
        """Return the damaged buffers. `scans` is an empty log, to rescan newly non-finite ones."""
        now = readings.of("buffer")
        earlier = readings.of("earlier buffer")
        if indices := norms.nonfinite():
            for index in indices:
                self._queue_scan(scans, index)
            rescanned = scans.take()[0]
            now = now | rescanned.of("buffer")
            earlier = earlier | rescanned.of("earlier buffer")
        return self._baseline.judge_buffers(now, earlier) if now else []

    def _queue_scan(self, scans: StepScans, index: int) -> None:
        """Queue a full scan of one buffer, and of its copy from the start of the step."""
        name = self._names[index]
        scans.add_each("buffer", [(name, self._buffers[index])])
        if self._at_start is not None:
            scans.add_each("earlier buffer", [(name, self._at_start.copy_of(name))])
