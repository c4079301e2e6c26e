"""watch under each stack, on real ranks: all raise or skip together, and none waits."""

import warnings
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pystate import NonFiniteError, PartialState, load_incident, watch
from tests.monitor import stacks
from tests.monitor.stacks import FAULTS, STACKS, Model, batch, train
from tests.monitor.test_blame import line_of
from tests.ranks import started


def each_of(names):
    """Those that need DeepSpeed or four ranks are slow. The others run over NCCL too."""
    slow = [name for name in names if "deepspeed" in name or "tensor parallel" in name]
    quick = [name for name in names if name not in slow]
    return pytest.mark.parametrize(
        "name",
        [
            *(name for name in quick if "GPU" not in name),
            *(pytest.param(name, marks=pytest.mark.two_gpus, id=f"{name}, nccl") for name in quick),
            *(pytest.param(name, marks=pytest.mark.slow) for name in slow),
        ],
    )


EACH_STACK = each_of(STACKS)
NUMBERS = range(6)


@pytest.fixture(scope="module")
def deepspeed_ranks():
    """Importing DeepSpeed changes a process, so it gets its own."""
    with started(2) as ranks:
        yield ranks


@pytest.fixture
def ranks_for(group, request):
    def get(name):
        if "deepspeed" not in name:
            return group(4 if "tensor parallel" in name else 2)
        if find_spec("deepspeed") is None:
            pytest.skip("needs DeepSpeed")
        return request.getfixturevalue("deepspeed_ranks")

    return get


@EACH_STACK
@pytest.mark.parametrize("how", ["plain", "tape"])
def test_a_healthy_run_is_bit_identical_and_silent(ranks_for, name, how):
    ranks = ranks_for(name)
    bare, watched = (ranks.run(train, STACKS[name], NUMBERS, None, x) for x in ("bare", how))
    assert [one.fingerprint for one in watched] == [one.fingerprint for one in bare]
    assert [(one.steps, one.incidents, one.warnings) for one in watched] == [
        (6, [], [])
    ] * ranks.size


