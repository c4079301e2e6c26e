"""What a replay comes to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pystate.monitor._blame.shadow import Origin
from pystate.monitor._live.recording import RecordedCall
from pystate.monitor._live.step_scans import Readings


@dataclass
class ReplayResult:
    """With neither an origin nor a failure, the replay was clean."""

    origin: Origin | None = None
    failure: str | None = None
    target: str | None = None
    """The kind of damage that the origin explains."""
    readings: Readings | None = None
    """Of the modules' outputs during the replay."""
    recordings: Sequence[RecordedCall] = ()
    """Those that were replayed, as they are to be saved."""
    batch: tuple[Any, Any] | None = None
    """The arguments of the call in which it arose, or else of the last."""
    unsaved_step: str | None = None
    """A sentence, if the tape has been replayed but cannot be saved."""


def describe_failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
