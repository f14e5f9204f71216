"""FlashAttention-2's inner functions, which diffusers, xDiT and ring attention call for the LSE."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor

from kernelcut._ops.gradients import NO_BACKWARD
from kernelcut.compat._attention import flash_attn_func, flash_attn_varlen_func

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]

# out, the LSE, an empty dropout mask, and the state of a generator that was not used
Results = tuple[Tensor, Tensor, Tensor, Tensor]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Results:
    window = window_size_left, window_size_right
    options = dropout_p, softmax_scale, causal, window, softcap, alibi_slopes
    out, lse, dropped = flash_attn_func(q, k, v, *options, return_attn_probs=True)
    return out, lse, dropped, out.new_zeros(2, dtype=torch.int64)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,  # rows that no sequence owns are always zeros
) -> Results:
    if leftpad_k is not None:
        raise ValueError(
            "leftpad_k must be None; got a tensor. flash_attn_with_kvcache takes cache_leftpad"
        )
    window = window_size_left, window_size_right
    out, lse, dropped = flash_attn_varlen_func(
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        *(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes),
        return_attn_probs=True,
        block_table=block_table,
        seqused_k=seqused_k,
    )
    return out, lse, dropped, out.new_zeros(2, dtype=torch.int64)


def _flash_attn_backward(*arguments: object, **keywords: object) -> NoReturn:
    """Libraries import it even for inference."""
    raise RuntimeError(NO_BACKWARD)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_flash_attn_varlen_backward = _flash_attn_backward
_wrapped_flash_attn_backward = _wrapped_flash_attn_varlen_backward = _flash_attn_backward
