"""Follows the reference's backward as its forward was followed, and hands the gradients over."""

import math
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter

import torch
from torch import Tensor

from pystate._common.model_index import owner_of
from pystate._common.nested import Path
from pystate.comparison._live.following import Crossing, Following, Measurement, Place
from pystate.comparison._live.graph import GradientTaps, gradients_of, parameter_names
from pystate.comparison._live.leaves import pair_up
from pystate.comparison._live.runs import ROOT, Edge, Key
from pystate.kernels._backend import difference_of
from pystate.kernels._unwrap import unobserved


class FollowingBackward:
    """`rename` gives a parameter of the reference its name in this model."""

    def __init__(self, run: Following, rename: Callable[[str], str]) -> None:
        self._run, self._recording, self._rename = run, run.recording, rename
        self._partners: dict[Edge, tuple[Edge, Crossing]] = {}
        self._is_whole: set[Edge] = set()
        """All users of these tensors lie behind the boundary, so the two totals mean the same."""
        self._forks: dict[Edge, Key] = {}
        """Outputs of which only one model makes a copy, with the call whose own code does."""
        self._reached: set[Edge] = set()
        self._missing: list[Measurement] = []

    def run(self, outputs: dict[Path, Tensor]) -> None:
        recording, run = self._recording, self._run
        self._find_partners()
        pairs = pair_up(recording.calls[ROOT].outputs, outputs, attrgetter("tensor"))
        roots = {
            path: x for path, x in pairs.items() if path in recording.seeds and x.requires_grad
        }
        with unobserved():
            seeds = [recording.seeds[path].to(one) for path, one in roots.items()]
        if roots:
            GradientTaps(self._partners, run.owner_of, self._judge).run(list(roots.values()), seeds)
        with unobserved():
            theirs = {edge: (own, crossing) for own, (edge, crossing) in self._partners.items()}
            for own, _ in (theirs[edge] for edge in recording.totals if edge in theirs):
                if own not in self._reached:
                    self._compare_shares(own, {})
            self._compare_parameters()
        # All that lies before a cut gets no gradient either, so only the first sign of it counts.
        run.measurements += self._missing[:1]

    def _find_partners(self) -> None:
        """A tensor that stands for two of the other model's has other users than either."""
        ours: dict[Edge, set[Edge]] = defaultdict(set)
        theirs: dict[Edge, set[Edge]] = defaultdict(set)
        firsts: dict[Edge, Edge] = {}
        for crossing in self._run.crossings:
            is_cut = not crossing.edges[0] and crossing.value.edges[0] in self._recording.totals
            call = crossing.place.call
            if is_cut and crossing.maker and self._answerable(call) == call:
                words = "has no gradient, but that of the reference has."
                self._note_missing(crossing.maker, crossing.place, words)
            for own, other in zip(crossing.edges, crossing.value.edges, strict=True):
                if own is not None and other is not None:
                    if crossing.maker is not None and not (
                        other in ours[own] and own in theirs[other]
                    ):
                        for earlier in theirs[other] | ({own} if ours[own] else set()):
                            self._forks.setdefault(earlier, crossing.maker)
                    firsts.setdefault(other, own)
                    ours[own].add(other)
                    theirs[other].add(own)
                    self._partners.setdefault(own, (other, crossing))
                    if crossing.place.role == "output" or crossing.maker is None:
                        self._is_whole.add(own)
        for own, (other, crossing) in list(self._partners.items()):
            # All users lie behind the output itself, so there the two totals still mean the same.
            is_source = (
                own in self._forks and firsts[other] == own and crossing.place.role == "output"
            )
            if (len(ours[own]) > 1 or len(theirs[other]) > 1) and not is_source:
                del self._partners[own]

    def _judge(self, edge: Edge, total: Tensor, shares: dict[Key, Tensor]) -> Tensor | None:
        self._reached.add(edge)
        theirs = self._recording.totals.get(self._partners[edge][0])
        if theirs is not None and edge in self._forks:
            owner, place = self._answerable(self._forks[edge]), self._partners[edge][1].place
            self._measure(owner, place, theirs, total.reshape(theirs.shape))
        elif theirs is None or not self._compare_shares(edge, shares):
            return None
        noise = self._run.noise
        return torch.empty_like(total).copy_(
            (noise(theirs) if noise else theirs).reshape(total.shape)
        )

    def _compare_shares(self, edge: Edge, shares: dict[Key, Tensor]) -> bool:
        """Returns whether the reference's total can stand for this one."""
        other, crossing = self._partners[edge]
        theirs = self._by_answerable(self._recording.shares.get(other, {}))
        shares = self._by_answerable(shares)
        is_whole = edge in self._is_whole
        for owner, share in theirs.items():
            if owner in shares:
                self._measure(owner, crossing.place, share, shares[owner].reshape(share.shape))
            elif (is_whole or owner == crossing.place.call) and share.any():
                words = "gets no gradient from it, but does in the reference."
                self._note_missing(owner, crossing.place, words)
        for owner in shares.keys() - theirs.keys():
            if (is_whole or owner == crossing.place.call) and shares[owner].any():
                words = "gets a gradient from it, but none in the reference."
                self._note_missing(owner, crossing.place, words)
        return is_whole or theirs.keys() == shares.keys()

    def _compare_parameters(self) -> None:
        ours, held = gradients_of(self._run.side), parameter_names(self._run.side)
        for name, theirs in reversed(self._recording.gradients.items()):
            own_name, module = self._rename(name), owner_of(name)
            while module and (module, 0) not in self._run.calls:
                module = owner_of(module)
            if theirs is None or own_name not in held:
                continue
            place = Place(self._answerable((module, 0)), own_name)
            if (own := ours.get(own_name)) is None:
                if theirs.any():
                    self._note_missing(
                        place.call, place, "gets no gradient, but does in the reference."
                    )
            elif own.shape == theirs.shape:
                self._measure(place.call, place, theirs, own)

    def _answerable(self, key: Key) -> Key:
        """The call itself, or the nearest around it, that has a graph in both models."""
        both = self._recording.calls, self._run.calls
        call = both[0][key]
        while call.parent and not all(call.key in x and x[call.key].has_graph for x in both):
            call = call.parent
        return call.key

    def _by_answerable(self, shares: dict[Key, Tensor]) -> dict[Key, Tensor]:
        sums: dict[Key, Tensor] = {}
        for key, share in shares.items():
            owner = self._answerable(key)
            sums[owner] = sums[owner] + share if owner in sums else share
        return sums

    def _measure(self, owner: Key, place: Place, theirs: Tensor, own: Tensor) -> None:
        run, relative = self._run, difference_of(theirs, own).relative
        if run.calls[owner].is_judged:
            run.measurements.append(
                Measurement(owner, "backward", place, relative, run.eps_of(owner))
            )

    def _note_missing(self, owner: Key, place: Place, words: str) -> None:
        eps = self._run.eps_of(owner)
        self._missing.append(Measurement(owner, "backward", place, math.inf, eps, words=words))
