"""The checks that end a script, which never closes its watches, and the closing line."""

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import compress

from torch import Tensor, nn

from pystate._common.alert_kinds import OF_ONE_RANK
from pystate._common.text import listing
from pystate.kernels._backend import norms_of
from pystate.kernels._unwrap import unobserved
from pystate.monitor._incidents.incident import NonFiniteError
from pystate.monitor._loop import Loop
from pystate.monitor._records.tally import Tally
from pystate.monitor._script.roots import copies_of, has_gradients, top_modules
from pystate.monitor._step.run import Run


class Findings:
    """Collects what all the watches of one process have found."""

    def __init__(self, looks_for_alerts: bool) -> None:
        self.tallies = [Tally()]
        """The first is for all that belongs to no watch."""
        self.faults: list[str] = []
        """The texts of those that could not be raised in the script."""
        self._looks_for_alerts = looks_for_alerts
        self._trained_by_hand: weakref.WeakValueDictionary[int, Tensor] = (
            weakref.WeakValueDictionary()
        )
        # Whether this rank has found something when the first one may have ended already.
        self._has_late_news = False

    def note_trained_by_hand(self, weights: Iterable[Tensor]) -> None:
        self._trained_by_hand.update({id(weight): weight for weight in weights})

    def finish_watch(self, monitor: Loop, has_succeeded: bool) -> None:
        run = monitor.run
        if run.log.has_seen_loss is False:
            run.tally.blind_spots["loss not seen"] += 1
        try:
            monitor.finish(checks_weights=has_succeeded)
        except NonFiniteError as error:  # It must not hide the other models' last findings.
            self.faults.append(f"pystate.NonFiniteError: {error}")
        except RuntimeError:
            if has_succeeded:  # Otherwise the device may be dead, and the script's error says so.
                raise
        if run.meeting is not None:
            board = run.meeting.board
            run.tally.alerts |= Counter({kind: board.count(kind) for kind in OF_ONE_RANK})
            self._has_late_news |= any(
                alert.kind in OF_ONE_RANK and alert.step >= run.step_number
                for alert in run.log.alerts
            )

    def check_freed_model(self, run: Run) -> None:
        """A trial's model may be freed long before the end, and after it has been saved."""
        if run.tally.updates and not run.tally.faults:
            model = run.inventory.model_index.model
            with unobserved():
                weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
                self._check(f"After step {run.step_number}, a {type(model).__name__}", weights)

    def check_unwatched_models(self, watched: list[nn.Module], covered: set[int]) -> None:
        """Only those that have been trained or look like a watched one. Others may be blank."""
        tops = top_modules()
        models = [top for top in tops if has_gradients(top, self._trained_by_hand)]
        for model in watched:
            models += copies_of(model, tops, covered)
        for model in {id(model): model for model in models}.values():
            weights = {name: w for name, w in model.named_parameters() if id(w) not in covered}
            subject = f"When the script ended, a {type(model).__name__} that was not watched"
            self._check(subject, weights)

    def _check(self, subject: str, weights: Mapping[str, Tensor]) -> None:
        largest = norms_of(tuple(weights.values())).largest.tolist()
        if names := list(compress(weights, map(math.isnan, largest))):
            self.tallies[0].faults["non-finite weight"] += 1
            self.faults.append(f"pystate: {subject} held NaN in {listing(names, 3)}.")

    def closing_line(self, rank: int, has_met: bool) -> str | None:
        """The first rank speaks for all that share its watches. Another speaks only of news."""
        total = Tally.of_all(self.tallies)
        text = str(total) + ("" if self._looks_for_alerts else " Alerts were turned off.")
        if rank == 0:
            return text
        findings = total.faults or total.alerts or total.notes
        has_news = self._has_late_news or self.faults if has_met else findings
        return f"rank {rank}: {text}" if has_news or total.crashes else None
