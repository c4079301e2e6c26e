"""Reads what Linux knows of this machine's processes and memory. Elsewhere, nothing is found."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SIZES = re.compile(rb"\n(RssAnon|RssShmem|VmData):\s*(\d+)")


class Process(NamedTuple):
    pid: int
    state: str
    """The kernel's letter for it, such as T if it is stopped and Z if it has died."""
    parent: int
    cpu_seconds: float
    birth: int
    """It tells this process from a later one with the same id."""


def process_of(pid: int) -> Process | None:
    with suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        return Process(pid, fields[0].decode(), int(fields[1]), seconds, int(fields[19]))
    return None


def descendants() -> list[Process]:
    everyone = list(filter(None, (process_of(int(x.name)) for x in Path("/proc").glob("[0-9]*"))))
    family = [one for one in everyone if one.parent == os.getpid()]
    for member in family:  # The list grows meanwhile.
        family += [one for one in everyone if one.parent == member.pid]
    return family


def kill_descendants() -> None:
    """End the processes that a script has started, before an exit that runs no exit handler."""
    for process in descendants():
        with suppress(OSError):
            # This one frees the shared memory of the others, and then ends by itself.
            if b"resource_tracker" not in Path(f"/proc/{process.pid}/cmdline").read_bytes():
                os.kill(process.pid, signal.SIGKILL)


def namespace() -> str | None:
    """A name that is equal for processes that can see each other by their ids."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return None


def catches_signal(pid: int, number: int) -> bool:
    return bool(int(_table(f"/proc/{pid}/status").get("SigCgt", "0"), 16) >> (number - 1) & 1)


def bytes_moved() -> int:
    """How much this process has read and written, in files and pipes."""
    counts = _table("/proc/self/io")
    return int(counts.get("rchar", 0)) + int(counts.get("wchar", 0))


def seconds_without_a_core() -> float:
    """How long this thread has been ready to run, and has had to wait."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0


def own_host_bytes() -> tuple[int, int]:
    """This process's resident memory without mapped files, and all that it has allocated."""
    with suppress(OSError), open("/proc/self/status", "rb", 0) as status:
        sizes = {key: int(size) << 10 for key, size in _SIZES.findall(status.read(4096))}
        return sizes.get(b"RssAnon", 0) + sizes.get(b"RssShmem", 0), sizes.get(b"VmData", 0)
    return 0, 0


def free_host_bytes() -> int:
    """What the machine has left, or the container if that is less."""
    free = int(_table("/proc/meminfo").get("MemAvailable", 0)) << 10
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return max(0, min(free, limit - int(_table("/sys/fs/cgroup/memory.stat").get("anon", 0))))
    return free


def _table(file: str) -> dict[str, str]:
    with suppress(OSError):
        rows = map(str.split, Path(file).read_text(errors="replace").splitlines())
        return {row[0].rstrip(":"): row[1] for row in rows if row[1:]}
    return {}
