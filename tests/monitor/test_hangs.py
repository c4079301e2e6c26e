"""A hang is reported with the rank, the line and the cause, and a pause is not."""

import re
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from benchmarks.failures import hangs, many_ranks, scoreboard
from benchmarks.failures.jobs import run_jobs
from pystate import load_incident, watch
from pystate.monitor._hangs.proofs import find_deadlock
from pystate.monitor._hangs.standing import CollectiveCall, Standing, State
from tests.helpers import run
from tests.ranks import clean_environment, torchrun

WITHOUT_A_LINE = "stopped", "killed"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("hangs"), list(hangs.HANGS)
    return [scoreboard.outcomes(hangs, names, folder, *twin) for twin in ((), ("healthy",))]


@pytest.mark.slow
@pytest.mark.parametrize("name", hangs.HANGS)
def test_the_rank_the_line_and_the_cause(cases, name):
    broken, twin = (outcomes[name] for outcomes in cases)
    expected = True, name not in WITHOUT_A_LINE, True
    assert scoreboard.marks_of_hang(name, broken) == expected, broken.output
    assert broken.output.count(", hang: ") == 1
    assert re.search(r"ranks? 0\S* MainThread:", (broken.incident.path / "stacks.txt").read_text())
    assert twin.is_healthy, twin.output


SET_UP = """
import os, pdb, subprocess, sys, threading, time
import torch, torch.distributed as dist
import pystate
from benchmarks.failures.hangs import Job
job = Job()
def watch(**options):
    return pystate.watch(job.model, job.optimizer, **{"hang_after": 2} | options)
def evaluate(seconds):
    job.model.eval()
    model, end = getattr(job.model, "module", job.model), time.monotonic() + seconds
    with torch.no_grad():
        while time.monotonic() < end:
            model(torch.ones(1, 8))
            time.sleep(0.05)
    job.model.train()
"""
SCRIPTS = {}


def script(code, ranks=1, **job):
    """The test gets the job's result. All jobs run side by side, since they mostly wait."""

    def register(test):
        SCRIPTS[test.__name__] = SET_UP + textwrap.dedent(code), {"ranks": ranks, **job}
        return test

    return register


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    jobs = []
    for code, job in SCRIPTS.values():
        folder = tmp_path_factory.mktemp("job")
        (folder / "train.py").write_text(code)
        jobs.append({"words": ["train"], "cwd": str(folder), "seconds": 45, **job})
    found = zip(SCRIPTS, jobs, run_jobs(jobs), strict=True)
    return {name: job | result for name, job, result in found}


@pytest.fixture
def result(results, request):
    """It has the ranks' `statuses`, and their output as `text`."""
    own = results[request.node.name]
    return own | {"text": " ".join(" ".join(own["outputs"]).split())}


@script(
    """
    with watch(on_hang="abort", hang_after=None):
        job.train(5 + job.rank)
    dist.barrier()
    """,
    ranks=2,
)
def test_a_rank_that_has_closed_its_watch_answers_and_abort_ends_the_job(result):
    assert "rank 0: at" in result["text"]
    assert "in step 5, after 5 backward passes; waits in barrier" in result["text"]
    assert (result["statuses"], "Traceback" in result["text"]) == ([124, 124], False)


@script(
    """
    w = watch(on_hang="abort")
    job.train(5)
    time.sleep(6 * job.rank)
    job.train(5)
    time.sleep(1.5)
    print([alert.kind for alert in w.alerts], [alert.rank for alert in w.alerts])
    """,
    ranks=2,
)
def test_a_job_that_moves_on_says_so_and_is_not_aborted(result):
    assert result["text"].count("hang: No progress") == 1
    assert result["text"].count("The job has moved on") == 1
    assert (result["statuses"], result["text"].count("['hang'] [1]")) == ([0, 0], 2)


@script(
    """
    watch(on_hang="abort", hang_after=None)
    job.train(5)
    evaluate(30 * job.rank)
    dist.barrier()
    """,
    ranks=2,
    env={"TIMEOUT": 14},
)
def test_a_working_rank_is_named_and_aborted_before_the_timeout(result):
    assert re.search(r"times out in [1-6] s", result["text"])
    assert "is working. The others wait for rank 1." in result["text"]
    assert "Timed out" not in result["text"]
    assert 124 in result["statuses"]


