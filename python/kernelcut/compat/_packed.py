"""The functions whose operands are stacked in one tensor. Further keywords are passed on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kernelcut.compat._arguments import checked
from kernelcut.compat._attention import flash_attn_func, flash_attn_varlen_func


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """``flash_attn_func`` of [batch, tokens, 3, heads, dim]."""
    q, k, v = checked("qkv", qkv, ("batch", "tokens", 3, "heads", "head dim")).unbind(2)
    options: tuple[Any, ...] = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    options += deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options, **keywords)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """``flash_attn_func`` with keys and values as [batch, tokens, 2, heads, dim]."""
    k, v = checked("kv", kv, ("batch", "tokens", 2, "heads", "head dim")).unbind(2)
    options: tuple[Any, ...] = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    options += deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """``flash_attn_varlen_func`` of [tokens, 3, heads, dim]."""
    q, k, v = checked("qkv", qkv, ("tokens", 3, "heads", "head dim")).unbind(1)
    operands = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options: tuple[Any, ...] = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    options += deterministic, return_attn_probs
    return flash_attn_varlen_func(*operands, *options, **keywords)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """``flash_attn_varlen_func`` with keys and values as [tokens, 2, heads, dim]."""
    k, v = checked("kv", kv, ("tokens", 2, "heads", "head dim")).unbind(1)
    operands = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options: tuple[Any, ...] = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    options += deterministic, return_attn_probs
    return flash_attn_varlen_func(*operands, *options, **keywords)
