"""Converts a tape to and from plain data, so that another process can replay it.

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
from pystate._common.distributed import CPU
from pystate._common.model_index import ModelIndex
from pystate._common.nested import leaves
from pystate._common.wrappers import unwrapped
from pystate._instrument.containers import Outline
from pystate.monitor._records.relocation import Relocation, as_device
from pystate.monitor._tape.entries import EntryOutput, ExternalValue, Tape, TapeEntry, restored
from pystate.monitor._tape.functions import OPERATORS, VIEWING_ATTRIBUTES

# These are tensor operations too, although aten has none of that name.
# fmt: off
_ALSO_ALLOWED = {
    *(f"__{prefix}{name}__" for name in OPERATORS for prefix in ("", "r", "i")),
    "__getitem__", "__setitem__", "__neg__", "__abs__", "__invert__", "backward",
    "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "cpu", "cuda", "type",
    "float", "double", "half", "bfloat16", "long", "int", "short", "byte", "bool",
}
# fmt: on
# aten has these, but they touch files, storages or streams, so a stored tape must not call them.
_FORBIDDEN = {"from_file", "save", "set_", "resize_", "resize_as_", "record_stream"}
# These fields of an entry are stored as they are.
_PLAIN_FIELDS = (
    "line",
    "own_line",
    "module",
    "grad_enabled",
    "autocast",
    "random",
    "training",
    "dtypes",
)


class NotPortable(Exception):
    """Raised for a tape that cannot be stored.

    The message completes the sentence "The step could not be saved, because it ...".
    """


def to_data(tape: Tape, model_index: ModelIndex) -> dict[str, Any]:
    """Encodes a tape, with names in the place of functions, modules and parameters."""
    if tape.dropped:
        raise NotPortable("does not fit max_replay_bytes")
    if tape.has_gaps:
        raise NotPortable("runs code that a tape cannot see")
    modules = {
        id(module): model_index.plain_name(name) for module, name in model_index.names.items()
    }
    parameters = {
        id(parameter): model_index.plain_name(name)
        for name, parameter in model_index.parameters().items()
    }
    is_on_cpu = all(device.type == "cpu" for device in model_index.devices())
    external_indices: dict[ExternalValue, int] = {}

    def encode_leaf(leaf: Any) -> Any:
        if isinstance(leaf, EntryOutput):
            return Reference(("result", leaf.entry.number, leaf.path))
        if isinstance(leaf, ExternalValue):
            return Reference(("held", external_indices.setdefault(leaf, len(external_indices))))
        if id(leaf) in parameters:
            return Reference(("parameter", parameters[id(leaf)]))
        if not is_storable(leaf):
            raise NotPortable(f"passes on a {type(leaf).__name__}")
        return leaf

    def encode_returned(leaf: Any) -> Any:
        return encode_leaf(leaf) if isinstance(leaf, (EntryOutput, ExternalValue, float)) else None

    def encode(entry: TapeEntry) -> dict[str, Any]:
        is_module = id(entry.function) in modules
        return {
            "number": entry.number,
            "function": modules[id(entry.function)] if is_module else _name_of(entry.function),
            "is_module": is_module,
            "args": [restored(arg, encode_leaf) for arg in entry.args],
            "kwargs": {name: restored(arg, encode_leaf) for name, arg in entry.kwargs.items()},
            "generator": entry.generator,
            "devices": list(entry.devices),
            "content": encode_leaf(entry.unseen_content()),
            **{name: getattr(entry, name) for name in _PLAIN_FIELDS},
        }

    data = {
        "entries": list(map(encode, tape.entries)),
        "returned": restored(tape.returned, encode_returned),
        "suspects": list(map(encode_leaf, tape.suspects)),
        "losses": list(map(encode_leaf, tape.losses)),
    }
    data["held"] = [
        {
            "values": external.values,
            "requires_grad": external.requires_grad,
            "source": external.source,
            "stays_on_cpu": getattr(external.values, "is_cpu", True) and not is_on_cpu,
        }
        for external in external_indices
    ]
    return data


def as_torch_calls(tape: Tape, model_index: ModelIndex) -> Tape:
    """Rewrites the live entries of torch's loss modules and of wrappers, so they can be stored."""
    for entry in tape.entries:
        if not isinstance(module := entry.function, nn.Module):
            continue
        if unwrapped(module) in model_index.names:
            entry.function = unwrapped(module)
        elif isinstance(module, torch_internals.Loss) and type(module) in vars(nn).values():
            _call_its_function(entry, module)
    return tape


def _call_its_function(entry: TapeEntry, criterion: nn.Module) -> None:
    """Each of torch's loss modules passes its attributes of the same names to one function."""
    names = criterion.forward.__code__.co_names
    if "F" in names:
        entry.function = function = getattr(nn.functional, names[names.index("F") + 1])
        settings = {
            name: getattr(criterion, name) for name in names[2:] if hasattr(criterion, name)
        }
        for name in settings.keys() & inspect.signature(function).parameters.keys():
            is_tensor = isinstance(value := settings[name], Tensor)
            entry.kwargs[name] = ExternalValue(value) if is_tensor else value


