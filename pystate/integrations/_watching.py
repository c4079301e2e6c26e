import inspect
from pathlib import Path
from typing import Any

from pystate import monitor


class Watching:
    """What the callbacks of other trainers share."""

    watch: monitor.Watch | None = None
    """That of the running or the last training."""

    def __init__(self, **options: Any) -> None:
        # So that a misspelling fails now.
        inspect.signature(monitor.watch).bind(None, None, None, **options)
        self._options = options

    def _start(self, model: Any, optimizer: Any, scaler: Any, out: Path, step: int) -> None:
        self._abandon()
        options: dict[str, Any] = {"out": out, **self._options}
        self.watch = monitor.watch(model, optimizer, scaler, **options)
        self.watch.step = step
        self.watch._monitor.reviewer.faults.saves_step_functions = True

    def _logs(self) -> dict[str, float]:
        """The prefix keeps them apart from the trainer's own loss and norm."""
        levels = {} if self.watch is None else self.watch._levels_and_counts()
        return {f"watch/{key}": value for key, value in levels.items()}

    def _finish(self) -> None:
        if self.watch is not None:
            self.watch.close()

    def _abandon(self, error: BaseException | None = None) -> None:
        if self.watch is not None:
            self.watch._detach(error)
