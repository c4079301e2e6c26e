"""What the modules' ranges say before anything fails."""

import torch

from pystate._common.tracing import warn_user
from pystate.monitor._live.step_scans import Range, Readings, StepRanges

# A range has been climbing once it has set this many records, and has doubled.
_RECORDS = 3
_SKIPS = 5
# With its largest element below this, an fp16 gradient has six bits left.
_FADING = torch.finfo(torch.float16).tiny / 16


class Trends:
    def __init__(self) -> None:
        self._highs: dict[str, tuple[float, float, int]] = {}  # first, highest, records
        self._spoilt_forwards = 0  # in a row, among the steps that the scaler has skipped
        self._zero_before: set[str] = set()
        self._warned: set[tuple[str, str]] = set()

    def follow(self, ranges: StepRanges) -> None:
        """Warn once of each module that nears its dtype's limit, or whose gradient fades."""
        self._spoilt_forwards = 0
        climbing = [name for name, one in ranges.outputs.items() if self._climbs(name, one)]
        if name := self._first_new("climbing", climbing):
            one = ranges.outputs[name[0]]
            warn_user(
                f"The output of {_some(name)} has climbed to {one.max_finite:.3g} by step "
                f"{ranges.step}. Its headroom is {_headroom(one):.3g} times, before {one.dtype} "
                "overflows. Run it in a wider dtype, or find why it grows."
            )
        halves = {
            n: r.max_finite
            for n, r in ranges.gradients.items()
            if r.dtype is torch.float16 and not r.nonfinite
        }
        # One step of zeros is no sign: a layer that starts at zero passes none back.
        fading = [n for n, x in halves.items() if x < _FADING and (x or n in self._zero_before)]
        self._zero_before = {name for name, high in halves.items() if high == 0}
        if name := self._first_new("fading", fading):
            high = halves[name[0]]
            warn_user(
                f"The fp16 gradient of {_some(name)} is flushing to zero at step {ranges.step}: "
                f"its largest element is {high:.3g}, a headroom of {high / 2**-24:.3g} times "
                "over the smallest that fp16 holds. Use a GradScaler, or bf16."
            )

    def follow_skipped(self, readings: Readings) -> None:
        """Warn once if the GradScaler keeps skipping steps that no lower scale can save."""
        spoilt = any(not found.finite for found in readings.of("loss").values())
        self._spoilt_forwards = (self._spoilt_forwards + 1) * spoilt
        if self._spoilt_forwards == _SKIPS and self._first_new("skipping", [""]):
            first = f" At first, {readings.forward}." if readings.forward else ""
            warn_user(
                f"The GradScaler has skipped {_SKIPS} steps in a row whose loss was not finite, "
                f"which no scale can mend.{first} It counts as a fault once the scale is below 1."
            )

    def _climbs(self, name: str, one: Range) -> bool:
        high = one.max_finite
        first, highest, records = self._highs.get(name) or self._highs.setdefault(
            name, (high, high, 0)
        )
        if high <= highest:
            return False
        self._highs[name] = first, high, records + 1
        limit = torch.finfo(one.dtype).max
        # Three quarters of the way, in orders of magnitude. The limit itself is a mask.
        return records + 1 >= _RECORDS and high >= 2 * first and limit**0.75 <= high < limit

    def _first_new(self, kind: str, names: list[str]) -> list[str]:
        new = [name for name in names if (kind, name) not in self._warned]
        self._warned.update((kind, name) for name in new)
        return new


def _headroom(one: Range) -> float:
    return torch.finfo(one.dtype).max / one.max_finite if one.max_finite else float("inf")


def _some(names: list[str]) -> str:
    return (names[0] or "the model") + (f" (and of {len(names) - 1} more)" if names[1:] else "")
