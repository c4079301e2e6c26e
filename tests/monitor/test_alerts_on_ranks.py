"""Alerts on real ranks: all act together, and replicas are compared."""

import warnings
from contextlib import nullcontext
from functools import partial
from itertools import count
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from pystate import PartialState, SpikeError, load_incident, watch
from pystate.kernels._backend import PendingChecksums
from pystate.monitor._checks import replicas
from tests.monitor import stacks, test_spikes
from tests.monitor.test_spikes import regressor
from tests.monitor.test_stacks import each_of


def batch(*args):
    return [tensor.to(stacks.here()) for tensor in test_spikes.batch(*args)]


def wrapped(how):
    model = regressor().to(stacks.here())
    if how == "fsdp":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model)
    return DistributedDataParallel(model)


def train(how, bad_steps=(40,), without=(), is_watched=True, **options):
    """The last rank has the bad rows. Under Join, the first runs out of inputs before that."""
    model, rank = wrapped(how), dist.get_rank()
    optimizer, is_last = (
        torch.optim.AdamW(model.parameters(), 0.01),
        rank == dist.get_world_size() - 1,
    )
    watching = is_watched and watch(model, optimizer, **{"out": None, "tape": True} | options)
    steps = 30 if (how, rank) == ("join", 0) else 50
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with watching or nullcontext(), Join([model]) if how == "join" else nullcontext():
            for number in (one for one in range(steps) if one not in without):
                torch.manual_seed(number)
                x, y = batch(100 * rank + number, [5] if is_last and number in bad_steps else ())
                optimizer.zero_grad()
                functional.mse_loss(model(x), y).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
    with torch.no_grad():
        answer = model.eval()(batch(0)[0]).tolist()
    return answer, watching and watching.alerts, sum("spike:" in str(x.message) for x in caught)


def test_every_rank_gets_the_spike_of_the_one_whose_batch_it_is(group, tmp_path):
    answers, alerts, warned = zip(*group(3).run(partial(train, "ddp", out=tmp_path)), strict=True)
    (alert,) = alerts[0]
    assert (alerts, sum(warned)) == (([alert],) * 3, 1)
    assert (alert.kind, alert.step, alert.rank, alert.rows) == ("spike", 40, 2, [5])
    assert list(tmp_path.iterdir()) == [alert.path]
    assert load_incident(alert.path).replay(regressor()).rows == [5]
    assert answers[0] == group(3).run(partial(train, "ddp", is_watched=False))[0][0]


@pytest.mark.parametrize("how", ["ddp", "fsdp", "join"])
def test_all_ranks_skip_or_raise_together(two_ranks, how):
    skipped = two_ranks.run(partial(train, how, on_spike="skip"))
    without = two_ranks.run(partial(train, how, without=[40], is_watched=False))
    assert [one[0] for one in skipped] == [one[0] for one in without]
    assert [(one.step, one.rank) for one in skipped[1][1]] == [(40, 1)]
    for options in ({"on_spike": "raise"}, {"on_spike": "skip", "max_skips": 2}):
        errors = two_ranks.attempt(partial(train, how, range(40, 50), **options))
        assert [type(one) for one in errors] == [SpikeError] * 2
        assert errors[1].alert.step == 40 + options.get("max_skips", 0)


@each_of([name for name in stacks.STACKS if "deepspeed" not in name])
def test_the_gradient_norm_is_that_of_the_whole_model(group, name):
    def measure():
        PartialState()
        warnings.simplefilter("ignore", UserWarning)
        setup = stacks.STACKS[name]()
        with watch(setup.model, setup.optimizer, out=None, **setup.options) as w, setup.context():
            setup.step(stacks.batch(0, rank=0))
            setup.finish()
            return w.metrics()["loss"], w.metrics()["grad_norm"]

    def measure_alone():
        model = stacks.Model().to(stacks.here())
        (loss := model(*stacks.batch(0, rank=0))).backward()
        return loss.item(), nn.utils.get_total_norm([x.grad for x in model.parameters()]).item()

    ranks = group(4 if "tensor parallel" in name else 2)
    for found, expected in zip(ranks.run(measure), ranks.run(measure_alone), strict=True):
        assert found == pytest.approx(expected, rel=1e-4)


def test_under_join_an_innocent_rank_points_to_the_other(two_ranks):
    first, second = two_ranks.run(partial(train, "join", bad_steps=[25]))
    assert [(one.kind, one.rows) for one in first[1] + second[1]] == [
        ("spike", None),
        ("spike", [5]),
    ]
    assert "on another rank" in first[1][0].message


def drift(cause):
    model, rank = wrapped("ddp"), dist.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with warnings.catch_warnings(), watch(model, optimizer, out=None) as watching:
        warnings.simplefilter("ignore")
        for number in range(20):
            if (number, rank, cause) == (10, 1, "a bit flips"):
                model.module[3].weight.data.view(torch.int32)[0, 0] ^= 1
            if (number, rank, cause) == (10, 1, "another rate"):
                optimizer.param_groups[0]["lr"] /= 2
            x, y = batch(100 * rank + number)
            optimizer.zero_grad()
            called = model.module if cause == "bypassed" else model
            with model.no_sync() if cause == "no_sync" else nullcontext():
                functional.mse_loss(called(x), y).backward()
            if cause == "noise":
                model.module[0].weight.grad += rank
            optimizer.step()
        dist.barrier()  # No rank waits for another's checksums.
    return watching.alerts


@pytest.mark.parametrize(
    ("cause", "step", "first", "words"),
    [
        (
            "a bit flips",
            16,
            "3.weight",
            "on rank 1 from that of the other 2. They last agreed in step 8.",
        ),
        ("another rate", 16, "0.weight", "The ranks' learning rates differ too."),
        ("bypassed", 1, "0.weight", "Call the wrapper and not its .module"),
        ("noise", 1, "0.weight", "although DDP has reduced them. Look for code that changes"),
        ("no_sync", 1, "0.weight", "has called the wrapper, but its backward reduced nothing"),
    ],
)
def test_replicas_that_differ(group, cause, step, first, words):
    for (alert,) in group(3).run(drift, cause):
        assert (alert.kind, alert.step, alert.names[0]) == ("replicas differ", step, first)
        assert (alert.rank, words in alert.message) == (1, True), alert.message


def test_one_bit_tells_two_replicas_apart(two_ranks):
    for (alert,) in two_ranks.run(drift, "a bit flips"):
        assert (alert.kind, alert.step, alert.names) == ("replicas differ", 16, ["3.weight"])


def test_replicas_that_agree(two_ranks):
    assert two_ranks.run(drift, None) == [[]] * 2


def test_a_failed_checksum_neither_ends_the_run_nor_counts_as_measured(group):
    def drift_while_out_of_memory():
        calls = count()

        def start(tensors):
            if next(calls) == 4 and dist.get_rank() == 2:  # That is in step 8.
                raise torch.OutOfMemoryError("no room")
            return PendingChecksums(tensors)

        with mock.patch.object(replicas, "PendingChecksums", start):
            return drift("a bit flips")

    for (alert,) in group(3).run(drift_while_out_of_memory):
        assert (alert.step, alert.rank) == (16, 1)
        assert "They last agreed in step 4." in alert.message
