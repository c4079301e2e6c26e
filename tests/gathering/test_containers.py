import errno
import os
import pickle
import random
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from pystate import (
    DistributedTensorGatherer,
    EvalLoopContainer,
    SequentialDistributedSampler,
    nested_concat,
    pad_concat,
)
from pystate.gathering import _column, _memory
from tests.helpers import cuda_synchronisations, run_python

Pair = namedtuple("Pair", "values note")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Gatherer(DistributedTensorGatherer):
    add, get_arrays = DistributedTensorGatherer.add_arrays, DistributedTensorGatherer.finalize


@pytest.fixture(params=["container", "gatherer", "container on disk", "gatherer on disk"])
def make(request, tmp_path):
    """Either class, for this many rows from one rank."""

    def make(rows, **options):
        options["spill_dir"] = tmp_path if "disk" in request.param else None
        gatherer = "gatherer" in request.param
        return Gatherer(1, rows, **options) if gatherer else EvalLoopContainer(**options)

    return make


def collect(collector, batches):
    for batch in batches:
        collector.add(batch)
    return collector.get_arrays()


def padded(samples, side="right"):
    width = max(map(len, samples), default=0)
    fill = [[-100] * (width - len(sample)) for sample in samples]
    rows = zip(samples, fill, strict=True)
    return np.array([f + s if side == "left" else s + f for s, f in rows]).reshape(-1, width)


def test_the_documented_order():
    gatherer = Gatherer(3, 16)
    arrivals = [[0, 1, 6, 7, 12, 13], [2, 3, 8, 9, 14, 15], [4, 5, 10, 11, 0, 1]]
    assert collect(gatherer, map(np.array, arrivals)).tolist() == list(range(16))
    assert (gatherer.total_samples, gatherer.process_length) == (18, 6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_any_evaluation_equals_the_single_process_result(seed, interleaved, tmp_path, caplog):
    rng = random.Random(seed)
    count, ranks, size = rng.randint(1, 40), rng.randint(1, 5), rng.randint(1, 6)
    side, multiple = (
        rng.choice(["left", "right"]),
        None if interleaved else rng.choice([None, size]),
    )
    spread = rng.choice([0, 1, 9])
    samples = [[i] * (1 + rng.randint(0, spread)) for i in range(count)]
    shares = [
        list(
            DistributedSampler(samples, ranks, rank, shuffle=False)
            if interleaved
            else SequentialDistributedSampler(samples, ranks, rank, multiple)
        )
        for rank in range(ranks)
    ]
    options = {"padding_side": side, "spill_dir": rng.choice([None, tmp_path])}
    gatherer = Gatherer(ranks, count, multiple, interleaved=interleaved, **options)
    convert = rng.choice([np.asarray, torch.as_tensor])
    for start in range(0, len(shares[0]), size):
        rows = [i for share in shares for i in share[start : start + size]]
        gatherer.add(
            {"ids": convert(rows), "x": (convert(padded([samples[i] for i in rows], side)),)}
        )
    result = gatherer.finalize()
    assert result["ids"].tolist() == list(range(count))
    assert result["x"][0].tolist() == padded(samples, side).tolist()
    assert not caplog.records


@pytest.mark.parametrize("concat", [True, False])
@pytest.mark.parametrize("flush_every", [1, 3, 100])
def test_the_container_matches_transformers(device, concat, flush_every):
    original = pytest.importorskip("transformers.trainer_pt_utils")
    ours, theirs = EvalLoopContainer(concat, -1), original.EvalLoopContainer(concat, -1)
    assert ours.get_arrays() is ours.tensors is ours.arrays is None
    for step, length in enumerate([3, 5, 2, 5, 7, 1, 7], 1):
        logits = torch.randn(2, length, 3, device=device).bfloat16()
        batch = {"logits": logits, "more": [logits.sum((1, 2)), logits[:1, :, 0].int()]}
        for container in (ours, theirs):
            container.add(batch)
            if step % flush_every == 0:
                container.to_cpu_and_numpy()
    if concat:
        torch.testing.assert_close(ours.tensors, theirs.tensors, rtol=0, atol=0)
    torch.testing.assert_close(ours.arrays, theirs.arrays, rtol=0, atol=0)
    torch.testing.assert_close(ours.get_arrays(), theirs.get_arrays(), rtol=0, atol=0)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_the_caller_may_reuse_its_buffer(make, convert):
    buffer, collector, listed = convert([[0]]), make(3), EvalLoopContainer(False)
    for value in range(3):
        buffer[0, 0] = value
        collector.add(buffer)
        listed.add(buffer)
    assert collector.get_arrays().tolist() == np.concatenate(listed.get_arrays()).tolist()
    assert collector.get_arrays().tolist() == [[0], [1], [2]]


def test_the_callers_tensor_can_still_be_resized(make):
    tensor = torch.ones(1)
    make(1).add(tensor)
    assert tensor.resize_(1000).shape == (1000,)


def test_batches_are_padded_in_every_dimension(make):
    result = collect(make(2, padding_index=0), [(np.ones((1, 1, 2)),), (np.ones((1, 2, 1)),)])
    assert result[0].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]


