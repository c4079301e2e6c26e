"""Finds out where this process stands, from a thread other than those that train."""

import sys
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from types import FrameType

from pystate._common.epochs import epochs
from pystate._common.stack_dumps import StackLine, dump_file, stack_of_process
from pystate._common.text import describe_failure
from pystate._common.variables import variables_of
from pystate.monitor._hangs import places
from pystate.monitor._hangs.standing import BatchCounts, Standing, Worker


def fill_in_threads(own: Standing, threads: Collection[int], is_thorough: bool) -> None:
    """Only a thorough look takes every thread's stack, and signals a loader's worker."""
    frames = places.current_frames()
    trainer = next((x for x in threads if x in frames), threading.main_thread().ident or 0)
    stack = places.stack_of(frames.get(trainer))
    own.place, own.excuse = places.place_in(stack), places.excuse_in(stack)
    own.blocking_call = places.blocking_call_in(stack)
    own.is_in_backward = any(frame.function == "_engine_run_backward" for frame in stack)
    own.is_in_loader = any(places.is_loader(frame.file) for frame in stack)
    own.loading = loading()
    if not is_thorough:
        return
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for thread in dict.fromkeys([trainer, *frames]):
        if thread != threading.get_ident():
            own.stacks[names.get(thread) or str(thread)] = places.stack_of(frames.get(thread))
    own.exception = exception_handled_by(trainer)
    with suppress(AttributeError, LookupError):  # The batch may have just arrived.
        own.worker = _awaited_worker(frames.get(trainer))


def fill_in_time_left(own: Standing, timeout: float, unchanged: float) -> None:
    """gloo records no send or receive, and the recorder may be off."""
    if (awaited := own.awaited) is not None:
        own.seconds_left = awaited.deadline - time.time()
    elif own.blocking_call or (own.is_in_backward and not own.collectives):
        own.seconds_left = timeout - unchanged


def exception_handled_by(thread: int) -> str | None:
    handled = sys._current_exceptions().get(thread)
    error = handled[1] if isinstance(handled, tuple) else handled  # Python 3.12 has changed that.
    return describe_failure(error) if isinstance(error, Exception) else None


def loading() -> BatchCounts | None:
    if not (passes := epochs.of_training(0)):
        return None
    batches = [epoch.batches for epoch in passes]
    counts = BatchCounts(sum(batches), max(batches), any(epoch.has_ended for epoch in passes))
    if (latest := epochs.latest) is None or latest.dataset == passes[-1].dataset:
        return counts
    return counts._replace(in_validation=latest.batches, has_ended_validation=latest.has_ended)


def _awaited_worker(innermost: FrameType | None) -> Worker | None:
    for frame in places.frames_from(innermost):
        if frame.f_code.co_name == "_next_data" and places.is_loader(frame.f_code.co_filename):
            iterator = variables_of(frame)["self"]
            number = iterator._task_info[iterator._rcvd_idx][0]
            pid = iterator._workers[number].pid
            stack = _below_the_fork(stack_of_process(pid, dump_file()))
            return Worker(number, pid, stack, places.place_in(stack))
    return None


def _below_the_fork(stack: list[StackLine]) -> list[StackLine]:
    """A forked worker's stack goes on into the frames of the script that started it."""
    end = next((n + 1 for n, frame in enumerate(stack) if frame.function == "_worker_loop"), None)
    return stack[:end]
