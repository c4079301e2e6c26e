"""The watchdog's own connection to the process group's store."""

import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from pystate._common import torch_internals
from pystate._common.distributed import has_group

_SECONDS_TO_CONNECT, _SECONDS_FOR_A_REPLY = 10, 4
_WITHOUT_A_REPLY = "append", "set"


class StoreConnection:
    """It has the store's methods, which raise RuntimeError where torch's would wait for ever.

    They do so if the rank that holds the store is stopped. The group's own connection will not do:
    a thread that waits for a key holds its lock.
    """

    def __init__(self, name: str) -> None:
        inner = torch_internals.default_store()
        while isinstance(inner, dist.PrefixStore):
            inner = inner.underlying_store
        self._hang_up = select.poll()
        self._own: dist.Store | None = None
        if isinstance(inner, dist.TCPStore):
            earlier = _sockets()
            self._own = dist.TCPStore(
                inner.host, inner.port, timeout=timedelta(0, _SECONDS_TO_CONNECT)
            )
            if len(new := _sockets() - earlier) == 1:
                self._hang_up.register(new.pop()[0], select.POLLRDHUP)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)  # The store outlives a restart.
        self._prefix = f"pystate/hangs/{attempt}/{name}"
        self._request: threading.Thread | None = None

    @property
    def is_stuck(self) -> bool:
        return self._request is not None and self._request.is_alive()

    @property
    def is_closed(self) -> bool:
        """A request would find that out too, but torch would print a stack into a healthy run."""
        return bool(self._hang_up.poll(0))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if self.is_stuck or self.is_closed:
            raise RuntimeError("The store does not answer.")
        # A store in a file is not held, since its last user deletes the file.
        store = self._own or (has_group() and torch_internals.default_store())
        if not store:
            raise RuntimeError("The process group has been destroyed.")
        method: Callable[..., Any] = getattr(dist.PrefixStore(self._prefix, store), name)
        return method if name in _WITHOUT_A_REPLY else partial(self._await_reply, method)

    def _await_reply(self, method: Callable[..., Any], *args: Any) -> Any:
        replies: list[Any] = [RuntimeError("The store does not answer.")]

        def request() -> None:
            try:
                replies.append(method(*args))
            except RuntimeError as error:
                replies.append(error)

        self._request = threading.Thread(target=request, name="pystate store", daemon=True)
        self._request.start()
        self._request.join(_SECONDS_FOR_A_REPLY)
        if isinstance(reply := replies[-1], RuntimeError):
            raise reply
        return reply


def _sockets() -> set[tuple[int, str]]:
    found = set()
    for file in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if (target := os.readlink(file)).startswith("socket:"):
                found.add((int(file.name), target))
    return found
