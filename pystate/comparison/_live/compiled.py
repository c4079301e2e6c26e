"""Sets up the runs that compare a compiled candidate, or compiled parts of it, with eager mode."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from pystate._common import torch_internals
from pystate._common.wrappers import unwrapped
from pystate._instrument.intercept import compiled_call_of, is_compiled
from pystate.comparison._live.compared_model import ComparedModel

_RECOMPILE_LIMIT = 1024  # A class's forward is compiled again for each module of that class.


def compiled_regions(model: ComparedModel) -> list[nn.Module]:
    """The compiled modules that lie in no other compiled module."""
    regions = [module for module in model.names if is_compiled(module)]
    inner = _submodules_of(regions)
    return [region for region in regions if region not in inner]


def as_compiled(model: ComparedModel, regions: list[nn.Module]) -> ComparedModel:
    """The model as the user runs it, with no hooks inside the compiled `regions`."""
    return replace(model, hooked=_hooked_outside(model, regions), is_eager=False)


def with_parts_compiled(
    model: ComparedModel, region: nn.Module, module: nn.Module
) -> tuple[ComparedModel, list[nn.Module]]:
    """Makes `region` eager, except for the children of `module`, which are compiled one by one.

    Returns the model that runs in that way, and those children.
    """
    compiler = _compiler_of(region)
    parts = [] if compiler is None else _called_children(unwrapped(module))
    compilers = {part: _with_higher_recompile_limit(compiler) for part in parts}
    other_regions = [other for other in compiled_regions(model) if other is not region]
    hooked = _hooked_outside(model, parts + other_regions)
    variant = replace(model, hooked=hooked, is_eager=False, compilers=compilers, uncompiled=region)
    return variant, parts


def _submodules_of(regions: list[nn.Module]) -> set[nn.Module]:
    return {module for region in regions for module in region.modules() if module is not region}


def _hooked_outside(model: ComparedModel, regions: list[nn.Module]) -> dict[nn.Module, str]:
    inner = _submodules_of(regions)
    return {module: name for module, name in model.hooked.items() if module not in inner}


def _called_children(module: nn.Module) -> list[nn.Module]:
    """The module's children. A container such as ModuleList is never called, so it is expanded."""
    children: list[nn.Module] = []
    for child in module.children():
        is_container = type(child).forward is nn.Module.forward
        children += _called_children(child) if is_container else [child]
    return list(dict.fromkeys(children))


def _compiler_of(region: nn.Module) -> Any:
    """The dynamo context with the user's backend and options, or None if it cannot be found."""
    if (context := vars(region).get("dynamo_ctx")) is not None:
        return context
    compiled = compiled_call_of(region)
    if not inspect.isfunction(compiled):
        return None
    return inspect.getclosurevars(compiled).nonlocals.get("self")


def _with_higher_recompile_limit(compiler: Any) -> Callable[[Any], Any]:
    limits = {"recompile_limit": _RECOMPILE_LIMIT, "accumulated_recompile_limit": _RECOMPILE_LIMIT}

    def compile_forward(forward: Any) -> Any:
        # Dynamo skips a frame of torch's own code unless other code calls it, as this lambda does.
        compiled = compiler(lambda *args, **kwargs: forward(*args, **kwargs))
        return torch_internals.dynamo_config.patch(limits)(compiled)

    return compile_forward
