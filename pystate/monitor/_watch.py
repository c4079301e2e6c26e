"""Decides, at each step, whether it is healthy, and acts on a fault."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from pystate._common.distributed import has_dtensors
from pystate._common.files import write_text
from pystate._common.tracing import NO_LINE, Line, calling_line
from pystate.monitor._incidents.incident import Incident, NonFiniteError, with_note
from pystate.monitor._incidents.investigation import (
    Investigator,
    first_impression,
    optimizer_impression,
)
from pystate.monitor._incidents.report import render
from pystate.monitor._incidents.saving import Evidence
from pystate.monitor._incidents.summary import describe_ranges, flat_metrics
from pystate.monitor._live.calls import Subscription
from pystate.monitor._live.compiled import PROBED, UNPROBED, is_compiled, probe
from pystate.monitor._live.damage import Baseline, Damage, spoilt_results
from pystate.monitor._live.observer import Observer
from pystate.monitor._live.optimizers import named_parameters, named_state
from pystate.monitor._live.outputs import is_inexact, returned_losses
from pystate.monitor._live.ranks import Ranks, find_ranks
from pystate.monitor._live.recording import Recording, restore_buffers
from pystate.monitor._live.step_scans import StepRanges
from pystate.monitor._live.trends import Trends
from pystate.monitor._replay.optimizer import capture_update, replay_update
from pystate.monitor._replay.step import Finding, replay_step

T = TypeVar("T")
OnFault = Literal["raise", "skip", "warn"]


class Watch:
    """What `watch` returns."""

    step: int
    """The optimizer steps so far; in inference, the calls."""
    history: deque[StepRanges]
    """The ranges of each module's outputs and their gradients, in the latest steps."""

    def __init__(
        self,
        investigator: Investigator,
        optimizers: list[Optimizer],
        scaler: Any,
        on_fault: OnFault,
        history: int,
        probe_every: int | None,
    ) -> None:
        self.step = 0
        self.history = deque(maxlen=history)
        self._investigator, self._anatomy = investigator, investigator.anatomy
        self._optimizers, self._scaler = optimizers, scaler
        self._on_fault, self._probe_every, self._trends = on_fault, probe_every, Trends()
        self._observer = Observer(
            self._anatomy, bool(optimizers), self._before_call, self._after_call
        )
        self._live = self._observer.live
        self._closed = self._scaler_skips = self._applies_a_fault = False
        self._dropped_in_a_row = 0
        self._loss_line: Line = NO_LINE
        self._shared_recordings: list[Recording] = []
        self._scaler_round = self._current_scaler_round()

        self._live.add_each("weight", self._anatomy.parameters())
        self._live.add_each("buffer", self._anatomy.buffers())
        for optimizer in optimizers:
            self._live.add_each("optimizer state", named_state(optimizer, self._trained(optimizer)))
        self._baseline = Baseline(self._live.take())

        self._hooks = ExitStack()
        self._hooks.callback(Subscription(self._anatomy.model, self._observer).remove)
        for optimizer in optimizers:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_update))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._after_update))

    @property
    def faults(self) -> int:
        return self._investigator.faults

    @property
    def incidents(self) -> list[Incident]:
        """Those of the first `max_incidents` faults."""
        return self._investigator.incidents

    def run(self, step: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `step(*args, **kwargs)`, which does forward, loss and backward and returns the loss.

        On a fault it is called again, so that a culprit outside the model is found too.
        """
        observer = self._observer
        if self._closed or observer.paused or observer.running is not None:
            return step(*args, **kwargs)
        recording = observer.running = observer.start(step, args, kwargs)
        recording.module, faults = None, self.faults
        try:
            result = step(*args, **kwargs)
        except BaseException:
            observer.discard(recording)
            raise
        finally:
            observer.running = None
            model_losses, observer.model_losses = observer.model_losses, []
        if self.faults == faults:
            losses = returned_losses(result) or model_losses
            self._add_losses(losses if self._optimizers else [x for x in losses if _is_scalar(x)])
            if not any(one is recording for one in observer.recordings):
                observer.recordings.append(recording)  # the step function has stepped, too
                self._review()
            else:
                self._after_call()
        return result

    def check(self, loss: T) -> T:
        """Have a loss that is computed outside the model count. Returns it."""
        if not (is_inexact(loss) or isinstance(loss, float)):
            raise TypeError(f"check takes a floating-point loss, but got {loss!r:.60}.")
        if not (self._closed or self._observer.paused):
            self._add_losses([loss])
            if self._observer.running is None:
                self._loss_line = calling_line()
                if not self._optimizers:
                    self._review()
        return loss

    def summary(self) -> None:
        """Print each module's range over the history, and whether it would fit fp16 and fp8."""
        print(describe_ranges(self._all_ranges()))

    def metrics(self) -> dict[str, float]:
        """The last step's largest magnitudes and the number of faults, for any logger."""
        latest = flat_metrics(self.history[-1]) if self.history else {}
        return {"step": self.step, "faults": self.faults, **latest}

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write the modules' ranges as one HTML page."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        note = self._compiled_note()
        write_text(path, render(None, self._all_ranges(), [note] if note else []))

    def close(self) -> None:
        """Judge what has happened since the last step, and remove the hooks."""
        try:
            if not self._closed:
                self._review(skipped=self._scaler is not None, alone=True)
        finally:
            self._detach()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        self._detach()

    def _detach(self) -> None:
        self._closed = self._observer.paused = True
        self._hooks.close()
        self._observer.recordings, self._shared_recordings = [], []

    def _all_ranges(self) -> list[StepRanges]:
        running = replace(self._live.peek().ranges, step=self.step)
        return [*self.history, *[running] * bool(running.outputs)]

    def _compiled_note(self) -> str | None:
        if not any(map(is_compiled, (*self._observer.wrappers, *self._anatomy.names))):
            return None
        return PROBED.format(self._probe_every) if self._probe_every else UNPROBED

    def _probe(self) -> None:
        observer = self._observer
        call, observer.probe = observer.probe, None
        # FSDP would gather the weights for it, and leave them so.
        if call is not None and not has_dtensors(self._anatomy.model):
            observer.paused = True
            try:
                probe(self._anatomy, call, self._live)
            finally:
                observer.paused = False

    def _add_losses(self, losses: list[Any]) -> None:
        tensors = [
            torch.tensor(x, dtype=torch.float64) if isinstance(x, float) else x for x in losses
        ]
        self._live.add("loss", "", tensors)

    def _trained(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return named_parameters(optimizer, self._anatomy.parameters())

    def _current_scaler_round(self) -> object:
        """An object that each `update()` replaces."""
        return getattr(self._scaler, "_per_optimizer_states", None)

    def _before_call(self) -> None:
        """A step that the scaler skipped, or that the user gave up, fired no hook."""
        this_round = self._current_scaler_round()
        updated, self._scaler_round = this_round is not self._scaler_round, this_round
        recordings = self._observer.recordings
        trained = (
            p for one in self._optimizers for group in one.param_groups for p in group["params"]
        )
        cleared = any(one.saw_backward for one in recordings) and all(
            p.grad is None for p in trained
        )
        if recordings and (updated or cleared):
            self._review(skipped=self._scaler is not None)
        if self._probe_every and self.step % self._probe_every == 0:
            self._observer.wants_probe = self._observer.probe is None

    def _after_call(self) -> None:
        if not self._optimizers:
            try:
                self._review()
            finally:
                self.step += 1

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self._observer.paused:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._review(optimizer)
            return None

        def watched() -> Any:
            loss = self.run(closure)
            self._review(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": watched}
        return (args[0], watched, *args[2:]), kwargs

    def _review(
        self, optimizer: Optimizer | None = None, *, skipped: bool = False, alone: bool = False
    ) -> None:
        """Read the log. If there is an optimizer, it is about to apply the gradients."""
        self._probe()
        parameters = {} if optimizer is None else self._trained(optimizer)
        self._live.add_each("buffer", self._anatomy.buffers())
        self._live.add_each("weight", parameters)
        self._live.add_each("gradient", ((name, one.grad) for name, one in parameters.items()))
        # A fused optimizer is called even for a step that the scaler has it skip.
        scale = getattr(self._scaler, "_scale", getattr(optimizer, "grad_scale", None))
        self._live.add_each("scaler", {0: scale, 1: getattr(optimizer, "found_inf", None)})
        readings, recordings = self._observer.finish_step()
        if optimizer is not None and len(self._optimizers) > 1:  # one backward may serve them all
            recordings = self._shared_recordings = recordings or self._shared_recordings
        if readings.ranges.outputs:
            readings.ranges.step = self.step
            self.history.append(readings.ranges)

        scaler = {index: found.abs_max for index, found in readings.of("scaler").items()}
        self._scaler_skips = skipped = skipped or scaler.get(1, 0) > 0
        self._applies_a_fault = False
        exhausted = skipped and bool(recordings) and scaler.get(0, 1) < 1
        damage = self._baseline.before_update(readings)
        if damage or exhausted or not skipped:
            damage += spoilt_results(readings)
        if exhausted and not damage:
            damage.append(Damage("gradient", "a parameter"))
        loss_line, self._loss_line = self._loss_line, NO_LINE
        ranks = self._find_ranks() if self._optimizers else None
        if not (damage if ranks is None or alone else ranks.flag(bool(damage))):
            if skipped:
                self._trends.follow_skipped(readings)
            else:
                self._trends.follow(readings.ranges)
                self._dropped_in_a_row *= optimizer is None
            return

        incident = first_impression(self.step, damage, readings, loss_line)
        if exhausted:
            incident = with_note(incident, f"The GradScaler's scale is down to {scaler[0]:g}.")
        replay: Callable[[], Finding] | str = partial(
            replay_step,
            *(self._anatomy, recordings, damage, parameters.values()),
            *(self._scaler, self._observer.wrappers),
        )
        if ranks is not None and alone:
            replay, ranks = "the other ranks would have to take part.", None
        elif not recordings:
            replay = "no call of the model was seen. Run the step through watch's run()."
        if found := self._investigate(incident, replay, Evidence(recordings), ranks):
            self._act(found, optimizer)
            if self._on_fault == "skip" and recordings:
                poisoned = [name for target, name in found.damage if target == "buffer"]
                restore_buffers(self._anatomy, recordings[0], poisoned)

    def _act(self, incident: Incident, optimizer: Optimizer | None) -> None:
        lasting = any(target == "weight" for target, _ in incident.damage)
        if self._on_fault == "raise" or (self._on_fault == "skip" and lasting):
            for name in ("grad_scale", "found_inf") if optimizer else ():
                vars(optimizer).pop(name, None)  # the scaler gets no chance to
            raise NonFiniteError(incident)
        if self._on_fault == "skip" and optimizer is not None:
            for parameter in self._trained(optimizer).values():
                parameter.grad = None  # zeros would still move the weights, by momentum and decay
            self._dropped_in_a_row += 1
            streak = f", {self._dropped_in_a_row} in a row now" * (self._dropped_in_a_row > 1)
            self._investigator.warn(incident, f"The update was dropped{streak}. ")
        else:
            self._applies_a_fault = optimizer is not None
            self._investigator.warn(incident)

    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._observer.paused:
            return
        parameters = self._trained(optimizer)
        self._live.add_each("weight", parameters)
        self._live.add_each("optimizer state", named_state(optimizer, parameters))
        damage, name = self._baseline.after_update(self._live.take())
        step, self.step = self.step, self.step + (not self._scaler_skips)
        # Replicas all see the same, but a shard is seen by one rank only.
        ranks = self._find_ranks()
        ranks = ranks if ranks and ranks.sharded else None
        if self._applies_a_fault or not (ranks.flag(bool(damage)) if ranks else damage):
            return

        evidence = Evidence()

        def replay() -> Finding:
            if name is None:
                return Finding()
            evidence.update = capture_update(optimizer, name, parameters[name], calling_line())
            return replay_update(self._anatomy, optimizer, evidence.update)

        incident = optimizer_impression(step, damage, name, name in self._anatomy.parameters())
        if found := self._investigate(incident, replay, evidence, ranks):
            if self._on_fault != "warn":
                raise NonFiniteError(found)
            self._investigator.warn(found)

    def _find_ranks(self) -> Ranks | None:
        model = self._anatomy.model
        return find_ranks([*self._observer.wrappers, model, *model.children()], model.parameters())

    def _investigate(
        self,
        incident: Incident,
        replay: Callable[[], Finding] | str,
        evidence: Evidence,
        ranks: Ranks | None,
    ) -> Incident | None:
        if growth := self._baseline.describe_growth():
            incident = with_note(incident, growth)
        self._investigator.compiled_note = self._compiled_note()
        evidence.history, self._observer.paused = self.history, True
        try:
            return self._investigator.investigate(incident, replay, evidence, ranks)
        finally:
            self._observer.paused = False


def _is_scalar(value: Any) -> bool:
    return isinstance(value, float) or value.ndim == 0
