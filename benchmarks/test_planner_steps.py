"""The cost model against a clock: a plan, DDP and FSDP2, on two ranks with one thread each."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.race import OURS
from pystate.parallel import Cluster, plan
from pystate.parallel._baselines import _layers_of
from tests.ranks import started

transformers = pytest.importorskip("transformers")

_steps = {}  # In each rank, a function for each way to run the present model.


def wide_mlp():
    layers = [
        part for _ in range(2) for part in (nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 1024))
    ]
    return nn.Sequential(*layers), torch.randn(64, 1024)


def convolutions():
    widths = [(3, 32), (32, 64), (64, 64), (64, 64)]
    blocks = [nn.Sequential(nn.Conv2d(*pair, 3, padding=1), nn.ReLU()) for pair in widths]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*blocks, *head), torch.randn(32, 3, 32, 32)


class LanguageLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss


def llama():
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=4096, num_attention_heads=4, **sizes)
    return LanguageLoss(transformers.LlamaForCausalLM(config)), torch.randint(4096, (4, 128))


MODELS = {"a wide MLP": wide_mlp, "a small CNN": convolutions, "a small Llama": llama}


def prepare(make):
    """Returns the modelled seconds of each way, once all are seen to give the same gradients."""
    from torch.distributed.fsdp import fully_shard

    def build():
        torch.manual_seed(0)
        return make()

    def stepper(model, batch):
        def step():
            model.zero_grad()
            output = model(batch)
            (output.square().mean() if output.ndim else output).backward()
            return model

        return step

    torch.set_num_threads(1)
    cluster, (model, batch) = Cluster.measure(), build()
    made, own = plan(model, (batch,), 2, cluster), batch.chunk(2)[dist.get_rank()]
    sharded = build()[0]
    for part in (*(x for x in _layers_of(sharded) if list(x.parameters())), sharded):
        fully_shard(part)
    _steps["plan"] = stepper(made.apply(model), batch)
    _steps["DDP"] = stepper(nn.parallel.DistributedDataParallel(build()[0]), own)
    _steps["FSDP2"] = stepper(sharded, own)
    expected = [one.grad for one in stepper(model, batch)().parameters()]
    for step in [*_steps.values()] * 2:
        found = [getattr(x.grad, "full_tensor", x.grad.clone)() for x in step().parameters()]
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)
    return {"plan": made.seconds, **{name: one.seconds for name, one in made.baselines.items()}}


def seconds_of(way):
    dist.barrier()
    start = time.perf_counter()
    _steps[way]()
    return time.perf_counter() - start


@pytest.mark.parametrize("name", MODELS)
def test_modelled_against_measured(race, name):
    with started(2) as ranks:
        modelled = ranks.run(prepare, MODELS[name], seconds=300)[0]
        ways = {way: lambda way=way: max(ranks.run(seconds_of, way)) for way in modelled}
        result = race(ways.pop("plan"), ways, rounds=25, self_timed=True)
    work = f"a step of {name} on 2 ranks"
    for way in ways:
        result.takes(f"{work}, as planned", way)
    for way, seconds in modelled.items():
        result.predicted(f"{work}, {way}: modelled", OURS if way == "plan" else way, seconds)
