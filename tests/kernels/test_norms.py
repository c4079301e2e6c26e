"""The pass that a monitor makes over the gradients."""

import math

import numpy as np
import pytest
import torch

from pystate.kernels._backend import new_log
from tests.helpers import cuda_synchronisations

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def norms(*tensors):
    return new_log(shards=True).read_with_norms(tensors)[1]


def check(*tensors):
    wide = [one.cpu().to_dense().double() for one in tensors]
    found = norms(*tensors)
    np.testing.assert_array_equal(found.largest, [one.abs().max() for one in wide])
    np.testing.assert_allclose(found.sum_squares, [one.square().sum() for one in wide], rtol=1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
def test_any_length_and_layout(kernel_device, dtype):
    values = torch.randn(300, 700, device=kernel_device).to(dtype)
    views = values, values.T, values[:, 1:], values[::3, ::2], values[0].expand(5, -1)
    check(*views, *(values[1, 3 : 3 + length] for length in range(1, 70)))


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_squares_beyond_the_dtypes_own_range(kernel_device, dtype):
    limits = torch.finfo(dtype)
    extremes = limits.max, -limits.max, limits.tiny
    check(*(torch.full((5000,), x, dtype=dtype, device=kernel_device) for x in extremes))


def test_a_finite_float64_whose_square_overflows_is_finite(kernel_device):
    found = norms(torch.full((99,), 1e200, dtype=torch.float64, device=kernel_device))
    assert (found.nonfinite(), found.sum_squares[0]) == ([], math.inf)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_nonfinite_element_anywhere(kernel_device, dtype, value):
    rows = torch.ones(71, 70, dtype=dtype, device=kernel_device).fill_diagonal_(value)
    assert norms(*rows).nonfinite() == list(range(70))


def test_what_the_kernels_cannot_read(log_device):
    values = torch.tensor([[0.0, -4], [2, 0]], device=log_device)
    check(values.to_sparse(), values.to(torch.float8_e5m2), values)
    nothing = None, values.long(), values.to("meta"), values[:0]
    found = norms(*nothing, torch.complex(values, values).conj())
    assert (found.largest.tolist(), found.sum_squares.tolist()) == (
        [0] * 4 + [4],
        pytest.approx([0] * 4 + [40], rel=1e-15),
    )


@pytest.mark.parametrize("offset", [0, 7])
def test_a_freed_storage_is_not_read(device, offset):
    freed = torch.ones(99, device=device)[offset:]
    freed.untyped_storage().resize_(0)
    assert norms(freed).largest.tolist() == [0]


def test_the_scans_in_the_log_come_with_them(log_device):
    log, values = new_log(), torch.tensor([3.0, -4], device=log_device)
    log.append([values * 2])
    (scan,), found = log.read_with_norms((values,))
    assert (scan.abs_max, found.sum_squares[0], log.read()) == (8, 25, [])


@pytest.mark.gpu
def test_both_take_one_wait():
    log, values = new_log(), torch.ones(9, device="cuda")
    log.append([values])
    with cuda_synchronisations() as waits:
        log.read_with_norms((values,) * 300)
    assert len(waits) == 1
