"""Measures the loss, the gradient norm and the rate of each update, within the step's one wait."""

from collections import Counter

from pystate.kernels._unwrap import unobserved
from pystate.monitor._live.checks import Verdict
from pystate.monitor._live.clipping import GradientProbes
from pystate.monitor._live.curves import Curves
from pystate.monitor._live.levels import StepLevels, levels_of
from pystate.monitor._live.losses import LossSource
from pystate.monitor._live.observer import Observer
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.totals import Contribution, Counts, Shares

_STEPS_BETWEEN_CHOICES = 128


class UpdateMeter:
    def __init__(self, observer: Observer, probes: GradientProbes) -> None:
        self.curves = Curves()
        self.was_reloaded = False
        """An optimizer's state has been loaded since the last update."""
        self._observer, self._probes = observer, probes
        self._source: LossSource | None = None
        self._misses: Counter[WatchedOptimizer] = Counter()

    def contribution(
        self, watched: WatchedOptimizer | None, is_sampled: bool, shares: Shares
    ) -> Contribution:
        """It uses up the losses that have been seen since the last one."""
        with unobserved():
            loss, self._source = self._observer.losses.take()
            rows = self._observer.calls.smallest_batch()
            is_update = watched is not None
            counts = Counts(1, is_update, is_sampled, self.was_reloaded, loss is not None, rows)
            if watched is None:
                return Contribution(counts, loss)
            self.was_reloaded = False
            return Contribution(counts, loss, *self._probes.take(watched), shares)

    def read(self, step: int, watched: WatchedOptimizer, verdict: Verdict) -> StepLevels:
        assert verdict.totals is not None
        is_scaled = self._source is LossSource.BACKWARD
        levels = levels_of(step, watched.inner, verdict.totals, verdict.scaling, is_scaled)
        if not watched.has_gradient_norm:
            levels = levels._replace(gradient_norm=None)
        # Where each parameter has an optimizer of its own, one track stands for them all.
        if watched.has_gradient_norm or levels.loss is not None:
            self.curves.add(watched, levels, verdict.gradients.sum_squares)
        if levels.is_as_clipped:  # The probes may have had no gradient, so others are tried.
            misses = self._misses[watched] = self._misses[watched] + 1
            if misses.bit_count() == 1 or misses % _STEPS_BETWEEN_CHOICES == 0:
                self._probes.choose(watched, verdict.gradients.largest)
        return levels

    def read_late_loss(self, verdict: Verdict) -> None:
        """A step function that makes the update itself returns its loss only after that."""
        if verdict.totals is not None and self._source is LossSource.STEP_FUNCTION:
            self.curves.fill_in_loss(verdict.totals.loss)
