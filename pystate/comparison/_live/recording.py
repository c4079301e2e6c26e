"""Runs the reference, and keeps what enters and leaves each of its modules."""

from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.nested import Path
from pystate.comparison._live.graph import GradientTaps, gradients_of
from pystate.comparison._live.leaves import results_of
from pystate.comparison._live.masks import without_padding
from pystate.comparison._live.runs import Edge, Key, ModelRun, ModuleCall, RunSettings, ValueCopies
from pystate.comparison._live.sides import Side
from pystate.kernels._unwrap import unobserved


class ReferenceRun(ModelRun):
    def __init__(self, side: Side, other: Side, settings: RunSettings) -> None:
        super().__init__(side, other, settings)
        self.seeds: dict[Path, Tensor] = {}
        self.totals: dict[Edge, Tensor] = {}
        """The gradient of each tensor at a boundary, in the order of backward."""
        self.shares: dict[Edge, dict[Key, Tensor]] = {}
        """The same, by the calls whose own code has used the tensor."""
        self.gradients: dict[str, Tensor | None] = {}
        self._snapshots = ValueCopies()

    def enter(self, call: ModuleCall, module: nn.Module, inputs: dict[Path, Tensor]) -> bool:
        call.inputs = self._snapshots.take(inputs)
        call.random = self.random_state() if module.training else []
        return True

    def leave(self, call: ModuleCall, outputs: dict[Path, Tensor]) -> None:
        call.outputs = self._snapshots.take(outputs)

    def run_backward(self, output: Any) -> None:
        with unobserved():
            roots = {path: one for path, one in results_of(output).items() if one.requires_grad}
            roots = {path: x for path, x in roots.items() if path[-1:] == ("loss",)} or roots
            generator = torch.Generator().manual_seed(0)
            self.seeds = {
                path: without_padding(_seed_for(one, generator), self.settings.padding)
                for path, one in roots.items()
            }
        if not roots:
            raise ValueError(
                "compare: backward=True, but no output of the reference has a gradient."
            )
        values = (
            x for one in self.calls.values() for x in (*one.inputs.values(), *one.outputs.values())
        )
        edges = {edge for one in values for edge in one.edges if edge is not None}
        GradientTaps(edges, self.owner_of, self._keep).run(
            list(roots.values()), self.seeds.values()
        )
        self.gradients = gradients_of(self.side)

    def _keep(self, edge: Edge, total: Tensor, shares: dict[Key, Tensor]) -> None:
        self.totals[edge], self.shares[edge] = total.clone(), shares


def _seed_for(root: Tensor, generator: torch.Generator) -> Tensor:
    """Not ones, to which the gradient behind a softmax or a normalisation would be zero."""
    if not root.ndim:
        return torch.ones_like(root)
    return torch.randn(root.shape, generator=generator, device="cpu").to(root)