def test_a_wider_dtype_is_promoted_to(make):
    batches = [torch.tensor([1], dtype=torch.int8), np.array([2**40]), torch.tensor([0.5]).half()]
    assert collect(make(3), batches).tolist() == [1, 2**40, 0.5]


def test_bool_pads_with_false_and_uint8_refuses_at_once(make):
    batches = [np.ones((1, 1), bool), np.ones((1, 2), bool)]
    assert collect(make(2), batches).tolist() == [[True, False], [True, True]]
    collector = make(2)
    collector.add({"mask": batches[0].astype("u1")})
    with pytest.raises(ValueError, match=r"\['mask'\]: padding is needed, but uint8 cannot hold"):
        collector.add({"mask": batches[1].astype("u1")})
    collector.padding_index = 9
    assert collect(collector, [{"mask": batches[1].astype("u1")}])["mask"].tolist()[0] == [1, 9]


def test_other_leaves_and_container_types_are_kept(make):
    output = pytest.importorskip("transformers.modeling_outputs").CausalLMOutput
    batch = [Pair(torch.ones(1, requires_grad=True), "text"), None, output(logits=torch.ones(1, 2))]
    pair, nothing, outputs = collect(make(2), [batch, batch])
    assert (type(pair), pair.values.tolist(), pair.note, nothing) == (Pair, [1, 1], "text", None)
    assert (type(outputs), outputs.logits.shape) == (output, (2, 2))


def test_arrays_of_strings_and_objects(make):
    batches = [(np.array([text]), np.array([{text}])) for text in ("a", "long")]
    assert [x.tolist() for x in collect(make(2), batches)] == [["a", "long"], [{"a"}, {"long"}]]


def test_keys_may_come_in_any_order(make):
    a, b = np.array([1]), np.array([2])
    assert collect(make(2), [{"a": a, "b": b}, {"b": b, "a": a}])["a"].tolist() == [1, 1]


X = np.ones((1, 2))


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"a": X, "b": (X,), "c": "x"}, r"\['b'\]\[1\] is missing now but was an array"),
        ({"a": X, "b": (X, X, X), "c": "x"}, r"\['b'\]\[2\] is an array now but was missing"),
        ({"a": X, "b": (X, None), "c": "x"}, r"\['b'\]\[1\] is None now but was an array"),
        ({"a": X, "b": [X, X], "c": "x"}, r"\['b'\] is a container \(list\) now"),
        ({"a": X, "b": (X, X[:, 0]), "c": "x"}, r"\['b'\]\[1\]: it has 1 dimensions"),
        ({"a": X, "b": (X, X), "c": "y"}, r"\['c'\] is 'y' now but was 'x'"),
    ],
)
def test_a_batch_of_another_structure_is_refused_and_nothing_is_lost(make, later, message):
    collector, first = make(2), {"a": X * 2, "b": (X, X), "c": "x"}
    collector.add(first)
    with pytest.raises(ValueError, match=message):
        collector.add(later)
    assert collect(collector, [first])["a"].tolist() == [[2, 2], [2, 2]]


