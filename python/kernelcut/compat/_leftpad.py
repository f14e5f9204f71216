"""Attention that leaves out each sequence's first keys, by reading pages of one token."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcut._ops import registration
from kernelcut._ops.attention.api import flash_attn_varlen_func as attention
from kernelcut._ops.attention.op import new_out, unused_descales
from kernelcut._ops.attention.token_pages import as_token_pages, page_steps
from kernelcut.compat._layout import CacheLayout


def require_same_layout(k: Tensor, v: Tensor) -> None:
    """One table must lead to both."""
    if page_steps(v) != page_steps(k):
        raise ValueError(
            "v_cache must be laid out like k_cache when cache_leftpad is given; "
            f"got strides {list(v.stride())} and {list(k.stride())}"
        )


def attend_past_padding(
    q: Tensor, k: Tensor, v: Tensor, leftpad: Tensor, *, return_softmax_lse: bool, **options: Any
) -> Any:
    if torch.compiler.is_compiling():
        # An op of its own, because inductor in torch 2.11 drops the offset of a view's as_strided.
        out, lse = _op(q, k, v, leftpad, **{**options, **unused_descales(q, k, v)})
    else:
        out, lse = _attend(q, k, v, leftpad, **options)
    return (out, lse) if return_softmax_lse else out


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    leftpad: Tensor,
    *,
    seqused_k: Tensor,
    block_table: Tensor | None,
    **options: Any,
) -> Any:
    require_same_layout(k, v)
    cache = CacheLayout(k, v, block_table)
    sequences = torch.arange(len(leftpad), device=q.device)[:, None]
    positions = leftpad[:, None] + torch.arange(cache.capacity, device=q.device)
    return attention(
        q,
        as_token_pages(k),
        as_token_pages(v),
        seqused_k=seqused_k - leftpad,
        block_table=cache.addresses(sequences, positions, *page_steps(k)).int(),
        return_softmax_lse=True,
        **options,
    )


def _fake(q: Tensor, k: Tensor, v: Tensor, leftpad: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return new_out(q, v), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


_op = registration.define(
    "attention_past_padding(Tensor q, Tensor k, Tensor v, Tensor leftpad, *, SymInt max_seqlen_q, "
    "Tensor cu_seqlens_q, SymInt max_seqlen_k, Tensor seqused_k, Tensor? block_table, Tensor? q_v, "
    "float? softmax_scale, bool causal, SymInt[]? window_size, float? softcap, "
    "Tensor? alibi_slopes, Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, "
    "SymInt num_splits) -> (Tensor, Tensor)",
    _attend,
    _fake,
)
