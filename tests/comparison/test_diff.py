"""`pystate diff` names the first thing in which two recorded runs, or two checkpoints, differ."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from pystate.cli import main
from pystate.debugger import record
from tests.comparison.planted import PLANTS, CustomReLU, batch_for, small_model
from tests.helpers import ROOT, default_type

pytestmark = pytest.mark.usefixtures("default_device")

EACH_KIND_OF_DUMP = pytest.mark.parametrize("values", ["full", "summary"])
DATA = ROOT / "tests" / "debugger" / "data"


class Run:
    """Four steps of Adam. `change(run)` is called before step `at`."""

    def __init__(self, folder, values, change=None, at=0):
        torch.manual_seed(0)
        layers = nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.LayerNorm(32), nn.Linear(32, 2)
        self.model, self.batches, self.scaler = nn.Sequential(*layers), torch.randn(4, 16, 8), None
        self.optimizer, self.folder = torch.optim.Adam(self.model.parameters(), 1e-2), folder
        if change and at == 0:
            change(self)
        with record(self.model, folder, values=values):
            for step in range(4):
                if change and step == at > 0:
                    change(self)
                scaler = self.scaler or torch.amp.GradScaler(default_type(), enabled=False)
                scaler.scale(self.model(self.batches[step]).square().mean()).backward()
                scaler.step(self.optimizer)
                scaler.update()
                self.optimizer.zero_grad()


@pytest.fixture
def diff(capsys):
    def run(*words):
        capsys.readouterr()
        code = main(["diff", *map(str, words), "--json"])
        output = capsys.readouterr()
        if code == 2:
            return output.err
        result = json.loads(output.out)
        assert code == int(not result["close"])
        return result

    return run


def replacing(place, module):
    return lambda run: run.model.__setitem__(place, module)


@EACH_KIND_OF_DUMP
@pytest.mark.parametrize(
    ("change", "at", "expected"),
    [
        (lambda run: run.batches[2, 5].neg_(), 0, (2, "inputs", "args[0]")),
        (lambda run: torch.rand(1), 1, (1, "random state", "2")),
        (lambda run: run.model[4].bias.data.add_(0.01), 0, (0, "weight", "4.bias")),
        (lambda run: setattr(run.model[3], "eps", 1e-3), 3, (3, "output", "3")),
        (replacing(1, CustomReLU()), 0, (0, "gradient", "0.bias")),
        (lambda run: run.optimizer.state.clear(), 2, (3, "update", "0.weight")),
        (lambda run: run.model[3].bias.requires_grad_(False), 1, (1, "gradient", "3.bias")),
    ],
)
def test_the_first_difference_and_its_kind(diff, tmp_path, values, change, at, expected):
    runs = Run(tmp_path / "a", values), Run(tmp_path / "b", values, change, at)
    first = diff(*(one.folder for one in runs))["first"]
    assert (first["iteration"], first["kind"], first["name"]) == expected


@EACH_KIND_OF_DUMP
def test_equal_runs_agree_in_every_bit_and_one_bit_counts_only_with_exact(diff, tmp_path, values):
    def nudge(run):
        run.model[0].weight.data.view(torch.int32)[3, 3] += 1

    a, b, c = (Run(tmp_path / x, values, nudge if x == "c" else None).folder for x in "abc")
    assert diff(a, b, "--exact")["close"]
    assert diff(a, c)["close"]
    assert diff(a, c, "--exact")["first"]["name"] == "0.weight"


@EACH_KIND_OF_DUMP
def test_another_loss_scale_is_no_difference(diff, tmp_path, values):
    scaled = Run(
        tmp_path / "b", values, lambda x: setattr(x, "scaler", torch.amp.GradScaler(default_type()))
    )
    assert diff(Run(tmp_path / "a", values).folder, scaled.folder)["close"]


def test_a_summary_estimates_the_error_and_can_be_held_against_a_full_dump(diff, tmp_path):
    def change(run):
        run.model[3].eps = 1e-3

    a, b = Run(tmp_path / "a", "full").folder, Run(tmp_path / "b", "full", change).folder
    exact = diff(a, b)["first"]
    assert (exact["op"], exact["file"]) == ("aten.native_layer_norm.default", __file__)
    estimate = diff(a, Run(tmp_path / "c", "summary", change).folder)["first"]
    assert estimate["relative_error"] == pytest.approx(exact["relative_error"], rel=0.4)


def train(model, kind, folder, values):
    optimizer, dtype = torch.optim.AdamW(model.parameters(), 1e-4), model.dtype
    batch = {k: x.to(dtype) if x.is_floating_point() else x for k, x in batch_for(kind).items()}
    with record(model.eval(), folder, values=values):
        for _ in range(3):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return folder


@pytest.mark.slow
@EACH_KIND_OF_DUMP
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["decoder", "encoder-decoder", "convolutional"])
def test_another_attention_dtype_or_layout_is_rounding(diff, tmp_path, kind, dtype, values):
    twin = small_model(kind, "sdpa").to(dtype=dtype, memory_format=torch.channels_last)
    models = {"a": small_model(kind), "b": twin}
    result = diff(*(train(one, kind, tmp_path / name, values) for name, one in models.items()))
    assert result["first"] is None
    assert result["compared"] > 200


@pytest.mark.parametrize("name", ["exact GELU", "a lost residual", "reflected padding"])
def test_a_planted_difference_is_named_from_summaries(diff, tmp_path, name):
    plant = PLANTS[name]
    models = {"a": small_model(plant.kind), "b": plant.apply(small_model(plant.kind, "sdpa"))}
    first = diff(*(train(x, plant.kind, tmp_path / n, "summary") for n, x in models.items()))[
        "first"
    ]
    assert (first["kind"], first["name"]) == ("output", plant.blame[0])


def test_a_dump_of_format_1_is_compared_with_one_of_format_2(diff):
    result = diff(DATA / "dump-v1", DATA / "dump-v2", "--exact")
    assert (result["close"], result["compared"] >= 3) == (True, True)
    assert diff(DATA / "dump-v1", DATA / "dump-v2-summary", "--exact")["close"]


def test_each_rank_is_held_against_its_own(diff, tmp_path):
    a, b = (Run(tmp_path / one, "summary").folder for one in "ab")
    other = Run(tmp_path / "c", "summary", lambda run: run.batches[1].neg_()).folder
    shutil.copytree(a / "rank_0", a / "rank_1")
    assert "The first dump has the ranks 0, 1, and the second has 0" in diff(a, b)["notes"][0]
    shutil.copytree(other / "rank_0", b / "rank_1")
    first = diff(a, b)["first"]
    assert (first["iteration"], first["rank"], first["kind"]) == (1, 1, "inputs")


def test_checkpoints_of_two_formats_dtypes_and_prefixes(diff, tmp_path):
    weights = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).state_dict()
    torch.save({"model": weights}, first := tmp_path / "a.pt")
    save_file({k: x.bfloat16() for k, x in weights.items()}, second := tmp_path / "b.safetensors")
    assert "no name in common" in diff(first, second)
    assert diff(first, second, "--names", "model=")["close"]
    assert not diff(first, second, "--names", "model=", "--exact")["close"]
    weights["0.weight"][0, 0] += 0.1
    del weights["1.bias"]
    torch.save({"model": weights, "step": 4}, second := tmp_path / "b.pt")
    found = [one["name"] for one in diff(first, second)["differences"]]
    assert found == ["model.0.weight", "model.1.bias", "step"]


def test_the_text_and_the_page(tmp_path, capsys):
    a = Run(tmp_path / "a", "summary").folder
    b = Run(tmp_path / "b", "summary", lambda run: run.optimizer.state.clear(), 2).folder
    assert main(["diff", str(a), str(b), "--html", str(page := tmp_path / "diff.html")]) == 1
    assert "Iteration 3, rank 0, update: 0.weight differs by" in capsys.readouterr().out
    assert page.read_text().count("<circle") > 10


def test_what_cannot_be_read_exits_with_2(diff, tmp_path):
    a, b = (Run(tmp_path / one, "summary").folder for one in "ab")
    (text := tmp_path / "notes.pt").write_text("no checkpoint")
    assert "does not exist" in diff(a, tmp_path / "nowhere")
    assert "is a dump, but" in diff(text, a)
    assert "notes.pt cannot be read" in diff(text, text)
    next(b.glob("*/*2/*.safetensors")).write_bytes(b"cut")
    assert "tensors-0.safetensors" in diff(a, b)


def test_a_tied_weight_that_one_checkpoint_keeps_once_is_no_difference(tmp_path):
    torch.save(dict.fromkeys(["embed", "head"], weight := torch.ones(2)), tied := tmp_path / "a.pt")
    torch.save({"embed": weight, "head": weight.clone()}, untied := tmp_path / "b.pt")
    save_file({"embed": weight}, once := tmp_path / "c.safetensors")
    pairs = (tied, once), (once, tied), (untied, once)
    assert [main(["diff", *map(str, pair)]) for pair in pairs] == [0, 0, 1]
