"""An optimizer that stands for a script's own code, which updates the weights by hand."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from pystate._common import torch_internals
from pystate._common.distributed import local
from pystate._common.patches import patched
from pystate._common.tracing import is_replaying
from pystate.kernels._backend import checksums_by_key
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._stacks.optimizers import StepListener, WatchedOptimizer
from pystate.monitor._tape.boundaries import without_tape

WITHOUT_GRAD = (
    "The script changes its weights by hand, without a backward() that fills their .grad. So their "
    "gradients and updates are not checked. Give the loss to pystate.scan."
)


class UpdatesByHand(Optimizer):
    """Its step changes nothing. It comes after each backward, and so before the script's update."""

    def __init__(self, weights: Iterable[Tensor], steps_made: int) -> None:
        super().__init__(weights, {"step": steps_made})

    def step(self, closure: Any = None) -> Any:
        return None


class WatchedByHand(WatchedOptimizer):
    """Steps an `UpdatesByHand` for as long as it is hooked."""

    def hook(self, listener: StepListener) -> list[AbstractContextManager[Any]]:
        return [
            *super().hook(listener),
            patched("torch.autograd:_engine_run_backward", self._stepping),
        ]

    def _stepping(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        def run_and_step(*args: Any, **kwargs: Any) -> Any:
            result = run_backward(*args, **kwargs)
            is_live = torch_internals.current_graph_task_id() == -1 and not is_replaying()
            if is_live and kwargs.get("accumulate_grad") and self.has_any_gradient():
                with without_tape():
                    self.optimizer.step()
            return result

        return run_and_step


class Changes:
    """Tells whether weights keep changing, from their checksums at a few moments."""

    def __init__(self) -> None:
        self.count = 0
        """How many looks in a row have found a change."""
        self._checksums: dict[int, int] = {}

    def look(self, weights: list[Tensor]) -> bool:
        """Return whether they may be changing: they have, or this is the first look."""
        with unobserved():
            dense = {id(one): values for one in weights if has_storage(values := local(one))}
            now = checksums_by_key(dense)
        earlier, self._checksums = self._checksums, now
        has_changed = any(earlier.get(key, value) != value for key, value in now.items())
        self.count = self.count + 1 if has_changed else 0
        return has_changed or not earlier
