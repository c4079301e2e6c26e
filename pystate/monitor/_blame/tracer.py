"""Follows non-finite values from the operation that made them to wherever they end up."""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.nested import tensors_in
from pystate._common.tracing import OpLocation, Tracer, named_arguments
from pystate.kernels._unwrap import plain_torch
from pystate.monitor._blame import diagnosis
from pystate.monitor._blame.attribution import Attribution
from pystate.monitor._blame.origins import WEIGHT_ROLES, OriginTracker
from pystate.monitor._blame.rerun import RepeatableOp
from pystate.monitor._blame.shadow import (
    Origin,
    OriginKind,
    by_priority,
    nonfinite_values,
    values_of,
)


class CollectiveReached(BaseException):
    """Ends a replay that the other ranks do not follow. `except Exception` must not catch it."""


class BlameTracer(Tracer):
    """`before_collective` gets the name of each, and may end the replay."""

    is_replay = True

    def __init__(
        self, names: Mapping[nn.Module, str], before_collective: Callable[[str], None] | None = None
    ) -> None:
        super().__init__(names)
        self._before_collective = before_collective
        self.saw_backward = False
        self.origin_tracker = OriginTracker()
        self.other_modules: list[nn.Module] = []
        """Those that the replay has called, and that are not the model's."""
        self.last_number: Origin | None = None  # of the last non-finite .item()
        self._incoming: weakref.WeakSet[Any] = weakref.WeakSet()  # storages that collectives fill
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def restore_weights(self) -> None:
        with plain_torch():
            while self._overwritten:
                weight, before = self._overwritten.pop()
                weight.data.copy_(before)

    def run(
        self, site: OpLocation, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if func is torch.ops.aten.lift_fresh.default:
            self.origin_tracker.introduce(
                "constant", [(f"the tensor made at line {site.line[1]}", args[0])]
            )
        self.saw_backward |= site.backward
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            return self._run_collective(site, func, args, kwargs)
        if func is torch.ops.aten.copy_.default and self._is_incoming(args[0]):
            self._incoming.remove(args[0].untyped_storage())
            return func(*args, **kwargs)  # gloo finishes a reduce-scatter from a buffer of its own
        if func.name().startswith("aten::nll_loss") and not site.backward:
            given = named_arguments(func, args, kwargs)
            is_ignored = given["target"] == given["ignore_index"]
            self.origin_tracker.has_no_targets = bool(is_ignored.any() and is_ignored.all())
        repeatable_op = RepeatableOp(func, args, kwargs, self.origin_tracker.buffers)
        for index in repeatable_op.changed:
            if self.origin_tracker.source_of(repeatable_op.arguments[index])[0] in WEIGHT_ROLES:
                self._overwritten.append(
                    (repeatable_op.arguments[index], repeatable_op.before[index])
                )
        result = func(*args, **kwargs)

        if isinstance(result, float) and not math.isfinite(result):
            self.last_number = min(
                self.origin_tracker.origins_of(args[0]), key=by_priority, default=None
            )
            if (
                math.isinf(result)
                and self.last_number
                and self.last_number.origin_kind is OriginKind.FAULT
            ):
                self.origin_tracker.infinities[result] = self.last_number
        outputs = dict(enumerate(map(nonfinite_values, repeatable_op.outputs(result))))
        if nonfinite := {index: values for index, values in outputs.items() if values is not None}:
            Attribution(self.origin_tracker, site, repeatable_op).explain(nonfinite)
        return result

    def _run_collective(self, site: OpLocation, func: Any, args: Any, kwargs: Any) -> Any:
        """It cannot be repeated, and may not be done when it returns. So all of its output is put
        down to a fault in this rank's input if there is one, and else to the other ranks."""
        if "wait" in str(func):
            return func(*args, **kwargs)
        if self._before_collective is not None:
            self._before_collective(str(func))
        sent = [
            origin
            for tensor in tensors_in(args)
            for origin in self.origin_tracker.origins_of(tensor)
        ]
        own = [origin for origin in sent if origin.kind != diagnosis.UNINITIALISED]
        origin = (
            min(own, key=by_priority)
            if own
            else self.origin_tracker.shadow.new_origin(OriginKind.REMOTE, site=site)
        )
        result = func(*args, **kwargs)
        for output in tensors_in(result) or tensors_in(args[0]):
            if (values := values_of(output)) is not None:
                if "reduce_scatter" in str(func):
                    self._incoming.add(values.untyped_storage())
                self.origin_tracker.shadow.write(
                    values, [(origin, torch.ones_like(values, dtype=torch.bool))]
                )
        return result

    def _is_incoming(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._incoming
