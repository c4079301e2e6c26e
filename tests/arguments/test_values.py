"""A value gets its declared type, from whichever source it came."""

import json
from argparse import ArgumentTypeError
from collections.abc import Sequence
from dataclasses import dataclass, field, make_dataclass
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, Optional, Union

import numpy as np
import pytest
import torch

from pystate import HfArgumentParser, IntervalStrategy


class Colour(Enum):
    RED = "red"
    ANSWER = 42


@dataclass
class Inner:
    rate: float
    name: str = "a"


def parser_for(hint, **options):
    kind = make_dataclass("Arguments", [("x", hint, field(**options))])
    return HfArgumentParser(kind, exit_on_error=True)


def from_words(hint, *words, **options):
    return parser_for(hint, **options).parse_args_into_dataclasses(["--x", *words])[0].x


@pytest.fixture
def from_yaml(tmp_path):
    def parse(hint, text, **options):
        (tmp_path / "run.yaml").write_text(f"x: {text}\n")
        return parser_for(hint, **options).parse_yaml_file(tmp_path / "run.yaml")[0].x

    return parse


def assert_same(value, expected):
    assert (type(value), repr(value)) == (type(expected), repr(expected))


@pytest.mark.parametrize(
    ("hint", "text", "expected"),
    [
        *((float, "1e-4", 1e-4), (float, "-1e-4", -1e-4), (float, "3", 3.0), (int, "010", 10)),
        *((str, "1.10", "1.10"), (str, "no", "no"), (str, "12:30", "12:30"), (str, "007", "007")),
        *((bool, "no", False), (bool, "1", True), (Path, "a/b", Path("a/b"))),
        *((int | None, "None", None), (Optional[float], "null", None)),  # noqa: UP045
        *((bool | None, "None", None), (str | None, "none", "none"), (Path | None, "None", None)),
        *((Colour, "red", Colour.RED), (Colour, "42", Colour.ANSWER), (Colour, "RED", Colour.RED)),
        *((Literal["a", 1], "1", 1), (Literal["none"] | None, "none", "none")),
        (IntervalStrategy, "no", IntervalStrategy.NO),
        (dict, '{"a": 1.5, "b": [null]}', {"a": 1.5, "b": [None]}),
        (dict[str, float], "{'a': 1}", {"a": 1.0}),
        *((tuple[int, int], "4,5", (4, 5)), (tuple[int, str], "(4, 'a')", (4, "a"))),
        *((tuple[float, ...], "1,2", (1.0, 2.0)), (tuple[int, ...], "-1", (-1,))),
        *((list[int], "3", [3]), (Sequence[str], "a,b", ["a,b"]), (set[int], "[1, 1]", {1})),
        *((list[int] | None, "None", None), (list[list[int]], "[[1], [2]]", [[1], [2]])),
        *((Annotated[int, "note"], "2", 2), (date, "2024-01-02", date(2024, 1, 2))),
        (Inner, '{"rate": 1}', Inner(1.0)),
    ],
)
def test_a_word_means_the_same_on_the_command_line_and_in_yaml(from_yaml, hint, text, expected):
    assert_same(from_words(hint, text), expected)
    assert_same(from_yaml(hint, text), expected)


@pytest.mark.parametrize(
    ("members", "readings"),
    [
        ((bool, Literal["g"]), {"g": "g", "false": False}),
        ((float, int), {"1": 1, "1.0": 1.0, "1e3": 1000.0}),
        ((str, dict, None), {'{"a": 1}': {"a": 1}, "ds.json": "ds.json"}),
        ((int, str), {"1": 1, "1.0": "1.0", "auto": "auto"}),
        ((bool, str), {"true": True, "0": False, "2": "2", "y": "y"}),
        ((list[int], list[str]), {"1": [1], "007": ["007"]}),
        ((list[int], list[float]), {"[1, 2]": [1, 2], "1.0": [1.0]}),
        ((list[int], tuple[int, ...]), {"[1, 2]": [1, 2]}),
        ((bool, int), {"1": 1, "true": True}),
        ((Colour, str), {"red": Colour.RED, "blue": "blue"}),
        ((int, tuple[int, int]), {"3": 3, "3,4": (3, 4)}),
    ],
)
def test_the_order_of_a_union_does_not_matter(from_yaml, members, readings):
    for order in (members, members[::-1]):
        hint = Annotated[Union[order], order]  # noqa: UP007 (typing caches unions regardless of order)
        for text, expected in readings.items():
            assert_same(from_words(hint, text), expected)
            assert_same(from_yaml(hint, text), expected)


