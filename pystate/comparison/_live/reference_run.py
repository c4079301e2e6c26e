"""Runs the reference, and records what enters and leaves each of its modules."""

from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.nested import Path
from pystate.comparison._live.compared_model import ComparedModel
from pystate.comparison._live.graph import GradientHooks, gradients_of
from pystate.comparison._live.leaves import results_of
from pystate.comparison._live.masks import without_padding
from pystate.comparison._live.runs import (
    CallKey,
    Edge,
    ModelRun,
    ModuleCall,
    RunSettings,
    ValueCopies,
)
from pystate.kernels._unwrap import unobserved


class ReferenceRun(ModelRun):
    """A run that records the activations, random states and gradients that a patched run needs."""

    def __init__(
        self, model: ComparedModel, other_model: ComparedModel, settings: RunSettings
    ) -> None:
        super().__init__(model, other_model, settings)
        self.output_grads: dict[Path, Tensor] = {}
        """The gradients that backward started from."""
        self.totals: dict[Edge, Tensor] = {}
        """The gradient of each tensor at a module's boundary, in the order of backward."""
        self.contributions: dict[Edge, dict[CallKey, Tensor]] = {}
        """Each of those gradients, split by the calls whose own code has used the tensor."""
        self.gradients: dict[str, Tensor | None] = {}
        """The parameters' gradients, by name."""
        self.buffers: dict[str, Tensor] = {}
        """The buffers after forward, by name. They are the sandbox's copies."""
        self.written_buffers: set[str] = set()
        self._copies = ValueCopies()

    def after_buffers(self, buffers: dict[str, Tensor], written: set[str]) -> None:
        # A checkpoint's forward writes to its buffers again during backward.
        self.buffers = buffers | {name: buffers[name].detach().clone() for name in written}
        self.written_buffers = written

    def enter(self, call: ModuleCall, module: nn.Module, inputs: dict[Path, Tensor]) -> bool:
        call.inputs = self._copies.take(inputs)
        call.random_state = self.random_state() if module.training else []
        return True

    def leave(self, call: ModuleCall, outputs: dict[Path, Tensor]) -> None:
        call.outputs = self._copies.take(outputs)

    def run_backward(self, output: Any) -> None:
        with unobserved():
            roots = {path: root for path, root in results_of(output).items() if root.requires_grad}
            losses = {path: root for path, root in roots.items() if path[-1:] == ("loss",)}
            roots = losses or roots
            generator = torch.Generator().manual_seed(0)
            self.output_grads = {
                path: without_padding(_output_grad_for(root, generator), self.settings.padding)
                for path, root in roots.items()
            }
        if not roots:
            raise ValueError(
                "compare: backward=True, but no output of the reference has a gradient."
            )
        edges = {
            edge
            for call in self.calls.values()
            for value in (*call.inputs.values(), *call.outputs.values())
            for edge in value.edges
            if edge is not None
        }
        hooks = GradientHooks(edges, self.owner_of, self._record_gradient)
        hooks.run_backward(list(roots.values()), self.output_grads.values())
        self.gradients = gradients_of(self.model)

    def _record_gradient(
        self, edge: Edge, total: Tensor, contributions: dict[CallKey, Tensor]
    ) -> None:
        self.totals[edge] = total.clone()
        self.contributions[edge] = contributions


def _output_grad_for(root: Tensor, generator: torch.Generator) -> Tensor:
    """Random values, since ones would give a gradient of zero through a softmax or a norm layer."""
    if not root.ndim:
        return torch.ones_like(root)
    return torch.randn(root.shape, generator=generator, device="cpu").to(root)
