"""Reads what a step has made, and finds the damage. Only what is not finite gets a second look."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pystate._common.anatomy import Anatomy
from pystate.kernels import Scan
from pystate.kernels._norms import Norms
from pystate.monitor._live.bounds import Bounds
from pystate.monitor._live.buffers import BufferSaver, SavedBuffers
from pystate.monitor._live.copies import unobserved
from pystate.monitor._live.damage import Baseline, Damage, Survey, damaged_results
from pystate.monitor._live.optimizers import (
    WatchedOptimizer,
    gradients_of,
    named_parameters,
    named_state,
)
from pystate.monitor._live.step_scans import Readings, StepScans

Named = Sequence[tuple[Any, Tensor]]


@dataclass
class StepFacts:
    """What the observer knows of the calls since the last check."""

    buffers: dict[str, Any]
    buffers_at_start: SavedBuffers | None
    sampled: bool
    skipped: bool
    """A GradScaler has left out the update, so non-finite gradients are to be expected."""
    has_calls: bool
    is_last: bool = False


@dataclass
class Verdict:
    damage: list[Damage]
    readings: Readings
    gradients: Norms
    """Of the optimizer's parameters, in the order of its groups."""
    skipped: bool
    exhausted_scale: float | None
    """The GradScaler's scale, if it has fallen so far that skipping is no longer healthy."""

    def levels(self) -> dict[str, float]:
        """The largest magnitudes that every step measures."""
        results = (item for kind in ("loss", "output") for item in self.readings.of(kind).values())
        return {
            "result": max((one.max_finite for one in results), default=0),
            "gradient": self.gradients.overall_largest(),
        }


