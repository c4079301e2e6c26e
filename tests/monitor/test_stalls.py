"""Weights that do not learn, and state that no healthy run leaves. `pystate check` agrees."""

import copy
import json
import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from pystate import watch
from pystate.cli import main
from pystate.debugger import record
from tests.monitor import healthy
from tests.monitor.test_blame import line_of

pytestmark = [
    pytest.mark.filterwarnings("ignore:Step .*:RuntimeWarning"),
    pytest.mark.usefixtures("default_device"),
]


class Tuned(nn.Module):
    """A layer with a low-rank adapter, and a head. Each mistake is one that users have made."""

    def __init__(self, mistake):
        super().__init__()
        self.mistake, self.first, self.head = mistake, nn.Linear(8, 8), nn.Linear(8, 1)
        self.a, self.b = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
        self.norm = nn.LayerNorm(8, bias=False)
        self.b.weight.data.zero_()
        if mistake == "both factors zero":
            self.a.weight.data.zero_()
        if mistake == "never called":
            self.spare = nn.Linear(8, 8, bias=False)
        if mistake == "frozen on purpose":
            self.first.requires_grad_(False)
        self.head.bias.data.zero_()  # A large one would lose its update in bf16 too.
        self.to(torch.bfloat16 if mistake == "bf16" else torch.float32)

    def forward(self, x):
        hidden = self.first(x.to(self.head.weight.dtype))
        if self.mistake == "detached":
            hidden = hidden.detach()  # the cut
        return self.head(self.norm(hidden + self.b(self.a(hidden)))).float()


def train(mistake, folder=None, steps=80, iterations=(0, 40), **options):
    """It warms up from a rate of 0."""
    model = Tuned(mistake)
    held = [x for n, x in model.named_parameters() if (mistake, n) != ("left out", "head.weight")]
    optimizer = torch.optim.AdamW(held, 1e-3 if mistake == "bf16" else 1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, n / 5))
    recording = nullcontext() if folder is None else record(model, folder, iterations)
    with watch(model, optimizer, out=None, **options) as watching, recording:
        for _ in range(steps):
            x = torch.randn(32, 8)
            model.zero_grad()
            (model(x) - x[:, :1]).square().mean().backward()
            if mistake == "cleared":
                model.zero_grad()
            optimizer.step()
            schedule.step()
    assert not (watching.alerts and watching.notes)
    return watching.notes if mistake == "never called" else watching.alerts


MISTAKES = {
    "never called": ("no gradient", ["spare.weight"], "Its module is never called."),
    "detached": ("no gradient", ["first.weight", "first.bias"], "cut off from the loss"),
    "left out": ("not in optimizer", ["head.weight"], "Pass it to the optimizer"),
    "both factors zero": ("zero gradient", ["a.weight", "b.weight"], "Initialise one of them"),
    "bf16": ("update lost", ["norm.weight"], "the spacing of bfloat16 is 0.0078"),
}


@pytest.mark.parametrize("tape", [False, True])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_each_stall_is_named_once_with_its_cause(mistake, tape, recwarn):
    kind, names, words = MISTAKES[mistake]
    (alert,) = train(mistake, tape=tape)
    assert (alert.kind, alert.names[: len(names)], words in alert.message) == (kind, names, True)
    assert [str(one.message) for one in recwarn] == [str(alert)] * (mistake != "never called")


def test_a_cut_is_named_by_its_line():
    (alert,) = train("detached")
    assert f"by detach at {__file__}:{line_of(Tuned, '# the cut')}" in alert.message


def test_gradients_that_are_cleared_before_the_step():
    (alert,) = train("cleared")
    assert (alert.kind, "Call zero_grad() after step()" in alert.message) == ("no gradient", True)


def test_a_short_run_is_told_at_its_end():
    assert [(one.kind, one.step) for one in train("never called", steps=30)] == [
        ("no gradient", 30)
    ]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_check_gives_the_same_kinds_in_the_same_words(mistake, tmp_path, capsys):
    kind, names, words = MISTAKES[mistake]
    train(mistake, tmp_path)
    assert main(["check", str(tmp_path), "--json"]) == 1
    hits = json.loads(capsys.readouterr().out)
    assert [(one["check"], one["node"]) for one in hits] == [(kind, name) for name in names]
    assert all(words in one["detail"] for one in hits)


@pytest.mark.parametrize("iterations", [[0], [0, 1], [0, 1, 2], [0, 40]])
@pytest.mark.parametrize("twin", [None, "frozen on purpose"])
def test_a_healthy_twin_is_silent_in_both(twin, iterations, tmp_path, capsys):
    assert train(twin, tmp_path, iterations=iterations) == []
    assert main(["check", str(tmp_path)]) == 0, capsys.readouterr().out


@pytest.mark.parametrize("sort", healthy.SORTS)
def test_a_healthy_run_of_each_sort_is_silent_and_bit_identical(sort):
    def run(is_watched):
        torch.manual_seed(0)
        run = healthy.SORTS[sort](150)
        watching = is_watched and watch(run.model, run.optimizers, run.scaler, out=None)
        with watching or nullcontext():
            for _ in range(150):
                run.step(watching.check if watching else lambda loss: loss)
        assert not watching or watching.alerts == []
        return run.model.state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_a_clipping_norm_that_overflows_is_the_cause_of_zero_gradients():
    model = nn.Linear(64, 64).half()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, optimizer, out=None) as watching:
        for _ in range(20):
            optimizer.zero_grad()
            (model(torch.full((1, 64), 50.0).half()).float() * 100).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    (alert,) = watching.alerts
    assert (alert.kind, "3.2e+05, which overflows" in alert.message) == ("zero gradient", True)


def test_a_weight_that_another_optimizer_moves_is_no_stray():
    model = Tuned(None)
    parts = model.head, nn.ModuleList([model.first, model.a, model.b, model.norm])
    optimizers = [torch.optim.SGD(one.parameters(), 0.01) for one in parts]
    with watch(model, optimizers[0], out=None) as watching:
        for _ in range(70):
            model.zero_grad()
            (model(torch.randn(32, 8)) - 1).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert watching.alerts == []


@pytest.mark.parametrize("when", ["attach", "load"])
@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("exp_avg_sq", math.inf, "will never move again"),
        ("exp_avg_sq", -1.0, "is negative"),
        ("exp_avg_sq", 0.0, "has underflowed to 0"),
        ("running_var", math.inf, "in eval mode"),
        (None, None, None),
    ],
)
def test_bad_state(key, value, words, when):
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4))  # Most rows have moments of 0.
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.arange(3)).tanh().sum().backward()
    optimizer.step()
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    if key is not None:
        (weights["1.running_var"] if key == "running_var" else state["state"][0][key])[0] = value

    def load():
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)

    if when == "attach":
        load()
    watching = watch(model, optimizer, out=None)
    load()
    names = {"running_var": ["1.running_var"], "exp_avg_sq": ["exp_avg_sq of 0.weight"]}
    found = [(one.kind, one.names, words in one.message) for one in watching.alerts]
    assert found == ([] if key is None else [("bad state", names[key], True)])
