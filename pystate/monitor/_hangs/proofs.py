"""Decides from the ranks' standings whether they are in a deadlock.

That all ranks wait proves nothing: they do so in NCCL's start-up, in a large transfer, and behind a
deep queue of kernels.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pystate._common.text import rank_names
from pystate.monitor._hangs.standing import GONE, CollectiveCall, Standing, State

# These take inputs of one size on all ranks.
_SYMMETRIC = {"all_reduce", "broadcast", "reduce", "all_gather", "gather"}
_SYMMETRIC |= {"all_gather_base", "allgather_base", "reduce_scatter_base"}
_BETWEEN_TWO_RANKS = "send", "recv", "object", "monitored"


class Deadlock(NamedTuple):
    proof: str
    """It completes a sentence."""
    calls: dict[int, CollectiveCall] = {}  # noqa: RUF012
    """The collective that each rank has put in the same position, if they differ."""


def find_deadlock(standings: Sequence[Standing]) -> Deadlock | None:
    return _missing_member(standings) or _mismatch(standings) or _circle(standings)


def _mismatch(standings: Sequence[Standing]) -> Deadlock | None:
    calls: dict[tuple[str, int], dict[int, CollectiveCall]] = defaultdict(dict)
    for standing in standings:
        for one in standing.collectives:
            if one.number is not None:
                calls[one.group, one.number][standing.rank] = one
    # Ranks number the parts of a coalesced call in different ways.
    unclear = {x.group for one in standings for x in one.collectives if "coalesced" in x.name}
    for (group, number), by_rank in sorted(calls.items()):
        is_awaited = any(x.is_pending and standings[rank].still for rank, x in by_rank.items())
        if is_awaited and group not in unclear and len(set(map(_form, by_rank.values()))) > 1:
            ranks = defaultdict(list)
            for rank, one in by_rank.items():
                ranks[describe_collective(one)].append(rank)
            first, *others = [f"{what} on {rank_names(who)}" for what, who in ranks.items()]
            where = f"collective {number:,} of {group_name(group)}"
            return Deadlock(f"{where} is {first}, but {' and '.join(others[:3])}", by_rank)
    return None


def _missing_member(standings: Sequence[Standing]) -> Deadlock | None:
    gone = [one for one in standings if one.state in GONE]
    for waiting in standings if gone else ():
        if waiting.state is State.ANSWERS and waiting.still and (awaited := waiting.awaited):
            absent = [one.rank for one in gone if _is_absent(one, awaited)]
            if absent:
                verb = "is" if len(absent) == 1 else "are"
                return Deadlock(
                    f"{rank_names(absent)} {verb} gone, and others wait in {awaited.name}"
                )
    return None


def _circle(standings: Sequence[Standing]) -> Deadlock | None:
    """Each of some ranks is blocked in one group, for another that is blocked in another group."""
    blocked = {one.rank: one for one in standings if _is_blocked(one)}
    awaited = {one.awaited[:2]: one.awaited for one in blocked.values() if one.awaited}
    while True:
        stuck = {k for k, x in awaited.items() if any(_is_absent(y, x) for y in blocked.values())}
        left = {rank: x for rank, x in blocked.items() if x.awaited and x.awaited[:2] in stuck}
        if len(left) == len(blocked):
            break
        blocked = left
    proof = f"{rank_names(list(blocked))} wait for each other in different process groups"
    return Deadlock(proof) if blocked else None


def _is_blocked(standing: Standing) -> bool:
    """An asynchronous call proves nothing: its rank may yet make the one that the others await."""
    pending = [one for one in standing.collectives if one.is_pending]
    call = standing.blocking_call
    is_collective = call and not any(word in call for word in _BETWEEN_TWO_RANKS)
    return bool(is_collective and standing.still and len(pending) == 1)


def _is_absent(standing: Standing, awaited: CollectiveCall) -> bool:
    """Whether this rank belongs to the collective's group, and is not known to have called it."""
    if awaited.number is None or (
        awaited.members is not None and standing.rank not in awaited.members
    ):
        return False
    numbers = (one.number or 0 for one in standing.collectives if one.group == awaited.group)
    return max(numbers, default=0) < awaited.number


def _form(collective: CollectiveCall) -> tuple[object, ...]:
    return collective.name, collective.size if collective.name in _SYMMETRIC else None


def group_name(group: str) -> str:
    name = group.partition(" ")[2]
    return "the default group" if name == "0" else f"group {name[:12]}"


def describe_collective(collective: CollectiveCall) -> str:
    return collective.name + (f" of {collective.tensors}" if collective.tensors else "")
