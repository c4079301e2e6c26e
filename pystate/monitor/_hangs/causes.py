"""Finds the rank that the others wait for, and the cause as far as the facts give one."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pystate._common.lines import is_outside_torch_and_pystate
from pystate._common.text import counted, rank_names
from pystate.monitor._hangs.flight_recorder import DDP_FORWARD
from pystate.monitor._hangs.proofs import Deadlock
from pystate.monitor._hangs.standing import GONE, CollectiveCall, Place, Standing, State


class Absentee(NamedTuple):
    rank: int
    place: Place | None
    text: str


Standings = Sequence[Standing]


def find_cause(standings: Standings, deadlock: Deadlock | None) -> Absentee:
    rules: Sequence[Callable[[Standings, dict[int, CollectiveCall]], Absentee | None]] = (
        (
            _gone,
            _ddp_forward_alone,
            _under_a_condition,
            _exception,
            _shapes,
            _fewer_passes,
            _validation,
        )
        if deadlock
        else (_frozen, _loader, _elsewhere)
    )
    calls = deadlock.calls if deadlock else {}
    if any(one.polls is None for one in standings if one.step is not None):
        standings = [replace(one, polls=None) for one in standings]
    if found := next(filter(None, (rule(standings, calls) for rule in rules)), None):
        return found
    answering = [one for one in standings if one.state is State.ANSWERS]
    crowds = Counter(one.place for one in answering)
    odd = min(answering, key=lambda one: crowds[one.place])
    advice = "Every rank must make the same collectives, in the same order."
    return Absentee(odd.rank, odd.place, advice if deadlock else "")


def _who(standings: Standings) -> str:
    """The subject of a sentence with a verb in the singular."""
    names = rank_names([one.rank for one in standings])
    return names.capitalize() if len(standings) == 1 else f"Each of {names}"


def _gone(standings: Standings, calls: dict[int, CollectiveCall]) -> Absentee | None:
    if calls or not (gone := [one for one in standings if one.state in GONE]):
        return None
    first = gone[0]
    if first.state is State.DEAD:
        text = "It left no word, as after a kill for memory, a crash in native code or os._exit."
    elif first.exception:
        text = f"Rank {first.rank} ended with {first.exception}"
    else:
        found = _exception(standings, calls)
        found = found or (None if first.place else _fewer_passes(standings, calls))
        text = found.text if found else "No rank may end before the others' last collective."
    return Absentee(first.rank, first.place, text)


def _ddp_forward_alone(standings: Standings, calls: dict[int, CollectiveCall]) -> Absentee | None:
    """Without a condition on the rank, the others may just as well have left the loop early."""
    inside = [
        one for one in standings if one.rank in calls and calls[one.rank].issuer == DDP_FORWARD
    ]
    if not 0 < len(inside) < len(calls):
        return None
    call = calls[inside[0].rank]
    if not (call.condition or inside[0].is_evaluating):
        return None
    text = (
        f"{_who(inside)} calls the DDP wrapper without the others, and its forward makes a "
        "collective. To evaluate on one rank, call model.module."
    )
    return Absentee(inside[0].rank, call.place, text)


def _under_a_condition(standings: Standings, calls: dict[int, CollectiveCall]) -> Absentee | None:
    conditions = {call.condition for call in calls.values()}
    for rank, call in calls.items() if len(conditions) > 1 else ():
        if call.condition:
            who = _who([standings[x] for x in calls if calls[x].condition == call.condition])
            text = (
                f"{who} makes a collective that the others do not: its {call.name} is under "
                f"`if {call.condition}`. Move it out of there."
            )
            return Absentee(rank, call.place, text)
    return None


def _exception(standings: Standings, _: dict[int, CollectiveCall]) -> Absentee | None:
    """An exception that all ranks have caught alike, as in a search for a batch size, is none."""
    known = [one for one in standings if one.step is not None]
    if handling := [one for one in known if one.exception and one.state is State.ANSWERS]:
        first = handling[0]
        text = f"Rank {first.rank} has left the step, and is handling {first.exception}"
        return Absentee(first.rank, first.place, text) if len(handling) < len(known) else None
    most = max(one.passes_begun for one in known)
    for one in known:
        has_lost_a_pass = one.passes_begun < most
        if one.swallowed and has_lost_a_pass and any(x.swallowed != one.swallowed for x in known):
            text = (
                f"Rank {one.rank} caught an exception {one.swallowed} It went on without that "
                "pass. Have all ranks agree to skip, with an all_reduce of a flag."
            )
            return Absentee(one.rank, one.place, text)
    return None


def _shapes(standings: Standings, calls: dict[int, CollectiveCall]) -> Absentee | None:
    if len({(call.name, call.place, call.issuer) for call in calls.values()}) != 1:
        return None
    crowds = Counter(call.size for call in calls.values())
    rank = min(reversed(calls), key=lambda rank: crowds[calls[rank].size])
    text = "The same call has tensors of unequal shapes. Pad them, as pad_across_processes does."
    return Absentee(rank, calls[rank].place or standings[rank].place, text)


def _fewer_passes(standings: Standings, _: dict[int, CollectiveCall]) -> Absentee | None:
    known = [one for one in standings if one.step is not None]
    ahead = max(known, key=lambda one: one.passes_begun)
    fewest = min(one.passes_begun for one in known)
    if fewest == ahead.passes_begun:
        return None
    behind = [one for one in known if one.passes_begun == fewest]
    own, theirs = behind[0].loading, ahead.loading
    fact = f"{_who(behind)} has begun {counted(ahead.passes_begun - fewest, 'backward pass')} fewer"
    agree = "Have all ranks agree to skip or stop, with an all_reduce of a flag"
    if own and theirs and own.has_ended_an_epoch and own.in_longest_epoch < theirs.in_longest_epoch:
        text = (
            f"{fact}. It has run out of data: its loader ended after "
            f"{counted(own.in_longest_epoch, 'batch')}, and that of rank {ahead.rank} has more. "
            "Give all ranks equally many, as DistributedSampler does, or use Join."
        )
    elif own and theirs and own.in_all >= theirs.in_all:
        text = f"{fact}, though it drew as many batches. So it has skipped a batch. {agree}."
    elif own and theirs:
        text = (
            f"{fact}, and has drawn fewer batches. It has left the loop early, or makes a "
            f"collective that the others do not. {agree}."
        )
    else:
        text = (
            f"{fact}. It has skipped a batch, run out of data or left the loop early, or it makes "
            f"a collective that the others do not. {agree}, or use Join."
        )
    return Absentee(behind[0].rank, behind[0].place, text)


def _validation(standings: Standings, _: dict[int, CollectiveCall]) -> Absentee | None:
    counts = {one.rank: one.loading for one in standings if one.loading}
    most = max((one.in_validation for one in counts.values()), default=0)
    for rank, own in counts.items():
        if own.has_ended_validation and own.in_validation < most:
            text = (
                f"Rank {rank} has run out of data in a pass without updates: its loader ended "
                f"after {counted(own.in_validation, 'batch')}, and another rank's has more. Give "
                "all equally many, or make the collective once, after the loop."
            )
            return Absentee(rank, standings[rank].place, text)
    return None


def _frozen(standings: Standings, _: dict[int, CollectiveCall]) -> Absentee | None:
    states = State.STOPPED, State.HOLDS_GIL, State.SILENT, *GONE
    first = next((one for state in states for one in standings if one.state is state), None)
    if first is None:
        return None
    unknown = "It may be dead, stopped, holding the GIL, cut off, or training on alone."
    return Absentee(first.rank, first.place, unknown if first.state is State.SILENT else "")


def _loader(standings: Standings, _: dict[int, CollectiveCall]) -> Absentee | None:
    for one in standings:
        if (worker := one.worker) is None:
            continue
        who = f"Rank {one.rank}" if len(standings) > 1 else "It"
        text = (
            f"{who} waits for a batch from its loader's worker {worker.number} (pid {worker.pid})"
        )
        if not worker.stack:
            text += ". It was not forked from a watched process, so its stack cannot be seen."
        else:
            own = [x for x in worker.stack if is_outside_torch_and_pystate(x.file)]
            frames = "".join(f"\n  {x.file}:{x.line} in {x.function}" for x in own[:4])
            text += f", which stands at {worker.place or 'no line of the script'}:{frames}"
        return Absentee(one.rank, worker.place or one.place, text)
    return None


def _elsewhere(standings: Standings, _: dict[int, CollectiveCall]) -> Absentee | None:
    waiting = [one for one in standings if one.seconds_left is not None]
    absent = [one for one in standings if one.seconds_left is None]
    if not absent:
        text = (
            "All ranks wait, and no mismatch of their collectives could be proven. Look at sends "
            "and receives, the order of calls on different groups, the network and the devices."
        )
        calls = [one.awaited for one in standings if one.awaited]
        if len({call[:3] for call in calls}) == 1 and len({call.size for call in calls}) > 1:
            text += f" Their {calls[0].name} has unequal shapes."
        if not any(one.collectives for one in standings):
            text += " torch's flight recorder holds nothing: see TORCH_FR_BUFFER_SIZE."
        return Absentee(standings[0].rank, standings[0].place, text)
    if not waiting:
        return None
    absent.sort(key=lambda one: (one.state is not State.ANSWERS, -one.still))
    first = absent[0]
    text = f"The others wait for {rank_names(sorted(one.rank for one in absent))}."
    if first.exception:
        text += f" Rank {first.rank} is handling {first.exception}"
    elif first.is_working:
        text += " If that is meant to take so long, raise the timeout of init_process_group."
    return Absentee(first.rank, first.place, text)