def test_a_batch_without_any_array_is_refused_not_kept_once(make):
    collector = make(2)
    with pytest.raises(TypeError, match="holds no tensor or array, only values such as 1"):
        collector.add([1])
    with pytest.raises(TypeError, match="nested_concat: tensors holds no tensor or array"):
        nested_concat([1], [1])
    assert collect(collector, [(X, float("nan")), (X, float("nan"))])[0].shape == (2, 2)


def test_a_pickled_one_goes_on_collecting(make):
    collector = make(3)
    collector.add({"a": X})
    copied = pickle.loads(pickle.dumps(collector))
    assert collect(copied, [{"a": X[:, :1]}, {"a": X}])["a"].tolist() == [[1, 1], [1, -100], [1, 1]]


def test_more_can_be_added_after_the_result_was_taken(make):
    collector = make(3)
    early = collect(collector, [np.array([[1]])])
    late = collect(collector, [np.array([[2, 2]]), np.array([[3]])])
    assert (early[0].tolist(), late.tolist()) == ([1], [[1, -100], [2, 2], [3, -100]])


def test_too_many_batches_or_uneven_ones_overwrite_nothing():
    gatherer = Gatherer(2, 4)
    gatherer.add(np.array([0, 2]))
    with pytest.raises(ValueError, match="too many batches"):
        gatherer.add(np.zeros(4, int))
    with pytest.raises(ValueError, match="3 rows, not a multiple of world_size=2"):
        gatherer.add(np.zeros(3, int))
    assert collect(gatherer, [None, np.array([1, 3])]).tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match=r"arrays\[1\] has 4 rows but arrays\[0\] has 2"):
        Gatherer(2, 4).add((np.zeros(2), np.zeros(4)))


@pytest.mark.parametrize(("interleaved", "rows"), [(False, [1, -7, 2, -7]), (True, [1, 2, -7, -7])])
def test_too_few_batches_warn_and_are_padded(caplog, interleaved, rows):
    gatherer = Gatherer(2, 4, padding_index=-7, interleaved=interleaved)
    assert collect(gatherer, [(np.array([1, 2]),)])[0].tolist() == rows
    assert "Not all data has been set" in caplog.text


def test_zero_samples(make):
    assert make(0).get_arrays() is None
    assert collect(make(0), [np.ones((0, 3))]).shape == (0, 3)


@pytest.mark.parametrize("arguments", [(0, 1), (1, -1), (1.5, 1), (1, 1, 0)])
def test_bad_sizes_are_named(arguments):
    with pytest.raises((TypeError, ValueError), match=r"Gatherer: \w+ is .*, but must be"):
        DistributedTensorGatherer(*arguments)


def test_the_gatherer_runs_out_of_memory_at_the_first_batch():
    with pytest.raises(MemoryError):
        Gatherer(1, 2**45).add(np.ones((1, 1000)))


def test_rising_lengths_copy_each_row_a_bounded_number_of_times(make, monkeypatch):
    real, sizes = _column.allocate, []
    monkeypatch.setattr(_column, "allocate", lambda *a: sizes.append(a[0]) or real(*a))
    collect(make(200), (np.ones((1, length)) for length in range(1, 201)))
    assert sizes in ([(200, 200)], [(200, 1), (200, 200)])


def test_an_interrupted_result_can_be_asked_for_again(make, monkeypatch):
    collector, real, calls = make(40), _column.reorder, []
    samples = [[i] * (1 + i % 3) for i in range(40)]
    for sample in samples:
        collector.add(np.array([sample]))

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        real(*arguments)

    monkeypatch.setattr(_column, "reorder", interrupted)
    with pytest.raises(KeyboardInterrupt):
        collector.get_arrays()
    assert collector.get_arrays().tolist() == padded(samples).tolist()


