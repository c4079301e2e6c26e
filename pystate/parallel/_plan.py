"""The public face of a plan."""

import math
import os
from dataclasses import dataclass
from typing import TypeVar, cast

from torch import nn

from pystate.parallel._baselines import BaselineCost
from pystate.parallel._costs import Collective
from pystate.parallel._layouts import cuts
from pystate.parallel._record import PlanData, read_record, write_record
from pystate.parallel._report import describe, parameter_bytes

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True, repr=False)
class Plan:
    """How to cut one model across devices. Get one from `plan` or `Plan.load`, and print it."""

    _record: PlanData

    @property
    def devices(self) -> int:
        return math.prod(self._record.mesh)

    @property
    def seconds(self) -> float:
        """The modelled time of a forward and a backward pass."""
        return self._record.seconds

    @property
    def data_parallel_seconds(self) -> float:
        """The same, with only the batch cut."""
        return self._record.data_parallel_seconds

    @property
    def baselines(self) -> dict[str, BaselineCost]:
        """The modelled `seconds` and `memory_bytes` of "DDP" and "FSDP2"; none from format 1."""
        return dict(self._record.baselines)

    @property
    def parameter_cuts(self) -> dict[str, tuple[int, ...]]:
        """For each parameter, into how many parts each dimension is cut."""
        stored, mesh = self._record.parameters, self._record.mesh
        return {name: cuts(one.layout, len(one.shape), mesh) for name, one in stored.items()}

    @property
    def parameter_bytes(self) -> int:
        """What the parameters take on each device."""
        return parameter_bytes(self._record)

    @property
    def memory_bytes(self) -> int:
        """The modelled memory of each device, which is what `memory_limit` bounds."""
        return self._record.memory_bytes

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """Those of one step. Each has `phase`, `kind`, `devices`, `bytes` and `tensor`."""
        return self._record.collectives

    @property
    def unknown_operations(self) -> dict[str, int]:
        """The operations that the planner cannot cut, with how often each occurs."""
        return dict(self._record.unknown_operations)

    @property
    def exact(self) -> bool:
        """Whether no choice of candidates is cheaper under the cost model."""
        return self._record.exact

    def apply(self, model: M) -> M:
        """A copy of `model` that is cut as planned. Every rank calls this, and then the copy.

        The weights are rank 0's. Those of a meta model are NaN until a checkpoint is loaded.
        """
        from pystate.parallel._sharding import shard  # DTensor is slow to import

        return cast(M, shard(model, self._record))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON."""
        write_record(self._record, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        return cls(read_record(path))

    def __str__(self) -> str:
        return describe(self._record)

    def __repr__(self) -> str:
        return f"<Plan for {self._record.model} on {self.devices} devices>"
