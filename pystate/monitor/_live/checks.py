"""Reads what a step has made, and finds the damage. Only what is not finite gets a second look."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from pystate._common.model_index import ModelIndex
from pystate.kernels._norms import Norms
from pystate.kernels._unwrap import unobserved
from pystate.monitor._blame import advice
from pystate.monitor._live.bounds import Bounds
from pystate.monitor._live.buffer_check import BufferCheck
from pystate.monitor._live.buffers import SavedBuffers
from pystate.monitor._live.clipping import PROBE_COUNT
from pystate.monitor._live.damage import Damage, GroupScan, KnownNonFinite, damaged_results, survey
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.ranks import PollRequest, RankGroup
from pystate.monitor._live.scaling import Scaling, scaling_by_optimizer, scaling_by_scaler
from pystate.monitor._live.scope import Scope
from pystate.monitor._live.step_scans import Readings, StepScans
from pystate.monitor._live.totals import Contribution, OwnTotals, PolledTotals, Totals


@dataclass
class StepFacts:
    """What the observer knows of the calls since the last check."""

    scope: Scope
    buffers_at_start: SavedBuffers | None
    sampled: bool
    skipped: bool
    """A GradScaler has left out the update, so non-finite gradients are to be expected."""
    has_calls: bool
    is_last: bool = False
    ranks: RankGroup | None = None
    """They are all bound to come here, and are polled."""
    is_suspect: bool = False
    contribution: Contribution | None = None
    """There is one for each update, and for each poll."""


@dataclass
class Verdict:
    damage: list[Damage]
    readings: Readings
    gradients: Norms
    """Of the optimizer's parameters, in the order of its groups."""
    scaling: Scaling
    totals: Totals | None
    notes: Sequence[str]

    @property
    def request(self) -> PollRequest:
        """That of all ranks, if they were polled."""
        return PollRequest.NONE if self.totals is None else self.totals.request

    def peaks(self) -> dict[str, float]:
        """The largest magnitudes that every step measures."""
        results = (*self.readings.of("loss").values(), *self.readings.of("output").values())
        return {
            "result": max((one.max_finite for one in results), default=0),
            "gradient": self.gradients.overall_largest,
        }


