import os
import subprocess
import sys
import textwrap
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
EMULATED = "CUDASIM_BUILD" in os.environ


def run(*command, env=None, cwd=ROOT, check=True, timeout=300):
    options = {"env": env, "cwd": cwd, "timeout": timeout}
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stderr
    return result


def run_python(code, *, env=None, **options):
    env = {**os.environ, **(env or {})}
    return run(sys.executable, "-c", textwrap.dedent(code), env=env, **options)


def run_example(name, *arguments, launcher=(), **options):
    return run(sys.executable, *launcher, ROOT / "examples" / name, *arguments, **options)


@contextmanager
def cuda_synchronisations():
    """Yields a list that gets an entry for each time that torch waited for a GPU."""
    found = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*called a synchronizing")
        warnings.showwarning = lambda *warning: found.append(warning)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")


def peak_gpu_bytes(work):
    """The most memory that torch held on the current GPU while `work` ran."""
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


def default_type():
    """The type of the default device, as autocast and GradScaler want it."""
    return torch.get_default_device().type


def to_default(*tensors):
    return [tensor.to(torch.get_default_device()) for tensor in tensors]
