"""The reference is right by an independent account, and its tolerance is tight."""

import pytest
import torch
from attention_helpers import random_call

from kernelcut._ops.attention.reference import attention, compare


def rounded(expected, call):
    return expected.out.to(call["out"].dtype), expected.lse.T.float()


@pytest.mark.parametrize("window", [None, (7, 2)], ids=str)
def test_agrees_with_torch(window):
    call = random_call("cpu", [(20, 45)], head_dim=(24, 16), window=window, alibi=True, sinks=True)
    q, k, v = (
        call[n][:count].double().transpose(0, 1)
        for n, count in zip("qkv", (20, 45, 45), strict=True)
    )
    ahead = torch.arange(45) - torch.arange(25, 45)[:, None]
    bias = -call["alibi_slopes"].double().reshape(4, 1, 1) * ahead.abs()
    if window:
        bias.masked_fill_((ahead < -7) | (ahead > 2), -torch.inf)
    # A sink is a key of zeros with a value of zeros, whose logit comes from the bias.
    bias = torch.cat([bias, call["s_aux"].double().reshape(4, 1, 1).expand(4, 20, 1)], dim=-1)
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)).repeat_interleave(2, dim=0) for x in (k, v))

    expected = attention(**call)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)
    torch.testing.assert_close(expected.out, out.transpose(0, 1), rtol=0, atol=1e-12)
    lse = (q @ k.mT / 24**0.5 + bias).logsumexp(-1)
    torch.testing.assert_close(expected.lse, lse.T, rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("keys", [10, 500, 4000])
def test_one_wrongly_masked_key_is_caught(dtype, keys):
    call = random_call("cpu", [(1, keys)], (dtype,) * 3)
    expected = attention(**call)
    assert compare(expected, *rounded(expected, call)) == []
    one_fewer = attention(**call | {"window_size": (keys - 2, 0)})
    assert [wrong.tensor for wrong in compare(expected, *rounded(one_fewer, call))] == [
        "out",
        "lse",
    ]


def test_a_sample_is_part_of_the_whole():
    call = random_call("cpu", layout=16, causal=True, window=(30, 0))
    whole = attention(**call)
    for sample, rows in (({"rows": [151, 3, 149]}, [3, 149, 151]), ({"sequences": [1]}, [150])):
        part = attention(**call, **sample)
        assert part.rows.tolist() == rows
        torch.testing.assert_close(part.out, whole.out[rows])


@pytest.mark.parametrize("value", [9.0, torch.nan])
def test_a_mismatch_says_where(value):
    call = random_call("cpu")
    expected = attention(**call)
    out, lse = rounded(expected, call)
    out[153, 1, 77] = value
    (wrong,) = compare(expected, out, lse)
    assert str(wrong).startswith(f"out[sequence 2, row 2, head 1, dim 77] is {value:g}, wanted ")
    assert wrong.wrong_share == 1 / out.numel()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("ramp", [False, True])
@pytest.mark.parametrize("v_offset", [0, 20])
def test_the_roundings_of_a_tensor_core_kernel_pass(dtype, ramp, v_offset):
    call = random_call("cpu", [(900, 900)], (dtype,) * 3, heads=(2, 2), causal=True, ramp=ramp)
    call["v"] += v_offset
    q, k, v = (call[name][:900].float().transpose(0, 1) for name in "qkv")
    scores = (q @ k.mT / 128**0.5).masked_fill(torch.ones(900, 900).triu(1).bool(), -torch.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    out = weights.to(call["v"].dtype).float() @ v / weights.sum(-1, keepdim=True)
    out = out.transpose(0, 1).to(call["out"].dtype)
    assert compare(attention(**call), out, scores.logsumexp(-1)) == []
