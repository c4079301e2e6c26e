"""The properties and methods that `PartialState` and `AcceleratorState` share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist

from pystate._common.distributed import has_group
from pystate.state._barriers import Timeout, as_timedelta, ordered_block, wait_for_everyone
from pystate.state._group import destroy_group
from pystate.state._setup import default_device, select_device
from pystate.state._splitting import share
from pystate.state._types import DistributedType

Function = Callable[..., Any]


class ProcessControl:
    """Rank queries, barriers and work splitting, based on the attributes that a subclass sets."""

    backend: str | None
    debug: bool
    device: torch.device
    distributed_type: DistributedType
    fork_launched: bool
    local_process_index: int
    num_processes: int
    process_index: int

    @property
    def use_distributed(self) -> bool:
        """Whether there is more than one process."""
        return self.num_processes > 1

    @property
    def is_main_process(self) -> bool:
        """Whether this process is rank 0."""
        return self.process_index == 0

    @property
    def is_local_main_process(self) -> bool:
        """Whether this process is local rank 0, the main process of its machine."""
        return self.local_process_index == 0

    @property
    def is_last_process(self) -> bool:
        """Whether this process has the highest rank."""
        return self.process_index == self.num_processes - 1

    @property
    def default_device(self) -> torch.device:
        """This machine's type of accelerator as a device without an index, or else the CPU."""
        return default_device()

    def set_device(self) -> None:
        """Make `device` the calling thread's current device. A new thread needs this."""
        select_device(self.device)

    def split_between_processes(
        self, inputs: Any, apply_padding: bool = False
    ) -> AbstractContextManager[Any]:
        """Give each process one contiguous share of the inputs, in rank order.

        This does not communicate, so every process must pass the same inputs.

        Args:
            inputs: A sequence, a tensor, an array or a `datasets.Dataset`, or a mapping of these in
                which all values have the same length. It is not modified.
            apply_padding: Make all shares equally long by repeating the last item. The repeats come
                after all real items, so gathering and then truncating restores the input. Tensors
                are then also moved to `device`, if that is an accelerator.

        Returns:
            A context manager that yields this process's share. A single process gets `inputs`
            itself, unchecked.

        Raises:
            TypeError: A value cannot be split.
            ValueError: The values of a mapping differ in length.
        """
        size = self.num_processes
        if size == 1:
            return nullcontext(inputs)
        device = self.device if apply_padding and self.device.type != "cpu" else None
        return nullcontext(share(inputs, self.process_index, size, apply_padding, device))

    def wait_for_everyone(self, timeout: Timeout = None) -> None:
        """Wait until every process has reached this call.

        Inside a block such as `main_process_first`, this does nothing.

        Args:
            timeout: The longest wait, in seconds or as a timedelta, and the same on every rank. It
                may exceed the process group's timeout, which applies if this is None.

        Raises:
            TimeoutError: `timeout` has passed. The message names the ranks that are late.
            RuntimeError: There are several processes, but this one has no process group.
        """
        limit = as_timedelta(timeout)
        if self._has_other_ranks("wait_for_everyone"):
            wait_for_everyone(limit)

    def main_process_first(self, timeout: Timeout = None) -> AbstractContextManager[None]:
        """Run a `with` block on the main process first, and then on all the others.

        All ranks leave the block together. Collectives must not be called inside it.

        Args:
            timeout: The longest wait for other ranks, in seconds or as a timedelta, and the same on
                every rank. It may exceed the process group's timeout, which applies if this is
                None.

        Returns:
            A context manager.

        Raises:
            RuntimeError: The block raised on another rank. The message includes that rank's error.
            TimeoutError: `timeout` has passed. The message names the ranks that are late.
        """
        return self._ordered_block("main_process_first", self.is_main_process, timeout)

    def local_main_process_first(self, timeout: Timeout = None) -> AbstractContextManager[None]:
        """Run a `with` block on each machine's main process first, and then on all the others.

        `timeout` and the errors are the same as for `main_process_first`.
        """
        return self._ordered_block("local_main_process_first", self.is_local_main_process, timeout)

    def on_main_process(self, function: Function | None = None) -> Function:
        """Decorate `function` to run only on the main process, and to return None elsewhere."""
        return _only_if(self.is_main_process, function)

    def on_local_main_process(self, function: Function | None = None) -> Function:
        """Decorate `function` to run only on each machine's main process, else to return None."""
        return _only_if(self.is_local_main_process, function)

    def on_last_process(self, function: Function | None = None) -> Function:
        """Decorate `function` to run only on the highest rank, and to return None elsewhere."""
        return _only_if(self.is_last_process, function)

    def on_process(
        self, function: Function | None = None, process_index: int | None = None
    ) -> Function:
        """Decorate a function to run only on one rank, and to return None elsewhere.

        Args:
            function: The function. With None, a decorator is returned, as in
                `@state.on_process(process_index=2)`.
            process_index: The rank that runs it. A single process runs it whatever this is.

        Raises:
            TypeError: There are several processes, and `process_index` is None.
        """
        runs_here = self._is_chosen("process_index", process_index, self.process_index)
        return _only_if(runs_here, function)

    def on_local_process(
        self, function: Function | None = None, local_process_index: int | None = None
    ) -> Function:
        """Decorate a function to run only on one local rank, and to return None elsewhere.

        Args:
            function: The function. With None, a decorator is returned.
            local_process_index: The local rank that runs it on each machine. A single process runs
                it whatever this is.

        Raises:
            TypeError: There are several processes, and `local_process_index` is None.
        """
        runs_here = self._is_chosen(
            "local_process_index", local_process_index, self.local_process_index
        )
        return _only_if(runs_here, function)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Call the built-in `print` with `args` and `kwargs`, on each machine's main process."""
        if self.is_local_main_process:
            print(*args, **kwargs)

    def destroy_process_group(self, group: dist.ProcessGroup | None = None) -> None:
        """Destroy a process group. A group that pystate created is also destroyed at exit.

        Args:
            group: The group to destroy. None destroys all groups, unless `fork_launched` is set.
        """
        if group is not None or not self.fork_launched:
            destroy_group(group)

    def __repr__(self) -> str:
        if not hasattr(self, "process_index"):
            return f"{type(self).__name__} (not initialised)"
        backend = f"  Backend: {self.backend}" if self.backend else ""
        return (
            f"Distributed environment: {self.distributed_type}{backend}\n"
            f"Num processes: {self.num_processes}\n"
            f"Process index: {self.process_index}\n"
            f"Local process index: {self.local_process_index}\n"
            f"Device: {self.device}\n"
        )

    def _ordered_block(
        self, name: str, first: bool, timeout: Timeout
    ) -> AbstractContextManager[None]:
        limit = as_timedelta(timeout)
        return ordered_block(name, first, limit) if self._has_other_ranks(name) else nullcontext()

    def _has_other_ranks(self, action: str) -> bool:
        """Return whether there are other ranks, and raise if they cannot be reached."""
        if self.backend is None:  # This also holds for a rank that Lightning has started late.
            return False
        if self.num_processes > 1 and not has_group():
            raise RuntimeError(
                f"{action} needs the process group, but it has been destroyed, or this is a child "
                f"process of rank {self.process_index}. Call it earlier, or in the rank itself."
            )
        return self.num_processes > 1

    def _is_chosen(self, argument: str, chosen: int | None, actual: int) -> bool:
        if self.num_processes == 1:
            return True
        if chosen is None:
            raise TypeError(f"No process would run the function: pass {argument}=, by keyword.")
        return chosen == actual


def _only_if(runs_here: bool, function: Function | None) -> Function:
    if function is None:
        return partial(_only_if, runs_here)
    return function if runs_here else wraps(function)(lambda *args, **kwargs: None)


def missing_attribute(state: object, name: str, initialized: bool) -> AttributeError:
    """Build the AttributeError for a state, with an explanation if it is not initialised."""
    kind = type(state).__name__
    if initialized:
        return AttributeError(f"{kind!r} object has no attribute {name!r}")
    return AttributeError(
        f"{kind} has no attribute {name!r}, because it is not initialised: {kind}._reset_state() "
        f"was called, or its first use failed. Call {kind}() again."
    )
