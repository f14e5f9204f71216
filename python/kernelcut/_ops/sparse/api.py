"""Attention over the keys that an indexer has chosen."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from kernelcut._ops.attention.op import attend


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    q_v: Tensor | None = None,
    softmax_scale: float | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    lse_base: str = "e",
    num_splits: int = 0,
) -> Any:
    """Attention in which each token of ``q`` sees only the keys in its row of ``indices``.

    ``indices`` is int32 [tokens, any count], in any order, and -1 is skipped wherever it stands.
    There is no mask besides: the indexer supplies causality.

    With ``cu_seqlens_q``, an index is a position in its token's sequence, as ``indexer_topk``
    gives it, and ``k`` and ``v`` are packed, padded or paged. Without, it is a slot of the cache:
    a row of a 3-D ``k``, or ``page * page size + offset`` in a 4-D one.

    A cache of one-byte elements whose last dim is 656 holds, in each row, 512 e4m3 values, a
    positive fp32 descale for each 128 of them, and 64 bf16 values. Pass it as both ``k`` and ``v``.

    The other arguments and the results are those of ``flash_attn_varlen_func``.
    """
    if indices is None:
        raise TypeError("indices must be a torch.Tensor; got None")

    max_seqlen = 0
    causal, window_size, softcap, alibi_slopes, q_descale = False, None, None, None, None
    return attend(
        q,
        k,
        v,
        max_seqlen,
        cu_seqlens_q,
        max_seqlen,
        cu_seqlens_k,
        seqused_k,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        block_table,
        return_softmax_lse,
        out,
        q_descale,
        k_descale,
        v_descale,
        num_splits,
        s_aux,
        lse_base,
        q_v,
        indices,
    )
