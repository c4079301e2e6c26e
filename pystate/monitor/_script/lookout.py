"""Looks for a hang from a script's first optimizer until its first watch, as in a first batch."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from pystate._common.alert_kinds import HANG, Ignored
from pystate.monitor._hangs.watchdog import watchdog
from pystate.monitor._records.options import Options
from pystate.monitor._step.run import Run


class Lookout:
    """It stands in for the watch. `given` holds the keyword arguments that that will get."""

    last_call = 0

    def __init__(self, given: dict[str, Any]) -> None:
        out = given.get("out", "incidents")
        kept = {key: given[key] for key in ("max_alerts", "on_hang", "hang_after") if key in given}
        ignored = Ignored.of(given.get("ignore"), "--ignore")
        options = Options(out and Path(out), ignored=ignored, **kept)
        self.run = Run(nn.Module(), [], None, options)
        self._guard = ExitStack()
        if options.looks_for(HANG):
            self._guard.enter_context(watchdog.guarding(self))

    def close(self) -> None:
        self._guard.close()
