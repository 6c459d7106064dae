"""Each build converts 16-bit floats in its own way. All must do it as torch does."""

import pytest
import torch

from polyrail import ops
from tests.devices.cpu_support import bind, ints

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=ops.dtype_name)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def assert_equal(actual, expected):
    assert torch.allclose(actual, expected, rtol=0, atol=0, equal_nan=True)


@each_dtype
def test_every_value_is_widened_exactly(devices, dtype):
    table = every_value(dtype).view(256, 256)
    assert_equal(bind(devices, ops.Embed(), dtype)[0](ints(range(256)), table), table.float())


@each_dtype
def test_the_cache_rounds_to_nearest_and_ties_to_even(devices, dtype):
    values = every_value(dtype).float()
    ties = values + (values.roll(-1) - values) / 2
    v = torch.cat([ties, ties.nextafter(values), ties.nextafter(2 * ties), 2 * values])
    # The bfloat16 instructions of x86 read subnormals as zero.
    v = v.masked_fill(v.abs() < torch.finfo(torch.float32).tiny, 0).view(-1, 256)
    op = bind(devices, ops.Attention(heads=1, kv_heads=1, head_dim=256, scale=1), dtype)[0]
    # A sequence of one token attends to its own value alone.
    starts, lengths, zeros = list(range(len(v) + 1)), [1] * len(v), torch.zeros_like(v)
    out = op.uncached(
        zeros, zeros, v, ops.AttentionMetadata(ints(starts), ints(lengths), starts, lengths)
    )
    assert_equal(out, v.to(dtype).float())
