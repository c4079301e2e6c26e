import shutil

import pytest
import torch
from torch import nn

from benchmarks.race import on_a_gpu
from pystate import debugger, scan, stats
from pystate.debugger import DumpAnalyzer, Watchpoint, record


@pytest.mark.parametrize(
    ("device", "count"),
    [("cpu", 1 << 20), pytest.param("cuda", on_a_gpu(1 << 26, 1 << 16), marks=pytest.mark.gpu)],
)
def test_stats(race, device, count):
    x = torch.randn(count, device=device)

    def with_torch():
        wide = {"dtype": torch.float64}
        counts = x == 0, x.isnan(), x.isposinf(), x.isneginf(), (x >= -1) & (x <= 1)
        figures = *x.aminmax(), x.mean(**wide), x.abs().mean(**wide)
        return [one.item() for one in (*figures, *map(torch.count_nonzero, counts))]

    found = stats(x, range=(-1, 1))
    assert [*found[:8], found.range_count] == pytest.approx(with_torch())
    result = race(lambda: stats(x, range=(-1, 1)), {"torch": with_torch})
    result.faster(f"stats, {count >> 20}M fp32 on {device}", "torch", at_least=5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_stats_at_the_speed_of_memory(race, device):
    x = torch.randn(on_a_gpu(64 << 20, 1 << 16), device=device)
    assert stats(x).mean == pytest.approx(x.mean(dtype=torch.float64).item(), rel=1e-9)
    result = race(
        lambda: stats(x), {"scan": lambda: scan(x), "torch.sum": lambda: x.sum().item()}, 41
    )
    result.faster(f"stats, 256 MB fp32 on {device}", "scan", at_least=0.9)
    result.faster(f"stats, 256 MB fp32 on {device}", "torch.sum")


def test_four_watchpoints(race, benchmark, tmp_path):
    model = nn.Identity()
    size = 1 << (12 if benchmark.disabled else 20)
    model.weights = nn.ParameterList(torch.randn(size) for _ in range(32))
    with record(model, tmp_path, select="weights"):
        for _ in range(8):
            model(None)
            # All change a little, since a dump stores an unchanged tensor only once.
            for number, weight in enumerate(model.weights):
                weight.data *= 1.001 if number else 1.5
    dump = DumpAnalyzer(tmp_path)
    conditions = (
        debugger.TensorOverflowCondition(),
        debugger.TensorTooLargeCondition(abs_mean_gt=5),
        debugger.TensorAllZeroCondition(50),
        debugger.TensorChangeAboveThresholdCondition(0.1),
    )
    watchpoints = [Watchpoint(dump.select_tensors("weights"), one) for one in conditions]
    changed, too_large = 7, 3
    hits = dump.check_watchpoints(watchpoints)
    assert sum(hit.error_code == 0 for hit in hits) == changed + too_large
    buffer = bytearray(1 << 20)

    def read():
        for file in tmp_path.glob("*/*/*.safetensors"):
            with file.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass

    result = race(lambda: dump.check_watchpoints(watchpoints), {"reading it": read})
    result.takes("4 watchpoints over 1 GiB", "reading it", at_most=3, reads=1 << 30)


def test_opening_and_selecting_is_linear(race, benchmark, tmp_path):
    class Chain(nn.Module):
        def forward(self, x, length):
            for _ in range(length):
                x = x + 1

    def opener(length):
        with record(model := Chain(), tmp_path / str(length)):
            model(torch.ones(1), length - 1)
        first = tmp_path / str(length) / "rank_0" / "iteration-000000"
        for number in range(1, 10):  # as recording would leave them, in a tenth of the time
            shutil.copytree(first, first.with_name(f"iteration-{number:06d}"))
        assert len(DumpAnalyzer(tmp_path / str(length)).select_tensors("")) == 10 * length
        return lambda: DumpAnalyzer(tmp_path / str(length)).select_tensors("")

    length = 10 if benchmark.disabled else 1000
    result = race(opener(10 * length), {"10,000 tensors": opener(length)}, 15)
    result.takes("opening and selecting 100,000 tensors", "10,000 tensors", at_most=12)
