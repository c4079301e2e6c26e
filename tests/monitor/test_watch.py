"""Watching changes nothing, and acts as it was told to."""

import copy
import gc
import pickle
import random
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pystate import NonFiniteError, watch
from pystate.kernels._log import ScanLog
from tests.helpers import cuda_synchronisations, default_type
from tests.monitor.cases import BY_NAME, INF, Block, Net, backward, half, same

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.usefixtures("default_device"),
]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 8), nn.Linear(8, 7)
        self.head.weight = self.embedding.weight
        self.shared = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(0.3))
        self.norm, self.softmax = nn.BatchNorm1d(5), nn.Softmax(-1)
        self.attention = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.register_buffer("mask", torch.tensor([0] * 6 + [-INF]))
        self.register_buffer("lowest", torch.tensor(INF))

    def forward(self, ids, gain=1.0):
        h = self.shared(self.embedding(ids) * gain * (1 + random.random() + np.random.rand()))
        h = checkpoint(self.shared, self.norm(h), use_reentrant=False)
        logits = self.head(self.attention(h)) + self.mask
        self.lowest = self.lowest.minimum(h.detach().min())
        return {"logits": logits, "loss": self.softmax(logits)[..., 0].mean()}


def state_of(model, optimizer):
    draws = torch.rand(1), random.random(), np.random.rand()
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], draws])


def train(how, *, precision=None, poisoned=(), dropped=(), **options):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model, evaluations = Awkward(), []
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(default_type(), 2.0**24, enabled=precision == torch.float16)
    watching = how and watch(model, optimizer, scaler, **options)

    def step(ids, gain):
        with torch.autocast(default_type(), precision, enabled=precision is not None):
            loss = model(ids, gain=gain)["loss"]
        scaler.scale(loss).backward()
        return loss

    for number in range(12):
        before = copy.deepcopy(model.state_dict())
        for part in range(2):
            batch = torch.randint(7, (4, 5)), 1e38 if (number, part) in poisoned else 1.0
            watching.run(step, *batch) if how == "run" else step(*batch)
        if number in dropped:
            model.load_state_dict(before)
        else:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        with torch.no_grad():
            evaluations.append(model.eval()(batch[0])["loss"])
        model.train()
    if watching:
        watching.close()
    return [state_of(model, optimizer), evaluations, scaler.get_scale()], watching


