"""Training scripts that hang, each with a healthy twin. A model wrote them.

    torchrun --nproc-per-node 2 -m pystate run -m benchmarks.failures.hangs skips_a_batch [healthy]

The line that a report should name ends in `# here`. TIMEOUT sets the process group's timeout.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset


class Hang(NamedTuple):
    function: Callable[[bool], None]
    rank: int
    words: str
    ranks: int


HANGS = {}


def hang(rank, words, ranks=2):
    """`rank` is the one to blame, and `words` must be in the report."""

    def register(function):
        HANGS[function.__name__] = Hang(function, rank, words, ranks)
        return function

    return register


class Job:
    def __init__(self, *layers):
        self.rank = int(os.environ.get("RANK", 0))
        torch.manual_seed(self.rank)
        self.model = nn.Sequential(nn.Linear(8, 8), *layers, nn.Linear(8, 1))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            timeout = timedelta(seconds=float(os.environ.get("TIMEOUT", 60)))
            dist.init_process_group("gloo", timeout=timeout)
            self.model = DistributedDataParallel(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)

    def step(self, x=None):
        x = torch.randn(4, 8) if x is None else x
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss(self.model(x), x[:, :1])
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def train(self, steps):
        for _ in range(steps):
            self.step()


def loader(samples):
    return DataLoader(torch.randn(samples, 8), 4)


def agreed(flag):
    flags = torch.tensor(int(flag))
    dist.all_reduce(flags, dist.ReduceOp.MAX)
    return bool(flags)


@hang(1, "has skipped a batch")
def skips_a_batch(healthy):
    """One rank skips a batch with `continue`."""
    job = Job()
    for index, x in enumerate(loader(80)):
        is_unusable = job.rank == 1 and index == 12
        if agreed(is_unusable) if healthy else is_unusable:
            continue
        job.step(x)
    dist.barrier()  # here


@hang(2, "has run out of data", ranks=3)
def runs_out_of_data(healthy):
    """The last of three ranks has a shorter shard."""
    job = Job()
    for x in loader(72 if job.rank == 2 and not healthy else 80):
        job.step(x)
    dist.barrier()  # here


@hang(0, "left the loop early")
def stops_early(healthy):
    """Each rank decides on early stopping from its own loss."""
    job = Job()
    for index, x in enumerate(loader(80)):
        job.step(x)
        is_done = job.rank == 0 and index == 9
        if agreed(is_done) if healthy else is_done:
            break
    dist.broadcast_object_list(["best"], 1)  # here


@hang(0, "is under `if job.rank == 0`")
def barrier_on_one_rank(healthy):
    """A barrier has slipped into the block that saves the checkpoint."""
    job = Job()
    for step in range(20):
        job.step()
        if job.rank == 0:  # noqa: SIM102
            if step == 10 and not healthy:
                dist.barrier()  # here


@hang(0, "calls the DDP wrapper without the others")
def evaluates_the_wrapper(healthy):
    """Rank 0 evaluates alone, through DDP, which broadcasts the buffers."""
    job = Job(nn.BatchNorm1d(8))
    job.train(10)
    if job.rank == 0:
        model = job.model.module if healthy else job.model
        with torch.no_grad():
            model.eval()(torch.randn(4, 8))  # here
        model.train()
    dist.barrier()


@hang(1, "unequal shapes")
def unequal_shapes(healthy):
    """The ranks sum tensors of different lengths."""
    job = Job()
    job.train(10)
    counts = torch.ones(4 << 20 if job.rank == 0 or healthy else 8 << 20)
    dist.all_reduce(counts)  # here
    dist.barrier()


class Fragile(nn.Module):
    is_broken = False

    def forward(self, x):
        if self.is_broken:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x


@hang(1, "caught an exception in step 7")
def swallows_an_error(healthy):
    """One rank catches an out-of-memory error, and goes on to its next batch."""
    job = Job(fragile := Fragile())
    for step in range(20):
        fragile.is_broken = job.rank == 1 and step == 7 and not healthy
        try:
            job.step()
        except torch.OutOfMemoryError:
            continue
    dist.barrier()  # here


@hang(1, "is handling ValueError: bad sample")
def cleans_up_alone(healthy):
    """One rank raises, and waits at a barrier in its `finally` block."""
    job = Job()
    try:
        for step in range(20):
            if job.rank == 1 and step == 7 and not healthy:
                raise ValueError("bad sample")
            job.step()
    finally:
        dist.barrier()  # here


@hang(0, "different process groups")
def groups_in_two_orders(healthy):
    """The ranks use two process groups in opposite orders."""
    job = Job()
    groups = [
        dist.new_group(timeout=timedelta(seconds=float(os.environ.get("TIMEOUT", 60))))
        for _ in "ab"
    ]
    job.train(10)
    for group in groups[:: 1 if healthy or job.rank else -1]:
        dist.all_reduce(torch.ones(1), group=group)  # here


@hang(0, "waits in recv")
def both_receive(healthy):
    """Two stages each wait for the other to send."""
    job = Job()
    job.train(10)
    if healthy and job.rank == 1:
        dist.send(torch.ones(1), 0)
    else:
        dist.recv(torch.ones(1), 1 - job.rank)  # here


class Remote(Dataset):
    def __init__(self, stuck_at):
        self.stuck_at = stuck_at

    def __len__(self):
        return 80

    def __getitem__(self, index):
        if index == self.stuck_at:
            threading.Event().wait()  # here
        return torch.randn(8)


@hang(1, "loader's worker 1")
def stuck_worker(healthy):
    """A loader's worker on one rank waits for a file that never comes."""
    job = Job()
    for x in DataLoader(Remote(45 if job.rank == 1 and not healthy else None), 4, num_workers=2):
        job.step(x)


