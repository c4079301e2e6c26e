"""What the watches of a script have seen under `pystate audit`, and what they had no chance to."""

import weakref
from collections.abc import Iterator
from typing import NamedTuple

from pystate._common import alert_kinds as kinds
from pystate._common.journal import journal
from pystate._common.stall_words import HALF_DTYPES
from pystate._common.text import counted
from pystate._instrument.specimen import Specimen
from pystate.monitor._hangs.watchdog import watchdog
from pystate.monitor._incidents.incident import Incident
from pystate.monitor._loop import Loop
from pystate.monitor._records.alert import Alert
from pystate.monitor._records.tally import Tally
from pystate.monitor._script.discovery import describe_watch
from pystate.monitor._script.witness import Evidence, Witness

_UPDATES_NEEDED = {
    kinds.STALE_GRADIENTS: 4,
    kinds.LOSS_INPUTS: 3,
    kinds.CLIPPING: 4,
    kinds.NOT_IN_OPTIMIZER: 3,
    kinds.REPLICAS_DIFFER: 4,
    kinds.REPEATED_DATA: 8,
    kinds.SPIKE: 20,
    kinds.STEPS_DROPPED: 8,
    kinds.DIVERGING: 32,
    kinds.UPDATE_LOST: 32,
    kinds.NO_GRADIENT: 64,
    kinds.ZERO_GRADIENT: 64,
    kinds.SCHEDULE: 64,
    kinds.MEMORY_GROWTH: 65,
    kinds.NO_UPDATE: 100,
    kinds.NOT_LEARNING: 225,
}
_MODELS_IN_A_ROW = 4
_OWN_LOSS = "The loss is none of torch's common ones, or is compiled."
_UNKNOWN_CONSTANT = "It needs a loss that is a single cross-entropy or squared error."


class _Record(NamedTuple):
    """The parts of a watch that may outlive its model."""

    tally: Tally
    alerts: list[Alert]
    notes: list[Alert]
    incidents: list[Incident]
    blind_spots: list[str]


class Rehearsal:
    """Joins each watch that is made from now on, whether by the script or for it."""

    def __init__(self) -> None:
        self.evidence = Evidence()
        self.subjects: dict[str, None] = {}
        self._records: list[_Record] = []
        self._loops: weakref.WeakSet[Loop] = weakref.WeakSet()
        self._watched: set[str] = set()
        self._has_validated = self._has_replicas = self._has_halves = self._has_scheduler = False
        Loop.on_creation.append(self._after_watch)

    @property
    def updates(self) -> int:
        """Those of the model with the most. A long series of short trials counts too."""
        counts = [one.tally.updates for one in self._records]
        return max([*counts, sum(counts) // _MODELS_IN_A_ROW])

    @property
    def alerts(self) -> list[Alert]:
        return [alert for one in self._records for alert in one.alerts]

    @property
    def notes(self) -> list[Alert]:
        return [note for one in self._records for note in one.notes]

    @property
    def incidents(self) -> list[Incident]:
        """Those of NaN or inf. A crash is told beside its traceback."""
        return [x for one in self._records for x in one.incidents if x.damage]

    @property
    def blind_spots(self) -> list[str]:
        return [spot for one in self._records for spot in one.blind_spots]

    def take_stock(self) -> None:
        """Call this now and then, since a watch ends with its model."""
        self._has_scheduler |= bool(journal.schedulers)
        for loop in list(self._loops):
            run = loop.run
            self._has_validated |= bool(run.validation.passes)
            if not run.is_closed and run.tally.updates.bit_count() <= 1:
                self._watched.update(loop.review.checks.watched_kinds())
                self._watched.update([kinds.HANG] * loop.looks_for_hangs)
                self._has_replicas |= run.inventory.layout.ranks is not None
                dtypes = {weight.dtype for weight in run.inventory.parameters()}
                self._has_halves |= not dtypes.isdisjoint(HALF_DTYPES)

    @property
    def has_hung(self) -> bool:
        return any(one.tally.alerts[kinds.HANG] for one in self._records)

    def stop_looking_for_hangs(self) -> None:
        """The audit is about to park the script."""
        watchdog.stop()

    def cut_short(self) -> None:
        """The script would have gone on, so what has not happened yet may still be planned."""
        for loop in self._loops:
            loop.run.is_cut_short = True

    def specimens(self) -> Iterator[Specimen]:
        """The script must never go on after this."""
        pinned = list(self.evidence.specimens.values())
        for specimen, step in pinned:
            step.restore()
            specimen.is_supervised &= len(pinned) == 1
            yield specimen

    def why_unchecked(self, kind: str) -> str | None:
        evidence, needed = self.evidence, _UPDATES_NEEDED.get(kind, 1)
        reasons = {
            kinds.NOT_REPRODUCIBLE: "It is looked for only after a NaN or inf.",
            kinds.SCHEDULE: None if self._has_scheduler else "No scheduler of torch's was made.",
            kinds.CLIPPING: None if evidence.has_clipped else "No gradients were clipped.",
            kinds.NOT_LOADED: None if journal.loads else "load_state_dict was not called.",
            kinds.VALIDATION: None if self._has_validated else "No validation pass was reached.",
            kinds.REPLICAS_DIFFER: None if self._has_replicas else "One process trains the model.",
            kinds.SLOW_RANK: "An audit's own work would distort the times. Use pystate run.",
            kinds.UPDATE_LOST: None if self._has_halves else "No weight is in fp16 or bf16.",
            kinds.LOSS_INPUTS: None if evidence.has_read_a_loss else _OWN_LOSS,
            kinds.NOT_LEARNING: None if evidence.has_plain_loss else _UNKNOWN_CONSTANT,
        }
        if self.updates < needed and (not self.updates or reasons.get(kind) is None):
            return f"It needs {counted(needed, 'update')}."
        if kind not in self._watched:
            return reasons.get(kind) or "It cannot be seen with this optimizer or stack."
        return reasons.get(kind)

    def limit_of(self, kind: str) -> str:
        """What a check that has passed did not get to see."""
        if kind in (kinds.WRONG_MODE, kinds.REPEATED_DATA) and not self._has_validated:
            return "No validation pass was reached, so that part is unchecked."
        return ""

    def _after_watch(self, loop: Loop) -> None:
        run = loop.run
        run.notices.is_quiet = True
        loop.review.checks.add(Witness(run.options, self.evidence))
        incidents = loop.review.investigator.incidents
        record = _Record(
            run.tally, run.log.alerts, run.log.notes, incidents, run.notices.blind_spots
        )
        self._records.append(record)
        self._loops.add(loop)
        if run.inventory.optimizers:
            self.subjects[describe_watch(loop)] = None
