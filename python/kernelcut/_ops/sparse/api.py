"""Attention over the keys that an indexer has chosen."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from kernelcut._ops.attention.op import attend
from kernelcut._ops.sparse import gathered
from kernelcut._runtime.dtypes import is_quantised
from kernelcut.codegen.families.dims import LATENT_DIMS
from kernelcut.codegen.families.rows import ROW_LAYOUTS

_ROPE_ROOM = {size: layout.dims - LATENT_DIMS for size, layout in ROW_LAYOUTS.items()}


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
    gather_kv_valid_length: Tensor | None = None,
) -> Any:
    """Attention in which each token of ``q`` sees only the keys in its row of ``indices``.

    ``indices`` is int32 [tokens, any count], in any order, and -1 is skipped wherever it stands.
    With [tokens, KV heads, any count], each KV head has keys of its own.
    There is no mask besides: the indexer supplies causality. A token's indices are ignored from
    column ``gather_kv_valid_length[token]`` on.

    With ``cu_seqlens_q``, an index is a position in its token's sequence, as ``indexer_topk``
    gives it, and ``k`` and ``v`` are packed, padded or paged. Without, it is a slot of the cache:
    a row of a 3-D ``k``, or ``page * page size + offset`` in a 4-D one.

    A cache of one-byte elements whose last dim is 656 holds, in each row, 512 e4m3 values, a
    positive fp32 descale for each 128 of them, and 64 bf16 values, which are zeros in a model with
    no rope dims. DeepSeek-V4's has a last dim of 584 and V4.1's of 528, for queries of 512 dims.
    Pass any of them as both ``k`` and ``v``.

    The other arguments and the results are those of ``flash_attn_varlen_func``.
    """
    if indices is None:
        raise TypeError("indices must be a torch.Tensor; got None")
    if rope_dims := _missing_rope_dims(q, k, q_v):
        q_v = q if q_v is None else q_v
        q = q.new_zeros(rope_dims).expand(*q.shape[:-1], rope_dims)
        softmax_scale = LATENT_DIMS**-0.5 if softmax_scale is None else softmax_scale

    return attend(
        {
            "q": q,
            "k": k,
            "v": v,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_k": cu_seqlens_k,
            "seqused_k": seqused_k,
            "block_table": block_table,
            "indices": gathered.within_lengths(indices, gather_kv_valid_length),
            "q_v": q_v,
            "k_descale": k_descale,
            "v_descale": v_descale,
            "softmax_scale": softmax_scale,
            "s_aux": s_aux,
            "num_splits": num_splits,
            "return_softmax_lse": return_softmax_lse,
            "lse_base": lse_base,
            "out": out,
        }
    )


def _missing_rope_dims(q: object, k: object, q_v: Tensor | None) -> int:
    """Those that the cache's rows have room for, if the queries have none."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and q.ndim == 3 and k.ndim):
        return 0
    room = _ROPE_ROOM.get(k.shape[-1], 0)
    lacks_rope = room and q.shape[2] == (LATENT_DIMS if q_v is None else 0)
    return room if lacks_rope and is_quantised(k) else 0