def from_data(data: dict[str, Any], model_index: ModelIndex, relocation: Relocation) -> Tape:
    """Decodes the result of `to_data`, for a model that may lie on other devices."""
    modules = {model_index.plain_name(name): module for module, name in model_index.names.items()}
    parameters = {
        model_index.plain_name(name): parameter
        for name, parameter in model_index.parameters().items()
    }
    entries: dict[int, TapeEntry] = {}
    externals = []
    for stored in data["held"]:
        values = (
            stored["values"] if stored["stays_on_cpu"] else relocation.from_cpu(stored["values"])
        )
        external = ExternalValue(values)
        external.requires_grad = stored["requires_grad"]
        external.source = stored["source"]
        externals.append(external)

    def decode(value: Any, sources: list[Any]) -> Outline:
        """Decodes an argument, and appends the values that it reads to `sources`."""

        def decode_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, Reference):
                return relocation.device(leaf) if isinstance(leaf, torch.device) else leaf
            kind, key, *path = leaf.key
            if kind == "parameter":
                return _look_up(parameters, key, "parameter")
            if kind == "held":
                sources.append(externals[key])
                return externals[key]
            sources.append(entries[key])
            return EntryOutput(entries[key], *path)

        return Outline(value, decode_leaf)

    for stored in data["entries"]:
        name, args, kwargs = stored["function"], stored["args"], stored["kwargs"]
        if stored["is_module"]:
            function = _look_up(modules, name, "module")
        else:
            function, args, kwargs = _with_devices(_function_named(name), args, kwargs, relocation)
        entry = TapeEntry(stored["number"], function, **{key: stored[key] for key in _PLAIN_FIELDS})
        entry.args = tuple(decode(arg, entry.sources) for arg in args)
        entry.kwargs = {key: decode(arg, entry.sources) for key, arg in kwargs.items()}
        entry.content = decode(stored.get("content"), []).rebuild(lambda leaf: leaf)
        entry.autocast = relocation.autocast(entry.autocast)
        entry.devices = [relocation.main]
        if entry.random is not None and "devices" in stored:
            entry.random, entry.devices = relocation.random(entry.random, stored["devices"])
        if stored["generator"]:
            old, state = stored["generator"]
            new = old if old.type == "cpu" else relocation.device(old)
            entry.generator = (new, state) if new.type == old.type else None
        entries[entry.number] = entry
    suspects = decode(data["suspects"], []).rebuild(lambda leaf: leaf)
    losses = decode(data["losses"], []).rebuild(lambda leaf: leaf)
    return Tape(list(entries.values()), decode(data["returned"], []), suspects, losses)


def _with_devices(
    function: Any, args: list[Any], kwargs: dict[str, Any], relocation: Relocation
) -> tuple[Any, list[Any], dict[str, Any]]:
    """Rewrites a call so that each device that it names or implies is a `torch.device` leaf."""
    args, kwargs = list(args), {key: value for key, value in kwargs.items() if key != "pin_memory"}
    name = function.__name__
    if name == "cuda":
        index = args[1] if len(args) > 1 else kwargs.get("device")
        function, args, kwargs = Tensor.to, [args[0], "cuda" if index is None else index], {}
    elif name == "cpu":
        function, args, kwargs = Tensor.to, [args[0], "cpu"], {}
    if function.__name__ == "to" and len(args) > 1 and type(args[1]) in (str, int):
        args[1] = as_device(args[1])
    if kwargs.get("device") is not None:
        kwargs["device"] = as_device(kwargs["device"])
    is_factory = not any(isinstance(leaf, Reference) for _, leaf in leaves((args, kwargs)))
    target = relocation.device(CPU)
    if is_factory and (kwargs.get("device") or CPU) == CPU != target:
        # The result is made on the CPU as it was, with the same random numbers, and then moved.
        kwargs.pop("device", None)
        return lambda *args, **kwargs: function(*args, **kwargs).to(target), args, kwargs
    return function, args, kwargs


def _look_up(table: dict[str, Any], name: str, kind: str) -> Any:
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
        # A custom Function's `apply` is reported by the name of its class.
        owner = getattr(function, "__self__", None)
        callee = owner if isinstance(owner, type) else function
        raise NotPortable(f"calls {getattr(callee, '__name__', type(callee).__name__)}")
    return name


@cache
def _names() -> dict[Any, str]:
    """The inverse of `_operations`. A function with several names gets the first."""
    return {function: name for name, function in reversed(_operations().items())}


@cache
def _operations() -> dict[str, Callable[..., Any]]:
    """All functions that a stored tape may call, by their stored names."""

    def is_operation(name: str) -> bool:
        is_in_aten = name[0] != "_" and name not in _FORBIDDEN and hasattr(torch.ops.aten, name)
        return is_in_aten or name in _ALSO_ALLOWED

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
        f"{prefix}.{name}": getattr(namespace, name)
        for prefix, namespace in namespaces.items()
        for name in filter(is_operation, dir(namespace))
        if callable(getattr(namespace, name))
    }
    for module in (nn.functional, torch.functional):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            is_defined_here = function.__module__ in (module.__name__, "torch._jit_internal")
            if (
                is_defined_here
                and name[0] != "_"
                and function in torch.overrides.get_testing_overrides()
            ):
                table[f"{module.__name__}.{name}"] = function
    table |= {f"Tensor.{name}": getattr(Tensor, name).__get__ for name in VIEWING_ATTRIBUTES}
    return table | {"autograd.grad": torch.autograd.grad, "backward": torch.autograd.backward}
