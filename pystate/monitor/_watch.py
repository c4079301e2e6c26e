"""`Watch`, which `watch` returns, and `Host`, through which a trainer drives one."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pystate._common.distributed import own_rank
from pystate._common.files import write_text
from pystate._instrument.copies import is_inexact
from pystate.monitor._blame.raised import frames_of
from pystate.monitor._coverage import Coverage, coverage_of
from pystate.monitor._faults.investigate import compiled_note
from pystate.monitor._faults.respond import take_dropped_mark
from pystate.monitor._faults.snapshots import capture
from pystate.monitor._incidents.incident import Incident
from pystate.monitor._incidents.report import render
from pystate.monitor._incidents.summary import describe_ranges, flat_metrics
from pystate.monitor._loop import Loop
from pystate.monitor._records.alert import Alert
from pystate.monitor._records.scans import StepRanges
from pystate.monitor._step.losses import LossSource

T = TypeVar("T")


class Watch:
    """A running watch on a model. `pystate.watch` creates it.

    Use it as a context manager, or call `close()` when training ends. If an exception leaves the
    `with` block and a non-finite value is behind it, or torch has raised it in a step, the
    diagnosis is added to that exception.

    `run` and `check` show the watch a loss that is computed outside the model. `coverage` tells
    what is watched. `metrics`, `summary` and `report` describe the run so far.

    Attributes:
        step: The number of optimizer steps so far.
        faults: The number of faults so far.
        incidents: The `Incident` of each of the first `max_incidents` faults, and of a crash.
        alerts: The problems that are no fault, such as loss spikes.
        notes: The findings that are often meant or harmless, which give no warning.
        history: The value ranges of the modules in the latest steps.

    Example:
        >>> import torch
        >>> import pystate
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with pystate.watch(model, optimizer, out=None) as w:
        ...     for _ in range(3):
        ...         loss = model(torch.ones(2, 4)).square().mean()
        ...         w.check(loss).backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        >>> w.step, w.faults, w.incidents
        (3, 0, [])
    """

    def __init__(self, monitor: Loop) -> None:
        self._loop, self._run = monitor, monitor.run

    @property
    def step(self) -> int:
        """The number of optimizer steps so far, or of calls if there is no optimizer.

        The updates of several optimizers in one iteration are one step. Updates that the watch
        dropped count, but those that a GradScaler skipped do not. After a resume it goes on from
        the count in the optimizer's state. For an optimizer without one, such as SGD, assign to it.
        """
        return self._run.step_number

    @step.setter
    def step(self, value: int) -> None:
        self._loop.set_step(value)

    @property
    def history(self) -> deque[StepRanges]:
        """The value ranges of the modules, with one entry for each of the latest steps.

        An entry has `step`, and the dicts `outputs` and `gradients`. These map a module's name to
        its range: `min_nonzero`, `max_finite`, `nonfinite` (a count) and `dtype`. The ranges come
        from the latest sampled step, whose number is the entry's `sampled_at`.
        """
        return self._run.log.history

    @property
    def faults(self) -> int:
        """The number of faults so far, including those beyond `max_incidents`."""
        return self._loop.review.investigator.faults

    @property
    def incidents(self) -> list[Incident]:
        """The `Incident` of each of the first `max_incidents` faults, and then of any crash."""
        return self._loop.review.investigator.incidents

    @property
    def alerts(self) -> list[Alert]:
        """The problems found that are no fault: `max_alerts` of each kind, and any graver ones."""
        if self._run.validation.latest is not None:
            self._loop.validations.check(has_ended=False)
        return self._run.log.alerts

    @property
    def notes(self) -> list[Alert]:
        """The findings that are often meant or harmless, at most `max_alerts` of each kind."""
        return self._run.log.notes

    def run(self, step: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a step function, so that all of its code can be blamed for a fault.

        On a fault, `step` is called again on copies of its arguments. Its own side effects, such
        as logging, then happen twice. Call `optimizer.step()` after `run`. If `step` makes the
        update itself, it must first pass the loss to `check`, or a bad loss is seen too late.

        Args:
            step: A function that runs forward, the loss and backward, and returns the loss.
            *args: The positional arguments for `step`, usually the batch.
            **kwargs: The keyword arguments for `step`.

        Returns:
            What `step` returned.
        """
        return self._loop.reports.run_step(step, args, kwargs)

    def check(self, loss: T) -> T:
        """Have a loss that is computed outside the model checked with the current step.

        A non-finite loss is reported at the next optimizer step, or at once if there is no
        optimizer. Unlike `run`, this does not let the replay see the code that computed the loss.

        Args:
            loss: A floating-point tensor, or a float.

        Returns:
            `loss` itself, so that you can write `w.check(loss).backward()`.

        Raises:
            TypeError: `loss` is not floating-point.
        """
        if not (is_inexact(loss) or isinstance(loss, float)):
            raise TypeError(f"check takes a floating-point loss, but got {loss!r:.60}.")
        self._loop.reports.check(loss)
        return loss

    def capture(self) -> Path:
        """Save the current step in the format of an incident, for `load_incident` to read.

        Call it before `optimizer.step()`, or the updated weights are saved. It uses no collective,
        so one rank may call it alone.

        Returns:
            The new folder, inside the `out` folder of `watch`.

        Raises:
            ValueError: `watch` was given `out=None`.
            OSError: The step could not be saved.
        """
        return capture(self._run, self._loop.step, self._loop.previous)

    def coverage(self) -> Coverage:
        """Print what is watched and what is not, and return it as a `Coverage`.

        Of the ranks that raise or skip together, only the first prints.
        """
        coverage = coverage_of(self._loop)
        if own_rank() == coverage.ranks[0]:
            print(coverage)
        return coverage

    def summary(self) -> None:
        """Print each module's recent value range, and whether it would fit fp16 and fp8 (e4m3)."""
        print(describe_ranges(self._samples()))

    def metrics(self) -> dict[str, float]:
        """Return the latest measurements as a flat dict, for any logger.

        Returns:
            `step`, and the counts `faults` and `alerts`. `loss`, `grad_norm` and `lr` of the last
            update. `output_max/NAME` and `gradient_max/NAME`, which are the largest magnitudes of
            each module's output and of its gradient in the latest sampled step. A key is left out
            until its value has been seen.
        """
        sample = flat_metrics(self.history[-1]) if self.history else {}
        return {"step": self.step, **Host(self).levels_and_counts(), **sample}

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page about the run so far.

        The page shows the loss, the gradient norm, the learning rate, the alerts and the modules'
        value ranges.

        Args:
            path: The file to write. Missing folders are created.
        """
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        notes = list(filter(None, [compiled_note(self._run)]))
        write_text(path, render(None, self._samples(), self._run.log.curves(), notes))

    def close(self) -> None:
        """Check the weights and whatever ran since the last step, then remove all hooks.

        The results stay readable, and calling it again does nothing.

        Raises:
            NonFiniteError: This last check found a fault, and `on_fault` calls for raising.
        """
        self._loop.close()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: object, error: BaseException | None = None, *_: object) -> None:
        if kind is None:
            self.close()
        self._detach(error)

    def _detach(self, error: BaseException | None = None) -> None:
        try:
            if error is not None:
                self._loop.examine(error, frames_of(error))
                self._loop.explain_crash(error)
        finally:
            self._loop.detach()

    def _samples(self) -> list[StepRanges]:
        """The ranges of the latest sampled steps, and what the running step has scanned so far."""
        recent, running = self._run.log.recent_samples(), self._run.scans.peek().ranges
        return [*recent, replace(running, step=self.step)] if running.outputs else recent


class Host:
    """The one way into a watch for a trainer that runs it, beyond what a user can do."""

    def __init__(self, watch: Watch) -> None:
        self._watch, self.loop = watch, watch._loop

    def start(self, step: int, *, adds_up_losses: bool = False, runs_closure: bool = False) -> None:
        """Save the trainer's step function with an incident, since no user can pass it to a replay.

        `adds_up_losses` says that it divides its losses for accumulation, and `runs_closure` that
        the optimizer's closure calls it.
        """
        self._watch.step = step
        self.loop.review.investigator.saves_step_functions = True
        self.loop.replays_closures = not runs_closure
        if adds_up_losses:
            self.loop.run.added_up.add(LossSource.STEP_FUNCTION)

    @property
    def skips_faults(self) -> bool:
        return self.loop.run.options.on_fault == "skip"

    @staticmethod
    def has_dropped_update(optimizer: Any) -> bool:
        """Whether any watch has dropped an update of this optimizer since this was last asked."""
        return take_dropped_mark(optimizer)

    def check_validation_loss(self, loss: Any) -> None:
        self.loop.reports.check_in_validation(loss)

    def until_closed(self, context: AbstractContextManager[Any]) -> None:
        self.loop.hooks.enter_context(context)

    def levels_and_counts(self) -> dict[str, float]:
        """The counts, and whichever of the last loss, gradient norm and learning rate were seen."""
        counts = {"faults": self._watch.faults, "alerts": len(self._watch.alerts)}
        return {**counts, **self.loop.run.log.levels()}

    def detach(self, error: BaseException | None = None) -> None:
        """Look for a non-finite value behind `error`, and remove the hooks with no last check."""
        self._watch._detach(error)
