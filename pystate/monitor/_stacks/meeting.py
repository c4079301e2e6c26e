"""The one all-reduce that watching adds to a step, and the rules for when ranks may wait.

The all-reduce is called a poll. By default it comes at the end of a backward pass that the ranks
have made together anyway, and only once a roll call has shown that all of them watch. Any other
collective needs `convene`, which finds out through the store whether all ranks are there.
"""

import atexit
import weakref
from contextlib import ExitStack
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pystate._common.distributed import has_group, yield_to_gloo_at_exit
from pystate._instrument.intercept import Interception, never_compiled, passes_to_the_compiler
from pystate.kernels._unwrap import unobserved
from pystate.monitor._records.measures import Request
from pystate.monitor._records.outputs import EndOfBackward
from pystate.monitor._stacks.board import Board
from pystate.monitor._stacks.ddp import answering_polls
from pystate.monitor._stacks.layout import StackLayout
from pystate.monitor._stacks.optimizers import WatchedOptimizer

_MAX_RANKS = 2.0**20
# Before an update, a rank that has closed waits this many seconds for the others to close too.
_CLOSING_PATIENCE = 2
_NOT_ALL = (
    "Not every rank that trains this model {}. So the others are not stopped with this one, and "
    "the loss, the rows and any culprit are this rank's own. To change that, watch on every rank "
    "from the same step on, with the same options."
)


_meetings: "weakref.WeakSet[Meeting]" = weakref.WeakSet()


@atexit.register
def _end_all_polls() -> None:
    """Their hooks would keep the process group alive, whose store then leaves its file behind."""
    for meeting in list(_meetings):
        meeting.end_polls()


def ballot_of(request: Request) -> float:
    """The number that a rank sends, scaled so that the sum reveals the highest request.

    It is negative so that a rank that waits in `Join` can tell a poll from Join's own count.
    """
    return -(_MAX_RANKS ** int(request))


def request_of(total: float) -> Request:
    return max(one for one in Request if one is Request.NONE or total <= 0.99 * ballot_of(one))


class Attendee(Protocol):
    """The watch that a meeting polls."""

    def numbers_after_backward(self) -> Tensor:
        """This rank's numbers, on the ranks' device. The first is a ballot."""

    def follow(self, request: Request) -> None:
        """Act on the other ranks' poll, on a rank that is out of inputs under `Join`."""

    def report_blind_spot(self, blind_spot: str) -> None: ...


