"""Attention that leaves out each sequence's first keys, by reading pages of one token."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from kernelcut import _ops
from kernelcut._attention import flash_attn_varlen_func as attention
from kernelcut._attention_op import _new_out
from kernelcut.compat._layout import CacheLayout


def attend_past_padding(
    q: Tensor, k: Tensor, v: Tensor, leftpad: Tensor, *, return_softmax_lse: bool, **options: Any
) -> Any:
    # An op of its own, because inductor in torch 2.11 drops the offset of a view's as_strided.
    out, lse = (_op if torch.compiler.is_compiling() else _attend)(q, k, v, leftpad, **options)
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
    steps = _steps(k)
    if _steps(v) != steps:
        raise ValueError(
            "v_cache must be laid out like k_cache when cache_leftpad is given; "
            f"got strides {list(v.stride())} and {list(k.stride())}"
        )
    cache = CacheLayout(k, v, block_table)
    sequences = torch.arange(len(leftpad), device=q.device)[:, None]
    positions = leftpad[:, None] + torch.arange(cache.capacity, device=q.device)
    return attention(
        q,
        _by_token(k, *steps),
        _by_token(v, *steps),
        seqused_k=seqused_k - leftpad,
        block_table=cache.addresses(sequences, positions, *steps).int(),
        return_softmax_lse=True,
        **options,
    )


def _steps(cache: Tensor) -> tuple[int, int]:
    """The strides of pages and of tokens, in the largest unit that divides both."""
    page, token = (cache.stride(dim) if cache.shape[dim] > 1 else 0 for dim in (0, 1))
    unit = math.gcd(page, token) or 1
    return page // unit, token // unit


def _by_token(cache: Tensor, page_step: int, token_step: int) -> Tensor:
    """The same memory, with a page of one token at every multiple of that unit."""
    pages, page_size, *row = cache.shape
    count = (pages - 1) * page_step + (page_size - 1) * token_step + 1
    unit = cache.stride(1) // token_step if token_step else cache.stride(0)
    return cache.as_strided((count, 1, *row), (unit, unit, *cache.stride()[2:]))


def _fake(q: Tensor, k: Tensor, v: Tensor, leftpad: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return _new_out(q, v), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


_op = _ops.define(
    "attention_past_padding(Tensor q, Tensor k, Tensor v, Tensor leftpad, *, SymInt max_seqlen_q, "
    "Tensor cu_seqlens_q, SymInt max_seqlen_k, Tensor seqused_k, Tensor? block_table, Tensor? q_v, "
    "float? softmax_scale, bool causal, SymInt[]? window_size, float? softcap, "
    "Tensor? alibi_slopes, Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, "
    "SymInt num_splits) -> (Tensor, Tensor)",
    _attend,
    _fake,
)
