"""`compare`, its error pass, and summaries of a training step."""

import copy
import itertools

import pytest
import torch
from torch.utils._debug_mode import DebugMode

from benchmarks.race import on_a_gpu
from pystate import compare
from pystate.cli import main
from pystate.debugger import record
from pystate.kernels._backend import difference_of

transformers = pytest.importorskip("transformers")


def distilgpt2(benchmark, attention):
    """It is built from a config, so nothing is downloaded."""
    sizes = {"n_layer": 1, "n_embd": 24} if benchmark.disabled else {"n_layer": 6}
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, attn_implementation=attention)
    ids = torch.randint(config.vocab_size, (4, 128))
    return transformers.GPT2LMHeadModel(config), {"input_ids": ids, "labels": ids}


def test_compare(race, benchmark):
    (reference, batch), (candidate, _) = (distilgpt2(benchmark, x) for x in ("eager", "sdpa"))
    models = reference.eval(), candidate.eval()
    assert compare(*models, batch).close

    @torch.no_grad()
    def forwards():
        return [one(**batch).loss for one in models]

    result = race(lambda: compare(*models, batch), {"the two forwards": forwards}, seconds=30)
    result.takes("compare, distilgpt2 4x128", "the two forwards", at_most=2)
    candidate.transformer.h[0].ln_2.eps = 1e-6
    assert [x.module for x in compare(*models, batch).divergences] == ["transformer.h.0.ln_2"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_error_pass(race, request, device, dtype):
    x = torch.randn(on_a_gpu(1 << 25, 1 << 16), device=device)
    y, same_bytes = (x * 1.25).to(dtype), torch.ones(len(x) * (4 + dtype.itemsize) // 4).to(device)
    assert difference_of(x, y).relative == pytest.approx(0.25, rel=1e-3)
    peers = {"fp32 torch.sum": lambda: same_bytes.sum().item()}
    result = race(lambda: difference_of(x, y), peers)
    work = f"error pass, 32M fp32 against {request.node.callspec.id[-4:]} on {device}"
    reads = same_bytes.nbytes if device == "cpu" else 0
    result.faster(work, "fp32 torch.sum", at_least=0.8, reads=reads)


def test_a_summary_of_a_training_step(race, report_memory, benchmark, tmp_path):
    model, batch = distilgpt2(benchmark, "sdpa")
    optimizer, numbers = torch.optim.AdamW(model.parameters(), 1e-6, fused=True), itertools.count()

    def step(model=model):
        torch.manual_seed(0)
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def summarised(model=model):
        with record(model, tmp_path / str(next(numbers)), values="summary"):
            step(model)

    def hashed():
        with DebugMode(), DebugMode.log_tensor_hashes():
            step()

    summarised(copy.deepcopy(model)), summarised(), summarised()
    assert [main(["diff", str(tmp_path / "0"), str(tmp_path / x), "--exact"]) for x in "12"] == [
        0,
        1,
    ]
    size = sum(one.stat().st_size for one in (tmp_path / "1").rglob("*") if one.is_file())
    result = race(summarised, {"the step": step, "DebugMode's hashing": hashed}, seconds=60)
    result.takes("record summaries, distilgpt2 4x128", "the step", at_most=1.5)
    result.faster("record summaries, distilgpt2 4x128", "DebugMode's hashing")
    report_memory("record summaries, distilgpt2 4x128, on disk", size, 2e6)
