"""Blames a fault in the optimizer, by running its update again on scratch tensors.

The weights from before the step are gone, as copying them would slow every step. So the update runs
on those from after it, with NaN set to 0 and inf to the largest finite value.
"""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from pystate._common.anatomy import Anatomy
from pystate._common.distributed import local
from pystate._common.nested import leaves, map_leaves
from pystate._common.tracing import Line
from pystate.monitor._blame.shadow import by_rank
from pystate.monitor._blame.tracer import Blame
from pystate.monitor._replay.isolation import isolated
from pystate.monitor._replay.step import Finding, describe_failure


@dataclass
class Update:
    """One parameter's share of an optimizer step."""

    name: str
    weight: Tensor
    gradient: Tensor | None
    state: dict[str, Any]
    settings: dict[str, Any]
    caller: Line


def capture_update(optimizer: Optimizer, name: str, parameter: Tensor, caller: Line) -> Update:
    def mended(_: Any, value: Any) -> Any:
        return local(value).nan_to_num() if isinstance(value, Tensor) else value

    group = next(g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
    return Update(
        name=name,
        weight=mended((), parameter),
        gradient=None if parameter.grad is None else local(parameter.grad).clone(),
        state=map_leaves(mended, dict(optimizer.state.get(parameter, {}))),
        settings={
            key: value for key, value in group.items() if key not in ("params", "param_names")
        },
        caller=caller,
    )


def replay_update(anatomy: Anatomy, optimizer: Optimizer, update: Update) -> Finding:
    blame = Blame(anatomy.names)
    weight = update.weight.clone().requires_grad_()
    weight.grad = None if update.gradient is None else update.gradient.clone()
    scratch = _scratch_optimizer(optimizer, weight, update)
    blame.ledger.introduce("batch", [(f"the gradient of {update.name}", weight.grad)])
    try:
        with isolated(blame, anatomy, (), may_step=scratch), blame:
            blame.call(update.caller, type(optimizer).step, scratch)
    except Exception as error:
        return Finding(failure=describe_failure(error))
    results = [weight, *(leaf for _, leaf in leaves(scratch.state[weight]))]
    origins = [origin for tensor in results for origin in blame.ledger.origins_of(tensor)]
    origin = min(origins, key=by_rank, default=None)
    return Finding(origin, target="update")


def _scratch_optimizer(optimizer: Optimizer, weight: Tensor, update: Update) -> Optimizer:
    scratch = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        # A scheduler puts a `step` there, and a GradScaler the other two.
        if name not in ("step", "grad_scale", "found_inf"):
            vars(scratch)[name] = OrderedDict() if name.endswith("_hooks") else value
    state = map_leaves(lambda _, x: x.clone() if isinstance(x, Tensor) else x, update.state)
    scratch.state = defaultdict(dict, {weight: state} if state else {})
    # One tensor at a time, so that the operation has the name that people know.
    single = {"foreach": False} if "foreach" in update.settings else {}
    scratch.param_groups = [{**update.settings, **single, "params": [weight]}]
    return scratch
