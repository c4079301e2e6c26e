"""Reads and re-creates the state of autocast."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch

from pystate._common import torch_internals


def current_autocast() -> dict[str, torch.dtype]:
    """The autocast dtype of each device type for which autocast is enabled."""
    if not torch_internals.is_any_autocast_enabled() and not torch.is_autocast_enabled("mps"):
        return {}
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


@contextmanager
def autocast_as(dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    """Enable autocast for the device types in `dtypes`, and disable it for all others.

    The cache starts empty, because a replay would not see a cast that came from the cache.
    """
    with ExitStack() as stack:
        for kind in {*dtypes, *current_autocast()}:
            stack.enter_context(torch.autocast(kind, dtypes.get(kind), enabled=kind in dtypes))
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        yield