@script(
    """
    watch()
    job.train(5)
    evaluate(7 * job.rank)
    job.train(5)
    """,
    ranks=2,
)
def test_a_long_evaluation_on_one_rank_is_healthy(result):
    assert (result["statuses"], result["text"]) == ([0, 0], "")


@script(
    """
    watch(hang_after=None)
    job.train(5)
    groups = [dist.new_group(), dist.new_group()][:: 1 - 2 * job.rank]
    first = dist.all_reduce(torch.ones(1), group=groups[0], async_op=True)
    time.sleep(6)
    dist.all_reduce(torch.ones(1), group=groups[1])
    first.wait()
    """,
    ranks=2,
)
def test_asynchronous_calls_in_two_orders_are_no_deadlock(result):
    assert (result["statuses"], result["text"]) == ([0, 0], "")


@script(
    """
    watch()
    job.train(5)
    for index in range(40):
        time.sleep(0.1)
    subprocess.run([sys.executable, "-c", "import time\\nwhile time.process_time() < 3: pass"])
    thread = threading.Thread(target=evaluate, args=[4])
    thread.start(), thread.join()
    """
)
def test_a_loop_a_program_and_a_thread_at_work_are_healthy(result):
    assert (result["statuses"], result["text"]) == ([0], "")


@script(
    """
    watch()
    job.train(5)
    reader = subprocess.Popen(["sh", "-c", "while head -c 1000000 | grep -qa .; do sleep .1; done"],
                              stdin=subprocess.PIPE)
    torch.save([torch.ones(1 << 17) for _ in range(80)], reader.stdin)
    reader.stdin.close()
    """
)
def test_a_slow_checkpoint_is_healthy(result):
    assert (result["statuses"], result["text"]) == ([0], "")


@script(
    """
    import code
    watch()
    job.train(5)
    def typing(text):
        return subprocess.Popen(["sh", "-c", f"sleep 4; echo {text}"], stdout=-1, text=True).stdout
    pdb.Pdb(stdin=typing("c"), stdout=open(os.devnull, "w")).set_trace()
    sys.stdin = typing("pass")
    code.interact("", exitmsg="")
    """
)
def test_a_debugger_and_an_idle_prompt_are_healthy(result):
    assert (result["statuses"], "hang" in result["text"]) == ([0], False)


@script(
    """
    watch()
    job.train(5)
    def slow_backend(graph, inputs):
        subprocess.run(["sleep", "4"])
        return graph.forward
    torch.compile(lambda x: x + 1, backend=slow_backend)(torch.ones(1))
    """
)
def test_compilation_is_healthy(result):
    assert (result["statuses"], result["text"]) == ([0], "")


@script(
    """
    import warnings
    warnings.simplefilter("error")
    watch(on_hang="abort", out=None)
    job.train(5)
    threading.Event().wait()
    """
)
def test_one_process_is_aborted_at_twice_the_limit_whatever_the_warning_filter(result):
    assert "`threading.Event().wait()`; in step 5, after 5 backward passes" in result["text"]
    assert result["statuses"] == [124]


@script(
    """
    watch()
    job.train(5)
    if child := os.fork():
        os.waitpid(child, 0)
        threading.Event().wait(4)
    else:
        job.train(100)
        time.sleep(4)
    """
)
def test_the_watchdog_survives_a_fork_in_both_processes(result):
    assert "`time.sleep(4)`; in step 105" in result["text"]
    assert "`threading.Event().wait(4)`; in step 5" in result["text"]
    assert result["statuses"] == [0]


@script(
    """
    watch()
    job.train(5)
    if job.rank == 0:
        time.sleep(1)
        os.kill(os.getpid(), 19)
    job.train(5)
    """,
    ranks=2,
    until="Saved in",
)
def test_a_store_that_is_stopped_with_its_rank_does_not_silence_the_others(result):
    assert "rank 0: does not answer" in result["text"]


