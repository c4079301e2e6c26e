"""Maps the devices of a saved step to those of the model that replays it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pystate._common.distributed import CPU
from pystate._common.homes import home_of
from pystate._common.model_index import ModelIndex
from pystate._common.randomness import accelerators
from pystate._common.wrappers import input_device_of
from pystate._instrument.containers import Outline
from pystate._instrument.copies import copy_batch


def as_device(device: torch.device | str | int) -> torch.device:
    """torch reads a bare index only in a process that has a GPU."""
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def as_placed_by(callee: object, inputs: Any) -> Any:
    """Move CPU inputs as a parallel module would, since a saved call is replayed without it."""
    if (device := input_device_of(callee)) is None:
        return inputs

    def move(leaf: Any) -> Any:
        is_moved = isinstance(leaf, Tensor) and leaf.is_cpu and not home_of(leaf)
        return leaf.to(device) if is_moved else leaf

    return Outline(inputs, move).rebuild(lambda leaf: leaf)


def weights_by_device(model_index: ModelIndex) -> dict[str, str]:
    """The name of one weight on each of the model's devices."""
    first = {
        str(weight.device): name for name, weight in reversed(model_index.parameters().items())
    }
    return {device: model_index.plain_name(name) for device, name in first.items()}


class Relocation:
    """A device goes where its weights have gone. `saved` is the run's `weights_by_device`.

    So what lay on the CPU beside a GPU's model stays there, as a packed sequence's lengths must.
    """

    def __init__(self, saved: Mapping[str, str] | None, model_index: ModelIndex) -> None:
        now = {
            model_index.plain_name(name): weight.device
            for name, weight in model_index.parameters().items()
        }
        self.main = next(iter(accelerators(now.values())), CPU)
        """The device for a GPU that had no weight."""
        self.changed_types: set[tuple[str, str]] = set()
        """Each device type of the step that is replayed on another type, with that type."""
        # An incident that does not name its devices holds every tensor as if from the CPU.
        self._targets = {CPU: self.main} if saved is None else {}
        for name, weight in (saved or {}).items():
            old, new = torch.device(name), now.get(weight, self.main)
            self._targets[old] = new
            if old.type != new.type:
                self.changed_types.add((old.type, new.type))

    def describe_change(self) -> str | None:
        changes = [
            f"on {new}, but the step ran on {old}" for old, new in sorted(self.changed_types)
        ]
        return next(iter(changes), None)

    def device(self, saved: torch.device | str) -> torch.device:
        saved = torch.device(saved)
        target = self._targets.get(saved, saved if saved.type in ("cpu", "meta") else self.main)
        if saved.type not in ("cpu", "meta", target.type):
            self.changed_types.add((saved.type, target.type))
        return target

    def from_cpu(self, value: Any) -> Any:
        """Move the CPU tensors in a nested value. Reading the archive has placed the others."""
        target = self.device(CPU)

        def move(leaf: Any) -> Any:
            return copy_batch(leaf, target) if isinstance(leaf, Tensor) and leaf.is_cpu else leaf

        return Outline(value, move).rebuild(lambda leaf: leaf)

    def autocast(self, dtypes: Mapping[str, torch.dtype]) -> dict[str, torch.dtype]:
        """The autocast of each device type. If two types become one, the GPU's dtype wins."""
        kinds = sorted(dtypes, key=lambda kind: kind != "cpu")
        return {self.device(kind).type: dtypes[kind] for kind in kinds}

    def random(
        self, state: dict[str, Any], devices: Sequence[torch.device]
    ) -> tuple[dict[str, Any], list[torch.device]]:
        """The random state and its devices, without the generators that have no counterpart."""
        pairs = list(zip(accelerators(devices), state["devices"], strict=False))
        # Of several GPUs that become one, that with the weights comes last, and wins.
        pairs.sort(key=lambda pair: pair[0] in self._targets)
        targets = [(self._generator_device(old), old, own) for old, own in pairs]
        kept = {new: own for new, old, own in targets if new.type == old.type}
        return state | {"devices": [kept[new] for new in accelerators(kept)]}, list(kept)

    def _generator_device(self, saved: torch.device) -> torch.device:
        """DataParallel's other GPUs have no weights, but draw random numbers of their own."""
        is_spare = saved not in self._targets and saved not in self._targets.values()
        exists = saved.type == self.main.type == "cuda" and saved.index < torch.cuda.device_count()
        if is_spare and exists:
            return saved
        return self._targets.get(saved, self.main)
