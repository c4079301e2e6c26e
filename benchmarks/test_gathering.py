import ast
import random
import time
import timeit
from collections.abc import Mapping
from functools import cache
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import pystate
from benchmarks.race import on_a_gpu
from pystate import pad_concat
from tests.helpers import ROOT, run_python

# Batches, their rows, their longest length, and the last dimension.
WORK = {"200 batches, 210 MB": (200, 8, 128, 256), "5,000 batches, 20 MB": (5000, 4, 32, 8)}
LARGE, SMALL = WORK


@cache
def batches(count, rows, longest, width, rising=False):
    rng = random.Random(0)
    lengths = [rng.randint(longest // 8, longest) for _ in range(count - 1)] + [longest]
    return [torch.randn(rows, n, width) for n in (sorted(lengths) if rising else lengths)]


def one_shot(arrays):
    shape = sum(map(len, arrays)), max(a.shape[1] for a in arrays), arrays[0].shape[2]
    out, start = np.empty(shape, arrays[0].dtype), 0
    for array in arrays:
        rows, length, _ = array.shape
        out[start : start + rows, :length] = array
        out[start : start + rows, length:] = -100
        start += rows
    return out


def contain(kind, parts):
    container = kind()
    for part in parts:
        container.add(part)
    return container.get_arrays()


@pytest.mark.parametrize("kind", ["tensors", "arrays"])
@pytest.mark.parametrize("work", WORK)
def test_pad_concat(race, work, kind):
    arrays = [part.numpy() for part in batches(*WORK[work])]
    parts = batches(*WORK[work]) if kind == "tensors" else arrays
    expected = torch.from_numpy(one_shot(arrays))
    assert np.array_equal(pad_concat(parts), expected)
    peers = {
        "threaded copy": lambda: torch.from_numpy(np.empty(expected.shape, "f4")).copy_(expected),
        "one-shot NumPy": lambda: one_shot(
            parts if parts is arrays else [x.numpy() for x in parts]
        ),
    }
    result, name = race(lambda: pad_concat(parts), peers), f"pad_concat, {work}, {kind}"
    if work == LARGE:
        result.takes(name, "threaded copy", at_most=1.3, writes=expected.nbytes)
    else:
        result.faster(name, "one-shot NumPy", at_least=5)


@pytest.mark.parametrize("work", WORK)
def test_container(race, benchmark, work):
    original = pytest.importorskip("transformers.trainer_pt_utils").EvalLoopContainer
    parts = batches(*WORK[work])
    assert np.array_equal(contain(pystate.EvalLoopContainer, parts), pad_concat(parts))
    their_parts = parts[:20] if benchmark.disabled else parts  # it takes many seconds
    peers = {"transformers": timed(lambda: contain(original, their_parts))}
    result = race(timed(lambda: contain(pystate.EvalLoopContainer, parts)), peers, 3, True)
    result.faster(f"EvalLoopContainer, {work}", "transformers", at_least=100)
    if work == LARGE:
        result.draw("Collecting 200 ragged batches, 210 MB")


@pytest.mark.parametrize("work", WORK)
def test_container_is_linear(race, work):
    parts = batches(*WORK[work])
    tenfold = parts * 10
    peers = {"a tenth of them": lambda: contain(pystate.EvalLoopContainer, parts)}
    result = race(lambda: contain(pystate.EvalLoopContainer, tenfold), peers, rounds=5)
    result.takes(f"EvalLoopContainer, 10 x {work}", "a tenth of them", at_most=12)


@pytest.mark.parametrize(("shapes", "target"), [("ragged", 2.2), ("equal", 1.6)])
@pytest.mark.parametrize("kind", ["EvalLoopContainer", "DistributedTensorGatherer"])
def test_against_one_copy(race, kind, shapes, target):
    parts = batches(*WORK[LARGE])
    expected = pad_concat(parts)
    parts = parts if shapes == "ragged" else [part.clone() for part in expected.split(8)]

    def collect():
        if kind == "EvalLoopContainer":
            return contain(pystate.EvalLoopContainer, parts)
        gatherer = pystate.DistributedTensorGatherer(4, len(expected))
        for part in parts:
            gatherer.add_arrays(part)
        return gatherer.finalize()

    by_rank = expected.unflatten(0, (-1, 4, 2)).transpose(0, 1).flatten(0, 2)
    assert np.array_equal(collect(), expected if kind == "EvalLoopContainer" else by_rank)
    peers = {
        "threaded copy": lambda: torch.from_numpy(np.empty(expected.shape, "f4")).copy_(expected)
    }
    race(collect, peers).takes(f"{kind}, {LARGE}, {shapes}", *peers, at_most=target)


def timed(function):
    """The mean over a second of calls, or over one that takes longer."""

    def run():
        start, count = time.perf_counter(), 0
        while (spent := time.perf_counter() - start) < 1:
            function()
            count += 1
        return spent / count

    return run


@cache
def old_gatherer():
    """That release cannot be imported beside the current one, so only this much of it is run."""
    file = ROOT / "build/transformers-4.57/transformers/trainer_pt_utils.py"
    if not file.exists():
        pytest.skip("`make bench` installs transformers 4.57")
    wanted = {"DistributedTensorGatherer", "nested_new_like", "expand_like", "nested_truncate"}
    body = [node for node in ast.parse(file.read_text()).body if vars(node).get("name") in wanted]
    names = {"np": np, "Mapping": Mapping, "warnings": Mock(), "logger": Mock()}
    exec(compile(ast.Module(body, []), file, "exec"), names)
    return names["DistributedTensorGatherer"]


@pytest.mark.parametrize(("lengths", "target"), [("random", 2), ("rising", 20)])
def test_gatherer(race, lengths, target):
    arrays = [part.numpy() for part in batches(*WORK[LARGE], lengths == "rising")]

    def collect(kind):
        gatherer = kind(4, sum(map(len, arrays)))
        for array in arrays:
            gatherer.add_arrays(array)
        return gatherer.finalize()

    ours, theirs = pystate.DistributedTensorGatherer, old_gatherer()
    assert np.array_equal(collect(ours), collect(theirs))
    peers = {"transformers 4.57": timed(lambda: collect(theirs))}
    result = race(timed(lambda: collect(ours)), peers, 7, self_timed=True, seconds=12)
    result.faster(f"DistributedTensorGatherer, {lengths} lengths", *peers, at_least=target)


def test_gather(race):
    pytest.importorskip("accelerate")
    from tests.ranks import started

    def seconds(library):
        from accelerate import PartialState, utils

        rank = PartialState(cpu=True).process_index
        data = {n: torch.full((8, 20 + n + 7 * rank, 16), rank * 1.0) for n in range(20)}
        calls = {
            "pystate": lambda: pystate.gather(data, -100),
            "accelerate": lambda: utils.gather(utils.pad_across_processes(data, 1, -100)),
        }
        torch.testing.assert_close(*(call() for call in calls.values()), rtol=0, atol=0)
        return timeit.timeit(calls[library], number=10) / 10

    with started(2) as ranks:
        ranks.run(lambda: torch.set_num_threads(1))
        peers = {"accelerate": lambda: max(ranks.run(seconds, "accelerate"))}
        result = race(lambda: max(ranks.run(seconds, "pystate")), peers, self_timed=True)
    result.faster("gather, 20 ragged leaves, 2 ranks", "accelerate", at_least=2)


@pytest.mark.parametrize("kind", ["EvalLoopContainer", "DistributedTensorGatherer"])
def test_spilling(report_memory, benchmark, tmp_path, kind):
    code = f"""
        import re, threading, time, numpy as np, pystate
        count, peak = {20 if benchmark.disabled else 1000}, 0
        def watch():
            global peak
            while not time.sleep(0.005):
                status = open("/proc/self/status").read()
                peak = max(peak, int(re.search(r"RssAnon:\\s+(\\d+)", status)[1]) * 1024)
        threading.Thread(target=watch, daemon=True).start()
        if {kind == "EvalLoopContainer"}:
            collector = pystate.EvalLoopContainer(spill_dir={str(tmp_path)!r})
            add, finish = collector.add, collector.get_arrays
        else:
            collector = pystate.{kind}(1, 8 * count, spill_dir={str(tmp_path)!r})
            add, finish = collector.add_arrays, collector.finalize
        for step in range(count):
            add(np.full((8, 128 - step % 16, 1024), step, "f4"))
        result = finish()
        assert result[::8, 0, 0].tolist() == list(range(count)) and result[8, -1, -1] == -100
        print(peak, result.nbytes)
    """
    peak, size = map(int, run_python(code, timeout=600).stdout.split())
    report_memory(f"{kind}, {size / 1e9:.1f} GB with spill_dir", peak, at_most=500e6)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1024, 1021])
