"""Starts a pass over the training data, at its beginning or where a checkpoint left off."""

import warnings
from dataclasses import asdict, replace
from typing import Any

from pystate._common.randomness import get_random_state, keeping_random_state, set_random_state
from pystate.trainer._core.context import Context
from pystate.trainer._data.feed import Feed
from pystate.trainer._data.loaders import generator_states, set_generator_states
from pystate.trainer._data.remainder import (
    EpochLayout,
    Remainder,
    after_batches,
    layout_of,
    why_not_resumable,
)

NOT_IDENTICAL = "The run is not bit-identical to an unbroken one."
_NONE_LOST = "No sample is lost or repeated, if the same random state gives the same order."


def training_feed(ctx: Context) -> Feed:
    """The Feed of this training epoch.

    To resume, it restores the random state of the epoch's start, and skips the finished batches.
    """
    run_state = ctx._run_state
    loader = ctx.dataset
    devices = [ctx.device]
    saved, run_state.resume = run_state.resume, None
    run_state.data_loader = loader
    run_state.batches_done = 0
    run_state.remainder = None
    run_state.layout = layout_of(loader, run_state.ranks, ctx.run.grad_acc)
    if saved is not None:
        if saved["batches_done"]:
            run_state.batches_done, run_state.remainder = _position_in_epoch(ctx, saved)
            ctx.inner.means = saved["means"]
        was_iterated = ctx.epoch.current > 0 or run_state.remainder is not None
        if was_iterated and getattr(loader, "persistent_workers", False):
            with keeping_random_state(devices):
                iter(loader)  # Only the first epoch draws the workers' seed.
        set_generator_states(loader, saved["generators"])
        if run_state.batches_done:
            set_random_state(saved["start"], devices)
    run_state.data_start = get_random_state(devices), generator_states(loader)
    epoch = ctx.epoch.current or 0
    feed = Feed(
        loader, run_state.ranks, "TRAIN", epoch, run_state.batches_done, run_state.remainder
    )
    if saved is not None and run_state.batches_done:
        set_random_state(saved["random"], devices)
    return feed


def _position_in_epoch(ctx: Context, saved: dict[str, Any]) -> tuple[int, Remainder | None]:
    """How many batches to skip, and the Remainder that they belong to; None for the full epoch."""
    ranks, layout = ctx._run_state.ranks, ctx._run_state.layout
    old_layout = replace(layout, **saved["cutting"])
    remainder = saved["remainder"] and Remainder(**saved["remainder"])
    verdicts = ranks.all_gather(
        (_changes(old_layout, layout), _obstacle(saved, old_layout, layout))
    )
    changes = next((text for text, _ in verdicts if text), None)
    reordered = ranks.from_main(
        [name for name, value in old_layout.order.items() if layout.order.get(name) != value]
    )
    outlook = _NONE_LOST
    if reordered:
        outlook = (
            f"The loader differs in {reordered[0]}, so this epoch may lose and repeat samples."
        )
    if changes is None:
        if reordered:
            ranks.on_main(lambda: warnings.warn(f"Resuming in mid-epoch. {outlook}", stacklevel=2))
        return saved["batches_done"], remainder
    situation = f"{saved['folder']} was saved in mid-epoch, with {changes}"
    if obstacle := next((text for _, text in verdicts if text), None):
        raise ValueError(
            f"{situation}. That cannot change here, since {obstacle}. Finish the epoch with the "
            "old settings, or resume from a checkpoint of an epoch's end."
        )
    ranks.on_main(lambda: warnings.warn(f"{situation}. {NOT_IDENTICAL} {outlook}", stacklevel=2))
    if remainder is None:
        start = ranks.from_main((saved["start"], saved["generators"]))
        remainder = Remainder(
            old_layout.source, 0, *start, old_layout.ranks == 1, ctx.epoch.current == 0
        )
    return 0, after_batches(remainder, saved["batches_done"], old_layout)


def _changes(old_layout: EpochLayout, layout: EpochLayout) -> str:
    """Describe how two layouts differ. The text is empty if they divide the epoch alike."""
    old = asdict(old_layout)
    new = asdict(layout)
    names = [name for name in ("ranks", "grad_acc", "batch_size") if old[name] != new[name]]
    names = names or [name for name in ("shares", "batches") if old[name] != new[name]]
    return " and ".join(f"{name}={old[name]}, where this run has {new[name]}" for name in names)


def _obstacle(saved: dict[str, Any], old_layout: EpochLayout, layout: EpochLayout) -> str | None:
    if "source" not in saved["cutting"]:
        return "format 1 does not say how the data was split"
    return why_not_resumable(old_layout, layout)