class Meeting:
    """The polls of one model's ranks. It may outlive its watch by one poll, to announce that.

    `name` and `width`, which is the count of numbers in a poll, are equal on ranks that can meet.
    """

    def __init__(
        self,
        layout: StackLayout,
        attendee: Attendee,
        name: str,
        width: int,
        *,
        is_at_update: bool,
    ) -> None:
        assert layout.ranks is not None
        self.ranks = layout.ranks
        self.is_at_update = is_at_update
        """Whether the ranks meet before each update instead, which all of them must then reach."""
        self.is_on: bool | None = layout.has_explicit_group or None
        """Whether all ranks watch. It is None until the roll call."""
        self.board = Board(self.ranks, name)
        self.sums: Tensor | None = None
        """The latest poll's sums, until the next step begins. They may still be on their way."""
        self.own_request = Request.NONE
        """The least that this rank requests in its next poll."""
        self.must_stop = False
        self._layout, self._name, self._width = layout, name, width
        self._attendee: Attendee | None = attendee
        self._world = dist.group.WORLD
        self._has_signed = self._is_joining = False
        self._unread: Tensor | None = None
        self.polls = self._updates = 0
        self._signed_off_at: int | None = None
        self._callees: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._end = EndOfBackward(self.after_backward)
        self._hooks, self._join_patch = ExitStack(), ExitStack()
        _meetings.add(self)
        yield_to_gloo_at_exit()
        self._join_patch.enter_context(answering_polls(layout.stacks, self, self._answer))
        self._follows_every_call = bool(layout.stacks)
        for stack in () if layout.shards_weights else layout.stacks:
            if (hooks := stack.report_synchronised_passes(self)) is not None:
                self._follows_every_call = False
                self._hooks.enter_context(hooks)

    def after_call(self, module: nn.Module, output: Any) -> None:
        """Call this after each outermost call that has a graph."""
        if self._follows_every_call and self.is_on is not False:
            self._callees.add(module)
            self.after_forward()
            if not self.is_at_update:
                self._end.await_outputs(output)

    def after_forward(self) -> None:
        """Sign the roll. Every signature is then there by the time that backward has ended."""
        if self.is_on is None and not self._has_signed:
            self._has_signed = True
            self.board = Board(self.ranks, self._name)
            self.board.sign("roll")

    @never_compiled
    def after_backward(self) -> None:
        if not (self.is_at_update or self._layout.holds_gradients_back) and self.is_due():
            numbers = None
            try:
                if self._attendee is not None:
                    with unobserved():
                        numbers = self._attendee.numbers_after_backward()
            finally:  # The other ranks are waiting.
                self.poll(numbers)

    def is_due(self) -> bool:
        """Whether the other ranks expect a poll. Call this only where the ranks meet."""
        if not (has_group() and dist.group.WORLD is self._world):
            self.end_polls()
        elif self.is_on is None and not self._has_signed:
            self.after_forward()
        elif self.is_on is None:
            self.is_on = self._have_all_signed("roll", patience=0)
            if not self.is_on:
                self.end_polls(_NOT_ALL.format("is watched"))
        elif self._unread is not None:  # No update has followed the last poll.
            with unobserved():
                self.note(request_of(self._unread[0].item()))
        if self.is_on and self._attendee is None:
            patience = _CLOSING_PATIENCE if self.is_at_update else 0
            if self._have_all_signed(f"closed/{self.polls}", patience):
                self.end_polls()
        return bool(self.is_on)

    def poll(self, numbers: Tensor | None) -> None:
        """Queue the all-reduce of `numbers`. None announces that this rank takes no more part."""
        is_last = numbers is None
        self._is_joining = self._layout.may_join
        with unobserved(), torch.inference_mode(False):  # gloo cannot write to inference tensors.
            if numbers is None:
                numbers = torch.zeros(self._width, dtype=torch.float64, device=self.ranks.device)
                numbers[0] = ballot_of(Request.CLOSING)
            # A rank that has joined waits in an all-reduce of a single float32.
            numbers = numbers[:1].float() if self._is_joining else numbers.clone()
            self.sums = self._unread = self.ranks.reduce(numbers)
        self.polls, self._updates = self.polls + 1, 0
        if is_last:
            self.end_polls()

    def poll_at_once(self, own: Request) -> Request:
        """A further poll under `Join`, where the ranks meet before the update."""
        self.poll(torch.tensor([ballot_of(own)], device=self.ranks.device))
        assert self.sums is not None
        self.note(request := request_of(self.sums.item()))
        return request

    def note(self, request: Request) -> None:
        """Take note of the latest poll's result, before an update or in place of one."""
        self._unread = None
        self._updates += 1
        self.must_stop |= request is Request.STOP
        if request >= Request.CLOSING:
            self.end_polls(None if self.must_stop else _NOT_ALL.format("is still watched"))

    def convene(self, topic: str, patience: float) -> bool:
        """Whether all ranks come here within `patience` seconds, so that collectives are safe."""
        if self.is_on:
            self.board.sign(self._topic_now(topic))
        return bool(self.is_on) and self.board.have_all_signed(self._topic_now(topic), patience)

    def dismiss(self, topic: str) -> None:
        """Spare the ranks that convene the wait for this one."""
        self.board.post(self._topic_now(topic), False)

    def leave(self, optimizers: list[WatchedOptimizer]) -> None:
        """Close. If the others may expect another poll, enough stays to announce it there."""
        self._attendee = None
        if not (self.is_on or (self.is_on is None and self._has_signed)):
            return self.end_polls()
        if self._sign_off():
            return
        if not self._is_joining:
            self._join_patch.close()
        if self.is_at_update:
            for watched in optimizers:
                watched.hook_before_update(lambda: self.poll(None) if self.is_due() else None)
            return
        interception = Interception(self._after_closing)
        for module in self._callees:
            interception.add(module)
            self._hooks.callback(interception.remove, module)

    @passes_to_the_compiler
    def _after_closing(self, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        self._end.await_outputs(output)
        return output

    def _sign_off(self) -> bool:
        """Tell the ranks that close too that they need no last poll. Return whether that is all."""
        if self._signed_off_at != self.polls:
            self._signed_off_at = self.polls
            self.board.sign(f"closed/{self.polls}")
        have_all_closed = self.board.read(f"closed/{self.polls}")
        if have_all_closed is False and self.is_on:
            self.poll(None)  # One has given up waiting, and is in that poll.
        elif have_all_closed:
            self.end_polls()
        return self.is_on is False

    def _have_all_signed(self, topic: str, patience: float) -> bool:
        if self.ranks.device.type != "cpu":  # The host may be ahead of the other ranks.
            torch.accelerator.synchronize(self.ranks.device)
        return self.board.have_all_signed(topic, patience)

    def _topic_now(self, topic: str) -> str:
        return f"{topic}/{self.polls}/{self._updates}"

    def _answer(self, total: float) -> None:
        self._is_joining = bool(total)
        if total:
            self.polls, self._updates = self.polls + 1, 0
            self.note(request := request_of(total))
            if self._attendee is not None:
                self._attendee.follow(request)
            elif request is not Request.NONE:
                self.dismiss("step")
        elif self._attendee is None:
            self._sign_off()
            self._join_patch.close()

    def end_polls(self, blind_spot: str | None = None) -> None:
        self.is_on = False
        self._hooks.close()
        self._join_patch.close()
        if blind_spot and self._attendee is not None:
            self._attendee.report_blind_spot(blind_spot)
