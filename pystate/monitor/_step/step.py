"""`Step`: all that has happened since the last update."""

import weakref
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor

from pystate._common.lines import NO_LINE, Line
from pystate.monitor._records.recording import RecordedCall
from pystate.monitor._step.buffers import SavedBuffers
from pystate.monitor._step.clearing import Clearing
from pystate.monitor._step.evaluations import RecentEvaluations
from pystate.monitor._step.idle import Opener
from pystate.monitor._step.kept_call import KeptCall
from pystate.monitor._step.kept_calls import KeptCalls
from pystate.monitor._step.losses import (
    MAX_LOSSES,
    Loss,
    LossSource,
    SharedLosses,
    condensed,
    value_of,
)
from pystate.monitor._step.rows import RowGradient, RowSurvey
from pystate.monitor._step.scope import Scope

_MAX_PREVIOUS_STEP_BYTES = 4 << 20


class Step:
    """It is replaced at each update, and never reset.

    The previous step stays for a while: a second optimizer replays its calls, and a spike is
    compared with it.
    """

    scope: Scope | None = None
    """The modules whose buffers its calls may change. It is None until its first call."""
    calls: KeptCalls | None = None
    """Its calls. Until it has one of its own, they may be those of the previous step."""
    rows: Sequence[RowGradient] = ()
    is_sampled = saw_module = saw_wrapper = follows_load = has_device_losses = False
    has_hidden_gradients = False
    """Whether its last backward has left the gradients inside FSDP, where `grad` shows none."""
    has_ended_backward = False
    """Whether a backward pass has ended, and no other has begun since."""
    clearings: tuple[Clearing, ...] = ()
    """The latest of those that it would take a wait to confirm."""
    looked_at = 0
    """The number of the first call after the latest idle pass that was looked into."""
    scaler_round: object = None
    loss_line: Line = NO_LINE
    """Where a loss was passed to `check`."""
    shared_losses: SharedLosses | None = None
    """The latest that it has taken."""
    opener: Opener | None = None
    excerpt: Tensor | None = None
    """A few elements of its last call's output, unless that is a loss."""
    resting: Mapping[str, Tensor] = MappingProxyType({})
    """The weights outside the optimizers that it scans, if it is sampled."""
    follows_validation = wants_probe = False
    probe: RecordedCall | None = None
    survey: RowSurvey | None = None
    evaluations: RecentEvaluations | None = None
    failures: tuple[weakref.ref[KeptCall], ...] = ()

    def __init__(self) -> None:
        self.losses: list[Loss] = []

    @property
    def buffers_at_start(self) -> SavedBuffers | None:
        return None if self.calls is None else self.calls.first_buffers

    @property
    def failed_calls(self) -> list[KeptCall]:
        """The latest call if it has raised, and its step function. The exception keeps them."""
        return [call for reference in self.failures if (call := reference()) is not None]

    def fail(self, call: KeptCall) -> None:
        """A replay of the failed call would raise too, and hide the later calls."""
        if self.calls is not None:
            self.calls.discard(call)
        self.failures = *map(weakref.ref, self.failed_calls[-1:]), weakref.ref(call)

    def add_loss(self, loss: Tensor | float, source: LossSource, *facts: Any) -> Any:
        """Record a loss with the further fields of `Loss`, under `unobserved`. Return its value."""
        if (value := value_of(loss)) is not None:
            self.has_device_losses |= type(value) is Tensor
            self.losses.append(Loss(value, source, *facts))
            if len(self.losses) > MAX_LOSSES:
                self.losses = condensed(self.losses)
        return value

    def take_losses(self, shared: SharedLosses) -> None:
        if shared is not self.shared_losses:
            self.drop_applied_losses()
            self.shared_losses = shared
            self.has_device_losses |= any(type(loss.value) is Tensor for loss in shared.losses)
            self.losses += shared.losses
            if len(self.losses) > MAX_LOSSES:
                self.losses = condensed(self.losses)

    def earlier_losses(self) -> list[Loss]:
        """Those of the passes before the latest, except any that backward has yet to reach."""
        last = set(map(id, self.opener.earlier_loss)) if self.opener else ()
        end = next((n + 1 for n, loss in enumerate(self.losses) if id(loss) in last), 0)
        return [one for one in self.losses[:end] if set() not in (one.reached, one.pass_reached)]

    def without_cleared(self, losses: list[Loss]) -> list[Loss]:
        """Those of `losses`, one for each of the step's own, that no clearing has cancelled."""
        last = next(filter(Clearing.is_confirmed, reversed(self.clearings)), None)
        gone = set(map(id, last.losses)) if last else ()
        return [one for one, own in zip(losses, self.losses, strict=True) if id(own) not in gone]

    def drop_applied_losses(self) -> None:
        """Forget the shared losses, if another model's update has shown them to be that one's."""
        if self.shared_losses is not None and self.shared_losses.has_been_applied:
            self.losses = [loss for loss in self.losses if loss.source is not LossSource.BACKWARD]

    def trim(self) -> None:
        """Free all that a spike in the next step would not look at."""
        self.probe = self.evaluations = None
        self.resting, self.clearings = Step.resting, ()
        if (calls := self.calls) is not None:
            if not calls.is_worth_holding(min(_MAX_PREVIOUS_STEP_BYTES, calls.max_bytes / 8)):
                self.calls = None
            elif calls.inner or not self.saw_module:
                calls.forget_step_functions()
