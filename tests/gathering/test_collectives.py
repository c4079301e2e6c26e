"""The collectives, on real ranks."""

import random
import re
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from pystate import (
    DistributedOperationException,
    DistributedTensorGatherer,
    PartialState,
    SequentialDistributedSampler,
    broadcast,
    distributed_concat,
    gather,
    gather_for_metrics,
    gather_object,
    pad_across_processes,
    pad_concat,
    reduce,
)
from tests.helpers import run_example
from tests.ranks import started, torchrun

Pair = namedtuple("Pair", "values note")
DTYPES = [
    torch.float32,
    torch.bfloat16,
    torch.bool,
    torch.int16,
    torch.complex128,
    torch.float8_e5m2,
]


def on_each(function):
    """Calls `function(rank)`."""
    return lambda: function(PartialState().process_index)


def same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1, 2, 3, pytest.param(2, marks=pytest.mark.two_gpus, id="nccl")])
def test_any_ragged_structure_equals_the_single_process_result(group, size):
    def check(rank):
        rng, device = random.Random(0), PartialState().device
        for _ in range(25):
            torch.manual_seed(rng.randrange(1000))
            everyone, side = {}, rng.choice(["left", "right"])
            for key in range(rng.randint(1, 5)):
                ndim, dtype = rng.randint(0, 3), rng.choice(DTYPES)
                shapes = [[rng.randint(0, 4) for _ in range(ndim)] for _ in range(size)]
                parts = [torch.randint(5, shape).to(device, dtype) for shape in shapes]
                everyone[key] = [p.mT.contiguous().mT if ndim > 1 else p for p in parts]
            keys = list(everyone)[:: -1 if rank else 1]
            with torch.inference_mode(rng.random() < 0.5):
                result = gather({key: everyone[key][rank] for key in keys}, 7, padding_side=side)
            assert list(result) == keys
            for key, parts in everyone.items():
                expected = pad_concat(parts, 7, side) if size > 1 else parts[0]
                assert (result[key].dtype, result[key].shape) == (expected.dtype, expected.shape)
                same(result[key].to(torch.complex128), expected.to(torch.complex128))

    group(size).run(on_each(check))


def test_two_exchanges_carry_any_number_of_leaves(two_ranks):
    def count(rank):
        with torch.profiler.profile(acc_events=True) as profile:
            gather([torch.ones(rank, n) for n in range(300)])
        return sum(event.name.startswith("c10d::") for event in profile.events())

    assert two_ranks.run(on_each(count)) == [2, 2]


def test_other_leaves_and_container_types_are_kept(two_ranks):
    def check(rank):
        from transformers.modeling_outputs import CausalLMOutput

        weights = torch.ones(1, 2, requires_grad=True)
        data = Pair(np.array(["a" * (rank + 1)]), "text"), None, CausalLMOutput(logits=weights)
        pair, nothing, output = gather(data)
        assert (type(pair), pair.values.tolist(), pair.note) == (Pair, ["a", "aa"], "text")
        assert (nothing, type(output), output.logits.shape) == (None, CausalLMOutput, (2, 2))

    two_ranks.run(on_each(check))


def test_they_match_accelerate(group):
    def check(rank):
        import accelerate

        accelerate.PartialState(cpu=True)

        def even():
            x = torch.arange(6.0).view(2, 3) * (rank + 1)
            return {"a": x, "b": (x.sum(), x.half())}

        ragged = [torch.ones(2, rank + 1, 3), torch.ones(3 - rank), torch.tensor(1)]
        for ours, make, options in [
            (gather, even, {}),
            (broadcast, even, {"from_process": 1}),
            *((reduce, even, {"reduction": kind}) for kind in ("mean", "sum", "max")),
            (reduce, lambda: torch.tensor([rank], dtype=torch.int32), {"reduction": "sum"}),
            (gather_object, lambda: [rank] * rank, {}),
            (pad_across_processes, lambda: ragged, {}),
            (pad_across_processes, lambda: ragged, {"dim": -2, "pad_index": 5, "pad_first": True}),
        ]:
            theirs = getattr(accelerate.utils, ours.__name__)
            same(ours(make(), **options), theirs(make(), **options))

    group(3).run(on_each(check))


def expanded_on(rank):
    return torch.ones(1).expand(3) if rank else torch.ones(3)


