"""An incident goes to a colleague's machine."""

import json
import pickle
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from torch import nn

from pystate import NonFiniteError, load_incident, watch
from pystate._common.archive import read_archive, write_archive
from pystate.cli import main
from tests.monitor.cases import BY_NAME, Block, Net, backward, same, with_zero_row
from tests.monitor.test_advice import words
from tests.monitor.test_incidents import fields, save
from tests.monitor.test_tape import Policy, fault, loss_outside

pytestmark = pytest.mark.usefixtures("default_device")

DATA = Path(__file__).parent / "data"
HERE = "tests.monitor.test_handover"


def adapted(seed=0):
    """A frozen base of 1 MB, and an adapter of 64 bytes."""
    torch.manual_seed(seed)
    base = nn.Linear(4, 1 << 16, bias=False).requires_grad_(False)
    base.weight[0] = float(seed)
    return Net(Block(lambda self, x: self.fc(x) / self.base(x)[:, :1], base=base))


def test_over_the_limit_the_trainable_weights_are_saved_and_the_rest_is_recognised(tmp_path):
    incident = save(tmp_path, adapted(), torch.ones(3, 4), run=False, max_weight_bytes=1000)
    assert sum(file.stat().st_size for file in incident.path.iterdir()) < 100_000
    assert "only the trainable ones were saved" in words(incident)

    model = adapted().requires_grad_(False)
    model.block.fc.weight.zero_()
    again = incident.replay(model)
    assert (fields(again), again.kind) == (fields(incident), "division by zero")
    assert "other weights" not in str(again)
    assert not model.block.fc.weight.requires_grad

    text = words(incident.replay(adapted(seed=1)))
    assert text.startswith("These are other weights than the incident's, in block.base.weight.")
    assert "hardware" not in text


def test_a_frozen_base_is_written_once_and_each_folder_stands_alone(tmp_path):
    def frozen_file(model):
        return save(tmp_path, model, torch.ones(3, 4), run=False).path / "frozen.safetensors"

    model = adapted()
    first, second = frozen_file(model), frozen_file(adapted())
    model.block.base.weight.data[5, 0] += 1
    changed = frozen_file(model)
    assert first.samefile(second)
    assert not first.samefile(changed)
    shutil.rmtree(first.parent)
    assert load_incident(second.parent).replay(adapted(seed=1)).op == "aten.div.Tensor"

    second.write_bytes(b"damaged")
    assert load_incident(frozen_file(adapted()).parent).replay(adapted(seed=1)).verdict == "found"


def test_a_file_system_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr("os.link", refuse)
    incidents = [save(tmp_path, adapted(), torch.ones(3, 4), run=False) for _ in range(2)]
    assert incidents[1].replay(adapted(seed=1)).verdict == "found"


@pytest.mark.parametrize("tape", [True, False])
@pytest.mark.parametrize("is_saved", [True, False])
def test_the_batch_is_that_of_the_faulty_call(tmp_path, is_saved, tape):
    model = Net(Block(lambda self, batch: self.fc(batch["x"]) / batch["x"]))
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with watch(model, optimizer, out=tmp_path if is_saved else None, tape=tape):
        for number, x in enumerate([torch.ones(3, 4), with_zero_row(), torch.ones(3, 4)]):
            model({"x": x, "id": number}).backward()
        with pytest.raises(NonFiniteError) as caught:
            optimizer.step()
    incident = load_incident(caught.value.incident.path) if is_saved else caught.value.incident
    same(incident.batch, {"x": with_zero_row().cpu(), "id": 1})
    assert pickle.loads(pickle.dumps(incident)) == incident
    json.dumps(asdict(incident), default=Path.as_posix)


def test_with_the_tape_the_batch_is_that_of_the_faulty_call_of_two():
    model = Block(lambda self, x: self.fc(x).log(), 100)
    incident = fault(lambda model, x: (model(x + 1) + model(-x)).sum().backward(), model)
    same(incident.batch, -torch.arange(12.0).view(3, 4).cpu())


def test_it_names_the_class_and_the_versions_and_a_replay_says_how_they_differ(tmp_path):
    incident = save(tmp_path, adapted(), torch.ones(3, 4), run=False)
    assert incident.model_class == "tests.monitor.cases.Net"
    assert load_incident(incident.path).versions["torch"] == torch.__version__
    assert "In this replay" not in str(incident.replay(adapted()))
    incident.details["versions"]["torch"] = "1.0"
    assert f"torch is {torch.__version__}, but was 1.0" in words(incident.replay(adapted()))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.real_gpu
def test_a_sparse_batch_is_saved_sparse(tmp_path, layout):
    def build():
        return Net(Block(lambda self, x: torch.sparse.mm(x[0], self.fc(x[1])).log()))

    edges = torch.sparse_coo_tensor(torch.arange(100).repeat(2, 1), torch.ones(100), (5000, 5000))
    edges = edges.coalesce().to_sparse(layout=layout)
    incident = save(tmp_path, build(), (edges, torch.ones(5000, 4)), run=False)
    assert (incident.path / "step.safetensors").stat().st_size < 200_000
    same(load_incident(incident.path).batch[0], edges)
    assert incident.replay(build()).op == incident.op == "aten.log.default"


