"""Decides where a watch meets the other ranks, and answers their polls for it."""

from functools import partial

from torch import Tensor

from pystate._common.distributed import CPU
from pystate._common.wrappers import unwrapped
from pystate.monitor._review import Review
from pystate.monitor._stacks.layout import StackLayout
from pystate.monitor._stacks.meeting import Meeting
from pystate.monitor._step.calls import StepOwner
from pystate.monitor._step.run import Run
from pystate.monitor._step.stopwatch import Stopwatch
from pystate.monitor._step.totals import numbers_after_backward, width_of_poll


class Attendance:
    """One watch's part in its `Meeting`."""

    def __init__(self, run: Run, review: Review, owner: StepOwner) -> None:
        self.layout: StackLayout | None = None
        """The layout that the meeting was arranged for."""
        self._optimizer_count = 0
        self.follow = review.follow
        self.report_blind_spot = partial(run.notices.report_blind_spot, "ranks")
        self._run, self._known, self._owner = run, review.known, owner

    def arrange(self) -> None:
        """Start the polls anew if the ranks, their stacks or the optimizers' count has changed."""
        run, options, optimizers = self._run, self._run.options, self._run.inventory.optimizers
        old, layout = self.layout, run.inventory.layout
        self.layout = layout
        count, self._optimizer_count = self._optimizer_count, len(optimizers)
        is_alike = old and (old.ranks, old.stack_names) == (layout.ranks, layout.stack_names)
        if is_alike and count == len(optimizers):
            return
        self.leave()
        if layout.ranks is None or not optimizers:
            return
        # Ranks that may drop an update must agree before it, and some stacks meet there anyway.
        is_at_update = (
            layout.has_explicit_group
            or options.on_fault == "skip"
            or options.stops_spikes
            or any(stack.meets_in_update for stack in layout.stacks)
            or any(watched.splits_state for watched in optimizers)
        )
        model = type(unwrapped(run.inventory.model_index.model)).__name__
        name = repr(
            (
                model,
                len(optimizers),
                options.on_fault,
                is_at_update and options.on_spike,
                options.max_skips,
            )
        )
        width = width_of_poll(len(optimizers), len(layout.ranks.members))
        run.meeting = Meeting(layout, self, name, width, is_at_update=is_at_update)
        if layout.stacks and options.times_ranks:
            run.stopwatch = Stopwatch(next(iter(run.inventory.gpus()), CPU), layout.ranks)

    def leave(self) -> None:
        if self._run.stopwatch is not None:
            self._run.stopwatch.close()
        meeting, self._run.meeting, self._run.stopwatch = self._run.meeting, None, None
        if meeting is not None:
            meeting.leave(self._run.inventory.optimizers)

    def numbers_after_backward(self) -> Tensor:
        return numbers_after_backward(self._run, self._owner.step, self._known.tolerances)
