"""FlashAttention-2's inner functions, and FlashAttention-3's module."""

import inspect

import pytest
import torch
from compat_helpers import DIM, HEADS, KV_HEADS, assert_attends, normal
from tensors import assert_same_bits, ints

from kernelcut.compat import _forward, _version3

OPTIONS = {"softmax_scale": 0.2, "causal": True, "window_size": (5, 0), "softcap": 4.0}
SHARED_TAIL = (
    "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap "
    "num_splits pack_gqa deterministic sm_margin return_attn_probs"
)


def operands(device):
    return normal(device, 2, 12, HEADS, DIM), *normal(device, 2, 2, 20, KV_HEADS, DIM)


def packed(q, k, v):
    offsets = ints([0, 12, 24], q.device), ints([0, 20, 40], q.device)
    return *(each.flatten(0, 1) for each in (q, k, v)), *offsets, 12, 20


def test_version_2s_inner_functions(device):
    q, k, v = operands(device)
    tail = 0.0, 0.2, True, 5, 0, 4.0, None, False
    out, lse, _, _ = _forward._wrapped_flash_attn_forward(q, k, v, *tail)
    assert_attends(out[1], lse[1], q[1], k[1], v[1], **OPTIONS)
    used = ints([20, 15], device)
    out, lse, _, _ = _forward._flash_attn_varlen_forward(*packed(q, k, v), *tail, seqused_k=used)
    assert_attends(out[12:], lse[:, 12:], q[1], k[1, :15], v[1, :15], **OPTIONS)
    with pytest.raises(ValueError, match="leftpad_k must be None"):
        _forward._flash_attn_varlen_forward(*packed(q, k, v), *tail, leftpad_k=used)
    with pytest.raises(RuntimeError, match="no backward pass"):
        _forward._wrapped_flash_attn_backward(out, q, k, v)


def test_version_3s_order_and_defaults():
    varlen = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k"
    for function, middle in (
        (_version3.flash_attn_func, ""),
        (_version3.flash_attn_varlen_func, varlen),
    ):
        parameters = inspect.signature(function).parameters
        assert list(parameters) == f"q k v {middle} {SHARED_TAIL}".split()
        assert parameters["num_splits"].default == 1


def test_version_3s_functions(device):
    q, k, v = operands(device)
    tail = 0.2, True, None, None, None, None, (5, 0), 0, 4.0
    inner = {"softmax_scale": 0.2, "causal": True, "window_size_left": 5, "softcap": 4.0}
    qp, kp, vp, cu_q, cu_k, longest_q, longest_k = packed(q, k, v)
    for out, lse, *_ in (
        _version3.flash_attn_func(q, k, v, *tail, return_attn_probs=True),
        _version3.flash_attn_with_kvcache(q, k, v, **OPTIONS, return_softmax_lse=True),
        _version3._flash_attn_forward(q, k, v, **inner),
    ):
        assert_attends(out[1], lse[1], q[1], k[1], v[1], **OPTIONS)
    inner |= {"max_seqlen_q": longest_q, "max_seqlen_k": longest_k}
    for out, lse, *_ in (
        _version3.flash_attn_varlen_func(
            *packed(q, k, v), None, None, *tail, return_attn_probs=True
        ),
        _version3._flash_attn_forward(qp, kp, vp, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, **inner),
    ):
        assert_attends(out[12:], lse[:, 12:], q[1], k[1], v[1], **OPTIONS)


def test_version_3_appends_by_position(device):
    q, k_cache, v_cache = operands(device)
    k, v = normal(device, 2, 2, 3, KV_HEADS, DIM)
    out = _version3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, None, None, None, 7)
    assert_same_bits(v_cache[:, 7:10], v)
    assert_attends(out[0], None, q[0], k_cache[0, :10], v_cache[0, :10])


def test_version_3s_packed_heads(device):
    qkv = normal(device, 1, 12, HEADS + 2 * KV_HEADS, DIM)
    out = _version3.flash_attn_qkvpacked_func(qkv, 0.2, True, num_heads_q=HEADS)
    parts = qkv[0].split([HEADS, KV_HEADS, KV_HEADS], 1)
    assert_attends(out[0], None, *parts, softmax_scale=0.2, causal=True)


def test_version_3_combines_splits(device):
    outs, lses = torch.randn(3, 2, 5, 4, 16, device=device), torch.randn(3, 2, 5, 4, device=device)
    out, lse = _version3.flash_attn_combine(outs, lses, out_dtype=torch.bfloat16)
    torch.testing.assert_close(out, (lses.softmax(0)[..., None] * outs).sum(0).bfloat16())
    torch.testing.assert_close(lse, lses.logsumexp(0))
