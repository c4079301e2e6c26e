"""Blames a fault in the optimizer, by running its update again on scratch tensors.

The weights from before the step are gone, as copying them would slow every step. So the update runs
on those from after it, with NaN set to 0 and inf to the largest finite value. These are stand-ins,
so neither they nor what is computed from them is ever shown.
"""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from pystate._common.distributed import local
from pystate._common.lines import NO_LINE, Line, calling_line, own_calling_line
from pystate._common.model_index import ModelIndex
from pystate._common.nested import leaves, map_leaves, tensors_in
from pystate.kernels import scan
from pystate.monitor._blame import advice
from pystate.monitor._blame.diagnosis import describe_tensor
from pystate.monitor._blame.shadow import Origin, OriginKind, by_priority, nonfinite_values
from pystate.monitor._blame.tracer import BlameTracer
from pystate.monitor._replay.isolation import isolated
from pystate.monitor._replay.result import ReplayResult, describe_failure


@dataclass
class Update:
    """One parameter's share of an optimizer step, with the values that the step has left."""

    name: str
    weight: Tensor
    gradient: Tensor | None
    state: dict[str, Any]
    settings: dict[str, Any]
    caller: Line
    own_caller: Line = NO_LINE
    optimizer: str | None = None
    """Its class. Format 1 has none, and holds the stand-ins in the place of the measured values."""


def capture_update(optimizer: Optimizer, name: str, parameter: Tensor) -> Update | None:
    """None if another rank has made the update, or the optimizer no longer lists the parameter."""

    def copied(_: Any, value: Any) -> Any:
        return local(value).clone() if isinstance(value, Tensor) else value

    groups = [one for one in optimizer.param_groups if any(x is parameter for x in one["params"])]
    if not groups:
        return None
    return Update(
        name=name,
        weight=copied((), parameter),
        gradient=copied((), parameter.grad),
        state=map_leaves(copied, dict(optimizer.state.get(parameter, {}))),
        settings={
            key: value for key, value in groups[0].items() if key not in ("params", "param_names")
        },
        caller=calling_line(),
        own_caller=own_calling_line(),
        optimizer=f"{type(optimizer).__module__}.{type(optimizer).__qualname__}",
    )


def replay_update(model_index: ModelIndex, optimizer: Optimizer, update: Update) -> ReplayResult:
    mended = replace(update, weight=update.weight.nan_to_num())
    try:
        origin = _find_origin(model_index, optimizer, replace(mended, state=_mended(update.state)))
        # If finite values make nothing of the kind, then the state has brought it along.
        if origin is None and any(
            nonfinite_values(x) is not None for x in tensors_in(update.state)
        ):
            origin = _find_origin(model_index, optimizer, mended)
            origin = origin and _as_bad_state(origin)
    except Exception as error:
        return ReplayResult(failure=describe_failure(error))
    if origin is not None and origin.site is not None:
        _describe_as_measured(origin, update)
    return ReplayResult(origin, target="update")


def _mended(state: dict[str, Any]) -> Any:
    return map_leaves(lambda _, x: x.nan_to_num() if isinstance(x, Tensor) else x, state)


def _as_bad_state(origin: Origin) -> Origin | None:
    if origin.source is None or origin.origin_kind is not OriginKind.FAULT:
        return None
    return replace(origin, result=None, rows=None, advice=advice.BAD_STATE)


def _describe_as_measured(origin: Origin, update: Update) -> None:
    gradient = update.gradient
    settings = {key: update.settings.get(key) for key in ("lr", "eps", "weight_decay")}
    numbers = [f"{key} {x:.3g}" for key, x in settings.items() if isinstance(x, (int, float))]
    origin.operands = [] if gradient is None else [f"the gradient: {describe_tensor(gradient)}"]
    origin.operands += [", ".join(numbers)] if numbers else []
    tensors = update.weight, *tensors_in(update.state)
    damaged = next((one for one in tensors if nonfinite_values(one) is not None), None)
    origin.result = without_values(origin.result) if damaged is None else describe_tensor(damaged)
    if update.optimizer is not None and gradient is not None:
        origin.advice = advice.for_state(update.name, update.state, scan(gradient).max_finite)


def without_values(description: str | None) -> str | None:
    """Only the dtype and the shape of a tensor's description."""
    return description and "".join(description.partition("]")[:2])


def _find_origin(model_index: ModelIndex, optimizer: Optimizer, update: Update) -> Origin | None:
    blame = BlameTracer(model_index.names)
    weight = update.weight.clone().requires_grad_()
    weight.grad = None if update.gradient is None else update.gradient.clone()
    scratch = _scratch_optimizer(optimizer, weight, update)
    state = [
        (f"{path[0]} of {update.name}", x) for path, x in leaves(scratch.state.get(weight, {}))
    ]
    blame.origin_tracker.introduce(
        "batch", [(f"the gradient of {update.name}", weight.grad), *state]
    )
    blame.own_caller = update.own_caller
    with isolated(blame, model_index, (), may_step=scratch), blame:
        blame.call(update.caller, type(optimizer).step, scratch)
    results = [weight, *(leaf for _, leaf in leaves(scratch.state[weight]))]
    origins = [origin for tensor in results for origin in blame.origin_tracker.origins_of(tensor)]
    return min(origins, key=by_priority, default=None)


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