@pytest.mark.parametrize(
    ("hint", "words", "expected"),
    [
        (tuple[int, int], ["4", "5"], (4, 5)),
        (tuple[int, int], ["4,", "5"], (4, 5)),
        (bool | None, [], True),
        (bool | Literal["g"], [], True),
        (list[Colour], ["red", "42"], [Colour.RED, Colour.ANSWER]),
        (list[bool], ["false", "true"], [False, True]),
        (list[dict], ['{"a": 1}'], [{"a": 1}]),
        (list[str] | str, ["a"], ["a"]),
        (None | str | list[str], ["a"], "a"),
        (None | str | list[str], ["a,", "true"], ["a,", "true"]),
        (list[str] | list[int], ["1", "2"], [1, 2]),
        (list[int] | list[str], ["1", "true"], ["1", "true"]),
        (int | str, ["true"], "true"),
        (Any, ["1"], "1"),
    ],
)
def test_command_lines(hint, words, expected):
    assert_same(from_words(hint, *words), expected)


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        *((float, "1e-4", 1e-4), (float, 1, 1.0), (int, 1e6, 10**6), (str, 5, "5")),
        *((bool, "false", False), (bool, 0, False), (int | str, "5", "5"), (float | str, 1, 1.0)),
        *((tuple[int, int], [4, "5"], (4, 5)), (Colour, 42, Colour.ANSWER), (int, 2**70, 2**70)),
        *((dict[int, str], {"1": "a"}, {1: "a"}), (Any, {"a": "1"}, {"a": "1"})),
        (list[Inner], [{"rate": "1e-3"}], [Inner(1e-3)]),
        *((str | bool, 0, False), (str | bool, "0", "0"), (str | bool, 2, "2")),
        *((list[str] | list[int], [1], [1]), (list[int] | list[str], ["1"], ["1"])),
        (dict[str, str] | dict[str, int], {"a": 1}, {"a": 1}),
    ],
)
def test_dicts_and_json(tmp_path, hint, value, expected):
    (tmp_path / "run.json").write_text(json.dumps({"x": value}))
    assert_same(parser_for(hint).parse_dict({"x": value})[0].x, expected)
    assert_same(parser_for(hint).parse_json_file(tmp_path / "run.json")[0].x, expected)


def test_objects_in_a_dict():
    inner = Inner(1)
    assert parser_for(Inner | None).parse_dict({"x": inner})[0].x is inner
    assert_same(parser_for(int).parse_dict({"x": np.int64(3)})[0].x, 3)
    assert_same(parser_for(int | str).parse_dict({"x": np.int64(3)})[0].x, 3)
    assert_same(parser_for(str).parse_dict({"x": Path("a")})[0].x, "a")
    assert parser_for(str, default=None).parse_dict({"x": None})[0].x is None


def test_a_function_in_the_place_of_a_type_reads_the_text(from_yaml):
    def pair(text):
        if "x" not in text:
            raise ArgumentTypeError("no x")
        return tuple(map(int, text.split("x")))

    assert from_words(pair, "4x5") == from_yaml(pair, "4x5") == (4, 5)
    assert from_yaml(pair, "[4, 5]") == [4, 5]
    with pytest.raises(ValueError, match=r"run\.yaml: x is '4', but must be what pair\(\) accepts"):
        from_yaml(pair, "4")


def test_untyped_yaml_is_read_by_its_look(from_yaml):
    text = "{a: 1e-4, b: [yes, '1', 007, 12:30, ~], 3: .inf}"
    expected = {"a": 1e-4, "b": [True, "1", "007", "12:30", None], 3: float("inf")}
    assert_same(from_yaml(dict, text), expected)


@pytest.mark.parametrize(
    ("hint", "text", "message"),
    [
        (int, "1.5", "x is '1.5', but must be a whole number"),
        (int, "1.000", "x is '1.000', but must be a whole number"),
        (int, "true", "x is 'true', but must be a whole number"),
        (int, "", "x is None, but must be a whole number"),
        (int, "1e999999999", "must be a whole number"),
        (float, "0,5", "x is '0,5', but must be a number"),
        (float, "1e999", "must be a number"),
        (bool, "maybe", "must be true or false"),
        (str, "false", "must be text. If it is text, put it in quotes"),
        (str, "[a]", "must be text"),
        (Colour, "blue", "must be one of ['red', 42]"),
        (torch.device, "gpu", "x is 'gpu', but must be a device"),
        (list[int], "[1, a]", "x[1] is 'a'"),
        (list[int], "1,000", "x[0] is '1,000'"),
        (tuple[int, int], "[1, 2, 3]", "x must have 2 values, but has 3"),
        (dict[str, int], "{a: b}", "x['a'] is 'b'"),
        (dict[int, int], "{1: 1, 01: 2}", "keys that mean the same"),
        (Inner, "{rtae: 1}", "x has no field 'rtae'. Did you mean 'rate'"),
        (Inner, "{name: b}", "x.rate must be given"),
    ],
)
def test_a_wrong_value_names_the_file_the_field_and_the_value(from_yaml, hint, text, message):
    with pytest.raises(ValueError, match=r"run\.yaml: ") as caught:
        from_yaml(hint, text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("hint", "words"),
    [(int, ["None"]), (tuple[int, int], ["4"]), (dict | str, ['{"a": }']), (Colour, ["blue"])],
)
def test_a_wrong_word_is_a_usage_error(capsys, hint, words):
    with pytest.raises(SystemExit):
        from_words(hint, *words)
    assert "error: argument --x: " in capsys.readouterr().err


def test_choices_hold_in_files_too(from_yaml):
    with pytest.raises(ValueError, match=r"x is 'c', but must be one of \['a'\]"):
        from_yaml(str, "c", metadata={"choices": ["a"]})


def test_optional_text_may_be_a_switch_as_resume_from_checkpoint_is(from_yaml):
    texts = "true", "False", "'true'", "no"
    assert [from_yaml(str | None, text) for text in texts] == [True, False, "true", "no"]
    assert parser_for(str | None).parse_dict({"x": True})[0].x is True
    assert from_words(str | None, "true") == "true"
