"""Attention over a KV cache, after new tokens are appended to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from kernelcut._ops.append.op import append
from kernelcut._ops.attention import op as attention
from kernelcut._ops.gradients import detach_all, forbid_backward
from kernelcut._ops.registration import Arguments, is_traced
from kernelcut.codegen.families.dims import HEAD_DIM_STEP
from kernelcut.compat._append import describe_append, metadata_of
from kernelcut.compat._arguments import (
    PACKED,
    batched_lse,
    check_version,
    checked,
    indices,
    offsets_of,
    packed,
    padded,
    window_of,
)
from kernelcut.compat._layout import NOWHERE, CacheLayout
from kernelcut.compat._leftpad import attend_past_padding
from kernelcut.compat._metadata import checked_lengths, checks_metadata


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
    window_size: Sequence[int] | Tensor | None = (-1, -1),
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
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    ver: int = 3,
) -> Any:
    """Appends ``k`` and ``v`` to the caches in place, and attends over what they then hold.

    ``q``, ``k`` and ``v`` are [batch, tokens, heads, dim], or [tokens, heads, dim] with
    ``cu_seqlens_q`` and ``cu_seqlens_k_new``. The caches are [batch, capacity, heads, dim], or
    [pages, page size, heads, dim] with ``block_table``. ``cache_seqlens`` counts a sequence's
    left padding and not its new tokens, and is left as it is.

    Returns ``out``, or with ``return_softmax_lse`` the pair of it and the LSE.
    """
    check_version(ver)
    cu_seqlens_q, batch = offsets_of("q", q, "cu_seqlens_q", cu_seqlens_q, q)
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
    capacity = cache.capacity
    if isinstance(cache_seqlens, (np.generic, np.ndarray)):  # a compiler sees the one as the other
        cache_seqlens = cache_seqlens.tolist()
    lengths = _lengths(cache_seqlens, capacity, batch, q)

    *q_rows, qk_dim = q.shape
    v_dim = v_cache.shape[-1]
    if out is not None:
        checked("out", out, (*q_rows, v_dim))
    call: Arguments = {
        "k": cache.k,
        "v": cache.v,
        "max_seqlen_q": max_seqlen_q,
        "cu_seqlens_q": cu_seqlens_q,
        "max_seqlen_k": capacity,
        "seqused_k": lengths,
        "block_table": cache.table,
        "q_v": None if qv is None else packed(checked("qv", qv, (*q_rows, v_dim))),
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": window_of(window_size),
        "attention_chunk": attention_chunk,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "s_aux": sinks,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        "descales_are_optional": True,
        "num_splits": num_splits,
        "return_softmax_lse": return_softmax_lse,
    }

    checking, traced = checks_metadata(q), is_traced()
    metadata: Arguments = {
        "cache_seqlens": lengths,
        "cu_seqlens_q": cu_seqlens_q,
        "cache_leftpad": cache_leftpad,
        "cache_batch_idx": cache_batch_idx,
        "queries": q_rows[0],
        "capacity": capacity,
        "rows": (k_cache if table is None else table).shape[0],
        "new_keys": 0,
    }
    # With an index into the batch or a left pad, the kernels get another table than was planned.
    if scheduler_metadata is not None and cache_batch_idx is None is cache_leftpad:
        call["scheduler_metadata"] = scheduler_metadata

    first: list[Callable[[], object]] = []
    sources: list[Tensor] = []
    if k is None:
        for name, unused in (("v", v), ("rotary_cos", rotary_cos), ("rotary_sin", rotary_sin)):
            if unused is not None:
                raise ValueError(f"{name} must come with k, the keys to append; got k=None")
        call["q"] = packed(q)
        if cu_seqlens_q is None:
            call["cu_seqlens_q"] = attention.equal_offsets(q, q.shape[1])
        if checking and not traced:  # a graph leaves it to attention, as nothing is written
            checked_lengths(metadata)
    else:
        if cache_seqlens is None:
            raise ValueError("cache_seqlens must say where k and v are appended; got None")
        rotary = rotary_cos, rotary_sin, rotary_seqlens, rotary_interleaved
        early = (checking and not traced) or cache_leftpad is not None
        new_tokens = describe_append(call, q, k, v, cu_seqlens_k_new, rotary, early)
        if checking:
            new_tokens["cache_seqlens"] = checked_lengths(metadata | metadata_of(new_tokens))
        elif cu_seqlens_k_new is None and not isinstance(cache_seqlens, Tensor):
            _require_room(cache_seqlens, capacity - k.shape[1])
        sources += detach_all(new_tokens)
        first.append(partial(append, new_tokens))

    sources += detach_all(call)
    if qk_dim % HEAD_DIM_STEP or v_dim % HEAD_DIM_STEP:
        first.append(_pad_operands(call))
    elif out is not None and cache_leftpad is None and (out.dim() == 3 or out.is_contiguous()):
        call["out"] = (out.detach() if out.requires_grad else out).flatten(0, -3)
    result = _attend(call, cache_leftpad, first)

    attended, lse = result if return_softmax_lse else (result, None)
    if v_dim % HEAD_DIM_STEP:
        attended = attended[..., :v_dim].contiguous()
    if cu_seqlens_q is None:
        attended = attended.view(*q_rows, v_dim)
        lse = None if lse is None else batched_lse(lse, q)
    if out is not None:
        attended = out if "out" in call else out.copy_(attended)
    if sources:
        forbid_backward((attended, lse), sources)
    return (attended, lse) if return_softmax_lse else attended


def _attend(call: Arguments, leftpad: Tensor | None, first: list[Callable[[], object]]) -> Any:
    """An eager call takes the steps of ``first`` only once nothing can refuse it any more."""

    def prepare() -> None:
        for step in first:
            step()

    if leftpad is not None:
        return attend_past_padding(call, leftpad, prepare)
    if not is_traced():
        return attention.eager(call, prepare)
    prepare()
    return attention.attend(call)


def _pad_operands(call: Arguments) -> Callable[[], None]:
    """Gives ``call`` copies whose head dims the kernels take, and returns what fills them."""
    checked("k_cache", call["k"], (*call["k"].shape[:-1], call["q"].shape[-1]))
    if call["softmax_scale"] is None:
        scored = (call[name].shape[-1] for name in ("q", "q_v") if call[name] is not None)
        call["softmax_scale"] = sum(scored) ** -0.5
    originals = {name: call[name] for name in ("q", "k", "v", "q_v") if call[name] is not None}
    call |= {name: padded(tensor) for name, tensor in originals.items()}

    def fill() -> None:
        for name, tensor in originals.items():
            if tensor.shape[-1] % HEAD_DIM_STEP:
                call[name][..., : tensor.shape[-1]] = tensor

    return fill


def _layout(
    k_cache: Tensor, v_cache: Tensor, table: Tensor | None, rows: Tensor | None, batch: int
) -> CacheLayout:
    pages, page_size, heads, _ = checked("k_cache", k_cache, ("batch or pages", *PACKED)).shape
    checked("v_cache", v_cache, (pages, page_size, heads, "head dim"))
    if rows is not None and table is not None:
        inside = rows.clamp(0, len(table) - 1)
        table = torch.where((inside == rows)[:, None], table[inside], NOWHERE)
    elif rows is not None:
        table = rows[:, None]
    elif table is not None:
        checked("block_table", table, (batch, "pages"))
    elif pages > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    elif pages < batch:
        checked("k_cache", k_cache, (batch, *PACKED))
    return CacheLayout(k_cache, v_cache, table)


def _lengths(cache_seqlens: object, capacity: int, batch: int, q: Tensor) -> Tensor:
    if cache_seqlens is None:
        cache_seqlens = capacity
    if isinstance(cache_seqlens, Tensor):
        return indices("cache_seqlens", cache_seqlens, (batch,), q)
    if not isinstance(cache_seqlens, (int, torch.SymInt)):
        raise TypeError(f"cache_seqlens must be an integer or a tensor; got {cache_seqlens!r}")
    _require_room(cache_seqlens, capacity)
    return q.new_full((batch,), cast(int, cache_seqlens), dtype=torch.int32)


def _require_room(length: int | torch.SymInt, most: int) -> None:
    if not 0 <= length <= most:
        raise ValueError(f"cache_seqlens must be between 0 and {most}; got {length}")
