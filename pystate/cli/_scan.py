"""`pystate scan`: looks for NaN and inf in checkpoint files."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from pystate._common.checkpoint_files import files_in, is_safetensors, load_pickled
from pystate._common.nested import tensor_leaves
from pystate._common.text import describe_counts
from pystate.debugger._stored import index_safetensors
from pystate.kernels import Scan, scan

_PIECE_BYTES = 64 << 20
_COUNTS = "nan_count", "posinf_count", "neginf_count"


def run(arguments: Namespace) -> int:
    nonfinite: list[dict[str, Any]] = []
    errors = []
    files = []
    checked = 0
    for path in map(Path, arguments.files):
        try:
            files += files_in(path)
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
                        nonfinite.append({"file": str(file), "tensor": name, **counts})
            except Exception as error:  # torch.load can raise any type of exception.
                errors.append({"file": str(file), "error": " ".join(str(error).split())[:500]})

    if arguments.json:
        print(
            json.dumps(
                {"tensors": checked, "not_finite": nonfinite, "unreadable": errors}, indent=1
            )
        )
    else:
        for entry in nonfinite:
            summary = describe_counts(*(entry[key] for key in _COUNTS))
            print(f"{entry['file']}: {entry['tensor']}: {summary} among {entry['numel']}")
        for failure in errors:
            print(f"{failure['file']} cannot be read: {failure['error']}", file=sys.stderr)
        if checked or not errors:
            summary = f"{len(nonfinite)} of {checked} tensors hold a NaN or inf"
            noun = "file" if len(files) == 1 else "files"
            print(f"{summary}, in {len(files)} {noun}.", file=sys.stderr)
    if errors:
        return 2
    return 1 if nonfinite else 0


def _scan_file(file: Path, bar: Any) -> Iterator[tuple[str, list[Scan]]]:
    """Yield each tensor's name and scans. A safetensors file is read in pieces, to save memory."""
    if is_safetensors(file):
        for name, stored in index_safetensors(file).items():
            count = _PIECE_BYTES // stored.dtype.itemsize
            inexact = stored.dtype.is_floating_point or stored.dtype.is_complex
            starts = range(0, stored.numel if inexact else 0, count)
            yield name, [scan(stored.piece(start, count)) for start in starts]
            bar.update(stored.numel * stored.dtype.itemsize)
        return
    for path, tensor in tensor_leaves(load_pickled(file)):
        name = ".".join(map(str, path)) or "(the tensor)"
        is_always_finite = tensor.dtype is torch.float4_e2m1fn_x2  # It cannot encode NaN or inf.
        yield name, [] if is_always_finite else [scan(tensor)]
        bar.update(tensor.numel() * tensor.element_size())
