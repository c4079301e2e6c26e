"""Describes the public API as plain data, and finds what a change to it would break.

After adding to the API on purpose, run `python -m tests.released_api` to record the addition.
"""

import dataclasses
import inspect
import io
import json
import re
import sys
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path

from pystate.cli import main

RECORD = Path(__file__).parent / "data" / "released_api.json"
MODULES = ["", ".debugger", ".parallel", ".trainer"]
MODULES += [".integrations.transformers", ".integrations.lightning"]
Parameter = inspect.Parameter


def current_api():
    """Maps each name to its parameters, as in ["x", "/", "side='left'", "*", "out=..."]."""
    api = {}
    for module in (import_module(f"pystate{name}") for name in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            api[path] = parameters_of(value)
            if inspect.isclass(value):
                api |= {f"{path}.{key}": parameters_of(x) for key, x in members_of(value).items()}
    for command in re.findall(r"^    (\w+)", help_text(), re.M):
        api[f"pystate {command}"] = []
        flags = re.findall(r"(?<![\w-])--?[a-z][\w-]*", help_text(command))
        api |= {f"pystate {command} {flag}": [] for flag in flags}
    return dict(sorted(api.items()))


def members_of(kind):
    own_classes = [base for base in kind.__mro__ if base.__module__.startswith("pystate")]
    members = {name: getattr(kind, name, None) for base in own_classes for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        members |= dict.fromkeys(field.name for field in dataclasses.fields(kind))
    return {name: value for name, value in members.items() if not name.startswith("_")}


def parameters_of(value):
    function = value.__init__ if inspect.isclass(value) else value
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return []
    if not function.__module__.startswith("pystate"):
        return []
    signature = inspect.signature(function)
    parameters = [
        one.replace(annotation=Parameter.empty, default=_shown(one.default))
        for one in signature.parameters.values()
        if one.name != "self"
    ]
    text = str(signature.replace(parameters=parameters, return_annotation=Parameter.empty))
    return text[1:-1].replace("Ellipsis", "...").split(", ") if parameters else []


def _shown(default):
    is_literal = default is None or type(default) in (bool, int, float, str)
    return default if default is Parameter.empty or is_literal else ...


def help_text(*command):
    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def breaks(released, current):
    """A sentence for each released name that is gone, or that can no longer be called as before."""
    return [
        f"{name} is gone" if name not in current else f"{name}({', '.join(old)}) has changed"
        for name, old in released.items()
        if name not in current or not accepts_every_call(current[name], old)
    ]


def accepts_every_call(new, old):
    def positional(parameters):
        end = next((i for i, one in enumerate(parameters) if one[0] == "*"), len(parameters))
        return [one.partition("=")[0] for one in parameters[:end] if one != "/"]

    keeps_order = positional(new)[: len(positional(old))] == positional(old)
    names = {one.partition("=")[0] for one in new}
    keeps_each = all(one in new or one in names or one in "*/" for one in old)
    adds_no_duty = all("=" in one or one[0] == "*" or one in old for one in new)
    return keeps_order and keeps_each and adds_no_duty


if __name__ == "__main__":
    api = current_api()
    if found := breaks(json.loads(RECORD.read_text()), api):
        sys.exit("\n".join(["This would break released programs:", *found]))
    lines = (f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in api.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
