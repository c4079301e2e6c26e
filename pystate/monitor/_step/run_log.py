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

_CURVE_LENGTH = 2000
_STEPS_IN_DETAIL = 128


class Track:
    """The measurements of one optimizer's latest updates."""

    def __init__(self, watched: WatchedOptimizer) -> None:
        self.watched = watched
        self.count = 0
        self.recent: deque[Measures] = deque(maxlen=_STEPS_IN_DETAIL)
        self.ring: NDArray[np.float64] | None = None
        """The step, the rate, the loss and the gradient norm of each update, in turn."""

    def curve(self) -> NDArray[np.float64]:
        """The rows of `ring`, oldest first. NaN marks a missing value."""
        assert self.ring is not None
        rows = np.roll(self.ring[: self.count], -self.count, axis=0)
        return rows[~np.isnan(rows[:, 0])]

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
    """A track for each optimizer, the modules' ranges, and the alerts."""

    def __init__(self, history: int) -> None:
        self.tracks: dict[WatchedOptimizer, Track] = {}
        self.latest: Track | None = None
        """The track of the latest update."""
        self.history: deque[StepRanges] = deque(maxlen=history)
        """An entry for every step, with the ranges of the latest sample."""
        self.samples: deque[StepRanges] = deque(maxlen=history)
        """The sampled steps only. Reports use these, to show a range where it was measured."""
        self.alerts: list[Alert] = []
        self.loaded_at = 0
        """The step before which the model or an optimizer was last loaded."""
        self.weights_loaded_at: int | None = None
        """The step before which the model's weights were last loaded."""
        self.has_seen_loss: bool | None = None
        """Whether a loss was seen in the latest update. It is None before the first update."""
        self._late_loss: float | None = None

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
            track.count += 1
            track.recent.append(measures)
            self.has_seen_loss = measures.largest_result >= 0 or measures.loss is not None
            # Where each parameter has an optimizer of its own, one curve stands for them all.
            if measures.gradient_norm is not None or measures.loss is not None:
                if track.ring is None:
                    track.ring = np.full((_CURVE_LENGTH, 4), np.nan)
                track.ring[measures.number % _CURVE_LENGTH] = measures[:4]
                self.latest, self._late_loss = track, None

    def fill_in_loss(self, loss: float | None) -> None:
        """Set the loss of the latest update, which a step function has returned after making it."""
        track = self.latest
        if track is not None and track.ring is not None and track.recent[-1].loss is None:
            track.ring[(track.count - 1) % _CURVE_LENGTH, 2] = self._late_loss = loss

    def levels(self) -> dict[str, float]:
        """Whichever of the latest loss, gradient norm and learning rate have been seen."""
        if self.latest is None:
            return {}
        latest = self.latest.recent[-1]
        loss = self._late_loss if latest.loss is None else latest.loss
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
            "optimizers": [
                track.as_data() for track in self.tracks.values() if track.ring is not None
            ],
            "alerts": [[alert.kind, alert.step, alert.message] for alert in self.alerts],
        }