def test_format_1_has_a_batch_and_versions(tmp_path):
    incident = load_incident(DATA / "incident-v1")
    same(incident.batch, BY_NAME["overflow_into_batch_norm"].batch.cpu())
    assert (incident.model_class, incident.versions["torch"]) == (None, "2.13.0+cpu")


def test_an_incident_of_format_version_2_still_replays():
    """It holds a tape and frozen weights, and its source file is on no machine."""
    incident = load_incident(DATA / "incident-v2")
    again = incident.replay(Policy())
    assert fields(again) == fields(incident)
    assert (again.op, again.module, again.rows) == ("aten.div.Tensor", None, [0])
    assert "(model(x).sum(1) / x[:, 0])" in str(again)
    same(incident.batch, torch.arange(12.0).view(3, 4).cpu())


@pytest.mark.parametrize("run", [False, True])
def test_a_replay_on_a_fixed_model_is_clean_and_blames_nothing_else(tmp_path, run):
    def normalising(eps):
        return Net(Block(lambda self, x: self.fc(x) * x / (x.norm() + eps)))

    def step_of(model):
        return lambda x: model(x).square().sum().backward()

    model, batch = normalising(0), torch.zeros(3, 4)
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, optimizer, out=tmp_path, on_fault="skip") as watching:
        watching.run(step_of(model), batch) if run else step_of(model)(batch)
        with pytest.warns(RuntimeWarning):
            optimizer.step()
    (incident,) = watching.incidents
    for eps, verdict in [(0, "found"), (1e-6, "clean")]:
        model = normalising(eps)
        again = incident.replay(model, step_of(model) if run else None)
        assert again.verdict == verdict
    assert again.headline == "Step 0: the 0/0 in aten.div.Tensor did not repeat with this model."
    assert ("has fixed this step" if run else "backward pass were not checked") in words(again)
    assert "damaged" not in str(again)


def replay(folder, factory, capsys):
    status = main(["replay", str(folder), "--model", factory])
    return status, " ".join("".join(capsys.readouterr()).split())


def half_embedding():
    return Net(nn.Embedding(5, 4)).half()


def with_its_step():
    model = adapted()
    return model, backward(model)


def other_base():
    return adapted(seed=1)


def test_the_command_replays_a_tape_an_update_and_a_step_function(tmp_path, capsys):
    taped = fault(loss_outside, out=tmp_path)
    update = save(tmp_path, half_embedding(), torch.tensor([0]))
    stepped = save(tmp_path, adapted(), torch.ones(3, 4))
    for incident, factory in (
        (taped, "Policy"),
        (update, "half_embedding"),
        (stepped, "with_its_step"),
    ):
        status, text = replay(incident.path, f"{HERE}:{factory}", capsys)
        assert (status, text[: len(incident.headline)]) == (0, incident.headline)
    status, text = replay(stepped.path, f"{HERE}:adapted", capsys)
    assert (status, text.endswith("Have the factory return it after the model.")) == (2, True)


@pytest.mark.parametrize(
    ("factory", "status", "message"),
    [
        (f"{HERE}:other_base", 1, "These are other weights"),
        (f"{HERE}:Policy", 2, "is absent in this model"),
        (f"{HERE}:missing", 2, "could not be loaded"),
        ("no_such_module:build", 2, "Write it as package.module:factory"),
        ("model.py", 2, "Write it as package.module:factory"),
        (f"{HERE}:HERE", 2, "is a str, not a function"),
        ("builtins:dict", 2, "the factory returned a dict"),
    ],
)
def test_the_command_says_what_is_wrong(tmp_path, capsys, factory, status, message):
    incident = save(tmp_path, adapted(), torch.ones(3, 4), run=False, max_weight_bytes=1000)
    result = replay(incident.path, factory, capsys)
    assert (result[0], message in result[1]) == (status, True), result[1]


def test_nothing_in_the_folder_runs(tmp_path, capsys, monkeypatch):
    folder = fault(loss_outside, out=tmp_path).path
    (folder / "planted.py").write_text("raise SystemExit('it ran')")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    assert replay(".", "planted:build", capsys)[0] == 2

    index = json.loads((folder / "incident.json").read_text())
    step = read_archive(folder, "step", index["checksums"])
    for name in ("torch.save", "torch.load", "os.system", "Tensor.apply_", "torch.from_file"):
        step["recordings"][0]["tape"]["entries"][-1]["function"] = name
        index["checksums"] |= write_archive(folder, "step", step)
        (folder / "incident.json").write_text(json.dumps(index))
        status, text = replay(folder, f"{HERE}:Policy", capsys)
        assert (status, "Nothing else is run from an incident." in text) == (2, True)
