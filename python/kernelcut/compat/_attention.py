"""The two functions that keep no cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelcut._ops.attention.api import flash_attn_varlen_func as attention
from kernelcut._ops.attention.op import attend_in_place, whole_rows
from kernelcut._ops.registration import is_traced
from kernelcut.codegen.families.dims import HEAD_DIM_STEP
from kernelcut.compat._arguments import (
    BATCHED,
    PACKED,
    batched_lse,
    check_version,
    checked,
    indices,
    packed,
    padded,
    window_of,
)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    sinks: Tensor | None = None,
) -> Any:
    """Attention over [batch, tokens, heads, dim] tensors.

    Returns ``out``, or with ``return_attn_probs`` also the LSE [batch, heads, tokens] and an
    empty dropout mask.
    """
    _check_order(dropout_p)
    is_plain = not (dropout_p or return_attn_probs or attention_chunk) and qv is None
    if is_plain and type(q) is type(k) is Tensor:
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
        call = {
            "q": q,
            "k": k,
            "v": v,
            "causal": causal,
            "window_size": window_size,
            "k_descale": k_descale,
            "v_descale": v_descale,
            "descales_are_optional": True,
            "softmax_scale": softmax_scale,
            "softcap": softcap,
            "alibi_slopes": alibi_slopes,
            "s_aux": sinks,
            "num_splits": num_splits,
            "out": out,
        }
        if q.itemsize > 1 and attend_in_place(call, heads_first=False):
            return out
    batch = len(checked("q", q, BATCHED))
    checked("k", k, (batch, *BATCHED[1:]))
    checked("v", v, (batch, *BATCHED[1:]))
    out, lse = attend_batched(
        q,
        k,
        v,
        return_attn_probs,
        softmax_scale,
        qv=None if qv is None else packed(checked("qv", qv, (*q.shape[:3], v.shape[-1]))),
        dropout_p=dropout_p,
        causal=causal,
        window_size=window_of(window_size),
        attention_chunk=attention_chunk,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        s_aux=sinks,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        num_splits=num_splits,
    )
    return out if lse is None else (out, batched_lse(lse, q), out.new_empty(0))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    block_table: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    sinks: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    ver: int = 3,
) -> Any:
    """Attention over [tokens, heads, dim] tensors, which ``cu_seqlens_*`` cut into sequences.

    With ``block_table``, ``k`` and ``v`` are [pages, page size, heads, dim]. ``seqused_*`` keep
    only the first tokens of each sequence, and the other queries give 0.

    Returns ``out``. ``return_softmax_lse`` adds the LSE [heads, tokens], and ``return_attn_probs``
    that and an empty dropout mask.
    """
    _check_order(dropout_p)
    check_version(ver)
    if None is block_table is seqused_q is seqused_k is qv and not (
        return_attn_probs or is_traced()
    ):
        try:  # as it stands, since the checks below take longer than a small call's kernel
            return attention(
                *(q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k),
                dropout_p=dropout_p,
                softmax_scale=softmax_scale,
                causal=causal,
                window_size=window_of(window_size),
                softcap=softcap,
                alibi_slopes=alibi_slopes,
                return_softmax_lse=return_softmax_lse,
                out=out,
                q_descale=q_descale,
                k_descale=k_descale,
                v_descale=v_descale,
                num_splits=num_splits,
                fa_version=4,
                s_aux=sinks,
                attention_chunk=attention_chunk,
            )
        except (TypeError, ValueError):
            pass  # it needs a copy, or an error in FlashAttention's terms
    checked("q", q, PACKED)
    for name, tensor in (("k", k), ("v", v)):
        checked(name, tensor, PACKED if block_table is None else ("pages", *PACKED))
    cu_seqlens_q = indices("cu_seqlens_q", cu_seqlens_q, ("batch + 1",), q)
    batch = len(cu_seqlens_q) - 1
    cu_seqlens_k = indices("cu_seqlens_k", cu_seqlens_k, (batch + 1,), q)
    if seqused_q is not None:
        seqused_q = indices("seqused_q", seqused_q, (batch,), q)
    if seqused_k is not None:
        seqused_k = indices("seqused_k", seqused_k, (batch,), q)

    sequences = {
        "cu_seqlens_q": cu_seqlens_q,
        "alibi_slopes": alibi_slopes,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
    }
    if block_table is not None:
        if seqused_q is not None:
            raise ValueError("seqused_q must be None with block_table; got a tensor")
        sequences["block_table"] = indices("block_table", block_table, (batch, "pages"), q)
        sequences["seqused_k"] = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    elif seqused_q is None and seqused_k is None:
        sequences["cu_seqlens_k"] = cu_seqlens_k
    else:
        # Each sequence becomes three: its used part, its unused keys, and its unused queries.
        sequences = {
            name: each.repeat_interleave(3, 0) if each is not None and each.dim() == 2 else each
            for name, each in sequences.items()
        }
        q_used, _ = _ends(cu_seqlens_q, seqused_q)
        k_used, k_end = _ends(cu_seqlens_k, seqused_k)
        sequences["cu_seqlens_q"] = _in_thirds(cu_seqlens_q, q_used, q_used)
        sequences["cu_seqlens_k"] = _in_thirds(cu_seqlens_k, k_used, k_end)
    out, lse = _attend(
        q,
        k,
        v,
        return_attn_probs or return_softmax_lse,
        softmax_scale,
        qv=qv,
        out=out,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        dropout_p=dropout_p,
        causal=causal,
        window_size=window_of(window_size),
        attention_chunk=attention_chunk,
        s_aux=sinks,
        softcap=softcap,
        num_splits=num_splits,
        **sequences,
    )
    if return_attn_probs:
        return out, lse, out.new_empty(0)
    return (out, lse) if return_softmax_lse else out


def _check_order(dropout_p: object) -> None:
    """FlashAttention-3 has another argument in this place, and the rest would be misread."""
    if not isinstance(dropout_p, (int, float, np.number)):
        raise TypeError(
            f"dropout_p must be a number; got {type(dropout_p).__name__}. Positional arguments "
            "are in FlashAttention-2's order, so pass FlashAttention-3's by keyword"
        )


def _ends(offsets: Tensor, used: Tensor | None) -> tuple[Tensor, Tensor]:
    """Where the used tokens of each sequence end, and where all of them do."""
    return offsets[1:] if used is None else offsets[:-1] + used, offsets[1:]


def _in_thirds(offsets: Tensor, first_end: Tensor, second_end: Tensor) -> Tensor:
    ends = torch.stack([first_end, second_end, offsets[1:]], dim=1)
    return torch.cat([offsets[:1], ends.flatten()])


def attend_batched(
    q: Tensor, k: Tensor, v: Tensor, with_lse: bool, softmax_scale: float | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Over [batch, tokens, heads, dim] tensors. The LSE is [heads, batch * tokens]."""
    out, lse = _attend(
        packed(q),
        k,
        v,
        with_lse,
        softmax_scale,
        max_seqlen_q=q.shape[1],
        max_seqlen_k=k.shape[1],
        **whole_rows(q, q.shape[1], k.shape[1]),
        **options,
    )
    return torch.unflatten(out, 0, q.shape[:2]), lse


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    with_lse: bool,
    softmax_scale: float | None,
    qv: Tensor | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes any head dim, as FlashAttention does, by padding it with zeros."""
    qk_dim, v_dim = q.shape[-1], v.shape[-1]
    checked("k", k, (*k.shape[:-1], qk_dim))
    if softmax_scale is None and (
        qv is not None or qk_dim % HEAD_DIM_STEP or v_dim % HEAD_DIM_STEP
    ):
        softmax_scale = (qk_dim if qv is None else qk_dim + v_dim) ** -0.5
    result = attention(
        padded(q),
        padded(k),
        padded(v),
        q_v=None if qv is None else padded(qv),
        softmax_scale=softmax_scale,
        return_softmax_lse=with_lse,
        out=None if v_dim % HEAD_DIM_STEP else out,
        fa_version=4,  # under which a descale that is left out is 1, as in FlashAttention
        **options,
    )
    rows, lse = result if with_lse else (result, None)
    if v_dim % HEAD_DIM_STEP == 0:
        return rows, lse
    if out is None:
        return rows[..., :v_dim].contiguous(), lse
    return checked("out", out, (*q.shape[:2], v_dim)).copy_(rows[..., :v_dim]), lse
