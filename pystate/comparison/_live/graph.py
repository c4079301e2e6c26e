"""Hooks backward at the modules' boundaries, and splits each gradient by the calls that made it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pystate._common.model_index import qualified
from pystate._common.wrappers import unwrapped
from pystate.comparison._live.compared_model import ComparedModel
from pystate.comparison._live.runs import CallKey, Edge
from pystate.kernels._unwrap import unobserved

GradientListener = Callable[[Edge, Tensor, dict[CallKey, Tensor]], Tensor | None]
"""Gets a tensor's total gradient and each call's contribution. It may return a replacement."""


class GradientHooks:
    """Runs backward, and calls `listener` once the gradient at one of `edges` is complete."""

    def __init__(
        self,
        edges: Collection[Edge],
        owner_of: Callable[[Any], CallKey],
        listener: GradientListener,
    ) -> None:
        self._edges = edges
        self._owner_of = owner_of
        self._listener = listener
        self._contributions: dict[Edge, dict[CallKey, Tensor]] = defaultdict(dict)

    def run_backward(self, roots: list[Tensor], output_grads: Iterable[Tensor]) -> None:
        nodes = _reachable_nodes(roots)
        handles = [
            node.register_hook(partial(self._after_node, self._owner_of(node), node.next_functions))
            for node in nodes
            if any(edge in self._edges for edge in node.next_functions)
        ]
        for node in nodes & {node for node, _ in self._edges}:
            handles.append(node.register_prehook(partial(self._before_node, node)))
        try:
            with torch.autocast(roots[0].device.type, enabled=False):
                torch.autograd.backward(roots, list(output_grads))
        finally:
            for handle in handles:
                handle.remove()

    def _after_node(self, owner: CallKey, edges: Any, gradients: Any, _: Any) -> None:
        """Adds the gradients that a node has computed to its owner's contributions."""
        with unobserved():
            for edge, gradient in zip(edges, gradients, strict=False):
                if edge in self._edges and _is_dense(gradient):
                    by_owner = self._contributions[edge]
                    earlier = by_owner.get(owner)
                    by_owner[owner] = gradient.clone() if earlier is None else earlier + gradient

    def _before_node(self, node: Any, gradients: Any) -> Any:
        """Shows the listener the gradients that a node is about to consume."""
        results = list(gradients)
        with unobserved():
            for output_nr, total in enumerate(gradients):
                edge = node, output_nr
                if edge in self._edges and _is_dense(total):
                    replacement = self._listener(edge, total, self._contributions.pop(edge, {}))
                    if replacement is not None:
                        results[output_nr] = replacement
        return tuple(results)


def gradients_of(model: ComparedModel) -> dict[str, Tensor | None]:
    """The trainable parameters' gradients, by name. Call it inside `ComparedModel.isolated`."""
    return {
        qualified(name, key): None if parameter.grad is None else parameter.grad.to_dense()
        for module, name in model.names.items()
        for key, parameter in unwrapped(module)._parameters.items()
        if parameter is not None and parameter.requires_grad
    }


def parameter_names(model: ComparedModel) -> set[str]:
    """The names of all parameters, including the frozen ones."""
    return {
        qualified(name, key)
        for module, name in model.names.items()
        for key, parameter in unwrapped(module)._parameters.items()
        if parameter is not None
    }


def _is_dense(gradient: Tensor | None) -> bool:
    return gradient is not None and gradient.layout is torch.strided


def _reachable_nodes(roots: list[Tensor]) -> set[Any]:
    nodes: set[Any] = set()
    pending = [root.grad_fn for root in roots]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [next_node for next_node, _ in node.next_functions]
    return nodes