@EACH_STACK
@pytest.mark.parametrize("how", ["plain", "run", "tape"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_raises_on_all(ranks_for, name, fault, how, tmp_path):
    ranks = ranks_for(name)
    outcomes = ranks.run(partial(train, out=tmp_path), STACKS[name], NUMBERS, fault, how)
    (incident,) = outcomes[0].incidents
    assert [(one.raised_at, one.incidents) for one in outcomes] == [(3, [incident])] * ranks.size
    expected = *FAULTS[fault], line_of(Model, f"# {fault}"), ""
    assert (incident.phase, incident.op, incident.line, incident.module) == expected
    assert (incident.step, incident.rank) == (3, ranks.size // 2)

    model = Model().to(incident.batch[0].dtype)
    again = load_incident(incident.path).replay(model, lambda x: model(*x).backward())
    assert (again.phase, again.op, again.line, again.module) == expected
    assert "other weights" not in str(again)
    again.load_weights(model)
    assert not model.first.weight.equal(Model().to(model.first.weight.dtype).first.weight)


@EACH_STACK
@pytest.mark.parametrize("how", ["plain", "run", "tape"])
@pytest.mark.parametrize("fault", FAULTS)
def test_skip_equals_a_run_without_that_batch_and_one_rank_warns(ranks_for, name, fault, how):
    ranks = ranks_for(name)
    without = ranks.run(train, STACKS[name], [0, 1, 2, 4, 5], None, "bare")
    skipped = ranks.run(partial(train, on_fault="skip"), STACKS[name], NUMBERS, fault, how)
    assert [one.fingerprint for one in skipped] == [one.fingerprint for one in without]
    assert [len(one.incidents) for one in skipped] == [1] * ranks.size
    # Under Join, a rank may have missed updates, so the total comes from whichever ends first.
    fault, total = (text for one in skipped for text in one.warnings)
    assert fault == skipped[0].warnings[0]
    assert total.startswith("watch has dropped 1 of 6 updates")


@EACH_STACK
def test_warn_changes_nothing(ranks_for, name):
    ranks = ranks_for(name)
    bare = ranks.run(train, STACKS[name], NUMBERS, "loss", "bare")
    warned = ranks.run(partial(train, on_fault="warn"), STACKS[name], NUMBERS, "loss")
    assert [one.fingerprint for one in warned] == [one.fingerprint for one in bare]
    assert [one.op for one in warned[0].incidents] == ["aten.div.Tensor"]


@EACH_STACK
def test_an_ordinary_step_adds_one_collective_and_coverage_names_all_ranks(ranks_for, name):
    def count(is_watched):
        PartialState()
        warnings.simplefilter("ignore")
        setup = STACKS[name]()
        options = {"out": None, "ranges_every": 100, **setup.options}
        watching = watch(setup.model, setup.optimizer, **options) if is_watched else None
        with setup.context():
            for number in range(4):
                with torch.profiler.profile(acc_events=True) as profile:
                    setup.step(batch(number, None, setup.dtype, setup.data_rank))
                    setup.finish()
        coverage = watching and watching.coverage()
        watching and watching.close()
        return sum(event.name.startswith("c10d::") for event in profile.events()), coverage

    ranks = ranks_for(name)
    for (bare, _), (watched, coverage) in zip(*(ranks.run(count, x) for x in (0, 1)), strict=True):
        assert watched - bare == 1
        assert (coverage.ranks, coverage.blind_spots) == (list(range(ranks.size)), [])
        assert coverage.loss and coverage.gradients and coverage.optimizer_state  # noqa: PT018


@each_of(["ddp", "zero redundancy", "fsdp1", "deepspeed zero 2", "deepspeed zero 3"])
def test_a_fault_in_one_ranks_part_of_the_state_raises_on_all(ranks_for, name):
    def spoil():
        PartialState()
        warnings.simplefilter("ignore")
        setup = STACKS[name]()
        with watch(setup.model, setup.optimizer, out=None, ranges_every=1):
            for number in range(3):
                setup.step(batch(number, dtype=setup.dtype))
                setup.finish()
                inner = getattr(setup.optimizer, "optim", None) or getattr(
                    setup.optimizer, "optimizer", setup.optimizer
                )
                if dist.get_rank() == 1:
                    next(iter(inner.state.values()))["exp_avg_sq"].view(-1)[0] = torch.inf

    for error in ranks_for(name).attempt(spoil):
        incident = error.incident
        assert (incident.step, incident.rank, incident.phase) == (1, 1, "optimizer")
        assert "exp_avg_sq" in incident.damage[0].name


def uneven(fault, on_fault, is_watched=True):
    """Rank 0 runs out of inputs before rank 1 meets the fault."""
    numbers = range(2 + 4 * PartialState().process_index)
    how = "plain" if is_watched else "bare"
    return train(stacks.ddp_under_join, numbers, fault, how, on_fault=on_fault)


def test_uneven_inputs_under_join(group):
    bare, watched = (group(2).run(uneven, None, "raise", x) for x in (False, True))
    assert [one.fingerprint for one in watched] == [one.fingerprint for one in bare]
    for fault, expected in FAULTS.items():
        for outcome in group(2).run(uneven, fault, "raise"):
            (incident,) = outcome.incidents
            assert (outcome.fingerprint, incident.rank, incident.op) == (None, 1, expected[1])
    first, second = group(2).run(uneven, "gradient", "skip")
    assert first.fingerprint == second.fingerprint > 0
    assert first.incidents == second.incidents != []


@pytest.mark.parametrize("has_scaler", [False, True])
def test_one_rank_calls_the_model_by_itself(group, has_scaler):
    def probe():
        PartialState()
        setup, scaler = stacks.ddp(), torch.amp.GradScaler("cpu", 2.0**19, enabled=has_scaler)
        with watch(setup.model, setup.optimizer, scaler, out=None) as watching:
            for number in range(8):
                with torch.autocast("cpu", torch.float16, has_scaler):
                    scaler.scale(setup.model(*batch(number)) * 100).backward()
                scaler.step(setup.optimizer)
                scaler.update()
                setup.optimizer.zero_grad()
                for _ in range(2 if dist.get_rank() == 0 else 0):
                    inner = setup.model.module
                    torch.autograd.grad(inner(*batch(0)), inner.up.weight)
                dist.barrier()
        return watching.faults, watching.step < 8

    assert group(2).run(probe) == [(0, has_scaler)] * 2


def test_a_scaler_that_skips_for_ever_raises_on_all(group):
    def scaled():
        PartialState()
        setup, scaler = stacks.ddp(), torch.amp.GradScaler("cpu", 4.0)
        with watch(setup.model, setup.optimizer, scaler, out=None):
            for number in range(8):
                fault = "gradient" if dist.get_rank() else None
                scaler.scale(setup.model(*batch(number, fault))).backward()
                scaler.step(setup.optimizer)
                scaler.update()
                setup.optimizer.zero_grad()

    for error in group(2).attempt(scaled):
        assert (error.incident.rank, error.incident.op) == (1, "aten.sqrt.default")


@pytest.mark.parametrize("name", ["own all-reduce", "fsdp1", "fsdp2"])
def test_a_replay_that_raises_on_one_rank_amid_collectives(name, tmp_path):
    def flaky():
        PartialState()
        warnings.simplefilter("ignore")
        setup, calls = STACKS[name](), []

        def fail_the_second_time(*_):
            calls.append(None)
            assert len(calls) < 2 or dist.get_rank() == 0, "flaky"

        setup.model.up.register_forward_hook(fail_the_second_time)
        options = {"on_fault": "skip" if "fsdp" in name else "raise", **setup.options}
        with watch(setup.model, setup.optimizer, out=tmp_path, **options) as w:
            w.run(setup.step, batch(0, "gradient" if dist.get_rank() else None))
            setup.finish()

    with started(2) as ranks:
        for error in ranks.attempt(flaky, seconds=40):
            assert isinstance(error, NonFiniteError)
            assert (error.incident.verdict, error.incident.rank) == ("failed", 1)
            assert "flaky" in error.incident.explanation
            assert ("cannot go on" in str(error)) == ("fsdp" in name)
            assert load_incident(error.incident.path).rank == 1


def test_skip_raises_once_a_fault_has_reached_the_state_of_a_communication_hook():
    def with_power_sgd():
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

        setup = stacks.ddp()
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        setup.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return setup

    run = partial(train, with_power_sgd, NUMBERS, "gradient", on_fault="skip")
    with started(2) as ranks:
        for outcome in ranks.run(run, seconds=60):
            assert (outcome.raised_at, "PowerSGDState" in str(outcome.incidents[0])) == (3, True)


def test_hybrid_sharding_has_the_whole_grid_of_ranks(group):
    def look():
        PartialState()
        setup = stacks.fsdp1_hybrid()
        with watch(setup.model, setup.optimizer, out=None) as watching:
            setup.step(batch(0))
            norm = setup.model.clip_grad_norm_(1e9).item()
            setup.finish()
            return watching.coverage().ranks, watching.metrics()["grad_norm"] / norm

    assert group(4).run(look) == [([0, 1, 2, 3], pytest.approx(1))] * 4


@pytest.mark.parametrize(("given", "count"), [(None, 1), ("alone", 0)])
def test_ranks_that_no_wrapper_shows_are_warned_of_once(group, given, count):
    outcomes = group(2).run(partial(train, group=given), stacks.own_all_reduce, NUMBERS)
    warned = [text for one in outcomes for text in one.warnings]
    assert ["Pass group=" in text for text in warned] == [True] * count


def test_pipeline_stages_agree_among_their_own_ranks_and_the_others_need_not_watch():
    def stage():
        PartialState()
        names = "pp", "replicas", "shards"
        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=names)
        if mesh["pp"].get_local_rank() == 0:
            return None
        make = partial(stacks.fsdp2, mesh["replicas", "shards"])
        (incident,) = train(make, NUMBERS, "loss").incidents
        return incident.rank, incident.op

    with started(8) as ranks:
        assert ranks.run(stage, seconds=120) == [None] * 4 + [(7, "aten.div.Tensor")] * 4


@pytest.mark.slow
def test_deepspeed_in_fp16_skips_an_overflow_until_its_scale_is_lowest(ranks_for):
    def in_fp16(stage, is_hopeless, how):
        scaling = {
            "enabled": True,
            "initial_scale_power": 2 if is_hopeless else 22,
            "hysteresis": 1,
        }
        make = partial(stacks.deepspeed, stage, None, fp16=scaling)
        return train(make, [3] * 12, "gradient" if is_hopeless else None, how)

    ranks = ranks_for("deepspeed")
    for stage in (1, 2, 3):
        bare, watched = (ranks.run(in_fp16, stage, False, how) for how in ("bare", "plain"))
        assert [one.fingerprint for one in watched] == [one.fingerprint for one in bare]
        assert 0 < watched[0].steps == watched[1].steps < 12
        for outcome in ranks.run(in_fp16, stage, True, "plain"):
            assert [(one.rank, one.op) for one in outcome.incidents] == [(1, "aten.sqrt.default")]


@pytest.mark.slow
def test_deepspeed_that_is_set_up_after_the_watch_and_accumulates(ranks_for):
    def late():
        PartialState()
        warnings.simplefilter("ignore")
        model = Model()
        optimizer = stacks.adam(model)
        with watch(model, optimizer, out=None):
            config = stacks.deepspeed_config(2, gradient_accumulation_steps=2)
            engine, *_ = stacks.import_deepspeed().initialize(
                model=model, optimizer=optimizer, config=config
            )
            for number in range(6):
                fault = "gradient" if (number, dist.get_rank()) == (4, 1) else None
                engine.backward(engine(*batch(number, fault, torch.bfloat16)))
                engine.step()

    for error in ranks_for("deepspeed").attempt(late):
        incident = error.incident
        assert (incident.step, incident.rank, incident.op) == (2, 1, "aten.sqrt.default")


def test_damage_that_no_poll_has_foreseen_raises_on_all_a_step_later(group):
    def spoil_a_mask():
        PartialState()
        model = nn.Linear(4, 4)
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        optimizer, number = torch.optim.SGD(model.parameters()), 0

        def spoil(*_):
            model.mask[0] += torch.nan if (number, dist.get_rank()) == (2, 1) else 0

        model.register_forward_hook(spoil)
        with watch(model, optimizer, out=None, group="world", ranges_every=100):
            for number in range(5):  # noqa: B007
                model(torch.ones(4)).sum().backward()
                optimizer.step()

    for error in group(2).attempt(spoil_a_mask):
        assert (error.incident.step, error.incident.damage[0]) == (2, ("buffer", "mask"))


def test_a_climb_that_all_ranks_see_is_warned_of_by_one(group):
    def climb():
        PartialState()
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4)))
        optimizer = torch.optim.SGD(model.parameters(), 0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with watch(model, optimizer, out=None, ranges_every=1):
                for power in range(36):
                    model(torch.full([4], 10.0**power)).tanh().sum().backward()
                    optimizer.step()
        return sum("has climbed" in str(one.message) for one in caught)

    assert sorted(group(2).run(climb)) == [0, 1]
