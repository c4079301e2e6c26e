"""`RunLog`: the measurements of the run so far. Curves, metrics and the history are views of it."""

from collections import defaultdict, deque
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pystate._common.model_index import owner_of
from pystate.monitor._records.alert import Alert
from pystate.monitor._records.measures import Measures
from pystate.monitor._records.scans import StepRanges
from pystate.monitor._stacks.optimizers import WatchedOptimizer

STEP, RATE, LOSS, NORM = range(4)  # These are the columns of a curve.
_CURVE_LENGTH = 2000
_STEPS_IN_DETAIL = 128
_GRAVER = 2  # Severities that differ by less than this factor are alike.


class Track:
    """The latest updates of some weights. It passes to a new optimizer of the same weights."""

    def __init__(self, watched: WatchedOptimizer) -> None:
        self.watched = watched
        self.count = 0
        self.handed_over_at = 0, 0
        """The numbers of the first updates of the previous optimizer and of this one."""
        self.memories: dict[object, Any] = {}
        """What other parts remember of these updates, by owner. It ends with the track."""
        self.recent: deque[Measures] = deque(maxlen=_STEPS_IN_DETAIL)
        self.late_losses: dict[int, float | None] = {}
        """By update, the losses that a step function has returned only after making it."""
        self._curve: NDArray[np.float64] = np.zeros((0, 4))
        self._curve_end = 0
        self.forgotten_peaks = np.zeros(4)
        """The largest magnitude in each column, among the rows that have left the curve."""

    def hand_over(self, watched: WatchedOptimizer) -> None:
        self.watched, self.handed_over_at = watched, (self.handed_over_at[1], self.count)

    def curve(self) -> NDArray[np.float64]:
        """The step, the rate, the loss and the gradient norm of each update. NaN marks a gap.

        This also moves the latest updates into the curve, before `recent` forgets them.
        """
        rows = [
            (one.step, one.rate, self.late_losses.pop(one.number, one.loss), one.gradient_norm)
            for one in self.since(self._curve_end)
        ]
        # Where each parameter has an optimizer of its own, one curve stands for them all.
        if rows := [row for row in rows if row[2:] != (None, None)]:
            curve = np.concatenate([self._curve, np.array(rows, float)])
            leaving, self._curve = curve[:-_CURVE_LENGTH], curve[-_CURVE_LENGTH:]
            self.forgotten_peaks = np.fmax.reduce([self.forgotten_peaks, *abs(leaving)])
        self._curve_end = self.count
        return self._curve

    def since(self, number: int) -> list[Measures]:
        """The updates from the one with this number on, as far as they are kept."""
        return list(islice(reversed(self.recent), max(0, self.count - number)))[::-1]

    def by_layer(self) -> dict[str, NDArray[np.float64]]:
        """The squared norm of each module's own gradients, in the latest steps."""
        if not (self.recent and self.watched.has_gradients_by_parameter):
            return {}
        names = self.watched.names_of(self.watched.parameters())
        count = self.recent[-1].gradient_count  # The optimizer may have been given more parameters.
        layers: dict[str, Any] = defaultdict(float)
        with np.errstate(all="ignore"):
            steps = [
                one.squares * one.multiplier**2
                for one in self.recent
                if one.gradient_count == count
            ]
            for name, squares in zip(names, np.stack(steps, 1), strict=False):
                layers[owner_of(name) or name] += squares
        return dict(layers)

    def as_data(self) -> dict[str, Any]:
        layers = self.by_layer()
        columns = self.curve().T
        return {
            "name": type(self.watched.optimizer).__name__,
            **dict(zip(("steps", "rate", "loss", "gradient_norm"), columns, strict=True)),
            "layers": list(layers),
            "layer_norms": np.sqrt(np.array(list(layers.values()))),
        }


class RunLog:
    """A track for each optimizer, the modules' ranges, the alerts and the notes."""

    def __init__(self, history: int) -> None:
        self.tracks: dict[WatchedOptimizer, Track] = {}
        self.latest: Track | None = None
        """The track of the latest update."""
        self.history: deque[StepRanges] = deque(maxlen=history)
        """An entry for every step, with the ranges of the latest sample."""
        self.samples: deque[StepRanges] = deque(maxlen=history)
        """The sampled steps only. Reports use these, to show a range where it was measured."""
        self.alerts: list[Alert] = []
        self.notes: list[Alert] = []
        self.loaded_at = 0
        """The step before which the model or an optimizer was last loaded."""
        self.weights_loaded_at: int | None = None
        """The step before which the model's weights were last loaded."""
        self.has_seen_loss: bool | None = None
        """Whether a loss was seen in the latest update. It is None before the first update."""
        self._late_loss: tuple[Measures | None, float | None] = None, None

    def append(
        self, measures: Measures, updating: WatchedOptimizer | None, saw_module: bool
    ) -> None:
        if (ranges := measures.readings.ranges).outputs:
            self.samples.append(
                StepRanges(measures.step, ranges.outputs, ranges.gradients, measures.step)
            )
        if self.samples and (saw_module or ranges.outputs):
            latest = self.samples[-1]
            self.history.append(
                StepRanges(measures.step, latest.outputs, latest.gradients, latest.step)
            )
        if updating is not None:
            track = self.tracks[updating]
            if not track.count % _STEPS_IN_DETAIL:
                track.curve()
            track.count += 1
            track.recent.append(measures)
            has_loss = measures.largest_result >= 0 or measures.loss is not None
            # Without a call or a gradient of its own, an update has no loss of its own to show.
            has_own = saw_module and measures.gradient_norm != 0
            self.has_seen_loss = has_loss or bool(self.has_seen_loss and not has_own)
            if measures.gradient_norm is not None or measures.loss is not None:
                self.latest = track

    def memories_of(self, owner: object) -> list[Any]:
        return [track.memories[owner] for track in self.tracks.values() if owner in track.memories]

    def has_room_for(self, kind: str, severity: float, limit: int) -> bool:
        """Whether an alert is among the first `limit` of its kind, or clearly graver than all."""
        earlier = [alert.severity for alert in self.alerts if alert.kind == kind]
        return len(earlier) < limit or (limit > 0 and severity > _GRAVER * max(earlier))

    def fill_in_loss(self, loss: float | None) -> None:
        """Set the loss of the latest update, which a step function has returned after making it."""
        if self.latest is not None and (latest := self.latest.recent[-1]).loss is None:
            self.latest.late_losses[latest.number] = loss
            self._late_loss = latest, loss

    def levels(self) -> dict[str, float]:
        """Whichever of the latest loss, gradient norm and learning rate have been seen."""
        if self.latest is None:
            return {}
        latest = self.latest.recent[-1]
        loss = self._late_loss[1] if self._late_loss[0] is latest else latest.loss
        levels = {"loss": loss, "grad_norm": latest.gradient_norm, "lr": latest.rate}
        return {key: value for key, value in levels.items() if value is not None}

    def recent_samples(self) -> list[StepRanges]:
        """The samples, without those from before the user last cleared `history`."""
        if len(self.history) == self.history.maxlen:
            return list(self.samples)
        shown = {id(entry.outputs) for entry in self.history}
        return [sample for sample in self.samples if id(sample.outputs) in shown]

    def curves(self) -> dict[str, Any]:
        """The curves as plain data, as an incident stores them. NaN marks a missing value."""
        return {
            "optimizers": [track.as_data() for track in self.tracks.values() if len(track.curve())],
            "alerts": [[alert.kind, alert.step, alert.message] for alert in self.alerts],
            "notes": [[note.kind, note.step, note.message] for note in self.notes],
        }
