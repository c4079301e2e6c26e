import pytest

from pystate.state._environment import read_address, read_launch


def env(text):
    return dict(pair.split("=") for pair in text.split())


SRUN = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1 SLURM_STEP_ID=0"
SBATCH = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 SLURM_JOB_ID=7"


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("", (0, 1, 0)),
        ("LOCAL_RANK=-1 RANK=-1", (0, 1, 0)),
        ("LOCAL_RANK=0 WORLD_SIZE=1 RANK=", (0, 1, 0)),
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1", (3, 4, 1)),
        ("RANK=3 WORLD_SIZE=4", (3, 4, None)),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1", (3, 4, 1)),
        ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1", (3, 4, 1)),
        ("MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1", (3, 4, 1)),
        (SRUN, (5, 8, 1)),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=6", (5, 6, 1)),
        (f"{SRUN} WORLD_SIZE=8", (5, 8, 1)),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", (5, 8, 1)),
        (f"{SRUN} RANK=5 WORLD_SIZE=8", (5, 8, 1)),
        (f"{SRUN} RANK=21 WORLD_SIZE=32 LOCAL_RANK=3", (21, 32, 3)),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", (1, 2, 1)),
        ("LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2", (3, 4, 1)),
        (SBATCH, (0, 1, 0)),
        (f"{SBATCH} SLURM_STEP_ID=4294967290", (0, 1, 0)),
        (f"{SBATCH} SLURM_STEP_ID=0 SLURM_PTY_PORT=4000", (0, 1, 0)),
    ],
)
def test_the_innermost_launcher_gives_the_place(variables, place):
    launch = read_launch(env(variables))
    assert (launch.rank, launch.size, launch.local_rank) == place


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=one WORLD_SIZE=2", "RANK='one' must be a whole number"),
        ("RANK=0 WORLD_SIZE=2.0", "WORLD_SIZE='2.0' must be a whole number"),
        ("RANK=-2 WORLD_SIZE=2", "RANK='-2' must be"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 must be less than WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=0", "RANK=0 must be less than WORLD_SIZE=0"),
        ("RANK=1", "RANK=1 is set but WORLD_SIZE is not"),
        ("WORLD_SIZE=2", "WORLD_SIZE=2 is set but RANK is not"),
        ("LOCAL_RANK=1", "LOCAL_RANK=1 is set but RANK is not"),
        ("LOCAL_RANK=0 NODE_RANK=1 WORLD_SIZE=3", "NODE_RANK=1 .* Set LOCAL_WORLD_SIZE"),
        ("PMI_SIZE=2", "PMI_SIZE=2 is set but PMI_RANK is not"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=2", "LOCAL_RANK=2 must be less than WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=4 LOCAL_RANK=2 LOCAL_WORLD_SIZE=2", "less than LOCAL_WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=4", "LOCAL_WORLD_SIZE=4 must be from 1 to"),
        (f"{SRUN} WORLD_SIZE=4", "WORLD_SIZE=4 contradicts SLURM_NTASKS=8"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2", "SLURM_PROCID=1 is set but SLURM_STEP_ID"),
    ],
)
def test_bad_variables_are_named(variables, message):
    with pytest.raises(ValueError, match=message):
        read_launch(env(variables))


def address(variables):
    return read_address(env(variables), read_launch(env(variables)))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=99", ("head", 99)),
        ("PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2", ("127.0.0.1", 29500)),
        (f"{SRUN} SLURM_STEP_NUM_NODES=1", ("127.0.0.1", 29500)),
        (f"{SRUN} SLURM_STEP_NODELIST=r[2-3]gpu[07-09,11],big", ("r2gpu07", 29500)),
    ],
)
def test_the_address_of_rank_zero(variables, expected):
    assert address(variables) == expected


def test_mpirun_inside_sbatch_derives_one_port_on_all_nodes():
    """Its daemon on the second node was started by srun."""
    mpi = "MASTER_ADDR=a OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_COMM_WORLD_RANK"
    daemon = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1"
    assert address(f"{mpi}=0 {SBATCH}") == address(f"{mpi}=5 {daemon}")


def test_slurm_jobs_on_one_node_get_their_own_ports():
    jobs = [f"{SRUN} SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID={job}" for job in range(50)]
    assert len({address(job) for job in jobs}) == 50


@pytest.mark.parametrize(
    ("variables", "message"),
    [("", "MASTER_ADDR is not set"), ("MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT=70000")],
)
def test_a_bad_address_is_named(variables, message):
    with pytest.raises(ValueError, match=message):
        address(f"RANK=0 WORLD_SIZE=2 {variables}")
