"""The README and docs/: their code runs, their links lead somewhere, and their names exist."""

import os
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pystate
from pystate.cli import main
from tests.helpers import ROOT, run_example
from tests.ranks import started

PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
pytestmark = pytest.mark.usefixtures("no_state")


def blocks(name, language="python"):
    """Each after as many blank lines as it takes for a traceback to name the page's own line."""
    text = PAGES[name].read_text()
    return [
        "\n" * text.count("\n", 0, found.start(2)) + found[2]
        for found in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.M | re.S)
        if found[1] == language
    ]


def play(name, chosen=slice(None), **given):
    """Runs a page's code with the names that it takes for granted, and returns all its names."""
    for code in blocks(name)[chosen]:
        exec(compile(code, PAGES[name], "exec"), given)
    return given


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def classifier():
    model = nn.Sequential()
    model.encoder, model.head = nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 3)
    loader = DataLoader(TensorDataset(torch.randn(24, 4), torch.randint(3, (24,))), 2)
    optimizer = torch.optim.SGD(model.head.parameters(), 0.1)

    def step(batch):
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        return loss

    return {"model": model, "loader": loader, "optimizer": optimizer, "step": step}


def test_readme():
    (change,), (shown,) = blocks("README.md"), blocks("README.md", "text")
    assert change.strip() in (ROOT / "examples" / "overflow.py").read_text().splitlines()
    printed = run_example("overflow.py", cwd=".", check=False).stderr
    printed = printed[printed.index("pystate.NonFiniteError") :]
    printed = printed.replace(f"{ROOT}/", "").replace(f"{Path.cwd()}/", "")

    def without_magnitudes(text):  # which depend on the machine's rounding
        return re.sub(r"\], .*magnitudes .*", "]", text.strip())

    assert without_magnitudes(printed) == without_magnitudes(shown)


def test_watch():
    parts = classifier()
    assert play("watch.md", slice(1), **parts)["w"].step == 12
    parts["loader"].dataset.tensors[0][15, 0] = torch.nan
    with pytest.raises(pystate.NonFiniteError, match="Step 7: the batch's"):
        play("watch.md", slice(1), **parts)
    assert play("watch.md", slice(1, 2), **classifier())["incident"].rows == [1]


def test_watch_in_another_trainer():
    from tests.tagging import make_trainer

    made = make_trainer("out", 2, max_steps=2)
    given = {"model": made.model, "args": made.args, "dataset": made.train_dataset}
    names = play("watch.md", slice(2, None), Trainer=type(made), **given)
    assert names["trainer"].pop_callback(names["WatchCallback"]).watch.step == 2


def test_gathering():
    loader = [torch.ones(2, length) for length in (3, 5)]
    names = play("gathering.md", torch=torch, model=torch.neg, loader=loader)
    assert names["padded"].shape == (16, 50)
    assert names["arrays"][0].tolist() == [-1, -1, -1, -100, -100]


def test_trainer():
    parts = classifier()
    loaders = dict.fromkeys(["val_loader", "test_loader"], parts["loader"])
    assert len(play("trainer.md", nn=nn, **parts, **loaders)["history"]) == 10


def test_debugger(capsys):
    play("debugger.md")
    shape, _, *hits = capsys.readouterr().out.splitlines()
    assert (shape, hits) == ("(5, 8)", ["encoder.weight has not changed"])


def test_compare(capsys):
    def without_figures(text):
        return re.sub(r"differs by .*| at .*compare.md.*\n.*", "", text).strip()

    play("compare.md")
    (shown,), (command,) = blocks("compare.md", "text"), blocks("compare.md", "sh")
    assert without_figures(capsys.readouterr().out) == without_figures(shown)
    assert main(command.split()[1:]) == 1
    assert "Iteration 0, rank 0, output: the output of 1 " in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_planner(tmp_path):
    transformers = pytest.importorskip("transformers")
    import torch.distributed.checkpoint as dcp

    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4)
    llama, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(64, (2, 8))
    pystate.parallel.plan(llama, (ids,), 2).save("plan.json")
    dcp.save(llama.state_dict(), checkpoint_id="checkpoint", no_dist=True)

    def on_a_rank():
        from transformers import LlamaForCausalLM

        os.chdir(tmp_path)
        names = play("planner.md", config=config, LlamaForCausalLM=LlamaForCausalLM)
        return names["p"].parameter_cuts["0.weight"], names["sharded"].eval()(ids).logits.detach()

    with started(2) as ranks:
        for cuts, logits in ranks.run(on_a_rank, seconds=200):
            assert cuts == (2, 1)
            torch.testing.assert_close(logits, llama(ids).logits)


def test_scan():
    model = classifier()["model"]
    names = play("scan.md", model=model, loss=torch.ones(()))
    assert names["largest"] == [one.abs().max().item() for one in model.parameters()]


def test_from_transformers():
    from tests.tagging import make_trainer

    trainer = make_trainer("out", 3)
    with pystate.patch_transformers() as patch:
        patch.undo()  # so that the page's own patch ends with this block
        names = play("from-transformers.md", trainer=trainer, dataset=trainer.eval_dataset)
        assert patch.active
    assert len(names["output"].predictions) == 21


def test_from_accelerate(group):
    def on_a_rank():
        return play("from-accelerate.md", prompts=list("abc"), answer=str.upper)["answers"]

    assert group(2).run(on_a_rank) == [list("ABC")] * 2


def test_each_page_with_code_has_a_test_here():
    with_code = [page.stem.lower().replace("-", "_") for n, page in PAGES.items() if blocks(n)]
    assert len(with_code) > 5
    assert [name for name in with_code if f"test_{name}" not in globals()] == []


def test_the_links_lead_somewhere():
    links = [
        page.parent / one
        for page in PAGES.values()
        for one in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    ]
    assert len(links) > 20
    assert [link for link in links if not link.exists()] == []


def rows_of_names():
    rows = re.findall(r"\| (.*) \| `(pystate[.\w]*)` \| (.*) \|", PAGES["names.md"].read_text())
    return [(theirs, ours, re.findall(r"\w+", names)) for theirs, ours, names in rows]


def test_the_table_of_names_lists_exactly_what_is_public():
    listed = defaultdict(set)
    for _, module, names in rows_of_names():
        listed[module].update(names)
    packages = [name for name in pystate._PACKAGES if name not in pystate._EXPORTS]
    packages += ["integrations.transformers", "integrations.lightning"]
    modules = [pystate, *(import_module(f"pystate.{name}") for name in packages)]
    assert listed == {module.__name__: set(module.__all__) for module in modules}


def test_the_originals_are_where_the_table_says():
    originals = [
        (found[1], name)
        for theirs, _, names in rows_of_names()
        if (found := re.fullmatch(r"`((accelerate|transformers)[.\w]*)`", theirs))
        for name in names
    ]
    assert len(originals) > 30
    assert [one for one in originals if not hasattr(import_module(one[0]), one[1])] == []
