"""A watch waits for other ranks only where the program makes them all meet."""

import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from pystate import NonFiniteError, PartialState, watch
from pystate._common.distributed import local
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


@pytest.mark.parametrize("clears_first", [True, False, "at once", "and reduces"])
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
                if clears_first in ("at once", "and reduces"):
                    optimizer.zero_grad()
                if clears_first == "and reduces":
                    dist.all_reduce(loss.detach())

    errors = two_ranks.attempt(guard)
    assert [(type(one), one.incident.step) for one in errors] == [(NonFiniteError, 5)] * 2
    if clears_first:  # Otherwise rank 1 is in its next backward before it can know of the drop.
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


def steps(count, model, optimizer):
    for number in range(count):
        optimizer.zero_grad()
        loss_of(model, number).backward()
        optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def train_alone_after_closing(watch, **options):
    optimizer = sgd(model := wrapped("ddp"))
    with watch(model, optimizer, **options):
        steps(3, model, optimizer)
    steps(2 * dist.get_rank(), model.module, optimizer)
    return model


def join_without_inputs_after_closing(watch):
    optimizer = sgd(model := wrapped("ddp"))
    with watch(model, optimizer):
        steps(3, model, optimizer)
    with model.join():
        steps(2 * dist.get_rank(), model, optimizer)
    return model


def join_two_models(watch, fewest=2):
    first, second = wrapped("ddp"), wrapped("ddp")
    optimizers = sgd(first), sgd(second)
    with watch(first, optimizers[0]), watch(second, optimizers[1]), Join([first, second]):
        for _ in range(fewest + 2 * dist.get_rank()):
            steps(1, first, optimizers[0])
            steps(1, second, optimizers[1])
    return first


def local_sgd_of_uneven_length(watch):
    model = DistributedDataParallel(nn.Linear(8, 1).to(stacks.here()))
    state = local_sgd.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=3)
    model.register_comm_hook(state, local_sgd.post_localSGD_hook)
    with watch(model, optimizer := sgd(model)):
        steps(5 + 3 * dist.get_rank(), model, optimizer)
    return model


def accumulate_unevenly(watch, version):
    from torch.distributed import fsdp

    model = nn.Linear(8, 1).to(stacks.here())
    if version == 1:
        strategy = fsdp.ShardingStrategy.SHARD_GRAD_OP
        model = fsdp.FullyShardedDataParallel(model, None, strategy, device_id=stacks.here())
    else:
        fsdp.fully_shard(model)
    with watch(model, optimizer := sgd(model)):
        for _ in range(4):
            for is_last in [False] * (1 + dist.get_rank()) + [True]:
                if version == 2:
                    model.set_requires_gradient_sync(is_last)
                    model.set_reshard_after_backward(is_last)
                with nullcontext() if is_last or version == 2 else model.no_sync():
                    loss_of(model, 0).backward()
            optimizer.step()
    return model


PROGRAMS = {
    "skips, then trains alone": partial(train_alone_after_closing, on_fault="skip"),
    "has a group, then trains alone": partial(train_alone_after_closing, group="world"),
    "closes, then joins": join_without_inputs_after_closing,
    "joins two models": join_two_models,
    "joins two models, without inputs": partial(join_two_models, fewest=0),
    "local SGD": local_sgd_of_uneven_length,
    "FSDP1 accumulates": partial(accumulate_unevenly, version=1),
    "FSDP2 accumulates": partial(accumulate_unevenly, version=2),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_rank_waits_where_the_program_does_not_meet(two_ranks, name):
    def run(is_watched):
        PartialState()
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        model = PROGRAMS[name](
            partial(watch, out=None) if is_watched else lambda *_, **__: nullcontext()
        )
        dist.all_reduce(total := torch.ones(3, device=stacks.here()))
        return total.tolist(), [local(weight).tolist() for weight in model.parameters()]

    assert two_ranks.run(run, True) == two_ranks.run(run, False)


def test_a_batch_that_fsdp_has_only_accumulated_is_blamed_on_its_rank(two_ranks):
    def accumulate():
        PartialState()
        model = wrapped("fsdp")
        with watch(model, optimizer := sgd(model), out=None):
            for number in range(9):
                model.set_requires_gradient_sync(number % 3 == 2)
                factor = torch.nan if (number, dist.get_rank()) == (6, 1) else 1
                loss_of(model, number, factor=factor).backward()
                if number % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad()

    incidents = [error.incident for error in two_ranks.attempt(accumulate)]
    assert [(one.step, one.rank, one.phase) for one in incidents] == [(2, 1, "input")] * 2


def test_replicas_that_differ_for_a_dropped_step_are_said_to(two_ranks):
    def drop():
        PartialState()
        warnings.simplefilter("ignore")
        with watch(model := wrapped("ddp"), optimizer := sgd(model), out=None) as watching:
            for number in range(16):
                optimizer.zero_grad()
                loss_of(model, number).backward()
                if (number, dist.get_rank()) != (5, 1):
                    optimizer.step()
        return ["different numbers of updates" in alert.message for alert in watching.alerts]

    assert two_ranks.run(drop) == [[True]] * 2