class Checks:
    def __init__(
        self,
        model_index: ModelIndex,
        scans: StepScans,
        optimizers: list[WatchedOptimizer],
        scaler: Any,
    ) -> None:
        self._scans = scans
        self._optimizers, self.scaler = optimizers, scaler
        self._own_scans = StepScans()
        self.absurd_state: str | None = None
        """The advice, once a scan has met a moment that no gradient so far can have made."""
        self._largest_gradient = 0.0
        self._scaler_round = self._current_scaler_round()
        with unobserved():
            weights, buffers = model_index.parameters(), model_index.buffers()
            self.baseline = KnownNonFinite(
                self._survey(list(weights.values()), partial(list, weights.keys())),
                self._survey(list(buffers.values()), partial(list, buffers.keys())),
            )
            for watched in optimizers:
                trained = watched.trained()
                state = list(chain(*watched.state_of(trained)))
                self.baseline.judge_state(
                    self._survey(state, _state_names(watched, trained, state))
                )

    def parameters(self) -> list[Tensor]:
        return [one for watched in self._optimizers for one in watched.parameters()]

    def scaler_has_updated(self) -> bool:
        """Since `note_scaler_round`."""
        return self._current_scaler_round() is not self._scaler_round

    def note_scaler_round(self) -> None:
        self._scaler_round = self._current_scaler_round()

    def before_update(self, watched: WatchedOptimizer | None, facts: StepFacts) -> Verdict:
        """If there is an optimizer, it is about to apply the gradients."""
        if facts.sampled:
            for one in self._optimizers:
                one.wants_scan = True
        with unobserved():
            gradients = [] if watched is None else watched.gradients()
            nonfinite = [] if watched is None else watched.spent_gradients()
            weights = watched.trained() if watched is not None and watched.wants_scan else []
            buffer_check = BufferCheck(facts.scope, facts.buffers_at_start, self.baseline)
            buffers = buffer_check.start(self._scans)
            self._queue_scaler(watched)
            readings, totals, norms = self._read(
                watched, facts, gradients, nonfinite, buffers + weights
            )
            gradient_norms, _, buffer_norms, weight_norms, _ = norms.split(
                len(gradients), PROBE_COUNT if totals else 0, len(buffers), len(weights)
            )

            request = PollRequest.NONE if totals is None else totals.request
            places = gradient_norms.nonfinite()
            scaling = _scaling_of(watched, readings, facts, request, bool(places))
            damage = buffer_check.finish(readings, buffer_norms, self._own_scans)
            results = damaged_results(readings)
            if watched is not None:
                nonfinite += watched.gradient_names(places) if places else []
                results += [Damage("gradient", name) for name in nonfinite]
                divisor = scaling.divisor
                largest = gradient_norms.overall_largest / divisor if divisor > 0 else math.inf
                watched.try_to_prove_update(gradients, largest)
                if self._largest_gradient < largest < math.inf:
                    self._largest_gradient = largest
                # Gradients that were applied in backward have hit the weights already.
                is_spent = bool(nonfinite) and watched.replay_obstacle is not None
                if weights and not is_spent:
                    damage += self._damaged_weights(watched, weights, weight_norms)
                elif (damage or results) and not is_spent:  # A bad weight may be the cause.
                    damage += self._damaged_weights(watched, watched.trained())
            for one in self._optimizers if facts.is_last else ():
                damage += self._damaged_weights(one, one.trained(), only_new=True)

        exhausted = scaling.skips and facts.has_calls and scaling.is_lowest
        if damage or exhausted or not scaling.skips:
            damage += results
        if exhausted and not damage:
            damage.append(Damage("gradient", "a parameter"))
        notes = (
            [f"The GradScaler's scale is down to {scaling.scale:g}."]
            if exhausted
            else scaling.notes
        )
        return Verdict(damage, readings, gradient_norms, scaling, totals, notes)

    def look(self, scope: Scope, buffers_at_start: SavedBuffers | None) -> list[Damage]:
        """The damage so far, in a step that has been interrupted. Nothing is used up."""
        with unobserved():
            buffer_check = BufferCheck(scope, buffers_at_start, copy.copy(self.baseline))
            buffers = buffer_check.start(self._own_scans)
            readings, norms = self._own_scans.take(tuple(buffers))
            damage = buffer_check.finish(readings, norms, self._own_scans)
            damage += damaged_results(self._scans.peek())
            for watched in self._optimizers:
                if places := self._own_scans.take(tuple(watched.gradients()))[1].nonfinite():
                    damage += [Damage("gradient", name) for name in watched.gradient_names(places)]
        return damage

    def after_update(self, watched: WatchedOptimizer, skipped: bool) -> tuple[list[Damage], Any]:
        """The damage, and the name of the first parameter that is concerned, or None."""
        if watched.update_is_proven:
            return [], None
        with unobserved():
            trained = watched.trained()
            moments, counters = watched.state_of(trained)
            tensors = moments + counters
            norms = self._own_scans.take((*trained, *tensors))[1]
            weight_norms, state_norms = norms.split(len(trained))
            weights = self._survey(trained, partial(watched.names_of, trained), weight_norms)
            state = self._survey(tensors, _state_names(watched, trained, tensors), state_norms)
            watched.wants_scan = False
            if skipped or weights.nonfinite or state.nonfinite:
                watched.proof.forget()
            else:
                self.baseline.latest_weights = weights
                bounds = Bounds(weights.largest, state_norms.split(len(moments))[0].overall_largest)
                watched.proof.restart(
                    bounds, trained, moments, watched.updated(watched.gradients())
                )
            if state.largest > advice.ABSURD and self.absurd_state is None:
                name = "{1} of {0}".format(*state.names()[state.place_of_largest])
                self.absurd_state = advice.for_moment(name, state.largest, self._largest_gradient)
            damage = self.baseline.judge_weights(weights, only_new=True)
            entries = self.baseline.judge_state(state)
        names = [name for _, name in damage] + [name for name, _ in entries]
        damage += [Damage("optimizer state", f"{key} of {name}") for name, key in entries]
        return damage, names[0] if names else None

    def _read(
        self,
        watched: WatchedOptimizer | None,
        facts: StepFacts,
        gradients: list[Tensor | None],
        nonfinite: list[str],
        others: list[Any],
    ) -> tuple[Readings, Totals | None, Norms]:
        """The step's one wait. The norms are of the gradients, any probes, and the others."""
        losses, own = self._scans.take_losses(), facts.contribution
        if own is None:
            readings, norms = self._scans.take((*gradients, *others))
            return readings, None, norms
        totals: OwnTotals | PolledTotals = OwnTotals(own, len(gradients))
        if facts.ranks is not None:
            is_suspect = losses is None or bool(nonfinite) or facts.is_suspect
            least, others = _least_concern(watched, gradients, is_suspect), others + (losses or [])
            totals = PolledTotals(own, len(gradients), facts.ranks, least)
        readings, norms = self._scans.take((*gradients, *own.probes, *others), totals.queue)
        return readings, totals.result(norms), norms

    def _current_scaler_round(self) -> object:
        """An object that each `update()` replaces."""
        return getattr(self.scaler, "_per_optimizer_states", None)

    def _queue_scaler(self, watched: WatchedOptimizer | None) -> None:
        # A fused optimizer is called even for a step that the scaler has it skip.
        own = {} if watched is None else vars(watched.optimizer)
        if self.scaler is not None or "found_inf" in own or "grad_scale" in own:
            self._scans.add_each("scaler", [("scale", getattr(self.scaler, "_scale", None))])
            self._scans.add_each("scaler", [(x, own.get(x)) for x in ("found_inf", "grad_scale")])

    def _damaged_weights(
        self,
        watched: WatchedOptimizer,
        weights: list[Tensor],
        norms: Norms | None = None,
        only_new: bool = False,
    ) -> list[Damage]:
        found = self._survey(weights, partial(watched.names_of, weights), norms)
        self.baseline.latest_weights = found
        return self.baseline.judge_weights(found, only_new=only_new)

    def _survey(
        self, tensors: list[Tensor], names: Callable[[], list[Any]], norms: Norms | None = None
    ) -> GroupScan:
        norms = norms or self._own_scans.take(tuple(tensors))[1]
        return survey(tensors, norms, names, self._own_scans)


def _least_concern(
    watched: WatchedOptimizer | None, gradients: Any, is_suspect: bool
) -> PollRequest:
    if is_suspect:
        return PollRequest.SUSPICION
    return (
        PollRequest.NONE
        if watched is None or watched.expects_proof(gradients)
        else PollRequest.SCAN
    )


def _scaling_of(
    watched: WatchedOptimizer | None,
    readings: Readings,
    facts: StepFacts,
    request: PollRequest,
    overflows: bool,
) -> Scaling:
    if watched is None or (scale := watched.loss_scale()) is None:
        return scaling_by_scaler(readings, facts.skipped)
    if facts.ranks is not None and request is PollRequest.SUSPICION:
        overflows = facts.ranks.flag(overflows)  # An overflow in any shard has them all skip.
    return scaling_by_optimizer(scale, overflows)


def _state_names(
    watched: WatchedOptimizer, parameters: list[Tensor], tensors: list[Tensor]
) -> Callable[[], list[Any]]:
    return lambda: list(map(watched.state_names(parameters).get, map(id, tensors)))
