"""First use under each launcher, in fresh processes."""

import json
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

from pystate import AcceleratorState, PartialState, set_seed
from tests.helpers import run, run_python
from tests.ranks import clean_environment, free_port, started, torchrun_variables

ATTRIBUTES = [
    *("distributed_type", "backend", "debug", "use_distributed", "default_device"),
    *("process_index", "local_process_index", "num_processes", "initialized", "fork_launched"),
    *("is_main_process", "is_local_main_process", "is_last_process"),
]


def place():
    state, total = PartialState(), torch.ones(1)
    dist.all_reduce(total)
    assert total == state.num_processes
    return state.process_index, state.local_process_index, state.is_main_process


@pytest.mark.parametrize("variables", [[{}], 1, 2, torchrun_variables(4, per_node=2)])
def test_every_attribute_is_as_in_accelerate(variables):
    def describe(module, kind):
        state = getattr(__import__(module), kind)(cpu=True)
        # accelerate's ranks say cpu:0, which equals no tensor's device.
        return [state.device.type, *(getattr(state, name) for name in ATTRIBUTES)]

    with started(variables) as ours, started(variables) as theirs:
        expected = theirs.run(describe, "accelerate", "PartialState")
        assert ours.run(describe, "pystate", "PartialState") == expected
        assert ours.run(describe, "pystate", "AcceleratorState") == expected


@pytest.mark.parametrize(
    "template",
    [
        "RANK={0} WORLD_SIZE=3 MASTER_ADDR=127.0.0.1",
        "OMPI_COMM_WORLD_RANK={0} OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK={0} "
        "OMPI_COMM_WORLD_LOCAL_SIZE=3",
        "PMI_RANK={0} PMI_SIZE=3 MASTER_ADDR=127.0.0.1",
        "MV2_COMM_WORLD_RANK={0} MV2_COMM_WORLD_SIZE=3 MASTER_ADDR=127.0.0.1",
        "SLURM_PROCID={0} SLURM_NTASKS=3 SLURM_LOCALID={0} SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1",
    ],
)
def test_several_cpu_processes_are_found_without_being_told(template):
    variables = [dict(v.split("=") for v in template.format(rank).split()) for rank in range(3)]
    with started(variables) as ranks:
        assert ranks.run(place) == [(0, 0, True), (1, 1, False), (2, 2, False)]
        assert ranks.run(lambda: os.environ["LOCAL_RANK"]) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([(0, 2), (1, 3)], "the same WORLD_SIZE"),
        ([(0, 3), (1, 2)], "the same WORLD_SIZE"),
        ([(0, 3), (1, 3), (1, 3)], "2 processes have RANK=1"),
    ],
)
def test_ranks_whose_variables_contradict_each_other_all_raise(places, message):
    variables = [{"RANK": r, "WORLD_SIZE": n, "MASTER_ADDR": "127.0.0.1"} for r, n in places]
    with started(variables) as ranks:
        assert all(message in str(error) for error in ranks.attempt(place, seconds=20))
        assert not any(ranks.run(lambda: PartialState._shared_state or dist.is_initialized()))


@pytest.mark.parametrize(("rank", "message"), [(0, "Ranks [1] had not"), (1, "MASTER_PORT=")])
def test_a_rank_that_never_comes_is_named(rank, message):
    with started([torchrun_variables(2)[rank]]) as ranks:
        assert message in str(ranks.attempt(lambda: PartialState(timeout=0.5))[0])


def test_a_group_that_exists_is_adopted_without_the_others_help(tmp_path):
    def adopt():
        rank = int(os.environ["WHO"])
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        if rank == 1:
            with pytest.warns(UserWarning, match="timeout=.*too late"):
                assert PartialState(timeout=5).is_last_process
        dist.barrier()
        return place()

    with started([{"WHO": 0}, {"WHO": 1}]) as ranks:
        assert ranks.run(adopt) == [(0, 0, True), (1, 1, False)]


def test_a_group_can_be_destroyed_and_made_again():
    def again():
        PartialState().destroy_process_group()
        with pytest.raises(RuntimeError, match="has been destroyed"):
            PartialState().wait_for_everyone()
        PartialState._reset_state()
        return place()

    with started(2) as ranks:
        assert ranks.run(again) == ranks.run(again) == [(0, 0, True), (1, 1, False)]


def test_a_child_of_a_rank_knows_its_place_and_does_not_join_again():
    def ask_child():
        code = "from pystate import PartialState; print(PartialState().process_index)"
        PartialState()
        return int(subprocess.check_output([sys.executable, "-c", code], timeout=40))

    with started(2) as ranks:
        assert ranks.run(ask_child) == [0, 1]


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("cpu", [True, False])
def test_beside_a_real_accelerator(cpu, ours_first):
    def both():
        import accelerate

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if ours_first:
                PartialState()
            accelerator = accelerate.Accelerator(cpu=cpu, mixed_precision="bf16")
            state = AcceleratorState()
        accelerator.wait_for_everyone()
        state.wait_for_everyone()
        complaints = sum("pystate counts 2 and accelerate counts 1" in str(w) for w in caught)
        return state.num_processes, state.mixed_precision, complaints

    with started(2) as ranks:
        assert ranks.run(both) == [(2, "bf16", 0 if cpu else 1)] * 2


