"""Plans as users meet them: printed, saved, and refused."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from pystate.parallel import Cluster, Plan, plan
from tests.helpers import run_python
from tests.parallel.models import SLOW, Lambda, mlp

BATCH = (torch.ones(2, 16),)


def test_importing_it_loads_no_dtensor_and_no_peer():
    code = """
        import sys, pystate.parallel
        print({"transformers", "accelerate", "torch.distributed.tensor"} & sys.modules.keys())
    """
    assert run_python(code).stdout.strip() == "set()"


def test_the_report_shows_cuts_collectives_time_and_memory():
    rows = [" ".join(line.split()) for line in str(plan(mlp(256), BATCH, 4, SLOW)).splitlines()]
    assert rows[0] == "Sequential on 4 devices (mesh 2x2)"
    assert {"0.weight (256, 16) (4, 1)", "forward all_reduce 4 1 64 B"} <= set(rows)
    assert rows[2].startswith("modelled time")
    assert rows[3].endswith("a device (parameters: 6.281 KiB)")


def test_an_unknown_operation_is_listed():
    made = plan(Lambda(lambda self, x: self.net(x).flip(0), net=mlp()), BATCH, 2, SLOW)
    assert made.unknown_operations == {"flip": 1}
    assert "flip (1)" in str(made)


def test_a_meta_model_gets_the_plan_of_a_real_one():
    with torch.device("meta"):
        empty = plan(mlp(), (torch.empty(2, 16),), 4, SLOW)
    assert empty == plan(mlp(), BATCH, 4, SLOW)


def test_planning_leaves_the_model_and_the_generator_alone():
    model = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout())
    state = torch.get_rng_state()
    plan(model, BATCH, 2)
    assert model[0].num_batches_tracked == 0
    assert torch.equal(state, torch.get_rng_state())


def test_ddp_and_fsdp2_are_shown_beside_the_plan():
    def baselines(**speeds):
        cluster = Cluster(**{"compute": 1e6, "bandwidth": 1e30, "latency": 0} | speeds)
        made = plan(mlp(), (torch.ones(8, 16),), 4, cluster)
        assert all(f"with {name}" in str(made) for name in ("DDP", "FSDP2"))
        return made.baselines["DDP"].seconds, made.baselines["FSDP2"].seconds

    work, size = baselines()[0], 4 * sum(one.numel() for one in mlp().parameters())
    assert work == pytest.approx(3 * 2 * 2 * (16 * 32 + 32 * 8) / 1e6, rel=0.05)
    # DDP sums once. FSDP2 gathers each of the two layers twice, and sums each once.
    assert baselines(latency=1, overlap=0) == pytest.approx((work + 1, work + 6))
    sent = size * 3 / 4
    assert baselines(bandwidth=1, overlap=0) == pytest.approx((work + 2 * sent, work + 3 * sent))
    assert baselines(latency=work / 10)[1] == pytest.approx(work, rel=1e-3)


def test_fsdp2_needs_less_memory_than_ddp_for_a_deep_model():
    made = plan(nn.Sequential(*(nn.Linear(16, 16) for _ in range(32))), BATCH, 8)
    assert made.baselines["FSDP2"].memory_bytes < made.baselines["DDP"].memory_bytes / 4


@pytest.mark.parametrize(("version", "baselines"), [(1, []), (2, ["DDP", "FSDP2"])])
def test_a_plan_of_each_format_version_opens(tmp_path, version, baselines):
    made = Plan.load(Path(__file__).parent / "data" / f"plan-v{version}.json")
    assert (made.parameter_cuts["0.weight"], list(made.baselines)) == ((4, 1), baselines)
    made.save(tmp_path / "again.json")
    assert str(Plan.load(tmp_path / "again.json")) == str(made)


def test_a_saved_plan_loads_equal(tmp_path):
    made = plan(mlp(), BATCH, 4, SLOW)
    made.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == made


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "format version 3, but this pystate reads up to 2"),
        ({"mesh": [2]}, "damaged.*on the mesh"),
        ({"mesh": [7, 7]}, "damaged.*not sharded evenly"),
        ({"choices": None}, "damaged"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(tmp_path, change, message):
    plan(mlp(), BATCH, 4, SLOW).save(path := tmp_path / "plan.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        Plan.load(path)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, "control flow depends on the values"),
        (lambda self, x: self.net(x.T), "Check that it runs on them"),
        (lambda self, x: (x, object()), r"output\[1\] is a object"),
        (lambda self, x: Reverse.apply(self.net(x)), "autograd.Function Reverse"),
        (lambda self, x, outside=mlp(): outside(x), "none of its modules holds"),  # noqa: B008
    ],
)
def test_a_model_that_cannot_be_traced_is_told_why(forward, reason):
    with pytest.raises(ValueError, match=f"Lambda cannot be traced.*{reason}"):
        plan(Lambda(forward, net=mlp()), BATCH, 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": len}, TypeError, "not a torch.nn.Module"),
        ({"model": nn.LazyLinear(2)}, ValueError, "weight has no shape yet"),
        ({"example_inputs": BATCH[0]}, TypeError, r"such as \(x,\)"),
        ({"example_inputs": (object(),)}, TypeError, r"args\[0\] is a object"),
        ({"devices": 0}, ValueError, "devices is 0"),
        ({"devices": 2.0}, TypeError, "devices is 2.0"),
        ({"devices": (2, 2, 2, 2)}, ValueError, "1 to 3 axes"),
        ({"cluster": {}}, TypeError, "must be a Cluster"),
        ({"memory_limit": "8GB"}, TypeError, "number of bytes"),
        ({"memory_limit": float("nan")}, ValueError, "above 0"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        plan(**{"model": mlp(), "example_inputs": BATCH, "devices": 2} | change)


def test_a_cluster_needs_positive_speeds():
    assert Cluster(latency=0).latency == 0
    with pytest.raises(ValueError, match="bandwidth is 0"):
        Cluster(bandwidth=0)
    with pytest.raises(TypeError, match="compute is 'fast'"):
        Cluster(compute="fast")


@pytest.mark.usefixtures("no_state")
def test_apply_refuses_another_model_and_a_run_without_ranks():
    made = plan(mlp(), BATCH, 2)
    with pytest.raises(ValueError, match=r"0.weight is of shape \(64, 16\) in this model"):
        made.apply(mlp(64))
    with pytest.raises(RuntimeError, match="torchrun --nproc-per-node 2"):
        made.apply(mlp())
