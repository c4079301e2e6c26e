"""`DebugUnderflowOverflow`: logs a scan of each module call, and aborts on an inf or a NaN."""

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
from pystate.monitor._underflow.frames import COLUMNS, Frame, fault_lines, format_frame
from pystate.monitor._underflow.hooks import ModelHooks, ModuleHooks, Pattern

# The log is normally read when forward ends. After this many module calls it is read earlier.
MOST_UNREAD_CALLS = 16384

_DETECTED = (
    "DebugUnderflowOverflow: inf/nan detected, aborting as there is no point running further. "
    "Please scroll up above this traceback to see the activation values prior to this event."
)

# A logged call: the module's hooks, its class, the outline of its values, the number of tensors
# among them, and whether the call ends a batch.
Call = tuple[ModuleHooks, type, Any, int, bool]


class _HookThreadState(threading.local):
    """The unread calls of one thread. DataParallel runs each replica in a thread of its own."""

    def __init__(self) -> None:
        self.log = new_log(shards=True)
        self.unread: list[Call] = []
        self.outermost: ModuleHooks | None = None


class DebugUnderflowOverflow:
    """Check each module's weights, inputs and outputs, and abort at the first inf or NaN.

    This is a drop-in replacement for the class of that name in transformers. It records a *frame*
    for each module call, with the smallest and largest magnitude of each tensor. On an inf or a NaN
    it prints the latest frames, and the model's forward raises `ValueError`. It sees only forward;
    `pystate.watch` also covers backward and the optimizer.

    The hooks stay until `close()` or the end of a `with` block, even if you keep no reference.

    Args:
        model: The module to watch. Each of its forward calls is a batch, counted from 0.
        max_frames_to_save: How many of the latest frames the report shows. None keeps all.
        trace_batch_nums: The batches whose frames are all printed. An inf or a NaN in one of them
            aborts only in the next batch that is not traced. None traces no batch.
        abort_after_batch_num: Raise `ValueError` once this batch has finished. None sets no limit.
        ignore: The modules that never cause an abort, as one or more shell patterns or compiled
            regular expressions. They are matched against each module's qualified name and its
            class name. None ignores no module.

    Attributes:
        batch_number: The number of the current batch.
        total_calls: How many frames have been counted.
        detected_overflow: Whether an inf or a NaN has been found.

    Raises:
        TypeError: `model`, `trace_batch_nums` or `ignore` has the wrong type.
        ValueError: `max_frames_to_save` is negative.

    Example:
        >>> import torch
        >>> from pystate import DebugUnderflowOverflow
        >>> model = torch.nn.Sequential(torch.nn.ReLU())
        >>> with DebugUnderflowOverflow(model) as debugger:
        ...     output = model(torch.tensor([-2.0, 0.5]))
        >>> print(debugger.frames[-1])
                          Sequential
        5.00e-01 2.00e+00 input[0]
        0.00e+00 5.00e-01 output
        >>> debugger.detected_overflow
        False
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
        self._review_lock = threading.Lock()
        self._thread = _HookThreadState()
        self._model_hooks = ModelHooks(model, self, patterns)
        for pattern in self._model_hooks.unused_patterns():
            warnings.warn(
                f"DebugUnderflowOverflow: ignore={pattern!r} matches no module. Patterns are tried "
                "on the names of model.named_modules() and on class names, as in '*.softmax'.",
                stacklevel=2,
            )

    @property
    def module_names(self) -> dict[nn.Module, str]:
        """The qualified name of each hooked module."""
        return {module: hooks.name for module, hooks in self._model_hooks.by_module.items()}

    @property
    def frames(self) -> list[str]:
        """The saved frames as text, oldest first."""
        return [format_frame(frame) for frame in self._history]

    def reset_saved_frames(self) -> None:
        """Forget the saved frames."""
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
        self._model_hooks.detach()
        self._thread = _HookThreadState()

    def __enter__(self) -> "DebugUnderflowOverflow":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _module_entered(self, hooks: ModuleHooks, module: nn.Module) -> None:
        thread = self._thread
        if module is self.model:
            self._model_hooks.follow_changes()
            thread.outermost = hooks  # An interrupted forward may have left another module here.
        elif thread.outermost is None:
            thread.outermost = hooks

    def _module_left(
        self, hooks: ModuleHooks, module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None:
        thread = self._thread
        outermost = thread.outermost
        unread = thread.unread
        finished = outermost is hooks or outermost is None
        if finished:
            thread.outermost = None
        if output is None and sys.exc_info()[1] is not None:
            # The forward raised, perhaps because of a NaN. torch lets no hook replace the
            # exception, so the report is only printed.
            if finished:
                self._review(thread)
            return

        outline, count, has_nonfinite = thread.log.append_tree(
            (module._parameters, args, kwargs, output)
        )
        ends_batch = hooks is self._model_hooks.root and (
            module is self.model or getattr(module, "_is_replica", False)
        )
        unread.append((hooks, type(module), outline, count, ends_batch))
        # If reading needs no wait for a GPU, abort or print at this module, as transformers does.
        should_read = (
            finished
            or len(unread) >= MOST_UNREAD_CALLS
            or (
                (has_nonfinite or self._abort_due or self.batch_number in self.trace_batch_nums)
                and not thread.log.would_wait
            )
        )
        if should_read and (reason := self._review(thread)):
            raise ValueError(reason)

    def _review(self, thread: _HookThreadState) -> str | None:
        """Read the log and turn its calls into frames. Return the reason to abort, if any."""
        calls, thread.unread = thread.unread, []
        with self._review_lock:
            skippable = calls[: self._count_skippable(calls)]
            stop = sum(count for _, _, _, count, _ in skippable)
            results = thread.log.read(dispensable=stop)
            if stop and results[0] is None:  # None shows that every result was finite.
                calls = calls[len(skippable) :]
                suspicious = False
                self.total_calls += sum(call[0].path_count for call in skippable)
                self._batch_starts = False
            else:
                stop = 0
                suspicious = any(type(result) is Scan and not result.finite for result in results)
            for hooks, module_class, outline, count, ends_batch in calls:
                start, stop = stop, stop + count
                may_abort = suspicious and not hooks.ignored
                # transformers hooks a shared module once for each path, and so repeats its frame.
                for _ in range(hooks.path_count):
                    banner = self.batch_number if self._batch_starts else None
                    scans = results[start:stop]
                    frame = Frame(hooks.name, module_class.__name__, outline, scans, banner)
                    if reason := self._add_frame(frame, may_abort, ends_batch):
                        return reason
        return None

    def _count_skippable(self, calls: list[Call]) -> int:
        """How many leading calls need no frame if all is finite, as later frames displace them."""
        kept = self._history.maxlen
        limit = self.abort_after_batch_num
        if kept is None or self._abort_due or self.batch_number in self.trace_batch_nums:
            return 0
        if limit is not None and self.batch_number > limit:
            return 0
        in_this_batch = next((i for i, call in enumerate(calls) if call[-1]), len(calls))
        return max(0, in_this_batch - kept)

    def _add_frame(self, frame: Frame, may_abort: bool, ends_batch: bool) -> str | None:
        """Save or print one frame. Return the reason to abort, if any."""
        self.total_calls += 1
        if may_abort and (lines := fault_lines(frame)):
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
        if ends_batch:
            self.batch_number += 1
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
