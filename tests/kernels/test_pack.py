"""Many small tensors in one block."""

import torch

from pystate.kernels._pack import pack_small


def test_the_copies_keep_their_values_shapes_and_dtypes(device):
    values = torch.randn(3, 5, device=device)
    packed = [
        values.half()[0],
        values.bfloat16(),
        values[1, 2],
        values.double(),
        values.long(),
        values[:0],
    ]
    ignored, left = [None, values > 0], [values.T, values.int(), values.repeat(9, 1), "text"]
    expected = [one.clone() for one in packed]
    (pack,), places = pack_small(packed + ignored + left, 200)
    for one in packed:
        one.zero_()
    torch.testing.assert_close(
        list(map(pack.copy_of, range(12))), expected + [None] * 6, rtol=0, atol=0
    )
    assert places == [8, 9, 10, 11]
