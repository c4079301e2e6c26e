"""`Handler` and `HandlerContainer`, the nodes of a pipeline's tree."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch

from pystate.trainer._core.context import Context
from pystate.trainer._torch_lib.base import BaseList

H = TypeVar("H")


def TorchGrad(handle: Callable[[Any, Context], None]) -> Callable[[Any, Context], None]:
    """Decorate a handler's `handle` method so that autograd is on only in the TRAIN status."""

    @wraps(handle)
    def switched(self: Any, ctx: Context) -> None:
        with torch.set_grad_enabled(str(ctx.status) == "TRAIN"):
            handle(self, ctx)

    return switched


class Handler:
    """One stage of a pipeline. Subclass it, implement `handle`, and insert it into a pipeline.

    Example:
        >>> import torch
        >>> from pystate.trainer import Handler, IterationHandler, Proxy
        >>> class PrintShape(Handler):
        ...     def handle(self, ctx):
        ...         print(ctx.step.y_pred.shape)
        >>> proxy = Proxy(torch.nn.Linear(2, 1))
        >>> proxy.run.predict.find(IterationHandler).append(PrintShape())
        >>> outputs = proxy.predict([torch.ones(4, 2)])
        torch.Size([4, 1])
    """

    def handle(self, ctx: Context) -> None:
        """Do this handler's work, reading and writing the fields of `ctx`."""
        raise NotImplementedError(f"{type(self).__name__} must implement handle(ctx).")

    def start_pass(self, ctx: Context) -> None:
        """Called with `ctx` before the first batch, for a handler inside an IterationHandler."""

    def end_pass(self, ctx: Context) -> None:
        """Called with `ctx` after the last batch, for a handler inside an IterationHandler."""

    def __call__(self, ctx: Context) -> None:
        self.handle(ctx)

    def __repr__(self) -> str:
        settings = (
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if isinstance(value, (str, int, float)) and not name.startswith("_")
        )
        return f"{type(self).__name__}({', '.join(settings)})"


class EmptyHandler(Handler):
    """A handler that does nothing. Use it in the place of a handler to turn that one off."""

    def handle(self, ctx: Context) -> None:
        """Leave `ctx` as it is."""


C_SEQ = Handler | Sequence[Handler]


class HandlerContainer(Handler, BaseList[Any]):
    """A list of handlers that runs them in order. Edit it as a list, and print it to see the tree.

    Args:
        handlers: A handler or a sequence of them. None makes an empty container.
    """

    def __init__(self, handlers: C_SEQ | None = None) -> None:
        BaseList.__init__(self, handlers)

    def handle(self, ctx: Context) -> None:
        """Run the child handlers with `ctx`. See the class for when and how often they run."""
        for handler in self:
            handler(ctx)

    def find(self, kind: type[H]) -> H:
        """Return the first handler that is an instance of `kind`, at any depth.

        Raises:
            ValueError: There is no such handler.
        """
        if matches := self.find_all(kind):
            return matches[0]
        raise ValueError(f"There is no {kind.__name__} in this pipeline.")

    def find_all(self, kind: type[H]) -> list[H]:
        """Return all handlers that are instances of `kind`, at any depth, in pipeline order."""
        return [parent[index] for parent, index in self.places(kind)]

    def places(self, kind: type) -> Iterator[tuple["HandlerContainer", int]]:
        """Yield `(container, index)` for each instance of `kind`, at any depth."""
        for index, handler in enumerate(self):
            if isinstance(handler, kind):
                yield self, index
            if isinstance(handler, HandlerContainer):
                yield from handler.places(kind)

    def __repr__(self) -> str:
        children = "".join(f"\n[{index}] {handler!r}" for index, handler in enumerate(self))
        return Handler.__repr__(self) + children.replace("\n", "\n  ")
