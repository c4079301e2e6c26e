"""Names a rank that keeps the others waiting, from times that the ranks pool now and then."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pystate._common.alert_kinds import SLOW_RANK
from pystate.monitor._checks.check import Check, Event, View
from pystate.monitor._records.alert import Alert, Note
from pystate.monitor._records.measures import Limits
from pystate.monitor._records.options import Options
from pystate.monitor._step.inventory import Inventory
from pystate.monitor._step.sampling import USUAL_PERIOD
from pystate.monitor._step.stopwatch import Activity

_WARM_UP, _FIRST_REPORT, _UPDATES_UNTIL_VERDICT = 8, 64, 2
_BLOCKS, _LEAST_STEPS = 8, 24
# A rank is slow if its own work takes this much longer than the others', and so much of a step.
_EXCESS, _SHARE_OF_A_STEP, _LEAST_SECONDS = 0.15, 0.08, 1e-3
_LEAST_SECONDS_IF_CROWDED = 0.02
_MAX_UNANSWERED = 4


class SlowRank(Check):
    """The last rank to post its times judges them all."""

    kinds = (SLOW_RANK,)
    events = Event.UPDATE, Event.CLOSE

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._posted_at: int | None = None
        self._unanswered = 0
        self._named: set[int] = set()

    def applies(self, inventory: Inventory) -> bool:
        is_timed = self.options.times_ranks and bool(inventory.optimizers)
        return is_timed and not inventory.layout.may_join

    def limits(self, view: View) -> Limits:
        if view.stopwatch is None or view.watched is not view.inventory.optimizers[0]:
            return Limits()
        if self._posted_at is not None:
            return Limits(self._posted_at + _UPDATES_UNTIL_VERDICT)
        number = view.measures.number
        early = (due for due in (_WARM_UP, _FIRST_REPORT) if due > number)
        return Limits(next(early, (number // USUAL_PERIOD + 1) * USUAL_PERIOD))

    def look(self, view: View) -> Iterator[Alert]:
        meeting, is_closing = view.ranks, view.event is Event.CLOSE
        if view.stopwatch is None or meeting is None or not self.applies(view.inventory):
            return
        if not is_closing and view.watched is not view.inventory.optimizers[0]:
            return
        number = math.inf if is_closing else view.measures.number
        if self._posted_at is not None and number >= self._posted_at + _UPDATES_UNTIL_VERDICT:
            verdict = meeting.board.read(f"slow rank/{self._posted_at}")
            self._posted_at, self._unanswered = None, (self._unanswered + 1) * (verdict is None)
            if verdict and verdict.rank not in self._named:
                self._named.update([] if isinstance(verdict, Note) else [verdict.rank])
                yield verdict
        if number == _WARM_UP:
            view.stopwatch.take()
        elif number == _FIRST_REPORT or (number and number % USUAL_PERIOD == 0):
            times = view.stopwatch.take()
            if self._unanswered < _MAX_UNANSWERED:
                self._posted_at = view.measures.number
                if pooled := meeting.board.pool(f"times/{number}", times):
                    alert = judge(view.step_number, meeting.ranks.members, pooled)
                    meeting.board.post(f"slow rank/{number}", alert or False)


def judge(step: int, ranks: Sequence[int], pooled: list[dict[int, list[float]]]) -> Alert | None:
    """Steps are taken in blocks: a loader may stall only every few, and one pause is healthy."""
    common = sorted(set.intersection(*map(set, pooled)))
    if len(common) < _LEAST_STEPS or len(ranks) < 2:
        return None
    times = np.array([[own[update] for update in common] for own in pooled])
    blocks = np.stack([part.mean(1) for part in np.array_split(times, _BLOCKS, 1)], 1)
    computing, between, waiting, alone, loading, queueing = (blocks[..., x] for x in Activity)
    own = computing + between
    least = max(_LEAST_SECONDS, _SHARE_OF_A_STEP * float(np.median(own + waiting)))
    # A late rank may make the others wait early, as for DDP's buffers, which evens `own` out.
    for measure in (alone, own):
        index = int(np.median(measure, 1).argmax())
        excess = measure[index] - _others(measure, index)
        extra = float(np.median(excess))
        usual = float(np.median(own[index])) - extra
        if extra >= max(least, _EXCESS * usual) and np.sum(excess < extra / 3) <= 1:
            late, loads = (np.median(x[index] - _others(x, index)) for x in (alone, loading))
            cause = "computing, in forward, backward or the update. Look at its device and batches"
            if 2 * loads > extra:
                cause = "loading data. Look at its samples, its disk and its loader's workers"
            elif 2 * late > extra:
                cause = "the code between its steps, outside any DataLoader, as for data or logs"
            # On a crowded machine, a few milliseconds fall to any rank.
            is_crowded = 2 * np.median(queueing, 1).max() > extra
            cause += ". The ranks also wait for CPU cores" * bool(is_crowded)
            kind = Note if is_crowded and extra < _LEAST_SECONDS_IF_CROWDED else Alert
            message = (
                f"Rank {ranks[index]} keeps the others waiting for {1e3 * extra:.3g} ms in each "
                f"step, over the last {len(common)}. Its own work takes {extra / usual:.0%} longer "
                f"than theirs. That time goes to {cause}."
            )
            return kind(SLOW_RANK, step, [], message, rank=ranks[index])
    return None


def _others(measure: NDArray[np.float64], index: int) -> NDArray[np.float64]:
    return np.median(np.delete(measure, index, 0), 0)
