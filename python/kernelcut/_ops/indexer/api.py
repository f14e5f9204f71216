"""The indexer of sparse attention, with DeepGEMM's and vLLM's signatures.

The logit of row m and key n is ``sum over h of weights[m, h] * relu(q[m, h] . k[n]) * scale[n]``.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from kernelcut._ops.indexer import ops

_PAGES_PER_SEGMENT = 4  # the unit of DeepGEMM's schedule


def fp8_mqa_logits(
    q: Tensor,
    kv: Sequence[Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """The fp32 logits [rows, keys] of ``q`` [rows, heads, dim] and ``kv = (k, scale)``.

    Row m is valid from ``cu_seq_len_k_start[m]`` up to ``cu_seq_len_k_end[m]``. The rest is -inf
    with ``clean_logits``, and otherwise not written. A positive ``max_seqlen_k`` gives
    [rows, max_seqlen_k] with each row's first key in column 0, and cannot be cleaned.
    """
    ranges = (cu_seq_len_k_start, cu_seq_len_k_end)
    return ops.contiguous(
        q, *_keys_and_scales(kv), weights, *ranges, max_seqlen_k, clean_logits, None
    )


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """The fp32 logits [batch * next_n, max_context_len] of ``q`` [batch, next_n, heads, dim].

    ``kv_cache`` is uint8 [pages, page size, 1, dim + 4]. Each page holds all its keys, and then
    their fp32 scales. ``context_lens`` [batch] counts the keys of a sequence's last row, and each
    earlier row sees one less; [batch, next_n] counts those of each row. ``schedule_meta`` and
    ``indices`` are scheduling hints that the kernels have no need of.
    """
    return ops.paged(
        q, kv_cache, weights, context_lens, block_table, max_context_len, clean_logits, None
    )


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """The int32 (sequence, segment) at which each of ``num_sms`` equal shares starts, and the end.

    It is for callers that keep such a tensor. The kernels share out the keys by themselves.
    """
    if not isinstance(context_lens, Tensor) or context_lens.dtype != torch.int32:
        got = getattr(context_lens, "dtype", type(context_lens).__name__)
        raise TypeError(f"context_lens must be a torch.int32 tensor; got {got}")
    if context_lens.dim() not in (1, 2):
        shape = list(context_lens.shape)
        raise ValueError(f"context_lens must have shape [batch] or [batch, next_n]; got {shape}")
    for name, value in (("block_kv", block_kv), ("num_sms", num_sms)):
        if value < 1:
            raise ValueError(f"{name} must be at least 1; got {value}")
    lengths = context_lens if context_lens.dim() == 1 else context_lens.amax(1)
    segments = -(-lengths // (block_kv * _PAGES_PER_SEGMENT))
    firsts = torch.nn.functional.pad(segments.cumsum(0), (1, 0))
    shares = firsts[-1] * torch.arange(num_sms + 1, device=lengths.device) // num_sms
    sequences = torch.searchsorted(firsts[1:], shares, right=True)
    return torch.stack([sequences, shares - firsts[sequences]], 1).int()


def top_k_per_row_prefill(
    logits: Tensor,
    rowStarts: Tensor,
    rowEnds: Tensor,
    indices: Tensor,
    numRows: int,
    stride0: int,
    stride1: int,
    topK: int,
) -> None:
    """Fills ``indices`` [rows, topK] with where each row's greatest logits are.

    Only ``logits[m, rowStarts[m]:rowEnds[m]]`` is read. Indices count from the row's start, and
    ascend; a short row is padded with -1. A tie goes to the earlier key.
    """
    ops.top_k(logits, rowStarts, rowEnds, None, indices, numRows, stride0, stride1, topK)


def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seq_lens: Tensor,
    indices: Tensor,
    numRows: int,
    stride0: int,
    stride1: int,
    topK: int,
) -> None:
    """As `top_k_per_row_prefill`, for the rows of `fp8_paged_mqa_logits` and its lengths."""
    ops.top_k(
        logits, None, seq_lens, _given("next_n", next_n), indices, numRows, stride0, stride1, topK
    )


def indexer_topk(
    q: Tensor,
    kv: Sequence[Tensor] | Tensor,
    weights: Tensor,
    cu_seq_len_k_start: Tensor | None = None,
    cu_seq_len_k_end: Tensor | None = None,
    topk: int = 2048,
    *,
    context_lens: Tensor | None = None,
    block_table: Tensor | None = None,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Each row's ``topk`` best keys, as `top_k_per_row_prefill` gives them, in bounded memory.

    Contiguous keys are given as to `fp8_mqa_logits`. Without ranges they are one causal sequence,
    whose last row sees them all. Paged keys are given as to `fp8_paged_mqa_logits`, with
    ``context_lens`` and ``block_table``. A positive ``max_seqlen_k`` bounds the keys of any row,
    which lets more rows share the scratch memory.
    """
    ranges, count = (cu_seq_len_k_start, cu_seq_len_k_end), _given("topk", topk)
    if context_lens is None and block_table is None:
        keys = _keys_and_scales(kv)
        return ops.contiguous(q, *keys, weights, *ranges, max_seqlen_k, False, count)
    if cu_seq_len_k_start is not None or cu_seq_len_k_end is not None:
        raise ValueError(
            "cu_seq_len_k_start and cu_seq_len_k_end must be None for paged keys, "
            "whose ranges come from context_lens"
        )
    return ops.paged(q, kv, weights, context_lens, block_table, max_seqlen_k, False, count)


def _keys_and_scales(kv: object) -> Sequence[Tensor]:
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise TypeError(f"kv must be a pair (k, scale) of contiguous keys; got {type(kv).__name__}")
    return kv


def _given(name: str, count: int | None) -> int:
    """To the ops, None would ask for another kind of call."""
    if count is None:
        raise TypeError(f"{name} must be an integer; got None")
    return count
