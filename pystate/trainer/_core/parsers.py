"""Data parsers, which split a batch into its input, its target and any extra data.

The context module imports this one, so `ctx` cannot be annotated as a Context here.
"""

from collections.abc import Sequence
from typing import Any

from pystate.trainer._torch_lib.util import list_take


class DataParser:
    """Splits a batch into `(x, y_true, extra)`.

    Subclass it, implement `get`, and pass an instance to `Proxy.build(data_parser=...)`.
    """

    def get(self, ctx: Any) -> Any:
        """Return `(x, y_true, extra)` for `ctx.step.batch`, with NOTHING for a missing part."""
        raise NotImplementedError(f"{type(self).__name__} must implement get(ctx).")

    def __call__(self, ctx: Any) -> Any:
        parts = self.get(ctx)
        if type(parts) not in (tuple, list) or len(parts) != 3:
            raise ValueError(f"{type(self).__name__}.get must return (x, y_true, extra).")
        return parts


class IndexParser(DataParser):
    """The default data parser, which picks items of a batch by position.

    Each argument is an index, a sequence of indices for a tuple of items, or None for NOTHING. An
    index that is out of range gives NOTHING too. A batch that is not a list or a tuple, such as a
    dict, counts as a single item at index 0.

    Args:
        x: The position of the model's input.
        y: The position of the target.
        extra: The position of the data for `ctx.step.extra`.
    """

    def __init__(
        self,
        x: int | Sequence[int] | None = 0,
        y: int | Sequence[int] | None = 1,
        extra: int | Sequence[int] | None = None,
    ) -> None:
        self.x = x
        self.y = y
        self.extra = extra

    def get(self, ctx: Any) -> tuple[Any, Any, Any]:
        batch = ctx.step.batch
        return list_take(batch, self.x), list_take(batch, self.y), list_take(batch, self.extra)
