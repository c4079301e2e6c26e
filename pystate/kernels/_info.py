"""Reports how the extension was built, and which kernels are in use."""

from dataclasses import dataclass

import torch

from pystate._common.version import __version__
from pystate.kernels._backend import checked_devices, find_obstacle
from pystate.kernels._extension import native


@dataclass(frozen=True)
class BuildInfo:
    """How pystate was built, and what it uses on this machine.

    A field can be read as `info.cuda` or as `info["cuda"]`.

    Attributes:
        version: pystate's version.
        torch: The version of the torch that is running.
        compiler: The C++ compiler that built the extension.
        cpu_isa: The instruction set in use: "baseline", "avx2" or "avx512".
        cpu_isas: The instruction sets that this machine can run.
        openmp: Whether the CPU kernels were built to use several threads.
        threads: The number of threads that the CPU kernels may use.
        cuda: The CUDA version that the kernels were built with, or None for a CPU-only build.
        cuda_architectures: The GPU architectures that they were built for, such as "sm_90".
        devices: For each GPU that has been checked, "native" or why plain torch is used instead.
    """

    version: str
    torch: str
    compiler: str
    cpu_isa: str
    cpu_isas: tuple[str, ...]
    openmp: bool
    threads: int
    cuda: str | None
    cuda_architectures: tuple[str, ...]
    devices: dict[str, str]

    def __getitem__(self, field: str) -> object:
        return vars(self)[field]


def build_info(*, check_devices: bool = False) -> BuildInfo:
    """Describe how pystate was built, and which kernels it uses on this machine.

    Args:
        check_devices: Initialise CUDA and run the kernels' self-check on every GPU. Otherwise only
            the GPUs that pystate has already used are reported.

    Returns:
        A frozen dataclass with the fields `version`, `torch`, `compiler`, `cpu_isa`, `cpu_isas`,
        `openmp`, `threads`, `cuda`, `cuda_architectures` and `devices`. Its own `help` explains
        them.

    Example:
        >>> from pystate import build_info
        >>> build_info().cpu_isa in ("baseline", "avx2", "avx512")
        True
    """
    if check_devices:
        for index in range(torch.cuda.device_count()):
            find_obstacle(torch.device("cuda", index))
    return BuildInfo(
        version=__version__,
        torch=str(torch.__version__),
        compiler=native.compiler,
        cpu_isa=native.active_isa(),
        cpu_isas=tuple(native.available_isas()),
        openmp=native.openmp,
        threads=torch.get_num_threads() if native.openmp else 1,
        cuda=native.cuda_version,
        cuda_architectures=tuple(map(_nvcc_name, native.cuda_architectures.split())),
        devices={
            str(device): "native" if obstacle is None else f"plain torch, because {obstacle}"
            for device, obstacle in checked_devices().items()
        },
    )


def _nvcc_name(cmake_name: str) -> str:
    number, _, kind = cmake_name.partition("-")
    return f"compute_{number}" if kind == "virtual" else f"sm_{number}"
