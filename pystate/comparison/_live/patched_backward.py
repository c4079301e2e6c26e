"""Runs the backward of a patched run: gradients are measured, then replaced by the reference's.

A tensor's *total* gradient is the sum of *contributions*, one from each call whose own code has
used the tensor. Comparing the contributions shows which call made an error.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter

import torch
from torch import Tensor

from pystate._common.model_index import owner_of
from pystate._common.nested import Path
from pystate.comparison._live.graph import GradientHooks, gradients_of, parameter_names
from pystate.comparison._live.leaves import pair_up
from pystate.comparison._live.patched_run import (
    Measurement,
    PairedTensor,
    PatchedRun,
    TensorLocation,
)
from pystate.comparison._live.runs import ROOT, CallKey, Edge
from pystate.kernels._backend import difference_of
from pystate.kernels._unwrap import unobserved


class PatchedBackward:
    """One backward, which adds its measurements to those of `run`.

    `rename` maps the name of a parameter in the reference to its name in the model of `run`.
    """

    def __init__(self, run: PatchedRun, rename: Callable[[str], str]) -> None:
        self._run = run
        self._recording = run.recording
        self._rename = rename
        self._partners: dict[Edge, tuple[Edge, PairedTensor]] = {}
        """Maps an edge of this run's graph to the matching edge of the reference's."""
        self._comparable_totals: set[Edge] = set()
        """Tensors that are used only after the boundary, so both models' totals mean the same."""
        self._forks: dict[Edge, CallKey] = {}
        """Maps an output that only one model copies to the call whose own code makes the copy."""
        self._reached: set[Edge] = set()
        self._missing: list[Measurement] = []
        """The gradients that only one of the models has."""

    def run(self, outputs: dict[Path, Tensor]) -> None:
        recording, run = self._recording, self._run
        self._find_partners()
        pairs = pair_up(recording.calls[ROOT].outputs, outputs, attrgetter("tensor"))
        roots = {
            path: output
            for path, output in pairs.items()
            if path in recording.output_grads and output.requires_grad
        }
        with unobserved():
            output_grads = [recording.output_grads[path].to(root) for path, root in roots.items()]
        if roots:
            hooks = GradientHooks(self._partners, run.owner_of, self._measure_and_replace)
            hooks.run_backward(list(roots.values()), output_grads)
        with unobserved():
            self._compare_unreached()
            self._compare_parameters()
        # Everything before a detached tensor lacks a gradient too, so only the first is reported.
        run.measurements += self._missing[:1]

    def _find_partners(self) -> None:
        """Pairs the edges of the two graphs.

        A tensor that corresponds to two tensors of the other model gets no partner, since its uses
        are not those of either one.
        """
        to_reference: dict[Edge, set[Edge]] = defaultdict(set)
        from_reference: dict[Edge, set[Edge]] = defaultdict(set)
        first_partners: dict[Edge, Edge] = {}
        for paired in self._run.paired_tensors:
            self._check_not_detached(paired)
            for edge, reference_edge in zip(paired.edges, paired.reference.edges, strict=True):
                if edge is None or reference_edge is None:
                    continue
                is_known = (
                    reference_edge in to_reference[edge] and edge in from_reference[reference_edge]
                )
                if paired.producer is not None and not is_known:
                    for earlier in from_reference[reference_edge]:
                        self._forks.setdefault(earlier, paired.producer)
                    if to_reference[edge]:
                        self._forks.setdefault(edge, paired.producer)
                first_partners.setdefault(reference_edge, edge)
                to_reference[edge].add(reference_edge)
                from_reference[reference_edge].add(edge)
                self._partners.setdefault(edge, (reference_edge, paired))
                if paired.location.role == "output" or paired.producer is None:
                    self._comparable_totals.add(edge)
        for edge, (reference_edge, paired) in list(self._partners.items()):
            # All uses come after the output that was copied, so its totals still mean the same.
            is_copied_output = (
                edge in self._forks
                and first_partners[reference_edge] == edge
                and paired.location.role == "output"
            )
            is_ambiguous = len(to_reference[edge]) > 1 or len(from_reference[reference_edge]) > 1
            if is_ambiguous and not is_copied_output:
                del self._partners[edge]

    def _check_not_detached(self, paired: PairedTensor) -> None:
        is_detached = not paired.edges[0] and paired.reference.edges[0] in self._recording.totals
        call = paired.location.call
        if is_detached and paired.producer and self._nearest_with_graph(call) == call:
            description = "has no gradient, but has one in the reference."
            self._add_missing(paired.producer, paired.location, description)

    def _measure_and_replace(
        self, edge: Edge, total: Tensor, contributions: dict[CallKey, Tensor]
    ) -> Tensor | None:
        """Returns the reference's gradient for backward to go on with, or None to keep `total`."""
        self._reached.add(edge)
        reference_edge, paired = self._partners[edge]
        expected = self._recording.totals.get(reference_edge)
        if expected is None:
            return None
        if edge in self._forks:
            owner = self._nearest_with_graph(self._forks[edge])
            self._measure(owner, paired.location, expected, total.reshape(expected.shape))
        elif not self._compare_contributions(edge, contributions):
            return None
        if self._run.add_noise is not None:
            expected = self._run.add_noise(expected)
        return torch.empty_like(total).copy_(expected.reshape(total.shape))

    def _compare_contributions(self, edge: Edge, contributions: dict[CallKey, Tensor]) -> bool:
        """Returns whether the reference's total gradient can replace this run's."""
        reference_edge, paired = self._partners[edge]
        location = paired.location
        expected = self._merge_by_owner(self._recording.contributions.get(reference_edge, {}))
        actual = self._merge_by_owner(contributions)
        is_comparable = edge in self._comparable_totals
        for owner, gradient in expected.items():
            if owner in actual:
                self._measure(owner, location, gradient, actual[owner].reshape(gradient.shape))
            elif (is_comparable or owner == location.call) and gradient.any():
                description = (
                    "gets no gradient through this module, but does in the reference. Look for "
                    "a detach, a no_grad or a frozen weight, here or downstream of this module."
                )
                self._add_missing(owner, location, description)
        for owner in actual.keys() - expected.keys():
            if (is_comparable or owner == location.call) and actual[owner].any():
                description = "gets a gradient through this module, but none in the reference."
                self._add_missing(owner, location, description)
        return is_comparable or expected.keys() == actual.keys()

    def _compare_unreached(self) -> None:
        """Looks for tensors that the reference's backward reached, but this one did not."""
        edges = {reference_edge: edge for edge, (reference_edge, _) in self._partners.items()}
        for reference_edge in self._recording.totals:
            if reference_edge in edges and edges[reference_edge] not in self._reached:
                self._compare_contributions(edges[reference_edge], {})

    def _compare_parameters(self) -> None:
        gradients = gradients_of(self._run.model)
        known_names = parameter_names(self._run.model)
        for reference_name, expected in reversed(self._recording.gradients.items()):
            name = self._rename(reference_name)
            if expected is None or name not in known_names:
                continue
            module = owner_of(reference_name)
            while module and (module, 0) not in self._run.calls:
                module = owner_of(module)
            owner = self._nearest_with_graph((module, 0))
            location = TensorLocation(owner, name)
            actual = gradients.get(name)
            if actual is None:
                if expected.any():
                    description = "gets no gradient, but does in the reference."
                    self._add_missing(owner, location, description)
            elif actual.shape == expected.shape:
                self._measure(owner, location, expected, actual)

    def _nearest_with_graph(self, key: CallKey) -> CallKey:
        """This call, or the nearest enclosing one, that builds an autograd graph in both models."""
        both = self._recording.calls, self._run.calls
        call = self._recording.calls[key]
        while call.parent and not all(
            call.key in calls and calls[call.key].has_graph for calls in both
        ):
            call = call.parent
        return call.key

    def _merge_by_owner(self, contributions: dict[CallKey, Tensor]) -> dict[CallKey, Tensor]:
        """Adds each contribution to that of the nearest call with a graph in both models."""
        sums: dict[CallKey, Tensor] = {}
        for key, gradient in contributions.items():
            owner = self._nearest_with_graph(key)
            sums[owner] = sums[owner] + gradient if owner in sums else gradient
        return sums

    def _measure(
        self, owner: CallKey, location: TensorLocation, expected: Tensor, actual: Tensor
    ) -> None:
        run = self._run
        relative = difference_of(expected, actual).relative
        if run.calls[owner].is_measured:
            run.measurements.append(
                Measurement(owner, "backward", location, relative, run.eps_of(owner))
            )

    def _add_missing(self, owner: CallKey, location: TensorLocation, description: str) -> None:
        eps = self._run.eps_of(owner)
        self._missing.append(
            Measurement(owner, "backward", location, math.inf, eps, description=description)
        )
