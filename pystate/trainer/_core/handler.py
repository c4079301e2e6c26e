"""The tree of handlers."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch

from pystate.trainer._core.context import Context
from pystate.trainer._torch_lib.base import BaseList

H = TypeVar("H")


def TorchGrad(handle: Callable[[Any, Context], None]) -> Callable[[Any, Context], None]:
    """Decorate `handle` so that autograd is on exactly when the status is TRAIN."""

    @wraps(handle)
    def switched(self: Any, ctx: Context) -> None:
        with torch.set_grad_enabled(str(ctx.status) == "TRAIN"):
            handle(self, ctx)

    return switched


class Handler:
    """One step of a pipeline. Implement `handle`."""

    def handle(self, ctx: Context) -> None:
        raise NotImplementedError(f"{type(self).__name__} must implement handle(ctx).")

    def start_pass(self, ctx: Context) -> None:
        """For a handler inside an Iteration: called before its first batch."""

    def end_pass(self, ctx: Context) -> None:
        """And after its last."""

    def __call__(self, ctx: Context) -> None:
        self.handle(ctx)

    def __repr__(self) -> str:
        shown = (f"{k}={v!r}" for k, v in vars(self).items() if isinstance(v, (str, int, float)))
        return f"{type(self).__name__}({', '.join(one for one in shown if one[0] != '_')})"


class EmptyHandler(Handler):
    def handle(self, ctx: Context) -> None:
        pass


C_SEQ = Handler | Sequence[Handler]


class HandlerContainer(Handler, BaseList[Any]):
    """A list of handlers, which it runs in order. Print it to see the tree."""

    def __init__(self, handlers: C_SEQ | None = None) -> None:
        BaseList.__init__(self, handlers)

    def handle(self, ctx: Context) -> None:
        for handler in self:
            handler(ctx)

    def find(self, kind: type[H]) -> H:
        """The first handler of a class, at any depth."""
        if found := self.find_all(kind):
            return found[0]
        raise ValueError(f"There is no {kind.__name__} in this pipeline.")

    def find_all(self, kind: type[H]) -> list[H]:
        return [parent[index] for parent, index in self.places(kind)]

    def places(self, kind: type) -> Iterator[tuple["HandlerContainer", int]]:
        """The container and the position of each handler of a class."""
        for index, handler in enumerate(self):
            if isinstance(handler, kind):
                yield self, index
            if isinstance(handler, HandlerContainer):
                yield from handler.places(kind)

    def __repr__(self) -> str:
        children = (f"[{index}] {handler!r}" for index, handler in enumerate(self))
        return Handler.__repr__(self) + "".join(f"\n{text}" for text in children).replace(
            "\n", "\n  "
        )
