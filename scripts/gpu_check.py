"""Builds pystate, proves its kernels on this machine's GPU, and prints one table.

It downloads nothing. It needs a CUDA build of torch, nvcc, pybind11, cmake, ninja and
pytest-benchmark. What needs transformers or accelerate is skipped without them, and counted.
Under the emulator it runs the same steps at toy size, on the emulator's own build.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EMULATED = "CUDASIM_BUILD" in os.environ
LOGS = Path(os.environ.get("OUT") or ROOT / "build" / "gpu-check")
BUDGET_SECONDS = 570
SLOWDOWN = 6 if EMULATED else 1  # It stretches every time limit.
ENVIRONMENT = {
    "PYSTATE_CUDA": "1",
    "PYSTATE_REQUIRE_KERNELS": "1",
    "OMP_NUM_THREADS": "1",
    "USE_HUB_KERNELS": "NO",
    "HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0" if EMULATED else "1"),
}
PYTEST = (sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider")
BENCHMARKS = (*PYTEST, "benchmarks", "--benchmark-quiet")
SELF_CHECK = """
import pystate
devices = pystate.build_info(check_devices=True).devices
print(devices)
raise SystemExit(set(devices.values()) != {"native"})
"""


@dataclass(frozen=True)
class Outcome:
    step: str
    status: str  # "ok", "FAILED", "TIMED OUT" or "not run"
    seconds: float = 0
    output: str = ""


def run(step: str, command: tuple[str, ...], deadline: float, limit: float) -> Outcome:
    log = LOGS / f"{step.replace(' ', '-')}.log"
    print(f"{step} ... ({log})", flush=True)
    start = time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, **ENVIRONMENT},
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = (
                "FAILED" if process.wait(max(1, min(limit * SLOWDOWN, deadline - start))) else "ok"
            )
        except subprocess.TimeoutExpired:
            status = "TIMED OUT"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return Outcome(step, status, time.monotonic() - start, log.read_text(errors="replace"))


def check() -> list[Outcome]:
    deadline = time.monotonic() + BUDGET_SECONDS * SLOWDOWN
    build = (sys.executable, "setup.py", "build_ext", "--inplace")
    if EMULATED:
        outcomes = [Outcome("build", "not run", output="the emulator has built its own extension")]
    else:
        outcomes = [run("build", build, deadline, 150)]
        if outcomes[0].status != "ok":
            return outcomes
    # A file's tests share their ranks and models, so each file stays on one worker.
    workers = "--numprocesses=auto", "--maxprocesses=8", "--dist=loadfile"
    tests = (*PYTEST, *(workers if find_spec("xdist") else ()), "tests")
    outcomes += [
        run("self-check", (sys.executable, "-c", SELF_CHECK), deadline, 60),
        run("tests", tests, deadline, 240),
        run("steps", (*BENCHMARKS, "-k", "whole_gpu_steps"), deadline, 150),
        run("benchmarks", (*BENCHMARKS, "-k", "not whole_gpu_steps"), deadline, 120),
    ]
    sanitizer = shutil.which("compute-sanitizer")
    for tool in ("memcheck", "racecheck"):
        if sanitizer is None or EMULATED:
            reason = "needs a real GPU" if EMULATED else "is not on PATH"
            outcomes.append(Outcome(tool, "not run", output=f"compute-sanitizer {reason}"))
            continue
        # torch's caching allocator would hide an overrun inside its own large blocks.
        environment = "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"
        flags = f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=pystate"
        command = (*environment, sanitizer, *flags, sys.executable, "-c", SELF_CHECK)
        outcomes.append(run(tool, command, deadline, 90))
    return outcomes


def main() -> int:
    import torch

    if not torch.cuda.is_available():
        print(f"gpu-check needs a GPU, and torch {torch.__version__} in {sys.prefix} sees none.")
        return 2
    LOGS.mkdir(parents=True, exist_ok=True)
    outcomes = check()
    failed = [outcome for outcome in outcomes if outcome.status in ("FAILED", "TIMED OUT")]
    for outcome in failed:
        print(f"\n--- {outcome.step} ---\n{outcome.output[-8000:]}")
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for outcome in outcomes:
        last_line = outcome.output.strip().rpartition("\n")[2][:100]
        print(f"{outcome.step:<11} {outcome.status:<10} {outcome.seconds:4.0f} s  {last_line}")
        if table := re.search(
            r"against its peers =+\n(.*?)^(=|\d+ \w+)", outcome.output, re.S | re.M
        ):
            print(*(f"    {line}" for line in table[1].splitlines()), sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
