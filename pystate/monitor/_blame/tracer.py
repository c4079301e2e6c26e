"""The dispatch mode that follows non-finite values from their origin through each operation."""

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
    """Ends a replay at a collective that the other ranks will not take part in.

    The user's `except Exception` must not catch it.
    """


class BlameTracer(Tracer):
    """Runs each operation, and records the origin of every non-finite element that it writes.

    `before_collective` is called with the name of each collective, and may raise to end the replay.
    """

    is_replay = True

    def __init__(
        self, names: Mapping[nn.Module, str], before_collective: Callable[[str], None] | None = None
    ) -> None:
        super().__init__(names)
        self._before_collective = before_collective
        self.saw_backward = False
        self.origin_tracker = OriginTracker()
        self.other_modules: list[nn.Module] = []
        """The modules outside the model that the replay has called."""
        self.last_number: Origin | None = None  # the origin of the last non-finite .item()
        self._reduce_scatter_outputs: weakref.WeakSet[Any] = weakref.WeakSet()  # storages
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def restore_weights(self) -> None:
        """Undo the replay's in-place writes to weights."""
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
        if func is torch.ops.aten.copy_.default and self._is_reduce_scatter_output(args[0]):
            self._reduce_scatter_outputs.remove(args[0].untyped_storage())
            # gloo finishes a reduce-scatter by copying from its own buffer, which has no origins.
            return func(*args, **kwargs)
        if func.name().startswith("aten::nll_loss") and not site.backward:
            given = named_arguments(func, args, kwargs)
            is_ignored = given["target"] == given["ignore_index"]
            self.origin_tracker.has_no_targets = bool(is_ignored.any() and is_ignored.all())
        repeatable_op = RepeatableOp(func, args, kwargs, self.origin_tracker.buffers)
        for index in repeatable_op.changed:
            argument = repeatable_op.arguments[index]
            role, _ = self.origin_tracker.source_of(argument)
            if role in WEIGHT_ROLES:
                self._overwritten.append((argument, repeatable_op.before[index]))
        result = func(*args, **kwargs)

        if isinstance(result, float) and not math.isfinite(result):
            origin = min(self.origin_tracker.origins_of(args[0]), key=by_priority, default=None)
            self.last_number = origin
            if math.isinf(result) and origin and origin.origin_kind is OriginKind.FAULT:
                self.origin_tracker.scalar_infs[result] = origin
        outputs = dict(enumerate(map(nonfinite_values, repeatable_op.outputs(result))))
        if nonfinite := {index: values for index, values in outputs.items() if values is not None}:
            Attribution(self.origin_tracker, site, repeatable_op).explain(nonfinite)
        return result

    def _run_collective(self, site: OpLocation, func: Any, args: Any, kwargs: Any) -> Any:
        """Run a collective, and assign a single origin to all of its output.

        A collective cannot be repeated, and may still be running when it returns. So its output is
        attributed to a non-finite input on this rank if there is one, and otherwise to the other
        ranks.
        """
        if "wait" in str(func):
            return func(*args, **kwargs)
        if self._before_collective is not None:
            self._before_collective(str(func))
        input_origins = [
            origin
            for tensor in tensors_in(args)
            for origin in self.origin_tracker.origins_of(tensor)
        ]
        local_origins = [
            origin for origin in input_origins if origin.kind != diagnosis.UNINITIALISED
        ]
        if local_origins:
            origin = min(local_origins, key=by_priority)
        else:
            origin = self.origin_tracker.shadow.new_origin(OriginKind.REMOTE, site=site)
        result = func(*args, **kwargs)
        for output in tensors_in(result) or tensors_in(args[0]):
            if (values := values_of(output)) is not None:
                if "reduce_scatter" in str(func):
                    self._reduce_scatter_outputs.add(values.untyped_storage())
                self.origin_tracker.shadow.write(
                    values, [(origin, torch.ones_like(values, dtype=torch.bool))]
                )
        return result

    def _is_reduce_scatter_output(self, tensor: Tensor) -> bool:
        return (
            tensor.layout == torch.strided
            and tensor.untyped_storage() in self._reduce_scatter_outputs
        )
