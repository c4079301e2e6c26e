import json
import pickle
import re
import sys
import zipfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from pystate._common.nested import tensor_leaves
from pystate._common.text import describe_counts
from pystate.debugger._stored import index_safetensors
from pystate.kernels import Scan, scan

_PIECE_BYTES = 64 << 20
_SUFFIXES = ".safetensors", ".pt", ".pth", ".bin", ".ckpt"
_COUNTS = "nan_count", "posinf_count", "neginf_count"


def run(arguments: Namespace) -> int:
    bad: list[dict[str, Any]] = []
    errors, files, checked = [], [], 0
    for path in map(Path, arguments.files):
        try:
            files += _files_in(path)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            errors.append({"file": str(path), "error": str(error)})
    files = list(dict.fromkeys(files))
    total = sum(file.stat().st_size for file in files if file.is_file())
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for file in files:
            try:
                for name, scans in _scan_file(file, bar):
                    checked += 1
                    counts = {
                        key: sum(getattr(one, key) for one in scans) for key in (*_COUNTS, "numel")
                    }
                    if not all(one.finite for one in scans):
                        bad.append({"file": str(file), "tensor": name, **counts})
            except Exception as error:  # torch.load raises whatever its unpickler meets
                errors.append({"file": str(file), "error": " ".join(str(error).split())[:500]})

    if arguments.json:
        print(json.dumps({"tensors": checked, "not_finite": bad, "unreadable": errors}, indent=1))
    else:
        for one in bad:
            found = describe_counts(*(one[key] for key in _COUNTS))
            print(f"{one['file']}: {one['tensor']}: {found} among {one['numel']}")
        for failure in errors:
            print(f"{failure['file']} cannot be read: {failure['error']}", file=sys.stderr)
        if checked or not errors:
            print(f"{len(bad)} of {checked} tensors are not finite.", file=sys.stderr)
    return 2 if errors else int(bool(bad))


def _files_in(path: Path) -> list[Path]:
    if path.name.endswith(".index.json"):
        return [path.parent / name for name in json.loads(path.read_bytes())["weight_map"].values()]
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
    return sorted(found) + [
        one for index in folder.glob("*.index.json") for one in _files_in(index)
    ]


def _load_pickled(file: Path) -> Any:
    """NumPy's arrays and numbers are admitted too: a metric or a random state is often one."""
    numbers = [np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + "efd"]
    builders = [value.__reduce__()[0] for value in (np.empty(0), np.float64(0))]
    admitted: list[Any] = [np.ndarray, np.dtype, *builders, *map(type, numbers)]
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


def _scan_file(file: Path, bar: Any) -> Iterator[tuple[str, list[Scan]]]:
    with file.open("rb") as stream:
        is_safetensors = file.suffix == ".safetensors" or stream.read(9)[8:] == b"{"
    if is_safetensors:
        for name, stored in index_safetensors(file).items():
            count = _PIECE_BYTES // stored.dtype.itemsize
            inexact = stored.dtype.is_floating_point or stored.dtype.is_complex
            starts = range(0, stored.numel if inexact else 0, count)
            yield name, [scan(stored.piece(start, count)) for start in starts]
            bar.update(stored.numel * stored.dtype.itemsize)
        return
    for path, tensor in tensor_leaves(_load_pickled(file)):
        yield ".".join(map(str, path)) or "(the tensor)", [scan(tensor)]
        bar.update(tensor.numel() * tensor.element_size())
