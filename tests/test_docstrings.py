"""`help()` is enough to use each public name, and the examples that it shows are right."""

import doctest
import inspect
import re
from functools import cached_property
from importlib import import_module

import pytest

from tests.released_api import members_of

MODULES = "pystate", "pystate.debugger", "pystate.parallel", "pystate.trainer"
MODULES += "pystate.integrations.transformers", "pystate.integrations.lightning"
PACKAGES = "arguments callbacks comparison debugger gathering integrations kernels monitor"
PACKAGES += " parallel state trainer"
NEED_AN_EXAMPLE = """watch load_incident compare scan scan_many stats pad_concat EvalLoopContainer
    DistributedTensorGatherer gather gather_for_metrics DebugUnderflowOverflow HfArgumentParser
    PartialState set_seed patch_transformers debugger.record debugger.DumpAnalyzer parallel.plan
    trainer.Proxy trainer.Checkpoint trainer.EarlyStopping trainer.Callback trainer.Metric"""
# Users get these from pystate, and never call their constructors.
MADE_BY_PYSTATE = {"Watch", "Plan", "Node", "DebuggerTensor", "WatchpointHit"}


def public_objects(package):
    """Each function, class, method and property that the package defines and makes public."""
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if (inspect.isclass(value) or inspect.isfunction(value)) and lies_in(value, package):
                found[f"{module.__name__}.{name}"] = value
    for path, kind in list(found.items()):
        for name, member in (members_of(kind) if inspect.isclass(kind) else {}).items():
            if inspect.isroutine(member) or isinstance(member, property):
                found[f"{path}.{name}"] = member
    return found


def lies_in(value, package):
    return value.__module__.startswith(f"pystate.{package}")


def gaps_in_docstring(value):
    text = vars(value).get("__doc__") if inspect.isclass(value) else inspect.getdoc(value)
    # A dataclass or a named tuple without a docstring gets its signature in place of one.
    if not text or re.match(r"\w+\(.*\)$", text):
        return ["no docstring"]
    if isinstance(value, (property, cached_property)) or value.__name__ in MADE_BY_PYSTATE:
        return []
    if inspect.isclass(value):
        text, value = text + (inspect.getdoc(value.__init__) or ""), value.__init__
    if not getattr(value, "__module__", "").startswith("pystate"):
        return []
    names = [name for name in inspect.signature(value).parameters if name[0] != "_"]
    return [name for name in names if name != "self" and not re.search(rf"\b{name}\b", text)]


@pytest.mark.parametrize("package", PACKAGES.split())
def test_each_docstring_names_its_arguments(package):
    gaps = {path: gaps_in_docstring(value) for path, value in public_objects(package).items()}
    assert gaps
    assert {path: missing for path, missing in gaps.items() if missing} == {}


@pytest.mark.usefixtures("no_state")
@pytest.mark.parametrize("package", PACKAGES.split())
def test_the_examples_run_and_print_what_they_show(package, tmp_path_factory, monkeypatch):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with_examples = set()
    for path, value in public_objects(package).items():
        example = doctest.DocTestParser().get_doctest(value.__doc__ or "", {}, path, None, 0)
        if example.examples:
            monkeypatch.chdir(tmp_path_factory.mktemp("example"))
            runner.run(example)
            with_examples.add(path)
    assert runner.failures == 0
    needed = {f"pystate.{name}" for name in NEED_AN_EXAMPLE.split()}
    assert needed & public_objects(package).keys() <= with_examples
