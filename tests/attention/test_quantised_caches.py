"""int8, NVFP4, and scales for each token and head."""

import math

import pytest
import torch
from attention_helpers import (
    MIXED,
    assert_right,
    assert_rows_are,
    packed_call,
    random_call,
    rows,
    run,
)
from tensors import ints

import kernelcut

pytestmark = pytest.mark.except_on("sycl")

OPTIONS = [
    {"layout": 16, "causal": True},
    {"layout": 16, "causal": True, "poison": True, "gaps": True, "heads": (6, 3)},
    {"window": (70, 3), "softcap": 5.0, "sinks": True, "ramp": True},
    {"layout": "padded", "alibi": True, "num_splits": 1},
    {"layout": 3, "causal": True, "heads": (5, 1), "ramp": True},
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("kv", "by_token"), [("int8", False), ("int8", True), ("e4m3", True), ("nvfp4", False)]
)
def test_against_float64(device, kv, by_token, options):
    lengths = (*MIXED, (2, 3000), (20, 2500))
    assert_right(
        random_call(device, lengths, ("bf16", kv, "bf16"), token_scales=by_token, **options)
    )


@pytest.mark.parametrize("latent", ["", "view"])
def test_scales_by_token_over_wide_heads(device, latent):
    dtypes = "bf16", "e4m3", "bf16"
    assert_right(random_call(device, MIXED, dtypes, (576, 512), token_scales=True, latent=latent))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_each_token_has_its_own_scales(device, dtype):
    q, kv = rows([1], device), rows([1, 1], device, torch.int8)
    k_descale = torch.tensor([[[0.0], [1.0]]], dtype=dtype, device=device)
    v_descale = torch.tensor([[[-8.0], [4.0]]], dtype=dtype, device=device)
    scales = {"k_descale": k_descale, "v_descale": v_descale, "softmax_scale": math.log(3) / 128}
    assert_rows_are(run(packed_call(q, kv, kv, **scales))[0], [1])


def test_one_side_may_have_a_single_scale(device):
    call = random_call(device, dtypes=("bf16", "int8", "bf16"), token_scales=True)
    assert_right(call | {"v_descale": torch.tensor(0.01, device=device)})
    assert_right(call | {"k_descale": torch.tensor(0.01, device=device)})


def test_nvfp4_has_vllms_layout(device):
    """A page is its tokens' values, the even dim in a byte's low half, and then their scales."""
    page = torch.zeros(2 * 72, dtype=torch.uint8)
    page[64:128] = 0xF3  # the second token: 1.5, then -6
    page[136:] = torch.arange(1.0, 9).to(torch.float8_e4m3fn).view(torch.uint8)
    cache, half = page.view(1, 2, 1, 72).to(device), torch.tensor(0.5, device=device)
    lengths = {"cu_seqlens_q": ints([0, 1], device), "seqused_k": ints([2], device)}
    out = kernelcut.flash_attn_varlen_func(
        rows([0], device),
        cache,
        cache,
        1,
        max_seqlen_k=2,
        k_descale=half,
        v_descale=half,
        **lengths,
    )
    wanted = torch.tensor([1.5, -6]).repeat(64) * torch.arange(1, 9).repeat_interleave(16) / 4
    assert torch.equal(out.flatten().cpu().float(), wanted)


@pytest.mark.parametrize(
    ("kv", "change", "error", "message"),
    [
        ("int8", lambda scales: None, ValueError, "k_descale must be a tensor when k is quantised"),
        ("int8", lambda scales: scales[:, 1:], ValueError, "k_descale must have shape"),
        ("int8", lambda scales: scales.int(), TypeError, "k_descale must be torch.float32"),
        ("nvfp4", lambda scales: scales, ValueError, "k_descale must not have a scale for each"),
    ],
)
def test_a_bad_scale_is_named(device, kv, change, error, message):
    call = random_call(device, dtypes=("bf16", kv, "bf16"), token_scales=True, layout=16)
    with pytest.raises(error, match=message):
        run(call | {"k_descale": change(call["k_descale"])})


def test_an_nvfp4_page_has_no_gaps(device):
    call = random_call(device, dtypes=("bf16", "nvfp4", "bf16"), layout=16)
    with pytest.raises(ValueError, match="k must have pages with no gaps"):
        run(call | {name: call[name][:, :, :1] for name in "kv"})


@pytest.mark.parametrize(
    "asked",
    [
        {"kv": "nvfp4", "token_scales": True},
        {"kv": "nvfp4", "q_v": True},
        {"kv": "e4m3", "token_scales": True, "q_v": True},
    ],
    ids=str,
)
def test_supports_refuses_what_a_call_refuses(device, asked):
    answer = kernelcut.supports(q="bf16", head_dim=128, page=16, device=device, **asked)
    assert not answer
    assert "one-kind-of-scale" in str(answer)
