"""Runs jobs of several ranks side by side, as forks of this process, which has imported torch.

    python -m benchmarks.failures.jobs < JOBS.json > RESULTS.json

A job is `{"words": [...], "ranks": 2, "cwd": ..., "env": {...}, "until": "text", "seconds": 60}`.
`words` follow `python -m`. The job is killed once its output holds `until`, or after `seconds`.
"""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.helpers import ROOT
from tests.ranks import clean_environment, free_port, torchrun_variables

_JOBS_AT_ONCE = 4


def run_jobs(jobs):
    """For each job: the ranks' `outputs` and `statuses`, and its `seconds`."""
    command = sys.executable, "-m", "benchmarks.failures.jobs"
    options = {"env": clean_environment(), "cwd": ROOT, "stdout": subprocess.PIPE, "check": True}
    return json.loads(subprocess.run(command, input=json.dumps(jobs).encode(), **options).stdout)


def _become(job, rank, variables):
    os.setsid()
    os.chdir(job["cwd"])
    log = os.open(f"rank-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for number in (1, 2):
        os.dup2(log, number)
    os.environ.update({name: str(x) for name, x in (variables | job.get("env", {})).items()})
    sys.argv = job["words"]
    sys.path.insert(0, job["cwd"])
    runpy.run_module(job["words"][0], run_name="__main__", alter_sys=True)
    sys.exit()


def _start(job):
    size, port = job.get("ranks", 1), {"MASTER_PORT": free_port()}
    job["pids"], job["statuses"], job["start"] = [], [None] * size, time.monotonic()
    for rank, variables in enumerate(torchrun_variables(size)):
        Path(job["cwd"], f"rank-{rank}.log").touch()
        if not (pid := os.fork()):
            _become(job, rank, variables | port if size > 1 else {})
        job["pids"].append(pid)


def _result(job):
    """None while the job is running."""
    statuses, seconds = job["statuses"], time.monotonic() - job["start"]
    for rank, pid in enumerate(job["pids"]):
        if statuses[rank] is None and (ended := os.waitpid(pid, os.WNOHANG))[0]:
            statuses[rank] = os.waitstatus_to_exitcode(ended[1])
    outputs = [Path(job["cwd"], f"rank-{rank}.log").read_text() for rank in range(len(statuses))]
    has_spoken = "until" in job and job["until"] in "".join(outputs)
    if None in statuses and not has_spoken and seconds < job.get("seconds", 90):
        return None
    for pid in job["pids"]:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    return {"outputs": outputs, "statuses": statuses, "seconds": seconds}


if __name__ == "__main__":
    import torch._dynamo  # noqa: F401  Any optimizer imports it.

    import pystate.monitor._script.discovery  # noqa: F401

    jobs = json.load(sys.stdin)
    waiting, running, results = list(enumerate(jobs)), {}, {}
    while waiting or running:
        if waiting and len(running) < _JOBS_AT_ONCE:
            index, running[index] = waiting.pop(0)
            _start(running[index])
        time.sleep(0.05)
        for index, job in list(running.items()):
            if (result := _result(job)) is not None:
                results[index] = result
                del running[index]
    json.dump([results[index] for index in range(len(jobs))], sys.stdout)
