"""Collects nested batches of one structure, with a `Column` for each array in the structure."""

import threading
from collections.abc import Callable
from typing import Any

from pystate._common.nested import Flat, Path, describe_path, flatten, rebuilder
from pystate.gathering._arena import Arena
from pystate.gathering._column import Column
from pystate.gathering._layout import ColumnSettings
from pystate.gathering._leaves import ARRAYS, check_alike, outline


class Table:
    """The columns of one container. A batch that is refused or does not fit changes nothing.

    Hold `lock` from `arrays_in` until `add` returns, and around any use of the columns.
    """

    def __init__(self, settings: ColumnSettings, root: str) -> None:
        self.settings = settings
        self.columns: dict[Path, Column] = {}
        self.batches = 0
        self.lock = threading.RLock()
        self._root = root  # Error messages call a batch by this name.
        self._outline: Flat | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    def arrays_in(self, batch: Any) -> dict[Path, Any]:
        """Check the batch's structure against the first batch, and return its arrays by path."""
        if () in self.columns and isinstance(batch, ARRAYS):
            return {(): batch}
        flat = flatten(batch)
        if self._outline is not None:
            check_alike(self._outline, flat, self._root)
        return {path: leaf for path, leaf in flat.leaves.items() if isinstance(leaf, ARRAYS)}

    def add(self, batch: Any, arrays: dict[Path, Any]) -> None:
        """Add a batch to all columns or to none. `arrays` is the result of `arrays_in`."""
        columns = self.columns
        if (first := self._outline) is None:
            first = outline(flatten(batch), self._root)
            columns = self._make_columns(arrays)
            self._rebuild = rebuilder(batch)
        entries = []
        for path, leaf in arrays.items():
            column = columns[path]
            entries.append((column, column.prepare(leaf)))
        state = columns, first, self.batches + 1
        try:
            self._accept(entries, state)
        except BaseException:  # Ctrl-C must not leave some leaves with the batch and some without.
            self._accept(entries, state)
            raise

    def result(self, finish: Callable[[Path, Any], Any] = lambda path, array: array) -> Any:
        """Return the structure with `finish(path, array)` as leaves, or None before any batch."""
        if self._outline is None:
            return None
        with self.lock:
            arrays = {path: finish(path, column.result()) for path, column in self.columns.items()}
        return self._rebuild(self._outline.leaves | arrays)

    def _accept(self, entries: list[Any], state: tuple[dict[Path, Column], Flat, int]) -> None:
        for column, entry in entries:
            column.accept(entry)
        self.columns, self._outline, self.batches = state  # One statement commits, for Ctrl-C.

    def _make_columns(self, arrays: dict[Path, Any]) -> dict[Path, Column]:
        # In memory, each column has its own arena and frees its own slabs. On disk the columns
        # share one, because each slab is an open file.
        shared = Arena(self.settings.folder) if self.settings.folder else None
        return {
            path: Column(
                self.settings,
                shared or Arena(None, may_reserve=self.settings.length is None),
                describe_path(self._root, path),
                leaf,
            )
            for path, leaf in arrays.items()
        }
