from collections import OrderedDict, UserDict, defaultdict, deque
from itertools import chain
from types import MappingProxyType

import numpy as np
import pytest
import torch

from pystate import PartialState
from pystate.state._splitting import share


def shares(inputs, size, pad=False):
    return [share(inputs, rank, size, pad) for rank in range(size)]


@pytest.mark.parametrize(
    ("length", "size", "sizes"),
    [(10, 4, [3, 3, 2, 2]), (17, 8, [3] + [2] * 7), (2, 4, [1, 1, 0, 0])],
)
def test_the_first_ranks_take_the_spare_items(length, size, sizes):
    assert [len(part) for part in shares(list(range(length)), size)] == sizes


def test_filler_comes_after_every_real_item():
    assert shares(list(range(10)), 4, True) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 9, 9]]


def test_an_even_split_gets_no_filler():
    assert shares([0, 1, 2, 3], 2, True) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("make", [list, tuple, deque, lambda r: r, np.array, torch.tensor])
def test_the_shares_in_rank_order_are_the_input(make, pad):
    for length in range(20):
        for size in range(1, 9):
            inputs = make(range(length))
            parts = shares(inputs, size, pad)
            joined = [int(item) for item in chain(*parts)]
            assert joined == [*range(length), *[length - 1] * (-length % size if pad else 0)]
            assert max(map(len, parts)) - min(map(len, parts)) <= (0 if pad else 1)
            if not (pad and isinstance(inputs, range)):
                assert {type(part) for part in parts} == {type(inputs)}


def test_tensors_and_arrays_are_split_as_views():
    tensor = torch.arange(14).view(7, 2)
    assert share(tensor, 1, 2).data_ptr() == tensor[4].data_ptr()
    assert share(tensor, 0, 2, pad=True).data_ptr() == tensor.data_ptr()
    assert share(tensor, 1, 2, pad=True).tolist() == [[8, 9], [10, 11], [12, 13], [12, 13]]
    assert np.shares_memory(share(tensor.numpy(), 1, 2), tensor.numpy())


@pytest.mark.parametrize(
    "make", [dict, OrderedDict, UserDict, MappingProxyType, lambda d: defaultdict(list, d)]
)
def test_a_mapping_keeps_its_type_and_the_callers_is_untouched(make):
    inputs = make({"a": [1, 2, 3], "nested": {"b": (4, 5, 6), "c": range(3)}})
    part = share(inputs, 1, 2, pad=True)
    assert type(part) is type(inputs)
    assert dict(part) == {"a": [3, 3], "nested": {"b": (6, 6), "c": [2, 2]}}
    assert dict(inputs) == {"a": [1, 2, 3], "nested": {"b": (4, 5, 6), "c": range(3)}}


def test_a_mapping_that_cannot_be_rebuilt_gives_a_dict():
    class Named(dict):
        def __init__(self, name, **columns):
            super().__init__(columns)

    assert share(Named("x", a=[1, 2]), 0, 2) == {"a": [1]}


def test_a_batch_encoding_and_a_dataset():
    transformers, datasets = map(pytest.importorskip, ("transformers", "datasets"))
    part = share(transformers.BatchEncoding({"input_ids": torch.arange(3)}), 1, 2)
    assert part.input_ids.tolist() == [2]
    dataset = datasets.Dataset.from_dict({"x": [0, 1, 2]})
    assert [list(part["x"]) for part in shares(dataset, 4)] == [[0], [1], [2], []]
    assert [list(part["x"]) for part in shares(dataset, 2, True)] == [[0, 1], [2, 2]]


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (
            {"a": [1], "b": {"c": [1, 2]}},
            ValueError,
            r"\['b'\]\['c'\] has 2 items but inputs\['a'\]",
        ),
        ({"a": [1], "b": None}, TypeError, r"inputs\['b'\] is a NoneType"),
        ({1, 2}, TypeError, "inputs is a set"),
        ("ab", TypeError, "inputs is a str"),
        (iter([1]), TypeError, "inputs is a list_iterator"),
        (torch.tensor(1), TypeError, "0-dimensional Tensor"),
    ],
)
def test_what_cannot_be_split_is_named(inputs, error, message):
    with pytest.raises(error, match=message):
        share(inputs, 0, 2)


def test_a_lone_process_gets_its_input_itself(no_state):
    inputs = {"a": [1, 2]}
    with PartialState().split_between_processes(inputs, apply_padding=True) as part:
        assert part is inputs


@pytest.mark.parametrize("size", [2, 3])
def test_without_padding_it_splits_as_accelerate_does(group, size):
    def compare():
        import accelerate

        ours, theirs = PartialState(), accelerate.PartialState(cpu=True)
        for length in range(9):
            for make in (list, tuple, lambda r: {"a": list(r), "b": tuple(r)}):
                with (
                    ours.split_between_processes(make(range(length))) as mine,
                    theirs.split_between_processes(make(range(length))) as expected,
                ):
                    assert mine == expected
        with ours.split_between_processes(["A", "B", "C"], apply_padding=True) as part:
            return part

    assert group(size).run(compare) == {2: [["A", "B"], ["C", "C"]], 3: [["A"], ["B"], ["C"]]}[size]
