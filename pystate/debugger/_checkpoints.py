"""Finds and opens the files of a checkpoint, without running any code from them."""

import json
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

_SUFFIXES = ".safetensors", ".pt", ".pth", ".bin", ".ckpt"


class _ShardIndex(TypedDict):
    weight_map: dict[str, str]


def files_in(path: Path) -> list[Path]:
    if path.name.endswith(".index.json"):
        with parsing(path):
            shards = read_fields(_ShardIndex, json.loads(path.read_bytes()))["weight_map"]
        return [path.parent / name for name in shards.values()]
    if not path.is_dir():
        return [path]
    found = _direct_files(path)
    if not found:  # a folder of checkpoints
        found = [file for one in sorted(path.glob("[!.]*/")) for file in _direct_files(one)]
    if not found:
        raise ValueError(f"it holds no file that ends in {', '.join(_SUFFIXES)}")
    return found


def _direct_files(folder: Path) -> list[Path]:
    # transformers keeps a pickled object, and no tensor, under this name.
    found = [f for f in folder.glob("*") if f.suffix in _SUFFIXES and f.name != "training_args.bin"]
    found += folder.glob("*-shards/*.safetensors")  # A Checkpoint keeps a sharded model there.
    return sorted(found) + [one for index in folder.glob("*.index.json") for one in files_in(index)]


def load_pickled(file: Path) -> Any:
    """NumPy's arrays and numbers are admitted too: a metric or a random state is often one."""
    numbers = [np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + "efd"]
    builders: list[Any] = [value.__reduce__()[0] for value in (np.empty(0), np.float64(0))]
    homes = "numpy.core.multiarray", "numpy._core.multiarray"  # in NumPy 1 and in NumPy 2
    named = [(one, f"{home}.{one.__name__}") for one in builders for home in homes]
    admitted: list[Any] = [np.ndarray, np.dtype, *named, *map(type, numbers)]
    try:
        with torch.serialization.safe_globals(admitted):
            return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        if name := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise ValueError(
                f"it holds a pickled {name[1]}, and loading that could run code. "
                "Save the state_dict by itself."
            ) from None
        raise ValueError("it is no checkpoint that can be loaded without running code.") from None
    except (struct.error, EOFError, OSError) as error:
        if getattr(error, "filename", None):  # It could not be opened.
            raise
        raise ValueError(f"it has been cut short, or is no checkpoint ({error}).") from None


def is_safetensors(file: Path) -> bool:
    with file.open("rb") as stream:
        return file.suffix == ".safetensors" or stream.read(9)[8:] == b"{"