def interrupted_at(line, function, *arguments):
    """Raise KeyboardInterrupt at that line of pystate's. Returns whether it got so far."""
    lines = count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if "pystate/gathering" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        function(*arguments)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize(("before", "width"), [(0, 2), (1, 2), (2, 2), (1, 3)])
def test_ctrl_c_at_any_line_adds_a_batch_whole_or_not_at_all(make, before, width):
    def batch(value, width=2):
        return np.full((1, width), value), np.array([value])

    for line in count():
        collector = make(before + 2)
        for _ in range(before):
            collector.add(batch(1))
        if not interrupted_at(line, collector.add, batch(2, width)):
            break
        wide, flat = collect(collector, [batch(3)])
        assert wide[:, 0].tolist() == flat.tolist()
        assert flat[flat > 0].tolist() in ([1] * before + [3], [1] * before + [2, 3])
    assert line > 20


def test_threads_lose_no_row_and_keep_the_leaves_in_line(make):
    collector, interval = make(2000), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            batches = [(np.full((1, 1 + n % 3), n), np.array([n])) for n in range(2000)]
            list(pool.map(collector.add, batches))
    finally:
        sys.setswitchinterval(interval)
    wide, flat = collector.get_arrays()
    assert (wide[:, 0].tolist(), sorted(flat)) == (flat.tolist(), list(range(2000)))


def large_batches(lengths):
    return [np.random.rand(1 + n % 3, length, 700) for n, length in enumerate(lengths)]


LENGTHS = {
    "equal": [64] * 24,
    "one a little short": [64] * 7 + [63] + [64] * 16,
    "ragged": [1 + 37 * n % 90 for n in range(40)],
    "the widest last": [20] * 30 + [70],
    "huge and empty": [500, 0, 499, 3],
}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("lengths", LENGTHS)
def test_a_large_result_is_built_in_the_memory_of_its_batches(lengths, side, monkeypatch):
    batches, container = large_batches(LENGTHS[lengths]), EvalLoopContainer(padding_side=side)
    with monkeypatch.context() as patch:
        if sys.platform == "linux":
            patch.setattr(_column, "allocate", None)
        early = collect(container, batches)
    late = collect(pickle.loads(pickle.dumps(container)), more := large_batches([99]))
    assert np.array_equal(collect(container, more), late)
    assert np.array_equal(early, pad_concat(batches, padding_side=side))
    assert np.array_equal(late, pad_concat(batches + more, padding_side=side))


def test_a_large_result_survives_an_interrupt_a_refused_batch_and_a_wider_dtype():
    batches = large_batches(LENGTHS["the widest last"])

    def filled():
        container = EvalLoopContainer()
        for batch in batches:
            container.add((batch, X))
        return container

    for line in range(30, 300, 9):
        interrupted_at(line, (container := filled()).get_arrays)
        assert np.array_equal(container.get_arrays()[0], pad_concat(batches))
    with pytest.raises(ValueError, match="dimensions"):
        (container := filled()).add((batches[-1], X[0]))
    for container, last in [(container, batches[0]), (filled(), batches[0].astype("c16"))]:  # noqa: B020
        assert np.array_equal(collect(container, [(last, X)])[0], pad_concat([*batches, last]))


def in_dataset_order(batches, ranks, interleaved, side="right"):
    rows = pad_concat(batches, padding_side=side)
    by_rank = rows.reshape(len(batches), ranks, -1, *rows.shape[1:]).swapaxes(0, 1)
    by_rank = by_rank.reshape(ranks, -1, *rows.shape[1:])
    return (by_rank.swapaxes(0, 1) if interleaved else by_rank).reshape(rows.shape)


def gathered_batches(widths):
    """Four rows each. From a width of 40 on, 32 batches are large enough to be widened in place."""
    rng = np.random.default_rng(0)
    return [rng.random((4, width, 256), "f4") for width in widths]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "widths",
    [range(40, 72), range(72, 40, -1), [40] * 31 + [41], [40, 0, 300, 7] * 8],
    ids=["rising", "falling", "the widest last", "mixed"],
)
def test_a_large_gatherer_is_widened_where_it_lies(widths, interleaved, side):
    batches = gathered_batches(widths)
    gatherer = Gatherer(2, 127, interleaved=interleaved, padding_side=side)
    expected = in_dataset_order(batches, 2, interleaved, side)[:127]
    assert np.array_equal(collect(gatherer, batches), expected)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("last_dimension", [1024, 1023])
