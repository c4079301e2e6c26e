"""Keeps the data for a report's curves, and for its map of the gradient norm by layer."""

from collections import defaultdict, deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pystate._common.model_index import owner_of
from pystate.monitor._live.levels import StepLevels
from pystate.monitor._live.optimizers import WatchedOptimizer

_CURVE_LENGTH = 2000
_STEPS_IN_DETAIL = 128
# These name the first fields of StepLevels, in order.
_CURVES = "steps", "rate", "loss", "gradient_norm"


class Track:
    """The measurements of one optimizer's latest updates."""

    def __init__(self, watched: WatchedOptimizer) -> None:
        self.watched = watched
        self.levels: deque[StepLevels] = deque(maxlen=_STEPS_IN_DETAIL)
        self.squares: deque[NDArray[np.float64]] = deque(maxlen=_STEPS_IN_DETAIL)
        """Per update, each gradient's sum of squares as the optimizer got it.

        It may be shorter than `levels`. Their last entries belong to the same update.
        """
        self.loaded_at: int | None = None
        """The step before which the model's weights were last loaded."""
        self.count = 0
        self._ring = np.zeros((_CURVE_LENGTH, len(_CURVES)))

    def add(self, levels: StepLevels, squares: NDArray[np.float64]) -> None:
        if self.squares and len(self.squares[-1]) != len(squares):
            self.squares.clear()  # The optimizer has been given more parameters.
        self.levels.append(levels)
        self.squares.append(squares)
        self.count += 1
        self.replace_latest(levels)

    def replace_latest(self, levels: StepLevels) -> None:
        self.levels[-1] = levels
        self._ring[(self.count - 1) % len(self._ring)] = levels[: len(_CURVES)]

    def curves(self) -> dict[str, NDArray[np.float64]]:
        """The values of each curve, oldest first."""
        rows = np.roll(self._ring[: self.count], -self.count, axis=0)
        return dict(zip(_CURVES, rows.T, strict=True))

    def by_layer(self) -> dict[str, NDArray[np.float64]]:
        """The squared norm of each module's own gradients, in the steps of `squares`."""
        if not (self.squares and self.watched.has_gradients_by_parameter):
            return {}
        names = self.watched.names_of(self.watched.parameters())
        multipliers = np.array([levels.multiplier for levels in self.levels][-len(self.squares) :])
        layers: dict[str, Any] = defaultdict(float)
        with np.errstate(all="ignore"):
            for name, squares in zip(names, np.stack(self.squares, 1), strict=False):
                layers[owner_of(name) or name] += squares * multipliers**2
        return dict(layers)


class Curves:
    """A track for each optimizer, and the alerts to mark on the curves."""

    def __init__(self) -> None:
        self.marks: list[tuple[str, int, str]] = []
        """The kind, the step and the message of each alert."""
        self._tracks: dict[WatchedOptimizer, Track] = {}
        self._last: Track | None = None

    @property
    def latest(self) -> StepLevels | None:
        return None if self._last is None else self._last.levels[-1]

    def track_of(self, watched: WatchedOptimizer) -> Track | None:
        return self._tracks.get(watched)

    def add(self, watched: WatchedOptimizer, levels: StepLevels, squares: Any) -> None:
        if watched not in self._tracks:
            self._tracks[watched] = Track(watched)
        self._last = self._tracks[watched]
        self._last.add(levels, squares)

    def record_weights_load(self, step: int) -> None:
        """Record that the model's weights were loaded before `step`."""
        for track in self._tracks.values():
            track.loaded_at = step

    def fill_in_loss(self, loss: float | None) -> None:
        """Set the loss of the latest update, if that has none yet."""
        if self._last is not None and (latest := self._last.levels[-1]).loss is None:
            self._last.replace_latest(latest._replace(loss=loss))

    def as_data(self) -> dict[str, Any]:
        """The curves as plain data, as an incident stores them. NaN marks a missing value."""
        tracks = [_as_data(track) for track in self._tracks.values()]
        return {"optimizers": tracks, "alerts": list(map(list, self.marks))}


def _as_data(track: Track) -> dict[str, Any]:
    layers = track.by_layer()
    return {
        "name": type(track.watched.optimizer).__name__,
        **track.curves(),
        "layers": list(layers),
        "layer_norms": np.sqrt(np.array(list(layers.values()))),
    }
