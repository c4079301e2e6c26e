from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist

from pystate._common.distributed import has_group
from pystate.state._group import destroy_group
from pystate.state._setup import default_device, select_device
from pystate.state._splitting import share
from pystate.state._turns import Timeout, as_timedelta, going_first, wait_for_everyone
from pystate.state._types import DistributedType

Function = Callable[..., Any]


class ProcessControl:
    """What PartialState and AcceleratorState both offer."""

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
        return self.num_processes > 1

    @property
    def is_main_process(self) -> bool:
        return self.process_index == 0

    @property
    def is_local_main_process(self) -> bool:
        return self.local_process_index == 0

    @property
    def is_last_process(self) -> bool:
        return self.process_index == self.num_processes - 1

    @property
    def default_device(self) -> torch.device:
        """The kind of accelerator that this machine has, or the CPU."""
        return default_device()

    def set_device(self) -> None:
        """Make `device` the current one of its kind, as a new thread needs."""
        select_device(self.device)

    def split_between_processes(
        self, inputs: Any, apply_padding: bool = False
    ) -> AbstractContextManager[Any]:
        """Give each process its share of `inputs`; in rank order, the shares are the input.

        `apply_padding` makes all shares equally long by repeating the last item. The filler comes
        after all real items, so gathering and then truncating restores the input.
        """
        size = self.num_processes
        if size == 1:
            return nullcontext(inputs)
        device = self.device if apply_padding and self.device.type != "cpu" else None
        return nullcontext(share(inputs, self.process_index, size, apply_padding, device))

    def wait_for_everyone(self, timeout: Timeout = None) -> None:
        """Wait until every process has got here. `timeout` replaces the process group's."""
        limit = as_timedelta(timeout)
        if self._has_company("wait_for_everyone"):
            wait_for_everyone(limit)

    def main_process_first(self, timeout: Timeout = None) -> AbstractContextManager[None]:
        """Run the block on the main process, then on the others. If one fails in it, all raise."""
        return self._first("main_process_first", self.is_main_process, timeout)

    def local_main_process_first(self, timeout: Timeout = None) -> AbstractContextManager[None]:
        """As `main_process_first`, but the main process of every machine goes first."""
        return self._first("local_main_process_first", self.is_local_main_process, timeout)

    def on_main_process(self, function: Function | None = None) -> Function:
        """Decorate a function to run on the main process, and return None elsewhere."""
        return _only_if(self.is_main_process, function)

    def on_local_main_process(self, function: Function | None = None) -> Function:
        return _only_if(self.is_local_main_process, function)

    def on_last_process(self, function: Function | None = None) -> Function:
        return _only_if(self.is_last_process, function)

    def on_process(
        self, function: Function | None = None, process_index: int | None = None
    ) -> Function:
        """Decorate a function to run on that process only. A lone process always runs it."""
        here = self._is_chosen("process_index", process_index, self.process_index)
        return _only_if(here, function)

    def on_local_process(
        self, function: Function | None = None, local_process_index: int | None = None
    ) -> Function:
        here = self._is_chosen("local_process_index", local_process_index, self.local_process_index)
        return _only_if(here, function)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print once on each machine."""
        if self.is_local_main_process:
            print(*args, **kwargs)

    def destroy_process_group(self, group: dist.ProcessGroup | None = None) -> None:
        """Destroy a group, by default all. One that pystate created goes at exit by itself."""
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

    def _first(self, name: str, first: bool, timeout: Timeout) -> AbstractContextManager[None]:
        limit = as_timedelta(timeout)
        return going_first(name, first, limit) if self._has_company(name) else nullcontext()

    def _has_company(self, action: str) -> bool:
        if self.num_processes > 1 and not has_group():
            raise RuntimeError(
                f"{action} needs the process group, but it has been destroyed, or this is a child "
                f"process of rank {self.process_index}. Call it earlier, or in the rank itself."
            )
        return self.num_processes > 1

    def _is_chosen(self, argument: str, chosen: int | None, own: int) -> bool:
        if self.num_processes == 1:
            return True
        if chosen is None:
            raise TypeError(f"No process would run the function: pass {argument}=, by keyword.")
        return chosen == own


def _only_if(here: bool, function: Function | None) -> Function:
    if function is None:
        return partial(_only_if, here)
    return function if here else wraps(function)(lambda *args, **kwargs: None)


def missing_attribute(state: object, name: str, initialized: bool) -> AttributeError:
    kind = type(state).__name__
    if initialized:
        return AttributeError(f"{kind!r} object has no attribute {name!r}")
    return AttributeError(
        f"{kind} has no attribute {name!r}, because it is not initialised: {kind}._reset_state() "
        f"was called, or its first use failed. Call {kind}() again."
    )
