"""Simulates the ranks of a large job as threads, each with its own connection to a real store."""

import resource
import threading
import time
from datetime import timedelta

import torch.distributed as dist

from pystate._common.stack_dumps import StackLine
from pystate.monitor._hangs.inquiry import Inquiry
from pystate.monitor._hangs.neighbours import Address
from pystate.monitor._hangs.proofs import find_deadlock
from pystate.monitor._hangs.report import alert_of
from pystate.monitor._hangs.standing import CollectiveCall, Place, Standing

ODD_RANK, TICK = 61, 0.5


def standing(rank, is_thorough):
    """It is as large as a real one: 16 collectives, and four threads with 40 frames each."""
    is_odd = rank == ODD_RANK
    place = (
        Place("train.py", 52, "dist.barrier()") if is_odd else Place("train.py", 40, "backward()")
    )
    calls = [
        CollectiveCall("nccl 0", n, "all_reduce", f"float32 [{n}]", (n,), n >= 900, place=place)
        for n in range(892, 908)
    ]
    if is_odd:
        calls[8:] = [calls[8]._replace(name="barrier", tensors="")]
    own = Standing(rank, still=4, place=place, step=99, backward_passes=100 - is_odd)
    own.collectives = calls
    for thread in range(4 * is_thorough):
        frames = (StackLine(f"/site-packages/library/part_{n}.py", n, f"f{n}") for n in range(40))
        own.stacks[f"thread {thread}"] = list(frames)
    return own


def report(size):
    """The alert, and the seconds from the first rank's question to that."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ranks = [
        Inquiry(dist.TCPStore("127.0.0.1", server.port, timeout=timedelta(seconds=30)), rank, size)
        for rank in range(size)
    ]
    for one in ranks:
        one.enrol(Address(f"machine {one.rank // 8}", one.rank, 0, None))
    is_over = threading.Event()

    def answer(one):
        is_over.wait(TICK * one.rank / size)
        while not is_over.wait(TICK):
            one.attend(lambda is_thorough: standing(one.rank, is_thorough))

    threads = [threading.Thread(target=answer, args=[one]) for one in ranks[1:]]
    for thread in threads:
        thread.start()
    try:
        start = time.monotonic()
        for is_thorough in (False, True):
            standings = ranks[0].chair(lambda is_thorough: standing(0, is_thorough), is_thorough)
            deadlock = find_deadlock(standings)
        return alert_of(standings, deadlock), time.monotonic() - start
    finally:
        is_over.set()
        for thread in threads:
            thread.join()
