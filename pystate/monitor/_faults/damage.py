"""Decides which of a step's non-finite values are fatal.

Those are the ones in a result or a gradient, and new ones in a weight, buffer or optimizer state.
An inf that was put there on purpose is not, and that has to be told without running anything again.
"""

import copy
import inspect
import math
import re
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pystate.kernels import Scan
from pystate.kernels._backend import norms_of
from pystate.kernels._norms import Norms
from pystate.monitor._blame import advice
from pystate.monitor._records.damage import Damage
from pystate.monitor._records.measures import Measures
from pystate.monitor._records.scans import Readings, nonfinite_count, scans_of
from pystate.monitor._stacks.optimizers import WatchedOptimizer
from pystate.monitor._step.buffers import NO_BUFFERS
from pystate.monitor._step.losses import Loss, judged
from pystate.monitor._step.proof import Bounds, UpdateProof
from pystate.monitor._step.resting import OF_A_COPY
from pystate.monitor._step.run import Run, buffers_of
from pystate.monitor._step.step import Step

_MOMENT = re.compile(r"avg|moment|sum|sq|var|exp_inf|delta|state[12]|scale|absmax")
_HALF_LIMIT = torch.finfo(torch.float16).max
_NORM_STATISTICS = "running_mean", "running_var"
_NOT_SKIPPED = (
    "The GradScaler's found_inf is {:g}, as it adds up several devices. A fused optimizer skips "
    "only on 1, so it would apply these gradients. Pass fused=False."
)
AFTER_VALIDATION = "A validation pass has run since the buffer was last seen to be finite."


class GroupScan(NamedTuple):
    """A summary of several tensors. Finding their names is slow, so `names` does it on demand."""

    nonfinite: dict[Any, Scan]
    largest: float
    """The largest finite magnitude among them all."""
    place_of_largest: int
    names: Callable[[], list[Any]]


def _updated(known: dict[Any, Scan], now: GroupScan) -> dict[Any, Scan]:
    """`known`, with the entries of the tensors in `now` replaced, or dropped if now finite."""
    others = known.keys() - set(now.names()) if known else ()
    return {name: known[name] for name in others} | now.nonfinite


def _worsened(target: str, now: Mapping[Any, Scan], before: Mapping[Any, Scan]) -> list[Damage]:
    """The damage in each tensor that has more non-finite values than it had before."""
    return [
        Damage(target, name)
        for name, scan in now.items()
        if not scan.finite and _is_worse(scan, before.get(name))
    ]


def _is_worse(now: Scan, before: Scan | None) -> bool:
    if before is None:
        return True
    if now.nan_count > before.nan_count:
        return True
    # A tensor that was already non-finite and has been resized is a mask that has grown.
    resized = now.numel != before.numel and not before.finite
    return nonfinite_count(now) > nonfinite_count(before) and not resized


