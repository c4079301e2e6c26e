import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pystate import pad_concat
from pystate.kernels import _backend, _copy, _selfcheck
from pystate.kernels._copy import RowOrder, reorder
from pystate.kernels._extension import native

DTYPES = [
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.complex128),
    *(torch.int8, torch.int64, torch.uint16, torch.float8_e4m3fn, torch.bool),
]


@pytest.fixture(params=["native", "plain"])
def route(request, monkeypatch):
    """Forces one of the two implementations."""
    if request.param == "plain":
        monkeypatch.setattr(_copy, "_kernels_can_take", lambda parts: False)
    else:
        monkeypatch.delattr(_copy, "reference_concat")
        monkeypatch.delattr(_copy, "reference_reorder")


def strided(rng, shape, dtype, device):
    """Random values, laid out as slicing, permuting and expanding would leave them."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    steps = [rng.choice([1, 1, 1, 2]) for _ in shape]
    starts = [rng.choice([0, 0, 1]) for _ in shape]
    sizes = [shape[d] * steps[d] + starts[d] for d in order]
    whole = torch.randint(2 if dtype == torch.bool else 9, sizes).to(device, dtype)
    whole = whole.permute([list(order).index(d) for d in range(len(shape))])
    part = whole[tuple(slice(a, None, b) for a, b in zip(starts, steps, strict=True))]
    return part[..., :1].expand(shape) if rng.random() < 0.1 else part


def as_lists(tensor):
    return tensor.cpu().to(torch.complex128).tolist()


def oracle(parts, value, side):
    inner = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    blocks = []
    for part in parts:
        gaps = [size - own for size, own in zip(inner, part.shape[1:], strict=True)]
        widths = [n for gap in reversed(gaps) for n in ((gap, 0) if side == "left" else (0, gap))]
        blocks.append(F.pad(part.cpu().to(torch.complex128), widths, value=value))
    return torch.cat(blocks)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_shapes_and_strides(route, device, dtype):
    rng = random.Random(0)
    for _ in range(60):
        ndim, side = rng.randint(1, 4), rng.choice(["left", "right"])
        shapes = [[rng.randint(0, 5) for _ in range(ndim)] for _ in range(rng.randint(1, 4))]
        parts = [strided(rng, shape, dtype, device) for shape in shapes]
        result = pad_concat(parts, 10, side)
        expected = oracle(parts, 0 if dtype == torch.bool else 10, side)
        assert (result.dtype, result.device.type) == (dtype, device.type)
        assert result.shape == expected.shape
        assert as_lists(result) == expected.tolist()


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_large_parts_are_shared_among_threads(device, set_threads, threads):
    set_threads(threads)
    parts = [torch.randn(5, length, 37, device=device) for length in (300, 1, 777, 0, 776)]
    assert torch.equal(pad_concat(parts).cpu().cdouble(), oracle(parts, -100, "right"))


@pytest.mark.parametrize(
    ("dtype", "padding"),
    [("f4", -100), ("i2", -1), (">i4", 7), ("U3", ""), ("U4", "pad"), ("O", None), ("M8[s]", None)],
)
def test_arrays_of_any_dtype_give_an_array(dtype, padding):
    values = np.arange(12).reshape(3, 4).astype(dtype)
    result = pad_concat([values[::-1, ::-2], values], padding)
    expected = np.full((6, 4), padding, dtype)
    expected[:3, :2], expected[3:] = values[::-1, ::-2], values
    assert type(result) is np.ndarray
    assert result.tolist() == expected.tolist()


def test_unaligned_arrays(route):
    field = np.array([(1, 2.5), (3, 4.5)], dtype="i1,f8")["f1"]
    assert pad_concat([field, field]).tolist() == [2.5, 4.5] * 2


def test_scalars_count_as_rows(device):
    assert pad_concat([torch.tensor(1.0, device=device), torch.ones(2, device=device)]).shape == (
        3,
    )
    assert pad_concat(np.float32(i) for i in range(2)).tolist() == [0, 1]


def test_the_result_is_new_and_an_ordinary_tensor():
    part = torch.ones(2, 2)
    pad_concat([part]).zero_().resize_(100)
    assert part.all()


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (torch.tensor([1.5]).half(), torch.tensor([1e6]), torch.float32),
        (torch.tensor([3]), torch.tensor([0.5]), torch.float32),
        (torch.tensor([2**24 + 1]), torch.tensor([0.5]), torch.float64),
        (np.array([1], "i1"), np.array([2**40]), np.int64),
    ],
)
def test_promotion_changes_no_value(first, second, dtype):
    result = pad_concat([first, second])
    assert (result.dtype, result.tolist()) == (dtype, [first.item(), second.item()])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *((torch.uint8, -100), (torch.int8, 200), (torch.int64, 0.5), (torch.int32, torch.nan)),
        *((torch.float16, -1e9), (torch.bfloat16, 50257), (torch.float32, None)),
        *(("u1", -100), ("i8", 0.5), ("f2", 1e9), ("U2", -100), ("f4", None)),
    ],
)
def test_a_padding_value_that_does_not_fit_matters_only_if_it_is_needed(dtype, value):
    zeros = np.zeros if isinstance(dtype, str) else torch.zeros
    wide, narrow = zeros((1, 2), dtype=dtype), zeros((1, 1), dtype=dtype)
    assert pad_concat([wide, wide, narrow[:0]], value).shape == (2, 2)
    with pytest.raises(ValueError, match=r"pad_concat: padding is needed, but \S+ cannot hold"):
        pad_concat([wide, narrow], value)


@pytest.mark.parametrize("value", [-torch.inf, torch.nan, 0.1, torch.tensor(3), np.float32(2)])
def test_floats_may_pad_with_any_float(route, value):
    result = pad_concat([torch.ones(1, 0).half(), torch.ones(1, 1).half()], value)
    assert repr(result[0, 0].item()) == repr(torch.tensor(float(value)).half().item())


def test_lazy_and_wrapped_tensors_give_their_values(device):
    z = torch.tensor([[1 + 2j]], device=device)
    assert pad_concat([z, z.conj()]).tolist() == [[1 + 2j], [1 - 2j]]
    subclass = z.real.as_subclass(type("Tagged", (torch.Tensor,), {}))
    assert pad_concat([z.conj().imag, z.real.to_sparse(), subclass]).tolist() == [[-2], [1], [1]]
    assert pad_concat([torch.ones(2, n, device="meta") for n in (1, 3)]).shape == (4, 3)


def test_gradients_flow_back(device):
    parts = [torch.ones(1, n, device=device, requires_grad=True) for n in (1, 2)]
    (pad_concat(parts) * torch.arange(4, device=device).view(2, 2)).sum().backward()
    assert [part.grad.tolist() for part in parts] == [[[0]], [[2, 3]]]


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [], "nothing to concatenate"),
        (lambda: torch.ones(2), "takes a list"),
        (lambda: [torch.ones(2), None], r"tensors\[1\] is of type NoneType"),
        (lambda: [torch.ones(2), np.ones(2)], "only tensors or only arrays"),
        (lambda: [torch.ones(8, 4), torch.ones(8)], r"tensors\[1\] has 1 dimensions \(8,\) but"),
        (lambda: [torch.ones(1), torch.ones(1, device="meta")], "is on meta but"),
        (lambda: [np.ones(1), np.array(["a"])], "no dtype holds both"),
        (lambda: [np.ma.masked_equal([1, 2], 1)], "mask would be lost"),
        (lambda: [torch.ones(2), freed()], r"tensors\[1\] needs 16 bytes"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pad_concat(make())


def test_a_bad_side_is_named():
    with pytest.raises(ValueError, match="padding_side is 'up'"):
        pad_concat([torch.ones(1)], padding_side="up")


@pytest.mark.parametrize(
    ("order", "arrivals"),
    [
        (RowOrder(3, 4, 1), [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 0, 1]]),
        (RowOrder(3, 1, 3), [[0, 3, 1, 4, 2, 5], [6, 9, 7, 0, 8, 1]]),
    ],
)
def test_reorder_restores_the_order_and_drops_duplicates(route, device, order, arrivals):
    out = torch.zeros(10, 2, dtype=torch.int64, device=device)
    reorder(out, [torch.tensor(rows, device=device)[:, None] for rows in arrivals], order, 0, -1)
    assert out.tolist() == [[row, -1] for row in range(10)]


def test_the_self_check_notices_a_copy_that_goes_wrong(monkeypatch, fresh_backend):
    assert _selfcheck.find_fault(torch.device("cpu")) is None
    real = native.reorder
    monkeypatch.setattr(native, "reorder", lambda out, chunks, *rest: real(out, chunks[:-1], *rest))
    assert "padded copy" in _backend.find_obstacle(torch.device("cpu"))


@pytest.mark.gpu
def test_it_follows_the_current_stream_and_can_be_captured():
    parts = [torch.ones(2, n, device="cuda") for n in (3, 5)]
    pad_concat(parts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = pad_concat(parts)
    parts[0].fill_(7)
    graph.replay()
    assert result[0].tolist() == [7, 7, 7, -100, -100]
