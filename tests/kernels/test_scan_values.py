import math
import random
from math import inf, nan

import pytest
import torch

from pystate import Scan, scan, scan_many
from pystate.kernels._reference import reference_scan

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
FP8 = [getattr(torch, name) for name in dir(torch) if name.startswith("float8_")]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
DTYPES = [*FLOATS, *FP8, *SIGNED, *UNSIGNED, torch.bool]


def assert_same(results, expected):
    # By their text, because NaN equals nothing.
    assert repr(results) == repr(expected)


def random_values(count, dtype, rng):
    """Any bits, or tame values among which a few outliers each decide a result."""
    if dtype == torch.bool:
        return torch.rand(count) < rng.choice([0, 0.5, 1])
    wild = torch.randint(256, (count * dtype.itemsize + 8,), dtype=torch.uint8).view(dtype)[:count]
    if rng.random() < 0.3:
        return wild
    values = torch.rand(count) * 50 + 2
    outliers = [0, 1, 100, *([nan, inf, -inf, -0.0, -200] if dtype.is_floating_point else [])]
    for _ in range(rng.randrange(4) if count else 0):
        values[rng.randrange(count)] = rng.choice(outliers)
    return values.to(dtype)


def random_view(tensor, rng):
    for dim in range(tensor.ndim):
        if rng.random() < 0.4:
            cut = slice(rng.randrange(2), rng.choice([None, -1]), rng.choice([1, 1, 2, 3]))
            tensor = tensor[(slice(None),) * dim + (cut,)]
    if rng.random() < 0.2:
        tensor = tensor.expand(3, *tensor.shape)
    if rng.random() < 0.1 and tensor.ndim and tensor.shape[-1] > 3:
        tensor = tensor.unfold(-1, 3, 1)
    return tensor.permute(rng.sample(range(tensor.ndim), tensor.ndim))


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([-3, 0.5, 2], torch.float32, (0.5, 3.0, 0.5, 3.0, 0, 0, 0, 3, True)),
        ([-0.0, 0.0], torch.float16, (0.0, 0.0, inf, 0.0, 0, 0, 0, 2, True)),
        ([0, 4, nan, inf, -inf, -inf], torch.bfloat16, (nan, nan, 4.0, 4.0, 1, 1, 2, 6, False)),
        ([2, -inf], torch.float64, (2.0, inf, 2.0, 2.0, 0, 0, 1, 2, False)),
        ([inf], torch.float32, (inf, inf, inf, 0.0, 0, 1, 0, 1, False)),
        ([], torch.float32, (inf, 0.0, inf, 0.0, 0, 0, 0, 0, True)),
        ([], torch.int32, (inf, 0, inf, 0, 0, 0, 0, 0, True)),
        ([5e-324], torch.float64, (*[5e-324] * 4, 0, 0, 0, 1, True)),
        ([-128, 3], torch.int8, (3, 128, 3, 128, 0, 0, 0, 2, True)),
        ([-(2**63), 2**53 + 1], torch.int64, (*[2**53 + 1, 2**63] * 2, 0, 0, 0, 2, True)),
        ([2**64 - 1, 0], torch.uint64, (0, *[2**64 - 1] * 3, 0, 0, 0, 2, True)),
        ([True, False], torch.bool, (0, 1, 1, 1, 0, 0, 0, 2, True)),
        ([3 + 4j, 0, 1j], torch.complex64, (0.0, 5.0, 1.0, 5.0, 0, 0, 0, 3, True)),
        ([complex(1, nan), 2], torch.complex64, (nan, nan, 2.0, 2.0, 1, 0, 0, 2, False)),
        ([complex(1, -inf), inf], torch.complex128, (inf, inf, inf, 0.0, 0, 1, 1, 2, False)),
    ],
)
def test_known_answers(log_device, values, dtype, expected):
    assert_same(scan(torch.tensor(values, dtype=dtype).to(log_device)), Scan(*expected))


def test_a_finite_complex_number_with_a_modulus_beyond_its_dtype_is_finite(device):
    result = scan(torch.tensor([complex(3e38, 3e38)], dtype=torch.complex64, device=device))
    assert result.finite
    assert result.abs_max == pytest.approx(3e38 * math.sqrt(2))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_shape_and_strides_match_the_reference(kernel_device, dtype):
    rng = random.Random(0)
    tensors, expected = [], []
    for _ in range(60):
        shape = [rng.choice([1, 2, 3, 7]) for _ in range(rng.randrange(4))]
        shape += rng.choice([[], [0], [5], [64], [67], [1100]])
        values = random_values(math.prod(shape), dtype, rng).view(shape)
        seed = rng.random()
        tensors.append(random_view(values.to(kernel_device), random.Random(seed)))
        expected.append(reference_scan(random_view(values, random.Random(seed))))
    assert_same([scan(tensor) for tensor in tensors], expected)
    assert_same(scan_many(tensors), expected)


