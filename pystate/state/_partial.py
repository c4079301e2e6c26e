import inspect
import os
import threading
import warnings
from typing import TYPE_CHECKING, Any, ClassVar

import torch.distributed as dist

from pystate._common.distributed import has_group
from pystate.state._control import ProcessControl, missing_attribute
from pystate.state._environment import read_precision
from pystate.state._peer import accelerate_state
from pystate.state._setup import set_up
from pystate.state._turns import as_timedelta

first_use = threading.RLock()


class PartialState(ProcessControl):
    """This process's rank and device, and ways to divide work among the processes.

    All instances share one state, which the first sets up: it reads the launcher's variables and
    creates the process group, or adopts the one that exists.

    Args:
        cpu: Use the CPU even where there is an accelerator.
        kwargs: For `torch.distributed.init_process_group`, such as `backend` and `timeout`.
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
        return "process_index" in self.__dict__

    @property
    def mixed_precision(self) -> str:
        """That of AcceleratorState, or until there is one, of ACCELERATE_MIXED_PRECISION."""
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
        facts = {"backend": self.backend, "rank": self.process_index}
        facts["world_size"] = self.num_processes
        late = [
            f"{name}={value!r}"
            for name, value in options.items()
            if repr(value) != self._options.get(name) and value != facts.get(name)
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
            f"They disagree on the number of processes: pystate counts {self.num_processes} and "
            f"{other}, so they will divide work differently. {advice}",
            stacklevel=3,
        )


def _group_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    known = inspect.signature(dist.init_process_group).parameters if dist.is_available() else kwargs
    # A leading underscore marks what transformers passes to accelerate alone.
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
