"""watch under DDP and FSDP2, on real ranks."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pystate import DebugUnderflowOverflow, NonFiniteError, PartialState, load_incident, watch
from tests.monitor.cases import BY_NAME, Block, Net, backward

WRAPPINGS = ["ddp", "ddp around the watched model", "fsdp"]


def wrap(model, how):
    """The model to call, and the one to watch."""
    PartialState()
    if how == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model.block)
        return fully_shard(model), model
    wrapper = DistributedDataParallel(model)
    return wrapper, wrapper if how == "ddp" else model


def train(name, how, run, out, on_fault):
    """Rank 1 gets the bad batch in the second of four steps."""
    case, rank = BY_NAME[name], PartialState().process_index
    model, watched = wrap(case.build(), how)
    optimizer, step = torch.optim.SGD(model.parameters(), 1e-4), backward(model)
    with warnings.catch_warnings(), watch(watched, optimizer, out=out, on_fault=on_fault) as w:
        warnings.simplefilter("ignore", RuntimeWarning)
        for number in range(4):
            batch = case.batch if (number, rank) == (1, 1) else torch.rand(3, 4) + 1
            w.run(step, batch) if run else step(batch)
            try:
                optimizer.step()
            except NonFiniteError:
                return number, w.incidents
            optimizer.zero_grad()
    weight = model.state_dict().popitem()[1]
    return (weight.full_tensor() if how == "fsdp" else weight).tolist(), w.incidents


@pytest.mark.parametrize("run", [True, False])
@pytest.mark.parametrize("name", ["log_in_the_other_branch", "fp8_row_over_zero"])
@pytest.mark.parametrize("how", WRAPPINGS)
def test_every_rank_raises_the_incident_of_the_one_where_it_arose(group, tmp_path, how, name, run):
    case, results = BY_NAME[name], group(3).run(train, name, how, run, tmp_path, "raise")
    number, (incident,) = results[0]
    assert results == [(1, [incident])] * 3
    assert (number, incident.rank, incident.phase, incident.line) == (1, 1, case.phase, case.line)
    assert list(tmp_path.iterdir()) == [incident.path]

    model = case.build()
    again = load_incident(incident.path).replay(model, backward(model))
    assert (again.phase, again.line, again.module) == (case.phase, case.line, "block")


@pytest.mark.parametrize("run", [True, False])
@pytest.mark.parametrize("how", WRAPPINGS)
def test_every_rank_skips_and_training_goes_on(group, how, run):
    results = group(2).run(train, "fp8_row_over_zero", how, run, None, "skip")
    weights, incidents = results[0]
    assert results[1] == results[0]
    assert torch.tensor(weights).isfinite().all()
    assert [(one.step, one.rank) for one in incidents] == [(1, 1)]


def test_a_nan_loss_with_finite_gradients_on_one_rank(group):
    def no_tokens():
        model, _ = wrap(nn.Linear(4, 4), "ddp")
        labels = torch.tensor([-100 if PartialState().is_last_process else 0])
        optimizer = torch.optim.SGD(model.parameters())
        step = backward(lambda x: nn.functional.cross_entropy(model(x), labels))
        with watch(model, optimizer, out=None) as watching:
            watching.run(step, torch.ones(1, 4))
            optimizer.step()

    for error in group(2).attempt(no_tokens):
        assert (error.incident.rank, error.incident.op) == (1, "aten.nll_loss_forward.default")


def test_an_optimizer_fault_in_one_shard_reaches_every_rank(group):
    def sharded():
        model, _ = wrap(Net(nn.Embedding(4, 4)).half(), "fsdp")
        optimizer = torch.optim.Adam(model.parameters())
        with watch(model, optimizer, out=None):
            for _ in range(2):  # The other rank hears of it in the next step's poll.
                (model(torch.tensor([0, 1])) * 100).backward()
                optimizer.step()

    for error in group(2).attempt(sharded):
        assert (error.incident.rank, error.incident.op) == (1, "aten.addcdiv_.default")


@pytest.mark.parametrize("how", ["ddp", "fsdp", None])
@pytest.mark.parametrize("on_fault", ["raise", "skip"])
def test_only_skipping_adds_a_collective_to_the_update(group, how, on_fault):
    extra = how is not None and on_fault == "skip"

    def count():
        model = Net(nn.Linear(4, 4))
        model = wrap(model, how)[0] if how else model
        optimizer = torch.optim.Adam(model.parameters())
        with watch(model, optimizer, out=None, on_fault=on_fault):
            for _ in range(4):
                model(torch.ones(2, 4)).backward()
                with torch.profiler.profile(acc_events=True) as profile:
                    optimizer.step()
        return [event.name for event in profile.events() if event.name.startswith("c10d::")]

    assert group(2).run(count) == [["c10d::allreduce_"] * extra] * 2


def test_debug_underflow_overflow_on_a_sharded_model(group):
    def abort():
        case = BY_NAME["fp8_row_over_zero"]
        model, _ = wrap(case.build(), "fsdp")
        with DebugUnderflowOverflow(model):
            model(case.batch + 1).backward()
            model(case.batch)

    assert all("inf/nan detected" in str(error) for error in group(2).attempt(abort))


def root_of_a_view(self, x):
    return self.head(self.fc(x).sqrt())


@pytest.mark.parametrize("inside", [True, False])
def test_a_replay_fits_outputs_that_ddp_has_copied(group, inside):
    """With find_unused_parameters it copies them, so that a view, as of a 3-D Linear, is none."""

    def train():
        PartialState()
        model = Block(root_of_a_view, head=nn.Linear(4, 2))
        wrapper = DistributedDataParallel(model, find_unused_parameters=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with watch(model, optimizer, out=None):
            output = wrapper(torch.full((2, 3, 4), 0.0 if inside else 1.0))
            (output.sum() if inside else (output * 0).log().sum()).backward()
            optimizer.step()

    expected = ("found", "aten.sqrt.default") if inside else ("outside", None)
    for error in group(3).attempt(train):
        assert (error.incident.verdict, error.incident.op) == expected


@pytest.mark.parametrize("wrapped_at", [0, 2])
def test_ddp_that_is_made_after_the_watch_and_a_fault_in_an_ordinary_step(group, wrapped_at):
    def train():
        case, is_last = BY_NAME["fp8_row_over_zero"], PartialState().is_last_process
        call = model = case.build()
        optimizer = torch.optim.SGD(model.parameters(), 0)
        with watch(model, optimizer, out=None, ranges_every=100):
            for step in range(5):
                call = DistributedDataParallel(model) if step == wrapped_at else call
                call(case.batch + (step < 4 or not is_last)).backward()
                optimizer.step()

    for error in group(2).attempt(train):
        assert (error.incident.step, error.incident.rank, error.incident.op) == (
            4,
            1,
            "aten.div.Tensor",
        )
