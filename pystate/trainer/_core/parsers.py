"""Parsers turn a batch into its parts. Each context holds one, so `ctx` has no type here."""

from collections.abc import Sequence
from typing import Any

from pystate.trainer._torch_lib.util import list_take


class DataParser:
    """Implement `get`, which turns `ctx.step.batch` into `(x, y_true, extra)`."""

    def get(self, ctx: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must implement get(ctx).")

    def __call__(self, ctx: Any) -> Any:
        parts = self.get(ctx)
        if type(parts) not in (tuple, list) or len(parts) != 3:
            raise ValueError(f"{type(self).__name__}.get must return (x, y_true, extra).")
        return parts


class IndexParser(DataParser):
    """Each argument picks an item of the batch, or with a sequence a tuple of items."""

    def __init__(
        self,
        x: int | Sequence[int] | None = 0,
        y: int | Sequence[int] | None = 1,
        extra: int | Sequence[int] | None = None,
    ) -> None:
        self.x, self.y, self.extra = x, y, extra

    def get(self, ctx: Any) -> tuple[Any, Any, Any]:
        batch = ctx.step.batch
        return list_take(batch, self.x), list_take(batch, self.y), list_take(batch, self.extra)
