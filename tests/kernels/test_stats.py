import math

import numpy as np
import pytest
import torch

from pystate import stats
from pystate.kernels import _flat, _stats


def expected(tensor, previous):
    x, p = (one.cpu().double().numpy() for one in (tensor, previous))
    ok = x[np.isfinite(x)]
    with np.errstate(invalid="ignore"):
        change = np.abs(x - p)
        close = bool((change <= 0.5 + 0.1 * np.abs(p)).all())
    counts = [x == 0, np.isnan(x), x == np.inf, x == -np.inf, np.ones_like(x), (x >= -1) & (x <= 2)]
    figures = [ok.min(), ok.max(), ok.mean(), np.abs(ok).mean(), *(one.sum() for one in counts)]
    return pytest.approx((*figures, change.mean(), np.abs(p).mean(), close), 1e-12, nan_ok=True)


@pytest.mark.parametrize(
    "dtype", [*_flat.NATIVE_DTYPES, torch.float8_e5m2, torch.int16, torch.bool]
)
@pytest.mark.parametrize("count", [1, 7, 64, 50_001])
def test_it_matches_numpy_in_float64(kernel_device, dtype, count):
    values = (torch.randn(count + 1) * 3).round(decimals=1).to(kernel_device)
    for previous in (values + 0.25, values.flip(0)):
        for special in (0, math.nan, -math.inf) if dtype.is_floating_point and count > 1 else (0,):
            values[count // 2] = special
            pair = values.to(dtype)[1:], previous.to(dtype)[1:]
            assert stats(*pair, range=(-1, 2), rtol=0.1, atol=0.5) == expected(*pair)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_decoded(kernel_device, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).to(kernel_device)
    for row in values.view(-1, 16)[::3]:
        if row.isfinite().all():
            assert stats(row)[:3] == (row.min(), row.max(), row.double().mean())
    assert stats(values).nan_count == values.isnan().sum()


def test_strided_and_mixed_tensors_go_in_pieces(device, monkeypatch):
    monkeypatch.setattr(_stats, "PIECE_ELEMENTS", 100)
    monkeypatch.setattr(_stats, "_PLAIN_PIECE_ELEMENTS", 100)
    x, previous = (
        torch.randn(31, 50, device=device)[:, ::2].T,
        torch.randn(25, 31, device=device).half(),
    )
    assert stats(x, previous, range=(-1, 2), rtol=0.1, atol=0.5) == expected(x, previous)


def test_sums_do_not_lose_small_terms_nor_depend_on_the_threads(set_threads):
    x = torch.rand(3_000_000)
    x[0], results = 2**30, set()
    for threads in (1, 3):
        set_threads(threads)
        results.add(stats(x).mean)
    assert [*results] == [pytest.approx(math.fsum(x.tolist()) / len(x), 1e-13)]


def test_edges_and_bad_input():
    assert repr(stats(torch.ones(0))[:4]) == "(inf, -inf, nan, nan)"
    assert stats(torch.ones(1))[-4:] == (None,) * 4
    assert stats(torch.ones(2), torch.tensor([math.inf, 1])).close is False
    with pytest.raises(ValueError, match=r"previous is \(3,\) on cpu"):
        stats(torch.ones(2), torch.ones(3))
    with pytest.raises(TypeError, match="must be a real"):
        stats(torch.ones(1) * 1j)
