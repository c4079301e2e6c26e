"""How often watch cries wolf on healthy runs, and how many planted spikes it misses."""

import warnings
from collections import Counter, defaultdict
from statistics import fmean, pstdev

import pytest
import torch

import pystate
from tests.monitor.healthy import SORTS

pytest.importorskip("peft")
PEER = "6 deviations above the last 128"
SEEDS = 101, 102  # The rule was tuned on others.
PLANTED_FACTOR, PLANTED_PERIOD = 30, 100


@pytest.fixture(autouse=True)
def quiet_on_one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
    torch.set_num_threads(before)


def run(sort, seed, steps, plants=False, **options):
    """Returns the alerts, the count of updates, those planted, and those that the peer flags."""
    torch.manual_seed(seed)
    own, series, planted, flagged = SORTS[sort](steps), defaultdict(list), set(), set()
    options = {"out": None, "max_alerts": 10**6, **options}
    with pystate.watch(own.model, own.optimizers, own.scaler, **options) as watching:

        def is_due():
            return plants and watching.step % PLANTED_PERIOD == PLANTED_PERIOD - 2

        def plant(gradient):
            return gradient * PLANTED_FACTOR if is_due() else gradient

        def follow(optimizer, *_):
            planted.update([watching.step] if is_due() else [])
            for key, value in watching.metrics().items():
                if key in ("loss", "grad_norm"):
                    last = series[optimizer, key][-128:]
                    if len(last) >= 64 and value > fmean(last) + 6 * pstdev(last):
                        flagged.add(watching.step)
                    series[optimizer, key].append(value)

        for optimizer in own.optimizers:
            optimizer.register_step_pre_hook(follow)
        for parameter in own.model.parameters() if plants else ():
            if parameter.requires_grad:
                parameter.register_hook(plant)
        for _ in range(steps):
            own.step(watching.check)
    return watching.alerts, watching.step, planted, flagged


def test_false_alerts(benchmark, report_count):
    kinds, updates, theirs = Counter(), 0, 0
    for sort in SORTS:
        for seed in SEEDS[:1] if benchmark.disabled else SEEDS:
            alerts, count, _, flagged = run(sort, seed, 30 if benchmark.disabled else 2500)
            kinds.update(one.kind for one in alerts)
            updates, theirs = updates + count, theirs + len(flagged)
    assert updates > 100
    work, spikes = f"on healthy runs of {len(SORTS)} sorts", kinds.pop("spike", 0)
    report_count(f"watch, false spikes {work}", spikes, updates, updates // 5000, PEER, theirs)
    report_count(f"watch, other alerts {work}", kinds.total(), updates, 0)


def test_missed_spikes(benchmark, report_count):
    """The planted updates are dropped, so that the run between them stays healthy."""
    ours = theirs = count = 0
    for sort in ["mixture of experts"] if benchmark.disabled else SORTS:
        steps = 100 if benchmark.disabled else 1000
        alerts, _, planted, flagged = run(sort, SEEDS[0], steps, plants=True, on_spike="skip")
        ours += len(planted - {one.step for one in alerts if one.kind == "spike"})
        theirs, count = theirs + len(planted - flagged), count + len(planted)
    assert count > ours
    work = f"watch, missed steps whose gradients are {PLANTED_FACTOR} times too large"
    report_count(work, ours, count, None, PEER, theirs)