X = torch.ones(2, 3)
DISAGREEMENTS = {
    "data['a'] is a torch.float32 tensor of 2 dimensions on ranks 0, 2; a torch.int64": lambda r: (
        gather({"a": X.long() if r == 1 else X})
    ),
    "data[1] is missing on rank 0; a torch.float32": lambda r: gather([X] * min(r + 1, 2)),
    "data['k'] is None on rank 0": lambda r: gather({"k": X if r else None}),
    "of 1 dimensions on rank 0": lambda r: gather(X if r else X[0], 0),
    "data[0] has the shape (2, 1) on rank 0; (2, 2) on rank 1; (2, 3) on rank 2": lambda r: gather(
        [X[:, : r + 1]]
    ),
    "uint8 cannot hold the padding value -100": lambda r: gather(X[:, : r + 1].byte(), -100),
    "cannot hold the padding value -1.": lambda r: pad_across_processes(X[:r].byte(), 0, -1),
    "padding_index is 0 on rank 0; 1 on rank 1": lambda r: gather(X, r),
    "the operation is gather on rank 0; reduce on ranks 1, 2": lambda r: (reduce if r else gather)(
        X
    ),
    "of shape (0, 3) on rank 0": lambda r: reduce(X[:r]),
    "the Python number 0 on rank 0": lambda r: reduce([X, r]),
    "failed on rank 2, with ValueError: reduce: reduction is 'avg'": lambda r: reduce(
        X, "avg" if r == 2 else "sum"
    ),
    "from_process is 0 on rank 0": lambda r: broadcast(X, r),
    "from_process is 3, but the ranks are 0 to 2": lambda r: broadcast(X, 3),
    "data is sparse or expanded": lambda r: broadcast(expanded_on(r)),
    "failed on rank 1, with ValueError: data is a meta": lambda r: gather(
        X.to("meta") if r == 1 else X
    ),
    "gather_object failed on rank 0": lambda r: gather_object([r or (n for n in "")]),
    "holds no tensor or array": lambda r: gather([r]),
    "samples to keep is 0 on rank 0": lambda r: gather_for_metrics(X, num_samples=r),
    "equally many rows": lambda r: gather_for_metrics(X[:r], interleaved=True),
}


@pytest.mark.parametrize("message", DISAGREEMENTS)
def test_every_rank_raises_the_same_error_and_can_go_on(group, message):
    errors = group(3).attempt(on_each(DISAGREEMENTS[message]), seconds=20)
    assert [type(error) for error in errors] == [DistributedOperationException] * 3
    assert len(set(map(str, errors))) == 1
    assert message in str(errors[0])
    assert group(3).run(on_each(lambda rank: gather_object([rank]))) == [[0, 1, 2]] * 3


def test_a_collective_where_the_ranks_take_turns_is_an_error_not_a_hang(group):
    def inside():
        with PartialState().main_process_first():
            gather(X)

    assert all(
        "some run before others" in str(error) for error in group(2).attempt(inside, seconds=20)
    )


def test_reductions_lose_nothing(two_ranks):
    def check(rank):
        large, nan = torch.tensor(60000.0).half(), torch.tensor([torch.nan if rank else 1.0, rank])
        same(reduce([large, torch.tensor(rank)]), [large, torch.tensor(0.5)])
        same(reduce(torch.tensor([True]), "sum"), torch.tensor([2]))
        same(reduce(torch.tensor(200, dtype=torch.uint8), "sum"), torch.tensor(400))
        same(reduce([nan, nan.flip(0)], "max")[0], torch.tensor([torch.nan, 1]))
        same(reduce(nan, "none"), nan)
        assert reduce({"n": np.float32(rank), "name": "x"}, "sum") == {"n": 1, "name": "x"}

    two_ranks.run(on_each(check))


def test_broadcast_writes_in_place(two_ranks):
    def check(rank):
        weight, view = torch.nn.Parameter(torch.full([2], rank * 1.0)), (X * rank).bfloat16().T
        result = broadcast([weight, view, np.array([rank]), torch.ones(0)], 1)
        assert (result[0] is weight, weight.tolist(), result[2].tolist()) == (True, [1, 1], [1])
        same(view, X.bfloat16().T)

    two_ranks.run(on_each(check))


def test_gather_object_flattens_only_collections(two_ranks):
    results = two_ranks.run(on_each(lambda r: [gather_object(x) for x in ((r,), "ab", {"k": r})]))
    assert results == [[[0, 1], ["ab", "ab"], [{"k": 0}, {"k": 1}]]] * 2


def test_the_duplicates_of_a_distributed_sampler_go_from_every_leaf(group):
    def check(rank):
        rows = torch.tensor(list(DistributedSampler(range(10), shuffle=False)))
        data = {"x": (rows, rows[:, None] * 2), "ids": [str(int(i)) for i in rows], "none": None}
        result = gather_for_metrics(data, num_samples=10, interleaved=True)
        same(result["x"], (torch.arange(10), torch.arange(10)[:, None] * 2))
        assert (result["ids"], result["none"]) == (list(map(str, range(10))), None)
        assert distributed_concat((torch.tensor(rank),), 2)[0].tolist() == [0, 1]

    group(3).run(on_each(check))


@pytest.mark.parametrize("size", [1, 2])
def test_a_list_of_numpy_values_is_samples_and_a_tuple_of_lists_is_columns(group, size):
    def check(rank):
        def gathered(make):
            result = gather_for_metrics(make([2 * rank, 2 * rank + 1]), num_samples=2 * size - 1)
            assert repr(result) == repr(make(range(2 * size - 1)))

        gathered(lambda ids: [np.float32(i) for i in ids])
        gathered(lambda ids: [np.full(4 + i, i) for i in ids])
        gathered(lambda ids: [{"score": np.float64(i)} for i in ids])
        gathered(lambda ids: [{"a": np.ones(3), "b": torch.tensor(i)} for i in ids])
        gathered(lambda ids: ([f"guess {i}" for i in ids], [f"truth {i}" for i in ids], None))
        gathered(lambda ids: (np.array(ids), np.array(ids)))

    group(size).run(on_each(check))


