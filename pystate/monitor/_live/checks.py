"""Reads a step's results and finds the damage. Only a non-finite tensor gets a full scan."""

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
from pystate.monitor._live.totals import (
    Contribution,
    NonFiniteFlag,
    OwnTotals,
    PolledTotals,
    Totals,
)


@dataclass
class StepFacts:
    """What the observer knows about the calls since the last check."""

    scope: Scope
    buffers_at_start: SavedBuffers | None
    sampled: bool
    skipped: bool
    """Whether a GradScaler has skipped the update, so that non-finite gradients are expected."""
    has_calls: bool
    is_last: bool = False
    """Whether this is the final check, made when the watch closes."""
    ranks: RankGroup | None = None
    """The ranks to poll. All of them are certain to reach this check."""
    is_suspect: bool = False
    """Whether this rank has earlier damage that the other ranks have not been told about."""
    contribution: Contribution | None = None
    """This rank's part of the totals. Every update and every poll has one."""


@dataclass
class Verdict:
    """The outcome of one check: the damage, and the measurements that were read with it."""

    damage: list[Damage]
    readings: Readings
    gradients: Norms
    """The norms of the optimizer's gradients, in the order of its parameter groups."""
    scaling: Scaling
    totals: Totals | None
    notes: Sequence[str]

    @property
    def request(self) -> PollRequest:
        """The highest request of any rank, or NONE if the ranks were not polled."""
        return PollRequest.NONE if self.totals is None else self.totals.request

    def peaks(self) -> dict[str, float]:
        """The largest magnitudes that every step measures."""
        results = (*self.readings.of("loss").values(), *self.readings.of("output").values())
        return {
            "result": max((scan.max_finite for scan in results), default=0),
            "gradient": self.gradients.overall_largest,
        }


