import pytest
import torch

from pystate.kernels._checksum import checksums

DTYPES = torch.bool, torch.int8, torch.half, torch.float, torch.double, torch.int64, torch.complex64


def natively(*tensors):
    return checksums(tensors, lambda _: True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_equals_plain_torch_in_every_layout(kernel_device, dtype):
    matrix = (torch.randn(300, 130) * 50).to(dtype)

    def views(x):
        return x, x.T, x[1:, 3:], x[:, ::3], x[0].expand(4, -1), x[0, 0], x[:0]

    found = natively(*views(matrix.to(kernel_device)))
    assert found == checksums(views(matrix), lambda _: False)
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
def test_any_one_bit_changes_it_and_so_do_two_opposite_changes(dtype):
    values = torch.randint(100, (999,), dtype=dtype)
    changed = [values.clone() for _ in range(8 * dtype.itemsize + 1)]
    for bit, one in enumerate(changed[:-1]):
        one[500] ^= torch.tensor(1, dtype=dtype) << bit
    changed[-1][:2] += torch.tensor([1, -1])
    assert len(set(natively(values, *changed))) == 1 + len(changed)
