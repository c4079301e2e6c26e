"""What the search finds. No process group is involved."""

import itertools
import math
import re

import pytest
import torch
from torch import nn

from pystate.parallel import Cluster, _elimination, plan
from pystate.parallel._layouts import REPLICATED
from pystate.parallel._problem import Problem
from pystate.parallel._search import all_candidates
from pystate.parallel._settings import SearchSettings
from tests.parallel.models import SLOW, Lambda, graph_of, llama, mlp


def residual():
    return Lambda(lambda self, x: (y := x @ self.w) + y.tanh(), w=nn.Parameter(torch.ones(4, 6)))


@pytest.mark.parametrize("bandwidth", [1e5, 1e7, 1e9])
@pytest.mark.parametrize(
    ("make", "mesh"),
    [
        (residual, (2,)),
        (lambda: nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2, False)), (2,)),
        (lambda: nn.Sequential(nn.Linear(4, 12, False), nn.Softmax(-1)), (3, 2)),
    ],
)
def test_the_search_equals_brute_force(make, mesh, bandwidth):
    batch, cluster = (torch.ones(6, 4),), Cluster(1e6, bandwidth, 1e-5, 1e8)
    graph = graph_of(make(), batch)
    domains = all_candidates(graph, mesh, SearchSettings())
    problem = Problem(graph, domains, mesh, cluster)
    everything = itertools.product(*(range(len(domains[op])) for op in graph.ops))
    least = min(problem.cost(values)[0] for values in everything)
    made = plan(make(), batch, mesh, cluster)
    assert made.exact
    assert made.seconds == pytest.approx(least, rel=1e-12)


def test_the_time_of_data_parallelism_is_what_one_works_out_by_hand():
    cluster = Cluster(compute=1e6, bandwidth=1e5, latency=0.01, memory_bandwidth=1e15)
    made = plan(nn.Linear(16, 32, bias=False), (torch.ones(8, 16),), 4, cluster)
    compute = 3 * 2 * 8 * 16 * 32 / 4 / 1e6
    gather_the_output = 0.01 + 3 / 4 * (8 * 32 * 4) / 1e5
    reduce_the_gradient = 0.01 + 2 * 3 / 4 * (16 * 32 * 4) / 1e5
    expected = compute + gather_the_output + reduce_the_gradient
    assert made.data_parallel_seconds == pytest.approx(expected)


def test_two_products_of_inputs_are_cut_by_rows():
    model = Lambda(lambda _, x, y, z: x @ y @ z)
    made = plan(model, (torch.ones(128, 32), torch.ones(32, 64), torch.ones(64, 64)), 16, SLOW)
    assert made.seconds == pytest.approx(made.data_parallel_seconds)
    assert [(one.kind, one.devices) for one in made.collectives] == [("all_gather", 16)]


def test_a_head_flips_from_data_parallel_to_being_cut_by_class_as_it_grows():
    def made(classes):
        def forward(self, images, labels):
            return nn.functional.cross_entropy(self.head(self.body(images).mean((2, 3))), labels)

        with torch.device("meta"):
            body = nn.Sequential(nn.Conv2d(3, 63, 7), nn.ReLU(), nn.Conv2d(63, 511, 3))
            model = Lambda(forward, body=body, head=nn.Linear(511, classes))
            batch = torch.empty(1024, 3, 32, 32), torch.empty(1024, dtype=torch.long)
        return plan(model, batch, 8, Cluster(latency=1e-6))

    small, large = made(16), made(65536)
    assert small.parameter_cuts["head.weight"] == (1, 1)
    assert small.seconds == pytest.approx(small.data_parallel_seconds)
    assert large.parameter_cuts["head.weight"] == (8, 1)
    assert large.parameter_cuts["body.2.weight"] == (1, 1, 1, 1)
    assert large.seconds < large.data_parallel_seconds / 2


