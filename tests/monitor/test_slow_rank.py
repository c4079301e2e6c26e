"""A rank that keeps the others waiting is named, with where its time goes."""

import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from pystate import Alert, PartialState, watch
from pystate.monitor._checks.slow_rank import judge
from pystate.monitor._records.alert import Note

USUAL = 0.03


def train(delayed, meets_in=None, excess=1.0):
    """By default rank 1 takes twice as long, which a busy machine cannot hide."""
    state = PartialState()

    def pause(part, usual=0.0):
        time.sleep(usual + excess * USUAL * (state.process_index == 1 and part == delayed))

    def collate(samples):
        pause("loading")
        return torch.randn(8, 4)

    inner = nn.Sequential(
        nn.Linear(4, 4), nn.BatchNorm1d(4) if meets_in == "buffers" else nn.Identity()
    )
    inner.register_forward_hook(lambda *_: pause("computing", USUAL))
    model = DistributedDataParallel(inner.to(state.device))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, optimizer, out=None) as watching, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step, x in enumerate(DataLoader(range(70), collate_fn=collate)):
            pause("logging")
            time.sleep(0.5 * (step == 30 and state.process_index == 0))  # One pause is healthy.
            loss = model(x.to(state.device)).square().mean()
            if meets_in == "a metric":
                dist.all_reduce(loss.detach().clone())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        dist.barrier()
    return [(x.rank, x.message) for x in watching.alerts if x.kind == "slow rank"]


@pytest.mark.parametrize("meets_in", [None, "buffers", "a metric"])
@pytest.mark.parametrize(
    ("delayed", "words"),
    [("loading", "to loading data"), ("computing", "to computing"), ("logging", "between its")],
)
def test_it_is_named_with_its_cause(group, delayed, words, meets_in):
    for ((rank, message),) in group(2).run(train, delayed, meets_in):
        assert (rank, words in message) == (1, True), message


@pytest.mark.two_gpus
def test_on_gpus_events_time_it(group):
    for ((rank, message),) in group(2).run(train, "loading"):
        assert (rank, "to loading data" in message) == (1, True), message


def test_equal_ranks_are_not(two_ranks):
    assert two_ranks.run(train, None) == [[], []]


@pytest.mark.parametrize(("period", "is_timed"), [(None, True), (1, False)])
def test_steps_that_are_all_sampled_are_not_timed(period, is_timed):
    model = nn.Linear(1, 1)
    with watch(model, torch.optim.SGD(model.parameters()), ranges_every=period) as watching:
        assert ("slow rank" in watching.coverage().alerts) == is_timed


def times(ranks, seed):
    """Noisy steps, in the columns of `Activity`."""
    noise = np.random.default_rng(seed).lognormal(0, 0.15, (ranks, 56, 6))
    return noise * [0.1, 0.01, 0.02, 0.01, 0.005, 0]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("ranks", [2, 64])
def test_noise_names_nobody_and_a_loader_that_stalls_now_and_then_is_named(ranks, seed):
    pooled = times(ranks, seed)
    as_posted = lambda: [dict(enumerate(own.tolist())) for own in pooled]  # noqa: E731
    assert judge(64, range(ranks), as_posted()) is None
    pooled[1, ::4, [1, 3, 4]] += 4 * 0.3 * 0.11
    assert judge(64, range(ranks), as_posted()).rank == 1


@pytest.mark.parametrize("seed", range(20))
def test_30_percent_is_enough_and_a_crowded_core_is_only_a_note(seed):
    pooled = times(8, seed) / 10
    pooled[5] *= 1.3
    found = judge(64, range(8), [dict(enumerate(own.tolist())) for own in pooled])
    assert (type(found), found.rank, "to computing" in found.message) == (Alert, 5, True)
    pooled[5, :, 5] = 0.003
    assert type(judge(64, range(8), [dict(enumerate(x.tolist())) for x in pooled])) is Note
