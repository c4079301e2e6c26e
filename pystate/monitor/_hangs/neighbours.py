"""Finds out why a rank on this machine does not answer."""

import os
import time
from contextlib import suppress
from typing import NamedTuple

from pystate._common.processes import namespace, process_of
from pystate._common.stack_dumps import dump_file, stack_of_process
from pystate.monitor._hangs.places import place_in
from pystate.monitor._hangs.standing import Standing, State

_SECONDS_WITHOUT_A_PULSE = 2


class Address(NamedTuple):
    """Where to find a rank's process."""

    namespace: str | None
    pid: int
    birth: int
    dump_file: int | None

    @classmethod
    def own(cls) -> "Address":
        process = process_of(os.getpid())
        return cls(namespace(), os.getpid(), process.birth if process else 0, dump_file())


def give_pulse() -> None:
    """Show this machine's other ranks that a thread gets to run, with no word to the store."""
    if (file := dump_file()) is not None:
        with suppress(OSError):
            os.utime(file)


def sightings(addresses: dict[int, Address], is_thorough: bool) -> list[Standing]:
    """What can be seen of those among these ranks that run on this machine."""
    here = namespace() if addresses else None
    near = (item for item in addresses.items() if here and item[1].namespace == here)
    return list(filter(None, (_sighting(*item, is_thorough) for item in near)))


def _sighting(rank: int, address: Address, is_thorough: bool) -> Standing | None:
    process = process_of(address.pid)
    if process is None or process.birth != address.birth or process.state in "ZX":
        return Standing(rank, State.DEAD)
    try:
        still = time.time() - os.stat(f"/proc/{address.pid}/fd/{address.dump_file}").st_mtime
    except OSError:
        return None
    if process.state in "Tt":
        return Standing(rank, State.STOPPED, still)
    has_pulse = still < _SECONDS_WITHOUT_A_PULSE
    found = Standing(rank, State.TRAINS) if has_pulse else Standing(rank, State.HOLDS_GIL, still)
    if is_thorough and (stack := stack_of_process(address.pid, address.dump_file)):
        found.place, found.stacks = place_in(stack), {"MainThread": stack}
    return found
