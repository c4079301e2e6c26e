"""Detects a fault that two replays agree does not happen, which points at a kernel or a device."""

import math
from collections.abc import Iterator

from pystate._common.alert_kinds import NOT_REPRODUCIBLE
from pystate.monitor._checks.check import Check, Event, View
from pystate.monitor._records.alert import Alert
from pystate.monitor._replay.reproducibility import (
    describe_gradient_mismatch,
    describe_output_mismatch,
    repeatable_norm,
)
from pystate.monitor._replay.rerun import Rerun, rerun
from pystate.monitor._step.inventory import Inventory


class Reproducibility(Check):
    """It runs the model again, which is allowed since the step has had a fault."""

    kinds = (NOT_REPRODUCIBLE,)
    events = (Event.CLEAN_REPLAY,)

    def applies(self, inventory: Inventory) -> bool:
        has_norms = any(watched.has_gradient_norm for watched in inventory.optimizers)
        return has_norms and not (inventory.layout.shards_weights or inventory.runs_compiled)

    def look(self, view: View) -> Iterator[Alert]:
        inventory, incident = view.inventory, view.incident
        # Without calls of its own, the step follows another optimizer's change of the weights.
        if view.step.scope is None or not self.applies(inventory):
            return
        calls, is_complete = view.model_calls(view.step)

        def again() -> Rerun:
            with view.replaying():
                return rerun(inventory.model_index, calls, inventory.layout.stacks)

        first = again()
        if mismatch := describe_output_mismatch(calls, first, again):
            module = incident.module or mismatch[0]
            yield Alert(
                NOT_REPRODUCIBLE,
                incident.step,
                [module] if module else [],
                mismatch[1],
                path=incident.path,
            )
        # The probes were measured at the end of backward, so later code has not made their NaN.
        elif (
            is_complete
            and inventory.layout.ranks is None
            and not view.measures.probed_norm < math.inf
        ):
            norm = repeatable_norm(first, again, list(first.norms)) / view.measures.scaling.scale
            if math.isfinite(norm):
                names = [name for target, name in incident.damage if target == "gradient"]
                message = describe_gradient_mismatch(view.measures.probed_norm, norm)
                yield Alert(NOT_REPRODUCIBLE, incident.step, names, message, path=incident.path)
