"""What a release has offered keeps working."""

import json

import pytest

from tests.released_api import RECORD, accepts_every_call, breaks, current_api

RELEASED = json.loads(RECORD.read_text())


def test_every_released_name_can_still_be_called_as_before():
    assert breaks(RELEASED, current_api()) == []


def test_every_addition_is_on_record():
    assert current_api() == RELEASED, "If it is meant, run `python -m tests.released_api`."


def test_a_name_that_goes_is_noticed():
    current = {name: one for name, one in RELEASED.items() if name != "pystate.Watch.close"}
    assert breaks(RELEASED, current) == ["pystate.Watch.close is gone"]


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("a=0, b=1, d=4, *, c=2, e=5", True),
        ("a, b=1, c=2", True),
        ("a, d=4, b=1, *, c=2", False),
        ("a, *, b=1, c=2", False),
        ("a, b=7, *, c=2", False),
        ("a, b, *, c=2", False),
        ("a, b=1", False),
        ("a, b=1, *, c=2, d", False),
        ("a, /, b=1, *, c=2", False),
    ],
)
def test_which_changes_of_a_signature_break_a_caller(new, is_compatible):
    assert accepts_every_call(new.split(", "), ["a", "b=1", "*", "c=2"]) == is_compatible
