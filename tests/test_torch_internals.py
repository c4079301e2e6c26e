"""torch's private names are listed in one module, and a missing one breaks only its features."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import pystate
from pystate._common import torch_internals
from tests.helpers import run_python

ENTRY_POINTS = {
    torch_internals.WATCH: lambda model, x, out: pystate.watch(model),
    torch_internals.TAPE: lambda model, x, out: pystate.watch(
        model, torch.optim.SGD(model.parameters()), tape=True
    ),
    torch_internals.RECORD: lambda model, x, out: pystate.debugger.record(model, out),
    torch_internals.COMPARE: lambda model, x, out: pystate.compare(model, model, x),
    torch_internals.PLANNER: lambda model, x, out: pystate.parallel.plan(model, (x,), 2),
}


@pytest.mark.parametrize("name", torch_internals.INTERNALS)
def test_this_torch_has_each_name(name):
    needs_nccl = torch_internals.NCCL in torch_internals.INTERNALS[name].features
    is_expected = torch.distributed.is_nccl_available() or not needs_nccl
    assert (torch_internals.get(name, None) is not None) == is_expected


@pytest.mark.parametrize(("owner", "names"), torch_internals.ATTRIBUTES.items())
def test_this_torch_has_each_attribute(owner, names):
    kind = pkgutil.resolve_name(owner)
    is_native = kind.__module__ == "builtins"
    source = "" if is_native else inspect.getsource(inspect.getmodule(kind))  # See __init__ too.
    missing = [x for x in names.split() if not (hasattr(kind, x) or re.search(rf"\b{x}\b", source))]
    assert missing == []


def test_no_other_module_names_a_private_part_of_torch():
    private = re.compile(r"(?<![\w\"])torch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_\w")
    files = set(Path(pystate.__file__).parent.rglob("*.py")) - {Path(torch_internals.__file__)}
    assert len(files) > 100
    assert [file.name for file in files if private.search(file.read_text())] == []


@pytest.mark.parametrize("feature", ENTRY_POINTS)
def test_a_feature_that_lacks_a_name_says_so_before_it_starts(feature, monkeypatch, tmp_path):
    gone = torch_internals.Internal("torch._C:_removed", (feature,))
    monkeypatch.setitem(torch_internals.INTERNALS, "removed", gone)
    with pytest.raises(ImportError, match=f"has no torch._C._removed.*{re.escape(feature)}"):
        ENTRY_POINTS[feature](torch.nn.Linear(2, 2), torch.ones(2, 2), tmp_path / "dump")


def test_without_any_of_them_the_other_features_work():
    pytest.importorskip("transformers")
    code = """
        import numpy as np, torch, pystate
        from pystate._common import torch_internals

        for name, internal in torch_internals.INTERNALS.items():
            torch_internals.INTERNALS[name] = internal._replace(path="torch:_removed")
        from pystate import *
        from pystate import debugger, parallel, trainer

        model, x = torch.nn.Linear(2, 2), torch.ones(4, 2)
        hooks = DebugUnderflowOverflow(model)
        proxy = trainer.Proxy(model)
        proxy.build(loss=torch.nn.MSELoss(), optimizer="sgd")
        proxy.train([(x, x)], 1)
        with patch_transformers():
            print(scan(x).abs_max, len(pad_concat([x, x])), bool(hooks.frames))
        try:
            watch(model)
        except ImportError as error:
            print(error)
    """
    worked, refused = run_python(code).stdout.splitlines()[-2:]
    assert worked == "1.0 8 True"
    assert "has no torch._removed, which pystate needs for: watch" in refused
