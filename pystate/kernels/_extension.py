"""Loads the compiled extension."""

import os

# torch is imported first, so that the extension binds to its OpenMP runtime and shares its threads.
import torch  # noqa: F401

try:
    import pystate.kernels._native as native
except ImportError as error:
    raise ImportError(
        f"pystate's native extension did not load: {error}.\n"
        "Build it with `pip install .` in a clone of pystate, and run Python from another folder; "
        "or, to work inside the clone, with `pip install -e .`."
    ) from error

if forced_isa := os.environ.get("PYSTATE_CPU_ISA"):
    try:
        native.select_isa(forced_isa)
    except ValueError as error:
        raise ValueError(f"PYSTATE_CPU_ISA: {error}. Name one of those, or unset it.") from None

__all__ = ["native"]
