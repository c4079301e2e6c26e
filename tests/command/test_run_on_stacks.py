"""`pystate run` under torchrun, on scripts that shard their model or their optimizer."""

import sys
from importlib.util import find_spec

import pytest

from tests.command.test_run import SCRIPTS, incidents_in, own_lines
from tests.helpers import run
from tests.monitor.stacks import Model
from tests.monitor.test_blame import line_of
from tests.ranks import torchrun


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "stack"),
    [
        ("loop", "zero redundancy"),
        ("loop", "own all-reduce"),
        ("loop", "fsdp1"),
        ("loop", "deepspeed zero 3"),
        ("transformers", "deepspeed 2"),
        ("lightning", "fsdp2"),
    ],
)
def test_all_ranks_skip_as_if_the_batch_had_not_been_there(trainer, stack, tmp_path):
    if not all(
        map(find_spec, {trainer, *stack.split()} & {"transformers", "lightning", "deepspeed"})
    ):
        pytest.skip(f"needs {trainer} with {stack}")

    def launch(prefix, numbers):
        options = torchrun(2)
        script = SCRIPTS / "on_a_stack.py", trainer, stack, "gradient", *numbers
        words = *options["launcher"], *prefix, *script
        result = run(sys.executable, *words, cwd=tmp_path, env=options["env"])
        return [one for one in result.stdout.splitlines() if one.startswith("answer")], result

    group = ["--group", "world"] if stack == "own all-reduce" else []
    skipped, result = launch(["-m", "pystate", "run", "--on-fault", "skip", *group], "012345")
    (incident,) = incidents_in(tmp_path / "incidents")
    assert (incident.step, incident.rank, incident.op) == (3, 1, "aten.sqrt.default")
    assert (incident.line, len(own_lines(result))) == (line_of(Model, "# gradient"), 2)
    assert skipped == launch([], "01245")[0] != []
