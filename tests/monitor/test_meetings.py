"""A watch waits for other ranks only where the program makes them all meet."""

import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from pystate import NonFiniteError, PartialState, watch
from tests.monitor import stacks
from tests.monitor.test_spikes import batch


def wrapped(how):
    torch.manual_seed(0)
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)
    model = nn.Sequential(*layers).to(stacks.here())
    if how == "fsdp":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model)
    return DistributedDataParallel(model, find_unused_parameters=how == "ddp, finding unused")


def loss_of(model, number, bad_rows=(), factor=1):
    x, y = (one.to(stacks.here()) for one in batch(100 * dist.get_rank() + number, bad_rows))
    return (model(x * factor) - y).square().mean()


def train(how, oddity, is_watched, **options):
    """Rank 1 does the odd thing in step 5. Every step ends with a collective of the program's."""
    PartialState()
    model, is_odd = wrapped(how), dist.get_rank() == 1
    optimizer, watching = torch.optim.SGD(model.parameters(), 0.01), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(12):
            now = oddity if is_odd and number == 5 else None
            begins_at = {"does not watch": -1, "watches late": 5}.get(oddity, 0) if is_odd else 0
            if is_watched and number == begins_at:
                watching = watch(model, optimizer, out=None, **options)
            if watching and now == "closes early":
                watching.close()
            optimizer.zero_grad()
            loss = loss_of(model, number)
            if now == "has a loss of its weights":
                loss = sum(0 * weight.sum() for weight in model.parameters())
            if watching and now == "closes in mid-step":
                watching.close()
            loss.backward()
            if now != "drops a step":
                optimizer.step()
            for _ in range(3 if now == "trains alone" else 0):
                loss_of(model.module, number).backward()
                optimizer.step()
            dist.all_reduce(torch.ones(3, device=stacks.here()))
        watching and watching.close()
    said = [str(one.message) for one in caught if "watch:" in str(one.message)]
    return loss_of(model, 99).item(), said


LOSES_TOUCH = ["does not watch", "watches late", "closes early", "closes in mid-step"]
ODD_JOBS = [
    *((how, oddity) for how in ("ddp", "fsdp") for oddity in ["drops a step", *LOSES_TOUCH]),
    ("ddp", "trains alone"),
    ("ddp", "has a loss of its weights"),
    ("ddp, finding unused", "has a loss of its weights"),
]


@pytest.mark.parametrize(("how", "oddity"), ODD_JOBS)
def test_a_job_that_runs_bare_runs_watched(two_ranks, how, oddity):
    bare, watched = (two_ranks.run(train, how, oddity, x) for x in (False, True))
    assert [one[0] for one in watched] == [one[0] for one in bare]
    said = [text for _, texts in watched for text in texts]
    assert {"Not every rank" in text for text in said} == (
        {True} if oddity in LOSES_TOUCH else set()
    )
    assert all(len(texts) <= 1 for _, texts in watched)


@pytest.mark.parametrize("oddity", LOSES_TOUCH)
def test_ranks_that_skip_together_also_do_without_one(two_ranks, oddity):
    bare = two_ranks.run(train, "ddp", oddity, False)
    watched = two_ranks.run(partial(train, on_fault="skip"), "ddp", oddity, True)
    assert [one[0] for one in watched] == [one[0] for one in bare]


@pytest.mark.parametrize("clears_first", [True, False])
def test_all_stop_although_the_rank_with_the_nan_drops_its_step(two_ranks, clears_first):
    def guard():
        PartialState()
        warnings.simplefilter("ignore")
        model = wrapped("ddp")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with mock.patch("pystate.monitor._review._PATIENCE", 2), watch(model, optimizer, out=None):
            for number in range(9):
                optimizer.zero_grad() if clears_first else None
                loss = loss_of(
                    model, number, factor=torch.nan if (number, dist.get_rank()) == (5, 1) else 1
                )
                None if clears_first else optimizer.zero_grad()
                loss.backward()
                if loss.isfinite():
                    try:
                        optimizer.step()
                    finally:
                        assert all(weight.isfinite().all() for weight in model.parameters())

    errors = two_ranks.attempt(guard)
    assert [(type(one), one.incident.step) for one in errors] == [(NonFiniteError, 5)] * 2
    if clears_first:
        assert [(one.incident.rank, one.incident.phase) for one in errors] == [(1, "input")] * 2


def test_a_gradient_that_one_rank_spoils_after_backward_stops_all_in_the_next_step(two_ranks):
    def spoil():
        PartialState()
        warnings.simplefilter("ignore")
        model = wrapped("ddp")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        try:
            with watch(model, optimizer, out=None):
                for number in range(9):
                    optimizer.zero_grad()
                    loss_of(model, number).backward()
                    if (number, dist.get_rank()) == (5, 1):
                        model.module[0].weight.grad[0] = torch.nan
                    optimizer.step()
        except NonFiniteError as error:
            is_finite = all(weight.isfinite().all() for weight in model.parameters())
            return number, error.incident.step, error.incident.rank, is_finite

    assert two_ranks.run(spoil) == [(6, 5, 1, True)] * 2


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
@pytest.mark.parametrize("drops", [False, True])
def test_a_spike_makes_no_rank_wait(two_ranks, how, drops, tmp_path):
    def spike():
        PartialState()
        warnings.simplefilter("ignore")
        model, is_odd = wrapped(how), dist.get_rank() == 1
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with watch(model, optimizer, out=tmp_path) as watching:
            for number in range(45):
                optimizer.zero_grad()
                watching.check(
                    loss_of(model, number, [5] if is_odd and number == 40 else ())
                ).backward()
                if is_odd and number == 40:
                    dist.barrier()  # This rank updates only after the other has.
                if not (drops and is_odd and number == 40):
                    optimizer.step()
                if not is_odd and number == 40:
                    dist.barrier()
        return [(one.step, one.rank, one.rows) for one in watching.alerts if one.kind == "spike"]

    expected = [[(40, 1, None)], []] if drops else [[(40, 1, [5])]] * 2
    assert two_ranks.run(spike) == expected


@pytest.mark.parametrize("closes_first", [False, True])
def test_join_is_patched_only_while_it_may_get_a_poll(group, closes_first):
    def uneven():
        PartialState()
        warnings.simplefilter("ignore")
        model, before = wrapped("ddp"), Join._get_num_nonjoined_procs
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        contexts = [Join([model]), watch(model, optimizer, out=None)]
        outer, inner = contexts if closes_first else contexts[::-1]
        with outer, inner:
            for number in range(3 + 4 * dist.get_rank()):
                loss_of(model, number).backward()
                optimizer.step()
        return Join._get_num_nonjoined_procs is before

    assert group(2).run(uneven) == [True] * 2
