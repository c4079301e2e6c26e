"""Helpers to write frozen weights once, and hard-link them into later folders while unchanged."""

import hashlib
import json
import os
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pystate._common.archive import file_in
from pystate._common.text import dtype_name


def fingerprint(weight: Tensor) -> str:
    """Identify a weight by its bytes, because a write through `.data` leaves no other trace."""
    content = weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{dtype_name(weight.dtype)} {list(weight.shape)} {zlib.crc32(content.data):08x}"


def digest_of(fingerprints: Any) -> str:
    return hashlib.sha256(json.dumps(fingerprints).encode()).hexdigest()


def link_files(source: Path, target: Path, names: Collection[str]) -> bool:
    """Hard-link all the files or none, and return whether it worked. Some file systems cannot."""
    try:
        for name in names:
            file_in(target, name).parent.mkdir(exist_ok=True)
            os.link(file_in(source, name), file_in(target, name))
    except OSError:
        for name in names:  # A later write to a leftover link would change the source too.
            file_in(target, name).unlink(missing_ok=True)
        return False
    return True
