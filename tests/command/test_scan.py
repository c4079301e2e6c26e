import json
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from pystate.cli import _scan, main


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(_scan, "_PIECE_BYTES", 400_000)
    bad = torch.ones(500_000, dtype=torch.bfloat16)
    bad[[0, -1]] = torch.nan
    save_file({"fine": torch.ones(3), "ids": torch.arange(3)}, tmp_path / "a.safetensors")
    save_file({"bad": bad}, tmp_path / "b.safetensors")
    shards = {"fine": "a.safetensors", "bad": "b.safetensors"}
    (tmp_path / "m.index.json").write_text(json.dumps({"weight_map": shards}))
    torch.save({"state": [{"m": torch.tensor([1, -torch.inf])}], "step": 1}, tmp_path / "c.pt")
    return tmp_path


def test_it_lists_the_bad_tensors_of_shards_and_pt_files(folder, capsys):
    assert main(["scan", str(folder / "a.safetensors")]) == 0
    assert main(["scan", str(folder / "m.index.json"), str(folder / "c.pt")]) == 1
    assert capsys.readouterr().out.splitlines() == [
        f"{folder}/b.safetensors: bad: 2 NaN among 500000",
        f"{folder}/c.pt: state.0.m: 1 -inf among 2",
    ]


def test_a_folder_includes_pth_tar_files_and_the_files_are_counted(tmp_path, capsys):
    torch.save({"w": torch.ones(2)}, tmp_path / "last.pt")
    torch.save({"w": torch.tensor(torch.nan)}, tmp_path / "model_best.pth.tar")
    assert main(["scan", str(tmp_path)]) == 1
    assert capsys.readouterr().err == "1 of 2 tensors hold a NaN or inf, in 2 files.\n"


def test_an_unreadable_file_gives_2_and_the_others_are_still_scanned(folder, capsys):
    torch.save(print, folder / "code.pt")
    (folder / "a.safetensors").write_bytes((folder / "a.safetensors").read_bytes()[:-1])
    assert main(["scan", "--json", str(folder), str(folder / "absent.pt")]) == 2
    result = json.loads(capsys.readouterr().out)
    assert [len(result[key]) for key in ("not_finite", "unreadable")] == [2, 3]


def test_a_folder_of_checkpoints_with_numpy_values_in_them(tmp_path, capsys):
    (checkpoint := tmp_path / "checkpoint-12").mkdir()
    state = {"numpy": np.random.get_state(), "best": np.float32(1), "cpu": torch.get_rng_state()}
    torch.save(state, checkpoint / "rng_state.pth")
    assert main(["scan", str(tmp_path)]) == 0
    assert "0 of 2 tensors" in capsys.readouterr().err
    torch.save(torch.nn.Linear(1, 1), checkpoint / "rng_state.pth")
    assert main(["scan", str(tmp_path)]) == 2
    assert capsys.readouterr().err.endswith(
        "pickled torch.nn.modules.linear.Linear, and loading that could run code. "
        "Save the state_dict by itself.\n"
    )


def test_an_fp4_tensor_does_not_stop_the_others(tmp_path, capsys):
    packed = torch.zeros(2, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file(
        state := {"packed": packed, "bad": torch.tensor([torch.nan])}, tmp_path / "a.safetensors"
    )
    torch.save(state, tmp_path / "b.pt")
    assert main(["scan", str(tmp_path)]) == 1
    assert "2 of 4 tensors" in capsys.readouterr().err


def test_a_file_from_numpy_1_is_read(tmp_path):
    torch.save({"best": np.float32(1), "order": np.arange(3), "x": torch.ones(1)}, tmp_path / "a")
    with zipfile.ZipFile(tmp_path / "a") as new, zipfile.ZipFile(tmp_path / "b.pt", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    assert main(["scan", str(tmp_path / "b.pt")]) == 0


def test_a_deeply_nested_index_is_refused(tmp_path, capsys):
    (index := tmp_path / "m.index.json").write_text("[" * 100_000)
    assert main(["scan", str(index)]) == 2
    assert "nested too deeply" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.pt", "deep/er/a.pt", "a.npy", "sub/a.npz"])
@pytest.mark.parametrize("dtype", ["<f2", ">f4", "c16"])
def test_a_nan_in_an_array_is_found_at_any_depth(tmp_path, capsys, name, dtype):
    torch.save({"w": torch.ones(2)}, tmp_path / "clean.pt")
    (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "loop").symlink_to(tmp_path)
    array = np.array([[1, np.nan], [2, 3]], dtype).T
    savers = {".pt": lambda f, a: torch.save({"mean": a}, f), ".npy": np.save, ".npz": np.savez}
    savers[file.suffix](file, array)
    assert main(["scan", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().out.splitlines()
    assert (line.startswith(str(file)), line.endswith("1 NaN among 4")) == (True, True)


@pytest.mark.parametrize(("name", "status"), [("mask", 0), ("h.*.mask", 0), ("mas", 1), ("w", 1)])
def test_a_deliberate_inf_can_be_ignored_by_name(tmp_path, name, status):
    torch.save({"h.0.mask": torch.tensor([-torch.inf]), "w": torch.ones(1)}, tmp_path / "a.pt")
    assert main(["scan", "--ignore", name, str(tmp_path)]) == status


def test_shards_that_cannot_be_read_are_not_passed_over(tmp_path, capsys):
    torch.save({"w": torch.ones(2)}, tmp_path / "clean.pt")
    (tmp_path / "__0_0.distcp").write_bytes(b"PK")
    assert (main(["scan", str(tmp_path)]), "dcp_to_torch_save" in capsys.readouterr().err) == (
        2,
        True,
    )
