"""Words the one message of a hang, and saves it with all stacks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from pystate._common.alert_kinds import HANG
from pystate._common.text import counted, describe_failure, rank_names
from pystate.monitor._hangs.causes import find_cause
from pystate.monitor._hangs.flight_recorder import POLL
from pystate.monitor._hangs.proofs import Deadlock, describe_collective, group_name
from pystate.monitor._hangs.standing import Standing, State
from pystate.monitor._incidents.incident import Incident
from pystate.monitor._incidents.provenance import provenance_of
from pystate.monitor._incidents.saving import IncidentData, save_incident
from pystate.monitor._records.alert import Alert
from pystate.monitor._step.run import Run

_GROUPS_SHOWN = 8


def alert_of(standings: Sequence[Standing], deadlock: Deadlock | None) -> Alert:
    longest = max(one.still for one in standings if one.state is State.ANSWERS)
    opening = f"No progress for {longest:.0f} s."
    left = [one.seconds_left for one in standings if one.seconds_left is not None]
    if deadlock is not None:
        opening = f"A deadlock: {deadlock.proof}."
    elif left:
        opening += f" The process group times out in {max(0, min(left)):.0f} s."
    groups = defaultdict(list)
    for one in standings:
        groups[_describe(one)].append(one.rank)
    # The few are likelier to be the cause than the many.
    shown = sorted(
        sorted(groups.items(), key=lambda x: len(x[1]))[:_GROUPS_SHOWN], key=lambda x: x[1]
    )
    lines = [
        f"{rank_names(who) if standings[1:] else 'the script'}: {what}." for what, who in shown
    ]
    if more := len(groups) - len(shown):
        lines.append(f"Other ranks stand in {counted(more, 'more place')}.")
    cause = find_cause(standings, deadlock)
    step = max(one.step or 0 for one in standings)
    file, line, _ = cause.place or (None, None, None)
    message = "\n".join(filter(None, [opening, *lines, cause.text]))
    return Alert(HANG, step, [], message, rank=cause.rank, file=file, line=line)


def _describe(one: Standing) -> str:
    parts = [one.state.value, one.place and f"at {one.place}"]
    if one.step is not None:
        inside = ", inside the next" * one.is_in_backward
        passes = counted(one.backward_passes, "backward pass")
        parts.append(f"in step {one.step:,}, after {passes}{inside}")
    if one.state is not State.ANSWERS:
        pass
    elif (awaited := one.awaited) is not None:
        source = ""
        if awaited.issuer:
            source = f" from {awaited.issuer}" + " (one follows each backward)" * (
                awaited.issuer == POLL
            )
        elif awaited.place not in (None, one.place):
            source = f" from {awaited.place}"
        group = "" if awaited.group.endswith(" 0") else f", in {group_name(awaited.group)}"
        parts.append(f"waits in {describe_collective(awaited)}{source}{group}")
    elif one.blocking_call:
        parts.append(f"waits in {one.blocking_call}")
    elif one.excuse or one.is_working:
        parts.append(one.excuse or "is working")
    elif one.is_in_loader:
        parts.append("waits for its loader")
    elif one.is_using_cpu:
        parts.append("uses the CPU there, to compute or in a busy wait")
    return "; ".join(filter(None, parts)) or "runs no line of the script"


def saved(alert: Alert, standings: Sequence[Standing], run: Run) -> Alert:
    """It reads no tensor, since a device may be stuck."""
    if run.options.out is None:
        return alert
    index = run.inventory.model_index
    try:
        details = provenance_of(index.model) | {"occasion": HANG, "stacks": _stacks(standings)}
        details |= {
            "message": alert.message,
            "summary": "a hang",
            "ranks": len(standings) - 1 and len(standings),
        }
        place = standings[alert.rank].place
        details["code"] = place.code if place and place[:2] == (alert.file, alert.line) else ""
        incident = Incident(alert.step, alert.rank, HANG, None, None, alert.file, alert.line)
        incident = replace(incident, verdict="skipped", kind=HANG, details=details)
        return replace(
            alert, path=save_incident(incident, IncidentData(), index, run.options.out).path
        )
    except Exception as error:
        reason = f"It could not be saved: {describe_failure(error)}"
        return replace(alert, message=f"{alert.message}\n{reason}")


def _stacks(standings: Sequence[Standing]) -> str:
    """Each distinct stack once, with the ranks that have it, innermost frame last."""
    ranks = defaultdict(list)
    for one in standings:
        worker = {f"loader worker {one.worker.number}": one.worker.stack} if one.worker else {}
        for thread, stack in (one.stacks | worker).items():
            ranks[thread, tuple(stack)].append(one.rank)
    return "\n".join(
        f"{rank_names(who, len(who))}, {thread}:\n"
        + "".join(f'  File "{x.file}", line {x.line}, in {x.function}\n' for x in reversed(stack))
        for (thread, stack), who in ranks.items()
    )
