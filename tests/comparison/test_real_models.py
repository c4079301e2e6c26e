"""`compare` names planted differences, and stays silent about right twins."""

import copy

import pytest
import torch

from pystate import compare
from tests.comparison.planted import PLANTS, batch_for, small_model

pytestmark = pytest.mark.usefixtures("default_device")

KINDS = "decoder", "encoder-decoder", "convolutional"


def blames(result):
    return [(one.module, one.phase) for one in result.divergences]


@pytest.mark.parametrize("name", PLANTS)
def test_a_planted_difference_is_named_and_nothing_else(name):
    plant = PLANTS[name]
    candidate = plant.apply(small_model(plant.kind, "sdpa").eval())
    reference = small_model(plant.kind).eval()
    result = compare(reference, candidate, batch_for(plant.kind), backward=True)
    assert blames(result) == [plant.blame]
    assert not result.close
    assert result.first.error > 4
    assert plant.op is None or result.first.op.startswith(f"aten.{plant.op}.")


@pytest.mark.parametrize("kind", KINDS)
def test_independent_faults_are_all_listed(kind):
    plants = [one for one in PLANTS.values() if one.kind == kind]
    candidate = small_model(kind, "sdpa").eval()
    plants = list({one.blame[0]: one for one in plants}.values())
    for one in plants:
        one.apply(candidate)
    result = compare(small_model(kind).eval(), candidate, batch_for(kind), backward=True)
    assert sorted(blames(result)) == sorted(one.blame for one in plants)
    phases = [one.phase for one in result.divergences]
    assert phases == sorted(phases, key=["weight", "forward", "backward"].index)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_another_attention_dtype_or_layout_is_rounding(kind, dtype, training, device):
    candidate = small_model(kind, "sdpa").to(device, dtype, memory_format=torch.channels_last)
    models = [one.train(training) for one in (small_model(kind), candidate)]
    result = compare(*models, batch_for(kind), backward=True)
    assert result.close, str(result)
    assert (result.first, result.unmatched) == (None, [])
    assert str(result).startswith("The models agree")


def test_bf16_shows_a_large_fault_and_hides_one_below_its_rounding():
    candidate = small_model("decoder", "sdpa").eval().bfloat16()
    PLANTS["exact GELU"].apply(candidate)
    candidate.transformer.h[2].mlp.act = torch.nn.SiLU()
    result = compare(small_model("decoder").eval(), candidate, batch_for("decoder"))
    assert blames(result) == [("transformer.h.2.mlp.act", "forward")]


@pytest.mark.parametrize("kind", KINDS)
def test_both_models_and_the_random_state_are_left_as_they_were(kind):
    models, batch = [small_model(kind), small_model(kind, "sdpa").bfloat16()], batch_for(kind)
    before = copy.deepcopy([one.state_dict() for one in models]), copy.deepcopy(batch)
    attributes = [set(vars(x)) for one in models for x in one.modules()]
    random = torch.get_rng_state()
    compare(*models, batch, backward=True)
    torch.testing.assert_close(([x.state_dict() for x in models], batch), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(x.grad is None for one in models for x in one.parameters())
    assert all(x.training for one in models for x in one.modules())
    assert [set(vars(x)) for one in models for x in one.modules()] == attributes
