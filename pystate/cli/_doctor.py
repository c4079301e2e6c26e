"""`pystate doctor`: prints how the extension was built, and which devices it can use."""

import sys


def run(arguments: object) -> int:
    try:
        from pystate.kernels import build_info
    except (ImportError, ValueError) as error:
        print(error, file=sys.stderr)
        return 1

    info = build_info(check_devices=True)
    cuda = "not built (reinstall with nvcc on PATH)"
    if info.cuda:
        cuda = f"{info.cuda} for {', '.join(info.cuda_architectures)}"
    rows = {
        "pystate": info.version,
        "torch": info.torch,
        "compiler": info.compiler,
        "cpu_isa": f"{info.cpu_isa} (this machine has {', '.join(info.cpu_isas)})",
        "threads": f"{info.threads} ({'shared with torch' if info.openmp else 'no OpenMP'})",
        "cuda": cuda,
        **(info.devices or {"GPUs": "none that torch can use"}),
    }
    for name, value in rows.items():
        print(f"{name:<9} {value}")
    return 0
