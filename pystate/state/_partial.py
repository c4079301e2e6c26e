"""`PartialState`, the process's shared record of its rank and device."""

import inspect
import os
import threading
import warnings
from typing import TYPE_CHECKING, Any, ClassVar

import torch.distributed as dist

from pystate._common.distributed import has_group
from pystate.state._barriers import as_timedelta
from pystate.state._control import ProcessControl, missing_attribute
from pystate.state._environment import read_precision
from pystate.state._peer import accelerate_state
from pystate.state._setup import set_up

first_use = threading.RLock()  # This guards the setup and the reset of every shared state.


class PartialState(ProcessControl):
    """This process's rank and device, with helpers to divide work among the processes.

    All instances share one state, so later calls are cheap. The first call sets it up. It adopts an
    existing process group, or else reads the variables of torchrun, MPI or SLURM and creates one.
    Without a launcher, there is one process and no group. An option that comes too late to take
    effect is ignored with a warning.

    Args:
        cpu: Use the CPU even if there is an accelerator.
        **kwargs: Passed to `torch.distributed.init_process_group`, such as `backend` and `timeout`.
            The timeout may also be a number of seconds.

    Attributes:
        process_index: This process's rank.
        local_process_index: Its rank among the processes on this machine.
        num_processes: The world size.
        device: The device that this process should use.
        backend: The process group's backend, such as "nccl" or "gloo"; None without a group.
        distributed_type: The kind of setup, as a `DistributedType`.
        debug: Whether ACCELERATE_DEBUG_MODE is on.
        fork_launched: Whether FORK_LAUNCHED is on, as under accelerate's notebook launcher.

    Raises:
        ValueError: The launcher's variables are malformed, or contradict each other.
        TimeoutError: Some ranks did not start in time.
        RuntimeError: This process could not connect to the others.

    Example:
        >>> from pystate import PartialState
        >>> state = PartialState()
        >>> state.process_index, state.num_processes
        (0, 1)
        >>> with state.split_between_processes(["a", "b", "c"]) as prompts:
        ...     print(prompts)  # Under torchrun, each rank gets a part.
        ['a', 'b', 'c']
    """

    _shared_state: ClassVar[dict[str, Any]] = {}
    _options: dict[str, str]

    def __init__(self, cpu: bool = False, **kwargs: Any) -> None:
        self.__dict__ = state = self._shared_state
        options = _group_options(kwargs) if kwargs else kwargs
        if "process_index" not in state:
            with first_use:
                if "process_index" not in state:
                    state.update(set_up(cpu, options))
        if cpu or options:
            self._warn_of_late_options(cpu, options)
        self._warn_of_disagreement()

    @property
    def initialized(self) -> bool:
        """Whether the shared state has been set up."""
        return "process_index" in self.__dict__

    @property
    def mixed_precision(self) -> str:
        """The run's mixed precision: "no", "fp16", "bf16" or "fp8".

        It comes from `AcceleratorState`, or until there is one, from ACCELERATE_MIXED_PRECISION.
        """
        if not self.initialized:
            raise missing_attribute(self, "mixed_precision", False)
        if peer := accelerate_state("AcceleratorState"):
            return str(peer.mixed_precision)
        return self.__dict__.get("_mixed_precision") or read_precision(os.environ)

    @staticmethod
    def _reset_state() -> None:
        """Forget the state, for tests. The process group stays, and is adopted next time."""
        with first_use:
            PartialState._shared_state.clear()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise missing_attribute(self, name, self.initialized)

    def _warn_of_late_options(self, cpu: bool, options: dict[str, Any]) -> None:
        in_effect = {
            "backend": self.backend,
            "rank": self.process_index,
            "world_size": self.num_processes,
        }
        late = [
            f"{name}={value!r}"
            for name, value in options.items()
            if repr(value) != self._options.get(name) and value != in_effect.get(name)
        ]
        if cpu and self.device.type != "cpu":
            late.append("cpu=True")
        if late:
            warnings.warn(
                f"{', '.join(late)} came too late and is ignored: the state or its process group "
                "exists already. Pass it where that is first made. A single wait can have its own "
                "limit, as in wait_for_everyone(timeout=...).",
                stacklevel=3,
            )

    def _warn_of_disagreement(self) -> None:
        """Warn once if accelerate or torch.distributed counts another number of processes."""
        if "_warned" in self.__dict__:
            return
        peer = accelerate_state("PartialState")
        if peer and peer.num_processes != self.num_processes:
            other = f"accelerate counts {peer.num_processes}"
            advice = "On CPUs, accelerate sees several only with Accelerator(cpu=True)."
        elif self.backend is None and has_group() and dist.get_world_size() > 1:
            other = f"torch.distributed counts {dist.get_world_size()}"
            advice = "Call init_process_group before the first PartialState()."
        else:
            return
        self._warned = True
        warnings.warn(
            f"Two libraries disagree on the number of processes: "
            f"pystate counts {self.num_processes} and {other}, so they will divide work "
            f"differently. {advice}",
            stacklevel=3,
        )


def _group_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Keep the options that `init_process_group` takes, and warn about the others."""
    known = inspect.signature(dist.init_process_group).parameters if dist.is_available() else kwargs
    # transformers passes options with a leading underscore, which only accelerate reads.
    if unknown := [name for name in kwargs if name not in known and not name.startswith("_")]:
        warnings.warn(
            f"{', '.join(unknown)} is ignored: the options are cpu and those of "
            "torch.distributed.init_process_group, such as backend and timeout.",
            stacklevel=3,
        )
    options = {name: value for name, value in kwargs.items() if name in known and value is not None}
    if "timeout" in options:
        options["timeout"] = as_timedelta(options["timeout"])
    return options
