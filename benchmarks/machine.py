"""What the figures were measured on."""

import platform
import re
import statistics
import timeit
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import torch

import pystate

_BYTES = 512 << 20


def measure_bandwidth(kind):
    """Of a "read" or a "copy", in bytes a second, by the fastest of torch's ways."""
    matrix, vector = torch.ones(_BYTES // 4 // 4096, 4096), torch.ones(4096)

    def copy():  # NumPy asks for huge pages, which torch does not
        torch.from_numpy(np.empty(matrix.shape, "f4")).copy_(matrix)

    def speed(function):
        return _BYTES / statistics.median(timeit.repeat(function, number=1, repeat=7))

    readers = matrix.sum, matrix.amax, lambda: matrix.sum(0), lambda: matrix @ vector
    return max(map(speed, readers)) if kind == "read" else speed(copy)


def describe_machine():
    info, cpus = pystate.build_info(), Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else None
    installed = {one.name: one.version for one in distributions()}
    return {
        "processor": model[1] if model else platform.machine(),
        "threads": info.threads,
        "kernels": info.cpu_isa,
        "versions": {n: installed.get(n) for n in ("torch", "transformers", "accelerate")},
    }