@pytest.mark.parametrize(("rows", "bandwidth"), [(4, 1e11), (256, 1e10)])
def test_llama_costs_no_more_than_data_parallelism_or_the_plan_of_transformers(rows, bandwidth):
    pytest.importorskip("transformers")
    with torch.device("meta"):
        model = llama(hidden_size=4096, intermediate_size=11008, vocab_size=32000)
        batch = {"input_ids": torch.zeros(rows, 512, dtype=torch.long)}
    cluster, mesh = Cluster(bandwidth=bandwidth), (2, 2)
    made = plan(model, batch, mesh, cluster)

    # Only their linear layers are pinned. All else is as cheap as it can be, which favours them.
    graph, pinned = graph_of(model, batch), 0
    domains = all_candidates(graph, mesh, SearchSettings())
    for op in graph.ops:
        weight = op.inputs[1] if op.rule and op.rule.family == "matmul" else None
        if weight is not None and weight.role == "parameter":
            style = model.tp_plan[re.sub(r"\d+", "*", weight.source).removesuffix(".weight")]
            label, dim = (3, 1) if style == "rowwise" else (2, 0)
            domains[op], domains[weight], pinned = ((label, label),), ((dim, dim),), pinned + 1
        elif op.role == "parameter":
            domains[op] = ((REPLICATED, REPLICATED),)
    theirs = Problem(graph, domains, mesh, cluster).solve().seconds
    assert pinned == 15
    assert made.exact
    assert made.seconds <= min(theirs, made.data_parallel_seconds) * (1 + 1e-12)
    assert made.seconds < max(theirs, made.data_parallel_seconds) * 0.9


def test_layers_that_share_an_input_share_the_reduction_of_its_gradient():
    def forward(self, x):
        return self.down(self.gate(x) * self.up(x))

    layers = {name: nn.Linear(15, 512, False) for name in ("gate", "up")}
    model = Lambda(forward, **layers, down=nn.Linear(512, 15, False))
    made = plan(model, (torch.ones(1, 15, requires_grad=True),), 2, SLOW)
    found = [(one.phase, one.kind) for one in made.collectives]
    assert found == [("forward", "all_reduce"), ("backward", "all_reduce")]


def test_a_memory_limit_buys_memory_with_time_and_the_error_says_how_much_would_do():
    def within(limit):
        return plan(mlp(256), (torch.ones(8, 16),), 4, memory_limit=limit)

    free = within(None)
    assert within(free.memory_bytes) == free
    with pytest.raises(ValueError, match=r"nothing fits in memory_limit=100 ") as raised:
        within(100)
    needed = int(re.search(r"needs (\d+)", str(raised.value))[1])
    tight = within(needed)
    assert tight.memory_bytes == needed < free.memory_bytes / 3
    assert tight.seconds > free.seconds
    assert not tight.exact
    with pytest.raises(ValueError, match="nothing fits"):
        within(needed - 1)


def test_a_table_that_is_too_large_costs_exactness_but_never_more_than_data_parallelism(
    monkeypatch,
):
    monkeypatch.setattr(_elimination, "LARGEST_TABLE", 20)
    made = plan(residual(), (torch.ones(8, 4),), 4, SLOW)
    assert "not exact" in str(made)
    assert made.seconds <= made.data_parallel_seconds


def test_without_gradients_the_plan_is_for_a_forward_pass():
    training = plan(mlp(), (torch.ones(8, 16),), 2, SLOW)
    with torch.no_grad():
        inference = plan(mlp(), (torch.ones(8, 16),), 2, SLOW)
    assert {one.phase for one in inference.collectives} == {"forward"}
    assert inference.seconds < training.seconds / 2
    assert inference.memory_bytes < training.memory_bytes / 2


@pytest.mark.parametrize("devices", [1, 3, 6, 64])
def test_any_number_of_devices_is_used(devices):
    model = nn.Linear(7, 192, bias=False)
    made = plan(model, (torch.ones(1, 7),), devices, SLOW)
    assert made.devices == math.prod(made.parameter_cuts["weight"]) == devices
