"""Reads the environment variables that launchers set. Nothing here needs a process group."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

Environment = Mapping[str, str]

PRECISIONS = ("no", "fp16", "bf16", "fp8")


class Variables(NamedTuple):
    """The names of one launcher's environment variables."""

    rank: str
    size: str
    local_rank: str
    local_size: str


TORCHRUN = Variables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = Variables(
    *(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
)
_MPICH = Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_MVAPICH = Variables(*(f"MV2_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))

_LIGHTNING = "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE"

# SLURM numbers its own steps (the batch script, an interactive shell) from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_STEPS_PER_JOB = 16  # Each job gets this many ports.


@dataclass(frozen=True)
class Launch:
    """This process's ranks and the world's sizes, from its launcher. An unknown value is None."""

    rank: int = 0
    size: int = 1
    local_rank: int | None = 0
    local_size: int | None = 1
    variables: Variables | None = None

    def __str__(self) -> str:
        names = self.variables or TORCHRUN
        return f"{names.rank}={self.rank}, {names.size}={self.size}"


def read_launch(env: Environment) -> Launch:
    """Find the launcher that started this process, and read and validate its variables."""
    if is_from_lightning(env):
        env = {**env, TORCHRUN.rank: str(_rank_under_lightning(env))}
    launchers = [TORCHRUN, _OPEN_MPI, _MPICH, _MVAPICH, *_slurm_variables(env)]
    started = [names for names in launchers if read_number(env, names.rank) is not None]
    if not started:
        _refuse_variables_without_rank(env, launchers)
        return Launch()

    # The first launcher listed is the innermost: torchrun may run under srun, but not the reverse.
    names = started[0]
    rank, size = read_number(env, names.rank), read_number(env, names.size)
    assert rank is not None
    if size is None:
        raise ValueError(
            f"{names.rank}={rank} is set but {names.size} is not. Set both or neither."
        )
    _require_below(names.rank, rank, names.size, size)
    exported_size = read_number(env, TORCHRUN.size)
    if exported_size not in (None, size):
        raise ValueError(
            f"WORLD_SIZE={exported_size} contradicts {names.size}={size}. Unset WORLD_SIZE."
        )

    # srun sets PMI_RANK but no local rank to go with it, and scripts copy SLURM_PROCID to RANK.
    agreeing = [
        launcher
        for launcher in started
        if (env[launcher.rank], env.get(launcher.size)) == (str(rank), str(size))
    ]
    sources = [names, *agreeing, TORCHRUN]
    local_rank_name, local_rank = _first_number(env, [launcher.local_rank for launcher in sources])
    local_size_name, local_size = _first_number(env, [launcher.local_size for launcher in sources])
    if local_size is not None and not 0 < local_size <= size:
        raise ValueError(f"{local_size_name}={local_size} must be from 1 to {names.size}={size}.")
    if local_rank is not None:
        limit = (names.size, size) if local_size is None else (local_size_name, local_size)
        _require_below(local_rank_name, local_rank, *limit)
    if size == 1:
        local_rank, local_size = 0, 1
    return Launch(rank, size, local_rank, local_size, names)


def read_address(env: Environment, launch: Launch) -> tuple[str, int]:
    """Return the host and port at which rank 0 listens, deriving them if they are not set."""
    # mpirun starts its daemons with srun, so some of its ranks see the variables of that step.
    in_srun = any(
        (env.get(names.rank), env.get(names.size)) == (str(launch.rank), str(launch.size))
        for names in _slurm_variables(env)
    )
    host = env.get("MASTER_ADDR", "").strip()
    if not host:
        if launch.local_size == launch.size or (in_srun and env.get("SLURM_STEP_NUM_NODES") == "1"):
            host = "127.0.0.1"
        elif in_srun and (nodes := env.get("SLURM_STEP_NODELIST")):
            # This takes the first host of a list such as "gpu[07-09],big".
            host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
        else:
            raise ValueError(
                f"MASTER_ADDR is not set, so this process ({launch}) cannot find the others. "
                "Set it on every rank to the host of rank 0; on one machine, to 127.0.0.1."
            )
    port = read_number(env, "MASTER_PORT")
    if port is None:
        job, step = read_number(env, "SLURM_JOB_ID"), read_number(env, "SLURM_STEP_ID")
        # Jobs and steps that share a node must get different ports.
        step = (step or 0) if in_srun else _STEPS_PER_JOB - 1
        port = 29500 if job is None else 20000 + (job * _STEPS_PER_JOB + step) % 10000
    if not 0 < port < 65536:
        raise ValueError(f"MASTER_PORT={port} is no port. Use one from 1 to 65535, such as 29500.")
    return host, port


def read_number(env: Environment, name: str) -> int | None:
    """Return a variable as a non-negative integer, or None if it is unset or empty."""
    text = env.get(name, "").strip()
    if text == "" or (text == "-1" and name in (TORCHRUN.rank, TORCHRUN.local_rank)):
        return None  # Training scripts use -1 for "not distributed".
    if not (text.isascii() and text.isdigit()):
        raise ValueError(
            f"{name}={env[name]!r} must be a whole number, 0 or more. Set or unset it."
        )
    return int(text)


def read_flag(env: Environment, name: str) -> bool:
    text = env.get(name, "").strip().lower()
    if text in ("1", "true", "t", "yes", "y", "on"):
        return True
    if text in ("", "0", "false", "f", "no", "n", "off"):
        return False
    raise ValueError(f"{name}={env[name]!r} must be true or false.")


def read_precision(env: Environment) -> str:
    name = "ACCELERATE_MIXED_PRECISION"
    return check_precision(env.get(name) or "no", name)


def check_precision(value: object, source: str) -> str:
    precision = str(value).lower()
    if precision not in PRECISIONS:
        raise ValueError(f"{source}={value!r} must be one of {', '.join(map(repr, PRECISIONS))}.")
    return precision


def is_from_lightning(env: Environment) -> bool:
    """Whether the variables are those of Lightning's launcher, which sets no global rank."""
    ranks = (
        names.rank for names in (TORCHRUN, _OPEN_MPI, _MPICH, _MVAPICH, *_slurm_variables(env))
    )
    if any(read_number(env, name) is not None for name in ranks):
        return False
    return all(read_number(env, name) is not None for name in _LIGHTNING)


def _rank_under_lightning(env: Environment) -> int:
    node, local_rank, size = (read_number(env, name) or 0 for name in _LIGHTNING)
    per_node = read_number(env, TORCHRUN.local_size) or (node and torch.cuda.device_count())
    if node and not (per_node and size % per_node == 0 and node * per_node < size):
        raise ValueError(
            f"NODE_RANK={node} is set but RANK is not, and the number of processes on each node "
            "is not known. Set LOCAL_WORLD_SIZE to it."
        )
    return node * per_node + local_rank


def _slurm_variables(env: Environment) -> list[Variables]:
    """Return SLURM's variable names, only under srun: an sbatch script is a single process."""
    step = env.get("SLURM_STEP_ID") or env.get("SLURM_STEPID")
    if step is None:
        in_step = "SLURM_STEP_NUM_TASKS" in env
    else:
        in_step = step.isdigit() and int(step) < _FIRST_SPECIAL_STEP
    # Under `srun --pty`, only one task has the terminal.
    if not in_step or "SLURM_PTY_PORT" in env:
        return []
    size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
    return [Variables("SLURM_PROCID", size, "SLURM_LOCALID", "")]


def _refuse_variables_without_rank(env: Environment, launchers: list[Variables]) -> None:
    """Raise if variables imply several processes but give no rank: each would act as rank 0."""
    for names in launchers:
        for name, single_process_value in ((names.size, 1), (names.local_rank, 0)):
            if (value := read_number(env, name)) not in (None, single_process_value):
                raise ValueError(
                    f"{name}={value} is set but {names.rank} is not. Start the script with a "
                    f"launcher such as torchrun, or unset {name} to run one process."
                )
    if task := read_number(env, "SLURM_PROCID"):
        raise ValueError(
            f"SLURM_PROCID={task} is set but SLURM_STEP_ID and SLURM_STEP_NUM_TASKS name no srun "
            "step. Pass them on to this process, or set RANK and WORLD_SIZE."
        )


def _first_number(env: Environment, names: list[str]) -> tuple[str, int | None]:
    """Return the name and the value of the first of these variables that is set."""
    values = ((name, read_number(env, name)) for name in names)
    return next(((name, value) for name, value in values if value is not None), ("", None))


def _require_below(name: str, value: int, limit_name: str, limit: int) -> None:
    if value >= limit:
        raise ValueError(
            f"{name}={value} must be less than {limit_name}={limit}: ranks count from 0."
        )
