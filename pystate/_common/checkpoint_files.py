"""Finds and opens the files of a checkpoint, without running any code from them."""

import json
import os
import pickle
import re
import struct
import zipfile
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch

from pystate._common.fields import read_fields
from pystate._common.formats import parsing

_SUFFIXES = ".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pt.tar", ".pth.tar"
# A scan cannot read a .distcp file, but must not pass over it in silence.
_ALL_SUFFIXES = *_SUFFIXES, ".npy", ".npz", ".distcp"


class _ShardIndex(TypedDict):
    weight_map: dict[str, str]


def files_in(path: Path) -> list[Path]:
    """The tensor files of a checkpoint, given a file, a shard index or a folder."""
    if path.name.endswith(".index.json"):
        with parsing(path):
            shards = read_fields(_ShardIndex, json.loads(path.read_bytes()))["weight_map"]
        return [path.parent / name for name in shards.values()]
    if not path.is_dir():
        return [path]
    files = _direct_files(path)
    if not files:  # The folder may hold one checkpoint in each subfolder.
        files = [file for folder in sorted(path.glob("[!.]*/")) for file in _direct_files(folder)]
    if not files:
        raise ValueError(f"it holds no file that ends in {', '.join(_SUFFIXES)}")
    return files


def files_below(path: Path) -> list[Path]:
    """Like `files_in`, but with NumPy's files, and with every subfolder that is not hidden.

    An incident in a subfolder is left out, since it is meant to hold the batch with the NaN.
    """
    if not path.is_dir():
        return files_in(path)
    files: list[Path] = []
    visited = set()
    for name, subfolders, names in os.walk(path, onerror=_raise, followlinks=True):
        folder = Path(name)
        if folder.resolve() in visited or (folder != path and "incident.json" in names):
            subfolders.clear()
            continue
        visited.add(folder.resolve())
        subfolders[:] = sorted(one for one in subfolders if not one.startswith("."))
        files += _direct_files(folder, _ALL_SUFFIXES)
    if not files:
        raise ValueError(f"it holds no file that ends in {', '.join(_ALL_SUFFIXES)}")
    return files


def _raise(error: OSError) -> None:
    raise error


def _direct_files(folder: Path, suffixes: tuple[str, ...] = _SUFFIXES) -> list[Path]:
    # transformers' training_args.bin holds a pickled object, and no tensors.
    files = [
        file
        for file in folder.glob("*")
        if file.name.endswith(suffixes) and file.name != "training_args.bin" and not file.is_dir()
    ]
    files += folder.glob("*-shards/*.safetensors")  # A Checkpoint saves a sharded model there.
    indexed = [file for index in folder.glob("*.index.json") for file in files_in(index)]
    return sorted(files) + indexed


def load_pickled(file: Path) -> Any:
    """`torch.load` with `weights_only`, which here also allows NumPy arrays and scalars.

    Checkpoints often hold a metric or a random state in those types.
    """
    dtypes = [np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + "efdFD"]
    builders: list[Any] = [value.__reduce__()[0] for value in (np.empty(0), np.float64(0))]
    modules = "numpy.core.multiarray", "numpy._core.multiarray"  # in NumPy 1 and in NumPy 2
    named = [
        (builder, f"{module}.{builder.__name__}") for builder in builders for module in modules
    ]
    allowed: list[Any] = [np.ndarray, np.dtype, *named, *map(type, dtypes)]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        if name := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise ValueError(
                f"it holds a pickled {name[1]}, and loading that could run code. "
                "Save the state_dict by itself."
            ) from None
        raise ValueError(
            "it is not a checkpoint that can be loaded without running code."
        ) from None
    except (struct.error, EOFError, OSError) as error:
        if getattr(error, "filename", None):  # The file could not be opened.
            raise
        raise ValueError(f"it has been cut short, or is not a checkpoint ({error}).") from None


def is_safetensors(file: Path) -> bool:
    """Whether the file has the safetensors suffix, or JSON after its first 8 bytes."""
    with file.open("rb") as stream:
        return file.suffix == ".safetensors" or stream.read(9)[8:] == b"{"