@pytest.mark.parametrize("precision", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", ["run", "unchanged"])
def test_a_healthy_run_is_silent_and_bit_identical(how, precision, tmp_path):
    result, watching = train(how, precision=precision)
    same(result, train(None, precision=precision)[0])
    assert (watching.faults, list(tmp_path.iterdir())) == (0, [])
    assert (0 < watching.step < 12) if precision == torch.float16 else (watching.step == 12)


@pytest.mark.parametrize("how", ["run", "unchanged"])
def test_skip_equals_not_taking_that_step(how):
    with pytest.warns(RuntimeWarning) as caught:
        result, watching = train(how, poisoned=[(3, 1)], on_fault="skip")
    assert str(caught[0].message).startswith("The update was dropped. Step 3: overflow")
    assert str(caught[1].message).startswith("watch has dropped 1 of 12 updates")
    same(result, train(None, poisoned=[(3, 1)], dropped=[3])[0])
    assert [incident.step for incident in watching.incidents] == [3]


@pytest.mark.parametrize("how", ["run", "unchanged"])
def test_warn_and_its_replays_change_nothing_and_incidents_are_capped(how, tmp_path):
    with pytest.warns(RuntimeWarning) as caught:
        result, watching = train(how, poisoned=[(3, 0)], on_fault="warn", max_incidents=2)
    same(result, train(None, poisoned=[(3, 0)])[0])
    assert (watching.faults, len(watching.incidents), len(caught)) == (9, 2, 5)
    assert len(list((tmp_path / "incidents").glob("step-*"))) == 2


def test_raise_comes_before_the_update_and_leaves_all_as_it_was():
    case = BY_NAME["overflow_into_batch_norm"]
    model = nn.Sequential(nn.Embedding(2, 4, max_norm=0.5).half(), case.build())
    optimizer = torch.optim.Adam(model.parameters())
    watching = watch(model, optimizer)

    def step():
        model[0].weight.data.mul_(2)
        model[1](model[0](torch.tensor([0, 1])) + 300).backward()

    watching.run(step)
    gradients = [parameter.grad for parameter in model.parameters()]
    before = copy.deepcopy([model.state_dict(), gradients, torch.get_rng_state()])
    with pytest.raises(NonFiniteError) as caught:
        optimizer.step()
    same([model.state_dict(), gradients, torch.get_rng_state()], before)
    assert all(p.grad is grad for p, grad in zip(model.parameters(), gradients, strict=True))
    assert not optimizer.state
    assert pickle.loads(pickle.dumps(caught.value)).incident == caught.value.incident


def test_the_replay_leaves_a_module_outside_the_model_as_it_was():
    model, critic = nn.Linear(4, 4), nn.BatchNorm1d(4)
    optimizer = torch.optim.SGD(model.parameters())

    def step(batch):
        critic((model(batch) * 0).sqrt() + batch).square().mean().backward()

    with watch(model, optimizer, out=None) as watching:
        watching.run(step, torch.randn(3, 4))
        before = copy.deepcopy([critic.state_dict(), critic.weight.grad])
        with pytest.raises(NonFiniteError, match="sqrt"):
            optimizer.step()
    same([critic.state_dict(), critic.weight.grad], before)


def test_a_fault_in_the_optimizer_raises_under_skip_too():
    model = Net(nn.Embedding(5, 4)).half()
    optimizer = torch.optim.Adam(model.parameters())
    watch(model, optimizer, on_fault="skip")
    model(torch.tensor([0])).backward()
    with pytest.raises(NonFiniteError, match=r"updating block\.weight"):
        optimizer.step()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_closures(kind):
    case = BY_NAME["distance_of_equal_rows"]
    model = case.build()
    optimizer, before = kind(model.parameters()), model.block.fc.weight.clone()
    watch(model, optimizer)
    with pytest.raises(NonFiniteError, match=r"backward of aten\.sqrt"):
        optimizer.step(lambda: optimizer.zero_grad() or backward(model)(case.batch))
    same(model.block.fc.weight, before)


def test_a_step_function_may_step_the_optimizer_itself():
    case = BY_NAME["log_in_the_other_branch"]
    model = case.build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def step(batch):
        optimizer.zero_grad()
        loss = backward(model)(batch)
        optimizer.step()
        return loss

    with watch(model, optimizer) as watching:
        watching.run(step, case.batch + 1)
        with pytest.raises(NonFiniteError, match=r"Step 1: 0/0 in the backward of aten\.log2"):
            watching.run(step, case.batch)


def test_a_reused_batch_buffer_is_replayed_as_it_was():
    case = BY_NAME["linear_overflows"]
    model, batch = case.build(), case.batch.clone()
    watching = watch(model, torch.optim.SGD(model.parameters()))
    watching.run(backward(model), batch)
    batch.zero_()
    with pytest.raises(NonFiniteError, match=r"overflow in aten\.mm"):
        watching.close()


def test_a_buffer_may_be_reset_to_inf_and_an_output_may_be_masked():
    def forward(self, x):
        self.lowest.fill_(INF if x.sum() else 0)
        return self.fc(x).masked_fill(x > 0, -INF)

    model = Block(forward)
    model.register_buffer("lowest", torch.zeros(1))
    with watch(model) as watching:
        for value in (0.0, 1.0, 1.0):
            model(torch.full((2, 4), value))
    assert (watching.step, watching.faults) == (3, 0)


def test_the_history_is_bounded_and_holds_each_modules_ranges():
    model = nn.Sequential(Block(None, gain=2).fc, nn.ReLU(inplace=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with watch(model, optimizer, history=3, ranges_every=1) as watching:
        for step in range(5):
            (model(torch.full((2, 3, 4), step + 1.0)).sum() * 7).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [(one.step, one.outputs["0"].max_finite) for one in watching.history] == [
        *((2, 6), (3, 8), (4, 10))
    ]
    assert watching.history[-1].gradients["0"] == (7, 7, 0, torch.float32)


@pytest.mark.cpu_only
def test_a_sampled_step_reads_twice_and_makes_no_copy_of_a_weight(cpu_as_gpu, monkeypatch):
    model = Awkward()
    optimizer, reads = torch.optim.Adam(model.parameters()), []
    with watch(model, optimizer):
        real = ScanLog._fetch
        monkeypatch.setattr(ScanLog, "_fetch", lambda *args: reads.append(1) or real(*args))
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
            for _ in range(3):
                model(torch.randint(7, (4, 5)))["loss"].backward()
            optimizer.step()
        assert len(reads) == 2
    assert [7, 8] not in [e.input_shapes[0] for e in profile.events() if e.name == "aten::clone"]


@pytest.mark.gpu
def test_a_sampled_step_waits_twice_and_an_ordinary_one_once():
    model, batch = Net(nn.BatchNorm1d(4)).cuda(), torch.randn(3, 4, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with watch(model, optimizer, ranges_every=100) as watching:
        for expected in (2, 1, 1):
            with cuda_synchronisations() as waits:
                watching.run(backward(model), batch)
                optimizer.step()
            assert len(waits) == expected


def test_it_keeps_no_activation_alive():
    model, seen = Net(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), []
    for module in model.modules():
        module.register_forward_hook(lambda _, __, output: seen.append(weakref.ref(output)))
    with watch(model, torch.optim.SGD(model.parameters())):
        gc.disable()
        try:
            model(torch.ones(2, 4)).backward()
            model(torch.ones(2, 4))
            assert [reference() for reference in seen] == [None] * 8
        finally:
            gc.enable()


@pytest.mark.parametrize("stepping", [True, False])
def test_memory_is_flat(monkeypatch, stepping):
    monkeypatch.setattr("pystate.monitor._records.scans.MAX_UNREAD_SCANS", 50)
    model = Net(nn.Linear(4, 4))
    optimizer, sizes = torch.optim.Adam(model.parameters()), []
    with watch(model, optimizer):
        tracemalloc.start()
        for _ in range(4):
            for _ in range(200):
                loss = model(torch.ones(2, 4))
                if stepping:
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    # A leak shows in both spans. Another thread, or a rare search for holders, may allocate in one.
    assert min(sizes[2] - sizes[1], sizes[3] - sizes[2]) < 20_000


def global_hooks():
    return [dict(hooks) for name, hooks in vars(nn.modules.module).items() if "_global_f" in name]


def test_it_lives_as_long_as_the_model_and_close_leaves_no_hook():
    gc.collect()
    nn.Identity()(0)
    before, model = global_hooks(), BY_NAME["linear_overflows"].build()
    reference = weakref.ref(watch(model))
    gc.collect()
    copy.deepcopy(model)(half(300))
    with pytest.raises(NonFiniteError):
        model(half(300))
    del model
    gc.collect()
    nn.Identity()(0)
    assert (reference(), global_hooks()) == (None, before)

    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    watch(model, optimizer).close()
    hooks = [v for one in (model, optimizer) for k, v in vars(one).items() if k.endswith("_hooks")]
    assert (any(hooks), global_hooks()) == (False, before)


@pytest.mark.parametrize("error", [KeyboardInterrupt, KeyError])
def test_it_goes_on_after_a_forward_that_was_cut_short(error):
    def forward(self, x):
        if x is None:
            raise error
        return self.fc(x) if x.ndim == 2 else self(x[0])

    model = Block(forward, 300).half()
    watch(model)
    with pytest.raises(error):
        model(None)
    with pytest.raises(NonFiniteError, match=r"Step 0: overflow in aten\.mm"):
        model(half(300)[None])


@pytest.mark.parametrize(
    "options",
    [
        {"model": 1},
        {"optimizer": "adam"},
        {"scaler": 2},
        {"on_fault": "stop"},
        {"history": -1},
        {"ranges_every": 0},
        {"max_replay_bytes": -1},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=f"watch: {next(iter(options))} is"):
        watch(**{"model": nn.Identity()} | options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "distilbert/distilgpt2"])
@pytest.mark.cpu_only
def test_50_steps_of_a_real_model_on_padded_batches_are_silent(name):
    transformers = pytest.importorskip("transformers")
    auto = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    with watch(model, optimizer) as watching:
        for step in range(50):
            ids, mask = torch.randint(5, 1000, (2, 6)), torch.ones(2, 6, dtype=torch.long)
            mask[0, slice(2) if step % 2 else slice(4, None)] = 0
            model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (watching.step, watching.faults) == (50, 0)
    assert len(watching.history[-1].gradients) > 50


def test_one_backward_serves_several_optimizers():
    case = BY_NAME["log_in_the_other_branch"]
    model, unused = case.build(), nn.Parameter(torch.ones(1))
    first, second = torch.optim.SGD([unused]), torch.optim.SGD(model.parameters())
    watch(model, [first, second])
    model(case.batch).backward()
    first.step()
    with pytest.raises(NonFiniteError, match=r"backward of aten\.log2"):
        second.step()


def test_skip_also_takes_back_running_statistics_that_stayed_finite():
    def statistics(factors):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with watch(model, optimizer, out=None, on_fault="skip"):
            for factor in factors:
                optimizer.zero_grad()
                (model(torch.eye(4)).square() * factor).sum().backward()
                optimizer.step()
        return model.state_dict()

    with pytest.warns(RuntimeWarning, match="dropped"):
        same(statistics([1, torch.nan, 1]), statistics([1, 1]))


def test_a_loss_that_is_returned_after_its_own_update_has_that_updates_step():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(offset):
        (loss := model(torch.ones(4)).sum() + offset).backward()
        optimizer.step()
        return loss

    watching = watch(model, optimizer, out=None)
    watching.run(step, 0.0)
    with pytest.raises(NonFiniteError, match=r"(?s)Step 1: .*had made its update"):
        watching.run(step, torch.nan)