@script(
    """
    if job.rank == 0:
        watch()
    job.train(5)
    time.sleep(5 * job.rank)
    job.train(1)
    """,
    ranks=2,
)
def test_a_rank_without_a_watch_is_said_to_be_unseen(result):
    assert "rank 1: has no open watch" in result["text"]
    assert result["statuses"] == [0, 0]


@script(
    """
    watch()
    job.train(5)
    evaluate(5 * job.rank)
    """,
    ranks=2,
)
def test_a_rank_that_outlives_the_store_prints_nothing(result):
    assert (result["statuses"], result["text"]) == ([0, 0], "")


@script(
    """
    watch()
    job.train(5)
    if job.rank == 0:
        os._exit(0)
    time.sleep(5)
    """,
    ranks=2,
)
def test_a_rank_that_has_lost_the_store_speaks_alone(result):
    assert "rank 0: has ended or destroyed its process group" in result["text"]


@script(
    """
    watch()
    job.train(5)
    inner = job.model.module
    dist.barrier(), dist.destroy_process_group()
    store = "file://" + os.path.abspath("store")
    dist.init_process_group("gloo", store, rank=job.rank, world_size=2)
    job.model = torch.nn.parallel.DistributedDataParallel(inner)
    job.train(20)
    for _ in range(2 * (job.rank == 0)):
        torch.autograd.grad(inner(torch.ones(1, 8)).sum(), inner[0].weight)
    job.train(job.rank)
    dist.barrier()
    """,
    ranks=2,
    until="Saved in",
)
def test_a_new_group_is_followed_and_a_ranks_own_passes_are_not_counted(result):
    assert "Rank 0 has begun 1 backward pass fewer" in result["text"]


@script(
    """
    from benchmarks.failures.hangs import loader
    watch()
    for x in loader(20):
        job.step(x)
    for x in loader(20 + 4 * job.rank):
        dist.all_reduce(x)
    dist.barrier()
    """,
    ranks=2,
    until="Saved in",
)
def test_a_shorter_validation_loader(result):
    assert "Rank 0 has run out of data in a pass without updates" in result["text"]


@script(
    """
    watch()
    job.train(5)
    time.sleep(14 * job.rank)
    try:
        job.train(1)
    except RuntimeError:
        time.sleep(2)
    """,
    ranks=2,
    env={"TIMEOUT": 9},
)
def test_a_timeout_is_not_moving_on(result):
    assert (result["text"].count("No progress"), "moved on" in result["text"]) == (1, False)


@script(
    """
    from pystate.monitor._hangs.watchdog import watchdog
    watch()
    requests = []
    class Counting:
        def __init__(self, store): self.store = store
        def __getattr__(self, name):
            requests.extend({name} - {"is_stuck", "is_closed"})
            return getattr(self.store, name)
    watchdog._vigil.inquiry.store = Counting(watchdog._vigil.inquiry.store)
    for _ in range(50):
        job.step(), time.sleep(0.1)
    during = len(requests)
    time.sleep(4.5)
    print("requests", during, len(requests) > 0)
    dist.barrier()
    """,
    ranks=2,
)
def test_ordinary_steps_send_the_store_nothing(result):
    assert result["text"].count("requests 0 True") == 2


@script(
    """
    def train_in_a_group_of_its_own():
        store = "file://" + os.path.abspath("store")
        dist.init_process_group("gloo", store, rank=rank, world_size=2)
        job.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
        job.optimizer = torch.optim.SGD(job.model.parameters())
        watch()
        job.train(5)
        dist.destroy_process_group()
    rank = job.rank
    dist.barrier(), dist.destroy_process_group()
    train_in_a_group_of_its_own()
    del job
    """,
    ranks=2,
)
def test_a_store_in_a_file_is_still_deleted_at_the_end(result):
    assert (result["statuses"], list(Path(result["cwd"]).glob("store"))) == ([0, 0], [])


