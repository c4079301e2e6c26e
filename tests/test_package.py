"""The package as a whole: its imports, its commands and its examples."""

import ast
import importlib
from collections import Counter

import pytest
import torch

import pystate
from pystate.cli import main
from tests.helpers import ROOT, run_example, run_python


def test_importing_it_loads_nothing_heavy():
    code = "import sys, pystate; print(*{'torch', 'numpy'} & sys.modules.keys())"
    assert run_python(code).stdout.strip() == ""


def test_its_names_need_no_peer_and_start_no_cuda_context():
    code = """
        import sys, torch
        from pystate import *
        scan(torch.ones(3))
        heavy = {"transformers", "accelerate", "datasets", "torch.distributed.tensor"}
        print(sorted(heavy & sys.modules.keys()), torch.cuda.is_initialized())
    """
    assert run_python(code).stdout.strip() == "[] False"


@pytest.mark.parametrize("package", pystate._EXPORTS)
def test_the_top_level_offers_what_each_package_lists(package):
    assert sorted(pystate._EXPORTS[package]) == sorted(
        importlib.import_module(f"pystate.{package}").__all__
    )


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Accelerator'"):
        _ = pystate.Accelerator


def test_the_demo_goes_nan_and_names_the_line(capsys, tmp_path):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    assert len(list(tmp_path.glob("*/report.html"))) == 1
    assert "return (a - b).square().sum(-1).sqrt()" in capsys.readouterr().out


def test_the_doctor_prints_what_build_info_holds(capsys):
    assert main(["doctor"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    info = pystate.build_info()
    assert rows["torch"] == torch.__version__
    assert rows["cpu_isa"].startswith(info["cpu_isa"])
    assert rows["cuda"].startswith(info.cuda or "not built")


@pytest.mark.slow
def test_the_t5_example_finds_the_overflow_in_real_weights():
    report = run_example("t5.py").stdout.partition("Detected inf/nan")[2]
    assert "encoder.block.5.layer.1.DenseReluDense.wo Linear" in report
    assert " inf output" in report


def test_no_two_internal_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for file in (ROOT / "pystate").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    # Each integration has a public WatchCallback, for its own trainer.
    assert {name for name, count in names.items() if count > 1} == {"WatchCallback"}
