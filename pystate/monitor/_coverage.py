"""What a watch sees, and what it does not."""

import textwrap
from dataclasses import dataclass, field

from pystate._common.distributed import own_rank
from pystate._common.text import listing
from pystate.monitor._alerts.alert import KINDS
from pystate.monitor._review import UNKNOWN_RANKS
from pystate.monitor._steps import StepMonitor

_UNSEEN_LOSS = (
    "The last step showed no loss, so one that is not finite is missed if its gradients are. "
    "Pass it to check(), or give watch tape=True."
)


@dataclass(frozen=True)
class Coverage:
    """What `Watch.coverage` returns. `str()` gives it as a table."""

    loss: bool | None
    """None until a step has shown whether the loss can be seen."""
    gradients: bool
    weights: bool
    optimizer_state: bool
    can_stop_update: bool
    ranks: list[int]
    """Those that raise or skip together."""
    stacks: list[str]
    blind_spots: list[str]
    """A sentence for each thing that cannot be seen, stopped or agreed on, with what to do."""
    alerts: list[str] = field(default_factory=list)
    """The kinds that are looked for."""

    def __str__(self) -> str:
        seen = {True: "watched", False: "not watched", None: "not known before the first step"}
        rows = {
            "loss": seen[self.loss],
            "gradients": seen[self.gradients],
            "weights": seen[self.weights],
            "optimizer state": seen[self.optimizer_state],
            "an update": "can be stopped" if self.can_stop_update else "cannot be stopped",
            "ranks": listing(self.ranks, 16) + "".join(f"; {name}" for name in self.stacks),
        }
        if others := ", ".join(kind for kind in KINDS if kind not in self.alerts):
            rows["alerts"] = f"all but {others}" if self.alerts else "none"
        notes = [textwrap.fill(f"- {one}", 100, subsequent_indent="  ") for one in self.blind_spots]
        return "\n".join([*(f"{label:<17}{text}" for label, text in rows.items()), *notes])


def coverage_of(monitor: StepMonitor) -> Coverage:
    reviewer, optimizers = monitor.reviewer, monitor.watched
    layout = reviewer.layouts.find(renew=True)
    is_on = bool(optimizers) and not monitor.is_closed and not monitor.was_captured
    loss = reviewer.has_seen_loss
    if loss is None and (monitor.options.tape or any(one.sees_loss for one in optimizers)):
        loss = True
    spots = [*reviewer.notices.blind_spots, *filter(None, [reviewer.faults.compiled_note()])]
    spots = [one for one in spots if one != UNKNOWN_RANKS]
    spots += [UNKNOWN_RANKS] if optimizers and layout.lacks_ranks else []
    spots += [_UNSEEN_LOSS] if loss is False else []
    covered = {id(x) for one in optimizers for x in one.parameters()}
    parameters = monitor.investigator.model_index.parameters().items()
    if not optimizers:
        spots.append("Without an optimizer, only the outputs and the buffers are watched.")
    elif others := [name for name, x in parameters if x.requires_grad and id(x) not in covered]:
        spots.append(f"No optimizer of this watch holds {listing(others, 2)}. Pass them all.")
    spots += ["The watch has been closed."] if monitor.is_closed else []
    ranks = reviewer.ranks()
    return Coverage(
        loss=is_on and loss,
        gradients=is_on and all(one.shows_gradients for one in optimizers),
        weights=is_on and all(one.shows_gradients for one in optimizers),
        optimizer_state=is_on and all(one.shows_state for one in optimizers),
        can_stop_update=is_on and all(one.can_stop_update for one in optimizers),
        ranks=[own_rank()] if ranks is None else list(ranks.members),
        stacks=list(dict.fromkeys(one.name for one in layout.stacks)),
        blind_spots=spots,
        alerts=[] if monitor.is_closed else reviewer.alerter.watched_kinds(),
    )
