"""Runs each hang and crash with pystate, as its twin, and bare; and writes `README.md` beside this.

python -m benchmarks.failures.scoreboard
"""

import linecache
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import pystate
from benchmarks.failures import crashes, hangs, many_ranks
from benchmarks.failures.jobs import run_jobs
from pystate._common.files import write_text
from tests.monitor import test_slow_rank
from tests.ranks import started

HANG_AFTER, BARE_TIMEOUT = 4, 6
_INTRODUCTION = f"""# Scoreboard of hangs and crashes

`python -m benchmarks.failures.scoreboard` writes this page. Each case is a small training script,
and has a healthy twin. A model wrote the cases, and knew the detectors. All ran on the CPU, the
ranks over gloo, under `pystate run --hang-after {HANG_AFTER}`. A case counts only if its twin gets
no alert and no incident. The seconds count from the script's start. The last column is from a run
without pystate, with the group's timeout cut to {BARE_TIMEOUT} s.
"""


class Outcome(NamedTuple):
    incident: pystate.Incident | None
    output: str
    seconds: float
    statuses: list[int | None]

    @property
    def report(self):
        return " ".join(str(self.incident or "").split())

    @property
    def is_healthy(self):
        is_quiet = self.incident is None and "RuntimeWarning: Step" not in self.output
        return is_quiet and not any(self.statuses) and None not in self.statuses


def outcomes(module, names, folder, *twin, is_watched=True):
    jobs = []
    for name in names:
        words = [module.__name__, name, *twin]
        job = {"cwd": tempfile.mkdtemp(dir=folder), "words": words}
        if is_watched:
            job["words"] = ["pystate", "run", "--hang-after", str(HANG_AFTER), "-m", *words]
        if module is hangs:
            job |= {"ranks": hangs.HANGS[name].ranks, "until": "Saved in", "seconds": 40}
            job |= {} if is_watched else {"env": {"TIMEOUT": BARE_TIMEOUT}, "seconds": 20}
        jobs.append(job)
    found = {}
    for name, job, result in zip(names, jobs, run_jobs(jobs), strict=True):
        saved = map(pystate.load_incident, Path(job["cwd"]).glob("incidents/*-rank-*"))
        output = "\n".join(result["outputs"])
        found[name] = Outcome(next(saved, None), output, result["seconds"], result["statuses"])
    return found


def marks_of_hang(name, outcome):
    """Whether the rank, the line and the cause are right."""
    case, incident = hangs.HANGS[name], outcome.incident
    if incident is None:
        return False, False, False
    has_line = linecache.getline(incident.file or "", incident.line or 0).endswith("# here\n")
    return incident.rank == case.rank, has_line, case.words in outcome.report


def has_cause(name, outcome):
    case, incident = crashes.CRASHES[name], outcome.incident
    return (
        bool(incident)
        and incident.kind == case.kind
        and all(x in outcome.report for x in case.words)
    )


def _torch_alone(outcome):
    errors = re.findall(r"^(?:\[rank(\d)\]: )?(\w+Error: .*)", outcome.output, re.M)
    texts = {
        rank: re.sub(r"\[/\S+\] |\[enforce.*?\] | \[127.*", "", text)[:110] for rank, text in errors
    }
    cells = [
        f"rank {rank}: " * bool(rank) + f"`{text.replace('`', '')}`" for rank, text in texts.items()
    ]
    return "; ".join(cells).replace("|", "/") or "nothing"


def _tables(folder):
    for module, cases in ((hangs, hangs.HANGS), (crashes, crashes.CRASHES)):
        names = list(cases)
        broken, twins = outcomes(module, names, folder), outcomes(module, names, folder, "healthy")
        bare, lines, right = outcomes(module, names, folder, is_watched=False), [], 0
        for name in names:
            outcome = broken[name]
            if module is hangs:
                marks = marks_of_hang(name, outcome)
                cells = [*("yes" if x else "no" for x in marks), f"{outcome.seconds:.0f}"]
                right += all(marks[:2]) and twins[name].is_healthy
            else:
                facts = outcome.incident.details["facts"] if outcome.incident else []
                said = " ".join([outcome.incident.headline if outcome.incident else "", *facts])
                said = said.replace(str(Path(__file__).parent) + "/", "")
                cells = ["yes" if has_cause(name, outcome) else "no", said]
                right += has_cause(name, outcome) and twins[name].is_healthy
            cells += ["quiet" if twins[name].is_healthy else "not quiet", _torch_alone(bare[name])]
            lines.append(f"| `{name}` | {cases[name].function.__doc__} | {' | '.join(cells)} |")
        title, columns = "Crashes: the right cause", ["cause", "pystate says"]
        if module is hangs:
            title, columns = "Hangs: the right rank and line", ["rank", "line", "cause", "seconds"]
        columns = ["case", "what happens", *columns, "its twin", "torch alone"]
        head = f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|"
        yield "\n".join([f"\n## {title} in {right} of {len(names)}\n", head, *lines, ""])


def _of_a_slow_rank():
    lines = []
    with started(2) as ranks:
        for part in ("loading", "logging", "computing", None):
            found = ranks.run(test_slow_rank.train, part, None, 0.3)[0]
            said = " ".join(message for _, message in found) or "nothing"
            lines.append(f"| {part or 'no part'} | {said} |")
    head = "| rank 1 is slow in | within 70 steps, pystate says |\n|---|---|"
    return "\n".join(["\n## A rank that is 30% slow\n", head, *lines, ""])


def _of_many_ranks():
    alert, seconds = many_ranks.report(1000)
    assert alert.rank == many_ranks.ODD_RANK
    return f"""
## A report from 1,000 ranks: {seconds:.1f} s

That is from the first question to the message, with both rounds. The ranks are threads of one
process, each with its own connection to a real `TCPStore`, and with answers of a real size.
"""


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_text(
            Path(__file__).with_name("README.md"),
            _INTRODUCTION + "".join(_tables(scratch)) + _of_a_slow_rank() + _of_many_ranks(),
        )