def test_a_seed_can_be_each_ranks_own(group):
    assert group(2).run(lambda: set_seed(5, device_specific=True) or torch.initial_seed()) == [5, 6]


SCRIPT = """
import atexit, json, sys, torch.distributed as dist
atexit.register(lambda: open(f"{sys.argv[1]}/{state.process_index}.json", "w").write(
    json.dumps([*facts, dist.is_initialized()])))
from pystate import PartialState
state = PartialState()
with state.local_main_process_first(timeout=60), state.split_between_processes(range(4)) as part:
    facts = [state.local_process_index, list(part), state.mixed_precision]
assert "accelerate" not in sys.modules
"""


def launch(tmp_path, *commands):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    env = clean_environment() | {"HF_HOME": str(tmp_path)}
    agents = [
        subprocess.Popen([sys.executable, "-m", *command.split(), script, tmp_path], env=env)
        for command in commands
    ]
    try:
        assert [agent.wait(120) for agent in agents] == [0] * len(agents)
    finally:
        for agent in agents:
            agent.terminate()
    return [json.loads(path.read_text()) for path in sorted(tmp_path.glob("?.json"))]


@pytest.mark.slow
def test_two_torchrun_agents_as_two_nodes_and_the_group_is_gone_at_exit(tmp_path):
    common = f"--nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    agents = [f"torch.distributed.run {common} --node-rank {node}" for node in range(2)]
    assert launch(tmp_path, *agents) == [[rank % 2, [rank], "no", False] for rank in range(4)]


@pytest.mark.slow
def test_accelerate_launch(tmp_path):
    options = (
        f"--multi_gpu --num_processes 2 --mixed_precision bf16 --main_process_port {free_port()}"
    )
    assert launch(tmp_path, f"accelerate.commands.launch {options}") == [
        [0, [0, 1], "bf16", False],
        [1, [2, 3], "bf16", False],
    ]


def test_a_group_that_was_made_without_naming_a_backend():
    def adopt():
        dist.init_process_group()
        state = PartialState()
        state.wait_for_everyone()
        return state.backend

    with started(2) as ranks:
        assert ranks.run(adopt) == ["gloo"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ending", "is_destroyed"),
    [("", True), ("sys.exit(0)", True), ("sys.exit(1)", False), ("raise SystemExit(1)", False)],
)
def test_a_rank_that_fails_under_nccl_does_not_wait_to_destroy_its_group(ending, is_destroyed):
    code = f"""
        import atexit, sys, torch.distributed as dist, pystate
        atexit.register(lambda: print(not dist.is_initialized()))
        print(pystate.PartialState().backend)
        {ending}
    """
    variables = torchrun_variables(1)[0] | {"MASTER_PORT": free_port()}
    env = clean_environment(gpus=True) | {name: str(value) for name, value in variables.items()}
    assert run_python(code, env=env, check=False).stdout.split() == ["nccl", str(is_destroyed)]


@pytest.mark.slow
@pytest.mark.parametrize("is_early", [True, False])
def test_a_state_can_be_made_before_or_after_lightning_starts_its_ranks(tmp_path, is_early):
    pytest.importorskip("lightning")
    script = tmp_path / "train.py"
    script.write_text(f"""
import lightning, pystate
{is_early} and pystate.PartialState().wait_for_everyone()
fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
fabric.launch()
state = pystate.PartialState()
state.wait_for_everyone()
open(f"{{fabric.global_rank}}.txt", "w").write(str(state.process_index))
fabric.barrier()
""")
    run(sys.executable, script, env=clean_environment(), cwd=tmp_path, timeout=90)
    assert [(tmp_path / f"{rank}.txt").read_text() for rank in range(2)] == ["0", "1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "pystate.PartialState(True)",
        "dist.init_process_group('gloo'); pystate.gather(torch.ones(1))",
    ],
)
def test_a_rank_is_not_aborted_at_exit_while_a_thread_of_gloo_waits_for_the_gil(start):
    code = f"""
        import sys, time, torch, torch.distributed as dist, pystate
        {start}
        sys.kept = dist.group.WORLD  # torch's own modules keep it, if they are imported this late.
        sys.setswitchinterval(100)
        # Nothing else holds these tensors, so gloo's thread has to free them.
        dist.all_gather([torch.empty(2**22)], torch.ones(2**22), async_op=True)
        end = time.monotonic() + 1
        while time.monotonic() < end:
            pass
    """
    variables = torchrun_variables(1)[0] | {"MASTER_PORT": free_port()}
    env = clean_environment() | {name: str(value) for name, value in variables.items()}
    assert run_python(code, env=env, check=False).returncode == 0
