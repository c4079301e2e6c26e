"""`pystate scan`: looks for NaN and inf in checkpoint files."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from pystate._common.checkpoint_files import files_below, is_safetensors, load_pickled
from pystate._common.nested import leaves
from pystate._common.text import describe_counts, matches_name
from pystate.debugger._stored import index_safetensors
from pystate.kernels import Scan, scan

_PIECE_BYTES = 64 << 20
_NUMPY_SUFFIXES = ".npy", ".npz"
_COUNTS = "nan_count", "posinf_count", "neginf_count"


def run(arguments: Namespace) -> int:
    nonfinite: list[dict[str, Any]] = []
    ignored: list[dict[str, Any]] = []
    errors = []
    files = []
    checked = 0
    for path in map(Path, arguments.files):
        try:
            files += files_below(path)
        except (OSError, ValueError) as error:
            errors.append({"file": str(path), "error": str(error)})
    files = list(dict.fromkeys(files))
    total = sum(file.stat().st_size for file in files if file.is_file())
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for file in files:
            try:
                for name, scans in _scan_file(file, bar):
                    checked += 1
                    counts = {
                        key: sum(getattr(piece, key) for piece in scans)
                        for key in (*_COUNTS, "numel")
                    }
                    if not all(piece.finite for piece in scans):
                        is_ignored = any(matches_name(name, one) for one in arguments.ignore)
                        entry = {"file": str(file), "tensor": name, **counts}
                        (ignored if is_ignored else nonfinite).append(entry)
            except Exception as error:  # torch.load can raise any type of exception.
                errors.append({"file": str(file), "error": " ".join(str(error).split())[:500]})

    if arguments.json:
        result = {"tensors": checked, "not_finite": nonfinite, "unreadable": errors}
        print(json.dumps(result | ({"ignored": ignored} if arguments.ignore else {}), indent=1))
    else:
        for entry in nonfinite:
            summary = describe_counts(*(entry[key] for key in _COUNTS))
            print(f"{entry['file']}: {entry['tensor']}: {summary} among {entry['numel']}")
        for failure in errors:
            print(f"{failure['file']} cannot be read: {failure['error']}", file=sys.stderr)
        if checked or not errors:
            summary = f"{len(nonfinite)} of {checked} tensors hold a NaN or inf"
            noun = "file" if len(files) == 1 else "files"
            others = f" Another {len(ignored)} do, but are ignored." if ignored else ""
            print(f"{summary}, in {len(files)} {noun}.{others}", file=sys.stderr)
    if errors:
        return 2
    return 1 if nonfinite else 0


def _scan_file(file: Path, bar: Any) -> Iterator[tuple[str, list[Scan]]]:
    """Yield each tensor's name and scans. A safetensors file is read in pieces, to save memory."""
    if file.suffix == ".distcp":
        raise ValueError("convert its folder first, with torch's dcp_to_torch_save.")
    if file.suffix not in _NUMPY_SUFFIXES and is_safetensors(file):
        for name, stored in index_safetensors(file).items():
            count = _PIECE_BYTES // stored.dtype.itemsize
            inexact = stored.dtype.is_floating_point or stored.dtype.is_complex
            starts = range(0, stored.numel if inexact else 0, count)
            yield name, [scan(stored.piece(start, count)) for start in starts]
            bar.update(stored.numel * stored.dtype.itemsize)
        return
    for name, value in _values_in(file):
        if isinstance(value, np.ndarray):
            yield name, _scan_array(value)
        elif isinstance(value, torch.Tensor):
            is_always_finite = value.dtype is torch.float4_e2m1fn_x2  # It cannot encode NaN or inf.
            yield name, [] if is_always_finite else [scan(value)]
    bar.update(file.stat().st_size)


def _values_in(file: Path) -> Iterator[tuple[str, Any]]:
    if file.suffix == ".npy":
        yield "(the array)", np.load(file, mmap_mode="r")
    elif file.suffix == ".npz":
        with np.load(file) as arrays:
            yield from arrays.items()
    else:
        for path, value in leaves(load_pickled(file)):
            yield ".".join(map(str, path)) or "(the tensor)", value


def _scan_array(array: Any) -> list[Scan]:
    """Each piece is copied, since torch takes neither read-only memory nor another byte order."""
    if array.dtype.names:
        return [piece for name in array.dtype.names for piece in _scan_array(array[name])]
    if array.dtype.kind not in "fc":
        return []
    flat, count = array.ravel("K"), _PIECE_BYTES // array.itemsize
    pieces = (flat[start : start + count] for start in range(0, flat.size, count))
    # torch has no long double, and a value beyond float64 would become inf in it too.
    dtype = {"g": float, "G": complex}.get(array.dtype.char) or array.dtype.newbyteorder("=")
    return [scan(torch.from_numpy(piece.astype(dtype))) for piece in pieces]
