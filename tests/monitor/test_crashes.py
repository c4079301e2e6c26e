"""An exception from torch that ends a watch is explained, and a caught one leaves no trace."""

import gc
import sys
import weakref
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.failures import crashes, scoreboard
from pystate import load_incident, watch
from tests.helpers import run
from tests.ranks import clean_environment

TAPE = pytest.mark.parametrize("tape", [False, True])


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("crashes"), list(crashes.CRASHES)
    return [scoreboard.outcomes(crashes, names, folder, *twin) for twin in ((), ("healthy",))]


@pytest.mark.slow
@pytest.mark.parametrize("name", crashes.CRASHES)
def test_the_cause_and_the_batch(cases, name):
    broken, twin = (outcomes[name] for outcomes in cases)
    assert scoreboard.has_cause(name, broken), broken.output
    assert (broken.statuses, broken.output.count(broken.incident.headline)) == ([1], 1)
    assert broken.incident.batch is not None
    assert twin.is_healthy, twin.output


class Loop:
    def __init__(self, model=None, **options):
        self.model = model or crashes.mlp()
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.watch = watch(self.model, self.optimizer, **{"out": None} | options)

    def loss(self, x, y):
        loss = F.cross_entropy(self.model(x), y)
        loss.backward()
        return loss

    def step(self, x, y, through_run=False):
        self.optimizer.zero_grad()
        self.watch.run(self.loss, x, y) if through_run else self.loss(x, y)
        self.optimizer.step()

    def crash(self, x, y, **options):
        with pytest.raises((RuntimeError, IndexError, ValueError)) as caught, self.watch:  # noqa: PT012
            for _ in range(3):
                self.step(*crashes.points(), **options)
            self.step(x, y, **options)
        (incident,) = self.watch.incidents
        return incident, caught.value


@TAPE
@pytest.mark.parametrize("through_run", [False, True])
def test_a_label_is_named_and_saved_with_its_batch(tape, through_run, tmp_path, capsys):
    x, y = crashes.points()
    y[[2, 6]] = torch.tensor([4, 9])
    incident, error = Loop(tape=tape, out=tmp_path).crash(x, y, through_run=through_run)
    assert (incident.kind, incident.step, incident.rows) == ("out of range", 3, [2, 6])
    assert "y holds 4, 9 in rows 2, 6, but a loss on module 2" in str(incident)
    assert (type(error), error.args) == (IndexError, ("Target 4 is out of bounds.",))
    if sys.version_info >= (3, 11):
        assert (error.__notes__, capsys.readouterr().err) == ([f"\npystate: {incident}"], "")
    saved = load_incident(incident.path)
    torch.testing.assert_close(saved.batch, (x, y) if through_run else ((x,), {"y": y}))
    assert str(saved) == str(incident)
    assert "in code that is not saved" in " ".join(str(saved.replay(crashes.mlp())).split())


@TAPE
@pytest.mark.parametrize("through_run", [False, True])
@pytest.mark.usefixtures("default_device")
def test_a_shape_error_names_the_module_and_replays(tape, through_run, tmp_path):
    loop = Loop(tape=tape, out=tmp_path)
    incident, _ = loop.crash(torch.ones(8, 7), crashes.points()[1], through_run=through_run)
    assert (incident.kind, incident.module, incident.file) == ("shape", "0", __file__)
    assert str(incident).count("has the shape [8, 7], but dimension 1 was 6") == 1
    model = crashes.mlp()
    assert load_incident(incident.path).replay(model).verdict == "found"
    model.register_forward_pre_hook(lambda _, args: args[0][:, :6])
    assert load_incident(incident.path).replay(model).verdict == "clean"


def test_a_validation_batch_is_compared_with_the_training_batches():
    loop = Loop()
    with pytest.raises(RuntimeError), loop.watch:  # noqa: PT012
        loop.step(*crashes.points())
        with torch.no_grad():
            loop.model.eval()(torch.ones(8, 6).double())
    assert "is float64, but was float32" in str(loop.watch.incidents[0])


def test_a_token_beyond_a_transformers_vocabulary():
    from tests.monitor import healthy

    loop = Loop(healthy.llama())
    size = loop.model.config.vocab_size
    ids = crashes.with_value(torch.zeros(3, 8).long(), (2, 5), size)
    for batch, words in (({"input_ids": ids}, "model.embed_tokens"), ({"labels": ids}, "lm_head")):
        loop = Loop(loop.model)
        with pytest.raises(IndexError), loop.watch:
            loop.model(**{"input_ids": ids * 0} | batch)
        (fact,) = loop.watch.incidents[0].details["facts"]
        assert fact.startswith(f"{next(iter(batch))} holds {size} in row 2")
        assert words in fact