@hang(0, "loader's worker 0", ranks=1)
def stuck_worker_in_one_process(healthy):
    """The same happens without any other rank, in the very first batch."""
    job = Job()
    for x in DataLoader(Remote(None if healthy else 0), 4, num_workers=2):
        job.step(x)


@hang(1, "The others wait for rank 1")
def waits_for_a_file(healthy):
    """One rank polls for a file that only another machine has."""
    job = Job()
    job.train(10)
    while job.rank == 1 and not os.path.exists(__file__ if healthy else "ready"):
        time.sleep(0.05)  # here
    job.train(10)


@hang(1, "holds the GIL")
def holds_the_gil(healthy):
    """A native call on one rank never returns, and keeps the GIL."""
    job = Job()
    job.train(10)
    while job.rank == 1:
        ctypes.PyDLL(None).sleep(1 if healthy else 600)  # here
        if healthy:
            break
    job.train(10)


@hang(1, "is stopped")
def stopped(healthy):
    """One rank gets SIGSTOP."""
    job = Job()
    job.train(10)
    if job.rank == 1 and not healthy:
        os.kill(os.getpid(), signal.SIGSTOP)  # here
    job.train(10)


def _hold_the_sockets():
    """A loader's worker does that too, so the others see no closed connection."""
    if not os.fork():
        time.sleep(60)
        os._exit(0)


@hang(1, "is dead")
def killed(healthy):
    """One rank is killed, and a child keeps its connections open."""
    job = Job()
    job.train(10)
    if job.rank == 1 and not healthy:
        _hold_the_sockets()
        os.kill(os.getpid(), signal.SIGKILL)  # here
    job.train(10)


@hang(1, "has ended")
def exits(healthy):
    """One rank calls `sys.exit(0)`, and a child keeps its connections open."""
    job = Job()
    job.train(10)
    if job.rank == 1 and not healthy:
        _hold_the_sockets()
        sys.exit(0)  # here
    job.train(10)


if __name__ == "__main__":
    HANGS[sys.argv[1]].function("healthy" in sys.argv)
    if dist.is_initialized():
        dist.destroy_process_group()