@pytest.mark.parametrize(
    "dtype", [dtype for dtype in DTYPES if dtype.itemsize <= 2 and dtype != torch.bool], ids=str
)
def test_every_8_and_16_bit_pattern(kernel_device, dtype):
    integers = torch.uint8 if dtype.itemsize == 1 else torch.int16
    patterns = torch.arange(256**dtype.itemsize).to(integers)
    # A row of 80 has whole vectors and a ragged end on every back end.
    rows = patterns[:, None].repeat(1, 80).view(dtype).to(kernel_device)
    for value, result in zip(patterns.view(dtype).tolist(), scan_many(rows.unbind()), strict=True):
        finite, size = math.isfinite(value), abs(value)
        counts = 80 * math.isnan(value), 80 * (value == inf), 80 * (value == -inf)
        if math.isnan(value):
            assert math.isnan(result.abs_min)
            assert math.isnan(result.abs_max)
        else:
            assert result[:2] == (size, size)
        extremes = size if finite and value else inf, size if finite else 0
        assert result[2:] == (*extremes, *counts, 80, finite), value


SPECIALS = {
    nan: (nan, nan, 2.0, 2.0, 1, 0, 0),
    inf: (2.0, inf, 2.0, 2.0, 0, 1, 0),
    -inf: (2.0, inf, 2.0, 2.0, 0, 0, 1),
    0.0: (0.0, 2.0, 2.0, 2.0, 0, 0, 0),
    -0.5: (0.5, 2.0, 0.5, 2.0, 0, 0, 0),
    -8.0: (2.0, 8.0, 2.0, 8.0, 0, 0, 0),
}
WIDTHS = [torch.float8_e5m2, torch.float16, torch.float32, torch.float64]


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_a_special_value_is_found_at_every_position_of_a_short_row(kernel_device, dtype, offset):
    length = 6 * 64 // dtype.itemsize + 3
    for special, expected in SPECIALS.items():
        rows = torch.full((length, length + 61), 2.0)
        rows[:, offset:].fill_diagonal_(special)
        rows = rows.to(dtype).to(kernel_device)[:, offset : offset + length]
        wanted = Scan(*expected, length, math.isfinite(special))
        assert_same(scan_many(rows.unbind()), [wanted] * length)


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_a_special_value_is_found_around_block_and_thread_boundaries(
    kernel_device, dtype, threads, set_threads
):
    set_threads(threads)
    size = dtype.itemsize
    length = 200_000 // size + 1
    tensor = torch.full((length,), 2.0).to(dtype).to(kernel_device)
    share = -(-(length * size + 2048) // threads) // size  # as csrc/cpu/scan.cpp cuts it
    streams = range(0, share, share // 4)
    edges = [*streams, 4096 // size + 64 // size, *range(share, length, share), length]
    positions = [p for edge in edges for p in range(edge - 66, edge + 66) if 0 <= p < length]
    for special in (nan, -8.0, 0.0):
        wanted = repr(Scan(*SPECIALS[special], length, math.isfinite(special)))
        for position in positions:
            tensor[position] = special
            assert repr(scan(tensor)) == wanted, position
            tensor[position] = 2.0


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_list_of_large_and_small_tensors_is_cut_without_loss(device, threads, set_threads):
    set_threads(threads)
    sizes = [3, 400_000, 0, 17, 90_001, *[40] * 300, 250_000]
    tensors = [torch.full((size, 2), nan, device=device) for size in sizes]
    tensors += [tensor[:, 0] for tensor in tensors]
    assert [result.nan_count for result in scan_many(tensors)] == [t.numel() for t in tensors]


@pytest.mark.slow
def test_counts_are_exact_past_two_to_the_31(device):
    count = 2**31 + 77
    tensor = torch.full((count,), 0x7F, dtype=torch.uint8, device=device)
    tensor[-1] = 0xFC
    result = scan(tensor.view(torch.float8_e5m2))
    assert (result.nan_count, result.neginf_count, result.numel) == (count - 1, 1, count)


def test_an_expanded_tensor_counts_each_repeat_but_reads_it_once(device):
    result = scan(torch.tensor([nan, 1.0, -inf], device=device).expand(2**40, 3))
    assert (result.nan_count, result.neginf_count, result.numel) == (2**40, 2**40, 3 * 2**40)


def test_flushing_denormals_does_not_change_a_result():
    tensor = torch.tensor([2.0**-149])
    torch.set_flush_denormal(True)
    try:
        result = scan(tensor)
    finally:
        torch.set_flush_denormal(False)
    assert result.min_nonzero == 2.0**-149
