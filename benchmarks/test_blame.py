"""The time from a NaN to its answer, against the time of a training step."""

import shutil
import time

import pytest
import torch

import pystate
from benchmarks.training import Training, tokens, transformers


def gate_like(output):
    """Ones, but for one token of the second row."""
    gate = torch.ones_like(output[..., :1])
    gate[1, 5] = 0
    return gate


FAULTS = {
    "half of the first block's values": (0, torch.log, "log"),
    "one token in the first block": (0, lambda x: x * gate_like(x) / gate_like(x), "div"),
    "one token in backward": (-1, lambda x: x + (x * gate_like(x)).square().sqrt(), "sqrt"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_from_a_nan_to_a_saved_incident(race, benchmark, tmp_path, fault):
    block, spoil, op = FAULTS[fault]
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    training = Training(model, tokens(model, 4, 8 if benchmark.disabled else 128))
    training.seconds()

    def answer():
        mlp = model.transformer.h[block].mlp
        with (
            mlp.register_forward_hook(lambda module, args, output: spoil(output)),
            pystate.watch(model, training.optimizer, out=tmp_path),
        ):
            model(**training.batch).loss.backward()
            start = time.perf_counter()
            with pytest.raises(pystate.NonFiniteError, match=f"aten.{op}") as caught:
                training.optimizer.step()
            seconds = time.perf_counter() - start
        training.optimizer.zero_grad()
        shutil.rmtree(caught.value.incident.path)
        return seconds

    result = race(answer, {"a step": training.seconds}, 5, self_timed=True)
    result.takes(f"from NaN to answer, distilgpt2 4x128, {fault}", "a step", at_most=3)
