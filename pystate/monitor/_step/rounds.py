"""Numbers the updates of several optimizers, so that those of one iteration are one step."""

from pystate.monitor._stacks.optimizers import WatchedOptimizer
from pystate.monitor._step.run import Run


class Rounds:
    """The first update of an iteration advances the step, and the others borrow its number.

    An update begins an iteration if its weights have been updated in this one already, or if its
    optimizer came before the last one when they were first seen.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._places: dict[WatchedOptimizer, int] = {}
        self._rivals: dict[WatchedOptimizer, set[WatchedOptimizer]] = {}
        self._updated: list[WatchedOptimizer] = []
        self._is_borrowing = False

    def restart(self) -> None:
        """Call this when the optimizers have changed, or the step has been set."""
        self._rivals, self._updated, self._is_borrowing = {}, [], False
        kept = filter(self._run.inventory.optimizers.__contains__, self._places)
        self._places = {watched: place for place, watched in enumerate(kept)}

    def before_update(self, watched: WatchedOptimizer) -> None:
        run, place = self._run, self._places.setdefault(watched, len(self._places))
        if watched not in self._rivals:
            self._rivals[watched] = set(sharing_weights(watched, run.inventory.optimizers))
        run.step_number += self._is_borrowing  # The last update has raised.
        self._is_borrowing = (
            bool(self._updated)
            and place > self._places[self._updated[-1]]
            and self._rivals[watched].isdisjoint(self._updated)
        )
        run.step_number -= self._is_borrowing

    def after_update(self, watched: WatchedOptimizer, is_counted: bool) -> None:
        self._run.step_number += is_counted or self._is_borrowing
        if is_counted and watched in self._places:
            self._updated[0 if not self._is_borrowing else len(self._updated) :] = [watched]
        self._is_borrowing = False


def sharing_weights(
    watched: WatchedOptimizer, others: list[WatchedOptimizer]
) -> list[WatchedOptimizer]:
    own = set(map(id, watched.parameters()))
    return [other for other in others if not own.isdisjoint(map(id, other.parameters()))]
