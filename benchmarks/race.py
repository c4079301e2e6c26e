"""Times contenders in turns, so that a noisy moment slows them all, and judges their ratio."""

import math
import operator
import random
import statistics
import time
import timeit

from benchmarks.results import Row
from tests.helpers import EMULATED

SAMPLE_SECONDS = 0.01
FEWEST_ROUNDS = 3
OURS = "pystate"


def on_a_gpu(real, toy):
    """A size for a GPU's benchmark. The emulator takes the toy one."""
    return toy if EMULATED else real


class Race:
    """The seconds that each contender took in each round. Empty when timing is off."""

    def __init__(self, results):
        self.seconds = {}
        self._results = results

    def run(self, benchmark, ours, peers, rounds=15, self_timed=False, *, seconds=20, slow=()):
        """After three rounds it stops early if `seconds` have passed; the `slow` peers always do.

        With `self_timed`, a contender returns its own seconds, measured in another process.
        """
        contenders = {**peers, OURS: ours}
        if benchmark.disabled:
            for function in peers.values():
                function()
            benchmark(ours)
            return self
        timers = contenders if self_timed else {n: _timer(f) for n, f in contenders.items()}
        self.seconds = {name: [] for name in contenders}

        def take_turns():
            deadline = time.monotonic() + seconds
            for number in range(on_a_gpu(rounds, FEWEST_ROUNDS)):
                if number >= FEWEST_ROUNDS and time.monotonic() > deadline:
                    break
                names = [name for name in timers if number < FEWEST_ROUNDS or name not in slow]
                for name in random.sample(names, len(names)):
                    self.seconds[name].append(timers[name]())

        benchmark.pedantic(take_turns)
        return self

    def run_in_pairs(self, benchmark, work, peer, take_pairs, at_most):
        """For work whose turns are unequal: report our total time over the peer's.

        `take_pairs()` returns a weight, our seconds and the peer's seconds for each pair of turns.
        """
        pairs = benchmark.pedantic(take_pairs)
        if benchmark.disabled:
            return

        def means(pairs):
            weights, *sides = zip(*pairs, strict=True)
            return [statistics.fmean(side, weights) for side in sides]

        def ratio(pairs):
            return operator.truediv(*means(pairs))

        (ours, theirs), interval = means(pairs), _bootstrap_interval(pairs, ratio)
        self._results.rows.append(
            Row(work, "takes", ours, at_most, peer, theirs, ours / theirs, interval, len(pairs))
        )

    def faster(self, work, than, at_least=None, **traffic):
        """Report the peer's time over ours. For `traffic`, see `_report`."""
        self._report(work, than, "faster", self._over(than, OURS), at_least, **traffic)

    def takes(self, work, of, at_most=None, **traffic):
        """Report our time over the peer's."""
        self._report(work, of, "takes", self._over(OURS, of), at_most, **traffic)

    def adds(self, work, to, share_of, at_most=None, **traffic):
        """Report the time that we add to a bare run, over the time that a peer adds to it."""
        if self.seconds:
            ours, theirs = (self._beyond(name, to) for name in (OURS, share_of))
            ratios = [added / statistics.median(theirs) for added in ours]
            self._report(work, share_of, "adds", ratios, at_most, (ours, theirs), **traffic)

    def predicted(self, work, name, seconds):
        """Report a modelled time over the contender's measured one."""
        measured = self.seconds.get(name, [])
        ratios = [seconds / one for one in measured]
        if ratios:
            self._report(work, "the clock", "takes", ratios, None, ([seconds], measured))

    def fastest(self, *names):
        """Of these peers."""
        return min(names, key=lambda name: statistics.median(self.seconds.get(name, [0])))

    def draw(self, title):
        """Put every contender's time into the README's chart."""
        if self.seconds:
            # From the ratios within each round, since a slow peer has seen only the first few.
            ours = statistics.median(self.seconds[OURS])
            medians = {n: ours * statistics.median(self._over(n, OURS)) for n in self.seconds}
            self._results.panels[title] = medians

    def _over(self, top, bottom):
        pairs = zip(self.seconds.get(top, []), self.seconds.get(bottom, []), strict=False)
        return [a / b for a, b in pairs]

    def _beyond(self, name, bare):
        return [a - b for a, b in zip(self.seconds[name], self.seconds[bare], strict=False)]

    def _report(self, work, peer, kind, ratios, target, times=None, reads=0, writes=0):
        """Where memory is the limit: the bytes that we must read, or must write to new memory."""
        if not ratios:
            return
        ours, theirs = map(statistics.median, times or (self.seconds[OURS], self.seconds[peer]))
        interval = _bootstrap_interval(ratios) if len(ratios) > 1 else None
        share = None
        if reads or writes:
            share = (reads or writes) / ours / self._results.bandwidth("read" if reads else "copy")
        ratio = statistics.median(ratios)
        self._results.rows.append(
            Row(work, kind, ours, target, peer, theirs, ratio, interval, len(ratios), share)
        )


def _timer(function):
    """Warms the function up. The result gives the mean time of a sample of calls."""
    count = 1
    if timeit.timeit(function, number=1) < 10 * SAMPLE_SECONDS:
        count = math.ceil(SAMPLE_SECONDS / (timeit.timeit(function, number=3) / 3))

    def sample():
        start = time.perf_counter()
        for _ in range(count):
            function()
        return (time.perf_counter() - start) / count

    return sample


def _bootstrap_interval(values, statistic=statistics.median):
    """The statistic's 95% interval."""
    rng = random.Random(0)
    found = sorted(statistic(rng.choices(values, k=len(values))) for _ in range(1000))
    return found[25], found[974]