def test_pad_concat_on_the_gpu(race, width):
    lengths = [96 + step % 33 for step in range(on_a_gpu(256, 2))]
    parts = [torch.randn(8, length, width, device="cuda") for length in lengths]
    expected = pad_concat([part.cpu() for part in parts]).cuda()
    assert torch.equal(pad_concat(parts), expected)
    peers = {"device copy": lambda: (expected.clone(), torch.cuda.synchronize())}
    result = race(lambda: (pad_concat(parts), torch.cuda.synchronize()), peers)
    result.faster(f"GPU pad_concat, 1 GB, rows of {width}", "device copy", at_least=0.8)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_odd_vocabulary_on_the_gpu(race, dtype):
    lengths = [on_a_gpu(96, 1) + step % 33 for step in range(on_a_gpu(16, 2))]
    parts = [torch.randn(2, length, 50_257, dtype=dtype, device="cuda") for length in lengths]

    def with_torch():
        out = parts[0].new_empty(2 * len(parts), max(lengths), 50_257)
        for rows, part in zip(out.split(2), parts, strict=True):
            rows[:, : part.size(1)], rows[:, part.size(1) :] = part, -100
        return out

    expected = with_torch()
    assert torch.equal(pad_concat(parts), expected)
    ways = {"torch": with_torch, "device copy": expected.clone, "ours": lambda: pad_concat(parts)}
    ways = {name: lambda way=way: (way(), torch.cuda.synchronize()) for name, way in ways.items()}
    result, work = race(ways.pop("ours"), ways), f"GPU pad_concat, rows of 50,257 {dtype}"
    result.faster(work, "torch", at_least=1)
    result.faster(work, "device copy", at_least=0.8)


@pytest.mark.gpu
def test_a_container_on_the_gpu(race):
    parts = [torch.randn(8, 128, 4096, device="cuda") for _ in range(on_a_gpu(64, 2))]
    whole = torch.cat(parts)
    pinned = torch.empty(whole.shape, pin_memory=True)
    assert np.array_equal(contain(pystate.EvalLoopContainer, parts), whole.cpu())
    peers = {"cat and cpu": lambda: torch.cat(parts).cpu(), "the link": lambda: pinned.copy_(whole)}
    result = race(lambda: contain(pystate.EvalLoopContainer, parts), peers, rounds=5)
    result.faster("GPU EvalLoopContainer, 1 GB to the host", "cat and cpu", at_least=1)
    result.takes("GPU EvalLoopContainer, 1 GB to the host", "the link")
