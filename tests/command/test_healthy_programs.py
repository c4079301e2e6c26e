"""Programs that only look like mistakes get no alert and no finding, and stay bit-identical."""

import json
import sys
from pathlib import Path

import pytest

from benchmarks.mistakes.scoreboard import alerts_in
from tests.command.forks import python
from tests.helpers import ROOT, run

PROGRAMS = sorted(Path(__file__).with_name("healthy").glob("[a-z]*.py"))
PAUSED = "-m", "pystate", "run", "--hang-after", "3", PROGRAMS[0].with_name("_with_a_pause.py")
LIBRARIES = {
    "diffusers": "diffusers",
    "lightning": "lightning",
    "peft": "peft",
    "sb3": "stable_baselines3",
    "sentence": "sentence_transformers",
    "trainer": "transformers",
    "trl": "trl",
}


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_healthy_program_is_left_in_peace(program, tmp_path):
    if library := LIBRARIES.get(program.stem.partition("_")[0]):
        pytest.importorskip(library)
    options = {"cwd": tmp_path, "ranks": 2 if program.stem.endswith("2ranks") else 1}
    bare, watched = (python(*way, program, **options) for way in ((), PAUSED))
    assert (bare.returncode, watched.returncode, alerts_in(watched)) == (0, 0, []), watched.stderr
    assert bare.stdout.splitlines()[-1] == watched.stdout.splitlines()[-1]
    assert bare.stdout.splitlines()[-1].startswith("weights ")
    assert "failed check" not in watched.stderr

    options["cwd"] = tmp_path / "audit"  # The runs have left files that an audit must spare.
    options["cwd"].mkdir()
    audited = python("-m", "pystate", "audit", "--json", program, **options)
    result = json.loads(audited.stdout)
    assert (audited.returncode, result["findings"]) == (0, []), audited.stderr
    assert [one for one in result["checklist"] if "could not be made" in one["message"]] == []


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("module", "name", "kind"),
    [
        ("loop", "no_zero_grad", "stale gradients"),
        ("experiments", "softmax_over_the_batch", "rows mix"),
    ],
)
def test_on_a_gpu_a_mistake_is_found_and_the_result_is_unchanged(module, name, kind, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        f"""import runpy, sys, torch
from torch import nn
sys.path.insert(0, {str(ROOT)!r})
from benchmarks.mistakes import toys
def on_gpu(build):
    return lambda *args, **kwargs: [one.cuda() for one in build(*args, **kwargs)]
toys.points, toys.series = on_gpu(toys.points), on_gpu(toys.series)
nn.modules.module.register_module_parameter_registration_hook(
    lambda module, name, weight: None if weight is None else nn.Parameter(weight.cuda())
)
runpy.run_module("benchmarks.mistakes.{module}", run_name="__main__")
"""
    )
    command = sys.executable, "-m", "pystate"
    bare = run(sys.executable, script, name, cwd=tmp_path)
    assert run(*command, "run", script, name, cwd=tmp_path).stdout == bare.stdout
    audited = run(
        *command, "audit", "--steps", "12", "--json", script, name, cwd=tmp_path, check=False
    )
    assert [one["kind"] for one in json.loads(audited.stdout)["findings"]] == [kind]
