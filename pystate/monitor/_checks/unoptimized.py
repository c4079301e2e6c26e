"""Detects parameters that get gradients, but that no optimizer updates."""

from collections.abc import Iterator

from pystate._common import stall_words as words
from pystate._common.alert_kinds import NOT_IN_OPTIMIZER
from pystate._common.distributed import local
from pystate.kernels._backend import checksums_by_key
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._checks.check import Check, Event, View, are_weights_due, limits_for_weights
from pystate.monitor._records.alert import Alert
from pystate.monitor._records.measures import Limits
from pystate.monitor._records.options import Options

_MIN_UPDATES = 2


class UnoptimizedParameters(Check):
    """Finds parameters that get gradients but belong to no watched optimizer.

    A parameter that changes between two checks has some other optimizer, and is not reported.
    """

    kinds = (NOT_IN_OPTIMIZER,)
    events = Event.UPDATE, Event.CLOSE

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._checksums: dict[str, int] = {}
        self._settled: set[str] = set()
        self._checked_at = 0

    def limits(self, view: View) -> Limits:
        sets_pace = view.watched is not None and self in view.track.memories
        return limits_for_weights(view) if sets_pace else Limits()

    def look(self, view: View) -> Iterator[Alert]:
        is_last, step = view.event is Event.CLOSE, view.step_number
        is_due = are_weights_due(view)
        if is_due and not view.log.memories_of(self):
            view.track.memories[self] = True  # These updates set the pace.
        if not (is_last or (is_due and self in view.track.memories)):
            return
        with unobserved():
            optimized_ids = set(map(id, view.inventory.parameters()))
            candidates = {
                name: values
                for name, parameter in view.inventory.model_index.parameters().items()
                if id(parameter) not in optimized_ids
                and parameter.requires_grad
                and name not in self._settled
                if (parameter.is_leaf and parameter.grad is not None)
                or (is_last and name in self._checksums)
                if has_storage(values := local(parameter)) and values.numel()
            }
            checksums = checksums_by_key(candidates)
        previous, self._checksums = self._checksums, checksums
        updates = step - self._checked_at
        self._checked_at = step
        if updates < _MIN_UPDATES:
            return
        self._settled |= previous.keys() & checksums.keys()
        unchanged = (name for name, checksum in checksums.items() if previous.get(name) == checksum)
        if names := view.unignored(NOT_IN_OPTIMIZER, unchanged):
            names.sort(key=lambda name: -candidates[name].numel())
            message = (
                f"{words.subject(names)} gets gradients, but no watched optimizer holds it, and it "
                f"has not changed in {updates} steps. {words.NOT_HELD}"
            )
            yield Alert(
                NOT_IN_OPTIMIZER,
                step,
                names,
                message,
                severity=sum(candidates[name].numel() for name in names),
            )