def test_the_thread_ends_with_the_last_watch_and_keeps_no_process_alive():
    code = f"""{SET_UP}
names = lambda: [thread.name for thread in threading.enumerate()]
with watch():
    print(names())
time.sleep(1.5)
print(names())
watch()
"""
    lines = run(sys.executable, "-c", code, env=clean_environment()).stdout.splitlines()
    assert lines == ["['MainThread', 'pystate']", "['MainThread']"]


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    options = torchrun(2)
    words = "-m", "pystate", "run", "--on-hang", "abort", "-m", hangs.__name__, "skips_a_batch"
    ended = run(
        sys.executable, *options["launcher"], *words, env=options["env"], cwd=tmp_path, check=False
    )
    (incident,) = map(load_incident, tmp_path.glob("incidents/hang-*"))
    assert (ended.returncode, incident.kind, incident.rank, incident.step) == (1, "hang", 1, 19)
    assert "All stacks" in (incident.path / "report.html").read_text()
    with pytest.raises(ValueError, match="holds no call of the model"):
        incident.replay(torch.nn.Linear(1, 1))


UNDER_NCCL = """
import os, time, torch, torch.distributed as dist
from torch import nn
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(12):
    loss = model(torch.randn(4, 8, device="cuda")).square().mean()
    {mistake}
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
"""


@pytest.mark.two_gpus
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (
            "if rank == 1 and step == 11: continue",
            "`optimizer.step()`; in step 11, after 12 backward passes; waits in all_reduce of "
            "float32 [9] from backward. rank 1:",
        ),
        (
            "if rank == 1 and step == 6: dist.all_reduce(loss.detach())",
            "waits in all_reduce of float32 [] from {script}:11 `if rank == 1",
        ),
    ],
)
def test_under_nccl_the_host_blocks_at_a_later_wait(mistake, words, tmp_path):
    (file := tmp_path / "train.py").write_text(UNDER_NCCL.format(mistake=mistake))
    env = clean_environment(gpus=True) | {"CUDASIM_STALL_SECONDS": "10"}
    command = *torchrun(2)["launcher"], "-m", "pystate", "run", "--on-hang", "abort", file
    ended = run(sys.executable, *command, env=env, cwd=tmp_path, check=False)
    assert list(tmp_path.glob("incidents/hang-*-rank-1")), ended.stderr
    assert "A deadlock" in ended.stderr
    assert words.format(script=file) in " ".join(ended.stderr.split())


def waiting(rank, name="all_reduce", number=7, size=(8,), group="nccl 0", **fields):
    call = CollectiveCall(group, number, name, f"float32 {list(size)}", size, True)
    return Standing(rank, **{"still": 5, "step": 3, "collectives": [call]} | fields)


@pytest.mark.parametrize(
    "standings",
    [
        [waiting(0), waiting(1)],
        [waiting(0, number=7), waiting(1, number=8)],
        [waiting(0, "all_to_all", size=(8,)), waiting(1, "all_to_all", size=(4,))],
        [waiting(0, "coalesced"), waiting(1, "broadcast")],
        [waiting(0, "send", None), waiting(1, "recv", None)],
        [waiting(0), waiting(1, state=State.ENDED)],
        [waiting(0), Standing(1, State.STOPPED)],
        [waiting(0, blocking_call="all_reduce"), Standing(1, blocking_call="all_reduce", still=5)],
    ],
)
def test_that_ranks_wait_proves_nothing(standings):
    assert find_deadlock(standings) is None


@pytest.mark.parametrize(
    "other", [waiting(1, "gather"), waiting(1, size=(4,)), Standing(1, State.DEAD)]
)
def test_another_collective_or_a_dead_member_does(other):
    assert find_deadlock([waiting(0), other]) is not None


def test_many_ranks_give_one_short_message():
    alert, _ = many_ranks.report(100)
    assert (alert.rank, len(str(alert).splitlines()) < 12) == (61, True)
    assert "ranks 0-60, 62-99: at train.py:40" in alert.message


@pytest.mark.parametrize(
    "options",
    [
        {"on_hang": "kill"},
        {"hang_after": 0},
        {"hang_after": "60"},
        {"hang_after": float("nan")},
        {"on_hang": "abort", "ignore": "hang"},
        {"on_hang": "abort", "max_alerts": 0},
    ],
)
def test_bad_options(options):
    model = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match=f"watch: {next(iter(options))}"):
        watch(model, torch.optim.SGD(model.parameters()), **options)
