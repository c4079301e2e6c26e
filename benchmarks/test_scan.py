import pytest
import torch
from safetensors.torch import save_file

from benchmarks.race import on_a_gpu
from pystate import scan, scan_many
from pystate.cli import main

original = pytest.importorskip("transformers.debug_utils")

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SIZES = {"256": 256, "64K": 1 << 16, "1M": 1 << 20, "16M": 1 << 24, "64M": 1 << 26}
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def checked_sample(count, dtype, device="cpu"):
    x = torch.randn(count, device=device).to(DTYPES[dtype])
    assert scan(x)[:2] == tuple(extreme.item() for extreme in torch.aminmax(x.abs()))
    return x


def theirs(x):
    return original.get_abs_min_max(x, "x"), original.detect_overflow(x, "x")


@each_dtype
@pytest.mark.parametrize("size", SIZES)
def test_against_transformers(race, size, dtype):
    x = checked_sample(SIZES[size], dtype)
    result = race(lambda: scan(x), {"transformers": lambda: theirs(x)}, seconds=4)
    target = 15 if size == "256" else 40
    reads = x.nbytes if size == "64M" else 0  # The smaller sizes fit into a cache.
    result.faster(f"scan, {size} {dtype}", "transformers", at_least=target, reads=reads)


@each_dtype
def test_against_aminmax(race, dtype):
    x = checked_sample(SIZES["1M"], dtype)

    def extremes(x):
        return torch.aminmax(x.abs())

    compiled = torch.compile(extremes, dynamic=False)
    assert scan(x)[:2] == tuple(extreme.item() for extreme in compiled(x))
    peers = {"aminmax(abs)": lambda: extremes(x), "compiled aminmax": lambda: compiled(x)}
    result = race(lambda: scan(x), peers | {"transformers": lambda: theirs(x)})
    result.faster(f"scan, 1M {dtype}", result.fastest(*peers), at_least=3)
    if dtype == "bf16":
        result.draw("Scanning 1M bf16 values")


@each_dtype
def test_against_memory_bandwidth(race, dtype):
    x = checked_sample((256 << 20) // DTYPES[dtype].itemsize, dtype)
    result = race(lambda: scan(x), {"fp32 torch.sum": x.view(torch.float32).sum})
    result.faster(f"scan, 256 MB {dtype}", "fp32 torch.sum", at_least=0.95, reads=x.nbytes)


@each_dtype
def test_scattered_nans(race, dtype):
    clean = checked_sample(SIZES["1M"], dtype)
    dirty = clean.masked_fill(torch.rand(len(clean)) < 0.01, torch.nan)
    assert scan(dirty).nan_count == dirty.isnan().sum() > 0
    result = race(lambda: scan(dirty), {"clean scan": lambda: scan(clean)}, rounds=31)
    result.takes(f"scan, 1M {dtype}, 1% NaN", "clean scan", at_most=3)


@each_dtype
def test_transposed(race, dtype):
    x = checked_sample(SIZES["1M"], dtype).view(1024, 1024)
    transposed = x.T
    assert scan(transposed) == scan(x)
    result = race(lambda: scan(transposed), {"contiguous scan": lambda: scan(x)}, rounds=31)
    result.takes(f"scan, 1M {dtype}, transposed", "contiguous scan", at_most=1.2)


@pytest.mark.gpu
@each_dtype
def test_against_gpu_bandwidth(race, dtype):
    x = checked_sample(on_a_gpu(1 << 30, 1 << 20) // DTYPES[dtype].itemsize, dtype, "cuda")
    result = race(lambda: scan(x), {"torch.sum": lambda: x.sum().item()})
    result.faster(f"GPU scan, 1 GB {dtype}", "torch.sum", at_least=0.9)


@pytest.mark.gpu
@each_dtype
def test_shifted_logits_on_the_gpu(race, dtype):
    logits = torch.randn(8, on_a_gpu(512, 3), 50_257, dtype=DTYPES[dtype], device="cuda")
    view = logits[:, :-1]
    assert scan(view).abs_max == view.abs().max().item()
    peers = {"amax": lambda: view.amax().item(), "a contiguous sum": lambda: logits.sum().item()}
    result = race(lambda: scan(view), peers)
    result.faster(f"GPU scan of logits[:, :-1], {dtype}", "amax", at_least=1)
    result.faster(f"GPU scan of logits[:, :-1], {dtype}", "a contiguous sum", at_least=0.8)


@pytest.mark.gpu
def test_many_parameters_on_the_gpu(race):
    sizes = [1024, 1024 * 1024, 1024, 4096, 4096 * 1024] * on_a_gpu(100, 1)
    parameters = [torch.randn(size, device="cuda") for size in sizes]

    def norms():
        return torch.stack(torch._foreach_norm(parameters, torch.inf)).tolist()

    assert [result.abs_max for result in scan_many(parameters)] == norms()
    result = race(lambda: scan_many(parameters), {"_foreach_norm": norms})
    result.takes("GPU scan_many, 500 parameters", "_foreach_norm", at_most=1)


def test_the_scan_command(race, benchmark, tmp_path):
    size, file = 1 << (10 if benchmark.disabled else 22), tmp_path / "model.safetensors"
    save_file({str(n): torch.full((size,), float(n)) for n in range(120)}, file)
    buffer = bytearray(1 << 20)

    def read():
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass

    assert main(["scan", str(file)]) == 0
    result = race(lambda: main(["scan", str(file)]), {"reading it": read}, rounds=7)
    result.takes("pystate scan, 2 GB", "reading it", at_most=1.5, reads=file.stat().st_size)
