"""A value of the wrong type, anywhere in a stored index, is harmless or is named with its file."""

import json
import shutil
from functools import reduce
from operator import getitem

import pytest

from pystate import load_incident
from pystate._common.nested import walk
from pystate.parallel import Plan
from pystate.trainer import load_weights
from tests.helpers import ROOT
from tests.trainer.parts import network

READERS = {
    "monitor/data/incident-v2/incident.json": lambda file: str(load_incident(file)),
    "parallel/data/plan-v2.json": lambda file: str(Plan.load(file)),
    "trainer/data/checkpoint-v2/000002-step-2/checkpoint.json": lambda file: load_weights(
        network(), file.parent
    ),
}


@pytest.mark.parametrize("sample", READERS)
def test_the_file_and_the_field_are_named(tmp_path, sample):
    source = ROOT / "tests" / sample
    file = shutil.copytree(source.parent, tmp_path / "copy") / source.name
    refusals = []
    for path, value, _ in list(walk(json.loads(source.read_text())))[1:]:
        for wrong in (x for x in ("x", 1.5, None, [[]], {"a": []}) if type(x) is not type(value)):
            index = json.loads(source.read_text())
            reduce(getitem, path[:-1], index)[path[-1]] = wrong
            file.write_text(json.dumps(index))
            try:
                READERS[sample](file)
            except ValueError as error:
                refusals.append((path[0], str(error)))
    assert len(refusals) > 40
    assert [text for field, text in refusals if f"{file} is damaged: {field}" not in text] == []
