"""Finds the model that an optimizer trains. A parameter holds no reference to its module."""

import gc
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from pystate._common.wrappers import unwrapped

T = TypeVar("T")


class ModuleGroup(nn.ModuleDict):
    """Stands for the model if an optimizer trains several modules that have no common parent."""


def instances_of(kind: type[T]) -> list[T]:
    """This walks the whole heap, without running any code of what it finds."""
    return [one for one in gc.get_objects() if issubclass(type(one), kind)]


def top_modules() -> list[nn.Module]:
    """Those that are part of no other, without DDP or torch.compile around them."""
    modules = [one for one in instances_of(nn.Module) if _is_built(one)]
    parts = {id(child) for one in modules for child in one._modules.values()}
    tops = (unwrapped(one) for one in modules if id(one) not in parts)
    return list({id(one): one for one in tops}.values())


def holders_of(parameters: Iterable[Any], tops: list[nn.Module], called: Any) -> list[nn.Module]:
    """As few of `tops` as hold these parameters. A criterion may hold the model too.

    Of equals, one that holds the module that is being `called` comes first, and then the smallest.
    """
    wanted, chosen = set(map(id, parameters)), []
    trees = [(top, _tree_of(top)) for top in tops]
    owners = [
        (
            top,
            {id(x) for one in tree.values() for x in one._parameters.values()},
            id(called) in tree,
        )
        for top, tree in trees
    ]
    while wanted and owners:
        top, own, _ = max(owners, key=lambda x: (len(x[1] & wanted), x[2], -len(x[1])))
        if wanted.isdisjoint(own):
            break
        chosen.append(top)
        wanted -= own
    return chosen


def as_one_model(holders: list[nn.Module]) -> nn.Module:
    if len(holders) == 1:
        return holders[0]
    bundle = ModuleGroup()
    for holder in holders:
        kind, number = type(holder).__name__, 1
        while (name := kind if number == 1 else f"{kind}_{number}") in bundle:
            number += 1
        bundle[name] = holder
    return bundle


def _is_built(module: nn.Module) -> bool:
    return "_modules" in vars(module) and type(module) is not ModuleGroup


def _tree_of(top: nn.Module) -> dict[int, nn.Module]:
    """By id, because a module that is a dataclass cannot be hashed."""
    tree, waiting = {}, [top]
    while waiting:
        if id(module := waiting.pop()) not in tree and _is_built(module):
            tree[id(module)] = module
            waiting += [child for child in module._modules.values() if child is not None]
    return tree
