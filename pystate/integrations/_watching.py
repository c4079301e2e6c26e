"""The part of `WatchCallback` that is the same for transformers and Lightning."""

import inspect
from pathlib import Path
from typing import Any

from pystate import monitor
from pystate.monitor._watch import Host


class WatchCallbackBase:
    """Starts a watch for each training run, and ends it with the run."""

    watch: monitor.Watch | None = None
    """The watch of the current or the last training run. It is None before the first."""

    def __init__(self, **options: Any) -> None:
        # Binding the options makes a misspelt one fail now, and not when training starts.
        inspect.signature(monitor.watch).bind(None, None, None, **options)
        self._options = options

    def _start(self, model: Any, optimizer: Any, scaler: Any, out: Path) -> Host:
        self._detach_watch()
        options: dict[str, Any] = {"out": out, **self._options}
        self.watch = monitor.watch(model, optimizer, scaler, **options)
        return Host(self.watch)

    def _logs(self) -> dict[str, float]:
        """The metrics to log. Their prefix keeps them apart from the trainer's own."""
        levels = {} if self.watch is None else Host(self.watch).levels_and_counts()
        return {f"watch/{key}": value for key, value in levels.items()}

    def _finish(self) -> None:
        if self.watch is not None:
            self.watch.close()

    def _detach_watch(self, error: BaseException | None = None) -> None:
        if self.watch is not None:
            Host(self.watch).detach(error)
