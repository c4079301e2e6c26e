"""`pystate run` watches a script that nobody has edited."""

import os
import re
import sys
import textwrap
from pathlib import Path

import pytest

from pystate import load_incident
from pystate.cli import main
from tests.helpers import run
from tests.ranks import torchrun

SCRIPTS = Path(__file__).with_name("scripts")
PYSTATE_RUN = sys.executable, "-m", "pystate", "run"
TRAINING = """
import sys, torch
from torch import nn
torch.manual_seed(0)
def train(model, optimizer, *divisors):
    for divisor in divisors:
        optimizer.zero_grad()
        (model(torch.ones(2, 4)).sum() / divisor).backward()
        optimizer.step()
"""


def own_lines(result):
    return [line for line in result.stderr.splitlines() if line.startswith("pystate")]


def without_times(text):
    """PEFT imports DeepSpeed if it is installed, which logs a line with the time."""
    return re.sub(r"\d\d:\d\d:\d\d,\d+", "", text)


def incidents_in(folder):
    return [load_incident(one) for one in sorted(folder.glob("step-*"))]


def run_script(folder, code, *flags, **options):
    (folder / "script.py").write_text(TRAINING + textwrap.dedent(code))
    return run(*PYSTATE_RUN, *flags, "script.py", cwd=folder, **options)


@pytest.mark.parametrize(
    ("name", "library", "watched", "op", "factory"),
    [
        ("plain", "torch", "Sequential with AdamW, and a GradScaler", "div", None),
        pytest.param(
            "trainer_with_peft",
            "peft",
            "PeftModelForCausalLM with AdamW",
            "div",
            "build",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "lightning_module",
            "lightning",
            "Regressor with Adam",
            "sqrt",
            "Regressor",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "ppo",
            "stable_baselines3",
            "ActorCriticPolicy with Adam",
            "div",
            None,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_planted_fault_is_named_and_the_healthy_twin_is_unchanged(
    name, library, watched, op, factory, tmp_path
):
    pytest.importorskip(library)
    script = SCRIPTS / f"{name}.py"
    bare, healthy = (run(*x, script, cwd=tmp_path) for x in ([sys.executable], PYSTATE_RUN))
    assert without_times(healthy.stdout) == without_times(bare.stdout) != ""
    out = tmp_path / "incidents"
    first, last = own_lines(healthy)
    assert first == f"pystate: watching {watched}. Incidents go to {out}."
    assert re.fullmatch(r"pystate: \d+ updates checked. Nothing was found.", last)
    assert len(healthy.stderr.splitlines()) == len(bare.stderr.splitlines()) + 2
    assert not out.exists()

    faulty = run(*PYSTATE_RUN, script, "faulty", cwd=tmp_path, check=False)
    (incident,) = incidents_in(out)
    assert (faulty.returncode, incident.op.split(".")[1], incident.file) == (1, op, str(script))
    assert script.read_text().splitlines()[incident.line - 1].endswith("# culprit")
    assert incident.headline in faulty.stderr
    if factory is not None:
        command = "replay", incident.path, "--model", f"{name}:{factory}"
        again = run(sys.executable, "-m", "pystate", *command, cwd=SCRIPTS)
        assert again.stdout.splitlines()[:3] == str(incident).splitlines()[:3]


FACTS = """
import atexit, os, sys
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
print(sorted(globals()), type(__builtins__), "torch" in sys.modules)
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
exec(sys.argv[1])
"""


@pytest.mark.parametrize("target", [["app/tool.py"], ["-m", "app.tool"], ["-m", "app"], ["app"]])
@pytest.mark.parametrize(
    "ending",
    ["pass", "sys.exit(3)", "sys.exit('why')", "1 / 0", "raise KeyboardInterrupt", "not python"],
)
def test_it_leaves_everything_as_python_would(target, ending, tmp_path):
    (tmp_path / "app").mkdir()
    for name in ("tool", "__main__"):
        (tmp_path / "app" / f"{name}.py").write_text(FACTS)
    arguments = *target, ending, "--out", "x", "--", "-m", "--max", "--help"
    theirs, ours = (
        run(*launcher, *arguments, cwd=tmp_path, check=False)
        for launcher in ([sys.executable], PYSTATE_RUN)
    )
    (notice,) = own_lines(ours)
    assert "nothing was watched" in notice
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
    assert ours.stderr.replace(f"{notice}\n", "") == theirs.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "missing.py does not exist"),
        (["--ranges-every", "0", __file__], "'0' is no whole number of 1 or more"),
        (["--max-weight-bytes", "1GB", __file__], "'1GB' is no whole number"),
        (["--out", __file__, __file__], "is a file. Name a folder"),
        (["--on-fault", "ignore", __file__], "invalid choice"),
    ],
)
def test_a_wrong_command_is_refused_before_the_script_starts(words, message, capsys):
    with pytest.raises(SystemExit) as caught:
        sys.exit(main(["run", *words]))
    assert (caught.value.code, message in capsys.readouterr().err) == (2, True)


