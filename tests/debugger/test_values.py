"""What a dump keeps of each tensor: modules' outputs, shared bytes, or a summary."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from pystate.debugger import DumpAnalyzer, DumpError, TensorOverflowCondition, Watchpoint, record

pytestmark = pytest.mark.usefixtures("default_device")

DATA = Path(__file__).parent / "data"


def only(dump, name, iteration=0, slot=0):
    pattern = f"^{name}$"
    (found,) = dump.select_tensors(pattern, use_regex=True, iterations=iteration, slots=[slot])
    return found


def size_of(folder):
    return sum(one.stat().st_size for one in folder.rglob("*") if one.is_file())


class Viewer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(256, 256)

    def forward(self, x):
        weight = self.fc.weight
        return self.fc(self.fc(x)), weight.T[3:200:2], weight[5].expand(7, -1)


def test_outputs_go_by_the_modules_names_and_views_read_back_whole(tmp_path):
    model, x = Viewer(), torch.randn(2, 256)
    with record(model, tmp_path):
        outputs = model(x)
    dump = DumpAnalyzer(tmp_path)
    assert np.array_equal(only(dump, "Outputs/fc").value(), model.fc(x).numpy(force=True))
    assert np.array_equal(only(dump, "Outputs/fc#2").value(), outputs[0].numpy(force=True))
    for slot, output in enumerate(outputs):
        assert np.array_equal(
            only(dump, r"Outputs/\(model\)", slot=slot).value(), output.numpy(force=True)
        )


def test_an_unchanged_weight_is_stored_once_and_a_silent_write_is_seen(tmp_path):
    model = Viewer()
    with record(model, tmp_path):
        for iteration in range(6):
            if iteration == 4:
                model.fc.weight.data[9, 9] = 7
            model(torch.randn(2, 256))
    assert 2 < size_of(tmp_path) / model.fc.weight.nbytes < 2.5
    dump = DumpAnalyzer(tmp_path)
    changed = [only(dump, "fc.weight", one).value()[9, 9] == 7 for one in range(6)]
    assert changed == [False] * 4 + [True] * 2


def test_a_summary_says_the_same_as_the_whole_tensor(tmp_path):
    model, x = Viewer(), torch.randn(2, 256)
    x[1, 1] = torch.nan
    for values in ("full", "summary"):
        with record(model, tmp_path / values, values=values):
            model(x)
    full, short = (DumpAnalyzer(tmp_path / one) for one in ("full", "summary"))
    summary = only(short, "Outputs/fc").summary()
    expected = model.fc(x)[0].numpy(force=True)
    assert (summary.shape, summary.nonfinite_count) == ((2, 256), 256)
    assert summary.norm == pytest.approx(np.linalg.norm(expected))
    assert summary.largest == abs(expected).max()
    assert summary.checksum == only(full, "Outputs/fc").summary().checksum
    assert only(short, "Outputs/fc").value() is None
    assert size_of(tmp_path / "summary") < 20_000
    with pytest.raises(DumpError, match="only summaries"):
        short.check_watchpoints([Watchpoint(short.select_tensors(""), TensorOverflowCondition())])


def test_dumps_of_format_version_2_still_open():
    full, short = DumpAnalyzer(DATA / "dump-v2"), DumpAnalyzer(DATA / "dump-v2-summary")
    assert only(full, "weight").value().tolist() == [[2, 3]]
    assert only(full, r"Outputs/\(model\)").value().tolist() == [[5]]
    assert only(short, "weight").summary().norm == pytest.approx(13**0.5)
    assert only(DumpAnalyzer(DATA / "dump-v2-views"), "weight", 1).value()[7, 15] == 127


def test_another_kind_of_values_is_refused(tmp_path):
    with pytest.raises(ValueError, match="values"):
        record(Viewer(), tmp_path, values="stats")
