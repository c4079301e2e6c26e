"""Runs a function on several real processes, which talk over gloo on loopback, or over NCCL."""

import gc
import multiprocessing
import os
import socket
import sys
import time
import traceback
import warnings
from contextlib import contextmanager

import pytest
import torch

from tests.helpers import ROOT

cloudpickle = pytest.importorskip("cloudpickle")  # gpu-check works without it

LAUNCHER_PREFIXES = (
    "RANK",
    "WORLD_",
    "LOCAL_",
    "MASTER_",
    "OMPI_",
    "PMI_",
    "MPI_",
    "MV2_",
    "SLURM_",
)

PRELOADED = [
    "pytest",
    "torch",
    "torch._dynamo",  # Every optimizer imports it.
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "accelerate",
    "transformers.modeling_utils",
    "pystate.gathering",
    "pystate.monitor",
    "pystate.parallel",
    "pystate.state",
    "pystate.trainer",
]

# A fork of a server that has imported these starts in milliseconds instead of seconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([*PRELOADED, __name__])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def clean_environment(gpus=False):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCHER_PREFIXES)}
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return (
        kept
        | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
        | {
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",  # torchrun sets this too, and accelerate warns without it.
            "PYTHONPATH": path,
        }
    )


def torchrun_variables(size, per_node=None):
    per_node = per_node or size
    return [
        {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": rank % per_node,
            "LOCAL_WORLD_SIZE": per_node,
            "MASTER_ADDR": "127.0.0.1",
        }
        for rank in range(size)
    ]


def torchrun(size):
    """The options that make `run_example` start that many ranks."""
    launcher = f"-m torch.distributed.run --nproc-per-node {size} --master-port {free_port()}"
    return {"launcher": launcher.split(), "env": clean_environment()}


class Ranks:
    """One process for each set of variables. They live on from call to call."""

    def __init__(self, variables, gpus=False):
        port = free_port()
        # A fork cannot use CUDA once its parent has asked whether there is a GPU.
        context = multiprocessing.get_context("spawn") if gpus else _context
        self.size = len(variables)
        self._pipes, self._processes = [], []
        for own in variables:
            env = clean_environment(gpus)
            env |= {k: str(v) for k, v in {"MASTER_PORT": port, **own}.items()}
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, env))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def attempt(self, function, *args, seconds=60):
        """Each rank's result, or the exception that it raised; None if it died."""
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps((function, args)))
        deadline, results = time.monotonic() + seconds, []
        for rank, pipe in enumerate(self._pipes):
            if not pipe.poll(max(0, deadline - time.monotonic())):
                self.close()
                raise AssertionError(f"rank {rank} hung")
            try:
                results.append(cloudpickle.loads(pipe.recv_bytes()))
            except EOFError:
                results.append(None)
        return results

    def run(self, function, *args, seconds=60):
        results = self.attempt(function, *args, seconds=seconds)
        assert self.alive, "a rank died"
        for rank, result in enumerate(results):
            if isinstance(result, BaseException):
                raise AssertionError(f"rank {rank} raised:\n{result.trace}")
        return results

    @property
    def alive(self):
        return all(process.is_alive() for process in self._processes)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


@contextmanager
def started(variables, gpus=False):
    """Fresh processes: a number of torchrun's ranks, or one for each set of variables."""
    ranks = Ranks(torchrun_variables(variables) if isinstance(variables, int) else variables, gpus)
    try:
        yield ranks
    finally:
        ranks.close()


def _serve(pipe, env):
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, str(ROOT))
    warnings.simplefilter("error", UserWarning)
    multiprocessing.set_start_method("fork", force=True)  # A rank under torchrun forks its workers.
    torch.set_num_threads(int(env["OMP_NUM_THREADS"]))  # The server has imported torch already.
    gc.freeze()  # Neither the collector nor watch need search the preloaded modules.
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args = cloudpickle.loads(message)
            result = function(*args)
        except BaseException as error:
            result = error
            result.trace = traceback.format_exc()
        pipe.send_bytes(cloudpickle.dumps(result))
