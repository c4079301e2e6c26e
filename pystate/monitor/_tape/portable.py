"""A tape as plain data, for another process.

A function is stored by its name, and looked up in a table of torch's tensor operations. None of
those touches a file or calls back into Python, so a stored tape cannot run code.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._common.archive import Reference, is_storable
from pystate._common.model_index import ModelIndex
from pystate.monitor._live.containers import Outline
from pystate.monitor._live.copies import copy_batch
from pystate.monitor._tape.entries import EntryOutput, ExternalValue, Tape, TapeEntry, restored
from pystate.monitor._tape.functions import OPERATORS, VIEWING_ATTRIBUTES

# These are tensor operations too, although aten has none of that name.
_ALSO = {
    *(f"__{side}{name}__" for name in OPERATORS for side in ("", "r", "i")),
    *("__getitem__", "__setitem__", "__neg__", "__abs__", "__invert__", "backward"),
    *("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "cpu", "cuda", "type"),
    *("float", "double", "half", "bfloat16", "long", "int", "short", "byte", "bool"),
}
_NEVER = {"from_file", "save", "set_", "resize_", "resize_as_", "record_stream"}
_SETTINGS = "line", "own_line", "module", "grad_enabled", "autocast", "random", "training", "dtypes"


class NotPortable(Exception):
    """The message completes the sentence "The step could not be saved, because it ..."."""


def to_data(tape: Tape, model_index: ModelIndex) -> dict[str, Any]:
    if tape.has_gaps:
        overfull = "does not fit max_replay_bytes"
        raise NotPortable(overfull if tape.dropped else "runs code that a tape cannot see")
    modules = {id(one): model_index.plain_name(name) for one, name in model_index.names.items()}
    parameters = {
        id(one): model_index.plain_name(name) for name, one in model_index.parameters().items()
    }
    is_on_cpu = all(device.type == "cpu" for device in model_index.devices())
    held: dict[ExternalValue, int] = {}

    def encode_leaf(leaf: Any) -> Any:
        if isinstance(leaf, EntryOutput):
            return Reference(("result", leaf.entry.number, leaf.path))
        if isinstance(leaf, ExternalValue):
            return Reference(("held", held.setdefault(leaf, len(held))))
        if id(leaf) in parameters:
            return Reference(("parameter", parameters[id(leaf)]))
        if not is_storable(leaf):
            raise NotPortable(f"passes on a {type(leaf).__name__}")
        return leaf

    def encode(entry: TapeEntry) -> dict[str, Any]:
        is_module = id(entry.function) in modules
        return {
            "number": entry.number,
            "function": modules[id(entry.function)] if is_module else _name_of(entry.function),
            "is_module": is_module,
            "args": [restored(one, encode_leaf) for one in entry.args],
            "kwargs": {name: restored(one, encode_leaf) for name, one in entry.kwargs.items()},
            "generator": entry.generator,
            **{name: getattr(entry, name) for name in _SETTINGS},
        }

    data = {
        "entries": list(map(encode, tape.entries)),
        "returned": restored(tape.returned, lambda x: encode_leaf(x) if _is_made(x) else None),
        "suspects": list(map(encode_leaf, tape.suspects)),
        "losses": list(map(encode_leaf, tape.losses)),
    }
    data["held"] = [
        {
            "values": one.values,
            "requires_grad": one.requires_grad,
            "source": one.source,
            "stays_on_cpu": getattr(one.values, "is_cpu", True) and not is_on_cpu,
        }
        for one in held
    ]
    return data


def from_data(data: dict[str, Any], model_index: ModelIndex, device: torch.device) -> Tape:
    """For a model that lies on `device`."""
    modules = {model_index.plain_name(name): one for one, name in model_index.names.items()}
    parameters = {
        model_index.plain_name(name): one for name, one in model_index.parameters().items()
    }
    entries: dict[int, TapeEntry] = {}
    held = []
    for stored in data["held"]:
        held.append(
            ExternalValue(copy_batch(stored["values"], None if stored["stays_on_cpu"] else device))
        )
        held[-1].requires_grad, held[-1].source = stored["requires_grad"], stored["source"]

    def decode(value: Any, sources: list[Any]) -> Outline:
        def decode_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, Reference):
                return device if isinstance(leaf, torch.device) and leaf.type != "cpu" else leaf
            kind, key, *path = leaf.key
            if kind == "parameter":
                return _own(parameters, key, "parameter")
            sources.append(held[key] if kind == "held" else entries[key])
            return held[key] if kind == "held" else EntryOutput(entries[key], *path)

        return Outline(value, decode_leaf)

    for stored in data["entries"]:
        name = stored["function"]
        function = _own(modules, name, "module") if stored["is_module"] else _function_named(name)
        entry = TapeEntry(stored["number"], function, **{key: stored[key] for key in _SETTINGS})
        entry.args = tuple(decode(one, entry.sources) for one in stored["args"])
        entry.kwargs = {key: decode(one, entry.sources) for key, one in stored["kwargs"].items()}
        entry.devices = [device]
        if stored["generator"] and stored["generator"][0].type in ("cpu", device.type):
            entry.generator = stored["generator"]
        entries[entry.number] = entry
    suspects, losses = (restored(decode(data[x], []), lambda y: y) for x in ("suspects", "losses"))
    return Tape(list(entries.values()), decode(data["returned"], []), suspects, losses)


def _is_made(leaf: Any) -> bool:
    return isinstance(leaf, (EntryOutput, ExternalValue, float))


def _own(table: dict[str, Any], name: str, kind: str) -> Any:
    if name not in table:
        raise ValueError(f"This model has no {kind} {name!r}, as the saved one had.")
    return table[name]


def _function_named(name: str) -> Callable[..., Any]:
    if name not in _operations():
        raise ValueError(
            f"The saved step calls {name!r}, which is none of this torch's tensor operations. "
            "Nothing else is run from an incident."
        )
    return _operations()[name]


def _name_of(function: Any) -> str:
    if (name := _names().get(function)) is None:
        owner = getattr(function, "__self__", None)  # This is the class of a custom Function.
        known = owner if isinstance(owner, type) else function
        raise NotPortable(f"calls {getattr(known, '__name__', type(known).__name__)}")
    return name


@cache
def _names() -> dict[Any, str]:
    return {function: name for name, function in reversed(_operations().items())}


@cache
def _operations() -> dict[str, Callable[..., Any]]:
    def is_operation(name: str) -> bool:
        is_in_aten = name[0] != "_" and name not in _NEVER and hasattr(torch.ops.aten, name)
        return is_in_aten or name in _ALSO

    namespaces: dict[str, Any] = {
        "torch": torch_internals.native_functions,
        "nn": torch_internals.native_nn_functions,
        "linalg": torch.linalg,
        "special": torch.special,
        "fft": torch.fft,
        "Tensor": Tensor,
        "TensorBase": torch_internals.TensorBase,
    }
    table = {
        f"{prefix}.{name}": getattr(space, name)
        for prefix, space in namespaces.items()
        for name in filter(is_operation, dir(space))
        if callable(getattr(space, name))
    }
    for module in (nn.functional, torch.functional):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            is_own = function.__module__ in (module.__name__, "torch._jit_internal")
            if is_own and name[0] != "_" and function in torch.overrides.get_testing_overrides():
                table[f"{module.__name__}.{name}"] = function
    table |= {f"Tensor.{name}": getattr(Tensor, name).__get__ for name in VIEWING_ATTRIBUTES}
    return table | {"autograd.grad": torch.autograd.grad, "backward": torch.autograd.backward}