class Columns(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList([nn.Embedding(100, 2), nn.Embedding(5, 2)])

    def forward(self, x):
        return sum(table(x[:, column]) for column, table in enumerate(self.tables))


def test_only_the_rows_of_the_column_that_was_refused_are_named():
    loop = Loop(Columns())
    with pytest.raises(IndexError), loop.watch:
        loop.model(torch.tensor([[5, 0], [1, 5], [5, 4]]))
    assert "x holds 5 in row 1, but tables.1, with 5" in str(loop.watch.incidents[0])


def test_a_data_set_on_the_line_is_not_taken_for_the_batch():
    loop, actions = Loop(), crashes.with_value(torch.zeros(64).long(), 45, 4)
    with pytest.raises(RuntimeError), loop.watch:  # noqa: PT012
        y = actions[40:48]
        loop.model(torch.ones(8, 6)).gather(1, y[:, None]), actions
    assert loop.watch.incidents[0].rows == [5]


def test_a_target_that_is_no_probability():
    loop = Loop()
    with pytest.raises(RuntimeError), loop.watch:
        F.binary_cross_entropy(loop.model(torch.ones(2, 6))[:, 0].sigmoid(), torch.tensor([1, 2.0]))
    assert "The target of binary_cross_entropy holds 2 in row 1" in str(loop.watch.incidents[0])


def raise_own():
    raise RuntimeError("the shape is wrong")


@pytest.mark.parametrize(
    "slip",
    [
        raise_own,
        lambda: [][1],
        lambda: {}["size"],
        lambda: int("tensor"),
        lambda: torch.ones(2).numpy()[5],
        lambda: torch.load("missing.pt"),
        lambda: sys.exit(3),
    ],
)
def test_an_exception_that_is_not_torchs_stays_quiet(slip, capsys):
    loop = Loop()
    with pytest.raises((Exception, SystemExit)) as caught, loop.watch:  # noqa: PT012
        loop.model(torch.ones(1, 6))
        slip()
    assert (loop.watch.incidents, capsys.readouterr().err) == ([], "")
    assert not hasattr(caught.value, "__notes__")


class Limited(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        hidden = super().forward(x)
        self.hidden = weakref.ref(hidden)
        if len(x) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return hidden


@TAPE
@pytest.mark.parametrize("shape", [(1 << 14, 6), (8, 7)])
def test_an_error_that_the_script_catches_leaves_nothing(tape, shape, tmp_path, capsys):
    loop = Loop(Limited(6, 4), tape=tape, out=tmp_path / "out")
    with loop.watch:
        loop.step(*crashes.points())
        x = torch.ones(shape)
        storages = {one.untyped_storage() for one in gc.get_objects() if type(one) is torch.Tensor}
        batch = weakref.ref(x.untyped_storage())
        with suppress(RuntimeError):
            loop.step(x, torch.zeros(len(x)).long())
        new = [one for one in gc.get_objects() if type(one) is torch.Tensor and one.shape == shape]
        assert [one for one in new if one.untyped_storage() not in storages] == []
        del x, storages, new
        assert (batch(), loop.model.hidden()) == (None, None)
        loop.step(*crashes.points())
    assert (loop.model.calls, loop.watch.incidents, capsys.readouterr().err) == (3, [], "")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_search_for_the_batch_size_finds_the_same(is_inside, capsys):
    accelerate = pytest.importorskip("accelerate")
    model = Limited(6, 4)
    optimizer = torch.optim.SGD(model.parameters())

    def train(size):
        with watch(model, optimizer, out=None) if is_inside else nullcontext():
            model(torch.ones(size, 6)).sum().backward()
            optimizer.step()
        return size

    with nullcontext() if is_inside else watch(model, optimizer, out=None):
        found = accelerate.find_executable_batch_size(
            lambda size: train(size), starting_batch_size=12
        )()
    assert (found, capsys.readouterr().err) == (8, "")


ON_A_GPU = """
import torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from benchmarks.failures.crashes import Tagger, mlp, token_loss

torch.manual_seed(0)
model, loss_of, samples = mlp(), F.cross_entropy, 64
x, y = torch.randn(samples, 6), torch.randint(4, (samples,))
def tagging():
    global model, loss_of, x, y
    model, loss_of = Tagger(), token_loss
    model.forward = lambda tokens: model.head(model.words(tokens))
    x, y = torch.randint(50, (samples, 10)), torch.randint(5, (samples, 10))
{plant}
model.cuda()
optimizer = torch.optim.AdamW(model.parameters())
for x, y, _ in DataLoader(TensorDataset(x, y, torch.arange(samples)), 8):
    x, y = x.cuda(), y.cuda()
    optimizer.zero_grad()
    loss_of(model(x), y).backward()
    optimizer.step()
"""


def run_on_a_gpu(code, folder, **env):
    (folder / "train.py").write_text(code)
    ended = run(
        *(sys.executable, "-m", "pystate", "run", "train.py"),
        cwd=folder,
        env=clean_environment(gpus=True) | env,
        check=False,
    )
    saved = list(map(load_incident, folder.glob("incidents/crash-*")))
    assert (ended.returncode, len(saved)) == (1, 1), ended.stderr
    return saved[0], " ".join(ended.stderr.split())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("plant", "rows", "words"),
    [
        ("y[45] = 4", [5], "batch[1] holds 4 in row 5, but a loss on module 2, with 4 outputs"),
        ("y[2] = -1", [2], "batch[1] holds -1 in row 2"),
        ("tagging(); x[41, 3] = 50", [1], "batch[0] holds 50 in row 1, but words, with 50 entries"),
        ("tagging(); y[:, 0] = -100; y[42, 3] = 7", [2], "batch[1] holds 7 in row 2"),
        (
            "x[43] = torch.nan\n"
            "loss_of = lambda p, y: F.binary_cross_entropy(p.sigmoid(), p.new_zeros(8, 4))",
            [3],
            "uses binary_cross_entropy, which asserts on a NaN",
        ),
    ],
)
def test_a_device_side_assert_is_explained_from_the_hosts_batch(plant, rows, words, tmp_path):
    incident, text = run_on_a_gpu(ON_A_GPU.format(plant=plant), tmp_path, CUDASIM_ASSERTS="1")
    assert (incident.kind, incident.rows, incident.line) == ("device-side assert", rows, None)
    assert words in text
    assert len(incident.batch[2]) == 8


TWO_HEADS = """
import itertools, torch, torch.nn.functional as F
from torch import nn
class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.a, self.b = nn.Embedding(9, 4), nn.Linear(4, 3), nn.Linear(4, 20)
    def forward(self, x):
        return self.a(self.table(x)), self.b(self.table(x))
samples = [dict(x=n % 9, label=n % 3, target=n % 21 - 1) for n in range(256)]
samples[197]["label"] = 3
model = Heads().cuda()
optimizer = torch.optim.SGD(model.parameters())
batches = iter(torch.utils.data.DataLoader(samples, 4))
while window := list(itertools.islice(batches, 8)):
    for batch in window:
        coarse, fine = model(batch["x"].cuda())
        target = batch["target"].clamp(min=0).cuda()
        (F.cross_entropy(coarse, batch["label"].cuda()) + F.cross_entropy(fine, target)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.gpu
def test_an_assert_with_two_heads_masked_labels_and_batches_drawn_ahead(tmp_path):
    incident, text = run_on_a_gpu(TWO_HEADS, tmp_path, CUDASIM_ASSERTS="1")
    assert "batch['label'] holds 3 in row 1, but a loss on a, with 3 outputs" in text
    assert incident.batch["label"][1] == 3


@pytest.mark.gpu
def test_a_card_that_is_full_at_the_first_call_is_watched_later(tmp_path):
    (tmp_path / "train.py").write_text(FULL_AT_FIRST)
    command = sys.executable, "-m", "pystate", "run", "train.py"
    ended = run(*command, cwd=tmp_path, env=clean_environment(gpus=True))
    assert ended.stderr.endswith("3 updates checked. Nothing was found.\n"), ended.stderr


FULL_AT_FIRST = """
import contextlib, torch
torch.cuda.set_per_process_memory_fraction((64 << 20) / torch.cuda.mem_get_info()[1])
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).cuda()
optimizer, x, filling = torch.optim.SGD(model.parameters()), torch.randn(4, 4).cuda(), []
for size in (1 << 24, 1 << 18, 1):
    with contextlib.suppress(torch.OutOfMemoryError):
        while True:
            filling.append(x.new_empty(size))
