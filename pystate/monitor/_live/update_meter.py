"""Measures each update's loss, gradient norm and learning rate, within the step's one sync."""

from collections import Counter

from torch import Tensor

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
    """Supplies this rank's part of a step's totals, and turns the totals into curves."""

    def __init__(self, observer: Observer, probes: GradientProbes) -> None:
        self.curves = Curves()
        self.was_reloaded = False
        """Whether an optimizer's state has been loaded since the last update."""
        self._observer = observer
        self._probes = probes
        self._source: LossSource | None = None
        self._misses: Counter[WatchedOptimizer] = Counter()

    def contribution(
        self,
        watched: WatchedOptimizer | None,
        is_sampled: bool,
        shares: Shares,
        digest: Tensor | None,
    ) -> Contribution:
        """This rank's part of the totals. It consumes the losses seen since the last call."""
        with unobserved():
            loss, self._source = self._observer.losses.take()
            rows = self._observer.calls.smallest_batch()
            counts = Counts(
                ranks=1,
                updating=watched is not None,
                sampling=is_sampled,
                reloaded=self.was_reloaded,
                with_loss=loss is not None,
                with_digest=digest is not None,
                rows=rows,
            )
            if watched is None:
                return Contribution(counts, loss)
            self.was_reloaded = False
            probe_tables, probes = self._probes.take(watched)
            return Contribution(counts, loss, probe_tables, probes, shares, digest)

    def read(self, step: int, watched: WatchedOptimizer, verdict: Verdict) -> StepLevels:
        """Compute an update's levels from its verdict, and add them to the curves."""
        assert verdict.totals is not None
        is_scaled = self._source is LossSource.BACKWARD
        groups = watched.with_read_rates(watched.inner.param_groups)
        levels = levels_of(step, groups, verdict.totals, verdict.scaling, is_scaled)
        if not watched.has_gradient_norm:
            levels = levels._replace(gradient_norm=None)
        # Where each parameter has an optimizer of its own, one track stands for them all.
        if watched.has_gradient_norm or levels.loss is not None:
            self.curves.add(watched, levels, verdict.gradients.sum_squares)
        # The clipping factor may be unknown because the probes had no gradient, so try others.
        if levels.is_after_clipping:
            misses = self._misses[watched] = self._misses[watched] + 1
            if misses.bit_count() == 1 or misses % _STEPS_BETWEEN_CHOICES == 0:
                self._probes.choose(watched, verdict.gradients.largest)
        return levels

    def read_late_loss(self, verdict: Verdict) -> None:
        """Fill in the loss of a step function that returned it only after making the update."""
        if verdict.totals is not None and self._source is LossSource.STEP_FUNCTION:
            self.curves.fill_in_loss(verdict.totals.loss)
