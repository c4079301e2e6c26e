"""The dispatch mode that follows non-finite values from their origin through each operation."""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.distributed import backends_of
from pystate._common.nested import tensors_in
from pystate._common.tracing import OpLocation, Tracer, log_sum_outputs, named_arguments
from pystate.kernels._unwrap import plain_torch
from pystate.monitor._blame import diagnosis
from pystate.monitor._blame.attribution import Attribution, is_product
from pystate.monitor._blame.origins import WEIGHT_ROLES, OriginTracker
from pystate.monitor._blame.rerun import RepeatableOp
from pystate.monitor._blame.shadow import Origin, OriginKind, by_priority
from pystate.monitor._blame.values import nonfinite_values, values_of

_ALLOCATING = "empty", "zeros", "ones", "full"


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
        self._log_sums: weakref.WeakSet[Any] = weakref.WeakSet()  # storages
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self.before_operation: Callable[[Any], None] | None = None
        """If set, it gets each operation's arguments before the operation runs."""

    def restore_weights(self) -> None:
        """Undo the replay's in-place writes to weights."""
        with plain_torch():
            while self._overwritten:
                weight, before = self._overwritten.pop()
                weight.data.copy_(before)

    def before_replicas(self, batches: list[Any]) -> None:
        self.origin_tracker.share_out(batches)

    def run(
        self, site: OpLocation, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if func is torch.ops.aten.lift_fresh.default:
            self.origin_tracker.introduce(
                "constant", [(f"the tensor made at line {site.line[1]}", args[0])]
            )
        self.saw_backward |= site.backward
        if self.before_operation is not None:
            self.before_operation((args, kwargs))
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
        tracker = self.origin_tracker
        call = RepeatableOp(func, args, kwargs, tracker.buffers)
        for index in call.changed:
            if tracker.source_of(weight := call.arguments[index])[0] in WEIGHT_ROLES:
                before = call.before[index]
                self._overwritten.append((weight, weight.clone() if before is None else before))
        result = func(*args, **kwargs)

        if isinstance(result, float) and not math.isfinite(result):
            origin = min(tracker.origins_of(args[0]), key=by_priority, default=None)
            self.last_number = origin
            if math.isinf(result) and origin and origin.origin_kind is OriginKind.FAULT:
                tracker.scalar_infs[result] = origin
        if not self._record_new_storages(site, call, result):
            self._attribute(site, call, result)
        return result

    def _record_new_storages(self, site: OpLocation, call: RepeatableOp, result: Any) -> bool:
        """Return whether the result is uninitialised memory, which has nothing to attribute."""
        tracker, func = self.origin_tracker, call.func
        name = func._schema.name.removeprefix("aten::").removeprefix("new_")
        is_empty: bool = name.startswith("empty")
        if func._schema.is_mutable:
            return False
        outputs = tensors_in(result)
        for slot in log_sum_outputs(func):
            self._log_sums.add(outputs[slot].untyped_storage())
        for output in outputs:
            if (values := values_of(output)) is None:
                continue
            if name.startswith(_ALLOCATING):
                likely = [] if tracker.unseen.running else tracker.origins_of(call.args[0])
                tracker.unseen.add_allocation(values, site, is_empty, likely)
            else:
                tracker.unseen.add_result(values)
        return is_empty

    def _attribute(self, site: OpLocation, call: RepeatableOp, result: Any) -> None:
        tracker = self.origin_tracker
        outputs = {
            index: values
            for index, values in enumerate(map(nonfinite_values, call.outputs(result)))
            if values is not None and values.untyped_storage() not in self._log_sums
        }
        if not outputs:
            return
        decided = tracker.decided_among(call.arguments) if site.backward else None
        # A product still shows whether a gradient's fault lies under a mask, which sets the advice.
        if decided is not None and (decided.has_reached_loss or not is_product(call.func)):
            for values in outputs.values():
                tracker.assign(values, [(decided, True)], site)
        else:
            Attribution(tracker, site, call, outputs, self._log_sums).explain()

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
                is_gloo = backends_of().get(values.device.type) == "gloo"
                if is_gloo and "reduce_scatter" in str(func):
                    self._reduce_scatter_outputs.add(values.untyped_storage())
                self.origin_tracker.shadow.write(values, [(origin, True)], is_pending=True)
        return result

    def _is_reduce_scatter_output(self, tensor: Tensor) -> bool:
        return (
            tensor.layout == torch.strided
            and tensor.untyped_storage() in self._reduce_scatter_outputs
        )