def test_flags_and_models_that_come_and_go(tmp_path):
    code = """
        import gc, os, weakref
        os.chdir("/")
        first = nn.Linear(4, 4)
        train(first, torch.optim.Adam(first.parameters()), 1, 0)
        train(first, torch.optim.SGD(first.parameters(), 0.1), 1, 0)
        reference = weakref.ref(first)
        del first
        gc.collect()
        assert reference() is None
        a, b = nn.Linear(4, 4), nn.Linear(4, 1)
        train(lambda x: b(a(x)), torch.optim.SGD([*a.parameters(), *b.parameters()], 0.1), 0, 1)
        bare = torch.ones(4, requires_grad=True)
        train(lambda x: x * bare, torch.optim.SGD([bare], 0.1), 1, 1, 0, 1)
        assert all(one.isfinite().all() for one in (a.weight, bare))
    """
    result = run_script(tmp_path, code, "--on-fault", "skip", "--out", "o", "--history", "1e1")
    assert [line.split(". ")[0] for line in own_lines(result)] == [
        "pystate: watching Linear with Adam",
        "pystate: watching Linear with SGD",
        "pystate: watching Linear and Linear with SGD",
        "pystate: watching tensors outside any module with SGD",
        "pystate: 10 updates checked, 4 of them dropped",
    ]
    found = [(one.step, one.op) for one in incidents_in(tmp_path / "o")]
    assert found == [(step, "aten.div.Tensor") for step in range(4)]


def test_a_watch_of_the_scripts_own_gets_the_tape_and_no_twin(tmp_path):
    code = """
        import pystate
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(model, optimizer, 1)
        with pystate.watch(model, optimizer, out="own", on_fault="skip") as watching:
            train(model, optimizer, 1, 0, 1)
        print([one.op for one in watching.incidents])
    """
    assert run_script(tmp_path, code).stdout == "['aten.div.Tensor']\n"
    assert not (tmp_path / "incidents").exists()


def test_without_the_tape_the_fault_is_still_caught(tmp_path):
    code = """
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(model, optimizer, 1)
        print(len(torch.overrides._get_current_function_mode_stack()))
        train(model, optimizer, 0)
    """
    assert run_script(tmp_path, code, "--no-tape", check=False).stdout == "0\n"
    assert [one.verdict for one in incidents_in(tmp_path / "incidents")] == ["outside"]


def test_a_guard_that_calls_exit_and_an_optimizer_in_every_step(tmp_path):
    code = """
        model = nn.Linear(4, 4)
        for _ in range(40):
            train(model, torch.optim.SGD(model.parameters(), 0.1), 1)
        loss = (model(torch.ones(4)) * 0).log().sum()
        if not loss.isfinite():
            exit(4)
    """
    result = run_script(tmp_path, code, check=False)
    assert result.returncode == 4
    assert own_lines(result)[-1].startswith("pystate: 40 updates checked. 1 fault (")
    assert [one.op for one in incidents_in(tmp_path / "incidents")] == ["aten.log.default"]


DDP = """
    def on_a_rank(rank, **options):
        import atexit, time
        atexit.register(time.sleep, 0.2)  # gloo's threads abort a process that ends before them.
        torch.distributed.init_process_group("gloo", rank=rank, **options)
        inner = nn.Sequential(nn.Linear(4, 4))
        model = nn.parallel.DistributedDataParallel(inner)
        train(model, torch.optim.SGD(model.parameters(), 0.1), 1, 1, 1 - rank, 1)
        print(inner[0].weight.isfinite().all().item())
        torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    code = textwrap.dedent(DDP) + "import os; on_a_rank(int(os.environ['RANK']))"
    (tmp_path / "script.py").write_text(TRAINING + code)
    options = torchrun(2)
    words = *options["launcher"], "-m", "pystate", "run", "--on-fault", "skip", "script.py"
    result = run(sys.executable, *words, cwd=tmp_path, env=options["env"])
    assert (result.stdout.count("True"), len(own_lines(result))) == (2, 2)
    (incident,) = incidents_in(tmp_path / "incidents")
    assert (incident.step, incident.rank, incident.op) == (2, 1, "aten.div.Tensor")
    assert ("gradient", "0.weight") in incident.damage


@pytest.mark.slow
def test_a_script_that_starts_its_own_ranks_is_left_alone_and_told(tmp_path):
    code = f"""{DDP}
    import subprocess
    rank = len(sys.argv) - 1
    other = None if rank else subprocess.Popen([sys.executable, __file__, "other"])
    on_a_rank(rank, world_size=2, init_method="file://{tmp_path}/store")
    sys.exit(other and other.wait())
    """
    result = run_script(tmp_path, code, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=100)
    notice, closing = own_lines(result)
    assert "torchrun ... -m pystate run" in notice
    assert closing == "pystate: 0 updates checked. 1 blind spot (ranks: 1)."


def test_a_profile_is_not_flooded_by_the_search_for_the_model(tmp_path):
    code = """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with torch.profiler.profile(with_stack=True) as profile:
            train(model, optimizer, 1, 1, 1)
        # profile.events() would read the names of code that torch's lazy imports have freed.
        print(len(profile.profiler.kineto_results.events()))
    """
    assert 1_000 < int(run_script(tmp_path, code).stdout) < 20_000


@pytest.mark.parametrize("ending", ["reaches the loss", "raises in the rollout"])
def test_a_nan_that_is_born_under_no_grad_gets_its_line(tmp_path, ending):
    code = f"""
        policy = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(policy.parameters(), 0.01)
        for update in range(4):
            targets = torch.zeros(300)
            for turn in range(300):
                with torch.no_grad():
                    spread = torch.tensor(float((update, turn) != (3, 7)))
                    logits = policy(torch.randn(4)) * spread / spread  # the culprit
                    if {ending == "raises in the rollout"}:
                        torch.distributions.Categorical(logits=logits).sample()
                    targets[turn] = logits.max()
            (policy(torch.randn(300, 4))[:, 0] - targets).square().mean().backward()
            optimizer.step()
    """
    assert run_script(tmp_path, code, check=False).returncode == 1
    (incident,) = incidents_in(tmp_path / "incidents")
    assert (incident.step, incident.kind) == (3, "0/0")
    assert "the culprit" in incident.details["code"]
