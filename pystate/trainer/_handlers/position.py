"""Where a pass over the training data starts: at its beginning, or where a checkpoint left it."""

import warnings
from dataclasses import asdict, replace
from typing import Any

from pystate._common.randomness import get_random_state, keeping_random_state, set_random_state
from pystate.trainer._core.context import Context
from pystate.trainer._data.feed import Feed
from pystate.trainer._data.loaders import generator_states, set_generator_states
from pystate.trainer._data.remainder import (
    Cutting,
    Remainder,
    after_batches,
    cutting_of,
    obstacle_between,
)

NOT_IDENTICAL = "The run is not bit-identical to an unbroken one."
_NONE_LOST = "No sample is lost or repeated, if the same random state gives the same order."


def training_feed(ctx: Context) -> Feed:
    """To resume, start the epoch as it started then, and pass over the batches that are done."""
    run_state, loader, devices = ctx._run_state, ctx.dataset, [ctx.device]
    saved, run_state.resume = run_state.resume, None
    run_state.data_loader, run_state.batches_done, run_state.remainder = loader, 0, None
    run_state.cutting = cutting_of(loader, run_state.ranks, ctx.run.grad_acc)
    if saved is not None:
        if saved["batches_done"]:
            run_state.batches_done, run_state.remainder = _position_in_epoch(ctx, saved)
            ctx.inner.means = saved["means"]
        is_used = ctx.epoch.current > 0 or run_state.remainder is not None
        if is_used and getattr(loader, "persistent_workers", False):
            with keeping_random_state(devices):
                iter(loader)  # Only the first epoch draws the workers' seed.
        set_generator_states(loader, saved["generators"])
        if run_state.batches_done:
            set_random_state(saved["start"], devices)
    run_state.data_start = get_random_state(devices), generator_states(loader)
    position = run_state.batches_done, run_state.remainder
    feed = Feed(loader, run_state.ranks, "TRAIN", ctx.epoch.current or 0, *position)
    if saved is not None and run_state.batches_done:
        set_random_state(saved["random"], devices)
    return feed


def _position_in_epoch(ctx: Context, saved: dict[str, Any]) -> tuple[int, Remainder | None]:
    """How many batches to pass over, and of which part of the epoch."""
    ranks, now = ctx._run_state.ranks, ctx._run_state.cutting
    then = replace(now, **saved["cutting"])
    remainder = saved["remainder"] and Remainder(**saved["remainder"])
    verdicts = ranks.each((_changes(then, now), _obstacle(saved, then, now)))
    changes = next((text for text, _ in verdicts if text), None)
    reordered = ranks.of_main([name for name, x in then.order.items() if now.order.get(name) != x])
    outlook = _NONE_LOST
    if reordered:
        outlook = (
            f"The loader differs in {reordered[0]}, so this epoch may lose and repeat samples."
        )
    if changes is None:
        if reordered:
            ranks.on_main(lambda: warnings.warn(f"Resuming in mid-epoch. {outlook}", stacklevel=2))
        return saved["batches_done"], remainder
    began = f"{saved['folder']} was saved in mid-epoch, with {changes}"
    if obstacle := next((text for _, text in verdicts if text), None):
        raise ValueError(
            f"{began}. That cannot change here, since {obstacle}. Finish the epoch with the old "
            "settings, or resume from a checkpoint of an epoch's end."
        )
    ranks.on_main(lambda: warnings.warn(f"{began}. {NOT_IDENTICAL} {outlook}", stacklevel=2))
    if remainder is None:
        start = ranks.of_main((saved["start"], saved["generators"]))
        remainder = Remainder(then.source, 0, *start, then.ranks == 1, ctx.epoch.current == 0)
    return 0, after_batches(remainder, saved["batches_done"], then)


def _changes(then: Cutting, now: Cutting) -> str:
    old, new = asdict(then), asdict(now)
    names = [name for name in ("ranks", "grad_acc", "batch_size") if old[name] != new[name]]
    names = names or [name for name in ("shares", "batches") if old[name] != new[name]]
    return " and ".join(f"{name}={old[name]}, where this run has {new[name]}" for name in names)


def _obstacle(saved: dict[str, Any], then: Cutting, now: Cutting) -> str | None:
    if "source" not in saved["cutting"]:
        return "format 1 does not say how the data was split"
    return obstacle_between(then, now)
