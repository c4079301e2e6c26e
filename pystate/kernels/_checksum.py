"""A checksum of each of many tensors: the sum of a hash of each element's bits, modulo 2**64.

It ignores the order of the elements, and so the layout. It is the same on every device.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pystate.kernels._extension import native
from pystate.kernels._unwrap import unobserved

SAME_SIZE_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
LOW_HALF = 0xFFFFFFFF
_PIECE = 1 << 22


def checksums(tensors: Sequence[Tensor], use_kernels: Callable[[torch.device], bool]) -> list[int]:
    """Of dense tensors that have memory of their own. It waits once for each device."""
    places: dict[torch.device, list[int]] = defaultdict(list)
    found = [0] * len(tensors)
    with unobserved():
        for place, tensor in enumerate(tensors):
            places[tensor.device].append(place)
        for device, own in places.items():
            items = tuple(tensors[place] for place in own)
            table = torch.zeros(len(own), dtype=torch.int64, device=device)
            is_native = device.type in ("cpu", "cuda") and use_kernels(device)
            for row in native.checksums(items, table) if is_native else range(len(own)):
                table[row] = reference_checksum(items[row])
            for place, checksum in zip(own, table.tolist(), strict=True):
                found[place] = checksum
    return found


def reference_checksum(tensor: Tensor) -> Tensor:
    values = tensor.detach().resolve_conj().resolve_neg()
    values = torch.view_as_real(values) if values.is_complex() else values
    size = values.element_size()
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for piece in values.reshape(-1).split(_PIECE):
        bits = piece.view(SAME_SIZE_INTEGERS[size]).long()
        total += scramble(bits & min(LOW_HALF, (1 << 8 * size) - 1)).sum()
        if size == 8:
            total += (scramble(bits >> 32 & LOW_HALF) << 32).sum()
    return total


def scramble(bits: Tensor) -> Tensor:
    for factor in (0x2C1B3C6D, 0x297A2D39):
        bits = bits * factor & LOW_HALF
        bits = bits ^ bits >> 15
    return bits