class KnownNonFinite:
    """Remembers existing non-finite values, so that only new ones count. Use it under `unobserved`.

    A NaN in a weight always counts. An inf that a weight held from the start never does.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        model_index = run.inventory.model_index
        weights, buffers = model_index.parameters(), model_index.buffers()
        self.latest_weights = _survey(list(weights.values()), partial(list, weights.keys()))
        self.largest_weights = deque([(0, self.latest_weights.largest)], maxlen=64)
        """The step and the largest weight of the latest scans since the last load."""
        self.first_largest_weight: float | None = self.latest_weights.largest
        self.huge_moment_advice: str | None = None
        """Advice for the user, once a scan finds a moment too large for any gradient so far."""
        self.tolerances: dict[str, int] = {}
        """For each buffer that is known to be non-finite: 1 if it holds inf, and 2 if NaN."""
        self._weights = self.latest_weights.nonfinite
        self._intended = {name: one for name, one in self._weights.items() if not one.nan_count}
        # A subclass may pack quantised codes into floats, any of which can look like a NaN.
        self._resting = {
            name: one
            for name, one in self._weights.items()
            if name in self._intended or type(weights[name]) not in (nn.Parameter, Tensor)
        }
        self._buffers: dict[str, Scan] = {}
        self._have_held_inf: set[str] = set()
        self._remember_buffers(
            _survey(list(buffers.values()), partial(list, buffers.keys())).nonfinite
        )
        self._have_held_inf.update(self._buffers)
        self._largest_gradient = 0.0
        self._state: dict[Any, Scan] = {}
        for watched in run.inventory.optimizers:
            trained = watched.trained()
            state = list(chain(*watched.state_of(trained)))
            self._state |= _survey(state, _state_names(watched, trained, state)).nonfinite
        self._keys_with_inf = {key for _, key in self._state}

    def after_load(self) -> None:
        self.huge_moment_advice = self.first_largest_weight = None
        self.largest_weights.clear()

    def before_update(
        self, step: Step, watched: WatchedOptimizer | None, measures: Measures, is_last: bool
    ) -> tuple[list[Damage], list[str]]:
        """The damage of a step, and notes for its report. `watched` is about to update, if any."""
        names, buffers = buffers_of(self._run, step)
        gradients, buffer_norms, others = measures.norms.split(
            measures.gradient_count, len(buffers)
        )
        results = _damaged_results(measures.losses, measures.readings)
        if results and step.clearings:
            results = _damaged_results(step.without_cleared(measures.losses), measures.readings)
        damage = self._judge_buffers(names, buffers, buffer_norms, step, is_harmful=bool(results))
        if watched is not None:
            bad_gradients = watched.applied_nonfinite_gradients()
            # Gradients that were applied during backward have already damaged the weights.
            were_applied = bool(bad_gradients)
            if indices := gradients.nonfinite():
                bad_gradients += watched.gradient_names(indices)
            results += [Damage("gradient", name) for name in bad_gradients]
            weights = watched.trained()
            if step.is_sampled and not were_applied:
                trained, resting, _ = others.split(len(weights), len(step.resting))
                damage += self._judge_weights(watched, weights, trained)
                damage += self._judge_resting(step.resting, resting)
            elif (damage or results) and not were_applied:  # A bad weight may be the cause.
                damage += self._judge_weights(watched, weights)
        for optimizer in self._run.inventory.optimizers if is_last else ():
            damage += self._judge_weights(optimizer, optimizer.trained(), only_new=True)
        if is_last or (results and watched is not None and not measures.scaling.skips):
            damage += self._judge_resting(self._run.resting.all())

        # A step that the scaler skips is healthy, unless the scale can fall no further or a buffer
        # or weight is damaged.
        scaling = measures.scaling
        if scaling.skips and scaling.is_lowest and step.calls is not None:
            damage = [*damage, *results] or [Damage("gradient", "a parameter")]
            return damage, [f"The GradScaler's scale is down to {scaling.scale:g}."]
        if damage or not scaling.skips:
            damage += results
        notes = [_NOT_SKIPPED.format(scaling.found_inf)] * (scaling.found_inf > 1)
        spoilt = next((name for target, name in damage if target == "buffer"), None)
        if spoilt is not None and step.follows_validation:
            at_start = scans_of([("", (step.buffers_at_start or NO_BUFFERS).copy_of(spoilt))])
            notes += [AFTER_VALIDATION] * (not (at_start and at_start[""].finite))
        return damage, notes

    def so_far(self, step: Step) -> list[Damage]:
        """The damage in an interrupted step. The step and all that is known stay as they are."""
        losses = [loss._replace(value=float(loss.value)) for loss in step.losses]
        results = _damaged_results(losses, self._run.scans.peek())
        names, buffers = buffers_of(self._run, step)
        damage = copy.copy(self)._judge_buffers(
            names, buffers, norms_of(tuple(buffers)), step, bool(results)
        )
        for watched in self._run.inventory.optimizers:
            if indices := norms_of(tuple(watched.gradients())).nonfinite():
                results += [Damage("gradient", name) for name in watched.gradient_names(indices)]
        return damage + results

    def after_update(
        self, watched: WatchedOptimizer, proof: UpdateProof
    ) -> tuple[list[Damage], str | None]:
        """The damage in the updated weights and state, and the first parameter that it affects."""
        trained = watched.trained()
        moments, counters = watched.state_of(trained)
        tensors = moments + counters
        weight_norms, state_norms = norms_of((*trained, *tensors)).split(len(trained))
        state = _survey(tensors, _state_names(watched, trained, tensors), state_norms)
        damage = self._judge_weights(
            watched, trained, weight_norms, only_new=True, is_spoilt=bool(state.nonfinite)
        )

        worse: list[Any] = [name for _, name in _worsened("", state.nonfinite, self._state)]
        entries = [
            entry
            for entry in worse
            if not self._is_meant(watched, entry[1], state.nonfinite[entry])
        ]
        self._state = _updated(self._state, state)
        if weight_norms.nonfinite() or state.nonfinite:
            proof.forget()
        else:
            largest_moment = state_norms.split(len(moments))[0].overall_largest
            proof.restart(Bounds(self.latest_weights.largest, largest_moment), trained, moments)

        recent = self._run.log.tracks[watched].recent
        self._largest_gradient = max(
            self._largest_gradient,
            *(one.largest_gradient for one in islice(reversed(recent), 128) if one.is_finite),
            0,
        )
        if state.largest > advice.ABSURD and self.huge_moment_advice is None:
            name = "{1} of {0}".format(*state.names()[state.place_of_largest])
            self.huge_moment_advice = advice.for_moment(name, state.largest, self._largest_gradient)
        names = [name for _, name in damage] + [name for name, _ in entries]
        damage += [Damage("optimizer state", f"{key} of {name}") for name, key in entries]
        return damage, names[0] if names else None

    def _is_meant(self, watched: WatchedOptimizer, key: Any, scan: Scan) -> bool:
        """Whether the inf in an entry of a custom optimizer's state is a value, as in a minimum.

        It is, if such entries are inf throughout, or start with inf while no square can overflow.
        """
        if scan.nan_count or _MOMENT.search(str(key)):
            return False
        track = self._run.log.tracks[watched]
        is_first = track.count == 1 and track.recent[-1].largest_gradient < _HALF_LIMIT**0.5
        if is_first or nonfinite_count(scan) == scan.numel:
            self._keys_with_inf.add(key)
        return key in self._keys_with_inf

    def _judge_weights(
        self,
        watched: WatchedOptimizer,
        weights: list[Tensor],
        norms: Norms | None = None,
        only_new: bool = False,
        is_spoilt: bool = False,
    ) -> list[Damage]:
        """With `only_new`, the weights that were as bad last time are left out.

        The weights that a faulty update has left are no sign of a trend. `is_spoilt` marks those.
        """
        now = _survey(weights, partial(watched.names_of, weights), norms)
        damage = _worsened("weight", now.nonfinite, self._weights if only_new else self._intended)
        self._weights = _updated(self._weights, now)
        if not (is_spoilt or (only_new and damage)):
            self.latest_weights = now
            self.largest_weights.append((self._run.step_number, now.largest))
            if self.first_largest_weight is None:
                self.first_largest_weight = now.largest
        return damage

    def _judge_resting(
        self, weights: Mapping[str, Tensor], norms: Norms | None = None
    ) -> list[Damage]:
        """Each is a fault only once, since no update can mend it. A copy has the model's masks."""
        now = _survey(list(weights.values()), partial(list, weights), norms).nonfinite
        if self._intended:
            now = {name: one for name, one in now.items() if one.nan_count or OF_A_COPY not in name}
        damage = _worsened("weight", now, self._resting)
        self._resting |= now
        return damage

    def _judge_buffers(
        self, names: list[str], buffers: list[Any], norms: Norms, step: Step, is_harmful: bool
    ) -> list[Damage]:
        """The buffers that the step has made worse. `is_harmful` says that its loss is bad too."""
        largest = norms.largest
        nonfinite = {names[index]: index for index in norms.nonfinite()}
        suspects = {
            name: buffers[index]
            for name, index in nonfinite.items()
            if name not in self._buffers or math.isnan(largest[index])
        }
        saved = step.buffers_at_start or NO_BUFFERS
        now = scans_of(suspects.items()) if suspects else {}
        earlier = scans_of((name, saved.copy_of(name)) for name in suspects) if suspects else {}
        # An inf that the script has set between two steps is meant. A validation pass sets none.
        meant = {
            name: scan
            for name, scan in earlier.items()
            if name in self._have_held_inf or not (scan.nan_count or step.follows_validation)
        }
        damage = [
            entry
            for entry in _worsened("buffer", now, {**self._buffers, **meant})
            if is_harmful
            or not self._is_deliberate(entry.name, now[entry.name], earlier.get(entry.name))
        ]
        healed = set(names) - nonfinite.keys()
        known = {name: scan for name, scan in self._buffers.items() if name not in healed}
        self._remember_buffers(known | now)
        self._have_held_inf = self._have_held_inf | (now.keys() - {name for _, name in damage})
        return damage

    def forget_buffers(self, names: Collection[str]) -> None:
        """These buffers have been restored."""
        self._remember_buffers(
            {name: one for name, one in self._buffers.items() if name not in names}
        )

    def _remember_buffers(self, scans: dict[str, Scan]) -> None:
        self._buffers = scans
        self.tolerances = {name: 2 if scan.nan_count else 1 for name, scan in scans.items()}

    def _is_deliberate(self, name: str, now: Scan, earlier: Scan | None) -> bool:
        """Whether a new inf is a mask or a reset, and no overflow.

        A -inf is what log(0) and masks give. A +inf needs a sign: the buffer has held inf before,
        or its module has inf as an attribute or in its code.
        """
        model_index = self._run.inventory.model_index
        slots = {slot[0]: slot[1:] for slot in model_index.buffer_slots()}
        module, key, buffer = slots[name]
        largest = max(now.max_finite, earlier.max_finite if earlier else 0)
        if (
            now.nan_count
            or key in _NORM_STATISTICS
            or largest > torch.finfo(buffer.dtype).max ** 0.75
        ):
            return False
        return not now.posinf_count or name in self._have_held_inf or _names_inf(module)


