"""The append of ``flash_attn_with_kvcache``, which one kernel makes with its rotary embedding."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kernelcut._ops.attention.op import equal_offsets
from kernelcut._ops.registration import Arguments
from kernelcut.compat._arguments import (
    checked,
    dense_rows,
    indices,
    offsets_of,
    packed,
)

# rotary_cos, rotary_sin, rotary_seqlens and rotary_interleaved
Rotary = tuple[Tensor | None, Tensor | None, Tensor | None, bool]


def describe_append(
    call: Arguments,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    k_offsets: Tensor | None,
    rotary: Rotary,
    lengths_are_read_early: bool,
) -> Arguments:
    """The arguments of the append. Points the attention ``call`` at what that will write.

    The kernel also works out the call's lengths, unless something reads them before it runs.
    """
    lengths = call["seqused_k"]
    batch = lengths.shape[0]
    k_offsets, sequences = offsets_of("k", k, "cu_seqlens_k_new", k_offsets, q)
    if sequences != batch:
        raise ValueError(f"k must hold {batch} sequences, as q does; got {sequences}")
    *tokens, _, _ = k.shape
    _, _, heads, qk_dim = call["k"].shape
    append: Arguments = {
        "cache_seqlens": lengths,
        "block_table": call["block_table"],
        "k": dense_rows(checked("k", k, (*tokens, heads, qk_dim))),
        "v": dense_rows(checked("v", v, (*tokens, heads, call["v"].shape[3]))),
        "cu_seqlens_k_new": k_offsets,
        "k_cache": call["k"],
        "v_cache": call["v"],
        "k_descale": call["k_descale"],
        "v_descale": call["v_descale"],
    }
    if rotary[0] is None and rotary[1] is None:
        call["q"] = packed(q)
    else:
        append |= _rotary_arguments(call, q, rotary)
        call["q"] = append["turned_q"]

    if not lengths_are_read_early:
        call["seqused_k"] = append["seqused_k"] = torch.empty_like(lengths)
        if call["cu_seqlens_q"] is None:
            call["cu_seqlens_q"] = append["equal_offsets"] = lengths.new_empty(batch + 1)
            append["queries_each"] = q.shape[1]
        return append

    added = k.shape[1] if k_offsets is None else k_offsets.diff()
    call["seqused_k"] = lengths + added
    if call["cu_seqlens_q"] is None:
        call["cu_seqlens_q"] = equal_offsets(q, q.shape[1])
    return append


def metadata_of(append: Arguments) -> Arguments:
    """What checked_lengths() needs to know of an append."""
    cos = append.get("rotary_cos")
    return {
        "cu_seqlens_k_new": append["cu_seqlens_k_new"],
        "rotary_seqlens": append.get("rotary_seqlens"),
        "new_keys": append["k"].shape[-3],
        "positions": 0 if cos is None else cos.shape[0],
    }


def _rotary_arguments(call: Arguments, q: Tensor, rotary: Rotary) -> Arguments:
    cos = checked("rotary_cos", rotary[0], ("positions", "rotary dim / 2"))
    sin = checked("rotary_sin", rotary[1], cos.shape)
    starts, interleaved = rotary[2:]
    positions, pairs = cos.shape
    *rows, heads, dim = q.shape
    if positions < call["max_seqlen_k"] or 2 * pairs > dim:
        raise ValueError(
            f"rotary_cos must have at least {call['max_seqlen_k']} rows, as the cache has "
            f"positions, and at most {dim // 2} columns; got shape {list(cos.shape)}"
        )
    if torch.float64 in (cos.dtype, sin.dtype):
        cos, sin = cos.float(), sin.float()
    if starts is not None:
        starts = indices("rotary_seqlens", starts, call["seqused_k"].shape, q)
    window = call["window_size"]
    has_window = window is not None and max(window) >= 0
    return {
        "q": dense_rows(q),
        "cu_seqlens_q": call["cu_seqlens_q"],
        "turned_q": q.new_empty((math.prod(rows), heads, dim)),
        "rotary_cos": dense_rows(cos),
        "rotary_sin": dense_rows(sin),
        "rotary_seqlens": starts,
        "rotary_interleaved": interleaved,
        # With no mask to order them, all of a sequence's queries sit at its first new token.
        "queries_in_order": bool(call["causal"] or has_window or call["attention_chunk"]),
    }