def test_a_result_beyond_the_cache_is_written_with_streaming_stores(side, last_dimension):
    rng = np.random.default_rng(0)
    batches = [rng.random((4, width, last_dimension), "f4") for width in [300, 0, 1, 299, 77] * 3]
    result = collect(Gatherer(2, 60, padding_side=side), batches)
    assert result.nbytes > 64 << 20
    assert np.array_equal(result, in_dataset_order(batches, 2, False, side))


def test_widening_spares_an_earlier_result_and_survives_pickling_and_a_wider_dtype():
    batches = gathered_batches(range(40, 72))
    gatherer, untouched = Gatherer(2, 128), Gatherer(2, 128)
    for batch in batches[:10]:
        untouched.add(batch)
    early = collect(gatherer, batches[:10])
    seen, copied = early.copy(), pickle.loads(pickle.dumps(untouched))
    expected = in_dataset_order(batches, 2, False)
    assert np.array_equal(collect(gatherer, batches[10:]), expected)
    assert np.array_equal(early, seen)
    assert np.array_equal(collect(copied, batches[10:]), expected)
    assert np.array_equal(collect(untouched, [x.astype("f8") for x in batches[10:]]), expected)


@pytest.mark.parametrize(
    ("first", "later", "padding"),
    [("?", "i1", -100), ("f2", "f4", -10000.3), ("f2", "f4", -np.inf)],
)
def test_padding_has_the_value_of_the_final_dtype_in_a_large_result(first, later, padding):
    batches = [np.ones((500, width), dtype) for width, dtype in [(4001, first), (4000, first)]]
    batches.append(np.ones((500, 4000), later))
    result = collect(Gatherer(1, 1500, padding_index=padding), batches)
    assert np.unique(result[500:, -1]).tolist() == [np.array(padding, later).item()]


def test_an_interrupted_widening_loses_nothing():
    batches = gathered_batches([40] * 31 + [41])
    for line in count(step=3):
        gatherer = Gatherer(2, 128)
        for batch in batches:
            gatherer.add(batch)
        was_interrupted = interrupted_at(line, gatherer.get_arrays)
        assert np.array_equal(gatherer.get_arrays(), in_dataset_order(batches, 2, False))
        if not was_interrupted:
            break
    assert line > 60


@pytest.mark.parametrize("length", [1, 8, 9, 33])
def test_a_copy_in_stages_is_whole(device, length, monkeypatch):
    monkeypatch.setattr(_memory, "_STAGING_BYTES", 32)
    values, out = torch.randn(2, length, device=device).bfloat16().T, torch.empty(length, 2)
    record = torch.cuda.current_stream().record_event if values.is_cuda else Mock
    _memory.copy_in_stages(out, values, record)
    assert torch.equal(out, values.float().cpu())


def test_a_cache_of_keys_and_values_is_named(make):
    transformers, collector = pytest.importorskip("transformers"), make(2)
    with pytest.raises(ValueError, match=r"'cache'\] is a DynamicCache.*use_cache=False"):
        collect(collector, [{"x": X, "cache": transformers.DynamicCache()} for _ in range(2)])


