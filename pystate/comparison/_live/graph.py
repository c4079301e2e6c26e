"""Taps backward at the modules' boundaries, and says which call each part of a gradient is from."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pystate._common.model_index import qualified
from pystate._common.wrappers import unwrapped
from pystate.comparison._live.runs import Edge, Key
from pystate.comparison._live.sides import Side
from pystate.kernels._unwrap import unobserved

Listener = Callable[[Edge, Tensor, dict[Key, Tensor]], Tensor | None]
"""It gets a tensor's whole gradient and the calls' shares in it, and may return another."""


class GradientTaps:
    def __init__(
        self, edges: Collection[Edge], owner_of: Callable[[Any], Key], listener: Listener
    ) -> None:
        self._edges, self._owner_of, self._listener = edges, owner_of, listener
        self._shares: dict[Edge, dict[Key, Tensor]] = defaultdict(dict)

    def run(self, roots: list[Tensor], seeds: Iterable[Tensor]) -> None:
        nodes = _nodes_behind(roots)
        handles = [
            node.register_hook(partial(self._after, self._owner_of(node), node.next_functions))
            for node in nodes
            if any(edge in self._edges for edge in node.next_functions)
        ]
        tapped = nodes & {node for node, _ in self._edges}
        handles += [node.register_prehook(partial(self._before, node)) for node in tapped]
        try:
            with torch.autocast(roots[0].device.type, enabled=False):
                torch.autograd.backward(roots, list(seeds))
        finally:
            for handle in handles:
                handle.remove()

    def _after(self, owner: Key, edges: Any, gradients: Any, _: Any) -> None:
        with unobserved():
            for edge, gradient in zip(edges, gradients, strict=False):
                if edge in self._edges and _is_dense(gradient):
                    earlier = self._shares[edge].get(owner)
                    share = gradient.clone() if earlier is None else earlier + gradient
                    self._shares[edge][owner] = share

    def _before(self, node: Any, gradients: Any) -> Any:
        results = list(gradients)
        with unobserved():
            for number, total in enumerate(gradients):
                if (edge := (node, number)) in self._edges and _is_dense(total):
                    other = self._listener(edge, total, self._shares.pop(edge, {}))
                    results[number] = total if other is None else other
        return tuple(results)


def gradients_of(side: Side) -> dict[str, Tensor | None]:
    """Of the trained parameters, by their own names. Call it while their stand-ins are in place."""
    return {
        qualified(name, key): None if one.grad is None else one.grad.to_dense()
        for module, name in side.names.items()
        for key, one in unwrapped(module)._parameters.items()
        if one is not None and one.requires_grad
    }


def parameter_names(side: Side) -> set[str]:
    """The frozen ones too."""
    tables = ((name, unwrapped(module)._parameters) for module, name in side.names.items())
    return {qualified(name, key) for name, own in tables for key, x in own.items() if x is not None}


def _is_dense(gradient: Tensor | None) -> bool:
    return gradient is not None and gradient.layout is torch.strided


def _nodes_behind(roots: list[Tensor]) -> set[Any]:
    found: set[Any] = set()
    waiting = [one.grad_fn for one in roots]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [one for one, _ in node.next_functions]
    return found
