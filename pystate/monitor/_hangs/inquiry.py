"""Collects where all ranks stand, through the process group's store.

A rank that has waited for some seconds calls a round, and chairs it. Any rank that is not making
ordinary steps looks for new rounds, and appends its answer to one key. So a round costs each rank a
few requests, and the chair a single read. Nothing here is a collective.
"""

import pickle
import time
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pystate.monitor._hangs.neighbours import Address, sightings
from pystate.monitor._hangs.standing import GONE, Standing, State
from pystate.monitor._records.alert import Alert

_SECONDS_TO_ANSWER, _SECONDS_PER_RANK = 1.5, 0.002
_SECONDS_UNTIL_ABANDONED = 15

Look = Callable[[bool], Standing]
"""It returns this rank's standing. Its argument asks for a thorough look."""


class Round(NamedTuple):
    number: int = 0
    is_open: bool = False
    is_thorough: bool = False
    missing: Mapping[int, Address] = {}
    """The ranks that did not answer the last one. Their neighbours look at them."""
    alert: Alert | None = None
    """The alert that the latest finished round has led to."""
    aborts: bool = False


class Inquiry:
    """One rank's part. Its methods raise RuntimeError if the store is lost."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.round = Round()
        """The latest that this rank has seen."""
        self.store = store
        self._seen_at = 0.0
        self._answered = -2
        self._is_chair = False
        self._dead: set[int] = set()
        self._missing_since: dict[int, float] = {}

    @property
    def has_taken_part(self) -> bool:
        """Whether it has answered one of the last two rounds, so that their result is current."""
        return self._answered >= self.round.number - 1

    def enrol(self, address: Address) -> None:
        self.store.append("roll", _packed((self.rank, address)))

    def sign_off(self, last: Standing) -> None:
        """It awaits no reply, so it is quiet even if the store's own rank has ended."""
        self.store.append("roll", _packed((self.rank, last)))

    def attend(self, look: Look) -> bool:
        """Catch up on the rounds, and answer an open one. Return whether it has done so."""
        earlier = self.round
        self._note(_unpacked(self.store.compare_set("round", "", _packed(Round())))[0])
        is_new = self.round.number != earlier.number and self.round.is_open
        if is_new:
            self._answered = self.round.number
            seen = sightings(dict(self.round.missing), self.round.is_thorough)
            answer = _packed([look(self.round.is_thorough), *seen])
            self.store.append(f"answers/{self.round.number}", answer)
            self.store.add(f"count/{self.round.number}", 1)
        return is_new

    def chair(self, look: Look, is_thorough: bool) -> list[Standing] | None:
        """Call a round, and return every rank's standing; or None if another rank is calling one.

        The chair then calls further rounds, or `close`.
        """
        is_busy = self.round.is_open and not self._is_chair
        if is_busy and time.monotonic() < self._seen_at + _SECONDS_UNTIL_ABANDONED:
            return None
        number = self.round.number + 1
        self._is_chair = self.store.add(f"chair/{number}", 1) == 1
        if not self._is_chair:
            return None
        self._publish(self.round._replace(number=number, is_open=True, is_thorough=is_thorough))
        roll = dict(_unpacked(self.store.get("roll")))
        addresses = {rank: one for rank, one in roll.items() if isinstance(one, Address)}
        del addresses[self.rank]
        self._await_answers(number, addresses)

        self.store.append(f"answers/{number}", _packed([look(is_thorough)]))
        answers = _unpacked(self.store.get(f"answers/{number}"))
        found = {seen.rank: seen for answer in answers for seen in answer[1:]}
        missing = {x: addresses[x] for x in addresses.keys() - {one[0].rank for one in answers}}
        found |= {seen.rank: seen for seen in sightings(missing, is_thorough)}
        found |= {rank: one for rank, one in roll.items() if isinstance(one, Standing)}
        found |= {answer[0].rank: answer[0] for answer in answers}
        for key in ("answers", "count", "chair"):
            self.store.delete_key(f"{key}/{number - 2}")
        self._note(self.round._replace(missing=missing))
        self._dead = {rank for rank, one in found.items() if one.state in GONE}
        return [found.get(rank) or self._unseen(rank) for rank in range(self.size)]

    def close(self, alert: Alert | None, aborts: bool = False) -> None:
        self._is_chair = False
        self._publish(self.round._replace(is_open=False, alert=alert, aborts=aborts))

    def _await_answers(self, number: int, addresses: dict[int, Address]) -> None:
        dead = self._dead | {x.rank for x in sightings(addresses, False) if x.state in GONE}
        deadline = time.monotonic() + _SECONDS_TO_ANSWER + _SECONDS_PER_RANK * self.size
        expected = len(addresses.keys() - dead)
        while self.store.add(f"count/{number}", 0) < expected and time.monotonic() < deadline:
            time.sleep(0.05)

    def _unseen(self, rank: int) -> Standing:
        if (since := self._missing_since.get(rank)) is None:
            return Standing(rank, State.UNWATCHED)
        return Standing(rank, State.SILENT, time.monotonic() - since)

    def _publish(self, latest: Round) -> None:
        self.store.set("round", _packed(latest))
        self._note(latest)

    def _note(self, latest: Round) -> None:
        now = time.monotonic()
        self._seen_at = self._seen_at if latest.number == self.round.number else now
        self._missing_since = {x: self._missing_since.get(x, now) for x in latest.missing}
        self.round = latest


def _packed(value: Any) -> str:
    """One line of text, so that many can be appended to one key."""
    return b64encode(zlib.compress(pickle.dumps(value))).decode() + "\n"


def _unpacked(lines: bytes) -> list[Any]:
    return [pickle.loads(zlib.decompress(b64decode(line))) for line in lines.splitlines()]
