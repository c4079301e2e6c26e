"""`Plan`: the result of the planner, which users inspect, save and apply."""

import math
import os
from dataclasses import dataclass
from typing import TypeVar, cast

from torch import nn

from pystate.parallel._baselines import BaselineCost
from pystate.parallel._costs import Collective
from pystate.parallel._layouts import shard_counts
from pystate.parallel._plan_data import PlanData, read_plan, write_plan
from pystate.parallel._report import describe, parameter_bytes

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True, repr=False)
class Plan:
    """How to shard one model across devices. Get one from `plan` or `Plan.load`.

    `print(plan)` shows each parameter's shard counts, the collectives, and the time and memory
    beside those of DDP and FSDP2. All times and memory figures are modelled, not measured.
    `apply` returns the sharded model.
    """

    _record: PlanData

    @property
    def devices(self) -> int:
        """The number of devices, which is the world size that `apply` needs."""
        return math.prod(self._record.mesh)

    @property
    def seconds(self) -> float:
        """The modelled time of a step.

        A step is a forward and a backward pass, or only a forward pass if the plan was made under
        `torch.no_grad()`. The optimizer's time is not included.
        """
        return self._record.seconds

    @property
    def data_parallel_seconds(self) -> float:
        """The modelled time of a step if only the batch is sharded, with no overlap."""
        return self._record.data_parallel_seconds

    @property
    def baselines(self) -> dict[str, BaselineCost]:
        """The modelled costs of "DDP" and "FSDP2", each with `seconds` and `memory_bytes`.

        It is empty for a plan that was loaded from a file of format version 1.
        """
        return dict(self._record.baselines)

    @property
    def parameter_cuts(self) -> dict[str, tuple[int, ...]]:
        """The shard count of each dimension, for each parameter by name.

        `(8, 1)` is a matrix whose rows are split into 8 shards, and `(1, 1)` is a replicated one.
        """
        return {
            name: shard_counts(parameter.layout, len(parameter.shape), self._record.mesh)
            for name, parameter in self._record.parameters.items()
        }

    @property
    def parameter_bytes(self) -> int:
        """The size of the parameters on each device, without gradients or optimizer state."""
        return parameter_bytes(self._record)

    @property
    def memory_bytes(self) -> int:
        """The modelled memory of each device, which is what `memory_limit` bounds."""
        return self._record.memory_bytes

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """The collectives of one step, with those of the forward pass first.

        Each is a named tuple of `phase` ("forward" or "backward"), `kind` (such as "all_gather"),
        `devices` (the size of its group), `bytes` (on one device) and `tensor` (a name).
        """
        return self._record.collectives

    @property
    def unknown_operations(self) -> dict[str, int]:
        """How often each operation occurs that the planner cannot shard. These run replicated."""
        return dict(self._record.unknown_operations)

    @property
    def exact(self) -> bool:
        """Whether the search has proved that no candidate plan is faster under the cost model.

        It is False if `enable_algo_approxi` dropped a candidate, if `memory_limit` ruled out the
        fastest plan, or if the graph was too densely connected for an exact search.
        """
        return self._record.exact

    def apply(self, model: M) -> M:
        """Return a copy of `model` that is sharded as planned.

        Every rank must call this, and must then call the copy with the same full batch. The copy
        returns full, ordinary tensors. Under a launcher such as torchrun, this starts the process
        group if there is none. The copy drops activation checkpointing, with a warning.

        Args:
            model: A model with the planned parameter names and shapes. It is not changed. It may
                be on the meta device; the copy's weights are then NaN until a checkpoint is loaded.

        Returns:
            A model of the same class. Its parameters are DTensors with rank 0's values, and its
            buffers are replicated. `unshard` turns it back into a plain model.

        Raises:
            TypeError: `model` is not a module.
            ValueError: The model is already sharded or does not match the plan, or the ranks have
                different plans or different tensors on the meta device.
            RuntimeError: There is no process group, or its size is not `devices`.
        """
        from pystate.parallel._sharding import shard  # DTensor is slow to import

        return cast(M, shard(model, self._record))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan to the file `path` as JSON, for `Plan.load`."""
        write_plan(self._record, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read a plan that `save` has written.

        Args:
            path: The JSON file.

        Raises:
            OSError: The file cannot be read.
            ValueError: The file is damaged, or a newer version of pystate wrote it.
        """
        return cls(read_plan(path))

    def __str__(self) -> str:
        return describe(self._record)

    def __repr__(self) -> str:
        return f"<Plan for {self._record.model} on {self.devices} devices>"
