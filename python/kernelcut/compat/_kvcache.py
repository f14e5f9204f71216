"""Attention over a KV cache, after new tokens are appended to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcut._ops.attention.api import flash_attn_varlen_func as attention
from kernelcut._ops.cache.api import reshape_and_cache
from kernelcut.compat._arguments import (
    BATCHED,
    PACKED,
    batched_lse,
    checked,
    equal_offsets,
    indices,
    packed,
    refuse_chunks,
)
from kernelcut.compat._layout import NOWHERE, CacheLayout
from kernelcut.compat._leftpad import attend_past_padding, require_same_layout
from kernelcut.compat._metadata import checks_metadata, require_within
from kernelcut.compat._rotary import Rotary
from kernelcut.compat._tokens import Tokens


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    qv: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    scheduler_metadata: Tensor | None = None,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Any:
    """Appends ``k`` and ``v`` to the caches in place, and attends over what they then hold.

    ``q``, ``k`` and ``v`` are [batch, tokens, heads, dim], or [tokens, heads, dim] with
    ``cu_seqlens_q`` and ``cu_seqlens_k_new``. The caches are [batch, capacity, heads, dim], or
    [pages, page size, heads, dim] with ``block_table``. ``cache_seqlens`` counts a sequence's
    left padding and not its new tokens, and is left as it is.

    Returns ``out``, or with ``return_softmax_lse`` the pair of it and the LSE.
    """
    refuse_chunks(attention_chunk)
    q_offsets = _offsets("q", q, "cu_seqlens_q", cu_seqlens_q, q)
    batch = len(q_offsets) - 1
    if cu_seqlens_q is None:
        max_seqlen_q = q.shape[1]
    elif max_seqlen_q is None:
        raise ValueError("max_seqlen_q must be an integer with cu_seqlens_q; got None")
    if page_table is not None and block_table is not None:
        raise ValueError("page_table is another name of block_table; got both")
    table = block_table if page_table is None else page_table
    if table is not None:
        table = indices("block_table", table, ("batch", "pages"), q)
    if cache_batch_idx is not None:
        cache_batch_idx = indices("cache_batch_idx", cache_batch_idx, (batch,), q)
    if cache_leftpad is not None:
        cache_leftpad = indices("cache_leftpad", cache_leftpad, (batch,), q)
    cache = _layout(k_cache, v_cache, table, cache_batch_idx, batch)
    lengths = _lengths(cache_seqlens, cache.capacity, batch, q)

    checking = checks_metadata(q)
    if checking:
        require_within("cu_seqlens_q", cu_seqlens_q, q_offsets.cummax(0).values.clamp(0), len(q))
        require_within("cache_seqlens", lengths, 0, cache.capacity)
        require_within("cache_leftpad", cache_leftpad, 0, lengths)
        rows = len(k_cache if table is None else table)
        require_within("cache_batch_idx", cache_batch_idx, 0, rows - 1)

    queries = packed(q)
    q_v = None if qv is None else packed(checked("qv", qv, (*q.shape[:-1], v_cache.shape[-1])))
    call: dict[str, Any] = {
        "max_seqlen_q": max_seqlen_q,
        "cu_seqlens_q": q_offsets,
        "max_seqlen_k": cache.capacity,
        "seqused_k": lengths,
        "block_table": cache.table,
        "q_v": q_v,
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": window_size,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        "num_splits": num_splits,
        "return_softmax_lse": return_softmax_lse,
    }
    if k is None:
        for name, unused in (("v", v), ("rotary_cos", rotary_cos), ("rotary_sin", rotary_sin)):
            if unused is not None:
                raise ValueError(f"{name} must come with k, the keys to append; got k=None")
    else:
        if cache_seqlens is None:
            raise ValueError("cache_seqlens must say where k and v are appended; got None")
        k_offsets = _offsets("k", k, "cu_seqlens_k_new", cu_seqlens_k_new, q)
        if len(k_offsets) != batch + 1:
            raise ValueError(f"k must hold {batch} sequences, as q does; got {len(k_offsets) - 1}")
        keys = packed(checked("k", k, (*k.shape[:-2], *k_cache.shape[2:])))
        values = packed(checked("v", v, (*k.shape[:-2], *v_cache.shape[2:])))
        added = k_offsets.diff()
        if checking:
            require_within("cu_seqlens_k_new", k_offsets, k_offsets.cummax(0).values, len(keys))
            require_within("cache_seqlens", lengths, 0, cache.capacity - added)
        new = Tokens.of(k_offsets, len(keys))

        if rotary_cos is not None or rotary_sin is not None:
            rotary = Rotary.of(rotary_cos, rotary_sin, rotary_interleaved, q, cache.capacity)
            starts = lengths
            if rotary_seqlens is not None:
                starts = indices("rotary_seqlens", rotary_seqlens, (batch,), q)
                if checking:
                    require_within("rotary_seqlens", starts, 0, len(rotary.cos) - added)
            keys = rotary.turn(keys, new.positions(starts))
            asking = Tokens.of(q_offsets, len(queries))
            # With no mask to order them, all of a sequence's queries sit at its first new token.
            ordered = causal or (window_size is not None and max(window_size) >= 0)
            at = asking.positions(starts) if ordered else starts[asking.sequence]
            queries = rotary.turn(queries, at)

        slots = cache.slots(new.sequence, new.positions(lengths))
        k_scale = new.scales("k_descale", k_descale, batch)
        v_scale = new.scales("v_descale", v_descale, batch)
        if not torch.compiler.is_compiling():
            _rehearse(queries, cache, cache_leftpad, call)
        reshape_and_cache(keys, values, cache.k, cache.v, slots, k_scale=k_scale, v_scale=v_scale)
        call["seqused_k"] = lengths + added

    if cache_leftpad is None:
        result = attention(queries, cache.k, cache.v, **call)
    else:
        result = attend_past_padding(queries, cache.k, cache.v, cache_leftpad, **call)
    if cu_seqlens_q is not None:
        return result
    if return_softmax_lse:
        return torch.unflatten(result[0], 0, q.shape[:2]), batched_lse(result[1], q)
    return torch.unflatten(result, 0, q.shape[:2])


def _rehearse(q: Tensor, cache: CacheLayout, leftpad: Tensor | None, call: dict[str, Any]) -> None:
    """Raises what attention would, while the cache is unchanged, by a call with no queries."""
    if leftpad is not None:
        require_same_layout(cache.k, cache.v)
    no_queries: dict[str, Any] = {
        "cu_seqlens_q": torch.zeros_like(call["cu_seqlens_q"]),
        "q_v": None if call["q_v"] is None else call["q_v"][:0],
    }
    attention(q[:0], cache.k, cache.v, **call | no_queries)


def _offsets(name: str, tensor: Tensor, offsets_name: str, offsets: object, q: Tensor) -> Tensor:
    if offsets is None:
        return equal_offsets(checked(name, tensor, BATCHED))
    checked(name, tensor, PACKED)
    return indices(offsets_name, offsets, ("batch + 1",), q)


def _layout(
    k_cache: Tensor, v_cache: Tensor, table: Tensor | None, rows: Tensor | None, batch: int
) -> CacheLayout:
    checked("k_cache", k_cache, ("batch or pages", *PACKED))
    checked("v_cache", v_cache, (*k_cache.shape[:3], "head dim"))
    if rows is not None and table is not None:
        inside = rows.clamp(0, len(table) - 1)
        table = torch.where((inside == rows)[:, None], table[inside], NOWHERE)
    elif rows is not None:
        table = rows[:, None]
    elif table is not None:
        checked("block_table", table, (batch, "pages"))
    elif len(k_cache) > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    else:
        checked("k_cache", k_cache, (batch, *PACKED))
    return CacheLayout(k_cache, v_cache, table)


def _lengths(cache_seqlens: object, capacity: int, batch: int, q: Tensor) -> Tensor:
    if cache_seqlens is None:
        cache_seqlens = capacity
    if not isinstance(cache_seqlens, int):
        return indices("cache_seqlens", cache_seqlens, (batch,), q)
    if not 0 <= cache_seqlens <= capacity:
        raise ValueError(f"cache_seqlens must be between 0 and {capacity}; got {cache_seqlens}")
    return q.new_full((batch,), cache_seqlens, dtype=torch.int32)