def _names_inf(module: nn.Module) -> bool:
    kinds = (kind for kind in type(module).__mro__ if kind is not nn.Module)
    values = list(chain(*(vars(kind).values() for kind in kinds), vars(module).values()))
    for member in filter(inspect.isroutine, values.copy()):
        function: Any = getattr(member, "__func__", member)
        if (code := getattr(function, "__code__", None)) is not None:
            values += *code.co_names, *code.co_consts, *map(function.__globals__.get, code.co_names)
    words = (str(value) for value in values if type(value) in (str, float))
    return any(re.search(r"(^|[^a-z])inf(inity)?$", word, re.I) for word in words)


def _survey(
    tensors: Sequence[Tensor], names: Callable[[], list[Any]], norms: Norms | None = None
) -> GroupScan:
    """Summarize tensors from their norms. Only a non-finite one gets a full scan."""
    norms = norms or norms_of(tuple(tensors))
    largest = norms.largest
    nonfinite: dict[Any, Scan] = {}
    if indices := norms.nonfinite():
        largest = largest.copy()
        tensor_names = names()
        largest[indices] = 0
        for index, scan in scans_of((index, tensors[index]) for index in indices).items():
            largest[index] = scan.max_finite
            nonfinite.setdefault(tensor_names[index], scan)
    index = int(largest.argmax()) if tensors else 0
    return GroupScan(nonfinite, float(largest[index]) if tensors else 0, index, names)


def _damaged_results(losses: list[Loss], readings: Readings) -> list[Damage]:
    """The damage in the loss and the output. A -inf in the output is taken to be a mask."""
    damage = []
    if not all(map(math.isfinite, judged(losses, ())[0])):
        damage.append(Damage("loss", ""))
    if any(scan.nan_count or scan.posinf_count for scan in readings.of("output").values()):
        damage.append(Damage("output", ""))
    return damage


def _state_names(
    watched: WatchedOptimizer, parameters: list[Tensor], tensors: list[Tensor]
) -> Callable[[], list[Any]]:
    """A function that lists the parameter name and the state key of each of `tensors`."""
    return lambda: list(map(watched.state_names(parameters).get, map(id, tensors)))
