"""``flash_attn_interface``: FlashAttention-3's order of arguments, its defaults and its results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcut import get_scheduler_metadata
from kernelcut._ops.merge.api import merge_states
from kernelcut.compat import _attention, _kvcache
from kernelcut.compat._arguments import BATCHED, checked
from kernelcut.compat._forward import _flash_attn_backward

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Returns ``out``, or with ``return_attn_probs`` the pair of it and the LSE."""
    result = _attention.flash_attn_func(
        *(q, k, v, 0.0, softmax_scale, causal, window_size, softcap),
        return_attn_probs=return_attn_probs,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        attention_chunk=attention_chunk,
        num_splits=num_splits,
    )
    return result[:2] if return_attn_probs else result


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """``qkv`` is [batch, tokens, 3, heads, dim], or [batch, tokens, all their heads, dim]."""
    if num_heads_q is None or qkv.dim() == 5:
        q, k, v = checked("qkv", qkv, ("batch", "tokens", 3, "heads", "head dim")).unbind(2)
    else:
        q = checked("qkv", qkv, BATCHED)[:, :, :num_heads_q]
        k, v = qkv[:, :, num_heads_q:].tensor_split(2, 2)
    return flash_attn_func(
        *(q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale),
        *(window_size, attention_chunk, softcap),
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Returns ``out``, or with ``return_attn_probs`` the pair of it and the LSE."""
    return _attention.flash_attn_varlen_func(
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        *(0.0, softmax_scale, causal, window_size, softcap),
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        attention_chunk=attention_chunk,
        num_splits=num_splits,
        return_softmax_lse=return_attn_probs,
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Returns ``out``, or with ``return_softmax_lse`` also the LSE and two empty tensors."""
    result = _kvcache.flash_attn_with_kvcache(
        *(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx),
        *(cache_leftpad, page_table, softmax_scale, causal, window_size, softcap),
        rotary_interleaved=rotary_interleaved,
        num_splits=num_splits,
        return_softmax_lse=return_softmax_lse,
        qv=qv,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        max_seqlen_q=max_seqlen_q,
        rotary_seqlens=rotary_seqlens,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        attention_chunk=attention_chunk,
        scheduler_metadata=scheduler_metadata,
    )
    return _with_partials(*result) if return_softmax_lse else result


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The inner function, which ring attention calls for the LSE."""
    shared: dict[str, Any] = {
        "cu_seqlens_q": cu_seqlens_q,
        "max_seqlen_q": max_seqlen_q,
        "qv": qv,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": (window_size_left, window_size_right),
        "attention_chunk": attention_chunk,
        "softcap": softcap,
        "num_splits": num_splits,
        "out": out_,
        "return_softmax_lse": True,
    }
    if cu_seqlens_k is not None:
        of_cache = k_new, v_new, page_table, kv_batch_idx, leftpad_k, rotary_cos, rotary_sin
        if any(each is not None for each in of_cache):
            raise ValueError(
                "cu_seqlens_k must be None with the arguments of a cache; got a tensor"
            )
        shared |= {"max_seqlen_k": max_seqlen_k, "seqused_q": seqused_q, "seqused_k": seqused_k}
        return _with_partials(
            *_attention.flash_attn_varlen_func(q, k, v, cu_seqlens_k=cu_seqlens_k, **shared)
        )
    if seqused_q is not None:
        raise ValueError("seqused_q must come with cu_seqlens_k; got None for that")
    result = _kvcache.flash_attn_with_kvcache(
        *(q, k, v, k_new, v_new, rotary_cos, rotary_sin, seqused_k, kv_batch_idx, leftpad_k),
        page_table=page_table,
        cu_seqlens_k_new=cu_seqlens_k_new,
        rotary_seqlens=seqlens_rotary,
        rotary_interleaved=rotary_interleaved,
        scheduler_metadata=scheduler_metadata,
        **shared,
    )
    return _with_partials(*result)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges [splits, batch, tokens, heads, dim] outputs by [splits, batch, tokens, heads] LSEs."""
    rows = checked("out_partial", out_partial, ("splits", *BATCHED)).shape[1:3]
    checked("lse_partial", lse_partial, out_partial.shape[:-1])
    states = (each.flatten(1, 2).transpose(0, 1) for each in (out_partial, lse_partial))
    merged, lse = (torch.unflatten(each, 0, rows) for each in merge_states(*states, lse_base="e"))
    if out is None:
        return merged.to(out_dtype or merged.dtype), lse
    return checked("out", out, merged.shape).copy_(merged), lse


def _with_partials(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """FlashAttention-3 adds the results of its splits, which are empty when it makes none."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)
