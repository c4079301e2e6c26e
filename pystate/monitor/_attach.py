"""`watch`: checks its arguments, and attaches the monitor to a model and its optimizers."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from pystate._common import torch_internals
from pystate._common.alert_kinds import HANG, Ignored
from pystate._common.checks import check_model, one_of, whole_number
from pystate.monitor._incidents.folders import remove_stale_drafts
from pystate.monitor._loop import Loop
from pystate.monitor._records.options import DEFAULT_MAX_ALERTS, OnFault, OnHang, OnSpike, Options
from pystate.monitor._stacks.adapters import refuse_unknown_gradients, unwrap_optimizers
from pystate.monitor._step.run import Run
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
    max_alerts: int = DEFAULT_MAX_ALERTS,
    ignore: str | Iterable[str] | Mapping[str, str | Iterable[str] | None] | None = None,
    on_hang: OnHang = "warn",
    hang_after: float | None = None,
) -> Watch:
    """Watch training for NaN and inf, and name the operation and source line behind them.

    Every step checks the gradients, the buffers, and the loss if the model returns it. A non-finite
    value that reaches one of them, a weight or the optimizer's state is a *fault*. The step is then
    replayed operation by operation to find the *culprit*, and the result is saved as an `Incident`.
    By default, `optimizer.step()` raises `NonFiniteError` before it applies the bad gradients.
    Masks of -inf and steps that a GradScaler skips are not faults.

    Problems that involve no NaN, such as a loss spike or a parameter that never gets a gradient,
    give a warning and an entry in `Watch.alerts`. What is often meant is only listed, in
    `Watch.notes`. A thread reports a hang. An exception from torch that leaves the `with` block or
    ends the program gets a diagnosis, and is saved with its batch.

    The training loop needs no change, and a healthy run stays bit-identical. If the loss is
    computed outside the model, pass it to `Watch.check` to have it checked, or use `Watch.run` or
    `tape=True` to have its code replayed too. `Watch.coverage` lists what is and is not seen.
    The watch stays attached until `close()` or the end of a `with` block, even if you keep no
    reference to it.

    Args:
        model: The module to watch. It may be wrapped, for example by DDP, FSDP or `torch.compile`.
        optimizer: The optimizer, or a list of them. With None, inference is watched: the buffers
            are checked, and a NaN or +inf in the model's output is a fault.
        scaler: The `GradScaler`. One of torch's is also found without this, at its first step.
        out: The folder to save incidents in. With None, nothing is written to disk.
        on_fault: What a fault does. "raise" raises `NonFiniteError`. "skip" drops the update,
            restores the buffers and warns, but still raises if the damage cannot be undone, as
            with a non-finite weight. "warn" only warns, and the update is applied. Any setting
            raises if a replay breaks off inside a sharded model.
        max_incidents: How many faults are saved and listed in `Watch.incidents`. Later ones warn
            ever more rarely, and their step is replayed only with `on_fault="raise"` or for a
            fault in the optimizer's update.
        max_weight_bytes: The most bytes of weights that an incident saves. If the model is larger,
            only its trainable weights are saved, provided that they fit.
        history: How many steps `Watch.history` keeps. None means 64.
        probe_every: For a compiled model, whose inner modules cannot be scanned: run forward once
            more, eagerly, every this many steps, to get their value ranges. None never does.
        ranges_every: Sample every this many steps. A *sampled step* also scans each module's
            output and its gradient, the weights and the optimizer's state. None samples steps
            0, 1, 2, 4, ... 64, and then every 100th.
        max_replay_bytes: The most bytes that are held for replaying a step, mainly copies of its
            batches and buffers. Beyond that the oldest calls are dropped, and the incident says so.
        tape: Whether to record every torch call of this thread, so that the culprit can be found
            anywhere in the step: also in a loss outside the model, or in a method other than
            `forward`. It needs an optimizer.
        group: The ranks that must raise or skip together: a process group, "world" for all ranks,
            or "alone" for this rank by itself. None takes them from the model's wrapper.
        on_spike: What a spike of the loss or the gradient norm does. "warn" says what the live
            step shows of it and saves the step, and "skip" also drops the update. "raise" runs the
            step again to explain it, and raises `SpikeError` before the update. "ignore" turns
            spike detection off.
        max_skips: How many updates in a row may be dropped, for faults or spikes. The next one
            raises instead. None sets no limit.
        max_alerts: How many alerts of each kind are reported. Beyond that, only one that is graver
            than all before it is. 0 turns alerts off.
        ignore: The alerts and notes to silence. An entry is a kind, such as "spike", or a kind for
            the names that hold a pattern, such as "no gradient:pooler". Pass one entry, a list of
            them, or a dict from kinds to patterns.
        on_hang: What a hang does. "warn" says where each rank stands, and saves all stacks.
            "abort" also ends the job with the status 124: at once for a proven deadlock, and
            otherwise shortly before the process group's timeout.
        hang_after: After how many seconds without any movement "no progress" is reported. None
            means five minutes, or 20 usual steps if those take longer.

    Returns:
        The `Watch`, which is also a context manager.

    Raises:
        TypeError: An argument has the wrong type, or the model or optimizer is Megatron's.
        ValueError: An option is out of range, or `tape=True` is given without an optimizer.

    Example:
        >>> import torch
        >>> import pystate
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> def step(inputs, mask):
        ...     loss = (model(inputs) * mask).sum() / mask.sum()
        ...     loss.backward()
        ...     return loss
        >>> masks = [torch.ones(2, 1), torch.zeros(2, 1)]  # The second one masks every row.
        >>> try:
        ...     with pystate.watch(model, optimizer, out=None) as w:
        ...         for mask in masks:
        ...             loss = w.run(step, torch.ones(2, 4), mask)
        ...             optimizer.step()
        ...             optimizer.zero_grad()
        ... except pystate.NonFiniteError as error:
        ...     print(error.incident.headline)
        Step 1: 0/0 in aten.div.Tensor, outside the model.
    """
    torch_internals.require(torch_internals.WATCH)
    if tape:
        torch_internals.require(torch_internals.TAPE)
    check_model(model, "watch")
    one_of(on_fault, "watch: on_fault", ("raise", "skip", "warn"))
    one_of(on_spike, "watch: on_spike", ("warn", "skip", "raise", "ignore"))
    one_of(on_hang, "watch: on_hang", ("warn", "abort"))
    is_number = isinstance(hang_after, (int, float)) and not isinstance(hang_after, bool)
    if hang_after is not None and not (is_number and hang_after > 0):
        raise ValueError(f"watch: hang_after is {hang_after!r}, but must be seconds, above 0.")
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

    def optional(value: int | None, name: str, least: int) -> int | None:
        return None if value is None else whole_number(value, f"watch: {name}", least)

    options = Options(
        out=None if out is None else Path(out).expanduser().absolute(),
        on_fault=on_fault,
        max_incidents=whole_number(max_incidents, "watch: max_incidents", 0),
        max_weight_bytes=max_weight_bytes,
        history=64 if history is None else whole_number(history, "watch: history", 0),
        probe_every=optional(probe_every, "probe_every", 1),
        ranges_every=optional(ranges_every, "ranges_every", 1),
        max_replay_bytes=max_replay_bytes,
        tape=bool(tape),
        group=group,
        on_spike=on_spike,
        max_skips=optional(max_skips, "max_skips", 0),
        max_alerts=whole_number(max_alerts, "watch: max_alerts", 0),
        ignored=Ignored.of(ignore, "watch: ignore"),
        on_hang=on_hang,
        hang_after=hang_after,
        stops_spikes=on_spike in ("skip", "raise"),
    )
    if on_hang == "abort" and not (optimizers and options.looks_for(HANG)):
        raise ValueError(
            'watch: on_hang="abort" needs an optimizer and the alert "hang", which max_alerts=0 or '
            "ignore turns off."
        )
    if options.out is not None:
        remove_stale_drafts(options.out)
    return Watch(Loop(Run(model, optimizers, scaler, options)))