@pytest.mark.parametrize("make", ["container on disk", "gatherer on disk"], indirect=True)
def test_a_full_disk_is_an_error_that_loses_nothing(make, monkeypatch, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    collector, large = make(2), np.ones((1, 100_000))
    collector.add(np.zeros((1, 1)))
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", full, raising=False)
        with pytest.raises(OSError, match=r"spill_dir cannot take another .*No space left"):
            collector.add(large)
    result = collect(collector, [large])
    assert (type(result), result[:, :2].tolist()) == (np.memmap, [[0, -100], [1, 1]])
    assert not list(tmp_path.iterdir())


def test_a_spill_dir_that_is_a_file_fails_at_once():
    with pytest.raises(OSError, match="spill_dir must be a folder"):
        EvalLoopContainer(spill_dir=__file__)


MEMORY = """
    import re, numpy as np, pystate
    def status(field):
        return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
    batch = np.ones((4, 256, 256), "f4")
    container = pystate.EvalLoopContainer({options})
    gatherer = pystate.DistributedTensorGatherer(2, 800, {options})
    add, finish = {methods}
    before, anonymous = status("VmRSS"), status("RssAnon")
    for step in range(200):
        add((batch[:, : {length}], batch[:, 0, 0]))
        first = status("VmRSS") if step == 0 else first
    result = finish()[0]
    growth = status("VmHWM") - before, first - before, status("RssAnon") - anonymous
    print(*(size / result.nbytes for size in growth))
"""
METHODS = ["container.add, container.get_arrays", "gatherer.add_arrays, gatherer.finalize"]


def memory(methods, length="256", options=""):
    """Peak, after the first batch, and anonymous at the end; as shares of the result."""
    code = MEMORY.format(methods=methods, length=length, options=options)
    return list(map(float, run_python(code).stdout.split()))


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("methods", METHODS)
def test_peak_memory(methods, tmp_path):
    peak, first, _ = memory(methods)
    assert peak <= 1.25
    assert (first > 0.95) == ("gatherer" in methods)
    assert memory(methods, "255 if step == 0 else 256 if step == 199 else 64")[0] <= 1.26
    assert memory(methods, "56 + step", f"spill_dir={str(tmp_path)!r}")[2] < 0.05


@pytest.mark.gpu
def test_adding_does_not_wait_for_the_gpu():
    container, batch = EvalLoopContainer(), torch.ones(2, 3, device="cuda")
    with cuda_synchronisations() as waits:
        container.add(batch)
    assert not waits


@pytest.mark.parametrize("width", [3, 300_000])
@pytest.mark.parametrize("kind", ["gatherer", "container", "list"])
def test_a_result_never_changes(kind, width):
    if kind == "gatherer":
        collector = DistributedTensorGatherer(2, 8)
        add, result = collector.add_arrays, collector.finalize
    else:
        collector = EvalLoopContainer(kind == "container")
        add, result = collector.add, collector.get_arrays
    results = []
    for number in range(4):
        add(torch.full((2, width), float(number)))
        results.append((result(), np.array(result())))
    assert all(np.array_equal(held, copied) for held, copied in results)
    assert np.sort(np.ravel(np.array(result())[..., 0])).tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


class Backwards(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize("count", [1, 7, 12])
@pytest.mark.parametrize(
    "kind",
    [
        DistributedSampler,
        partial(DistributedSampler, shuffle=False),
        partial(SequentialDistributedSampler, batch_size=3),
        Backwards,
    ],
)
def test_the_sampler_gives_the_order(kind, count, tmp_path):
    samplers = [kind(range(count), 3, rank) for rank in range(3)]
    gatherer = DistributedTensorGatherer(sampler=samplers[1], spill_dir=tmp_path)
    for sampler in samplers:
        getattr(sampler, "set_epoch", int)(5)
    for parts in zip(*(torch.tensor(list(one)).split(2) for one in samplers), strict=True):
        gatherer.add_arrays({"index": torch.cat(parts)})
    result = gatherer.finalize()["index"]
    assert (result.tolist(), type(result)) == (list(range(count)), np.memmap)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": range(7)}, "pass its .sampler"),
        ({"sampler": DistributedSampler(range(7), 2, 0, drop_last=True)}, "drops 1 of the 7"),
        ({"sampler": DistributedSampler(range(7), 2, 0), "world_size": 3}, "sampler's is 2"),
        ({"sampler": DistributedSampler(range(7), 2, 0), "interleaved": True}, "Leave interleaved"),
        ({}, "world_size"),
    ],
)
def test_a_sampler_that_does_not_fit_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DistributedTensorGatherer(**options)