class Checks:
    """Looks for non-finite values before and after each update."""

    def __init__(
        self,
        model_index: ModelIndex,
        scans: StepScans,
        optimizers: list[WatchedOptimizer],
        scaler: Any,
    ) -> None:
        self._scans = scans
        self._optimizers = optimizers
        self.scaler = scaler
        self._own_scans = StepScans()  # Reading this log does not empty the step's log.
        self.huge_moment_advice: str | None = None
        """Advice for the user, once a scan finds a moment too large for any gradient so far."""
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
        return [parameter for watched in self._optimizers for parameter in watched.parameters()]

    def scaler_has_updated(self) -> bool:
        """Whether the GradScaler's `update()` has run since `record_scaler_round`."""
        return self._current_scaler_round() is not self._scaler_round

    def record_scaler_round(self) -> None:
        """Record the GradScaler's current round, which lasts until its next `update()`."""
        self._scaler_round = self._current_scaler_round()

    def before_update(self, watched: WatchedOptimizer | None, facts: StepFacts) -> Verdict:
        """Check the step's loss, outputs and buffers, and the gradients of `watched`.

        `watched` is the optimizer that is about to update, or None for a check without an update.
        """
        if facts.sampled:
            for optimizer in self._optimizers:
                optimizer.wants_scan = True
        with unobserved():
            gradients = [] if watched is None else watched.gradients()
            bad_gradients = [] if watched is None else watched.applied_nonfinite_gradients()
            weights = watched.trained() if watched is not None and watched.wants_scan else []
            buffer_check = BufferCheck(facts.scope, facts.buffers_at_start, self.baseline)
            buffers = buffer_check.start(self._scans)
            self._queue_settings(watched)
            readings, totals, norms = self._read(
                watched, facts, gradients, bad_gradients, buffers + weights
            )
            gradient_norms, _, buffer_norms, weight_norms, _ = norms.split(
                len(gradients), PROBE_COUNT if totals else 0, len(buffers), len(weights)
            )

            if watched is not None and (rates := readings.scans.get("rate")):
                watched.gpu_rates = {key: scan.abs_max for key, scan in rates.items()}
            request = PollRequest.NONE if totals is None else totals.request
            bad_indices = gradient_norms.nonfinite()
            scaling = _scaling_of(watched, readings, facts, request, bool(bad_indices))
            damage = buffer_check.finish(readings, buffer_norms, self._own_scans)
            bad_results = damaged_results(readings)
            if watched is not None:
                if bad_indices:
                    bad_gradients += watched.gradient_names(bad_indices)
                bad_results += [Damage("gradient", name) for name in bad_gradients]
                divisor = scaling.divisor
                largest = gradient_norms.overall_largest / divisor if divisor > 0 else math.inf
                watched.try_to_prove_update(gradients, largest)
                if self._largest_gradient < largest < math.inf:
                    self._largest_gradient = largest
                # Gradients that were applied during backward have already damaged the weights.
                were_applied = bool(bad_gradients) and watched.replay_obstacle is not None
                if weights and not were_applied:
                    damage += self._damaged_weights(watched, weights, weight_norms)
                elif (damage or bad_results) and not were_applied:  # A bad weight may be the cause.
                    damage += self._damaged_weights(watched, watched.trained())
            if facts.is_last:
                for optimizer in self._optimizers:
                    damage += self._damaged_weights(optimizer, optimizer.trained(), only_new=True)

        # A step that the scaler skips is healthy, unless the scale can fall no further or a buffer
        # or weight is damaged.
        scale_exhausted = scaling.skips and facts.has_calls and scaling.is_lowest
        if damage or scale_exhausted or not scaling.skips:
            damage += bad_results
        if scale_exhausted and not damage:
            damage.append(Damage("gradient", "a parameter"))
        notes = scaling.notes
        if scale_exhausted:
            notes = [f"The GradScaler's scale is down to {scaling.scale:g}."]
        return Verdict(damage, readings, gradient_norms, scaling, totals, notes)

    def look(self, scope: Scope, buffers_at_start: SavedBuffers | None) -> list[Damage]:
        """The damage so far in an interrupted step. The step's log and the baseline are kept."""
        with unobserved():
            buffer_check = BufferCheck(scope, buffers_at_start, copy.copy(self.baseline))
            buffers = buffer_check.start(self._own_scans)
            readings, norms = self._own_scans.take(tuple(buffers))
            damage = buffer_check.finish(readings, norms, self._own_scans)
            damage += damaged_results(self._scans.peek())
            for watched in self._optimizers:
                if indices := self._own_scans.take(tuple(watched.gradients()))[1].nonfinite():
                    damage += [Damage("gradient", name) for name in watched.gradient_names(indices)]
        return damage

    def after_update(
        self, watched: WatchedOptimizer, skipped: bool, flag: NonFiniteFlag | None
    ) -> tuple[list[Damage], Any]:
        """Check the updated weights and state, unless the update has been proven finite.

        Returns the damage, and the name of the first affected parameter or None. A `flag` is
        exchanged with the other ranks within the same sync.
        """
        if watched.update_is_proven:
            if flag is not None:
                with unobserved():
                    flag.queue([])
            return [], None
        with unobserved():
            trained = watched.trained()
            moments, counters = watched.state_of(trained)
            tensors = moments + counters
            norms = self._own_scans.take((*trained, *tensors), flag and flag.queue)[1]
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
            if state.largest > advice.ABSURD and self.huge_moment_advice is None:
                name = "{1} of {0}".format(*state.names()[state.place_of_largest])
                self.huge_moment_advice = advice.for_moment(
                    name, state.largest, self._largest_gradient
                )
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
        """Read the log, the totals and the norms, in the step's one device sync.

        The norms are in this order: the gradients, the clipping probes if there are totals, and
        `others`.
        """
        losses = self._scans.take_losses()
        contribution = facts.contribution
        if contribution is None:
            readings, norms = self._scans.take((*gradients, *others))
            return readings, None, norms
        totals: OwnTotals | PolledTotals = OwnTotals(contribution, len(gradients))
        if facts.ranks is not None:
            is_suspect = losses is None or bool(nonfinite) or facts.is_suspect
            min_request = _minimum_request(watched, gradients, is_suspect)
            others = others + (losses or [])
            totals = PolledTotals(contribution, len(gradients), facts.ranks, min_request)
        readings, norms = self._scans.take(
            (*gradients, *contribution.probes, *others), totals.queue
        )
        return readings, totals.result(norms), norms

    def _current_scaler_round(self) -> object:
        """An object that the GradScaler replaces in each `update()`."""
        return getattr(self.scaler, "_per_optimizer_states", None)

    def _queue_settings(self, watched: WatchedOptimizer | None) -> None:
        """Queue scans of the GradScaler's tensors and the rates, which then need no extra sync."""
        for group in () if watched is None else watched.inner.param_groups:
            if type(rate := group.get("lr")) is Tensor and not rate.is_cpu:
                self._scans.add("rate", id(rate), rate)
        # A fused optimizer is called even in a skipped step, and gets these attributes for it.
        attributes = {} if watched is None else vars(watched.optimizer)
        if self.scaler is not None or "found_inf" in attributes or "grad_scale" in attributes:
            self._scans.add_each("scaler", [("scale", getattr(self.scaler, "_scale", None))])
            self._scans.add_each(
                "scaler", [(name, attributes.get(name)) for name in ("found_inf", "grad_scale")]
            )

    def _damaged_weights(
        self,
        watched: WatchedOptimizer,
        weights: list[Tensor],
        norms: Norms | None = None,
        only_new: bool = False,
    ) -> list[Damage]:
        scan = self._survey(weights, partial(watched.names_of, weights), norms)
        self.baseline.latest_weights = scan
        return self.baseline.judge_weights(scan, only_new=only_new)

    def _survey(
        self, tensors: list[Tensor], names: Callable[[], list[Any]], norms: Norms | None = None
    ) -> GroupScan:
        norms = norms or self._own_scans.take(tuple(tensors))[1]
        return survey(tensors, norms, names, self._own_scans)


def _minimum_request(
    watched: WatchedOptimizer | None, gradients: Any, is_suspect: bool
) -> PollRequest:
    """What this rank requests in the poll even if its gradients turn out to be ordinary."""
    if is_suspect:
        return PollRequest.SUSPICION
    if watched is None or watched.expects_proof(gradients):
        return PollRequest.NONE
    return PollRequest.SCAN


def _scaling_of(
    watched: WatchedOptimizer | None,
    readings: Readings,
    facts: StepFacts,
    request: PollRequest,
    overflows: bool,
) -> Scaling:
    """The step's loss scaling, from the optimizer if it scales the loss, else from a GradScaler."""
    if watched is None or (scale := watched.loss_scale()) is None:
        return scaling_by_scaler(readings, facts.skipped)
    if facts.ranks is not None and request is PollRequest.SUSPICION:
        overflows = facts.ranks.flag(overflows)  # An overflow in any shard makes all ranks skip.
    return scaling_by_optimizer(scale, overflows)


def _state_names(
    watched: WatchedOptimizer, parameters: list[Tensor], tensors: list[Tensor]
) -> Callable[[], list[Any]]:
    """A function that lists the parameter name and the state key of each of `tensors`."""
    return lambda: list(map(watched.state_names(parameters).get, map(id, tensors)))
