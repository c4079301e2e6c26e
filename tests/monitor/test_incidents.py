"""Incidents on disk."""

import json
import shutil
from collections import Counter, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from pystate import NonFiniteError, load_incident, watch
from pystate._common.archive import read_archive, write_archive
from pystate.monitor._incidents.saved_step import read_step
from tests.helpers import run_python
from tests.monitor.cases import BY_NAME, Block, Net, backward

pytestmark = pytest.mark.usefixtures("default_device")

FIELDS = "step rank phase module op file line path"


def save(out, model, batch, *, run=True, **options):
    optimizer, step = torch.optim.Adam(model.parameters()), backward(model)
    watching = watch(model, optimizer, out=out, **options)
    watching.run(step, batch) if run else step(batch)
    with pytest.raises(NonFiniteError) as caught:
        optimizer.step()
    watching.close()
    return caught.value.incident


def fields(incident):
    return [getattr(incident, name) for name in FIELDS.split()]


@pytest.fixture
def saved(tmp_path):
    case = BY_NAME["linear_overflows"]
    return save(tmp_path, case.build(), case.batch)


@pytest.mark.slow
def test_every_kind_replays_in_a_new_process_from_other_weights(tmp_path):
    incidents = {
        (name, run): save(tmp_path, case.build(), case.batch, run=run)
        for name, case in BY_NAME.items()
        for run in (True, False)
    }
    code = f"""
        from pystate import load_incident
        from tests.monitor.cases import BY_NAME, backward
        for (name, run), path in { {key: str(one.path) for key, one in incidents.items()} }.items():
            model = BY_NAME[name].build()
            model.block.fc.weight.data.zero_()
            again = load_incident(path).replay(model, backward(model) if run else None)
            print([getattr(again, field) for field in "{FIELDS}".split()])
    """
    assert run_python(code).stdout.splitlines() == [str(fields(one)) for one in incidents.values()]


def test_what_is_loaded_is_what_was_raised_and_nothing_is_pickled(saved):
    assert load_incident(saved.path) == load_incident(saved.path / "incident.json") == saved
    assert {file.suffix for file in saved.path.glob("[!.]*")} == {".json", ".safetensors", ".html"}
    assert f"saved in   {saved.path}" in str(saved)


def test_an_optimizer_fault_replays(tmp_path):
    def build():
        return Net(nn.Embedding(5, 4)).half()

    incident, model = save(tmp_path, build(), torch.tensor([0])), build()
    with pytest.raises(ValueError, match="optimizer="):
        incident.replay(model)
    again = load_incident(incident.path).replay(
        model, optimizer=torch.optim.Adam(model.parameters())
    )
    assert (fields(again), again.op) == (fields(incident), "aten.addcdiv_.default")


def test_weights_over_the_limit_are_left_out(tmp_path):
    case = BY_NAME["linear_overflows"]
    incident, model = (
        save(tmp_path, case.build(), case.batch, run=False, max_weight_bytes=31),
        case.build(),
    )
    assert not list(incident.path.glob("weights*"))
    assert incident.replay(model).op == incident.op
    model.block.fc.weight.data.zero_()
    assert "the model's own were used" in str(incident.replay(model))
    assert incident.replay(model).verdict == "clean"


def test_a_replay_that_lacks_something_says_what(saved, tmp_path):
    model = BY_NAME["linear_overflows"].build()
    with pytest.raises(ValueError, match="Pass the same step function"):
        saved.replay(model)
    with pytest.raises(
        ValueError, match=r"block.fc.weight is torch.float32 \[4, 4\] in this model"
    ):
        saved.replay(model.float(), backward(model))
    model = Net(Block(lambda self, x: self.fc(x[0]) / 0))
    with pytest.raises(ValueError, match="batch held a range"):
        save(tmp_path, model, [torch.ones(4), range(2)], run=False).replay(model)


def edit_index(**changes):
    return lambda text: json.dumps(json.loads(text) | changes).encode()


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("incident.json", edit_index(format_version=3), "format version 3, but .* Upgrade pystate"),
        ("incident.json", edit_index(step="x"), "incident.json is damaged"),
        ("incident.json", lambda text: text[:50], "incident.json is damaged"),
        ("incident.json", None, "is no incident"),
        ("weights.safetensors", lambda data: data[:-1] + b"\1", "weights.safetensors is damaged"),
        ("step.safetensors", lambda data: data[:20], "step.safetensors is damaged"),
        ("step.json", None, "step.json is missing"),
    ],
)
def test_a_damaged_or_newer_incident_is_a_clear_error(saved, name, edit, message):
    file = saved.path / name
    file.write_bytes(edit(file.read_bytes())) if edit else file.unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_incident(saved.path)


def test_failing_to_save_hides_nothing_and_leaves_nothing(tmp_path, monkeypatch):
    case = BY_NAME["linear_overflows"]
    assert "could not be saved" in str(save(__file__, case.build(), case.batch))
    monkeypatch.setattr("safetensors.torch.save_file", lambda *_: 1 / 0)
    incident = save(tmp_path, case.build(), case.batch)
    assert (incident.op, incident.path, list(tmp_path.iterdir())) == ("aten.mm.default", None, [])


def test_an_incident_of_format_version_1_still_replays(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "data" / "incident-v1", tmp_path / "old")
    incident, model = load_incident(folder), BY_NAME["overflow_into_batch_norm"].build()
    again = incident.replay(model, backward(model))
    assert (
        fields(again)[:5]
        == fields(incident)[:5]
        == [0, 0, "forward", "block.fc", "aten.mm.default"]
    )


def test_a_saved_call_keeps_the_field_names_of_its_format(saved):
    sample = Path(__file__).parent / "data" / "incident-v2"
    new, old = (read_step(folder)["recordings"][0] for folder in (saved.path, sample))
    assert {"seeds", "glimpse", "devices", *old} == set(new)


def test_an_archive_keeps_values_and_structure(tmp_path):
    @dataclass
    class Sample:
        ids: torch.Tensor

    shared = torch.arange(6.0).view(2, 3)
    tensors = [shared, shared.T, shared.bfloat16(), shared.cdouble().conj(), shared.to_sparse()]
    plain = {1: (None, "a", -np.inf), (2, 3): {4}, "c": Counter([5]), "d": torch.float16}
    value = [
        tensors,
        plain,
        namedtuple("P", "x")(np.float32(2)),
        Sample(shared[0]),
        np.eye(2)[::-1],
    ]
    back = read_archive(tmp_path, "x", write_archive(tmp_path, "x", value))
    torch.testing.assert_close(
        [back[0], back[3].ids, back[4]], [tensors, shared[0], value[4].copy()], check_device=False
    )
    assert (repr(back[1]), repr(back[2].x)) == (repr(plain), repr(np.float32(2)))
    with pytest.raises(TypeError, match=r"x\.key\.0 is a object"):
        write_archive(tmp_path, "x", {"key": [object()]}, strict=True)


def test_every_file_is_as_readable_as_the_index_and_an_unused_step_is_noted(tmp_path):
    case = BY_NAME["log_in_the_other_branch"]
    model = case.build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, out=tmp_path):
        model(case.batch).backward()
        with pytest.raises(NonFiniteError) as caught:
            optimizer.step()
    incident = caught.value.incident
    assert len({file.stat().st_mode for file in incident.path.iterdir()}) == 1
    assert "step was not used" in str(incident.replay(model, backward(model)))
    assert "step was not used" not in str(incident.replay(model))
