"""Holds a compiled candidate against its own eager run, and narrows a fault down by its parts."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from pystate._common import torch_internals
from pystate._common.wrappers import unwrapped
from pystate.comparison._live.sides import Side
from pystate.monitor._live.calls import compiled_call_of, is_compiled

_RECOMPILE_LIMIT = 1024  # One class's forward is compiled for each of its modules.


def compiled_regions(side: Side) -> list[nn.Module]:
    """The outermost ones."""
    regions = [one for one in side.names if is_compiled(one)]
    inner = {x for region in regions for x in region.modules() if x is not region}
    return [one for one in regions if one not in inner]


def as_compiled(side: Side, regions: list[nn.Module]) -> Side:
    """It runs as the user would run it. Nothing inside these regions is followed."""
    return replace(side, keys=_outside(side, regions), is_eager=False)


def with_parts_compiled(
    side: Side, region: nn.Module, module: nn.Module
) -> tuple[Side, list[nn.Module]]:
    """The region runs eagerly, but for the children of `module`, which are compiled one by one."""
    compiler = _compiler_of(region)
    parts = [] if compiler is None else _called_children(unwrapped(module))
    compilers: dict[nn.Module, Any] = {one: _without_limit(compiler) for one in parts}
    others = [one for one in compiled_regions(side) if one is not region]
    keys = _outside(side, parts + others)
    return replace(side, keys=keys, is_eager=False, compilers=compilers, uncompiled=region), parts


def _outside(side: Side, regions: list[nn.Module]) -> dict[nn.Module, str]:
    inner = {x for region in regions for x in region.modules() if x is not region}
    return {module: key for module, key in side.keys.items() if module not in inner}


def _called_children(module: nn.Module) -> list[nn.Module]:
    """A container such as a ModuleList is never called, so its own children stand for it."""
    found: list[nn.Module] = []
    for child in module.children():
        is_container = type(child).forward is nn.Module.forward
        found += _called_children(child) if is_container else [child]
    return list(dict.fromkeys(found))


def _compiler_of(region: nn.Module) -> Any:
    """It has the backend and the options that the user chose. None if torch has hidden it."""
    if (context := vars(region).get("dynamo_ctx")) is not None:
        return context
    compiled = compiled_call_of(region)
    return (
        inspect.getclosurevars(compiled).nonlocals.get("self")
        if inspect.isfunction(compiled)
        else None
    )


def _without_limit(compiler: Any) -> Callable[[Any], Any]:
    limits = {"recompile_limit": _RECOMPILE_LIMIT, "accumulated_recompile_limit": _RECOMPILE_LIMIT}

    def compile_forward(forward: Any) -> Any:
        # The compiler passes over a frame of torch's own unless one of ours has called it.
        compiled = compiler(lambda *args, **kwargs: forward(*args, **kwargs))
        return torch_internals.dynamo_config.patch(limits)(compiled)

    return compile_forward
