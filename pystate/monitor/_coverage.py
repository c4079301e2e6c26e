"""Works out what a watch sees and what it does not, for `Watch.coverage`."""

import textwrap
from dataclasses import dataclass, field

from pystate._common.alert_kinds import HANG, KINDS, LOSS_INPUTS, NOT_LEARNING, NOT_LOADED
from pystate._common.distributed import own_rank
from pystate._common.journal import journal
from pystate._common.text import listing
from pystate.monitor._faults.investigate import compiled_note
from pystate.monitor._loop import Loop
from pystate.monitor._review import UNKNOWN_RANKS

_UNSEEN_LOSS = (
    "The last step showed no loss, so a non-finite loss is missed if its gradients are finite. "
    "Pass it to check(), or give watch tape=True."
)


@dataclass(frozen=True)
class Coverage:
    """What a watch checks, and what it cannot. `Watch.coverage` returns it; `str()` gives a table.

    The first five attributes are False if the watch has no optimizer or has been closed, or if the
    optimizer's step was captured in a CUDA graph.

    Attributes:
        loss: Whether the loss is checked. It is None until a step has shown whether it can be seen.
        gradients: Whether the gradients of every optimizer are checked.
        weights: Whether the weights are checked.
        optimizer_state: Whether the state of every optimizer is checked.
        can_stop_update: Whether a fault is found in time to prevent the update.
        ranks: The ranks that raise or skip together.
        stacks: The names of the wrappers that were recognised, such as DDP.
        blind_spots: A sentence for each thing that cannot be seen, stopped or agreed on between the
            ranks, with what to do about it.
        alerts: The kinds of alert that are looked for.
        partly: For those among them that are seen only in part, what is missed.
    """

    loss: bool | None
    gradients: bool
    weights: bool
    optimizer_state: bool
    can_stop_update: bool
    ranks: list[int]
    stacks: list[str]
    blind_spots: list[str]
    alerts: list[str] = field(default_factory=list)
    partly: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        wording = {True: "watched", False: "not watched", None: "not known before the first step"}
        rows = {
            "loss": wording[self.loss],
            "gradients": wording[self.gradients],
            "weights": wording[self.weights],
            "optimizer state": wording[self.optimizer_state],
            "an update": "can be stopped" if self.can_stop_update else "cannot be stopped",
            "ranks": listing(self.ranks, 16) + "".join(f"; {name}" for name in self.stacks),
        }
        if missing := ", ".join(kind for kind in KINDS if kind not in self.alerts):
            rows["alerts"] = f"all but {missing}" if self.alerts else "none"
        spots = [*self.blind_spots, *(f'"{kind}" misses {x}' for kind, x in self.partly.items())]
        notes = [textwrap.fill(f"- {spot}", 100, subsequent_indent="  ") for spot in spots]
        return "\n".join([*(f"{label:<17}{text}" for label, text in rows.items()), *notes])


def coverage_of(loop: Loop) -> Coverage:
    run, optimizers = loop.run, loop.run.inventory.optimizers
    run.inventory.refresh()
    layout = run.inventory.layout
    is_on = bool(optimizers) and not run.is_closed and not loop.was_captured
    loss = run.log.has_seen_loss
    if loss is None and (run.options.tape or any(watched.sees_loss for watched in optimizers)):
        loss = True

    # A wrapper may have appeared since UNKNOWN_RANKS was reported, so the current layout decides.
    spots = [spot for spot in run.notices.blind_spots if spot != UNKNOWN_RANKS]
    if note := compiled_note(run):
        spots.append(note)
    if optimizers and layout.lacks_ranks:
        spots.append(UNKNOWN_RANKS)
    if loss is False:
        spots.append(_UNSEEN_LOSS)
    covered = {id(parameter) for watched in optimizers for parameter in watched.parameters()}
    uncovered = [
        name
        for name, parameter in run.inventory.model_index.parameters().items()
        if parameter.requires_grad and id(parameter) not in covered
    ]
    if not optimizers:
        spots.append("Without an optimizer, only the outputs and the buffers are watched.")
    elif uncovered:
        spots.append(f"No optimizer of this watch holds {listing(uncovered, 2)}. Pass them all.")
    if run.is_closed:
        spots.append("The watch has been closed.")

    ranks = (
        layout.ranks if optimizers and not (run.meeting and run.meeting.is_on is False) else None
    )
    alerts = [] if run.is_closed else loop.review.checks.watched_kinds()
    alerts += [HANG] * (loop.looks_for_hangs and not run.is_closed)
    return Coverage(
        loss=is_on and loss,
        gradients=is_on and all(watched.shows_gradients for watched in optimizers),
        weights=is_on and all(watched.shows_gradients for watched in optimizers),
        optimizer_state=is_on and all(watched.shows_state for watched in optimizers),
        can_stop_update=is_on and all(watched.can_stop_update for watched in optimizers),
        ranks=[own_rank()] if ranks is None else list(ranks.members),
        stacks=layout.stack_names,
        blind_spots=spots,
        alerts=alerts,
        partly={kind: what for kind, what in _missed(loop).items() if kind in alerts},
    )


def _missed(loop: Loop) -> dict[str, str]:
    missed = {}
    if not journal.is_whole:
        missed[NOT_LOADED] = "any load before the watch began. `pystate run` sees those."
    if loop.run.inventory.runs_compiled:
        missed[LOSS_INPUTS] = missed[NOT_LEARNING] = "a loss that is inside compiled code."
    return missed