class Checks:
    def __init__(
        self,
        anatomy: Anatomy,
        scans: StepScans,
        saver: BufferSaver,
        optimizers: list[WatchedOptimizer],
        scaler: Any,
    ) -> None:
        self._anatomy, self._scans, self._saver = anatomy, scans, saver
        self._optimizers, self._scaler = optimizers, scaler
        self._own_scans = StepScans()
        with unobserved():
            state = [x for one in optimizers for x in named_state(one.optimizer, self.trained(one))]
            groups = list(anatomy.parameters().items()), list(anatomy.buffers().items()), state
            self.baseline = Baseline(*self._survey_each(*groups))

    def trained(self, watched: WatchedOptimizer) -> dict[str, Tensor]:
        return named_parameters(watched.optimizer, self._anatomy.parameters())

    def before_update(self, watched: WatchedOptimizer | None, facts: StepFacts) -> Verdict:
        """If there is an optimizer, it is about to apply the gradients."""
        with unobserved():
            parameters = [] if watched is None else watched.parameters()
            gradients = gradients_of(parameters)
            weights = self._weights_to_scan(watched, facts)
            buffers = self._queue_known_buffers(facts)
            self._queue_scaler(watched)
            readings, norms = self._scans.take((*gradients, *buffers.values(), *weights.values()))
            gradient_norms, buffer_norms, weight_norms = norms.split(len(gradients), len(buffers))

            scaler = {name: found.abs_max for name, found in readings.of("scaler").items()}
            skipped, scale = facts.skipped or scaler.get("found_inf", 0) > 0, scaler.get("scale", 1)
            exhausted = skipped and facts.has_calls and scale < 1
            results = damaged_results(readings)
            if watched is not None:
                results += self._damaged_gradients(watched, parameters, gradient_norms)
                # A fused optimizer divides the gradients by the scale itself.
                largest = gradient_norms.overall_largest() / min(scale, 1) if scale else math.inf
                is_covered = watched.proof.covers_update(parameters, gradients, largest)
                watched.update_is_proven = is_covered and not (
                    watched.wants_scan or watched.has_hooks_in_between()
                )

            damage = self._damaged_buffers(facts, buffers, buffer_norms, readings)
            if watched is not None and not weights and (damage or results):
                weights = self.trained(watched)  # A bad weight may be the cause.
                weight_norms = self._own_scans.take(tuple(weights.values()))[1]
            if weights:
                survey = self.baseline.latest_weights = self._survey(
                    list(weights.items()), weight_norms
                )
                damage += self.baseline.judge_weights(weights, survey, only_new=facts.is_last)
        if damage or exhausted or not skipped:
            damage += results
        if exhausted and not damage:
            damage.append(Damage("gradient", "a parameter"))
        return Verdict(damage, readings, gradient_norms, skipped, scale if exhausted else None)

    def after_update(self, watched: WatchedOptimizer, skipped: bool) -> tuple[list[Damage], Any]:
        """The damage, and the name of the first parameter that is concerned, or None."""
        if watched.update_is_proven:
            return [], None
        with unobserved():
            parameters = self.trained(watched)
            state = list(named_state(watched.optimizer, parameters))
            moments = [entry for entry in state if entry[0][1] != "step"]
            counters = [entry for entry in state if entry[0][1] == "step"]
            weights, *surveys = self._survey_each(list(parameters.items()), moments, counters)
            all_state = surveys[0]._replace(nonfinite=surveys[0].nonfinite | surveys[1].nonfinite)
            watched.wants_scan = False
            if skipped or weights.nonfinite or all_state.nonfinite:
                watched.proof.forget()
            else:
                self.baseline.latest_weights = weights
                bounds = Bounds(weights.largest, all_state.largest)
                watched.proof.restart(bounds, parameters.values(), [x for _, x in moments])
        damage = self.baseline.judge_weights(parameters, weights, only_new=True)
        entries = self.baseline.judge_state([name for name, _ in state], all_state)
        names = [name for _, name in damage] + [name for name, _ in entries]
        damage += [Damage("optimizer state", f"{key} of {name}") for name, key in entries]
        return damage, names[0] if names else None

    def _weights_to_scan(
        self, watched: WatchedOptimizer | None, facts: StepFacts
    ) -> dict[str, Any]:
        if facts.is_last:
            return {name: x for one in self._optimizers for name, x in self.trained(one).items()}
        if facts.sampled:
            for one in self._optimizers:
                one.wants_scan = True
        return self.trained(watched) if watched is not None and watched.wants_scan else {}

    def _queue_scaler(self, watched: WatchedOptimizer | None) -> None:
        # A fused optimizer is called even for a step that the scaler has it skip.
        own = {} if watched is None else vars(watched.optimizer)
        scale = getattr(self._scaler, "_scale", own.get("grad_scale"))
        self._scans.add_each("scaler", [("scale", scale), ("found_inf", own.get("found_inf"))])

    def _damaged_gradients(
        self, watched: WatchedOptimizer, parameters: list[Tensor], norms: Norms
    ) -> list[Damage]:
        if not (places := norms.nonfinite()):
            return []
        names = {parameter: name for name, parameter in self.trained(watched).items()}
        return [Damage("gradient", names[parameters[place]]) for place in places]

    def _queue_known_buffers(self, facts: StepFacts) -> dict[str, Any]:
        """Those that are known to hold an inf, such as masks, are counted. Returns the others."""
        known = [name for name in self.baseline.buffers if name in facts.buffers]
        self._queue_buffers(self._scans, facts, known)
        return facts.buffers | dict.fromkeys(known)

    def _queue_buffers(self, scans: StepScans, facts: StepFacts, names: Iterable[str]) -> None:
        for name in names:
            buffer = facts.buffers[name]
            scans.add_each("buffer", [(name, buffer)])
            if facts.buffers_at_start is not None and not self._saver.may_be_stale(buffer):
                scans.add_each("earlier", [(name, facts.buffers_at_start.by_name.get(name))])

    def _damaged_buffers(
        self, facts: StepFacts, measured: dict[str, Any], norms: Norms, readings: Readings
    ) -> list[Damage]:
        now, earlier = readings.of("buffer"), readings.of("earlier")
        if places := norms.nonfinite():
            names = list(measured)
            self._queue_buffers(self._own_scans, facts, [names[place] for place in places])
            closer = self._own_scans.take()[0]
            now, earlier = now | closer.of("buffer"), earlier | closer.of("earlier")
        # Without a copy from this step's start, a new inf may have been put there on purpose.
        damage = [
            one
            for one in self.baseline.judge_buffers(now, earlier)
            if now[one.name].nan_count or not self._saver.may_be_stale(facts.buffers[one.name])
        ]
        if carried := self._saver.carried():
            names = list(measured)
            place_of = dict(zip(map(id, facts.buffers.values()), range(len(names)), strict=True))
            for buffer in carried:
                if (place := place_of.get(id(buffer))) is not None:
                    own = norms.largest[place], norms.sum_squares[place]
                    self._saver.finish_step(buffer, now.get(names[place], own))
        return damage

    def _survey_each(self, *groups: Named) -> list[Survey]:
        norms = self._own_scans.take(tuple(x for group in groups for _, x in group))[1]
        return list(map(self._survey, groups, norms.split(*map(len, groups))))

    def _survey(self, tensors: Named, norms: Norms) -> Survey:
        largest = norms.largest.copy()
        nonfinite: dict[Any, Scan] = {}
        if places := norms.nonfinite():
            self._own_scans.add_each("closer", [(place, tensors[place][1]) for place in places])
            largest[places] = 0
            for place, found in self._own_scans.take()[0].of("closer").items():
                largest[place] = found.max_finite
                nonfinite.setdefault(tensors[place][0], found)
        if not tensors:
            return Survey({}, 0, None)
        return Survey(nonfinite, float(largest.max()), tensors[int(largest.argmax())][0])
