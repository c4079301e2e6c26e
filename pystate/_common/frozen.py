"""Frozen weights are written once, and hard-linked into later folders while they are unchanged."""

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
    """It is taken from the bytes, since a write through `.data` leaves no other sign."""
    content = weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{dtype_name(weight.dtype)} {list(weight.shape)} {zlib.crc32(content.data):08x}"


def digest_of(fingerprints: Any) -> str:
    return hashlib.sha256(json.dumps(fingerprints).encode()).hexdigest()


def link_files(source: Path, target: Path, names: Collection[str]) -> bool:
    """All of them or none. Some file systems have no hard links."""
    try:
        for name in names:
            file_in(target, name).parent.mkdir(exist_ok=True)
            os.link(file_in(source, name), file_in(target, name))
    except OSError:
        for name in names:  # Writing to a link would change the source too.
            file_in(target, name).unlink(missing_ok=True)
        return False
    return True
