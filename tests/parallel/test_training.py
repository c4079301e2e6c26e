"""Sharded models on real ranks, against one process."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pystate import PartialState
from pystate.parallel import Plan, plan
from pystate.parallel._costs import list_collectives
from pystate.parallel._search import all_candidates
from pystate.parallel._settings import SearchSettings
from pystate.trainer._data.batches import to_device
from tests.parallel.models import SLOW, Lambda, batch_for, build, call, graph_of, whole
from tests.ranks import started

pytest.importorskip("transformers")

MODELS = "mlp", "cnn", "llama", "gpt2"
KINDS = {"allreduce_": "all_reduce", "allgather_": "all_gather", "broadcast_": "broadcast"}


class Collectives(TorchDispatchMode):
    """Counts what reaches the process group, by kind, number of ranks and bytes."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace:
            name = func.__name__.partition(".")[0]
            group = next(one for one in args if isinstance(one, torch.ScriptObject))
            size = torch.distributed.ProcessGroup.unbox(group).size()
            tensors = {"allgather_": args[0][0], "reduce_scatter_": None}.get(name, args[0])
            moved = sum(one.nbytes for one in tensors or args[1][0])
            self.seen[KINDS.get(name, name[:-1]), size, moved] += 1
        return func(*args, **(kwargs or {}))


def predicted(made, phase):
    return Counter((x.kind, x.devices, x.bytes) for x in made.collectives if x.phase == phase)


def train(name, made=None, steps=3):
    """Returns what must equal one process's, and the collectives of the last step."""
    model = made.apply(build(name)) if made else build(name)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=True)
    history = []
    for step in range(steps):
        torch.manual_seed(step)
        counting = Collectives if step == steps - 1 else nullcontext  # the first also traces
        with counting() as forward:
            loss, output = call(model, batch_for(name, seed=step))
        with counting() as backward:
            loss.backward()
        assert type(output) is torch.Tensor
        gradients = {key: whole(one.grad) for key, one in model.named_parameters()}
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        history.append((whole(loss), whole(output), gradients, whole(norm)))
    weights = {key: whole(one) for key, one in model.state_dict().items()}
    held = made and sum(one.to_local().nbytes for one in model.parameters())
    return (history, weights), (forward.seen, backward.seen, held)


def check(ranks, name, made, steps):
    expected, _ = train(name, steps=steps)
    for result, counted in ranks.run(train, name, made, steps):
        torch.testing.assert_close(result, expected, atol=2e-5, rtol=1e-4)
        forward, backward = predicted(made, "forward"), predicted(made, "backward")
        assert counted == (forward, backward, made.parameter_bytes)


@cache
def planned(name, size):
    return plan(build(name), batch_for(name), size, SLOW)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_training_equals_one_process_and_runs_the_predicted_collectives(group, size, name):
    made = planned(name, size)
    assert made.collectives
    assert not made.unknown_operations
    check(group(size), name, made, steps=3)


@pytest.mark.two_gpus
@pytest.mark.parametrize("name", MODELS)
def test_a_plan_of_a_model_on_a_gpu_trains_over_nccl_as_on_one(group, name):
    def check_on_this_gpu():
        device = PartialState().device

        def run(made):
            model = build(name).to(device).eval()
            model = made.apply(model) if made else model
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for step in range(2):
                loss, output = call(model, to_device(batch_for(name, seed=step), device))
                loss.backward()
                optimizer.step()
            return whole(output), [whole(one) for one in model.parameters()]

        made = plan(build(name).to(device).eval(), to_device(batch_for(name), device), 2, SLOW)
        assert (bool(made.collectives), bool(made.unknown_operations)) == (True, False)
        torch.testing.assert_close(run(made), run(None), atol=2e-3, rtol=2e-3)  # cuDNN uses TF32.

    group(2).run(check_on_this_gpu)


def drawn_at_random(name, size, seed):
    """A legal plan that no search would make, to reach every rule and conversion."""
    record, generator = planned(name, size)._record, np.random.default_rng(seed)
    graph = graph_of(build(name), batch_for(name))
    legal = all_candidates(graph, record.mesh, SearchSettings(fully_use_devices=False))
    choices = {op: legal[op][generator.integers(len(legal[op]))] for op in graph.ops}
    stored = {
        op.source: record.parameters[op.source]._replace(layout=choices[op])
        for op in graph.ops
        if op.role == "parameter"
    }
    by_name = {op.name: choice for op, choice in choices.items()}
    collectives = tuple(list_collectives(graph, choices, record.mesh))
    return Plan(replace(record, parameters=stored, choices=by_name, collectives=collectives))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seed"),
    [("llama", 0), ("cnn", 0), ("cnn", 1), ("oddities", 0), ("oddities", 1)],
)
def test_any_legal_choice_of_cuts_gives_the_same_results(group, name, seed):
    check(group(4), name, drawn_at_random(name, 4, seed), steps=2)


@pytest.mark.slow
def test_a_mesh_of_three_axes():
    with started(8) as ranks:
        for made in (planned("mlp", 8), drawn_at_random("mlp", 8, 0)):
            check(ranks, "mlp", made, steps=2)


@pytest.mark.parametrize(("name", "size"), [("cnn", 4), ("gpt2", 2)])
def test_a_short_batch_and_evaluation_mode_work(group, name, size):
    def run(made=None):
        model = made.apply(build(name)) if made else build(name)
        loss, output = call(model, batch_for(name, rows=3))
        loss.backward()
        gradients = [whole(one.grad) for one in model.parameters()]
        with torch.inference_mode():
            return whole(output), gradients, call(model.eval(), batch_for(name))

    for result in group(size).run(run, planned(name, size)):
        torch.testing.assert_close(result, run(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("rows", "reduction"), [(1, "sum"), (6, "mean"), (6, "none")])
def test_a_loss_over_classes_that_are_cut_needs_no_logits_gathered(group, rows, reduction):
    def make():
        def forward(self, x, labels):
            scores = self.head(x) + self.mask
            return F.cross_entropy(scores, labels, self.classes, reduction=reduction)

        torch.manual_seed(0)
        mask = torch.zeros(64).masked_fill(torch.arange(64) < 32, -torch.inf)
        return Lambda(forward, head=nn.Linear(15, 64), classes=torch.rand(64), mask=mask)

    def run(made=None):
        model = made.apply(make()) if made else make()
        model(*batch)
        with Collectives() as counted:
            (loss := model(*batch)).sum().backward()
        return (whole(loss), whole(model.head.weight.grad)), counted.seen

    batch = torch.randn(rows, 15), torch.tensor([40, -100, 63, 32, 48, 47][:rows])
    made = plan(make(), batch, 4, replace(SLOW, bandwidth=1e6))
    assert made.parameter_cuts["head.weight"] == (4, 1)
    assert max(one.bytes for one in made.collectives) <= rows * 4 * 4
    for result, seen in group(4).run(run, made):
        torch.testing.assert_close(result, run()[0])
        assert seen == predicted(made, "forward") + predicted(made, "backward")
