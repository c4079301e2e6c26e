"""The error pass and the sketch, against float64 and against their versions in plain torch."""

import itertools
import math

import pytest
import torch

from pystate.kernels._backend import difference_of, sketch_of
from pystate.kernels._difference import reference_difference
from pystate.kernels._sketch import BUCKETS, CHECKSUM, reference_sketch

DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64
SIZES = 0, 1, 31, 257, 4099, 300_001


@pytest.mark.parametrize("dtypes", list(itertools.product(DTYPES, repeat=2)), ids=str)
def test_any_two_dtypes(kernel_device, dtypes):
    for size in SIZES:
        x = torch.randn(size + 1, dtype=torch.float64)
        pair = [one.to(dtype)[1:] for one, dtype in zip((x, x * 1.01), dtypes, strict=True)]
        found = difference_of(*(one.to(kernel_device) for one in pair))
        gap = pair[1].double() - pair[0].double()
        assert found.squares == pytest.approx(gap.square().sum().item(), rel=1e-4)
        assert found == pytest.approx(reference_difference(*pair), rel=1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squares_beyond_float32(kernel_device, scale):
    x = torch.randn(5000, device=kernel_device) * scale
    assert difference_of(x, x * 1.5).relative == pytest.approx(0.5)


def test_masks_and_nans_agree_only_in_the_same_places(kernel_device):
    x = torch.randn(999, device=kernel_device).half().float()
    x[5], x[700] = torch.finfo(torch.float32).min, math.nan
    y = x.half()
    assert difference_of(x, y).relative == 0
    y[6] = -math.inf
    assert difference_of(x, y).mismatches == 1


def test_two_layouts_and_other_dtypes(device):
    x = torch.randn(3, 4, 5, 6, device=device)
    last = (x * 2).to(memory_format=torch.channels_last)
    assert difference_of(x, last).relative == pytest.approx(1)
    assert difference_of(x > 0, x > 0).relative == 0
    assert difference_of(torch.tensor([3, 4]), torch.tensor([3, 9], device=device)).relative == 1
    assert difference_of(x * 1j, x * 2j).relative == pytest.approx(1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sketch_is_the_same_on_every_route(kernel_device, dtype):
    for size in SIZES:
        x = torch.randn(size).to(dtype)
        x[100::1000] = -math.inf
        found, expected = sketch_of(x.to(kernel_device)).cpu(), reference_sketch(x)
        torch.testing.assert_close(found[:CHECKSUM], expected[:CHECKSUM], rtol=1e-4, atol=1e-3)
        assert found.view(torch.int64)[CHECKSUM] == expected.view(torch.int64)[CHECKSUM]


@pytest.mark.parametrize("make", [torch.randn, torch.ones, lambda n: torch.eye(1, n)[0]])
def test_two_sketches_estimate_a_distance(make):
    x, gap = torch.randn(50_000), make(50_000) / 100
    estimate = (sketch_of(x) - sketch_of(x + gap))[:BUCKETS].norm()
    assert 0.6 < estimate / gap.norm() < 1.4


def test_the_checksum_sees_two_swapped_elements():
    x = torch.randn(1000)
    swapped = x[[1, 0, *range(2, 1000)]]
    assert len({int(sketch_of(one).view(torch.int64)[CHECKSUM]) for one in (x, swapped)}) == 2
