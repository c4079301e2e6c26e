import copy

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

import pystate
from benchmarks.race import on_a_gpu
from pystate._common.nested import tensor_leaves

transformers = pytest.importorskip("transformers")
original = pytest.importorskip("transformers.debug_utils")


def race_hooks(race, model, ids, seconds):
    """Races three models that share their weights: bare, under our hooks and under theirs."""
    weights = {id(parameter): parameter for parameter in model.parameters()}
    ours, theirs = (copy.deepcopy(model, dict(weights)) for _ in range(2))
    debuggers = pystate.DebugUnderflowOverflow(ours), original.DebugUnderflowOverflow(theirs)

    @torch.no_grad()
    def forward(model):
        return model(input_ids=ids, decoder_input_ids=ids).logits[0, 0, 0].item()

    assert forward(ours) == forward(theirs) == forward(model)
    assert debuggers[0].frames == list(debuggers[1].frames)
    peers = {"no hooks": lambda: forward(model), "transformers": lambda: forward(theirs)}
    return race(lambda: forward(ours), peers, 301, seconds=seconds, slow=["transformers"])


def bytes_scanned(model, ids):
    """The parameters, arguments and results of every module call."""
    sizes = []

    def count(module, args, kwargs, output):
        values = tensor_leaves([list(module.parameters(recurse=False)), args, kwargs, output])
        sizes.extend(x.nbytes for x in {x for _, x in values})

    with torch.no_grad(), register_module_forward_hook(count, with_kwargs=True):
        model(input_ids=ids, decoder_input_ids=ids)
    return sum(sizes)


@pytest.mark.parametrize(
    ("shape", "slowdown", "share"), [((4, 128), None, 1 / 20), ((1, 16), 1.15, None)]
)
def test_t5_small(race, shape, slowdown, share):
    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small").eval()
    ids = torch.randint(2, 32000, shape)
    result = race_hooks(race, model, ids, seconds=60 if share else 30)
    work = f"DebugUnderflowOverflow, t5-small forward, {shape[0]}x{shape[1]}"
    result.takes(work, "no hooks", at_most=slowdown)
    result.adds(work, "no hooks", "transformers", at_most=share, reads=bytes_scanned(model, ids))
    if share:
        result.draw("Overflow hooks on a t5-small forward")


@pytest.mark.gpu
def test_t5_on_the_gpu(race):
    config = transformers.T5Config(**on_a_gpu({}, {"num_layers": 1, "d_model": 16, "d_ff": 16}))
    model = transformers.T5ForConditionalGeneration(config).cuda().eval()
    ids = torch.randint(2, 32000, (4, on_a_gpu(128, 4)), device="cuda")
    result = race_hooks(race, model, ids, seconds=10)
    result.takes("GPU T5 forward, 4x128", "no hooks")
    result.adds("GPU T5 forward, 4x128", "no hooks", "transformers", at_most=1 / 20)
