import re
import sys
import threading
import warnings
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from pystate._common.checks import check_model
from pystate.kernels import Scan
from pystate.kernels._backend import new_log
from pystate.monitor._underflow.frames import COLUMNS, Frame, complaints, format_frame
from pystate.monitor._underflow.hooks import ModelHooks, ModuleHooks, Pattern

# A forward that makes more module calls than this reads its log on the way.
MOST_UNREAD_CALLS = 16384

_DETECTED = (
    "DebugUnderflowOverflow: inf/nan detected, aborting as there is no point running further. "
    "Please scroll up above this traceback to see the activation values prior to this event."
)

# Where it was, the module's class, the outline of its values, how many tensors are among them, and
# whether it ends a batch.
Call = tuple[ModuleHooks, type, Any, int, bool]


class _HookThreadState(threading.local):
    """One thread's forward so far. DataParallel runs each replica in a thread of its own."""

    def __init__(self) -> None:
        self.log = new_log(shards=True)
        self.unread: list[Call] = []
        self.outermost: ModuleHooks | None = None


class DebugUnderflowOverflow:
    """Watches each module's weights, inputs and outputs, and aborts at the first inf or NaN.

    A drop-in for the class of that name in transformers. It stays attached, whether or not the
    caller keeps it, until `close()` or the end of a `with` block.

    Args:
        model: The module to watch. Each of its forward calls is a batch, counted from 0.
        max_frames_to_save: How many module calls the report goes back.
        trace_batch_nums: Batches whose every frame is printed. None of them is aborted.
        abort_after_batch_num: Raise ValueError once this batch has finished.
        ignore: Modules that never cause an abort: shell patterns or compiled regular expressions,
            tried on each module's qualified name and on its class name.
    """

    def __init__(
        self,
        model: nn.Module,
        max_frames_to_save: int | None = 21,
        trace_batch_nums: Collection[int] | None = None,
        abort_after_batch_num: int | None = None,
        *,
        ignore: Iterable[Pattern] | Pattern | None = None,
    ) -> None:
        patterns = [ignore] if isinstance(ignore, (str, re.Pattern)) else list(ignore or ())
        _check_arguments(model, max_frames_to_save, trace_batch_nums, patterns)
        self.model = model
        self.trace_batch_nums = [] if trace_batch_nums is None else trace_batch_nums
        self.abort_after_batch_num = abort_after_batch_num
        self.batch_number = 0
        self.total_calls = 0
        self.detected_overflow = False

        self._history: deque[Frame] = deque(maxlen=max_frames_to_save)
        self._batch_starts = True
        self._abort_due = False
        self._reviewing = threading.Lock()
        self._thread = _HookThreadState()
        self._sites = ModelHooks(model, self, patterns)
        for pattern in self._sites.unused_patterns():
            warnings.warn(
                f"DebugUnderflowOverflow: ignore={pattern!r} matches no module. Patterns are tried "
                "on the names of model.named_modules() and on class names, as in '*.softmax'.",
                stacklevel=2,
            )

    @property
    def module_names(self) -> dict[nn.Module, str]:
        return {module: site.name for module, site in self._sites.by_module.items()}

    @property
    def frames(self) -> list[str]:
        """The saved frames as text, oldest first."""
        return [format_frame(frame) for frame in self._history]

    def reset_saved_frames(self) -> None:
        self._history.clear()

    def dump_saved_frames(self) -> None:
        """Print the saved frames as a report, and forget them."""
        print(f"\nDetected inf/nan during batch_number={self.batch_number}")
        print(f"Last {len(self._history)} forward frames:")
        print(COLUMNS)
        print("\n".join(self.frames))
        print("\n\n")
        self._history.clear()

    def close(self) -> None:
        """Remove the hooks."""
        self._sites.detach()
        self._thread = _HookThreadState()

    def __enter__(self) -> "DebugUnderflowOverflow":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _module_entered(self, site: ModuleHooks, module: nn.Module) -> None:
        thread = self._thread
        if module is self.model:
            self._sites.follow_changes()
            thread.outermost = site  # whatever an interrupted forward has left there
        elif thread.outermost is None:
            thread.outermost = site

    def _module_left(
        self, site: ModuleHooks, module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None:
        thread = self._thread
        outermost, unread = thread.outermost, thread.unread
        finished = outermost is site or outermost is None
        if finished:
            thread.outermost = None
        if output is None and sys.exc_info()[1] is not None:
            # The forward raised. A NaN may be why, so print the report; torch lets no hook
            # replace the exception.
            if finished:
                self._review(thread)
            return

        outline, count, bad = thread.log.append_tree((module._parameters, args, kwargs, output))
        ends_batch = site is self._sites.root and (
            module is self.model or getattr(module, "_is_replica", False)
        )
        unread.append((site, type(module), outline, count, ends_batch))
        if (
            finished
            or len(unread) >= MOST_UNREAD_CALLS
            # Where reading is free, stop or print in the very module, as the original does.
            or (
                (bad or self._abort_due or self.batch_number in self.trace_batch_nums)
                and not thread.log.would_wait
            )
        ) and (reason := self._review(thread)):
            raise ValueError(reason)

    def _review(self, thread: _HookThreadState) -> str | None:
        """Read the log and go through its calls in order, up to one that gives reason to abort."""
        calls, thread.unread = thread.unread, []
        with self._reviewing:
            unseen = calls[: self._count_unseen(calls)]
            stop = sum(count for _, _, _, count, _ in unseen)
            results = thread.log.read(dispensable=stop)
            if stop and results[0] is None:
                calls, suspicious = calls[len(unseen) :], False
                self.total_calls += sum(call[0].routes for call in unseen)
                self._batch_starts = False
            else:
                stop = 0
                suspicious = any(type(result) is Scan and not result.finite for result in results)
            for site, kind, outline, count, ends_batch in calls:
                start, stop = stop, stop + count
                # transformers hooks a shared module once for each route, and so repeats its frame.
                for _ in range(site.routes):
                    banner = self.batch_number if self._batch_starts else None
                    frame = Frame(site.name, kind.__name__, outline, results[start:stop], banner)
                    if reason := self._accept(frame, suspicious and not site.ignored, ends_batch):
                        return reason
        return None

    def _count_unseen(self, calls: list[Call]) -> int:
        """How many of the first would, if all are healthy, only pass through the history."""
        kept, limit = self._history.maxlen, self.abort_after_batch_num
        if kept is None or self._abort_due or self.batch_number in self.trace_batch_nums:
            return 0
        if limit is not None and self.batch_number > limit:
            return 0
        in_this_batch = next((i for i, call in enumerate(calls) if call[-1]), len(calls))
        return max(0, in_this_batch - kept)

    def _accept(self, frame: Frame, suspicious: bool, ends_batch: bool) -> str | None:
        self.total_calls += 1
        if suspicious and (lines := complaints(frame)):
            print(*lines, sep="\n")
            self.detected_overflow = self._abort_due = True

        reason = None
        if self.batch_number in self.trace_batch_nums:
            self._history.clear()
            print(format_frame(frame))
        else:
            self._history.append(frame)
            if self._abort_due:
                self._abort_due = False
                self.dump_saved_frames()
                reason = _DETECTED

        self._batch_starts = ends_batch
        self.batch_number += ends_batch
        limit = self.abort_after_batch_num
        if reason is None and limit is not None and self.batch_number > limit:
            return (
                f"DebugUnderflowOverflow: aborting after {self.batch_number} batches due to"
                f" `abort_after_batch_num={limit}` arg"
            )
        return reason


def _check_arguments(
    model: object, max_frames: int | None, batches: object, patterns: list[Pattern]
) -> None:
    check_model(model, "DebugUnderflowOverflow")
    if max_frames is not None and max_frames < 0:
        raise ValueError(
            f"DebugUnderflowOverflow: max_frames_to_save is {max_frames}; use 0 or more."
        )
    if batches is not None and (isinstance(batches, str) or not hasattr(batches, "__contains__")):
        raise TypeError(
            f"DebugUnderflowOverflow: trace_batch_nums is {batches!r}; use a list such as [1, 3]."
        )
    for pattern in patterns:
        if not isinstance(pattern, (str, re.Pattern)):
            raise TypeError(
                f"DebugUnderflowOverflow: ignore holds a {type(pattern).__name__}; "
                "use names or patterns such as '*.softmax'."
            )
