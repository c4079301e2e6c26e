import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from pystate._common import torch_internals
from pystate._common.checks import check_model, one_of, whole_number
from pystate._common.model_index import ModelIndex
from pystate.monitor._incidents.investigation import Investigator
from pystate.monitor._incidents.response import OnFault, OnSpike
from pystate.monitor._options import Options
from pystate.monitor._stacks.adapters import refuse_unknown_gradients, unwrap_optimizers
from pystate.monitor._steps import StepMonitor
from pystate.monitor._watch import Watch

DEFAULT_REPLAY_BYTES = 256 << 20


def watch(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    scaler: Any = None,
    out: str | os.PathLike[str] | None = "incidents",
    *,
    on_fault: OnFault = "raise",
    max_incidents: int = 10,
    max_weight_bytes: float = 1 << 30,
    history: int | None = None,
    probe_every: int | None = None,
    ranges_every: int | None = None,
    max_replay_bytes: float = DEFAULT_REPLAY_BYTES,
    tape: bool = False,
    group: Any = None,
    on_spike: OnSpike = "warn",
    max_skips: int | None = None,
    max_alerts: int = 10,
) -> Watch:
    """Watch a model for NaN and inf, and name the operation and line behind a fault.

    What goes wrong while all is finite, such as a spike of the loss, is listed in `alerts`.
    It stays attached, whether or not the caller keeps it, until `close()` or the end of a `with`.

    Args:
        optimizer: One or several. Without any it watches inference: NaN or +inf in the output.
        scaler: The GradScaler, if there is one. A step that it skips is healthy.
        out: The folder to save incidents in; None saves none.
        on_fault: "raise" raises NonFiniteError before the update. "skip" drops the update, restores
            the buffers and warns. "warn" only warns.
        max_incidents: How many are saved. Later faults are replayed only if they raise.
        max_weight_bytes: An incident holds the weights if they are no larger than this, or else
            the trainable ones if those are.
        history: How many steps' module ranges are kept; 64 by default. A positive number
            without `ranges_every` samples every step.
        probe_every: For a compiled model: every so many steps, run its forward again eagerly, for
            the ranges of the modules inside.
        ranges_every: Sample every so many steps: scan each module's output and its gradient, the
            weights and the optimizer's state. By default steps 0, 1, 2, 4, ... 64 are sampled, and
            then every 100th. The loss, the gradients and the buffers are checked in every step.
        max_replay_bytes: The most that is held in order to replay a step: copies of its batches
            and buffers. Past it, the oldest calls are dropped, and an incident says so.
        tape: Note every call of torch in this thread, so that the whole step can be blamed: also
            a loss outside the model, and a method other than `forward`. It needs an optimizer.
        group: The ranks that must raise or skip together, if no wrapper shows them: a process
            group, or "world". With "alone", this rank asks no other.
        on_spike: For a leap of the loss or the gradient norm. "warn" explains and saves it, "skip"
            also drops the update, "raise" raises SpikeError before it, and "ignore" does not look.
        max_skips: So many updates in a row may be dropped, for faults or spikes. The next raises.
        max_alerts: How many are given of each kind. With 0, none is looked for.
    """
    torch_internals.require(torch_internals.WATCH)
    if tape:
        torch_internals.require(torch_internals.TAPE)
    check_model(model, "watch")
    one_of(on_fault, "watch: on_fault", ("raise", "skip", "warn"))
    one_of(on_spike, "watch: on_spike", ("warn", "skip", "raise", "ignore"))
    for name, limit in (
        ("max_weight_bytes", max_weight_bytes),
        ("max_replay_bytes", max_replay_bytes),
    ):
        if not (isinstance(limit, (int, float)) and limit >= 0):
            raise ValueError(f"watch: {name} is {limit!r}, but must be 0 or more.")
    optimizers, scaler = unwrap_optimizers(optimizer, scaler)
    if optimizers:
        refuse_unknown_gradients(model)
    if not (group in (None, "world", "alone") or isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f'watch: group is {group!r:.60}, but must be "world", "alone", or a process group that '
            "this rank belongs to. Of a device mesh, pass its get_group()."
        )
    if tape and not optimizers:
        raise ValueError("watch: tape=True follows a training step, so it needs an optimizer.")
    folder = None if out is None else Path(out).absolute()
    cap = whole_number(max_incidents, "watch: max_incidents", 0)
    investigator = Investigator(
        ModelIndex(model, hides_parallel=True), folder, max_weight_bytes, cap, on_fault == "raise"
    )
    steps = 64 if history is None else whole_number(history, "watch: history", 0)
    if probe_every is not None:
        probe_every = whole_number(probe_every, "watch: probe_every", 1)
    if ranges_every is not None:
        ranges_every = whole_number(ranges_every, "watch: ranges_every", 1)
    elif history:
        ranges_every = 1
    options = Options(
        on_fault=on_fault,
        history=steps,
        probe_every=probe_every,
        ranges_every=ranges_every,
        max_replay_bytes=max_replay_bytes,
        tape=bool(tape),
        group=group,
        on_spike=on_spike,
        max_skips=None if max_skips is None else whole_number(max_skips, "watch: max_skips", 0),
        max_alerts=whole_number(max_alerts, "watch: max_alerts", 0),
    )
    return Watch(StepMonitor(investigator, optimizers, scaler, options))