@pytest.mark.parametrize("boxes", [[[0, 1], [2, 3]], [[2, 2], [2]], [[1], []], [[1, 1], [1, 2]]])
def test_records_of_tensors_are_samples_where_that_can_be_told(group, boxes):
    def records(counts):
        return [{"boxes": torch.ones(count, 4), "id": torch.tensor(count)} for count in counts]

    def run():
        own = records(boxes[PartialState().process_index])
        return gather_for_metrics({"found": own, "n": torch.ones(1)}, num_samples=3)["found"]

    torch.testing.assert_close(group(2).run(run), [records([*boxes[0], *boxes[1]][:3])] * 2)


def test_one_record_for_each_layer_stays_structure_and_warns_once(group):
    def run():
        def gathered():
            return gather_for_metrics({"layers": [{"keys": torch.ones(3, 4)}] * 2})

        with pytest.warns(UserWarning, match=r"data\['layers'\].*use_gather_object"):
            gathered()
        return gathered()

    torch.testing.assert_close(
        group(2).run(run), [{"layers": [{"keys": torch.ones(6, 4)}] * 2}] * 2
    )


def test_gather_warns_of_a_list_that_it_leaves_behind(group):
    def run():
        rank = PartialState().process_index
        gather({"id": torch.ones(2), "classes": ["a", "b"]})
        with pytest.warns(UserWarning, match=r"data\['text'\].*gather_for_metrics"):
            return gather({"id": torch.ones(2), "text": ["a", str(rank)]})["text"]

    assert group(2).run(run) == [["a", "0"], ["a", "1"]]


def test_a_real_accelerators_loader_says_what_to_drop():
    def evaluate():
        import accelerate

        accelerator, seen = accelerate.Accelerator(cpu=True), [[], [], [], []]
        for batch in accelerator.prepare(DataLoader(range(11), batch_size=2)):
            seen[0] += gather_for_metrics((batch, batch))[1].tolist()
            seen[1] += gather_for_metrics(batch.tolist())
            seen[2] += map(int, gather_for_metrics(batch, use_gather_object=True))
            seen[3] += [int(r["n"]) for r in gather_for_metrics([{"n": n, "s": ""} for n in batch])]
        return seen

    with started(3) as ranks:
        assert ranks.run(evaluate) == [[list(range(11))] * 4] * 3


def test_the_first_collective_creates_the_group_and_a_destroyed_one_is_an_error():
    def first():
        assert not dist.is_initialized()
        assert gather(torch.ones(1)).tolist() == [1, 1]
        PartialState().destroy_process_group()
        with pytest.raises(DistributedOperationException, match="has been destroyed"):
            gather(X)

    with started(2) as ranks:
        ranks.run(first)


@pytest.mark.gpu
def test_nccl_carries_tensors_from_any_device(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        data = [X.cuda(), X, np.ones(2)]
        for collective in (gather, broadcast, reduce, pad_across_processes):
            same(collective(data), data)
        assert gather_object(["a"]) == ["a"]
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_the_example_prints_the_same_on_1_2_and_3_ranks():
    def output(ranks):
        printed = run_example("evaluate.py", **torchrun(ranks)).stdout
        # torch 2.10's gloo reports its connections first, with the ranks' lines mixed.
        return re.sub(r"(?s).*peer ranks is : [\d\n]*\n", "", printed)

    alone = output(1)
    assert "Das Haus ist wunderbar." in alone
    assert output(2) == output(3) == alone


def test_truncation_does_not_drop_real_samples_of_a_distributed_sampler(group):
    def check(rank):
        sampler = DistributedSampler(range(10), shuffle=False)
        with pytest.raises(ValueError, match="interleaved=True"):
            gather_for_metrics(torch.tensor(list(sampler)), num_samples=10)
        ranges = SequentialDistributedSampler(range(10))
        assert gather_for_metrics(list(ranges), num_samples=10) == list(range(10))

    group(3).run(on_each(check))


def test_a_distributed_samplers_order_must_be_stated(two_ranks):
    def check(rank):
        def collect(sampler, **options):
            gatherer = DistributedTensorGatherer(2, 37, **options)
            for batch in DataLoader(torch.arange(37), 4, sampler=sampler):
                gatherer.add_arrays(gather(batch))
            return gatherer.finalize().tolist()

        dealing = DistributedSampler(range(37), shuffle=False)
        with pytest.raises(ValueError, match=r"sampler=.*interleaved=True"):
            collect(dealing)
        assert collect(dealing, interleaved=True) == list(range(37))
        assert collect(dealing, interleaved=False) != list(range(37))
        assert collect(SequentialDistributedSampler(range(37))) == list(range(37))

    two_ranks.run(on_each(check))