with contextlib.suppress(torch.OutOfMemoryError):
    model(x)
filling.clear()
for _ in range(3):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
ASSERT_IN_VALIDATION = """
import contextlib, cudasim, pystate, torch
model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters())
with {context}:
    model(torch.ones(2, 4).cuda()).sum().backward()
    optimizer.step()
    with torch.no_grad():
        scores = model.eval()(torch.ones(2, 4).cuda())
        cudasim.device_assert()
        scores.cpu()
"""


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize("context", ["contextlib.nullcontext()", "pystate.watch(model, optimizer)"])
def test_a_dead_device_adds_no_error_of_ours(context, tmp_path):
    _, text = run_on_a_gpu(ASSERT_IN_VALIDATION.format(context=context), tmp_path)
    assert text.count("Traceback") == 1, text
    assert "No DataLoader has handed over a batch" in text


FULL_CARD = """
import atexit, sys, torch
from benchmarks.failures.crashes import wide
torch.cuda.set_per_process_memory_fraction((256 << 20) / torch.cuda.mem_get_info()[1])
allocations = lambda: torch.cuda.memory_stats()["allocation.all.allocated"]
model = wide().cuda()
optimizer = torch.optim.AdamW(model.parameters())
try:
    for rows in (8, 16, 8, 1 << 15):
        model(torch.ones(rows, 12, device="cuda")[:, ::2]).sum().backward()
        optimizer.step()
finally:
    before = allocations()
    atexit.register(lambda: print("allocations:", allocations() - before, file=sys.stderr))
"""


@pytest.mark.gpu
def test_a_full_card_is_explained_without_an_allocation(tmp_path):
    incident, text = run_on_a_gpu(FULL_CARD, tmp_path)
    assert "out of memory on cuda:0, in module 0" in incident.headline
    assert "weights 176 KiB, gradients 176 KiB, optimizer state 352 KiB" in text
    assert "the earlier largest, [16, 6]" in text
    assert "allocations: 0" in text
    assert incident.batch.shape == (1 << 15, 6)
