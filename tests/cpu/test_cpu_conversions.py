"""Every value of every dtype, through the conversions of the instruction set that runs."""

import pytest
import torch

from kernelcut import flash_attn_varlen_func

DIM = 128
BOTH_OPS = pytest.mark.parametrize("queries", [1, 9])
SIXTEEN_BITS = [torch.float16, torch.bfloat16]


def every_value(dtype):
    codes = torch.arange(1 << 8 * dtype.itemsize)
    return codes.to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)


def mean_by_attention(values, out_dtype, queries):
    """The mean of ``values`` over its first dim, as the output of equal scores."""
    v = values.view(len(values), -1, DIM)
    one = torch.ones(())
    out = flash_attn_varlen_func(
        torch.zeros(queries, *v.shape[1:], dtype=out_dtype),
        torch.zeros_like(v),
        v,
        queries,
        torch.tensor([0, queries], dtype=torch.int32),
        len(v),
        torch.tensor([0, len(v)], dtype=torch.int32),
        k_descale=one,
        v_descale=one,
    )
    return out[-1].flatten()


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@BOTH_OPS
@pytest.mark.parametrize("dtype", [*SIXTEEN_BITS, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_value_is_read_and_written_exactly(device, dtype, queries):
    values = every_value(dtype)
    out_dtype = dtype if dtype.itemsize == 2 else torch.bfloat16
    assert_same(mean_by_attention(values[None], out_dtype, queries), values.to(out_dtype))


@BOTH_OPS
@pytest.mark.parametrize("dtype", SIXTEEN_BITS, ids=str)
@pytest.mark.parametrize("larger", [1, 2, 3])
def test_outputs_round_to_nearest_and_ties_to_even(device, dtype, queries, larger):
    """Means that lie a quarter, a half and three quarters of the way between two neighbours."""
    values = every_value(dtype)
    keys = torch.stack([values] * (4 - larger) + [values.roll(-1)] * larger)
    keys = keys.masked_fill(keys.float().abs().amax(0) > 2.0**125, 0)  # their sums must fit fp32
    assert_same(mean_by_attention(keys, dtype, queries), keys.float().mean(0).to(dtype))
