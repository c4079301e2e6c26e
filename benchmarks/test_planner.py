"""The search on a 7B-parameter Llama, against the export that it starts from."""

import time

import pytest
import torch

from pystate.parallel import Cluster, _layouts, _strategies
from pystate.parallel._graph import build_graph
from pystate.parallel._search import data_parallel, search
from pystate.parallel._settings import SearchSettings
from pystate.parallel._tracing import Call, trace

transformers = pytest.importorskip("transformers")

MESH = 2, 2, 2
IDS = torch.zeros(8, 2048, dtype=torch.long, device="meta")


def llama(layers):
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers))


def searching(model):
    """All that `plan` does between the trace and the report. Returns its own seconds."""
    traced = trace(model, Call((IDS,), {}), torch.device("cpu"))

    def run():
        for cached in (_layouts.route, _layouts.traffic, _strategies._strategy):
            cached.cache_clear()  # a user plans once
        start = time.perf_counter()
        graph = build_graph(traced)
        baseline = data_parallel(graph, MESH, Cluster())
        best = search(graph, MESH, Cluster(), SearchSettings(), baseline, None)
        seconds = time.perf_counter() - start
        assert best.exact
        assert best.seconds <= baseline.seconds
        return seconds

    return run


def test_the_search_against_the_export_and_a_smaller_model(race):
    model = llama(32)
    assert 6.5e9 < sum(one.numel() for one in model.parameters()) < 7.5e9

    def export():
        start = time.perf_counter()
        torch.export.export(model, (IDS,), {"use_cache": False})
        return time.perf_counter() - start

    peers = {"torch.export": export, "8 layers": searching(llama(8))}
    result = race(searching(model), peers, rounds=5, self_timed=True)
    for peer, target in (("torch.export", 3), ("8 layers", 4)):
        result.takes("planner's search, Llama 7B (32 layers) on 2x2x2", peer, at_most=target)
