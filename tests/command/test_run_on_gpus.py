"""`pystate run` on a real model, in transformers' Trainer, in fp16 on two GPUs."""

import json
import os
import sys

import pytest

from tests.command.test_run import PYSTATE_RUN, SCRIPTS, incidents_in, own_lines
from tests.helpers import run

SCRIPT = SCRIPTS / "distilgpt2.py"


@pytest.mark.slow
@pytest.mark.two_gpus
def test_it_is_harmless_then_names_the_line_on_a_full_card_and_replays_without_a_gpu(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    weights = hub.try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors")
    if hub.constants.HF_HUB_OFFLINE and weights is None:
        pytest.skip("needs distilgpt2, which is not in the cache")
    two = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2]
    options = {"cwd": tmp_path, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(two)}}
    bare, watched = (run(*way, SCRIPT, **options) for way in ([sys.executable], PYSTATE_RUN))
    initial, trained, peak_bytes = json.loads(bare.stdout)
    assert json.loads(watched.stdout)[1] == trained != initial
    assert len(own_lines(watched)) == 2
    assert watched.stderr.count("Warning") == bare.stderr.count("Warning")

    card_bytes = str(round(peak_bytes / 0.85))
    faulty = run(*PYSTATE_RUN, SCRIPT, "faulty", card_bytes, check=False, **options)
    (incident,) = incidents_in(tmp_path / "incidents")
    assert (faulty.returncode, incident.file, incident.rows) == (1, str(SCRIPT), [3])
    assert SCRIPT.read_text().splitlines()[incident.line - 1].endswith("# culprit")
    assert "memory" not in str(incident)

    command = "-m", "pystate", "replay", incident.path, "--model", "distilgpt2:build"
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    again = run(sys.executable, *command, cwd=SCRIPTS, env=no_gpu).stdout
    assert again.splitlines()[:3] == str(incident).splitlines()[:3]
    assert "This replay ran on cpu, but the step ran on cuda." in again
